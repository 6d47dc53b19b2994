"""A record of the one-offs that have been imported.

A one-off is deleted with its run, and its source never learns of that run. Without this record a
second import would find it overdue, and send it again.
"""

from collections.abc import Sequence

from anchorbeat.control.context import ControlContext
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import Entry
from anchorbeat.model.records import ENTRIES
from anchorbeat.repository import Change

REASON = "it was imported before, and has since run or been removed"

# Entry name -> the fingerprint of its trigger, which for a one-off stands for its time.
_TABLE = "imported"
_ROWS_AT_ONCE = 1000


def remember(context: ControlContext, entries: Sequence[Entry]) -> None:
    rows = [(each.name, each.trigger.fingerprint) for each in entries if each.trigger.once]
    for some in batches(rows, _ROWS_AT_ONCE):
        context.repository.commit(Change(put={_TABLE: dict(some)}))


def spent(context: ControlContext, entries: Sequence[Entry]) -> set[str]:
    """Return the names of the overdue one-offs that were imported before, and are gone."""
    now = context.clock.now()
    overdue = [each for each in entries if each.trigger.once and each.trigger.after(now) is None]
    names = [each.name for each in overdue]
    rows = zip(
        overdue,
        context.repository.get(_TABLE, names),
        context.repository.get(ENTRIES, names),
        strict=True,
    )
    return {
        entry.name
        for entry, imported, stored in rows
        if imported == entry.trigger.fingerprint and stored is None
    }

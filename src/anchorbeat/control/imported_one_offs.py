"""A record of the one-offs that have been imported.

A one-off is deleted with its run, and its source never learns of that run. Without this record a
second import would find it overdue, and send it again.
"""

from collections.abc import Sequence

from anchorbeat.control.context import ControlContext
from anchorbeat.model.entry import Entry
from anchorbeat.model.records import ENTRIES
from anchorbeat.stores import Change

REASON = "it was imported before, and has since run or been removed"

# Entry name -> the fingerprint of its trigger, which for a one-off stands for its time.
_TABLE = "imported"
_ROWS_AT_ONCE = 1000


def remember(access: ControlContext, entries: Sequence[Entry]) -> None:
    rows = [(each.name, each.trigger.fingerprint) for each in entries if each.trigger.once]
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        access.store.commit(Change(put={_TABLE: dict(rows[start : start + _ROWS_AT_ONCE])}))


def spent(access: ControlContext, entries: Sequence[Entry]) -> set[str]:
    """Return the names of the overdue one-offs that were imported before, and are gone."""
    now = access.clock.now()
    overdue = [each for each in entries if each.trigger.once and each.trigger.after(now) is None]
    names = [each.name for each in overdue]
    rows = zip(
        overdue, access.store.get(_TABLE, names), access.store.get(ENTRIES, names), strict=True
    )
    return {
        entry.name
        for entry, imported, stored in rows
        if imported == entry.trigger.fingerprint and stored is None
    }

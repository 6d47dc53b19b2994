"""The coming runs of all entries.

The index lists each entry no later than its next run, so it is read only until the answer is full.
Entries in the code, and those with an edit that no leader has taken in, are asked directly.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from heapq import merge
from itertools import chain, islice, takewhile

from anchorbeat.control.context import ControlContext
from anchorbeat.control.read import listing
from anchorbeat.control.read.snapshots import (
    PAGE,
    PHASES,
    Definition,
    definitions,
    edited_names,
    indexes,
    walk,
)
from anchorbeat.control.views import ComingRun, SlotEntries, SlotEntry
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import Entry
from anchorbeat.model.pause import in_force
from anchorbeat.store import END_OF_TIME
from anchorbeat.store.tables import ENTRIES, PAUSES, PROGRESS
from anchorbeat.triggers.instants import to_datetime

# Up to this many stored entries are all read, which no stale index can make wrong.
_FEW = 500
# The most entries that are looked at to fill a slot.
MOST_TRIED = 5000
_NAMES_AT_ONCE = 50


def coming_runs(
    context: ControlContext, limit: int, prefix: str, at: int | None, until: int
) -> list[ComingRun]:
    """Return the runs of entries that are not paused, in order of time and then of name."""
    repository, now = context.repository, context.clock.now()
    after = now if at is None else at
    best: list[tuple[int, str, Entry]] = []

    def is_wanted(planned: int, name: str) -> bool:
        return planned <= until and (len(best) < limit or (planned, name) < best[-1][:2])

    if limit < 1:
        return []
    # The index knows nothing of the runs before each entry's next.
    if after < now or _has_few(context, prefix):
        found = listing.entries(context, prefix)
    else:
        direct = chain(context.declared, edited_names(repository))
        names = chain(direct, (n for _, n in takewhile(lambda r: is_wanted(*r), _indexed(context))))
        page = min(max(limit, _NAMES_AT_ONCE), PAGE)
        found = definitions(context, (name for name in names if name.startswith(prefix)), page)
    for entry, skipped_until in unpaused(context, found, max(limit, _NAMES_AT_ONCE)):
        with suppress(Exception):  # A user's trigger. The list shows its entry as broken.
            for planned in listing.planned_runs(entry.trigger, max(after, skipped_until)):
                if not is_wanted(planned, entry.name):
                    break
                place = bisect_left(best, (planned, entry.name))
                if place < len(best) and best[place][:2] == (planned, entry.name):
                    break  # The entry has been met before.
                best.insert(place, (planned, entry.name, entry))
                del best[limit:]
    return [ComingRun(to_datetime(at, e.trigger.zone), name, e.task) for at, name, e in best]


def entries_between(
    context: ControlContext, start: int, end: int, limit: int, skip: int = 0
) -> SlotEntries:
    """Return the entries that run from `start` to just before `end`, by their first run there.

    Any entry whose next run is before `end` may run there, and only its trigger can tell. So that
    a million of them cannot stall a page, one call asks `MOST_TRIED`, after the first `skip`.
    """
    if context.repository.count(ENTRIES) <= MOST_TRIED:
        names: Iterator[str] = (name for name, _ in listing.rows(context, ""))
    else:
        # Those whose next run is there come first. Any that runs earlier may run there again.
        listed = chain(_indexed(context, start, end - 1), _indexed(context, until=start - 1))
        stored = chain((name for _, name in listed), edited_names(context.repository))
        names = chain(context.declared, stored)
    found: dict[str, SlotEntry] = {}
    tried = definitions(context, islice(names, skip, skip + MOST_TRIED), 200)
    for entry, skipped_until in unpaused(context, tried, 200):
        with suppress(Exception):  # As above.
            trigger = entry.trigger
            planned = trigger.after(max(start - 1, skipped_until))
            if planned is not None and planned < end:
                first, runs = (
                    to_datetime(planned, trigger.zone),
                    trigger.count(planned - 1, end - 1),
                )
                found[entry.name] = SlotEntry(first, entry.name, entry.task, runs)
        if len(found) > limit:
            break
    in_order = sorted(found.values(), key=lambda each: (each.planned.timestamp(), each.name))
    is_complete = len(found) <= limit and next(names, None) is None
    return SlotEntries(tuple(in_order[:limit]), is_complete)


def unpaused(
    context: ControlContext, found: Iterable[Definition], page: int = PAGE
) -> Iterator[tuple[Entry, int]]:
    """Yield each entry that will run, with the instant up to which a pause skips its runs."""
    now = context.clock.now()
    for some in batches((entry for entry, _ in found if isinstance(entry, Entry)), min(page, PAGE)):
        pauses = context.repository.get_many(PAUSES, [entry.name for entry in some])
        for entry in some:
            pause = in_force(pauses.get(entry.name), now)
            if pause is None or (pause.until and entry.trigger.once):
                yield entry, -END_OF_TIME
            elif pause.until:
                yield entry, pause.until


def _has_few(context: ControlContext, prefix: str) -> bool:
    if not prefix:
        return context.repository.count(ENTRIES) <= _FEW
    rows = context.repository.scan(ENTRIES, prefix=prefix, page=_FEW + 1)
    return next(islice(rows, _FEW, None), None) is None


def _indexed(
    context: ControlContext, start: int | None = None, until: int = END_OF_TIME
) -> Iterator[tuple[int, str]]:
    """Yield the instant and the name of each stored entry in the indexes, in that order."""
    repository, after = context.repository, None if start is None else (start, "")
    walks = [
        (row[:2] for row in walk(repository, PROGRESS, index, after=after, until=until))
        for index in indexes(repository, PROGRESS, *PHASES)
    ]
    return (row for row in merge(*walks) if row[1] not in context.declared)

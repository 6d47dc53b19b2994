"""The coming runs of all entries: as a list, and as a count for each quarter of an hour.

The index lists each entry no later than its next run, so a list reads it only until the answer is
full. Entries in the code, and those with an edit that no leader has taken in, are asked directly.

For the counts, a few thousand entries are all read. Of more, the index says how many have their
next run in each stretch of the day, and a sample from each stretch stands for the rest of it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, pairwise, takewhile

from anchorbeat.control.context import PAGE, ControlContext
from anchorbeat.control.read.listing import names_under
from anchorbeat.control.read.snapshots import (
    PHASES,
    edited_names,
    indexed,
    indexes,
    planned_runs,
    snapshots,
)
from anchorbeat.control.views import ComingRun, Forecast, Slot, SlotEntries, SlotEntry
from anchorbeat.model.entry import Entry
from anchorbeat.store import END_OF_TIME, Repository
from anchorbeat.store.tables import ENTRIES, PROGRESS
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_datetime

# Up to this many stored entries are all read, which no stale index can make wrong.
_FEW = 500
# The most entries that are looked at to fill a slot.
MOST_TRIED = 5000
_NAMES_AT_ONCE = 50


def coming_runs(
    context: ControlContext, limit: int, prefix: str, at: int | None, until: int
) -> list[ComingRun]:
    """Return the runs of entries that are not paused, in order of time and then of name."""
    now = context.clock.now()
    after = now if at is None else at
    best: list[tuple[int, str, Entry]] = []

    def is_wanted(planned: int, name: str) -> bool:
        return planned <= until and bisect_left(best, (planned, name)) < limit

    # The index lists each entry at its next run, so it cannot tell of earlier ones.
    if after < now or _has_few(context, prefix):
        names = names_under(context, prefix)
    else:
        listed = (name for _, name in takewhile(lambda row: is_wanted(*row), _indexed(context)))
        every = chain(context.declared, edited_names(context.repository), listed)
        names = (name for name in every if name.startswith(prefix))
    page = min(max(limit, _NAMES_AT_ONCE), PAGE)
    for entry, first in _first_runs(context, names, after, page):
        with suppress(Exception):  # A user's own trigger may raise.
            for planned in planned_runs(entry.trigger, first - 1):
                # The index and the inbox may both have named the entry.
                place = bisect_left(best, (planned, entry.name))
                is_repeat = place < len(best) and best[place][:2] == (planned, entry.name)
                if is_repeat or not is_wanted(planned, entry.name):
                    break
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
        names = names_under(context, "")
    else:
        # Those whose next run is there come first. Any that runs earlier may run there again.
        listed = chain(_indexed(context, start, end - 1), _indexed(context, until=start - 1))
        stored = chain((name for _, name in listed), edited_names(context.repository))
        names = chain(context.declared, stored)
    found: dict[str, SlotEntry] = {}
    tried = islice(names, skip, skip + MOST_TRIED)
    for entry, first in _first_runs(context, tried, start - 1, 200):
        if first < end:
            with suppress(Exception):  # A user's own trigger may raise.
                runs = entry.trigger.count(first - 1, end - 1)
                planned = to_datetime(first, entry.trigger.zone)
                found[entry.name] = SlotEntry(planned, entry.name, entry.task, runs)
        if len(found) > limit:
            break
    in_order = sorted(found.values(), key=lambda each: (each.planned.timestamp(), each.name))
    is_complete = len(found) <= limit and next(names, None) is None
    return SlotEntries(tuple(in_order[:limit]), is_complete)


def _first_runs(
    context: ControlContext, names: Iterable[str], after: int, page: int = PAGE
) -> Iterator[tuple[Entry, int]]:
    """Yield each entry that has a run after an instant, with the first that no pause skips."""
    for each in snapshots(context, names, page, at=after, with_history=False):
        # The next run of a one-off that is still owed is in the past.
        if isinstance(each.entry, Entry) and each.next_run is not None and each.next_run > after:
            yield each.entry, each.next_run


def _has_few(context: ControlContext, prefix: str) -> bool:
    rows = context.repository.scan(ENTRIES, prefix=prefix, page=_FEW + 1)
    return next(islice(rows, _FEW, None), None) is None


def _indexed(
    context: ControlContext, start: int = -END_OF_TIME, until: int = END_OF_TIME
) -> Iterator[tuple[int, str]]:
    """Yield the instant and the name of each stored entry in the indexes, in that order."""
    rows = indexed(context.repository, PROGRESS, PHASES, start=start, until=until)
    return ((due, name) for due, name, _ in rows if name not in context.declared)


_QUARTER = 15 * MINUTE
_MOST_READ = 2000
_SMALLEST_SAMPLE = 4


def forecast(context: ControlContext) -> Forecast:
    now, zone = context.clock.now(), context.zone
    # For each entry that is read, how many entries it stands for.
    if context.repository.count(ENTRIES) <= _MOST_READ:
        weights, is_estimate = dict.fromkeys(names_under(context, ""), 1.0), False
    else:
        weights = dict(_sample(context.repository, now))
        edited = list(islice(edited_names(context.repository), _MOST_READ + 1))
        is_estimate = len(edited) > _MOST_READ or any(weight != 1 for weight in weights.values())
        # An entry that is asked directly stands only for itself.
        weights |= dict.fromkeys([*context.declared, *edited[:_MOST_READ]], 1)
    # Many entries have the same trigger, whose runs are then counted only once.
    sharing: dict[tuple[Trigger, int], float] = defaultdict(float)
    for entry, first in _first_runs(context, weights, now - 1):
        sharing[entry.trigger, first] += weights[entry.name]
    runs: dict[int, float] = defaultdict(float)
    for (trigger, start), weight in sharing.items():
        for slot, number in _runs_by_slot(trigger, start, now + DAY):
            runs[slot] += weight * number
    slots = tuple(
        Slot(to_datetime(start, zone), to_datetime(end, zone), round(runs[start // _QUARTER]))
        for start, end in pairwise([now, *_multiples(_QUARTER, now, now + DAY), now + DAY])
    )
    busiest, total = max(slots, key=lambda slot: slot.runs), sum(slot.runs for slot in slots)
    return Forecast(total, busiest if total else None, slots, is_estimate)


def _sample(repository: Repository, now: int) -> Iterator[tuple[str, float]]:
    """Yield the names of entries that are due within a day, and how many each stands for."""
    # Entries that run often weigh most, and are due soon, so the near stretches are short. A round
    # time is a stretch by itself: the entries that share it are unlike those that follow.
    round_times = [
        *_multiples(5 * SECOND, now, now + MINUTE),
        *_multiples(MINUTE, now, now + _QUARTER),
        *_multiples(5 * MINUTE, now, now + HOUR),
        *_multiples(_QUARTER, now, now + DAY),
    ]
    edges = sorted({-END_OF_TIME, now, *round_times, *(t + 1 for t in round_times), now + DAY})
    stretches = [
        (index, start, end, number)
        for index in indexes(repository, PROGRESS, PHASES)
        for (start, end), number in zip(
            pairwise(edges), repository.count_due(PROGRESS, index, *edges), strict=True
        )
        if number
    ]
    total = sum(number for *_, number in stretches)
    for index, start, end, number in stretches:
        share = number if total <= _MOST_READ else number * _MOST_READ // (2 * total)
        size = max(share, _SMALLEST_SAMPLE)
        ends = [(number, False)] if number <= size else [(size // 2, False), (size // 2, True)]
        names = {
            name
            for limit, reverse in ends
            for _, name, _ in repository.due(
                PROGRESS, index, after=(start, ""), until=end - 1, limit=limit, reverse=reverse
            )
        }
        yield from ((name, number / len(names)) for name in names)


def _multiples(step: int, after: int, before: int) -> Iterable[int]:
    return range((after // step + 1) * step, before, step)


def _runs_by_slot(trigger: Trigger, start: int, end: int) -> Iterator[tuple[int, int]]:
    edge = start
    with suppress(Exception):  # A user's own trigger may raise.
        while edge < end and (planned := trigger.after(edge - 1)) is not None and planned < end:
            slot = planned // _QUARTER
            edge = min((slot + 1) * _QUARTER, end)
            yield slot, trigger.count(planned - 1, edge - 1)

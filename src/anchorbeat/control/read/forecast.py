"""How many runs are planned in each quarter of an hour, without listing them.

A few thousand entries are all read. Of more, the index says how many have their next run in each
stretch of the day, and a sample from each stretch stands for the rest of it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import islice, pairwise

from anchorbeat.control.context import ControlContext
from anchorbeat.control.read import listing
from anchorbeat.control.read.snapshots import PHASES, definitions, edited_names, indexes
from anchorbeat.control.read.upcoming import unpaused
from anchorbeat.control.views import View
from anchorbeat.store import END_OF_TIME, Repository
from anchorbeat.store.tables import ENTRIES, PROGRESS
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_datetime

_QUARTER = 15 * MINUTE
_MOST_READ = 2000
_SMALLEST_SAMPLE = 4


@dataclass(frozen=True)
class Slot(View):
    """The runs planned from `start` to just before `end`."""

    start: datetime
    end: datetime
    runs: int


@dataclass(frozen=True)
class Forecast(View):
    runs: int
    # The first of the fullest slots, or None if no run is planned.
    busiest: Slot | None
    # Quarters of the clock's hour. The first and the last are cut, to make exactly 24 hours.
    slots: tuple[Slot, ...]
    # Whether the figures come from a sample of the entries.
    is_estimate: bool


def forecast(context: ControlContext) -> Forecast:
    now, zone = context.clock.now(), context.zone
    weights: dict[str, float] = {}
    if context.repository.count(ENTRIES) <= _MOST_READ:
        found, is_estimate = listing.entries(context), False
    else:
        weights = dict(_sample(context.repository, now))
        edited = list(islice(edited_names(context.repository), _MOST_READ + 1))
        is_estimate = len(edited) > _MOST_READ or any(weight != 1 for weight in weights.values())
        # An entry that is asked directly stands only for itself.
        weights |= dict.fromkeys([*context.declared, *edited[:_MOST_READ]], 1)
        found = definitions(context, weights)
    sharing: dict[tuple[Trigger, int], float] = defaultdict(float)
    for entry, skipped_until in unpaused(context, found):
        sharing[entry.trigger, max(now, skipped_until + 1)] += weights.get(entry.name, 1)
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
        for index in indexes(repository, PROGRESS, *PHASES)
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
    with suppress(Exception):  # A user's trigger. The list shows its entry as broken.
        while edge < end and (planned := trigger.after(edge - 1)) is not None and planned < end:
            slot = planned // _QUARTER
            edge = min((slot + 1) * _QUARTER, end)
            yield slot, trigger.count(planned - 1, edge - 1)

"""How many runs are planned in each quarter of an hour, without listing them."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from anchorbeat.control.context import ControlContext
from anchorbeat.control.views import View
from anchorbeat.repository.catalog import Reloaded
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import DAY, MINUTE, to_datetime

_QUARTER = 15 * MINUTE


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


class Forecaster:
    """Keeps its counts of whole quarters, so that asking again costs little more than the edits."""

    def __init__(self, context: ControlContext) -> None:
        self._context = context
        self._catalog = context.catalog()
        # The runs of the `_counted` entries, in the whole quarters from `_first` on.
        self._first = 0
        self._counted: Counter[Trigger] = Counter()
        self._runs: Counter[int] = Counter()

    def forecast(self) -> Forecast:
        entries, now, zone = self._entries(), self._context.clock.now(), self._context.zone
        first = (now // _QUARTER + 1) * _QUARTER
        last = first - _QUARTER + DAY
        if first != self._first:
            self._first, self._counted, self._runs = first, Counter(), Counter()
        edits = entries.copy()
        edits.subtract(self._counted)
        self._runs.update(_runs_by_slot(edits, first, last))
        self._counted = entries
        runs = self._runs + _runs_by_slot(entries, now, first)
        runs += _runs_by_slot(entries, last, now + DAY)
        slots = tuple(
            Slot(to_datetime(start, zone), to_datetime(end, zone), runs[start // _QUARTER])
            for start, end in pairwise([now, *range(first, now + DAY, _QUARTER), now + DAY])
        )
        busiest = max(slots, key=lambda slot: slot.runs)
        return Forecast(runs.total(), busiest if busiest.runs else None, slots)

    def _entries(self) -> Counter[Trigger]:
        """Return how many entries that are not paused have each trigger."""
        catalog = self._catalog
        with suppress(Reloaded):
            list(catalog.refresh())
        paused = {name for name, pause in catalog.pauses.items() if pause.until is None}
        return Counter(
            entry.trigger
            for schedule in catalog.schedules.values()
            for name, entry in schedule.items()
            if name not in paused
        )


def _runs_by_slot(entries: Mapping[Trigger, int], start: int, end: int) -> Counter[int]:
    runs: Counter[int] = Counter()
    for trigger, sharing in entries.items():
        if not sharing:
            continue
        edge = start
        with suppress(Exception):  # A user's trigger. The list shows its entry as broken.
            while edge < end and (planned := trigger.after(edge - 1)) is not None and planned < end:
                slot = planned // _QUARTER
                edge = min((slot + 1) * _QUARTER, end)
                runs[slot] += sharing * trigger.count(planned - 1, edge - 1)
    return runs

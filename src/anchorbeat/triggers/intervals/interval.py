"""Runs at `anchor + n * length`, found by arithmetic however far away the anchor is."""

from abc import abstractmethod
from dataclasses import dataclass
from datetime import datetime, time
from typing import Any

from dateutil.relativedelta import relativedelta

from anchorbeat.triggers import describe
from anchorbeat.triggers.base import Anchor, Pattern, Series
from anchorbeat.triggers.clocks.datetimes import DEFAULT_ANCHOR
from anchorbeat.triggers.clocks.local_time import FixedTimes
from anchorbeat.triggers.instants import DAY, to_reading
from anchorbeat.triggers.intervals.durations import AVERAGE_MONTH, Length


@dataclass(frozen=True, slots=True)
class Interval(Pattern):
    length: Length

    def runs(self, anchor: Anchor) -> Series:
        months, step, on_calendar = self.length
        if not on_calendar:
            return _EvenSteps(anchor.instant, step)
        if months:
            return FixedTimes(_MonthSteps(anchor.local, months, step), anchor.clock)
        return FixedTimes(_EvenSteps(to_reading(anchor.local), step), anchor.clock)

    def identity(self, anchor: Anchor) -> tuple[object, ...]:
        months, step, on_calendar = self.length
        if not on_calendar:
            return "elapsed", step, anchor.instant % step
        return "calendar", months, step, to_reading(anchor.local), str(anchor.clock.zone)

    def describe(self, anchor: Anchor) -> str:
        months, step, on_calendar = self.length
        parts, local = [describe.period(str(self.length))], anchor.local
        if months and not step:
            day = describe.ordinal(local.day)
            parts.append(
                f"on the {day}" + f" of {describe.MONTHS[local.month]}" * (months % 12 == 0)
            )
        elif on_calendar and not months and step % (7 * DAY) == 0:
            parts.append(f"on {describe.WEEKDAYS[local.isoweekday()]}")
        if on_calendar and step % DAY == 0:
            parts.append(f"at {describe.time_of_day(local.time())}")
        elif local.date() == DEFAULT_ANCHOR.date() and local.time() != time():
            parts.append(f"counted from {describe.time_of_day(local.time())}")
        return " ".join(parts)

    def to_json(self) -> dict[str, Any]:
        return {"every": str(self.length)}


class _Steps(Series):
    __slots__ = ()

    @abstractmethod
    def _nth(self, n: int) -> int: ...

    @abstractmethod
    def _index(self, instant: int) -> int:
        """Return the number of the last step at or before an instant."""

    def after(self, instant: int) -> int:
        return self._nth(self._index(instant) + 1)

    def before(self, instant: int) -> int:
        return self._nth(self._index(instant - 1))

    def count(self, after: int, until: int) -> int:
        return self._index(until) - self._index(after)


@dataclass(frozen=True, slots=True)
class _EvenSteps(_Steps):
    origin: int
    step: int

    def _nth(self, n: int) -> int:
        return self.origin + n * self.step

    def _index(self, instant: int) -> int:
        return (instant - self.origin) // self.step


@dataclass(frozen=True, slots=True)
class _MonthSteps(_Steps):
    origin: datetime
    months: int
    rest: int

    def _nth(self, n: int) -> int:
        # Always from the origin, so that a short month does not move the later ones.
        return to_reading(self.origin + relativedelta(months=n * self.months)) + n * self.rest

    def _index(self, instant: int) -> int:
        n = (instant - to_reading(self.origin)) // (self.months * AVERAGE_MONTH + self.rest)
        # Real months stray from the average by a few days at most.
        return next(near for near in (n + 1, n, n - 1) if self._nth(near) <= instant)

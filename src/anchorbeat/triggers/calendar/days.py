"""Readings of a wall clock that are chosen by day, and then by time of day.

Days are numbered from 1 January 1970, and months from January of the year 0.
"""

from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any

from anchorbeat.triggers.base import Series
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_local, to_reading

# The rarest date, a leap day on a given weekday, comes within 40 years.
YEARS_SEARCHED = 50
LONGEST_WAIT = YEARS_SEARCHED * 366 * DAY

YEARS = range(2, 9999)


class Calendar(Series):
    __slots__ = ()

    @abstractmethod
    def days_in(self, month: int) -> Sequence[int]:
        """Return the chosen days of a month, in order."""

    @abstractmethod
    def times_on(self, day: int) -> Sequence[int]:
        """Return the microseconds after midnight, in order."""

    @abstractmethod
    def count_days(self, first: int, stop: int) -> int:
        """Return the number of readings on the days from `first` to the one before `stop`."""

    def months_from(self, month: int, step: int) -> Iterable[int]:
        """Return the months to search, forwards for a step of 1 and backwards for -1."""
        months = range(month, month + step * 12 * YEARS_SEARCHED, step)
        return (each for each in months if each // 12 in YEARS)

    def after(self, instant: int) -> int | None:
        for day in self.days_from(instant // DAY):
            times = self.times_on(day)
            if (index := bisect_right(times, instant - day * DAY)) < len(times):
                return day * DAY + times[index]
        return None

    def before(self, instant: int) -> int | None:
        for day in self.days_from(instant // DAY, -1):
            times = self.times_on(day)
            if index := bisect_left(times, instant - day * DAY):
                return day * DAY + times[index - 1]
        return None

    def count(self, after: int, until: int) -> int:
        whole_days = self.count_days(after // DAY, until // DAY)
        return whole_days - self._count_since_midnight(after) + self._count_since_midnight(until)

    def days_from(self, day: int, step: int = 1) -> Iterator[int]:
        for month in self.months_from(month_of(day), step):
            days = self.days_in(month)
            ahead = days[bisect_left(days, day) :] if step > 0 else days[: bisect_right(days, day)]
            yield from ahead[::step]

    def _count_since_midnight(self, reading: int) -> int:
        day, time = divmod(reading, DAY)
        return bisect_right(self.times_on(day), time) if day in self.days_in(month_of(day)) else 0


@dataclass(frozen=True, slots=True)
class Times(Sequence[int]):
    """Every combination of some hours, minutes and seconds, without a list of up to 86,400."""

    hours: tuple[int, ...]
    minutes: tuple[int, ...]
    seconds: tuple[int, ...]
    fraction: int = 0

    def __len__(self) -> int:
        return len(self.hours) * len(self.minutes) * len(self.seconds)

    def __getitem__(self, index: Any) -> Any:
        index, second = divmod(index, len(self.seconds))
        hour, minute = divmod(index, len(self.minutes))
        whole = self.hours[hour] * HOUR + self.minutes[minute] * MINUTE
        return whole + self.seconds[second] * SECOND + self.fraction


@dataclass(frozen=True, slots=True)
class ListedTimes(Sequence[int]):
    """Any times of day, in order. Their words decide them, and are quicker to compare."""

    words: str
    times: tuple[int, ...] = field(compare=False)
    in_real_time: bool = False

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: Any) -> Any:
        return self.times[index]


@lru_cache(maxsize=4096)
def month_of(day: int) -> int:
    local = to_local(day * DAY)
    return 12 * local.year + local.month - 1


def start_of(month: int) -> datetime:
    return datetime(month // 12, month % 12 + 1, 1)


def day_of(local: datetime) -> int:
    return to_reading(local) // DAY

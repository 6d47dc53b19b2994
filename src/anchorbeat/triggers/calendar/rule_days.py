"""The readings of a calendar rule. Its runs may be centuries apart, so a year must cost little.

Left to itself dateutil would walk from the rule's start for every question. Here it only picks the
days of a year, once for all years that have the same calendar. What `INTERVAL` leaves of a day
repeats in a cycle of days, and is worked out once too.
"""

from calendar import isleap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from itertools import compress, product
from math import gcd

from dateutil import rrule

from anchorbeat.triggers.calendar.days import (
    YEARS,
    Calendar,
    ListedTimes,
    Times,
    day_of,
    month_of,
    start_of,
)
from anchorbeat.triggers.calendar.syntax import Parts
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_reading

WITHIN_A_DAY = {"HOURLY": HOUR, "MINUTELY": MINUTE, "SECONDLY": SECOND}

# An interval that puts dateutil's second period beyond its calendar.
_ONLY_ONCE = 12 * 10_000
_FIRST_MONDAY = 4
_LONGEST_YEAR = 366


@dataclass(frozen=True, slots=True)
class RuleCalendar(Calendar):
    parts: Parts
    origin: datetime
    # The times of day that the rule allows, whatever its interval.
    times: Times | ListedTimes

    def days_in(self, month: int) -> Sequence[int]:
        first, stop = day_of(start_of(month)), day_of(start_of(month + 1))
        picked, periods = self._days(month // 12, first, stop)
        return [day for day in compress(range(first, stop), picked) if periods[day - first]]

    def times_on(self, day: int) -> Sequence[int]:
        unit, interval = WITHIN_A_DAY.get(self.parts.freq), self.parts.interval
        if unit is None or interval == 1:
            return self.times
        first = (to_reading(self.origin) - day * DAY) // unit % interval
        return _every_nth(self.times, unit, first, interval)

    def count_days(self, first: int, stop: int) -> int:
        years = range(month_of(first) // 12, month_of(stop) // 12 + 1)
        return sum(self._count_in(year, first, stop) for year in years)

    def months_from(self, month: int, step: int) -> Iterator[int]:
        year: int | None = month // 12
        while year is not None:
            months = range(12 * year, 12 * year + 12)[::step]
            yield from (each for each in months if (each - month) * step >= 0)
            year = self._next_year_with_runs(year, step)

    @lru_cache(maxsize=4096)  # noqa: B019
    def nth(self, first: int, n: int) -> int | None:
        """Return the nth reading from the first on, or None if the calendar ends before it."""
        day = first // DAY
        n += self.count(day * DAY - 1, first - 1)
        for year in range(month_of(day) // 12, YEARS.stop):
            if n > (in_year := self._count_in(year, day, _year(year + 1)[0])):
                n -= in_year
                continue
            for each in self.days_from(max(day, _year(year)[0])):
                if n <= len(times := self.times_on(each)):
                    return each * DAY + times[n - 1]
                n -= len(times)
        return None

    @lru_cache(maxsize=4096)  # noqa: B019
    def _next_year_with_runs(self, year: int, step: int) -> int | None:
        years = range(year + step, YEARS.stop if step > 0 else YEARS.start, step)
        return next((y for y in years if self._count_in(y, _year(y)[0], _year(y + 1)[0])), None)

    def _count_in(self, year: int, first: int, stop: int) -> int:
        picked, periods = self._days(year, max(first, _year(year)[0]), stop)
        unit = WITHIN_A_DAY.get(self.parts.freq, DAY)
        return sum(compress(periods, picked)) * len(_split(self.times, unit)[1])

    def _days(self, year: int, first: int, stop: int) -> tuple[bytes, Sequence[int]]:
        """For some days of one year: whether each is picked, and how many periods of it run."""
        parts, (new_year, alike) = self.parts, _year(year)
        if parts.freq == "MONTHLY":
            skipped = (month_of(day_of(self.origin)) - 12 * year) % parts.interval
            picked = _picked(parts, alike, range(skipped, 12, parts.interval))
        elif parts.freq == "YEARLY" and (year - self.origin.year) % parts.interval:
            picked = b""
        else:
            picked = _picked(parts, alike, range(1))
        origin, cycle = self._cycle()
        at = (first - origin) % (len(cycle) - _LONGEST_YEAR)
        return picked[first - new_year : stop - new_year], cycle[at : at + _LONGEST_YEAR]

    def _cycle(self) -> tuple[int, Sequence[int]]:
        """Return a day, and how many periods run on each day from it on, until that repeats."""
        parts, origin = self.parts, day_of(self.origin)
        if unit := WITHIN_A_DAY.get(parts.freq):
            first = to_reading(self.origin) // unit % parts.interval
            return 0, _cycle_within_days(_split(self.times, unit)[0], first, parts.interval)
        if parts.freq == "WEEKLY":
            origin -= (origin - _FIRST_MONDAY - parts.wkst) % 7
            return origin, _cycle_of_days(7, parts.interval)
        return origin, _cycle_of_days(1, parts.interval if parts.freq == "DAILY" else 1)


@cache
def _year(year: int) -> tuple[int, int]:
    """Return a year's first day, and a year that has the same calendar and week numbers."""
    first = day_of(datetime(year, 1, 1))
    return first, _year_like(first % 7, isleap(year), isleap(year - 1))


@cache
def _year_like(*kind: int) -> int:
    return next(
        year
        for year in range(2001, 2029)
        if (day_of(datetime(year, 1, 1)) % 7, isleap(year), isleap(year - 1)) == kind
    )


@lru_cache(maxsize=16384)
def _picked(parts: Parts, year: int, months: range) -> bytes:
    """Mark the days of a year, in the periods that start with these months."""
    marks, new_year = bytearray(_year(year + 1)[0] - _year(year)[0]), _year(year)[0]
    for month in months:
        for day in rrule.rrule(
            rrule.MONTHLY if parts.freq == "MONTHLY" else rrule.YEARLY,
            dtstart=start_of(12 * year + month),
            interval=_ONLY_ONCE,
            wkst=parts.wkst,
            bymonth=parts.bymonth or None,
            byweekno=parts.byweekno or None,
            byyearday=parts.byyearday or None,
            bymonthday=parts.bymonthday or None,
            byweekday=[rrule.weekday(weekday, n or None) for weekday, n in parts.byday] or None,
            bysetpos=parts.bysetpos or None,
        ):
            marks[day_of(day) - new_year] = 1
    return bytes(marks)


@lru_cache(maxsize=1024)
def _split(times: Times | ListedTimes, unit: int) -> tuple[bytes, Sequence[int]]:
    """Mark the hours, minutes or seconds of a day that have times. Add the times within one."""
    if unit == DAY or isinstance(times, ListedTimes):
        return b"\1", times
    marks, within = b"\1", [times.fraction]
    fields = (times.seconds, SECOND, 60), (times.minutes, MINUTE, 60), (times.hours, HOUR, 24)
    for numbers, length, size in fields:
        if length < unit:
            within = [number * length + rest for number, rest in product(numbers, within)]
        else:
            marks = b"".join(marks if n in numbers else bytes(len(marks)) for n in range(size))
    return marks, within


@lru_cache(maxsize=256)
def _every_nth(times: Times | ListedTimes, unit: int, first: int, interval: int) -> tuple[int, ...]:
    """Return the times that fall in every nth hour, minute or second of a day."""
    marks, within = _split(times, unit)
    starts = compress(range(first * unit, DAY, interval * unit), marks[first::interval])
    return tuple(start + rest for start in starts for rest in within)


@lru_cache(maxsize=1024)
def _cycle_within_days(marks: bytes, first: int, interval: int) -> Sequence[int]:
    days = range(interval // gcd(interval, len(marks)))
    return _padded(
        [marks[(first - day * len(marks)) % interval :: interval].count(1) for day in days]
    )


@lru_cache(maxsize=256)
def _cycle_of_days(length: int, interval: int) -> Sequence[int]:
    return _padded([1] * length + [0] * (length * (interval - 1)))


def _padded(cycle: list[int]) -> list[int]:
    """Go on for a year, so that any year is one slice."""
    return cycle + (cycle[:_LONGEST_YEAR] * (_LONGEST_YEAR // len(cycle) + 1))[:_LONGEST_YEAR]

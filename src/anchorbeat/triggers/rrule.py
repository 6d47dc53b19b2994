"""RFC 5545 calendar rules: their runs, and their description in words.

The runs of a rule may be centuries apart, and dateutil would walk from the rule's start for every
question. So `RuleCalendar` only asks dateutil to pick the days of one year, once for all years that
have the same calendar. Which days and times `INTERVAL` leaves repeats in a cycle of days, and that
is worked out once too.
"""

from calendar import isleap
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from datetime import datetime, time
from functools import cache, lru_cache
from itertools import compress, product
from math import gcd
from typing import Any

from dateutil import rrule

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import (
    LONGEST_WAIT,
    YEARS,
    YEARS_SEARCHED,
    Anchor,
    Bounded,
    Calendar,
    FixedTimes,
    ListedTimes,
    Pattern,
    RealTime,
    Series,
    Times,
    day_of,
    month_of,
    start_of,
)
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_reading
from anchorbeat.triggers.rrule_syntax import FREQUENCIES, Parts

_UNITS = ("year", "month", "week", "day", "hour", "minute", "second")
_EVERY_DAY = tuple((weekday, 0) for weekday in range(7))

_WITHIN_A_DAY = {"HOURLY": HOUR, "MINUTELY": MINUTE, "SECONDLY": SECOND}

# An interval that puts dateutil's second period beyond its calendar.
_ONLY_ONCE = 12 * 10_000
_FIRST_MONDAY = 4
_LONGEST_YEAR = 366


@dataclass(frozen=True, slots=True)
class CalendarRule(Pattern):
    text: str = field(compare=False)
    parts: Parts
    skips_first: str | None
    # In place of the times of day in the parts.
    times: ListedTimes | None = None

    def runs(self, anchor: Anchor) -> Series:
        parts, day = self.parts, day_of(anchor.local)
        calendar = RuleCalendar(
            _completed(parts, anchor.local), anchor.local, self.times or _times(parts, anchor.local)
        )
        skipped_to = {"day": day + 1, "month": day_of(start_of(month_of(day) + 1))}
        first = max(to_reading(anchor.local), skipped_to.get(self.skips_first or "", day) * DAY)
        if (run := calendar.after(first - 1)) is None or run - first > LONGEST_WAIT:
            raise InvalidSchedule(
                f"{shown(self.text)} has no run in {YEARS_SEARCHED} years: "
                "choose days and times that occur together"
            )
        readings = Bounded(
            calendar, first, calendar.nth(first, parts.count) if parts.count else None
        )
        is_fixed = parts.freq not in _WITHIN_A_DAY or (parts.freq == "HOURLY" and parts.byhour)
        if self.times:
            is_fixed = not self.times.in_real_time
        return (FixedTimes if is_fixed else RealTime)(readings, anchor.clock)

    def identity(self, anchor: Anchor) -> tuple[object, ...]:
        where = to_reading(anchor.local), str(anchor.clock.zone)
        times = (self.times.times, self.times.in_real_time) if self.times else ()
        return "rule", *astuple(self.parts), self.skips_first, *where, *times

    def describe(self, anchor: Anchor) -> str:
        parts = _completed(self.parts, anchor.local)
        unit, times = _UNITS[FREQUENCIES.index(parts.freq)], _times(parts, anchor.local)
        period = f"every {unit}" if parts.interval == 1 else f"every {parts.interval} {unit}s"
        when = self.times.words if self.times else describe.times_of_day(times)
        said = [when, _days_in_words(parts, unit)]
        if parts.freq in _WITHIN_A_DAY:
            said[0] = _steps_in_words(parts, anchor.local, unit, period)
        elif parts.interval > 1:
            said.append(period)
        elif not said[1].startswith("on") and not (self.times and when.startswith("every")):
            said.insert(1, period)
        count = {None: "", 1: ", once"}.get(parts.count, f", {parts.count} times")
        words = " ".join(filter(None, said)) + count
        return words + f", skipping the first {self.skips_first}" * bool(self.skips_first)

    def to_json(self) -> dict[str, Any]:
        return {"every": self.text}


def _completed(parts: Parts, origin: datetime) -> Parts:
    """Fill in the days that the standard takes from the start."""
    if parts.byweekno or parts.byyearday or parts.bymonthday or parts.byday:
        return parts
    if parts.freq == "YEARLY":
        return replace(parts, bymonth=parts.bymonth or (origin.month,), bymonthday=(origin.day,))
    if parts.freq == "MONTHLY":
        return replace(parts, bymonthday=(origin.day,))
    return replace(parts, byday=((origin.weekday(), 0),) if parts.freq == "WEEKLY" else _EVERY_DAY)


@lru_cache(maxsize=4096)
def _times(parts: Parts, origin: datetime) -> Times:
    unit = _WITHIN_A_DAY.get(parts.freq, DAY)
    return Times(
        parts.byhour or (tuple(range(24)) if unit <= HOUR else (origin.hour,)),
        parts.byminute or (tuple(range(60)) if unit <= MINUTE else (origin.minute,)),
        parts.bysecond or (tuple(range(60)) if unit <= SECOND else (origin.second,)),
        origin.microsecond,
    )


def _steps_in_words(parts: Parts, origin: datetime, unit: str, period: str) -> str:
    """Say at which times a rule that repeats within a day runs."""
    times, name = _times(parts, origin), f"{unit}s"
    if (24 if unit == "hour" else 60) % parts.interval == 0:  # Then every day has the same ones.
        first = getattr(origin, unit)
        kept: Any = tuple(n for n in getattr(times, name) if (n - first) % parts.interval == 0)
        return describe.times_of_day(replace(times, **{name: kept}))
    if origin.time() != time():
        period += f" counted from {describe.time_of_day(origin.time())}"
    if parts.byhour or parts.byminute or parts.bysecond:
        period += f", where that matches '{describe.times_of_day(times)}'"
    return period


def _days_in_words(parts: Parts, unit: str) -> str:
    def positions(numbers: tuple[int, ...]) -> str:
        from_end = [describe.ordinal(n) for n in numbers if n < 0]
        return describe.listed(
            describe.ranges((n for n in numbers if n > 0), describe.ordinal) + from_end
        )

    plain = [weekday + 1 for weekday, n in parts.byday if not n]
    kinds = {(1, 2, 3, 4, 5): ["weekday"], (1, 2, 3, 4, 5, 6, 7): ["day"]}
    period = "month" if parts.bymonth else unit
    days = describe.weekdays(plain) + [
        f"the {describe.ordinal(n)} {describe.WEEKDAYS[weekday + 1]} of the {period}"
        for weekday, n in parts.byday
        if n
    ]
    conditions = [
        f"the {positions(numbers)} {what}"
        for numbers, what in (
            (parts.bymonthday, "day of the month"),
            (parts.byyearday, "day of the year"),
            (parts.byweekno, "week of the year"),
        )
        if numbers
    ]
    if days and (len(plain) < 7 or (unit in _UNITS[:3] and not conditions)):
        conditions.append(describe.listed(days, "or" if conditions or parts.bysetpos else "and"))
    said = " if it falls on ".join(conditions)
    if parts.bysetpos:
        is_simple = plain and not (parts.bymonthday or parts.byyearday or parts.byweekno)
        kind = (
            describe.listed(kinds.get(tuple(plain), days), "or") if is_simple else f"match ({said})"
        )
        said = f"the {positions(parts.bysetpos)} {kind} of the {unit}"
    months = f"in {describe.months(parts.bymonth)}" if parts.bymonth else ""
    return f"{'on ' * bool(said)}{said} {months}".strip()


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
        unit, interval = _WITHIN_A_DAY.get(self.parts.freq), self.parts.interval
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
        unit = _WITHIN_A_DAY.get(self.parts.freq, DAY)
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
        if unit := _WITHIN_A_DAY.get(parts.freq):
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

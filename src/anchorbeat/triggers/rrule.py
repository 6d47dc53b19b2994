"""RFC 5545 calendar rules: their runs, and their description in words.

A rule repeats by a *period*, from a year down to a second. Its BY parts pick days and times of day,
and INTERVAL keeps only those in every nth period, counted from the one that holds the start.

dateutil would walk from the rule's start for every question. So it is only asked to pick the days
of one year, once for all years that have the same calendar, and the rest is arithmetic.
"""

from array import array
from calendar import isleap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from datetime import datetime, time
from functools import lru_cache
from typing import Any

from dateutil import rrule

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import (
    LATEST,
    LONGEST_WAIT,
    YEARS_OF_EVERY_KIND,
    YEARS_SEARCHED,
    Anchor,
    Bounded,
    Calendar,
    FixedTimes,
    Pattern,
    RealTime,
    Series,
    Times,
    day_of,
    first_day_of,
    month_of,
    weekday_of,
)
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_reading

FREQUENCIES = {
    "YEARLY": "year",
    "MONTHLY": "month",
    "WEEKLY": "week",
    "DAILY": "day",
    "HOURLY": "hour",
    "MINUTELY": "minute",
    "SECONDLY": "second",
}
_WITHIN_A_DAY = {"HOURLY": HOUR, "MINUTELY": MINUTE, "SECONDLY": SECOND}
_EVERY_DAY = tuple((weekday, 0) for weekday in range(7))

# An interval that puts dateutil's second period beyond its calendar.
_ONLY_ONCE = 12 * 10_000


@dataclass(frozen=True, slots=True)
class Parts:
    """A rule's parts, under the standard's names. Stored fingerprints depend on their order."""

    freq: str
    interval: int = 1
    count: int | None = None
    wkst: int = 0
    bymonth: tuple[int, ...] = ()
    byweekno: tuple[int, ...] = ()
    byyearday: tuple[int, ...] = ()
    bymonthday: tuple[int, ...] = ()
    # A weekday from Monday as 0, and which of them in the month or year: 0 for all.
    byday: tuple[tuple[int, int], ...] = ()
    byhour: tuple[int, ...] = ()
    byminute: tuple[int, ...] = ()
    bysecond: tuple[int, ...] = ()
    bysetpos: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class ListedTimes:
    """Times of day, in order. Lists are compared by their description, which is quicker."""

    words: str
    times: tuple[int, ...] = field(compare=False)
    in_real_time: bool = False


@dataclass(frozen=True)
class CalendarRule(Pattern):
    text: str = field(compare=False)
    parts: Parts
    # For a phrase with "next": "day" or "month", if the one that holds the start has no run.
    skips_first: str | None = None
    # A phrase's times replace those in the parts. They need not be every combination of some
    # hours and minutes.
    times: ListedTimes | None = None

    def runs(self, anchor: Anchor) -> Series:
        parts, day = self.parts, day_of(anchor.local)
        calendar = RuleCalendar(parts, anchor.local, self.times)
        skipped_to = {"day": day + 1, "month": first_day_of(month_of(day) + 1)}
        first = max(to_reading(anchor.local), skipped_to.get(self.skips_first or "", day) * DAY)
        if calendar.after(first - 1, limit=first + LONGEST_WAIT) is None:
            raise InvalidSchedule(
                f"{shown(self.text)} has no run in {YEARS_SEARCHED} years: "
                "choose days and times that occur together"
            )
        last = calendar.nth(first, parts.count) if parts.count else LATEST
        readings = Bounded(calendar, first, last)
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
        unit, times = FREQUENCIES[parts.freq], _times(parts, anchor.local)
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
    if days and (len(plain) < 7 or (unit in ("year", "month", "week") and not conditions)):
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


class RuleCalendar(Calendar):
    """A day's *wait* is the number of periods from its midnight to one that INTERVAL keeps."""

    def __init__(self, parts: Parts, origin: datetime, listed: ListedTimes | None) -> None:
        self._parts, self._listed = _completed(parts, origin), listed
        self._first_period = self._period(to_reading(origin))
        self._times = times = _times(parts, origin)
        # The hours say which period of a day a time is in. For shorter periods, so do the
        # minutes, and then the seconds. The remaining fields are the same in every period.
        fields = times.hours, times.minutes, times.seconds
        depth = {"HOURLY": 1, "MINUTELY": 2, "SECONDLY": 3}.get(parts.freq, 0)
        self._periods = _periods_by_wait(fields[:depth], parts.interval)
        self._rest = fields[depth:]

    def days_in(self, year: int) -> Sequence[int]:
        return _picked(self._parts, year)

    def days(self, first: int, last: int) -> Iterator[int]:
        days, interval = super().days(first, last), self._parts.interval
        if self._parts.freq in ("YEARLY", "MONTHLY", "WEEKLY"):
            return days
        # A shorter period picks every day by default, and may yet run on few. This passes over the
        # others several times as fast as `times_on` would.
        origin, per_day = self._first_period, self._period(DAY)
        return (day for day in days if (origin - day * per_day) % interval in self._periods)

    def times_on(self, day: int) -> Sequence[int]:
        wait = (self._first_period - self._period(day * DAY)) % self._parts.interval
        if wait not in self._periods:
            return ()
        if self._listed:
            return self._listed.times
        # `Times` only adds its fields up, so minutes or seconds may be counted from midnight.
        hours, minutes, seconds = [(0,), (0,), self._periods[wait], *self._rest][-3:]
        return Times(hours, minutes, seconds, self._times.fraction)

    def nth(self, first: int, n: int) -> int:
        """Return the nth reading from the first on, or LATEST if the calendar ends before it."""
        n += self.count(first // DAY * DAY - 1, first - 1)
        for day in self.days(first // DAY, LATEST // DAY):
            if n <= len(times := self.times_on(day)):
                return day * DAY + times[n - 1]
            n -= len(times)
        return LATEST

    def _period(self, reading: int) -> int:
        """Number the periods, and return the one that holds a reading."""
        if self._parts.freq in ("YEARLY", "MONTHLY"):
            return month_of(reading // DAY) // (12 if self._parts.freq == "YEARLY" else 1)
        if self._parts.freq == "WEEKLY":  # The first day of 1970 was three days after a Monday.
            return (reading // DAY + 3 - self._parts.wkst) // 7
        return reading // _WITHIN_A_DAY.get(self._parts.freq, DAY)


@lru_cache(maxsize=1024)
def _periods_by_wait(fields: tuple[Sequence[int], ...], interval: int) -> dict[int, Any]:
    """Return the periods of a day that the fields allow, numbered from midnight, for each wait."""
    periods, groups = [0], defaultdict[int, Any](lambda: array("i"))
    for numbers in fields:
        periods = [60 * period + number for period in periods for number in numbers]
    for period in periods:
        groups[period % interval].append(period)
    return groups


@lru_cache(maxsize=16384)
def _picked(parts: Parts, year: int) -> Sequence[int]:
    """Return the days of a year that the BY parts pick, whatever INTERVAL says."""
    alike = _YEAR_OF_KIND[_kind_of(year)]
    if alike != year:
        shift = first_day_of(12 * year) - first_day_of(12 * alike)
        return array("i", [day + shift for day in _picked(parts, alike)])
    # BYSETPOS and a numbered BYDAY count within the period, so a monthly rule is asked by month.
    is_monthly = parts.freq == "MONTHLY"
    periods = (
        rrule.rrule(
            rrule.MONTHLY if is_monthly else rrule.YEARLY,
            dtstart=datetime(year, month, 1),
            interval=_ONLY_ONCE,
            wkst=parts.wkst,
            bymonth=parts.bymonth or None,
            byweekno=parts.byweekno or None,
            byyearday=parts.byyearday or None,
            bymonthday=parts.bymonthday or None,
            byweekday=[rrule.weekday(weekday, n or None) for weekday, n in parts.byday] or None,
            bysetpos=parts.bysetpos or None,
        )
        for month in (range(1, 13) if is_monthly else [1])
    )
    return array("i", [day_of(day) for period in periods for day in period])


def _kind_of(year: int) -> tuple[int, bool, bool]:
    """Return what decides a year's calendar and its week numbers."""
    return weekday_of(first_day_of(12 * year)), isleap(year), isleap(year - 1)


_YEAR_OF_KIND = {_kind_of(year): year for year in YEARS_OF_EVERY_KIND}

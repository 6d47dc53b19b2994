"""Calendar rules as patterns: their runs, and their words."""

from dataclasses import astuple, dataclass, field, replace
from datetime import datetime, time
from functools import lru_cache
from typing import Any

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import Anchor, Pattern, Series
from anchorbeat.triggers.bounded import Bounded
from anchorbeat.triggers.calendar.days import (
    LONGEST_WAIT,
    YEARS_SEARCHED,
    ListedTimes,
    Times,
    day_of,
    month_of,
    start_of,
)
from anchorbeat.triggers.calendar.rule_days import WITHIN_A_DAY, RuleCalendar
from anchorbeat.triggers.calendar.syntax import FREQUENCIES, Parts
from anchorbeat.triggers.clocks.local_time import FixedTimes, RealTime
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_reading

_UNITS = ("year", "month", "week", "day", "hour", "minute", "second")
_EVERY_DAY = tuple((weekday, 0) for weekday in range(7))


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
        is_fixed = parts.freq not in WITHIN_A_DAY or (parts.freq == "HOURLY" and parts.byhour)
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
        if parts.freq in WITHIN_A_DAY:
            said[0] = _steps_in_words(parts, anchor.local, unit, period)
        elif parts.interval > 1:
            said.append(period)
        elif not said[1].startswith("on") and not (self.times and when.startswith("every")):
            said.insert(1, period)
        words = " ".join(filter(None, said)) + f", {parts.count} times" * bool(parts.count)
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
    unit = WITHIN_A_DAY.get(parts.freq, DAY)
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

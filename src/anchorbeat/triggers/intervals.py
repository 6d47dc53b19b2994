"""Lengths of time, and runs that are a fixed length apart.

A length is read from a number, a timedelta, ISO 8601 or words. The runs of an `Interval` are at
`anchor + n * length`, and are found by arithmetic however far away the anchor is.
"""

import math
import re
from contextlib import suppress
from datetime import time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from dateutil.relativedelta import relativedelta
from msgspec import Struct

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import Anchor, FixedTimes, Pattern, Series
from anchorbeat.triggers.datetimes import DEFAULT_ANCHOR
from anchorbeat.triggers.instants import (
    DAY,
    HOUR,
    MICROSECOND,
    MINUTE,
    SECOND,
    to_local,
    to_reading,
)

AVERAGE_MONTH = 2_629_746 * SECOND

_LONGEST_TEXT = 200
_MOST_YEARS = 100

_MONTHS = {"year": 12, "quarter": 3, "month": 1}
_DAYS = {"fortnight": 14 * DAY, "week": 7 * DAY, "day": DAY}
_ELAPSED = {"hour": HOUR, "minute": MINUTE, "second": SECOND, "millisecond": 1000, "microsecond": 1}
SPELLINGS = {
    spelling: unit
    for unit, others in {
        "year": "y yr yrs yearly annually",
        "quarter": "quarterly",
        "month": "mo mos monthly",
        "fortnight": "fortnightly",
        "week": "w wk wks weekly",
        "day": "d daily",
        "hour": "h hr hrs hourly",
        "minute": "m min mins minutely",
        "second": "s sec secs secondly",
        "millisecond": "ms msec",
        "microsecond": "us µs μs usec",
    }.items()
    for spelling in (unit, f"{unit}s", *others.split())
}

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_TERM = re.compile(rf"{_NUMBER} ?([^\W\d]+)(?:,? and |, ?| )?")
# As Go's cron and AWS write an interval.
_OTHER_TOOLS = re.compile(r"@every (.+)|rate ?\( ?(.+?) ?\)")
_LONE_M = re.compile(r"(?<![^\W\d])[mM](?![^\W\d])")
_ISO_UNITS = ("year", "month", "week", "day", "hour", "minute", "second")
_ISO = re.compile(
    f"p(?:{_NUMBER}y)?(?:{_NUMBER}m)?(?:{_NUMBER}w)?(?:{_NUMBER}d)?(?:t(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?)?"
)

Terms = dict[str, Fraction]


class Length(NamedTuple):
    months: int
    microseconds: int
    # Whether it is counted on the wall clock, rather than in elapsed time.
    on_calendar: bool

    @lru_cache(maxsize=1024)  # noqa: B019
    def __str__(self) -> str:
        """Return words that read back as the same length."""
        sizes = dict(_ELAPSED)
        if self.on_calendar:
            whole_weeks = self.microseconds % _DAYS["week"] == 0
            sizes = ({"week": _DAYS["week"]} if whole_weeks else {"day": DAY}) | sizes
        amounts = dict(zip(("year", "month"), divmod(self.months, 12), strict=True))
        rest = self.microseconds
        for unit, size in sizes.items():
            amounts[unit], rest = divmod(rest, size)
        return " ".join(f"{n} {unit}{'s' * (n > 1)}" for unit, n in amounts.items() if n)


def read_length(value: object) -> Length | None:
    """Return None for what is no length at all, and raise for one that cannot be used."""
    if isinstance(value, str):
        return _from_text(value) if len(value) <= _LONGEST_TEXT else None
    if isinstance(value, timedelta):
        return _checked({"microsecond": Fraction(value // MICROSECOND)}, value)
    if isinstance(value, relativedelta):
        return _checked(_relative_terms(value), value)
    if isinstance(value, int | float | Decimal | Fraction) and not isinstance(value, bool):
        is_finite = isinstance(value, int) or math.isfinite(value)
        return _checked({"second": Fraction(value)}, value) if is_finite else None
    return None


def duration(value: object, what: str) -> int:
    """Return the microseconds of a keyword such as `grace`."""
    with suppress(InvalidSchedule):
        if (length := read_length(value)) and not length.months:
            return length.microseconds
    raise InvalidSchedule(
        f"{what}={shown(value)} is not a fixed length of time, above zero and up to {_MOST_YEARS} "
        "years: use seconds, a timedelta, or words such as '5 minutes' or '30 days'"
    )


@lru_cache(maxsize=4096)
def _from_text(value: str) -> Length | None:
    text = " ".join(value.lower().split()).removeprefix("every ")
    if other_tools := _OTHER_TOOLS.fullmatch(text):
        text = other_tools[1] or other_tools[2]
    terms = _text_terms(text.removeprefix("-"))
    if not terms:
        return None
    if _may_mean_months(value, text, list(terms)):
        amount = f"{float(terms['minute']):g}"
        minutes = f"{amount}m" if len(terms) == 1 else f"{amount}min"
        raise InvalidSchedule(
            f"{shown(value)} could mean minutes or months: "
            f"write '{minutes}' for minutes, or '{amount}mo' for months"
        )
    sign = -1 if text.startswith("-") else 1
    return _checked({unit: sign * amount for unit, amount in terms.items()}, value)


def _may_mean_months(value: str, text: str, units: list[str]) -> bool:
    """Many tools write months as M, and people do in "1y6m". The units beside it may settle it."""
    letter = _LONE_M.search(value)
    if not letter or _ISO.fullmatch(text.removeprefix("-")):
        return False
    place = units.index("minute")
    before, after = ["", *units][place], [*units, ""][place + 1]
    if before == "hour" or after == "second":
        return False
    return letter[0] == "M" or before == "year" or after in _DAYS


def _text_terms(text: str) -> Terms | None:
    if text in SPELLINGS:
        return {SPELLINGS[text]: Fraction(1)}
    if re.fullmatch(_NUMBER, text):
        return {"second": Fraction(text)}
    if match := _ISO.fullmatch(text):
        return {unit: Fraction(n) for unit, n in zip(_ISO_UNITS, match.groups(), strict=True) if n}
    found = _TERM.findall(text)
    terms = {SPELLINGS[word]: Fraction(n) for n, word in found if word in SPELLINGS}
    return terms if len(terms) == len(found) and not _TERM.sub("", text) else None


def _relative_terms(value: relativedelta) -> Terms:
    amounts = {unit: getattr(value, f"{unit}s") for unit in (*_ISO_UNITS, "microsecond")}
    del amounts["week"]  # It is a view of the days.
    if value != relativedelta(**{f"{unit}s": amount for unit, amount in amounts.items()}):
        raise InvalidSchedule(
            f"{shown(value)} names a date or time, and not only a length: "
            "use its plural keywords, and give the date or time as start="
        )
    return {unit: Fraction(amount) for unit, amount in amounts.items()}


def _checked(terms: Terms, value: object) -> Length:
    months, days, elapsed = (
        sum(amount * sizes[unit] for unit, amount in terms.items() if unit in sizes)
        for sizes in (_MONTHS, _DAYS, _ELAPSED)
    )
    length = Length(int(months), round(days + elapsed), bool(months) or days >= DAY)
    total = length.months * AVERAGE_MONTH + length.microseconds
    if months != length.months:
        remedy = "has a fraction of a month, and months differ in length: use days or weeks"
    elif total <= 0 or min(terms.values()) < 0:
        remedy = "is zero or negative: use a positive length, such as '10 minutes'"
    elif total > _MOST_YEARS * 12 * AVERAGE_MONTH:
        remedy = f"is too long: use at most {_MOST_YEARS} years (a number counts seconds)"
    else:
        return length
    raise InvalidSchedule(f"{shown(value)} {remedy}")


class Interval(Pattern, Struct, frozen=True):
    length: Length

    def runs(self, anchor: Anchor) -> Series:
        months, step, on_calendar = self.length
        if not on_calendar:
            return _Steps(anchor.instant, step)
        origin = to_reading(anchor.local)
        readings = _MonthSteps(origin, step, months) if months else _Steps(origin, step)
        return FixedTimes(readings, anchor.clock)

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


class _Steps(Series, Struct, frozen=True):
    origin: int
    step: int

    def after(self, instant: int) -> int:
        return self._nth(self._index(instant) + 1)

    def count(self, after: int, until: int) -> int:
        return self._index(until) - self._index(after)

    def _nth(self, n: int) -> int:
        return self.origin + n * self.step

    def _index(self, instant: int) -> int:
        """Return the number of the last step at or before an instant."""
        return (instant - self.origin) // self.step


class _MonthSteps(_Steps, frozen=True):
    """Each step is some months longer."""

    months: int

    def _nth(self, n: int) -> int:
        # Always from the origin, so that a short month does not move the later ones.
        moved = to_local(self.origin) + relativedelta(months=n * self.months)
        return to_reading(moved) + n * self.step

    def _index(self, instant: int) -> int:
        n = (instant - self.origin) // (self.months * AVERAGE_MONTH + self.step)
        # Real months stray from the average by a few days at most.
        return next(near for near in (n + 1, n, n - 1) if self._nth(near) <= instant)

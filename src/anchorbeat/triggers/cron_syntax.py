"""The syntax of cron fields, and how the schedules of Quartz, Spring, AWS and systemd map to it.

croniter is not used, because it takes `5-5` for every value, accepts `*/120`, lacks `LW`, and
hashes aliases that should stay as they are.
"""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple, NoReturn

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import weekday_of

# A hashed day of the month is drawn from the days that every month has.
_HASHED_DAYS = range(1, 29)
_HASHED = re.compile(r"[H#](?:\((\w+)-(\w+)\))?(?:/(\d+))?")
_RANGE = re.compile(r"(?:\*|(\w+)(?:-(\w+))?)(?:/(\d+))?")

# A number in the weekday field, unless it is a step or says which one of the month.
_WEEKDAY_NUMBER = re.compile(r"(?<![/#\d])\d+")
_YEARS = re.compile(r"(\d{4})(?:-(\d{4}))?")
_SYSTEMD = re.compile(
    r"(?:ONCALENDAR ?= ?)?(?:(?P<weekday>[A-Z][A-Z,.-]+) )?"
    r"(?:(?:\*-)?(?P<month>[\d*,./]+)(?P<direction>[-~])(?P<day>[\d*,./]+)(?: |$))?"
    r"(?:(?P<hour>[\d*,./]+):(?P<minute>[\d*,./]+)(?::(?P<second>[\d*,./]+))?)?"
)


@dataclass(frozen=True, eq=False)
class Field:
    name: str
    values: range
    names: Mapping[str, int] = field(default_factory=dict)


def _spellings(names: tuple[str, ...], values: range) -> dict[str, int]:
    return {name.upper(): n for n in values for name in (names[n], names[n][:3])}


SECOND = Field("second", range(60))
MINUTE = Field("minute", range(60))
HOUR = Field("hour", range(24))
DAY = Field("day of month", range(1, 32))
MONTH = Field("month", range(1, 13), _spellings(describe.MONTHS, range(1, 13)))
WEEKDAY = Field("weekday", range(7), {**_spellings(describe.WEEKDAYS, range(7)), "7": 7})
FIELDS = MINUTE, HOUR, DAY, MONTH, WEEKDAY


class Special(NamedTuple):
    """A day whose date depends on the month: L, L-2, LW, 15W, L5 or 5#3."""

    # The same for all ways of writing it. Stored fingerprints contain it.
    spelling: str
    words: str
    # It is the nth of the month's days that fall on these weekdays, from the end if n is negative.
    # Only in 15W is n a date, and the nearest of those days is meant.
    weekdays: Container[int]
    n: int

    def within(self, month: range) -> list[int]:
        """Return it as one of a month's days, or nothing if the month lacks it."""
        days = [day for day in month if weekday_of(day) in self.weekdays]
        if self.spelling == f"{self.n}W":
            is_in_month = self.n <= len(month)
            return [min(days, key=lambda day: abs(day - month[self.n - 1]))] if is_in_month else []
        return (days if self.n > 0 else days[::-1])[abs(self.n) - 1 : abs(self.n)]


class Choice(NamedTuple):
    numbers: tuple[int, ...]
    specials: tuple[Special, ...]

    @property
    def spellings(self) -> tuple[str, ...]:
        return tuple(special.spelling for special in self.specials)


@lru_cache(maxsize=65536)
def read_field(field: Field, text: str) -> Choice:
    numbers: set[int] = set()
    specials = set()
    for item in text.split(","):
        if special := _special(field, item):
            specials.add(special)
        else:
            numbers.update(
                _numbers(field, "*" if item == "?" and field in (DAY, WEEKDAY) else item)
            )
    return Choice(tuple(sorted(numbers)), tuple(sorted(specials)))


def is_hashed(text: str) -> bool:
    return any(_HASHED.fullmatch(item) for item in text.split(","))


def without_hashes(field: Field, text: str, name: str | None) -> str:
    """Replace each hashed item by the name's choice, or by the lowest if there is no name."""
    digest = blake2b(f"{field.name}:{name}".encode(), digest_size=8).digest()
    return _picked(field, text, 0 if name is None else int.from_bytes(digest))


def hashed_variants(field: Field, text: str) -> list[str]:
    """Return the field as different names would have it, with each choice of each item."""
    return list(dict.fromkeys(_picked(field, text, pick) for pick in range(len(field.values))))


def _picked(field: Field, text: str, pick: int) -> str:
    items = [_hashed_choices(field, item) for item in text.split(",")]
    return ",".join([choices[pick % len(choices)] for choices in items])


@lru_cache(maxsize=1024)
def _hashed_choices(field: Field, item: str) -> tuple[str, ...]:
    if not (match := _HASHED.fullmatch(item)):
        return (item,)
    low, high, step_text = match.groups()
    values = (
        _between(field, low, high) if low else [*(_HASHED_DAYS if field is DAY else field.values)]
    )
    step = min(_step(field, item, step_text), len(values)) if step_text else len(values)
    return tuple(",".join(map(str, values[first::step])) for first in range(step))


def _special(field: Field, item: str) -> Special | None:
    workdays = range(1, 6)
    if field is DAY and item == "LW":
        return Special(item, "last weekday", workdays, -1)
    if field is DAY and (match := re.fullmatch(r"L(?:-(\d+))?", item)):
        if (back := int(match[1] or 0)) > 30:
            _refuse(field, item, "a month has at most 30 days before its last, so use L-1 to L-30")
        words = f"{describe.ordinal(-1 - back)} day"
        return Special(f"L-{back}" if back else "L", words, WEEKDAY.values, -1 - back)
    if field is DAY and (match := re.fullmatch(r"(\d+)W", item)):
        date = _number(field, match[1])
        return Special(f"{date}W", f"weekday nearest the {describe.ordinal(date)}", workdays, date)
    if field is WEEKDAY and (match := re.fullmatch(r"L(\w+)|(\w+)L|(\w+)#(\d+)", item)):
        if (n := int(match[4] or -1)) not in (-1, *range(1, 6)):
            _refuse(field, item, "a weekday comes at most five times a month, so use #1 to #5")
        weekday = _number(field, match[1] or match[2] or match[3]) % 7
        words = f"the {describe.ordinal(n)} {describe.WEEKDAYS[weekday]} of the month"
        return Special(f"{weekday}#{n}" if n > 0 else f"L{weekday}", words, (weekday,), n)
    return None


def _numbers(field: Field, item: str) -> list[int]:
    if not (match := _RANGE.fullmatch(item)):
        _refuse(field, item, "write a number, a range such as 1-5, a step such as */2, or *")
    low, high, step = match.groups()
    if low is None:
        values = list(field.values)
    else:
        values = _between(field, low, high or (str(field.values[-1]) if step else low))
    return values[:: _step(field, item, step) if step else 1]


def _between(field: Field, low: str, high: str) -> list[int]:
    """A range that ends before it starts wraps around."""
    first, last, size = _number(field, low), _number(field, high), len(field.values)
    numbers = range(first, last + 1 if first <= last else last + size + 1)
    return [field.values[(number - field.values.start) % size] for number in numbers]


def _number(field: Field, text: str) -> int:
    if text in field.names:
        return field.names[text]
    if not text.isdecimal() or int(text) not in field.values:
        named = f", or a name such as {next(iter(field.names))[:3]}" if field.names else ""
        _refuse(field, text, f"use {field.values[0]} to {field.values[-1]}{named}")
    return int(text)


def _step(field: Field, item: str, text: str) -> int:
    if not 1 <= int(text) <= len(field.values):
        remedy = f"use a step of 1 to {len(field.values)}, or every() for a longer interval"
        _refuse(field, item, remedy)
    return int(text)


def _refuse(field: Field, item: str, remedy: str) -> NoReturn:
    raise InvalidSchedule(f"{shown(item)} is not a valid {field.name}: {remedy}")


class Equivalent(NamedTuple):
    tool: str
    expression: str
    second: str
    bounds: str

    def __str__(self) -> str:
        second = f", second={self.second!r}" * (self.second != "0")
        return f"cron({self.expression!r}{second}{self.bounds})"


def equivalents(fields: list[str]) -> Iterator[Equivalent]:
    """Quartz and AWS need a ? for one of the day fields, and its place tells them apart."""
    if len(fields) == 6 and "?" in (fields[2], fields[4]):
        yield from _translated("AWS", ["0", *fields], sunday=1)
    elif len(fields) in (6, 7):
        if "?" in (fields[3], fields[5]):
            yield from _translated("Quartz", fields, sunday=1)
        # Spring wants both day fields to match, which five fields cannot always say.
        if len(fields) == 6 and {fields[3], fields[5]} & {"*", "?"}:
            yield from _translated("Spring", fields, sunday=0)


def from_systemd(text: str) -> Equivalent | None:
    """Return the equivalent of a calendar event, unless it has a year or could be plain words."""
    text = " ".join(text.upper().split())
    match = _SYSTEMD.fullmatch(text)
    if not match or not re.search(r"\*|\d(/|\.\.)\d+:|:\d+/", text):
        return None
    field = {name: value.replace("..", "-") for name, value in match.groupdict("").items()}
    day, weekday = field["day"] or "*", field["weekday"] or "*"
    if field["direction"] == "~":
        if not day.isdecimal():
            return None
        day = f"L-{int(day) - 1}"
    if "*" not in (day, weekday):
        # systemd wants both to match. Cron can say that of a weekday in one week of the month.
        weeks = {f"{7 * n - 6}-{7 * n}": n for n in range(1, 5)}
        if not (week := weeks.get(re.sub(r"\b0", "", day))) or not weekday.isalpha():
            return None
        day, weekday = "*", f"{weekday}#{week}"
    fields = field["minute"] or "0", field["hour"] or "0", day, field["month"] or "*", weekday
    return Equivalent("systemd", " ".join(fields), field["second"].replace("00", "0") or "0", "")


def _translated(tool: str, fields: list[str], sunday: int) -> Iterator[Equivalent]:
    second, minute, hour, day, month, weekday, year = [*fields, "*"][:7]
    names = {str(n): describe.WEEKDAYS[n - sunday][:3].upper() for n in range(sunday, 8)}
    years = _YEARS.fullmatch(year)
    if (year != "*" and not years) or set(_WEEKDAY_NUMBER.findall(weekday)) - names.keys():
        return
    if tool == "Spring" and "/" in weekday:  # Its steps count from Monday.
        return
    weekday = _WEEKDAY_NUMBER.sub(lambda number: names[number[0]], weekday)
    days = [day, month, "SAT" if weekday == "L" and sunday else weekday]
    expression = " ".join([minute, hour, *("*" if each == "?" else each for each in days)])
    bounds = f", start='{years[1]}-01-01', until='{years[2] or years[1]}-12-31'" if years else ""
    yield Equivalent(tool, expression, second, bounds)

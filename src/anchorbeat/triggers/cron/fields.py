"""The syntax of cron fields.

They are read here, because croniter takes `5-5` for every value, accepts `*/120`, lacks `LW`, and
hashes aliases that should stay as they are.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple, NoReturn

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe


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

# Every month has these.
_HASHED_DAYS = range(1, 29)
_HASHED = re.compile(r"[H#](?:\((\w+)-(\w+)\))?(?:/(\d+))?")
_RANGE = re.compile(r"(?:\*|(\w+)(?:-(\w+))?)(?:/(\d+))?")


class Choice(NamedTuple):
    numbers: tuple[int, ...]
    # Days that depend on the month, in one spelling: L, L-2, LW, 15W, L5 and 5#3.
    specials: tuple[str, ...]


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


@lru_cache(maxsize=4096)
def is_hashed(text: str) -> bool:
    return any(_HASHED.fullmatch(item) for item in text.split(","))


def without_hashes(field: Field, text: str, name: str | None) -> str:
    """Replace each hashed item by the name's choice, or by the lowest if there is no name."""
    if not is_hashed(text):
        return text
    digest = blake2b(f"{field.name}:{name}".encode(), digest_size=8).digest()
    return _picked(field, text, 0 if name is None else int.from_bytes(digest))


def hashed_variants(field: Field, text: str) -> list[str]:
    """Return the field as different names would have it, with each choice of each item."""
    return list(dict.fromkeys(_picked(field, text, pick) for pick in range(len(field.values))))


def _picked(field: Field, text: str, pick: int) -> str:
    choices = (_hashed_choices(field, item) for item in text.split(","))
    return ",".join(choice[pick % len(choice)] for choice in choices)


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


def _special(field: Field, item: str) -> str | None:
    if field is DAY and item in ("L", "LW"):
        return item
    if field is DAY and (match := re.fullmatch(r"L-(\d+)", item)):
        if int(match[1]) > 30:
            _refuse(field, item, "a month has at most 30 days before its last, so use L-1 to L-30")
        return f"L-{int(match[1])}" if int(match[1]) else "L"
    if field is DAY and (match := re.fullmatch(r"(\d+)W", item)):
        return f"{_number(field, match[1])}W"
    if field is WEEKDAY and (match := re.fullmatch(r"L(\w+)|(\w+)L", item)):
        return f"L{_number(field, match[1] or match[2]) % 7}"
    if field is WEEKDAY and (match := re.fullmatch(r"(\w+)#(\d+)", item)):
        if not 1 <= int(match[2]) <= 5:
            _refuse(field, item, "a weekday comes at most five times a month, so use #1 to #5")
        return f"{_number(field, match[1]) % 7}#{int(match[2])}"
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
    if text == "R":
        _refuse(field, text, "a random value would differ in every process, so use H")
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

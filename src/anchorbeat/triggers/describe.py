"""The pieces of English that descriptions of triggers are made of."""

from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, time
from functools import lru_cache
from itertools import groupby

from anchorbeat.triggers.base import Times
from anchorbeat.triggers.instants import to_local

# Not from the standard library, whose names follow the locale.
WEEKDAYS = ("Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
MONTHS = (
    *("", "January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)

_MOST_TIMES_LISTED = 4


def listed(parts: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(parts[:-1])} {last} {parts[-1]}" if len(parts) > 1 else parts[0]


def ranges(numbers: Iterable[int], name: Callable[[int], str] = str, to: str = " to ") -> list[str]:
    """Name some numbers in order, with three or more in a row as one range."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        names = [name(number) for _, number in pairs]
        parts += [f"{names[0]}{to}{names[-1]}"] if len(names) > 2 else names
    return parts


def ordinal(number: int) -> str:
    """Negative numbers count from the end."""
    if number < 0:
        return "last" if number == -1 else f"{ordinal(-number)} last"
    ending = "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{ending}"


def period(length: str) -> str:
    return f"every {length.removeprefix('1 ') if length.count(' ') == 1 else length}"


def weekdays(numbers: Iterable[int]) -> list[str]:
    """Sunday may be 0 or 7, and is named last."""
    return ranges({number or 7 for number in numbers}, WEEKDAYS.__getitem__)


def months(numbers: Iterable[int]) -> str:
    return listed(ranges(numbers, MONTHS.__getitem__))


def time_of_day(value: time) -> str:
    return value.isoformat("auto" if value.second or value.microsecond else "minutes")


def moment(value: date) -> str:
    if not isinstance(value, datetime):
        return value.isoformat()
    return f"{value.date()} {time_of_day(value.time())}"


def are_few(times: Times) -> bool:
    return len(times) <= _MOST_TIMES_LISTED


@lru_cache(maxsize=4096)
def times_of_day(times: Times) -> str:
    if are_few(times):
        return "at " + listed([time_of_day(to_local(each).time()) for each in times])
    if times.seconds == times.minutes == (0,) and _step(times.hours, 24):
        return _chosen(times.hours, "hour", 24)
    parts = [] if times.seconds == (0,) else [_chosen(times.seconds, "second", 60)]
    if not parts:
        parts.append(_chosen(times.minutes, "minute", 60))
    elif len(times.minutes) < 60 or parts[0].startswith("at"):
        parts.append(_within(times.minutes, "minute", 60))
    if len(times.hours) < 24 or not (_step(times.minutes, 60) or parts[-1].startswith("every")):
        parts.append(_within(times.hours, "hour", 24))
    return " ".join(parts)


def _step(numbers: tuple[int, ...], size: int) -> int | None:
    """Return the distance between numbers that go evenly around the clock from zero."""
    step = size // len(numbers)
    return step if len(numbers) > 1 and numbers == tuple(range(0, size, step)) else None


def _chosen(numbers: tuple[int, ...], unit: str, size: int) -> str:
    if step := _step(numbers, size):
        return f"every {unit}" if step == 1 else f"every {step} {unit}s"
    return f"at {_numbered(numbers, unit)}"


def _within(numbers: tuple[int, ...], unit: str, size: int) -> str:
    if step := _step(numbers, size):
        return f"of every {unit}" if step == 1 else f"of every {ordinal(step)} {unit}"
    if unit == "hour" and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"between {numbers[0]:02}:00 and {numbers[-1]:02}:59"
    return f"of {_numbered(numbers, unit)}"


def _numbered(numbers: tuple[int, ...], unit: str) -> str:
    return f"{unit}{'s' * (len(numbers) > 1)} {listed(ranges(numbers))}"

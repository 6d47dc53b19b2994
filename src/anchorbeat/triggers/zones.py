"""Time zones: reading whatever people write for one, and what its clocks show at an instant.

A "reading" is a time as a wall clock shows it. It is counted in microseconds like an instant, as if
that clock showed UTC.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, timedelta, timezone, tzinfo
from difflib import get_close_matches
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers.instants import DAY, MICROSECOND, SECOND, to_datetime

_OFFSET = re.compile(r"([+-])([01]\d|2[0-3]):([0-5]\d)")

# `tzinfo` cannot list a zone's clock changes. They are found by sampling its offset once a day, for
# one block of time at once.
_BLOCK = 32 * DAY
# No offset, and no change of offset, exceeds a day.
_MARGIN = 2 * DAY


def zone_of(value: object) -> tzinfo:
    """Return a ZoneInfo or a fixed offset, so that equal zones are equal and can be stored."""
    if isinstance(value, str):
        return _named(value.strip()[:100])
    if isinstance(value, tzinfo):
        # Where zoneinfo, pytz and dateutil keep the name.
        for attribute in ("key", "zone", "_filename"):
            if name := getattr(value, attribute, None):
                return _named(name.rpartition("zoneinfo/")[2])
        if (offset := value.utcoffset(None)) is not None:
            return _named(zone_name(timezone(offset)))
    raise InvalidSchedule(
        f"{shown(value)} is not a zone with a name: use an IANA name such as 'Europe/Paris'"
    )


def looks_like_zone(word: str) -> bool:
    """Say whether a word is a zone's name, or starts as one does, as "Europe/Pariss"."""
    area, slash, _ = word.lower().partition("/")
    return area in _areas() if slash else area in _by_spelling()


def zone_name(zone: tzinfo) -> str:
    return str(zone).removeprefix("UTC") or "UTC"


@lru_cache(maxsize=2048)
def _named(name: str) -> tzinfo:
    if name.upper() in ("UTC", "ETC/UTC", "Z"):
        return UTC
    if match := _OFFSET.fullmatch(name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3]))
        return timezone(-offset if match[1] == "-" else offset)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        spelling = name.lower().replace(" ", "_")
    names = _by_spelling()
    if spelling in names:
        return ZoneInfo(names[spelling])
    cities = [known for known in names if known.endswith(f"/{spelling}")]
    # "UTC+2" is close to "Etc/GMT+2", which is two hours behind.
    close = sorted(cities) or get_close_matches(spelling, names, n=1, cutoff=0.8)
    remedy = (
        f"did you mean {names[close[0]]!r}?"
        if close and "gmt" not in close[0]
        else "use an IANA name such as 'Europe/Paris', or an offset such as '+02:00'"
    )
    raise InvalidSchedule(f"{shown(name)} is not a time zone: {remedy}")


@cache
def _areas() -> set[str]:
    return {name.partition("/")[0] for name in _by_spelling() if "/" in name}


@cache
def _by_spelling() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}


class ClockChange(NamedTuple):
    at: int
    old_offset: int
    new_offset: int


class WallClock:
    """Converts between instants and readings in one zone, across its clock changes."""

    __slots__ = ("_blocks", "zone")

    def __init__(self, zone: tzinfo) -> None:
        self.zone = zone
        self._blocks: dict[int, tuple[int, tuple[ClockChange, ...]]] = {}

    def highest_reading(self, instant: int) -> int:
        """Return the latest time shown so far. It stands still while an hour is repeated."""
        offset, changes = self._around(instant)
        for at, old_offset, new_offset in changes:
            if instant < at:
                break
            if instant + new_offset < at + old_offset:
                return at + old_offset - 1
            offset = new_offset
        return instant + offset

    def first_reaches(self, reading: int) -> int:
        """Return the instant at which the clock first shows a time, or jumps over it."""
        offset, changes = self._around(reading)
        for at, old_offset, new_offset in changes:
            if reading < at + old_offset:
                break
            if reading < at + new_offset:
                return at
            offset = new_offset
        return reading - offset

    def changes(self, after: int, until: int) -> Iterator[ClockChange]:
        for block in range(after // _BLOCK, until // _BLOCK + 1):
            for change in self._around(block * _BLOCK)[1]:
                if after < change.at <= until and change.at // _BLOCK == block:
                    yield change

    def steady_spans(self, after: int, until: int) -> Iterator[tuple[int, int, int]]:
        """Cut (after, until] at each change. Yield the parts, each with its offset."""
        offset = self._offset(after + 1)
        for change in self.changes(after + 1, until):
            yield after, change.at - 1, offset
            after, offset = change.at - 1, change.new_offset
        yield after, until, offset

    def _around(self, instant: int) -> tuple[int, tuple[ClockChange, ...]]:
        """Return the changes in and near an instant's block, and the offset before them."""
        block = instant // _BLOCK
        if block not in self._blocks:
            days = range(block * _BLOCK - _MARGIN, (block + 1) * _BLOCK + _MARGIN + 1, DAY)
            samples = [(day, self._offset(day)) for day in days]
            changes = (
                ClockChange(self._end_of(old, day), old, new)
                for (day, old), (_, new) in pairwise(samples)
                if old != new
            )
            self._blocks[block] = samples[0][1], tuple(changes)
        return self._blocks[block]

    def _end_of(self, offset: int, day: int) -> int:
        seconds = range(day, day + DAY + 1, SECOND)
        return seconds[bisect_left(seconds, True, key=lambda at: self._offset(at) != offset)]

    def _offset(self, instant: int) -> int:
        return (to_datetime(instant, self.zone).utcoffset() or timedelta()) // MICROSECOND


wall_clock = lru_cache(maxsize=4096)(WallClock)

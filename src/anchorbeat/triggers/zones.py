"""Time zones: reading whatever people write for one, and what its clocks show at an instant.

A "reading" is a time as a wall clock shows it. It is counted in microseconds like an instant, as if
that clock showed UTC.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, timedelta, timezone, tzinfo
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers.instants import DAY, MICROSECOND, SECOND, to_datetime

_OFFSET = re.compile(r"([+-])([01]\d|2[0-3]):([0-5]\d)")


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


@dataclass(frozen=True, slots=True, eq=False)
class WallClock:
    """Converts between instants and readings in one zone, across its clock changes."""

    zone: tzinfo

    def highest_reading(self, instant: int) -> int:
        """Return the latest time shown so far. It stands still while an hour is repeated."""
        at, old, new = self._change_near(instant // DAY)
        return instant + old if instant < at else max(instant + new, at + old - 1)

    def first_reaches(self, reading: int) -> int:
        """Return the instant at which the clock first shows a time, or jumps over it."""
        at, old, new = self._change_near(reading // DAY)
        return reading - old if reading < at + old else max(reading - new, at)

    def changes(self, after: int, until: int) -> list[ClockChange]:
        """Return the changes in (after, until]. UTC and other fixed offsets need no search."""
        days = range(after // DAY + 1, until // DAY + 2, 3)
        near = () if isinstance(self.zone, timezone) else map(self._change_near, days)
        return [c for c in near if c.old_offset != c.new_offset and after < c.at <= until]

    def steady_spans(self, after: int, until: int) -> Iterator[tuple[int, int, int]]:
        """Cut (after, until] at each change. Yield the parts, each with its offset."""
        for change in self.changes(after + 1, until):
            yield after, change.at - 1, change.old_offset
            after = change.at - 1
        yield after, until, self._offset(until)

    @lru_cache(maxsize=65536)  # noqa: B019
    def _change_near(self, day: int) -> ClockChange:
        """Return the change within a day of this day. If there is none, its offsets are equal.

        `tzinfo` cannot list its changes, so this searches for one. No zone changes twice in three
        days, and no offset or change of offset exceeds a day, so other changes do not matter here.
        """
        seconds = range((day - 1) * DAY, (day + 2) * DAY + 1, SECOND)
        old, new = self._offset(seconds[0]), self._offset(seconds[-1])
        index = (
            0 if old == new else bisect_left(seconds, True, key=lambda s: self._offset(s) != old)
        )
        return ClockChange(seconds[index], old, new)

    def _offset(self, instant: int) -> int:
        return (to_datetime(instant, self.zone).utcoffset() or timedelta()) // MICROSECOND


wall_clock = lru_cache(maxsize=4096)(WallClock)

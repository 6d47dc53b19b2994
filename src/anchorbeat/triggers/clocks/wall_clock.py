"""What a zone's clocks show at an instant, and when they show a given time."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import timedelta, tzinfo
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from anchorbeat.triggers.instants import DAY, MICROSECOND, SECOND, to_datetime

# Zones do not list their changes, so they are found by sampling, a block of time at once.
_BLOCK = 32 * DAY
# No offset, and no change of offset, exceeds a day.
_MARGIN = 2 * DAY


class ClockChange(NamedTuple):
    at: int
    old_offset: int
    new_offset: int


class WallClock:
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

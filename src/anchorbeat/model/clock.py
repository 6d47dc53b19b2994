"""The one place where beat, the client and the test kit read the time, and wait for it."""

import time
from collections.abc import Callable
from typing import NamedTuple

from anchorbeat.triggers.instants import SECOND

# A machine whose clock is this close to the store's goes by its own, which is the more precise.
TOLERANCE = 5 * SECOND
_READING_LASTS = 30 * SECOND


class Clock:
    """Microseconds. Runs follow `now`, which may step; waits follow `uptime`, which may not."""

    # How far this machine's own clock is ahead of `now`.
    error = 0

    def now(self) -> int:
        return time.time_ns() // 1000

    def uptime(self) -> int:
        return time.monotonic_ns() // 1000

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class StoreClock(Clock):
    """This machine's clock, unless that is far from the store's.

    Beats and clients compare each other's times. A client that is two hours behind would add an
    entry that at once owes two hours of runs, and a leader that is a year ahead would send a year's
    runs. The store is the one clock that they all can read, so it decides.
    """

    def __init__(self, own: Clock, read_store: Callable[[], int]) -> None:
        self._own, self._read_store = own, read_store
        # The uptime of the last reading.
        self._read_at: int | None = None
        # What to add to the uptime to get the right time, and to get the store's own.
        self._base = self._store_base = 0

    def now(self) -> int:
        own = self._own.now()
        if self._read_at is None:
            return own
        expected = self._own.uptime() + self._base
        return own if abs(own - expected) <= TOLERANCE else expected

    def store_now(self) -> int:
        """Estimate the store's own time, which may be up to `TOLERANCE` away from `now`."""
        return self._own.uptime() + self._store_base

    def uptime(self) -> int:
        return self._own.uptime()

    def sleep(self, seconds: float) -> None:
        self._own.sleep(seconds)

    def sync(self, *, at_once: bool = False) -> None:
        """Read the store's clock now and then, and at once if this machine's clock has stepped.

        That may make `now` jump, so a time that was read earlier must be read again.
        """
        began, before = self._own.uptime(), self._own.now()
        at_once |= abs(before - self.error - began - self._base) > TOLERANCE
        if self._read_at is not None and began - self._read_at < _READING_LASTS and not at_once:
            return
        store = self._read_store()
        uptime, after = self._own.uptime(), self._own.now()
        # The store read its clock at some point in the round trip, which may have been slow. An
        # error that still fits is kept, so that the time does not wobble with each reading.
        least, most = after - store - (uptime - began) - TOLERANCE, after - store + TOLERANCE
        self.error = next(each for each in (0, self.error, after - store) if least <= each <= most)
        self._base, self._read_at = after - self.error - uptime, uptime
        self._store_base = store - uptime


class Backoff(NamedTuple):
    """How long to wait before trying again: twice as long each time, up to a limit."""

    first: int
    longest: int

    def rest(self, times: int) -> int:
        """Return `first`, doubled that many times."""
        return min(self.first << min(times, 20), self.longest)

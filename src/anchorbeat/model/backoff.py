"""How long to rest before trying again: twice as long each time, up to a limit."""

from typing import NamedTuple


class Backoff(NamedTuple):
    first: int
    longest: int

    def rest(self, times: int) -> int:
        """Return `first`, doubled that many times."""
        return min(self.first << min(times, 20), self.longest)

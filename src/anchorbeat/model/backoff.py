from typing import NamedTuple


class Backoff(NamedTuple):
    first: int
    longest: int

    def rest(self, times: int) -> int:
        return min(self.first << min(times, 20), self.longest)

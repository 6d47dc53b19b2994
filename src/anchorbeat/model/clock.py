"""The one place where the engine, the client and the test kit read the time."""

import time


class Clock:
    """Microseconds. Runs follow `now`, which may step; waits follow `uptime`, which may not."""

    def now(self) -> int:
        return time.time_ns() // 1000

    def uptime(self) -> int:
        return time.monotonic_ns() // 1000

    def watching_since(self, now: int) -> int:
        """Return the instant from which a run counts as on time. The test kit takes long steps."""
        return now

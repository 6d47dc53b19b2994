import time


class Clock:
    def now(self) -> int:
        return time.time_ns() // 1000

    def uptime(self) -> int:
        return time.monotonic_ns() // 1000

    def watching_since(self, now: int) -> int:
        return now

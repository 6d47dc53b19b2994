"""A server that is away: logged once, and tried again with backoff."""

from anchorbeat.beat.context import Context
from anchorbeat.errors import AnchorbeatError
from anchorbeat.triggers.instants import SECOND


class Outage:
    def __init__(self, context: Context, subject: str, longest_rest: int) -> None:
        self._clock, self._alerts = context.clock, context.alerts
        self._subject, self._longest_rest = subject, longest_rest
        self._error: AnchorbeatError | None = None
        self._began = self._retry_at = self._rest = self.failures = 0

    def note(self, error: AnchorbeatError) -> int:
        """Count a failure, and return how long to rest."""
        uptime = self._clock.uptime()
        if self._error is None:
            self._began, self._rest = uptime, SECOND // 50
        self._error = error
        self.failures += 1
        self._rest = min(2 * self._rest, self._longest_rest)
        self._retry_at = uptime + self._rest
        message = f"Cannot use {self._subject}. Runs stay owed until it is back. {error}"
        self._alerts.report(self._subject, message)
        return self._rest

    def end(self) -> None:
        if self._error is not None:
            self._error = None
            self._alerts.clear(self._subject)

    @property
    def is_ongoing(self) -> bool:
        return self._error is not None

    def restart(self) -> None:
        self._began = self._retry_at = self._clock.uptime()

    def rest(self) -> int:
        return max(self._retry_at - self._clock.uptime(), 0) if self._error else 0

    def duration(self) -> int:
        return self._clock.uptime() - self._began if self._error else 0

    def raise_if_any(self) -> None:
        if self._error is not None:
            raise self._error

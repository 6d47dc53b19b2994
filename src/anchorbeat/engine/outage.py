"""A server that is away: logged once, and tried again with backoff."""

from anchorbeat.engine.context import Context
from anchorbeat.errors import AnchorbeatError
from anchorbeat.model.backoff import Backoff
from anchorbeat.triggers.instants import SECOND


class Outage:
    def __init__(self, context: Context, subject: str, longest_rest: int) -> None:
        self._clock, self._alerts = context.clock, context.alerts
        self._subject, self._backoff = subject, Backoff(SECOND // 50, longest_rest)
        self._error: AnchorbeatError | None = None
        self._began = self._retry_at = self._attempts = self.failures = 0

    def note(self, error: AnchorbeatError) -> int:
        """Count a failure, and return how long to rest."""
        uptime = self._clock.uptime()
        if self._error is None:
            self._began, self._attempts = uptime, 0
        self._error = error
        self.failures += 1
        self._attempts += 1
        rest = self._backoff.rest(self._attempts)
        self._retry_at = uptime + rest
        message = f"Cannot use {self._subject}. Runs stay owed until it is back. {error}"
        self._alerts.report(self._subject, message)
        return rest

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

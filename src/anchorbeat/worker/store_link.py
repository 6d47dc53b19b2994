"""A worker's calls to the store, and what they show of the store's health."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

from anchorbeat.errors import AnchorbeatError
from anchorbeat.model.clock import Clock
from anchorbeat.runs import Gate
from anchorbeat.store import Repository
from anchorbeat.triggers.instants import MINUTE
from anchorbeat.worker.timings import Timings


class StoreLink:
    def __init__(
        self, gate: Gate, queues: Callable[[], list[str]], timings: Timings, clock: Clock
    ) -> None:
        self._gate, self._queues, self._timings, self._clock = gate, queues, timings, clock
        # Held by whichever thread works on the tickets, but never while it waits for the store.
        self.lock = Lock()
        # Both are about the last call.
        self.has_failed = self.was_slow = False
        # Whether the call before was slow too. One alone may only have had to connect.
        self.stays_slow = False
        # Set as the worker shuts down.
        self.has_left = False
        self._asked_at: int | None = None
        self._heartbeat_at = 0
        # Name of another worker -> when it last gave a message back for want of the store.
        self._cut_off: dict[str, int] = {}

    @property
    def is_stalled(self) -> bool:
        """Whether an answer cannot be expected soon."""
        asked_at = self._asked_at
        is_late = asked_at is not None and self._clock.uptime() - asked_at > self._timings.slow
        return self.has_failed or is_late

    @contextmanager
    def calling(self) -> Iterator[Gate]:
        """Let go of the lock for the length of a call."""
        self._asked_at = asked_at = self._clock.uptime()
        self.lock.release()
        try:
            yield self._gate
            self.has_failed = False
        except AnchorbeatError:
            self.has_failed = True
            raise
        finally:
            self.lock.acquire()
            self._asked_at = None
            is_slow = self._clock.uptime() - asked_at > self._timings.slow
            self.stays_slow, self.was_slow = self.was_slow and is_slow, is_slow

    def note_cut_off(self, worker: str) -> None:
        """Speak for a worker that cannot tell the store so itself."""
        self._cut_off[worker] = self._clock.uptime()

    def heartbeat_if_due(self) -> None:
        uptime = self._clock.uptime()
        if self.has_failed or uptime >= self._heartbeat_at:
            for worker, at in self._cut_off.copy().items():
                if uptime - at > MINUTE:
                    del self._cut_off[worker]
            with self.calling() as gate:
                gate.heartbeat(self._queues(), list(self._cut_off))
            self._heartbeat_at = self._clock.uptime() + self._timings.heartbeat

    def heartbeat_if_missed(self, repository: Repository) -> None:
        """Stand in for a tracker that does not get to run. This takes no lock."""
        is_missed = self._clock.uptime() > self._heartbeat_at + self._timings.heartbeat
        if is_missed and not self.has_left:
            self._gate.stay_alive(repository)

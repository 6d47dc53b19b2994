"""What takes the place of time, the broker and the workers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from heapq import heappop, heappush

from anchorbeat.engine import overlap
from anchorbeat.engine.context import Clock
from anchorbeat.model.entry import Entry
from anchorbeat.model.flight import Flight
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.stores.base import Store
from anchorbeat.testing.runs import SentRun
from anchorbeat.triggers.instants import SECOND


class StridingClock(Clock):
    """Moves in long strides, and has the engine treat each as time that it spent awake."""

    def __init__(self, now: int) -> None:
        self.stride_began = self.instant = now

    def now(self) -> int:
        return self.instant

    def uptime(self) -> int:
        return self.instant

    def watching_since(self, now: int) -> int:
        return self.stride_began


class Recorder:
    """A publisher that keeps what it is given, and has each task start at once."""

    def __init__(self, store: Store, clock: StridingClock, durations: Mapping[str, int]) -> None:
        self._store, self._clock, self._durations = store, clock, durations
        self.runs: list[SentRun] = []
        self._endings: list[int] = []

    def connect(self) -> None:
        pass

    def prepare(self, entry: Entry) -> None:
        pass

    def publish(self, sends: Sequence[OutgoingMessage]) -> None:
        began, now = self._clock.stride_began, self._clock.instant
        for send in sends:
            entry = send.entry
            sent_at = now
            if began < now and entry.is_plain:
                sent_at = min(max(entry.due(send.planned), began), now)
            self.runs.append(SentRun(send, sent_at))
            if entry.policy.overlap != "allow":
                self._start(send, now)

    def next_ending(self) -> int | None:
        """Return when it is next worth looking whether a waiting run can go."""
        while self._endings and self._endings[0] <= self._clock.instant:
            heappop(self._endings)
        return self._endings[0] if self._endings else None

    def _start(self, send: OutgoingMessage, now: int) -> None:
        entry = send.entry
        end = now + self._durations.get(entry.name, self._durations.get(entry.task, 0))

        def hold(_: str, flight: Flight, now: int) -> Flight:
            return replace(flight, started=True, until=end)

        overlap.update(self._store, [overlap.flight_key(entry.name, send.key)], hold)
        if end > now:
            heappush(self._endings, end)
            heappush(self._endings, end + SECOND)  # The engine may have looked a moment before.

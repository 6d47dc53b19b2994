"""What takes the place of time, the broker and the workers."""

from collections.abc import Mapping, Sequence
from heapq import heappop, heappush

from anchorbeat.admission import Delivery, Gate
from anchorbeat.model.clock import Clock
from anchorbeat.model.entry import Entry
from anchorbeat.model.flight import Patience
from anchorbeat.model.header import Header
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.repository import Repository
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

    def __init__(
        self, repository: Repository, clock: StridingClock, durations: Mapping[str, int]
    ) -> None:
        self._repository, self._clock, self._durations = repository, clock, durations
        self.runs: list[SentRun] = []
        self.namespace = ""
        self._endings: list[int] = []
        self._waiting: list[OutgoingMessage] = []

    def connect(self) -> None:
        pass

    def prepare(self, entry: Entry) -> None:
        pass

    def publish(self, messages: Sequence[OutgoingMessage]) -> list[str | SendError]:
        began, now = self._clock.stride_began, self._clock.instant
        for message in messages:
            entry = message.entry
            sent_at = now
            if began < now and entry.is_plain:
                sent_at = min(max(entry.due(message.planned), began), now)
            self.runs.append(SentRun(message, sent_at))
            if entry.policy.overlap != "allow":
                self._waiting.append(message)
        self._start_waiting()
        return [""] * len(messages)

    def next_ending(self) -> int | None:
        """Return when it is next worth looking whether a waiting run can go."""
        self._start_waiting()
        while self._endings and self._endings[0] <= self._clock.instant:
            heappop(self._endings)
        return self._endings[0] if self._endings else None

    def _start_waiting(self) -> None:
        self._waiting = [message for message in self._waiting if self._admit(message) == "wait"]

    def _admit(self, message: OutgoingMessage) -> str:
        entry, now = message.entry, self._clock.instant
        duration = self._durations.get(entry.name, self._durations.get(entry.task, 0))
        header = Header(entry.name, message.key, "", message.planned, entry.policy.overlap)
        # Nobody extends a flight during a stride, so it is held for as long as the task takes.
        gate = Gate(self._repository, self._clock, patience=Patience(duration, duration))
        # A timeline shows every message that is sent, so none is dropped as a copy.
        verdict = gate.admit(Delivery(message.task_id(self.namespace), header, is_claimed=True))
        end = now + duration
        if verdict == "start" and end > now:
            heappush(self._endings, end)
            heappush(self._endings, end + SECOND)  # The engine may have looked a moment before.
        return verdict

"""What takes the place of time and of the broker."""

from collections.abc import Callable, Sequence

from anchorbeat.model.clock import Clock
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.testing.runs import SentRun
from anchorbeat.testing.worker import QUEUE, Worker


class StridingClock(Clock):
    """Moves in long strides, and has the engine treat each as time that it spent awake."""

    def __init__(self, now: int, wait_for_worker: Callable[[], None]) -> None:
        self.stride_began = self.instant = now
        self._wait_for_worker = wait_for_worker

    def sleep(self, seconds: float) -> None:
        """A client sleeps only until a run has ended, so the timeline goes straight on to that."""
        self._wait_for_worker()

    def now(self) -> int:
        return self.instant

    def uptime(self) -> int:
        return self.instant

    def watching_since(self, now: int) -> int:
        return self.stride_began


class Recorder:
    """A publisher that keeps what it is given, and hands it to the worker."""

    def __init__(self, clock: StridingClock, worker: Worker) -> None:
        self._clock, self._worker = clock, worker
        self.runs: list[SentRun] = []
        # While time passes, beat gives the worker its turns. Otherwise a run starts at once.
        self.is_queueing = False

    def connect(self) -> None:
        pass

    def prepare(self, entry: Entry) -> None:
        pass

    def publish(
        self, messages: Sequence[OutgoingMessage], store: str, now: int
    ) -> list[str | SendError]:
        began, runs = self._clock.stride_began, []
        for message in messages:
            entry, sent_at = message.entry, now
            if began < now and entry.is_plain:
                sent_at = min(max(entry.due(message.planned), began), now)
            runs.append(SentRun(message, sent_at))
        self.runs += runs
        self._worker.receive(runs, store)
        if not self.is_queueing:
            self._worker.work()
        return [QUEUE] * len(messages)

"""A worker that makes the real decisions, about tasks that only take time and may fail.

The clock that it shares with the timeline's beat is here too.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

from anchorbeat import signals
from anchorbeat.model import header
from anchorbeat.model.clock import Clock
from anchorbeat.model.entry import Entry
from anchorbeat.model.ledger import Ledger
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.model.outcome import Outcome
from anchorbeat.runs.gate import Gate
from anchorbeat.runs.rules import Delivery, Ending
from anchorbeat.settings import Settings
from anchorbeat.store import END_OF_TIME, Repository, Writes
from anchorbeat.store.tables import LEDGERS, RUNS
from anchorbeat.testing.runs import SentRun
from anchorbeat.worker.tracker import Action, Ticket, Timings, Tracker

_QUEUE = "celery"
# The clock stands still while the worker works, so nothing is put off until a later moment. Nothing
# in a timeline looks for dead workers, so one heartbeat for each `run_for` will do.
_TIMINGS = Timings(heartbeat=END_OF_TIME, ask_again=0, look_for_cancels=0, longest_wait=END_OF_TIME)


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


@dataclass(slots=True)
class Failure:
    """Which of an entry's runs are still to fail."""

    when: Callable[[SentRun], object]
    times: int | None
    error: str

    def strikes(self, run: SentRun) -> bool:
        if self.times == 0 or not self.when(run):
            return False
        self.times = self.times and self.times - 1
        return True


class TimelineWorker:
    """A real worker's tracker, around which every task starts as soon as the store allows it.

    To beat it is also the publisher, which keeps what it is given.
    """

    def __init__(
        self,
        repository: Repository,
        clock: StridingClock,
        settings: Settings,
        durations: Mapping[str, int],
    ) -> None:
        self._repository, self._settings, self._store = repository, settings, ""
        self._clock, self.durations = clock, durations
        self._gate = Gate(repository, "worker@timeline", clock)
        self._tracker = Tracker(self._gate, self, clock, _TIMINGS)
        self.skips: list[Outcome] = []
        self.failures: dict[str, Failure] = {}
        self.runs: list[SentRun] = []
        # While time passes, beat gives the worker its turns. Otherwise a run starts at once.
        self.is_queueing = False
        # How and when each running task is going to end.
        self._endings: dict[Ticket, Ending] = {}
        self._queue: deque[SentRun] = deque()
        # By entry: runs that succeed at once, and that nothing waits for.
        self._uneventful: dict[str, list[SentRun]] = defaultdict(list)

    def is_eventful(self, entry: Entry) -> bool:
        """Whether anything depends on just when a run of the entry starts or ends."""
        failure = self.failures.get(entry.name)
        return bool(
            not entry.is_plain
            or entry.policy.deadline
            or (failure and failure.times != 0)
            or self._duration(entry)
            or signals.run_finished.receivers
            or signals.health_changed.receivers
        )

    def connect(self) -> None:
        """There is no broker to connect to."""

    def prepare(self, entry: Entry) -> None:
        """There are no messages to build."""

    def publish(
        self, messages: Sequence[OutgoingMessage], store: str, now: int
    ) -> list[str | SendError]:
        self._store, began = store, self._clock.stride_began
        is_eventful = cache(self.is_eventful)
        for message in messages:
            entry, sent_at = message.entry, now
            if began < now and entry.is_plain:  # It fell due in the middle of a stride.
                sent_at = min(max(entry.due(message.planned), began), now)
            self.runs.append(run := SentRun(message, sent_at))
            is_followed = is_eventful(entry) or message.request
            (self._queue if is_followed else self._uneventful[entry.name]).append(run)
        if not self.is_queueing:
            self.work()
        return [_QUEUE] * len(messages)

    def work(self) -> set[str]:
        """Do all that can be done at this moment. Return the entries of which a run has ended."""
        ended = set()
        self._has_news = True
        while self._has_news:
            self._has_news = False
            for ticket, ending in list(self._endings.items()):
                if ending.at <= self._clock.now():
                    self._tracker.report(ticket.delivery.id, self._endings.pop(ticket))
                    ended.add(ticket.message.name)
            if self._queue:  # One at a time, so that each run sees how the one before it went.
                run = self._queue.popleft()
                self._tracker.add(Ticket(self._delivery(run), run, will_ask=False))
            self._tracker.step()
        return ended

    def next_ending(self) -> int | None:
        return min((ending.at for ending in self._endings.values()), default=None)

    def act(self, ticket: Ticket, action: Action) -> None:
        """Do what the tracker asks of a consumer."""
        self._has_news = True
        run, now = ticket.message, self._clock.now()
        if action == "hand over":
            run._last_success = self._gate.last_success(ticket.delivery)
            self._endings[ticket] = self._ending(run, now)
        elif action == "terminate":
            self._endings[ticket] = Ending("revoked", now, "Terminated", ticket.started_at)
        elif action == "drop" and ticket.verdict in ("overlap", "covered"):
            skip = Outcome.of(run.name, ticket.verdict, run._message.planned, now, "by the worker")
            self.skips.append(skip)

    def clean_up(self, ticket: Ticket) -> None:
        """These tasks have neither locks nor results."""

    def describe(self) -> dict[str, Any]:
        return {"queues": [_QUEUE]}

    def is_crowded(self) -> bool:
        return False

    def record_uneventful(self) -> None:
        """A year has very many of these, so only those that stay in history pass the gate."""
        writes, kept = Writes(), dict[Delivery, SentRun]()
        length = self._settings.history_length
        for name, runs in self._uneventful.items():
            if unseen := runs[1:-length]:
                ledger = self._repository.get(LEDGERS, (name, "")) or Ledger()
                ledger = ledger.of_incarnation(runs[-1]._message.entry.born)
                for run in unseen:
                    ledger.succeed(run._message.planned, run._message.previous)
                writes.put(LEDGERS, (name, ""), ledger)
            for earlier, run in pairwise(runs):
                run._last_success = earlier._message.planned
                writes.put(RUNS, earlier._message.key, None)
            for run in runs[:1] + runs[1:][-length:]:
                writes.put(RUNS, run._message.key, run._message.record(run._sent_at))
                kept[self._delivery(run)] = run
        self._uneventful.clear()
        self._gate.heartbeat([_QUEUE])
        if not kept:
            return
        self._repository.commit(writes)
        self._gate.exchange(wanted=[(delivery, True) for delivery in kept])
        for delivery, run in kept.items():
            run._last_success = run._last_success or self._gate.last_success(delivery)
        self._gate.exchange(
            [(d, Ending("succeeded", run._sent_at, "", run._sent_at)) for d, run in kept.items()]
        )

    def _ending(self, run: SentRun, started_at: int) -> Ending:
        ends_at = started_at + self._duration(run._message.entry)
        failure = self.failures.get(run.name)
        if failure and failure.strikes(run):
            return Ending("failed", ends_at, failure.error, started_at)
        return Ending("succeeded", ends_at, "", started_at)

    def _duration(self, entry: Entry) -> int:
        return self.durations.get(entry.name, self.durations.get(entry.task, 0))

    def _delivery(self, run: SentRun) -> Delivery:
        message = run._message
        task_id = message.task_id(self._settings.namespace)
        fields = header.shared_fields(message, self._store, run._sent_at)
        fields |= header.own_fields(message, task_id, token=f"{id(run):x}")
        return Delivery(header.Header.read(fields), run.task, task_id, _QUEUE)

"""Workers that make the real decisions, about tasks that only take time and may fail."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

from anchorbeat import signals
from anchorbeat.model import header
from anchorbeat.model.clock import Clock
from anchorbeat.model.entry import Entry
from anchorbeat.model.ledger import Ledger
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.record import StepState
from anchorbeat.runs import Delivery, Ending, Gate
from anchorbeat.settings import Settings
from anchorbeat.store import END_OF_TIME, Repository, Writes
from anchorbeat.store.tables import LEDGERS, RUNS
from anchorbeat.testing.runs import SentRun
from anchorbeat.worker.tracker import Action, Answer, Ticket, Timings, Tracker

QUEUE = "celery"
# For a clock that stands still while the worker works: nothing is put off until a later moment.
PROMPT = Timings(ask_again=0, look_for_cancels=0, longest_wait=END_OF_TIME)


class Task(NamedTuple):
    """How a task that has begun is going to end."""

    # By the clock's uptime.
    ends_at: int
    state: StepState = "succeeded"
    error: str = ""


class ImitationWorker:
    """A real worker's tracker, with an imitation of Celery's consumer and pool around it.

    The timeline, the tests of beat and the simulation all use it. A subclass says where messages
    come from (`fetch`), what their tasks do (`begin`), and where those go that do not start.
    """

    # It runs this many tasks at a time, and prefetches the others.
    concurrency = sys.maxsize

    def __init__(self, gate: Gate, clock: Clock, timings: Timings) -> None:
        self._gate, self._clock = gate, clock
        self.tracker = Tracker(gate, self, clock, timings)
        self.tasks: dict[Ticket, Task] = {}
        # The messages that wait for a place in the pool, and those that have one and ask to start.
        self._prefetched, self._asking = deque[Ticket](), set[Ticket]()

    def work(self) -> None:
        """Do all that can be done at this moment."""
        self._has_news, tracker = True, self.tracker
        while self._has_news:
            # After an outage it looks again, since it may have fetched nothing during it.
            self._has_news = tracker.has_failed
            for ticket, task in list(self.tasks.items()):
                if task.ends_at <= self._clock.uptime():
                    self.end(ticket, self.tasks.pop(ticket))
            while self._prefetched and len(self.tasks) + len(self._asking) < self.concurrency:
                if asking := tracker.ask(self._prefetched.popleft().delivery.id):
                    self._asking.add(asking)
            self.fetch()
            tracker.step()
            tracker.make_room()
            self._has_news &= not tracker.has_failed

    def fetch(self) -> None:
        """Give the tracker a ticket for each message that the worker receives now."""
        raise NotImplementedError

    def begin(self, ticket: Ticket) -> Task:
        raise NotImplementedError

    def end(self, ticket: Ticket, task: Task) -> None:
        ending = Ending(task.state, self._clock.now(), task.error, ticket.started_at)
        self.tracker.report(ticket.delivery.id, ending)

    # What the tracker asks of its host. Subclasses add what "drop" and "give back" mean to them.

    def act(self, ticket: Ticket, action: Action) -> None:
        self._has_news = True
        if action == "hand over":
            self._prefetched.append(ticket)
        elif action == "terminate":
            self.tasks[ticket] = Task(0, "revoked", "Terminated")

    def answer(self, ticket: Ticket, answer: Answer) -> None:
        self._has_news = True
        self._asking.remove(ticket)
        if answer == "start":
            self.tasks[ticket] = self.begin(ticket)
        elif answer == "give back":
            self.act(ticket, answer)

    def clean_up(self, ticket: Ticket) -> None:
        """These tasks have neither locks nor results."""

    def describe(self) -> dict[str, Any]:
        return {"queues": [QUEUE]}

    def is_crowded(self) -> bool:
        return False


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


class TimelineWorker(ImitationWorker):
    """A timeline's one worker. To beat it is also the publisher, which keeps what it is given."""

    def __init__(
        self,
        repository: Repository,
        clock: Clock,
        settings: Settings,
        durations: Mapping[str, int],
        skips: list[Outcome],
    ) -> None:
        # Nothing in a timeline looks for dead workers, so one heartbeat for each `run_for` will do.
        timings = PROMPT._replace(heartbeat=END_OF_TIME)
        super().__init__(Gate(repository, "worker@timeline", clock), clock, timings)
        self._repository, self._settings, self._store = repository, settings, ""
        self._durations, self._skips = durations, skips
        self.failures: dict[str, Failure] = {}
        self.runs: list[SentRun] = []
        # While time passes, beat gives the worker its turns. Otherwise a run starts at once.
        self.is_queueing = False
        self._ended: set[str] = set()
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
        self._store, began = store, self._clock.watching_since(now)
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
        return [QUEUE] * len(messages)

    def take_turn(self) -> set[str]:
        """Work, and return the entries of which a run has ended."""
        self._ended = set()
        self.work()
        return self._ended

    def next_ending(self) -> int | None:
        return min((task.ends_at for task in self.tasks.values()), default=None)

    def fetch(self) -> None:
        # One at a time, so that each run sees how the one before it went.
        if self._queue and not self._asking:
            run = self._queue.popleft()
            self.tracker.add(Ticket(self._delivery(run), run))

    def begin(self, ticket: Ticket) -> Task:
        run: SentRun = ticket.message
        run._last_success, failure = ticket.last_success, self.failures.get(run.name)
        end = self._clock.uptime() + self._duration(run._message.entry)
        return Task(end, "failed", failure.error) if failure and failure.strikes(run) else Task(end)

    def end(self, ticket: Ticket, task: Task) -> None:
        super().end(ticket, task)
        self._ended.add(ticket.message.name)

    def act(self, ticket: Ticket, action: Action) -> None:
        super().act(ticket, action)
        if action == "give back":
            self._queue.append(ticket.message)
        elif action == "drop" and ticket.verdict in ("overlap", "covered"):
            run, now = ticket.message._message, self._clock.now()
            skip = Outcome.of(run.entry.name, ticket.verdict, run.planned, now, "by the worker")
            self._skips.append(skip)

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
        self._gate.heartbeat([QUEUE])
        if not kept:
            return
        self._repository.commit(writes)
        self._gate.exchange(wanted=[(delivery, True) for delivery in kept])
        for delivery, run in kept.items():
            run._last_success = run._last_success or self._gate.last_success(delivery)
        self._gate.exchange(
            [(d, Ending("succeeded", run._sent_at, "", run._sent_at)) for d, run in kept.items()]
        )

    def _duration(self, entry: Entry) -> int:
        return self._durations.get(entry.name, self._durations.get(entry.task, 0))

    def _delivery(self, run: SentRun) -> Delivery:
        message = run._message
        task_id = message.task_id(self._settings.namespace)
        fields = header.shared_fields(message, self._store, run._sent_at)
        fields |= header.own_fields(message, task_id, token=f"{id(run):x}")
        return Delivery(header.Header.read(fields), run.task, task_id, QUEUE)

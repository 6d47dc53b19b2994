"""A worker that makes the real decisions, about tasks that only take time and may fail."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from anchorbeat import signals
from anchorbeat.model import header
from anchorbeat.model.clock import Clock
from anchorbeat.model.entry import Entry
from anchorbeat.model.ledger import Ledger
from anchorbeat.model.outcome import Outcome
from anchorbeat.runs import Delivery, Ending, Gate
from anchorbeat.settings import Settings
from anchorbeat.store import Repository, Writes
from anchorbeat.store.tables import LEDGERS, RUNS
from anchorbeat.testing.runs import SentRun

QUEUE = "celery"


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


class Worker:
    def __init__(
        self,
        repository: Repository,
        clock: Clock,
        settings: Settings,
        durations: Mapping[str, int],
        skips: list[Outcome],
    ) -> None:
        self._repository, self._clock, self._settings = repository, clock, settings
        self._durations, self._skips = durations, skips
        self._gate, self._store = Gate(repository, "worker@timeline", clock), ""
        self.failures: dict[str, Failure] = {}
        self._waiting: dict[Delivery, SentRun] = {}
        self._running: dict[Delivery, Ending] = {}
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

    def receive(self, runs: Sequence[SentRun], store: str) -> None:
        self._store, eventful = store, dict[Entry, bool]()
        for run in runs:
            entry = run._message.entry
            if entry not in eventful:
                eventful[entry] = self.is_eventful(entry)
            if eventful[entry] or run._message.request:
                self._waiting[self._delivery(run)] = run
            else:
                self._uneventful[entry.name].append(run)

    def next_ending(self) -> int | None:
        return min((ending.at for ending in self._running.values()), default=None)

    def work(self) -> set[str]:
        """Do all that can be done now, and return the entries of which a run has ended."""
        ended = self._end_tasks()
        while self._start_tasks():
            ended |= self._end_tasks()
        return ended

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

    def _start_tasks(self) -> bool:
        """Start waiting runs in order, and return whether any has stopped waiting."""
        now, waiting = self._clock.now(), len(self._waiting)
        for delivery, run in list(self._waiting.items()):
            [verdict] = self._gate.exchange(wanted=[(delivery, True)])
            if verdict == "wait":
                continue
            del self._waiting[delivery]
            if verdict == "overlap" or verdict == "covered":
                planned = run._message.planned
                self._skips.append(Outcome.of(run.name, verdict, planned, now, "by the worker"))
            elif verdict != "copy":
                self._start(delivery, run, now)
        return len(self._waiting) < waiting

    def _start(self, delivery: Delivery, run: SentRun, now: int) -> None:
        run._last_success = self._gate.last_success(delivery)
        failure, end = self.failures.get(run.name), now + self._duration(run._message.entry)
        if failure and failure.strikes(run):
            ending = Ending("failed", end, failure.error, now)
        else:
            ending = Ending("succeeded", end, "", now)
        if end > now:
            self._running[delivery] = ending
        else:  # The next run must see how this one went.
            self._gate.exchange([(delivery, ending)])

    def _end_tasks(self) -> set[str]:
        now, running = self._clock.now(), self._running
        for delivery in self._gate.cancelled([d for d in running if running[d].at > now]):
            running[delivery] = Ending("revoked", now, "Cancelled", running[delivery].started_at)
        ended = [(delivery, ending) for delivery, ending in running.items() if ending.at <= now]
        if ended:
            self._gate.exchange(ended)
        for delivery, _ in ended:
            del running[delivery]
        return {delivery.header.key.name for delivery, _ in ended}

    def _duration(self, entry: Entry) -> int:
        return self._durations.get(entry.name, self._durations.get(entry.task, 0))

    def _delivery(self, run: SentRun) -> Delivery:
        message = run._message
        task_id = message.task_id(self._settings.namespace)
        fields = header.shared_fields(message, self._store, run._sent_at)
        fields |= header.own_fields(message, task_id, token=f"{id(run):x}")
        return Delivery(header.Header.read(fields), run.task, task_id, QUEUE)

"""One worker's dealings with the store. Any number of deliveries share each round trip."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

from anchorbeat.model.clock import Clock
from anchorbeat.model.coordination import WORKER_SILENCE, QueueReport, WorkerHeartbeat
from anchorbeat.model.header import Header
from anchorbeat.model.ledger import Ledger
from anchorbeat.runs import rules
from anchorbeat.runs.rules import Delivery, Ending, Verdict
from anchorbeat.store import END_OF_TIME, Cache, Repository, Transaction
from anchorbeat.store.tables import (
    FORMAT,
    FORMATS,
    HISTORY,
    LATEST,
    LEDGERS,
    META,
    PROGRESS,
    QUEUES,
    RUNS,
    WORKERS,
    Meta,
    worker_index,
    worker_key,
)
from anchorbeat.triggers.instants import DAY, SECOND

_QUEUE_MEMORY = 30 * DAY
_DROP = ("copy", "overlap", "covered")
# How often the runs that the store says this worker holds are compared with those that it does.
_AUDIT_PERIOD = 30 * SECOND
_MOST_AUDITED = 500


class Gate:
    """Every method may raise StoreUnavailable, and is then safe to call again."""

    def __init__(self, repository: Repository, hostname: str, clock: Clock) -> None:
        self._repository, self._clock = repository, clock
        self.name = f"{hostname}#{uuid4().hex[:8]}"
        self._cache = Cache()
        self._meta: Meta | None = None
        self._is_converted = True
        # What its last heartbeat said.
        self._heartbeat = WorkerHeartbeat(self.name, 0)
        # The ids of the deliveries that this worker has asked for, and has not ended or dropped.
        self._held: set[str] = set()
        self._audited_at = clock.uptime()
        # Queue -> when the newest run received from it was sent.
        self._reached = defaultdict[str, int](int)

    def heartbeat(
        self, queues: Iterable[str] = (), cut_off: Iterable[str] = (), **facts: Any
    ) -> None:
        """Say that this worker lives, unless no scheduler has ever used the store.

        `facts` are further fields of `WorkerHeartbeat`.
        """
        self._heartbeat = self._heartbeat._replace(
            queues=tuple(sorted(queues)), cut_off=tuple(sorted(cut_off)), **facts
        )
        self._renew()
        if self._meta and self._clock.uptime() - self._audited_at >= _AUDIT_PERIOD:
            self._audit()

    def stay_alive(self, repository: Repository) -> None:
        """Only say that this worker lives. For another thread, with its own connections."""
        if self._meta:
            beat = self._heartbeat._replace(until=repository.now() + WORKER_SILENCE)
            repository.transact(lambda tx: tx.put(WORKERS, worker_key(self.name), beat))

    def exchange(
        self,
        ended: Sequence[tuple[Delivery, Ending]] = (),
        wanted: Sequence[tuple[Delivery, bool]] = (),
    ) -> list[Verdict]:
        """Record endings, and return a verdict on each delivery that is wanted.

        True asks to start it at once, and False only to hold it.
        """
        if {delivery.header.store for delivery, _ in wanted} - {self._meta and self._meta.identity}:
            self._renew()  # It may be a new store.
        self._cache.trim()
        new = [delivery.header for delivery, _ in wanted if delivery.id not in self._held]
        if taking_turns := [header for header in new if header.overlap != "allow"]:
            self._repository.transact(partial(_read_turns, taking_turns), self._cache)
        for header in new:
            # A new message usually finds the record as its sender wrote it, which the header
            # tells. Guessing that saves reading the row first.
            self._cache.guess(RUNS, header.key, rules.queued_record(header))
        jobs: list[Callable[[Transaction], Any]] = [
            partial(rules.finish, delivery=delivery, worker=self.name, ending=ending)
            for delivery, ending in ended
            if self._is_ours(delivery)
        ]
        first_verdict = len(jobs)
        for delivery, starts in wanted:
            self._reached[delivery.queue] = max(
                delivery.header.sent_at, self._reached[delivery.queue]
            )
            self._held.add(delivery.id)  # The store may apply this although its answer never comes.
            jobs.append(partial(self._take, delivery, starts))
        verdicts = self._repository.transact_as_one(jobs, self._cache)[first_verdict:]
        for delivery, _ in ended:
            self._cache.forget(RUNS, delivery.header.key)
            self._held.discard(delivery.id)
        self._held -= {
            d.id for (d, _), verdict in zip(wanted, verdicts, strict=True) if verdict in _DROP
        }
        return verdicts

    def last_success(self, delivery: Delivery) -> int | None:
        """Return the planned time of the newest earlier success, as of the last exchange."""
        header, key = delivery.header, rules.latest_key(delivery.header)
        found = self._cache.last_seen(LEDGERS, key)
        ledger = (found or Ledger()).of_incarnation(header.born)
        ledgers = [ledger]
        # A fan-out key that has no ledger learns of a rename from the entry's own.
        if (found or self._cache.last_seen(LEDGERS, (header.key.name, "")) or ledger).renamed_to:
            ledgers = self._repository.transact(lambda tx: [*rules.ledgers_of(tx, header).values()])
        # This worker may have been deployed before the beat that converts the store.
        if not self._is_converted and (latest := self._repository.get(LATEST, key)):
            for planned in latest.successes:
                ledger.succeed(planned, None)
        if ledger.is_before_birth(header.key.position):
            return None
        times = (each.success_before(header.planned, header.previous) for each in ledgers)
        return max(filter(None, times), default=None)

    def cancelled(self, running: Sequence[Delivery]) -> list[Delivery]:
        """Return those that should be stopped."""
        records = self._repository.get_many(RUNS, [delivery.header.key for delivery in running])
        return [d for d in running if (found := records.get(d.header.key)) and found.is_cancelled]

    def was_cancelled(self, delivery: Delivery) -> bool:
        """Whether a message that may not start is no copy, but that of a cancelled run."""
        key, repository = delivery.header.key, self._repository
        if record := repository.get(RUNS, key):
            return record.is_cancelled and not record.holder
        history = repository.get(HISTORY, key.name)
        outcome = history and history.find(key.position, key.request)
        return bool(outcome and outcome.state == "revoked")

    def leave(self) -> None:
        """Let whatever this worker still holds be taken back at once."""
        if self._meta:
            dead = WorkerHeartbeat(self.name, until=0, suspected_at=0)
            self._repository.transact(lambda tx: tx.put(WORKERS, worker_key(self.name), dead))

    def _renew(self) -> None:
        found = self._repository.get_many(FORMATS, ["store", "format", "upgrade"])
        self._meta, now = META.read("store", found.get("store")), self._repository.now()
        self._is_converted = found.get("format") == str(FORMAT) and "upgrade" not in found

        def write(tx: Transaction) -> None:
            beat = self._heartbeat._replace(until=now + WORKER_SILENCE)
            tx.put(WORKERS, worker_key(self.name), beat)
            for queue in beat.queues:
                tx.put(QUEUES, queue, QueueReport(self._reached[queue], now + _QUEUE_MEMORY))

        if self._meta:
            self._repository.transact(write)

    def _audit(self) -> None:
        """End the steps that are long over here, if the store has lost the report of that."""
        cache, now, index = Cache(), self._clock.now(), worker_index(self.name)
        keys = self._repository.due_keys(RUNS, index, cache, until=END_OF_TIME, limit=_MOST_AUDITED)
        disown = partial(rules.disown, worker=self.name, held=self._held, now=now)
        self._repository.transact_all([partial(disown, key=key) for key in keys], cache)
        self._audited_at = self._clock.uptime()

    def _take(self, delivery: Delivery, starts: bool, tx: Transaction) -> Verdict:
        if not self._is_ours(delivery):
            return "untracked"
        if starts:  # The task will be told its `last_success_at`.
            tx.read_afterwards(LEDGERS, rules.latest_key(delivery.header))
            tx.read_afterwards(LEDGERS, (delivery.header.key.name, ""))
        return rules.take(tx, delivery, self.name, self._clock.now(), starts=starts)

    def _is_ours(self, delivery: Delivery) -> bool:
        return self._meta is not None and delivery.header.store == self._meta.identity


def _read_turns(headers: Iterable[Header], tx: Transaction) -> None:
    """Read afresh what the sender of a run under overlap control has changed."""
    for header in headers:
        tx.read_afterwards(LATEST, rules.latest_key(header))
        tx.read_afterwards(LEDGERS, rules.latest_key(header))
        tx.read_afterwards(PROGRESS, header.key.name)

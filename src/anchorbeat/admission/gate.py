"""One worker's dealings with the store. Any number of deliveries share each round trip."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

from anchorbeat.admission import rules
from anchorbeat.admission.delivery import Delivery, Ending, Verdict
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.clock import Clock
from anchorbeat.model.members import WORKER_SILENCE, QueueReport, WorkerHeartbeat
from anchorbeat.repository import Cache, Repository, Transaction, upgrade
from anchorbeat.repository.tables import LATEST, META, QUEUES, RUNS, WORKERS, Meta, worker_key
from anchorbeat.triggers.instants import DAY

_QUEUE_MEMORY = 30 * DAY


class Gate:
    """Every method may raise StoreUnavailable, and is then safe to call again."""

    def __init__(self, repository: Repository, hostname: str, clock: Clock) -> None:
        self._repository, self._clock = repository, clock
        self.name = f"{hostname}#{uuid4().hex[:8]}"
        self._cache = Cache()
        self._meta: Meta | None = None
        # What to add to the uptime to get the store's time. None before the first heartbeat.
        self._store_offset: int | None = None
        self._failed_at: int | None = None
        # Queue -> when the newest run received from it was sent.
        self._reached: dict[str, int] = {}

    def heartbeat(self, queues: Iterable[str] = (), cut_off: Iterable[str] = ()) -> None:
        """Say that this worker lives, unless no scheduler has ever used the store."""
        self._guarded(partial(self._heartbeat, tuple(sorted(queues)), tuple(sorted(cut_off))))

    def exchange(
        self,
        ended: Sequence[tuple[Delivery, Ending]] = (),
        wanted: Sequence[tuple[Delivery, bool]] = (),
    ) -> list[Verdict]:
        """Record endings, and return a verdict on each delivery that is wanted.

        True asks to start it at once, and False only to hold it.
        """
        verdicts: list[Verdict] = self._guarded(partial(self._exchange, ended, wanted))
        return verdicts

    def last_success(self, delivery: Delivery) -> int | None:
        """Return the planned time of the newest earlier success, as of the last exchange."""
        latest = self._cache.last_seen(LATEST, rules.latest_key(delivery.header))
        return latest.success_before(delivery.header.planned) if latest else None

    def cancelled(self, running: Sequence[Delivery]) -> list[Delivery]:
        """Return those that should be stopped."""
        keys = [delivery.header.key for delivery in running]
        records = self._guarded(partial(self._repository.get_many, RUNS, keys))
        return [d for d in running if (found := records.get(d.header.key)) and found.is_cancelled]

    def leave(self) -> None:
        """Let whatever this worker still holds be taken back at once."""
        if self._meta:
            dead = WorkerHeartbeat(self.name, until=0, suspected_at=0)
            self._repository.transact(lambda tx: tx.put(WORKERS, worker_key(self.name), dead))

    def _heartbeat(self, queues: tuple[str, ...], cut_off: tuple[str, ...]) -> None:
        self._meta = self._repository.get(META, "store")
        now = self._repository.now()
        self._store_offset = now - self._clock.uptime()
        beat = WorkerHeartbeat(self.name, now + WORKER_SILENCE, queues, cut_off)

        def write(tx: Transaction) -> None:
            tx.put(WORKERS, worker_key(self.name), beat)
            for queue in queues:
                tx.put(QUEUES, queue, QueueReport(self._reached.get(queue, 0), now + _QUEUE_MEMORY))

        if self._meta:
            self._repository.transact(write)

    def _exchange(
        self, ended: Sequence[tuple[Delivery, Ending]], wanted: Sequence[tuple[Delivery, bool]]
    ) -> list[Verdict]:
        stores = {delivery.header.store for delivery, _ in wanted} - {""}
        if self._store_offset is None or stores - {self._meta and self._meta.identity}:
            self._heartbeat((), ())
        offset, uptime = self._store_offset or 0, self._clock.uptime()
        failed_at = 0 if self._failed_at is None else self._failed_at + offset
        worker = rules.Worker(self.name, self._clock.now(), uptime + offset, failed_at)
        upgrade.end_flights(self._repository, [each.header for each, _ in ended])
        refused = upgrade.claim(
            self._repository, self._meta, [(d.task_id, d.header) for d, _ in wanted]
        )

        self._cache.trim()
        jobs: list[Callable[[Transaction], Any]] = [
            partial(rules.finish, delivery=delivery, worker=worker, ending=ending)
            for delivery, ending in ended
            if self._is_ours(delivery)
        ]
        first_verdict = len(jobs)
        for (delivery, starts), is_copy in zip(wanted, refused, strict=True):
            header, queue = delivery.header, delivery.queue
            # The usual message finds the record as its sender wrote it, so needs no read first.
            self._cache.guess(RUNS, header.key, rules.queued_record(header))
            self._reached[queue] = max(header.sent_at, self._reached.get(queue, 0))
            jobs.append(partial(self._take, delivery, worker, starts, is_copy))
        return self._repository.transact_all(jobs, self._cache)[first_verdict:]

    def _take(
        self, delivery: Delivery, worker: rules.Worker, starts: bool, is_copy: bool, tx: Transaction
    ) -> Verdict:
        header = delivery.header
        if is_copy or not self._is_ours(delivery):
            return "copy" if is_copy else "untracked"
        tx.read_afterwards(LATEST, rules.latest_key(header))
        return rules.take(tx, delivery, worker, starts=starts)

    def _is_ours(self, delivery: Delivery) -> bool:
        return self._meta is not None and delivery.header.store == self._meta.identity

    def _guarded(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except StoreUnavailable:
            self._failed_at = self._clock.uptime()
            raise

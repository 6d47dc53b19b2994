"""Finding the runs that will not end by themselves, and sending again those that never started.

A second message for a run is harmless wherever workers report, as only one of the two can start.
But a worker that does not report looks just like a lost message. So a run is sent again only if
every worker that answers for its queue reports, and the result backend knows nothing of it.
"""

from collections.abc import Sequence
from functools import partial

from anchorbeat.beat.chores import housekeeping, lost_runs
from anchorbeat.beat.chores.resender import Resender
from anchorbeat.beat.context import Context
from anchorbeat.model.alerts import logger
from anchorbeat.model.members import TIME_TO_REPORT, WORKER_SILENCE, WorkerHeartbeat
from anchorbeat.model.record import RunKey
from anchorbeat.store import END_OF_TIME, Cache, Transaction
from anchorbeat.store.tables import RUNS, WORKERS, read_index, worker_index, worker_key
from anchorbeat.triggers.instants import MINUTE

_PAGE = 2000
# Asking the broker for workers costs more than all else that an idle beat does.
_DESERTED = MINUTE


class Recovery:
    def __init__(self, context: Context) -> None:
        self._context, self._repository = context, context.repository
        self.resender = Resender(context)
        # By the store's clock. After an outage, workers get time to report before they are judged.
        self._store_failed_at = 0
        self._has_store_failed = False
        self._deserted_until = 0
        self._unanswered = lost_runs.Unanswered()

    def note_store_failure(self) -> None:
        self._has_store_failed = True

    def run(self, schedules: Sequence[str], store_identity: str) -> None:
        repository = self._repository
        store_now = repository.now()
        if self._has_store_failed or self._store_failed_at > store_now:
            self._store_failed_at, self._has_store_failed = store_now, False
        indexes = list(map(read_index, repository.indexes(RUNS)))
        holders = [key for kind, key, _ in indexes if kind == "worker"]
        workers = self._live_workers(holders, store_now)
        uptime = self._context.clock.uptime()
        is_worth_asking = workers or uptime >= self._deserted_until
        if is_worth_asking and store_now - self._store_failed_at >= TIME_TO_REPORT:
            queues = [
                (s, queue) for kind, s, queue in indexes if kind == "queued" and s in schedules
            ]
            if lost_runs.look(self._context, queues, workers, self._unanswered):
                self._deserted_until = uptime + _DESERTED
        self.resender.resend(schedules, store_identity, {each.hostname for each in workers})

    def _live_workers(self, holders: list[str], store_now: int) -> list[WorkerHeartbeat]:
        """Return the workers that are alive, and take back the runs of those that are dead."""
        workers = dict(self._repository.scan(WORKERS))
        for key in sorted({*holders, *workers}):
            worker = workers.get(key)
            if worker and worker.until >= store_now:
                continue
            if worker is None or worker.suspected_at is None:
                self._repository.transact(partial(_suspect, key, worker, store_now))
            elif worker.is_dead(store_now, self._store_failed_at):
                self._take_back_runs(key, worker)
        return [worker for worker in workers.values() if worker.until >= store_now]

    def _take_back_runs(self, key: str, worker: WorkerHeartbeat) -> None:
        repository, cache, now = self._repository, Cache(), self._context.clock.now()

        def take_back(run: RunKey, tx: Transaction) -> None:
            is_still_silent = tx.get(WORKERS, key) == worker
            record = tx.get(RUNS, run)
            if is_still_silent and record and worker_key(record.holder) == key:
                record.abandon(record.holder, now)
                tx.put(RUNS, run, record)

        held = repository.due_keys(RUNS, worker_index(key), cache, until=END_OF_TIME, limit=_PAGE)
        if held:
            message = "Worker %r has gone, holding %d run(s)"
            logger.warning(message, worker.hostname, len(held), extra={"event": "worker-lost"})
        repository.transact_all([partial(take_back, run) for run in held], cache)
        if len(held) < _PAGE:
            repository.transact(partial(housekeeping.delete_unchanged, WORKERS, key, worker))


def _suspect(key: str, seen: WorkerHeartbeat | None, store_now: int, tx: Transaction) -> None:
    if tx.get(WORKERS, key) == seen:
        silent = seen or WorkerHeartbeat(f"#{key}", store_now - WORKER_SILENCE)
        tx.put(WORKERS, key, silent._replace(suspected_at=store_now))

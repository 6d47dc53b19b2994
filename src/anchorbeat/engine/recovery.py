"""Finding the runs that will not end by themselves, and sending again those that never started.

A second message for a run is harmless wherever workers report, as only one of the two can start.
But a worker that does not report looks just like a lost message. So a run is sent again only if a
dead worker is known to have been holding it, or if every worker that could have had it reports.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from anchorbeat.engine.context import Context
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model import expansion
from anchorbeat.model.alerts import logger
from anchorbeat.model.entry import Entry
from anchorbeat.model.members import WORKER_SILENCE, QueueReport, Survey, WorkerHeartbeat
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.model.pause import hold_on, in_force
from anchorbeat.model.record import RunKey, RunRecord
from anchorbeat.model.run import run_id
from anchorbeat.repository import Cache, Transaction, upgrade
from anchorbeat.repository.tables import (
    ENTRIES,
    HISTORY,
    HOLDS,
    LATEST,
    META,
    PAUSES,
    PROGRESS,
    QUEUES,
    RUNS,
    WORKERS,
    index,
    read_index,
    worker_index,
)
from anchorbeat.triggers.instants import MINUTE, SECOND

# A queued run is left alone for the first, and for the second where the evidence is weak.
_PATIENCE = 20 * SECOND
_LONG_PATIENCE = 10 * MINUTE
_MOST_RESENDS = 3
_PAGE = 2000

Fate = Literal["resend", "lost", "untracked", "wait"]


@dataclass(frozen=True)
class _Evidence:
    """What is known of one queue."""

    is_empty: bool
    # When the newest run that a worker has received from it was sent.
    reached: int
    # Whether workers answer for it through the broker, and whether one of those does not report.
    is_answered: bool
    has_strangers: bool
    # Whether a worker that reports serves it now, and whether one ever has.
    is_served: bool
    was_served: bool

    def fate(self, record: RunRecord, age: int, *, is_newest: bool, has_result: bool) -> Fate:
        may_resend = is_newest and record.can_resend and record.resends < _MOST_RESENDS
        if record.can_resend and (has_result or self.has_strangers):
            return "untracked" if has_result or self.is_empty else "wait"
        if not self.is_empty:  # Later runs have overtaken it, which priorities can also cause.
            return "resend" if may_resend and self.is_answered and not record.resends else "wait"
        if self.is_answered and record.can_resend:
            return "resend" if may_resend else "lost"
        if age < _LONG_PATIENCE or (may_resend and self.was_served and not self.is_served):
            return "wait"
        return "lost" if self.was_served else "untracked"


class Recovery:
    def __init__(self, context: Context) -> None:
        self._context, self._repository = context, context.repository
        # By the store's clock. After an outage, workers get time to report before they are judged.
        self._store_failed_at = 0
        self._has_store_failed = False

    def note_store_failure(self) -> None:
        self._has_store_failed = True

    def run(self, schedules: Sequence[str], store_identity: str) -> None:
        repository = self._repository
        indexes = list(map(read_index, repository.indexes(RUNS)))
        workers = self._live_workers([name for kind, name, _ in indexes if kind == "worker"])
        queues = [(s, queue) for kind, s, queue in indexes if kind == "queued" and s in schedules]
        self._look_for_lost(queues, workers)
        for schedule in schedules:
            self._resend(schedule, store_identity)

    def _live_workers(self, holding: list[str]) -> list[WorkerHeartbeat]:
        """Return the workers that are alive, and take back the runs of those that are dead."""
        repository = self._repository
        rows = dict.fromkeys(holding) | dict(repository.scan(WORKERS))
        now = repository.now() if rows else 0
        if self._has_store_failed and rows:
            self._store_failed_at, self._has_store_failed = now, False
        for key, worker in rows.items():
            if worker and worker.until >= now:
                continue
            if worker is None or worker.suspected_at is None:
                repository.transact(partial(_suspect, key, worker, now))
            elif worker.until == 0 or worker.is_dead(now, self._store_failed_at):
                self._bury(key, worker)
        return [worker for worker in rows.values() if worker and worker.until >= now]

    def _bury(self, key: str, worker: WorkerHeartbeat) -> None:
        repository, cache, now = self._repository, Cache(), self._context.clock.now()

        def take_back(run: RunKey, tx: Transaction) -> None:
            if tx.get(WORKERS, key) == worker and (record := tx.get(RUNS, run)):
                if worker_index(record.holder) == worker_index(key):
                    record.abandon(record.holder, now)
                    tx.put(RUNS, run, record)

        def delete(tx: Transaction) -> None:
            if tx.get(WORKERS, key) == worker:
                tx.put(WORKERS, key, None)

        held = repository.due_keys(RUNS, worker_index(key), cache, until=2**59, limit=_PAGE)
        if held:
            logger.warning(
                "Worker %r has gone, holding %d run(s)",
                worker.hostname,
                len(held),
                extra={"event": "worker-lost"},
            )
        repository.transact_all([partial(take_back, run) for run in held], cache)
        if len(held) < _PAGE:
            repository.transact(delete)

    def _look_for_lost(self, queues: list[tuple[str, str]], workers: list[WorkerHeartbeat]) -> None:
        repository, inspector, now = (
            self._repository,
            self._context.inspector,
            self._context.clock.now(),
        )
        reports = repository.get_many(QUEUES, [queue for _, queue in queues])
        served = {queue for worker in workers for queue in worker.queues}

        def is_worth_asking(schedule: str, queue: str) -> bool:
            oldest = index("queued", schedule, queue)
            return bool(repository.due(RUNS, oldest, until=now - _PATIENCE, limit=1))

        queues = [pair for pair in queues if is_worth_asking(*pair)]
        if not queues or inspector is None:
            return
        try:
            survey = inspector.survey(({queue for _, queue in queues} | served) - {""})
        except Exception:  # The loop reports a broker that is away.
            return
        for schedule, queue in queues:
            evidence = _evidence(queue, survey, workers, reports.get(queue), served)
            until = now - _PATIENCE if evidence.is_empty else min(now, evidence.reached) - _PATIENCE
            if not (evidence.is_answered or evidence.has_strangers):
                until = min(until, now - _LONG_PATIENCE)
            rows = repository.due(RUNS, index("queued", schedule, queue), until=until, limit=_PAGE)
            self._judge([(key, row) for _, key, row in rows if row], queue, evidence, now)

    def _judge(
        self, rows: list[tuple[RunKey, RunRecord]], queue: str, evidence: _Evidence, now: int
    ) -> None:
        repository, context = self._repository, self._context
        progress = repository.get_many(PROGRESS, list({key.name for key, _ in rows}))
        latest = repository.get_many(LATEST, list({(key.name, key.part) for key, _ in rows}))
        ids = [_task_id(context.namespace, key, record) for key, record in rows]
        try:
            known = self._with_results([each for each in ids if each])
        except Exception:  # In doubt, leave them for the next time.
            return

        def apply(key: RunKey, seen: RunRecord, task_id: str | None, tx: Transaction) -> None:
            if (record := tx.get(RUNS, key)) != seen or record is None:
                return
            one, last = progress.get(key.name), latest.get((key.name, key.part))
            is_newest = bool(one and (record.planned or key.position) >= (one.last or 0))
            is_newest |= bool(last and last.sent == key)
            fate = evidence.fate(
                record, now - record.sent_at, is_newest=is_newest, has_result=task_id in known
            )
            record.queue, record.expected_at, record.needs_resend = queue, now, fate == "resend"
            if fate in ("lost", "untracked"):
                record.end_unheld(fate, now, "No worker received it" * (fate == "lost"))
            tx.put(RUNS, key, record)

        repository.transact_all([partial(apply, *row, i) for row, i in zip(rows, ids, strict=True)])

    def _with_results(self, task_ids: list[str]) -> set[str]:
        inspector, meta = self._context.inspector, self._repository.get(META, "store")
        if not (task_ids and inspector and meta):
            return set()
        return inspector.with_results(task_ids) | upgrade.claimed(self._repository, meta, task_ids)

    def _resend(self, schedule: str, store_identity: str) -> None:
        repository, now = self._repository, self._context.clock.now()
        rows = repository.due(RUNS, index("resend", schedule), until=now + MINUTE, limit=_PAGE)
        runs: dict[RunKey, dict[RunKey, RunRecord]] = defaultdict(dict)
        for _, key, record in rows:
            if record:
                runs[key._replace(part=str(record.planned))][key] = record
        stored, pauses = repository.get_from([ENTRIES, PAUSES], list({key.name for key in runs}))
        holds = [hold for _, hold in repository.scan(HOLDS)] if runs else []
        for (name, *_), records in runs.items():
            entry = self._context.entry(name, stored.get(name))
            results: dict[RunKey, str | SendError] = {}
            if in_force(pauses.get(name), now) or hold_on(name, holds, now):
                results = dict.fromkeys(records, SendError("busy"))
            elif entry and (publisher := self._context.spare_publisher):
                try:
                    messages = list(self._rebuilt(entry, records))
                    sent = publisher.publish(messages, store_identity, now)
                    results = {m.key: result for m, result in zip(messages, sent, strict=True)}
                except StoreUnavailable:
                    raise
                except Exception:  # From its `for_each`.
                    logger.exception("Cannot send a lost run of %r again", name)
            repository.transact_all(
                [partial(_resent, key, results.get(key), now) for key in records]
            )

    def _rebuilt(self, entry: Entry, records: dict[RunKey, RunRecord]) -> Iterator[OutgoingMessage]:
        key, record = next(iter(records.items()))
        planned, history = record.planned or key.position, self._repository.get(HISTORY, key.name)
        if entry.trigger.once and not key.request and entry.position_of(planned) != key.position:
            return
        previous = history.run_before(entry, planned) if history else None
        entry = replace(entry, policy=replace(entry.policy, when=None))
        run = OutgoingMessage(
            entry, planned, key.position, previous, request=key.request, kind=record.kind
        )
        for message in expansion.messages(run):
            if own := records.get(message.key):
                yield replace(message, fixed_id=own.task_id)


def _evidence(
    queue: str,
    survey: Survey,
    workers: list[WorkerHeartbeat],
    report: QueueReport | None,
    served: set[str],
) -> _Evidence:
    if not queue:  # The next step of a canvas may be in any queue.
        return _Evidence(bool(served) and served <= survey.empty, 0, False, False, True, True)
    answering = survey.consumers.get(queue, frozenset())
    has_strangers = not answering <= {worker.hostname for worker in workers}
    reached = report.reached if report else 0
    is_answered = bool(answering) and not has_strangers
    return _Evidence(
        queue in survey.empty,
        reached,
        is_answered,
        has_strangers,
        queue in served,
        report is not None,
    )


def _task_id(namespace: str, key: RunKey, record: RunRecord) -> str | None:
    return record.task_id or (None if key.part else run_id(namespace, key.name, key.position))


def _suspect(key: str, seen: WorkerHeartbeat | None, now: int, tx: Transaction) -> None:
    if tx.get(WORKERS, key) == seen:
        silent = seen or WorkerHeartbeat(f"#{key}", now - WORKER_SILENCE)
        tx.put(WORKERS, key, silent._replace(suspected_at=now))


def _resent(key: RunKey, result: str | SendError | None, now: int, tx: Transaction) -> None:
    record = tx.get(RUNS, key)
    if record is None or not record.needs_resend or record.is_finished:
        return
    if isinstance(result, str):
        record.needs_resend, record.resends = False, record.resends + 1
        record.queue, record.expected_at = result, now
    elif result and result.kind in ("outage", "refused", "busy"):
        record.expected_at = now + MINUTE + _PATIENCE * (result.kind == "busy")
    else:
        record.end_unheld("lost", now, "No worker started it, and it could not be sent again")
    tx.put(RUNS, key, record)

"""Deciding what has become of the runs that were sent and that no worker has reported."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from anchorbeat.beat.context import Context, Inspector
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.members import WORKER_SILENCE, QueueReport, Survey, WorkerHeartbeat
from anchorbeat.model.record import RunKey, RunRecord
from anchorbeat.model.run import run_id
from anchorbeat.store import Transaction, Writes, upgrade
from anchorbeat.store.tables import (
    LATEST,
    META,
    PROGRESS,
    QUEUES,
    RUNS,
    UNTRACKED_QUEUES,
    WORKERS,
    index,
)
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND

# A queued run is left alone for this long.
_PATIENCE = 20 * SECOND
# And for this long if no worker answers for its queue.
LONG_PATIENCE = 10 * MINUTE
# Or for this long, if none can be asked and one that reports has emptied the queue.
_UNASKED_PATIENCE = 90 * SECOND
# Priorities are taken to keep a run behind later ones for no longer than this.
_LONGEST_OVERTAKEN = HOUR
_MOST_RESENDS = 3
_PAGE = 2000

Fate = Literal["resend", "lost", "untracked", "wait"]


@dataclass(frozen=True)
class _Evidence:
    """What is known of one queue."""

    is_empty: bool
    # When the newest run that a worker has received from it was sent.
    reached: int = 0
    # Whether workers answer for it through the broker and all of them report, or one does not.
    all_report: bool = False
    has_strangers: bool = False
    # Whether a worker that reports serves it now, and whether one ever has.
    is_served: bool = True
    was_served: bool = True
    # How long a run is waited for when the workers' answers do not decide it.
    patience: int = LONG_PATIENCE

    def overdue_until(self, now: int) -> int:
        """Return the instant up to which the queue's runs should have reached a worker."""
        until = (now if self.is_empty else min(now, self.reached)) - _PATIENCE
        return until if self.all_report or self.has_strangers else min(until, now - self.patience)

    def fate(self, record: RunRecord, age: int, *, is_newest: bool, was_received: bool) -> Fate:
        may_resend = is_newest and record.can_resend and record.resends < _MOST_RESENDS
        # A queue may never be empty. But workers have had a run that was sent after `expected_at`,
        # which is when this one was last looked for.
        is_gone = self.is_empty or record.expected_at - record.sent_at >= _LONGEST_OVERTAKEN
        if record.can_resend and (was_received or self.has_strangers):
            return "untracked" if was_received or is_gone else "wait"
        # Later runs have overtaken it, which priorities can also cause.
        if not is_gone and (record.can_resend or age < LONG_PATIENCE):
            return "resend" if may_resend and self.all_report and not record.resends else "wait"
        if self.all_report and record.can_resend:
            return "resend" if may_resend else "lost"
        patience = self.patience if record.can_resend else LONG_PATIENCE
        if age < patience or (may_resend and self.was_served and not self.is_served):
            return "wait"
        return "lost" if self.was_served and not self.has_strangers else "untracked"


class Unanswered:
    """Tells a worker that ignores remote control from one that has died since its heartbeat."""

    def __init__(self) -> None:
        # By the store's clock: since when each worker has not answered.
        self._since: dict[str, int] = {}

    def alive(
        self, workers: list[WorkerHeartbeat], survey: Survey, store_now: int
    ) -> list[WorkerHeartbeat]:
        """Return those that have answered, or have written a heartbeat since they first did not."""
        answering = frozenset[str]().union(*survey.consumers.values())
        silent = (each for each in workers if survey.has_asked and each.hostname not in answering)
        self._since = {each.worker: self._since.get(each.worker, store_now) for each in silent}
        return [w for w in workers if w.until - WORKER_SILENCE > self._since.get(w.worker, 0)]


def look(
    context: Context,
    queues: list[tuple[str, str]],
    workers: list[WorkerHeartbeat],
    unanswered: Unanswered,
) -> bool:
    """Judge the overdue runs of each pair of a schedule and a queue.

    Return whether workers were asked for, and there is none at all.
    """
    repository, inspector, now = context.repository, context.inspector, context.clock.now()
    queues = [
        pair
        for pair in queues
        if repository.due(RUNS, index("queued", *pair), until=now - _PATIENCE, limit=1)
    ]
    if not queues or inspector is None:
        return False
    names = {queue for _, queue in queues}.union(*(worker.queues for worker in workers)) - {""}
    try:
        survey = inspector.survey(names)
    except Exception:  # The loop reports a broker that is away.
        return False
    # A worker that has started meanwhile has answered the survey, and is no stranger.
    known, store_now = {worker.worker for worker in workers}, repository.now()
    others = (worker for _, worker in repository.scan(WORKERS) if worker.worker not in known)
    workers = [*workers, *(worker for worker in others if worker.until >= store_now)]
    reports = repository.get_many(QUEUES, list(names))
    alive = unanswered.alive(workers, survey, store_now)
    marks = Writes()
    for schedule, queue in queues:
        evidence = _evidence(queue, survey, alive, reports.get(queue))
        # `status` cannot ask the broker, so it is told which queues other workers take care of.
        is_untracked = evidence.has_strangers or (evidence.is_empty and not evidence.was_served)
        marks.put(UNTRACKED_QUEUES, queue, now + HOUR if is_untracked else None)
        until = evidence.overdue_until(now)
        rows = repository.due(RUNS, index("queued", schedule, queue), until=until, limit=_PAGE)
        if records := {key: record for _, key, record in rows if record}:
            _judge(context, inspector, records, queue, evidence)
    repository.commit(marks)
    return not (workers or survey.consumers)


def _evidence(
    queue: str, survey: Survey, workers: list[WorkerHeartbeat], report: QueueReport | None
) -> _Evidence:
    served = {name for worker in workers for name in worker.queues}
    reporting = {worker.hostname for worker in workers}
    if not queue:  # The next step of a canvas may be in any queue.
        return _Evidence(
            is_empty=bool(served) and served <= survey.empty,
            has_strangers=any(names - reporting for names in survey.consumers.values()),
        )
    answering = survey.consumers.get(queue, frozenset())
    strangers = answering - reporting
    return _Evidence(
        is_empty=queue in survey.empty,
        reached=report.reached if report else 0,
        all_report=bool(answering) and not strangers,
        has_strangers=bool(strangers),
        is_served=queue in served,
        was_served=report is not None,
        patience=LONG_PATIENCE if survey.has_asked or queue not in served else _UNASKED_PATIENCE,
    )


def _judge(
    context: Context,
    inspector: Inspector,
    records: dict[RunKey, RunRecord],
    queue: str,
    evidence: _Evidence,
) -> None:
    repository, now = context.repository, context.clock.now()
    progress = repository.get_many(PROGRESS, list({key.name for key in records}))
    latest = repository.get_many(LATEST, list({(key.name, key.part) for key in records}))
    try:
        received = _maybe_received(context, inspector, records)
    except Exception:  # In doubt, leave them for the next time.
        return

    def is_newest(key: RunKey, record: RunRecord) -> bool:
        """Whether no later run has been sent. Under overlap control, later ones may be skipped."""
        passed, last = progress.get(key.name), latest.get((key.name, key.part))
        is_last_planned = passed and (record.planned or key.position) >= (passed.last or 0)
        return bool(is_last_planned or (last and last.sent == key))

    def decide(key: RunKey, tx: Transaction) -> None:
        record = tx.get(RUNS, key)
        if record is None or record != records[key]:  # A worker has had it meanwhile.
            return
        age, was_received = now - record.sent_at, key in received
        fate = evidence.fate(
            record, age, is_newest=is_newest(key, record), was_received=was_received
        )
        if fate == "lost" and upgrade.has_old_workers(context.claims_until, record.sent_at):
            # Claims say nothing of a retry, a later step or an item that an older worker has had.
            fate = "lost" if record.can_resend and not key.part else "untracked"
        record.queue, record.expected_at, record.needs_resend = queue, now, fate == "resend"
        if fate == "lost":
            record.end_unheld("lost", now, "No worker received it")
        elif fate == "untracked":
            record.end_unheld("untracked", now)
        tx.put(RUNS, key, record)

    repository.transact_all([partial(decide, key) for key in records])


def _maybe_received(
    context: Context, inspector: Inspector, records: dict[RunKey, RunRecord]
) -> set[RunKey]:
    """Return the runs that a worker seems to have had, although their records do not say so."""
    keys = {
        record.task_id or run_id(context.namespace, key.name, key.position): key
        for key, record in records.items()
        if record.task_id or not key.part
    }
    meta = context.repository.get(META, "store")
    if meta is None:
        raise StoreUnavailable("The store has been wiped.")
    # What workers have said of these may be among the writes that the store has lost.
    doubtful = {key for key, record in records.items() if record.sent_at < meta.lost_until}
    if not (ids := list(keys)):
        return doubtful
    known = inspector.with_results(ids) | upgrade.claimed(context.repository, meta, ids)
    return doubtful | {keys[task_id] for task_id in known}

"""Finding the runs that will not end by themselves: those of dead workers, and lost messages.

A run is sent again only on evidence that it did not begin, or if `acks_late` says that it is safe
to repeat. There are two kinds of evidence:

- A worker that has died had the run on record as prefetched. No task begins before its worker has
  recorded it as running.
- Its queue is empty or has moved past it, every worker that answers for that queue reports to the
  store, and the result backend knows nothing of it. A worker that does not report would look just
  like a lost message, so its presence rules this out.

Without evidence the run ends as `lost` or `untracked`, and still starts if its message turns up.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

from anchorbeat.beat.chores.housekeeping import replace_unchanged
from anchorbeat.beat.chores.resender import LONG_PATIENCE, PAGE, Resender
from anchorbeat.beat.context import Context
from anchorbeat.errors import BrokerUnavailable
from anchorbeat.model.alerts import logger
from anchorbeat.model.coordination import (
    TIME_TO_REPORT,
    WORKER_SILENCE,
    QueueReport,
    Survey,
    WorkerHeartbeat,
)
from anchorbeat.model.record import Presence, RunKey, RunRecord, Step
from anchorbeat.model.run import run_id
from anchorbeat.store import END_OF_TIME, Transaction, Writes
from anchorbeat.store.tables import (
    LATEST,
    META,
    PROGRESS,
    QUEUES,
    RUNS,
    UNTRACKED_QUEUES,
    WORKERS,
    index,
    read_index,
    worker_index,
    worker_key,
)
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND

# A queued run is not looked for until it has waited this long.
_PATIENCE = 20 * SECOND
# Without remote control, it is given up this long after a worker that reports emptied its queue.
_UNASKED_PATIENCE = 90 * SECOND
# A message of low priority can wait while later ones are served. If later runs have been overtaking
# it for this long, it is taken to be lost, although its queue is not empty.
_LONGEST_OVERTAKEN = HOUR
# A worker that answers remote control but not the store keeps its `acks_late` runs for this long.
# Without a limit, one that never regains the store would keep their entries busy for ever.
_LONGEST_CUT_OFF = HOUR
_MOST_RESENDS = 3
# Asking the broker for workers costs more than all else that an idle beat does. So when there is
# no worker at all, beat asks only this often.
_DESERTED = MINUTE


class _Census(NamedTuple):
    """Which workers there are, by the store and by remote control together."""

    survey: Survey
    # The workers that report to the store, but for those that seem to have died a moment ago.
    reporting: list[WorkerHeartbeat]
    # The queues of the workers that answer and do not report. If there is any such worker, this
    # also has "", which stands for a queue that is not known.
    untracked: set[str]


class _Evidence:
    """What is known of one queue. Its name is "" for a canvas, whose next step may be in any."""

    def __init__(self, queue: str, census: _Census, report: QueueReport | None) -> None:
        survey, served = census.survey, {q for worker in census.reporting for q in worker.queues}
        # A message that lies unread in a blocked worker's socket is in no queue, and is not lost.
        empty = survey.empty.difference(*(w.queues for w in census.reporting if w.is_blocked))
        self.is_empty = queue in empty if queue else bool(served) and served <= empty
        # Whether a worker that does not report answers for it.
        self.has_untracked = queue in census.untracked
        # Whether workers answer for it, and all of them report.
        self.all_report = not self.has_untracked and any(queue in qs for _, qs in survey.answers)
        # When the newest run that a worker has received from it was sent.
        self.reached = report.reached if report else 0
        # Whether a worker that reports serves it now, and whether one ever has.
        self.is_served = queue in served or not queue
        self.was_served = report is not None or not queue
        # How long a run is waited for when the workers' answers do not decide it.
        self.patience = (
            _UNASKED_PATIENCE if queue in served and not survey.has_asked else LONG_PATIENCE
        )

    def overdue_until(self, now: int) -> int:
        """Return the instant up to which the queue's runs should have reached a worker."""
        until = (now if self.is_empty else min(now, self.reached)) - _PATIENCE
        return until if self.all_report or self.has_untracked else min(until, now - self.patience)

    def fate(
        self, record: RunRecord, age: int, *, is_newest: bool, was_received: bool
    ) -> Literal["resend", "lost", "untracked", "wait"]:
        """Judge a run that is overdue. Only an entry's newest is sent again, so a purge works."""
        may_resend = is_newest and record.can_resend and record.resends < _MOST_RESENDS
        # A queue may never be empty. But workers have had a run that was sent after `expected_at`,
        # which is when this one was last looked for.
        is_gone = self.is_empty or record.expected_at - record.sent_at >= _LONGEST_OVERTAKEN
        if record.can_resend and (was_received or self.has_untracked):
            return "untracked" if was_received or is_gone else "wait"
        # Later runs have overtaken it, which priorities can also cause.
        if not is_gone and (record.can_resend or age < LONG_PATIENCE):
            return "resend" if may_resend and self.all_report and not record.resends else "wait"
        # A retry that no worker has had yet is waited for longer: the task may have sent it to
        # another queue. Any other message is known to belong in this one.
        belongs_here = record.counts.keys() <= {"queued"}
        if self.all_report and belongs_here:
            return "resend" if may_resend else "lost"
        patience = self.patience if belongs_here else LONG_PATIENCE
        if age < patience or (may_resend and self.was_served and not self.is_served):
            return "wait"
        return "lost" if self.was_served and not self.has_untracked else "untracked"


class Recovery:
    def __init__(self, context: Context) -> None:
        self._context, self._repository = context, context.repository
        self.resender = Resender(context)
        # By the store's clock. After an outage, workers get time to report before they are judged.
        self._store_failed_at = 0
        self._deserted_until = 0
        # For each worker that did not answer the last survey: since when it has not, by the
        # store's clock, and when that survey was.
        self._unanswered_since: dict[str, int] = {}
        self._surveyed_at = 0

    def note_store_failure(self) -> None:
        # The store's clock cannot be read while the store is away. The next round that reaches the
        # store replaces this value with the store's time.
        self._store_failed_at = END_OF_TIME

    def run(self, schedules: Sequence[str], store_identity: str) -> None:
        repository, clock = self._repository, self._context.clock
        store_now, now = repository.now(), clock.now()
        failed_at = self._store_failed_at = min(self._store_failed_at, store_now)
        indexes = list(map(read_index, repository.indexes(RUNS)))
        holders = [key for kind, key, _ in indexes if kind == "worker"]
        workers = dict(repository.scan(WORKERS))
        live = [worker for worker in workers.values() if worker.until >= store_now]
        is_worth_looking = live or clock.uptime() >= self._deserted_until
        oldest = now - _PATIENCE
        overdue = [
            (schedule, queue)
            for kind, schedule, queue in indexes
            if kind == "queued" and schedule in schedules and is_worth_looking
            if store_now - failed_at >= TIME_TO_REPORT
            if repository.due(RUNS, index("queued", schedule, queue), until=oldest, limit=1)
        ]
        queues = {queue for _, queue in overdue}.union(*(worker.queues for worker in live)) - {""}
        # A survey takes a second, so there is at most one in a round, and only if it is needed.
        take_census = cache(partial(self._take_census, queues, live))

        for key in sorted({*holders, *workers} - {worker_key(each.worker) for each in live}):
            worker, census = workers.get(key), take_census() if holders else None
            if worker is None or worker.suspected_at is None:
                silent = worker or WorkerHeartbeat(f"#{key}", store_now - WORKER_SILENCE)
                suspect = silent._replace(suspected_at=store_now)
                repository.transact(partial(replace_unchanged, WORKERS, key, worker, suspect))
            elif worker.is_dead(store_now, failed_at):
                presence = self._presence(worker, census) if holders else "dead"
                if presence:
                    self._take_back_runs(key, worker, presence, holders, census)
        if overdue and (census := take_census()):
            self._look_for_lost_runs(overdue, census, now)
            if not (live or census.survey.answers):
                self._deserted_until = clock.uptime() + _DESERTED

        def untracked_queues() -> set[str] | None:
            found = take_census()
            return found.untracked if found else None

        self.resender.resend(schedules, store_identity, untracked_queues)

    def _take_census(self, queues: set[str], live: list[WorkerHeartbeat]) -> _Census | None:
        """Return None if the broker cannot be asked. The loop reports that."""
        earlier, self._unanswered_since = self._unanswered_since, {}
        try:
            survey = self._context.inspector.survey(queues)
        except Exception:
            return None
        # A worker that has started during the survey has answered it, and must not be taken for
        # one that does not report. So the heartbeats are read again.
        store_now = self._surveyed_at = self._repository.now()
        known = [worker for _, worker in self._repository.scan(WORKERS)]
        by_name = {each.worker: each for each in known if each.until >= store_now}
        reporting = list((by_name | {each.worker: each for each in live}).values())
        # A worker that is restarted has its old name, so the answers are counted: the new process
        # must not be taken for the old one.
        answered = Counter(name for name, _ in survey.answers)
        unreported = set(answered - Counter(worker.hostname for worker in reporting))
        for worker in known if survey.has_asked else ():
            if worker.hostname not in (answered if worker.until >= store_now else unreported):
                self._unanswered_since[worker.worker] = earlier.get(worker.worker, store_now)
        # A worker that has stopped answering remote control is taken to have died since its last
        # heartbeat, unless it has written a heartbeat after it stopped answering.
        since = self._unanswered_since
        alive = [w for w in reporting if w.until - WORKER_SILENCE > since.get(w.worker, 0)]
        untracked = {q for name, qs in survey.answers if name in unreported for q in (*qs, "")}
        return _Census(survey, alive, untracked)

    def _presence(self, worker: WorkerHeartbeat, census: _Census | None) -> Presence | None:
        """Judge a worker that is silent on the store. Return None if it must be asked again."""
        if worker.until == 0:  # It has said that it shuts down.
            return "dead"
        if census is None:
            # The broker is away, so the worker cannot be asked. It is taken to be alive.
            return "answers"
        if (since := self._unanswered_since.get(worker.worker)) is not None:
            # A busy worker may miss one survey.
            return "dead" if self._surveyed_at - since >= TIME_TO_REPORT // 2 else None
        is_known = census.survey.has_asked and self._surveyed_at - worker.until < _LONGEST_CUT_OFF
        return "answers" if is_known else "unknown"

    def _take_back_runs(
        self,
        key: str,
        worker: WorkerHeartbeat,
        presence: Presence,
        holders: Iterable[str],
        census: _Census | None,
    ) -> None:
        repository, now = self._repository, self._context.clock.now()

        def release(record: RunRecord, name: str) -> list[str]:
            is_shared = census and record.queue in census.untracked
            return record.take_back(name, presence, "untracked" if is_shared else "lost", now)

        def take_back(run: RunKey, name: str, tx: Transaction) -> None:
            is_still_silent, record = tx.get(WORKERS, key) == worker, tx.get(RUNS, run)
            if is_still_silent and record and name in record.holders:
                release(record, name)
                tx.put(RUNS, run, record)

        # A canvas is indexed under only one of the workers that hold its steps, so all are read.
        due = partial(repository.due, RUNS, until=END_OF_TIME, limit=PAGE)
        rows = [row for holder in holders for row in due(worker_index(holder))]
        held = [
            (run, record, name)
            for _, run, record in rows
            if record
            for name in record.holders
            if worker_key(name) == key
        ]
        # The broker is asked to redeliver before anything is committed, so that the next round
        # tries again if it fails. Which messages those are is found by releasing our own copies of
        # the records. A message that reaches a worker before the commit waits for it.
        if tags := [tag for _, copy, name in held for tag in release(copy, name)]:
            try:
                self._context.inspector.redeliver(tags)
            except BrokerUnavailable:  # The loop reports it.
                return
        repository.transact_all([partial(take_back, run, name) for run, _, name in held])
        if presence == "answers":  # Its row stays, so that it is asked again.
            return
        if held:
            message = "Worker %r has gone, holding %d run(s)"
            logger.warning(message, worker.hostname, len(held), extra={"event": "worker-lost"})
        if len(held) < PAGE:
            repository.transact(partial(replace_unchanged, WORKERS, key, worker, None))

    def _look_for_lost_runs(self, queues: list[tuple[str, str]], census: _Census, now: int) -> None:
        """Judge the overdue runs of each pair of a schedule and a queue."""
        repository, marks = self._repository, Writes()
        reports = repository.get_many(QUEUES, [queue for _, queue in queues])
        for schedule, queue in queues:
            evidence = _Evidence(queue, census, reports.get(queue))
            # `status` cannot ask the broker, so it is told which queues other workers take care of.
            is_untracked = evidence.has_untracked or (evidence.is_empty and not evidence.was_served)
            marks.put(UNTRACKED_QUEUES, queue, now + HOUR if is_untracked else None)
            until = evidence.overdue_until(now)
            rows = repository.due(RUNS, index("queued", schedule, queue), until=until, limit=PAGE)
            if records := {key: record for _, key, record in rows if record}:
                _judge(self._context, records, queue, evidence)
        repository.commit(marks)


def _judge(
    context: Context, records: dict[RunKey, RunRecord], queue: str, evidence: _Evidence
) -> None:
    repository, now = context.repository, context.clock.now()
    progress = repository.get_many(PROGRESS, list({key.name for key in records}))
    latest = repository.get_many(LATEST, list({(key.name, key.part) for key in records}))

    # A worker that loses its connection lets go of its messages. Redis then keeps them aside until
    # the visibility timeout, so they are asked for before they are taken to be lost.
    def let_go(record: RunRecord) -> list[Step]:
        steps = () if evidence.has_untracked else record.steps.values()
        return [step for step in steps if step.state == "queued" and step.tag]

    try:
        if tags := [step.tag for record in records.values() for step in let_go(record)]:
            context.inspector.redeliver(tags)
        received = _maybe_received(context, records)
    except Exception:  # In doubt, leave them for the next round.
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
        if steps := let_go(record):  # The next round sees whether that has brought it back.
            for step in steps:
                step.tag = ""
            tx.put(RUNS, key, record)
            return
        was_received = key in received and not record.awaits_restart
        age = now - record.sent_at
        fate = evidence.fate(
            record, age, is_newest=is_newest(key, record), was_received=was_received
        )
        record.queue, record.expected_at, record.needs_resend = queue, now, fate == "resend"
        if fate in ("lost", "untracked"):
            record.give_up(fate, now, "No worker received it" if fate == "lost" else "")
        tx.put(RUNS, key, record)

    repository.transact_all([partial(decide, key) for key in records])


def _maybe_received(context: Context, records: dict[RunKey, RunRecord]) -> set[RunKey]:
    """Return the runs that a worker seems to have had, although their records do not say so."""
    keys = {
        record.task_id or run_id(context.namespace, key.name, key.position): key
        for key, record in records.items()
        if record.task_id or not key.part
    }
    # If the store has gone back in time, it may have lost what workers said of the earlier runs.
    meta = context.repository.get(META, "store")
    doubtful = {key for key, each in records.items() if not meta or each.sent_at < meta.lost_until}
    return doubtful | {keys[task_id] for task_id in context.inspector.with_results(list(keys))}

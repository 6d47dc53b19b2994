"""Moving finished runs and the leader's notes into history, and acting on what they show.

This needs no fence, so it runs away from the loop. A run's record is deleted only once the entry's
position has passed it, and the leader adds a record only as it moves that position. So no record
comes back, and a worker that finds none knows that the run is over.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from anchorbeat.engine import health
from anchorbeat.engine.context import Context
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.progress import Progress
from anchorbeat.model.record import FAILURES, Latest, RunKey, RunRecord
from anchorbeat.model.run import run_id
from anchorbeat.repository import Cache, Transaction, Writes, runs, upgrade
from anchorbeat.repository.tables import (
    DEADLINES,
    ENTRIES,
    GIVEN_UP,
    HISTORY,
    LATEST,
    NOTES,
    PAUSES,
    PROGRESS,
    RUNS,
    index,
)
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND

PAGE = 500

# The position and the request of a run that has a record for each of its items.
Whole = tuple[int, str]


@dataclass(slots=True)
class _Work:
    """What there is to settle of one entry."""

    records: list[RunKey] = field(default_factory=list)
    notes: list[RunKey] = field(default_factory=list)
    entry: Entry | None = None
    progress: Progress | None = None
    # For each whole, whether no item is left once these are settled.
    wholes: dict[Whole, bool] = field(default_factory=dict)


@dataclass(slots=True)
class _Settled:
    finished: list[Outcome] = field(default_factory=list)
    overdue: list[int] = field(default_factory=list)
    # Fan-outs that have left the history, and whose failed items can now be forgotten.
    forgotten: list[Outcome] = field(default_factory=list)
    # The position of a run that succeeded or was skipped, and so needs its definition no more.
    done_with: int | None = None


def settle(context: Context, schedule: str) -> bool:
    """Settle a page of what has ended, and of the deadlines that are due. Say if more is left."""
    repository, cache, now = context.repository, Cache(), context.clock.now()
    work: dict[str, _Work] = defaultdict(_Work)
    # A worker's clock may be ahead, but a record that is put off must wait.
    records = repository.due_keys(
        RUNS, index("ended", schedule), cache, until=now + SECOND, limit=PAGE
    )
    notes = repository.due_keys(NOTES, index("ended", schedule), cache, until=2**59, limit=PAGE)
    pages = [len(records), len(notes)]
    for key in records:
        work[key.name].records.append(key)
    for key in notes:
        work[key.name].notes.append(key)
    for kind in (index("watched", schedule), index("overdue", schedule)):
        names = repository.due_keys(DEADLINES, kind, cache, until=now, limit=PAGE)
        pages.append(len(names))
        # A success that has yet to be settled must not be taken for a missed deadline.
        for name in names if len(records) < PAGE else ():
            work[name]
    if work:
        _settle_all(context, schedule, work, cache, now)
    return PAGE in pages


def _settle_all(
    context: Context, schedule: str, work: dict[str, _Work], cache: Cache, now: int
) -> None:
    repository = context.repository
    progress, stored = repository.get_from([PROGRESS, ENTRIES], list(work))
    for name, each in work.items():
        each.progress = progress.get(name)
        if each.progress and (new := each.progress.renamed_to):
            each.entry = context.entry(new, repository.get(ENTRIES, new))
        else:
            each.entry = context.entry(name, stored.get(name))
        each.wholes = _wholes(context, name, each)
    jobs = [
        partial(_settle_entry, context, schedule, name, each, now) for name, each in work.items()
    ]

    # Signals go before the commit, so that a crash repeats them rather than loses them.
    told: list[_Settled] = [_Settled() for _ in jobs]
    if context.signals.is_heard("run_finished") or context.signals.is_heard("run_overdue"):
        told = repository.transact_all([partial(_rehearse, job) for job in jobs], cache)
        for each, settled in zip(work.values(), told, strict=True):
            health.signal(context, each.entry, settled.finished, settled.overdue)
    results = repository.transact_all(jobs, cache)

    spent = []
    for (name, each), settled, before in zip(work.items(), results, told, strict=True):
        finished = [outcome for outcome in settled.finished if outcome not in before.finished]
        health.signal(
            context, each.entry, finished, [t for t in settled.overdue if t not in before.overdue]
        )
        health.report(context, schedule, name, settled.finished, settled.overdue)
        _forget_items(context, settled.forgotten)
        if (entry := each.entry) and entry.stored and entry.trigger.once and settled.done_with:
            if entry.since <= settled.done_with and name in stored:
                spent.append(partial(_delete_one_off, name, stored[name]))
    # Apart from the rest, since a user's transaction may have locked such a row.
    with suppress(StoreUnavailable):
        repository.transact_all(spent)


def _wholes(context: Context, name: str, work: _Work) -> dict[Whole, bool]:
    items: dict[Whole, set[RunKey]] = defaultdict(set)
    for key in work.records:
        if key.part and _is_passed(key, work.progress):
            items[key.position, key.request].add(key)
    for key in work.notes:
        if not key.part:
            items[key.position, key.request]
    complete = {}
    for whole, keys in items.items():
        left = runs.records_of(context.repository, name, *whole, page=len(keys) + 1)
        complete[whole] = all(key in keys for key, _ in islice(left, len(keys) + 1))
    return complete


def _is_passed(key: RunKey, progress: Progress | None) -> bool:
    return bool(key.request) or progress is None or key.position <= progress.position


def _rehearse(job: "partial[_Settled]", tx: Transaction) -> _Settled:
    settled = job(tx)
    tx.abort()
    return settled


def _settle_entry(
    context: Context, schedule: str, name: str, work: _Work, now: int, tx: Transaction
) -> _Settled:
    entry, settled = work.entry, _Settled()
    owner = entry.name if entry else name
    note_keys = [*work.notes, *(RunKey(name, *whole) for whole in work.wholes)]
    tx.will_read(HISTORY, owner, name)
    tx.will_read(NOTES, *note_keys)
    health.will_read(tx, owner, entry)
    history = tx.get(HISTORY, owner) or History(owner)
    before = {(each.position, each.request): each.state for each in history.sent}
    failures = history.failures

    notes = [(key, tx.get(NOTES, key)) for key in dict.fromkeys(note_keys)]
    for outcome in sorted((n.outcome for _, n in notes if n), key=lambda o: (o.at, o.last)):
        history.add(outcome._replace(name=owner))
        if outcome.is_skip and outcome.kind not in ("edited", "error"):
            settled.done_with = work.progress.position if work.progress else None
    for key, note in notes:
        if note or key in work.notes:
            tx.put(NOTES, key, None)
    for key in sorted(work.records):
        _settle_record(context, tx, history, key, work, now)
    for whole, is_complete in work.wholes.items():
        history.sum_up(*whole, is_complete=is_complete)

    for outcome in history.sent:
        if outcome.is_finished and before.get((outcome.position, outcome.request)) != outcome.state:
            settled.finished.append(outcome)
            if outcome.state not in FAILURES and outcome.kind in ("sent", "rerun"):
                settled.done_with = work.progress.position if work.progress else None
    settled.overdue = health.update(tx, entry, history, failures, schedule, now)
    gone = history.trim(context.history_length)
    settled.forgotten = [each for each in gone if FAILURES.intersection(each.counts or ())]
    if work.progress or entry:  # Otherwise all that was left of the entry has been deleted.
        tx.put(HISTORY, owner, history)
    return settled


def _settle_record(
    context: Context, tx: Transaction, history: History, key: RunKey, work: _Work, now: int
) -> None:
    record = tx.get(RUNS, key)
    if record and record.finished_at is None:
        return
    if record and not _is_passed(key, work.progress):
        # Its sending has not been checkpointed, or the rest of its fan-out is still to be sent.
        age = max(now - (record.finished_at or now), 0)
        record.expected_at = now + SECOND + min(SECOND // 4 + age // 2, MINUTE)
        tx.put(RUNS, key, record)
        return
    tx.put(RUNS, key, None)
    if record is None:
        return
    if not key.part and record.task_id == run_id(context.namespace, history.name, key.position):
        record.task_id = None
    history.add_record(key._replace(name=history.name), record)
    if key.name != history.name:
        _follow_rename(tx, history.name, key, record)
    if keep := _how_long_to_keep(context, key, record):
        tx.put(GIVEN_UP, key, replace(record, recorded_as=record.state, expected_at=now + keep))


def _how_long_to_keep(context: Context, key: RunKey, record: RunRecord) -> int:
    """A run that was given up may yet turn up. Only its record names a failed item for `rerun`."""
    state = record.state
    if state in ("interrupted", "lost") or (state == "failed" and key.part):
        return context.memory
    if state == "untracked" and upgrade.has_old_workers(context.claims_until, record.sent_at):
        return context.memory  # Its retry or its next step may come to a worker that reports.
    return HOUR if state == "untracked" and not record.started_at else 0


def _follow_rename(tx: Transaction, name: str, key: RunKey, record: RunRecord) -> None:
    """The run was sent under the entry's earlier name, which is where workers look it up."""
    if key.request:
        old = tx.get(HISTORY, key.name) or History(key.name)
        old.last_by_hand = max(old.last_by_hand, key.position)
        tx.put(HISTORY, key.name, old)
    elif record.state == "succeeded":
        latest = tx.get(LATEST, (name, key.part)) or Latest()
        latest.add_success(record.planned or key.position)
        tx.put(LATEST, (name, key.part), latest)


def _forget_items(context: Context, wholes: list[Outcome]) -> None:
    writes, repository = Writes(), context.repository
    for whole in wholes:
        whose = whole.name, whole.position, whole.request
        for key, record in runs.records_of(repository, *whose, codec=GIVEN_UP):
            if record.state == "failed":
                writes.put(GIVEN_UP, key, None)
    if writes:
        repository.commit(writes)


def _delete_one_off(name: str, definition: str, tx: Transaction) -> None:
    if tx.get(ENTRIES, name) == definition:
        tx.put(ENTRIES, name, None)
        tx.put(PAUSES, name, None)

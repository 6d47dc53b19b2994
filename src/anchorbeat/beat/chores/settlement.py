"""The transaction that moves one entry's finished runs and notes into its history."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from anchorbeat.beat.chores import health
from anchorbeat.beat.context import Context
from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.progress import Progress
from anchorbeat.model.record import FAILURES, Latest, RunKey, RunRecord
from anchorbeat.model.run import run_id
from anchorbeat.store import Transaction, upgrade
from anchorbeat.store.tables import (
    GIVEN_UP,
    HISTORY,
    LATEST,
    NOTES,
    PROGRESS,
    QUEUES,
    RUNS,
)
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND

# Well over the hour after which a Redis broker, by default, delivers a message again.
_UNTRACKED_MEMORY = 3 * HOUR

# The position and the request of a run that has a record for each of its items.
Whole = tuple[int, str]


@dataclass(slots=True)
class Work:
    """What there is to settle of one entry."""

    records: list[RunKey] = field(default_factory=list)
    notes: list[RunKey] = field(default_factory=list)
    entry: Entry | None = None
    progress: Progress | None = None
    # The name that has its history, which differs after a rename.
    owner: str = ""
    # For each whole, an item that is left once these are settled.
    wholes: dict[Whole, RunKey | None] = field(default_factory=dict)


@dataclass(slots=True)
class Settled:
    finished: list[Outcome] = field(default_factory=list)
    overdue: list[int] = field(default_factory=list)
    # Fan-outs that have left the history, and whose failed items can now be forgotten.
    forgotten: list[Outcome] = field(default_factory=list)
    # The planned times of runs that succeeded or were skipped, and so need no definition any more.
    done_with: set[int] = field(default_factory=set)


def is_passed(key: RunKey, progress: Progress | None) -> bool:
    return bool(key.request) or progress is None or key.position <= progress.position


def settle_entry(context: Context, name: str, work: Work, now: int, tx: Transaction) -> Settled:
    entry, owner, settled = work.entry, work.owner, Settled()
    items_left = [key for key in work.wholes.values() if key]
    tx.will_read(RUNS, *items_left)
    note_keys = [*work.notes, *(RunKey(name, *whole) for whole in work.wholes)]
    tx.will_read(HISTORY, owner, name)
    tx.will_read(NOTES, *note_keys)
    health.will_read(tx, owner, entry)
    if not all(tx.get(RUNS, key) for key in items_left):
        return settled  # Another settler has been at work, so look again whether a whole is over.
    history = tx.get(HISTORY, owner)
    if history is None:
        progress = tx.get(PROGRESS, owner)
        if progress and progress.renamed_to:  # Its history has just moved.
            return settled
        history = History(owner)
    before = {(each.position, each.request): each.state for each in history.sent}
    failures = history.failures

    notes = [(key, tx.get(NOTES, key)) for key in dict.fromkeys(note_keys)]
    for outcome in sorted((n.outcome for _, n in notes if n), key=lambda o: (o.at, o.last)):
        history.add(outcome._replace(name=owner))
        if outcome.is_skip and outcome.kind not in ("edited", "error"):
            settled.done_with.add(outcome.last)
    for key, note in notes:
        if note or key in work.notes:
            tx.put(NOTES, key, None)
    for key in sorted(work.records):
        _settle_record(context, tx, history, key, work, now)
    for whole, item_left in work.wholes.items():
        history.sum_up(*whole, is_complete=item_left is None)

    for outcome in history.sent:
        if outcome.is_finished and before.get((outcome.position, outcome.request)) != outcome.state:
            settled.finished.append(outcome)
            if outcome.state not in FAILURES and outcome.kind in ("sent", "rerun"):
                settled.done_with.add(outcome.last)
    settled.overdue = health.update(tx, entry, history, failures, now)
    gone = history.trim(context.history_length)
    settled.forgotten = [each for each in gone if FAILURES.intersection(each.counts or ())]
    if work.progress or entry:  # Otherwise all that was left of the entry has been deleted.
        tx.put(HISTORY, owner, history)
    return settled


def _settle_record(
    context: Context, tx: Transaction, history: History, key: RunKey, work: Work, now: int
) -> None:
    record = tx.get(RUNS, key)
    if record and record.finished_at is None:
        return
    if record and not is_passed(key, work.progress):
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
    if keep := _how_long_to_keep(context, tx, key, record, work.entry):
        tx.put(GIVEN_UP, key, replace(record, recorded_as=record.state, expected_at=now + keep))


def _how_long_to_keep(
    context: Context, tx: Transaction, key: RunKey, record: RunRecord, entry: Entry | None
) -> int:
    """A run that was given up may yet turn up. Only its record names a failed item for `rerun`."""
    states = record.counts.keys()
    if {"interrupted", "lost"} & states or (key.part and record.state == "failed"):
        return context.memory
    if any(step.may_return for step in record.steps.values()):
        return context.memory
    if "untracked" not in states:
        return 0
    # Its retry or its next step may come to a worker that reports, however much later.
    may_turn_up = (
        record.started_at
        or (entry and entry.canvas)
        or upgrade.has_old_workers(context.claims_until, record.sent_at)
        or (record.queue and tx.peek(QUEUES, record.queue))
    )
    return context.memory if may_turn_up else _UNTRACKED_MEMORY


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

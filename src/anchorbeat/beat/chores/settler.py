"""Moving finished runs and the leader's notes into history and the ledgers, and acting on them.

This needs no fence, so it runs away from the loop. A run's record is deleted only once the entry's
position has passed it, and the leader adds a record only before it moves that position. So no
record comes back, and a worker that finds none knows that the run is over.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from anchorbeat.beat.chores import health
from anchorbeat.beat.context import Context
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.entry import Entry
from anchorbeat.model.health import TROUBLES
from anchorbeat.model.history import History, take_in
from anchorbeat.model.ledger import Ledger
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.progress import Progress
from anchorbeat.model.record import RunKey, RunRecord, part_of
from anchorbeat.model.run import run_id
from anchorbeat.store import END_OF_TIME, Cache, Transaction, runs
from anchorbeat.store.tables import (
    DEADLINES,
    ENTRIES,
    GIVEN_UP,
    HEALTH_CHANGES,
    HISTORY,
    LEDGERS,
    NOTES,
    PAUSES,
    PROGRESS,
    QUEUES,
    RUNS,
    index,
)
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND

PAGE = 500
_SKIPPED_AT_ONCE = 2000
# Well over the hour after which a Redis broker, by default, delivers a message again.
_UNTRACKED_MEMORY = 3 * HOUR

# A "whole" is one run of a fan-out, as opposed to its items, which have a record each. It is named
# by its position and its request.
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
    # For each run of a fan-out: an item that is still unsettled after this work, or None if the run
    # is then complete.
    wholes: dict[Whole, RunKey | None] = field(default_factory=dict)


@dataclass(slots=True)
class Settled:
    finished: list[Outcome] = field(default_factory=list)
    overdue: list[int] = field(default_factory=list)
    # The note of the pause, if `pause_after` has just paused the entry.
    paused: str = ""
    # The planned times of runs that succeeded or were skipped. A stored one-off is deleted once its
    # run is among them.
    done_with: set[int] = field(default_factory=set)


def may_have_work(context: Context, schedule: str) -> bool:
    """Return False if `settle` would find nothing, which this learns at a fraction of the cost."""
    kinds = (RUNS, "ended"), (NOTES, "ended"), (DEADLINES, "watched"), (DEADLINES, "overdue")
    indexes = [(codec, index(kind, schedule)) for codec, kind in kinds]
    return context.repository.has_rows([*indexes, (HEALTH_CHANGES, index("changed", schedule))])


def settle(context: Context, schedule: str) -> bool:
    """Settle a page of what has ended, and of the deadlines that are due. Say if more is left."""
    repository, cache, now = context.repository, Cache(), context.clock.now()
    work: dict[str, Work] = defaultdict(Work)
    # Records are indexed by when they ended, on the worker's clock, which may be a little ahead of
    # ours. Looking further ahead than a second would find those that `_settle_record` has
    # postponed.
    records = repository.due_keys(
        RUNS, index("ended", schedule), cache, until=now + SECOND, limit=PAGE
    )
    notes = repository.due_keys(
        NOTES, index("ended", schedule), cache, until=END_OF_TIME, limit=PAGE
    )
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
            work.setdefault(name, Work())
    if work:
        _settle_all(context, schedule, work, cache, now)
    health.announce(context, schedule)
    return PAGE in pages


def _settle_all(
    context: Context, schedule: str, work: dict[str, Work], cache: Cache, now: int
) -> None:
    repository = context.repository
    progress, stored = repository.get_from([PROGRESS, ENTRIES], list(work))
    for name, each in work.items():
        each.progress = progress.get(name)
        each.owner = _present_name(context, name, each.progress)
        text = stored.get(name) if each.owner == name else repository.get(ENTRIES, each.owner)
        each.entry = context.entry(each.owner, text)
        each.entry = health.with_timeout(context, each.entry)
        each.wholes = _wholes(context, name, each)
    jobs = [partial(_settle_entry, context, name, each, now) for name, each in work.items()]

    # Signals go before the commit, so that a crash repeats them rather than loses them.
    if context.signals.is_heard("run_finished") or context.signals.is_heard("run_overdue"):
        told = repository.transact_all([partial(_rehearse, job) for job in jobs], cache)
        for each, settled in zip(work.values(), told, strict=True):
            health.signal(context, each.entry, settled.finished, settled.overdue)
        jobs = [partial(_as_told, job, settled) for job, settled in zip(jobs, told, strict=True)]
    results = repository.transact_all(jobs, cache)

    spent = []
    for (name, each), settled in zip(work.items(), results, strict=True):
        health.report(context, schedule, name, settled.finished, settled.overdue, settled.paused)
        if name in stored and _is_spent(each, settled.done_with):
            spent.append(partial(_delete_one_off, name, stored[name]))
    # One-offs are deleted in a transaction of their own. A user's open transaction may have locked
    # such an entry's row, and that must not hold up the history of the others.
    with suppress(StoreUnavailable):
        repository.transact_all(spent)


def _present_name(context: Context, name: str, progress: Progress | None) -> str:
    names = [name]
    while progress and progress.renamed_to and progress.renamed_to not in names:
        names.append(progress.renamed_to)
        progress = context.repository.get(PROGRESS, progress.renamed_to)
    return names[-1]


def _is_spent(work: Work, done_with: set[int]) -> bool:
    """Whether it is a stored one-off that has had its run."""
    entry, progress = work.entry, work.progress
    if not (entry and progress and entry.stored and entry.trigger.once):
        return False
    # The run that has ended may belong to an earlier entry of the same name. The present entry must
    # then stay, since it has yet to run.
    is_its_own = entry.trigger.before(progress.position + 1) in done_with
    return is_its_own and entry.since <= progress.position


def _wholes(context: Context, name: str, work: Work) -> dict[Whole, RunKey | None]:
    """Return each fan-out in the work, with an item that is not in it, if any."""
    items: dict[Whole, set[RunKey]] = defaultdict(set)
    for key in work.records:
        if key.part and _is_passed(key, work.progress):
            items[key.position, key.request].add(key)
    for key in work.notes:
        if not key.part:
            items.setdefault((key.position, key.request), set())
    # If the entry was renamed while a fan-out was going on, some of that run's items are under the
    # earlier name.
    others, names = {}, runs.names_of(context.repository, work.owner) if items else []
    for whole, keys in items.items():
        pages = (
            runs.records_of(context.repository, n, *whole, page=len(keys) + 1)
            for n in sorted({name, *names})
        )
        others[whole] = next((key for page in pages for key, _ in page if key not in keys), None)
    return others


def _rehearse(job: Callable[[Transaction], Settled], tx: Transaction) -> Settled:
    """Return what a job would settle, and write nothing."""
    settled = job(tx)
    tx.abort()
    return settled


def _as_told(job: Callable[[Transaction], Settled], told: Settled, tx: Transaction) -> Settled:
    """Settle nothing that signals have not told of. What has changed since has its turn next."""
    settled = job(tx)
    if all(each in told.finished for each in settled.finished) and (
        set(settled.overdue) <= set(told.overdue)
    ):
        return settled
    tx.abort()
    return Settled()


def _delete_one_off(name: str, definition: str, tx: Transaction) -> None:
    if tx.get(ENTRIES, name) == definition:
        tx.delete(name, ENTRIES, PAUSES)


def _is_passed(key: RunKey, progress: Progress | None) -> bool:
    return bool(key.request) or progress is None or key.position <= progress.position


def _settle_entry(context: Context, name: str, work: Work, now: int, tx: Transaction) -> Settled:
    entry, owner, settled = work.entry, work.owner, Settled()
    items_left = [key for key in work.wholes.values() if key]
    tx.will_read(RUNS, *items_left)
    note_keys = [*work.notes, *(RunKey(name, *whole) for whole in work.wholes)]
    tx.will_read(HISTORY, owner, name)
    tx.will_read(NOTES, *note_keys)
    tx.will_read(LEDGERS, (owner, ""), *((owner, k.part) for k in work.records if not k.request))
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

    notes = {key: note for key in note_keys if (note := tx.get(NOTES, key))}
    for key in {*work.notes, *notes}:
        tx.put(NOTES, key, None)
    for key, note in sorted(
        notes.items(), key=lambda pair: (pair[1].outcome.at, pair[1].outcome.last)
    ):
        outcome = note.outcome._replace(name=owner)
        if rest := outcome.parts[_SKIPPED_AT_ONCE:]:  # Too many keys' ledgers for one commit.
            history.add_items(outcome._replace(parts=outcome.parts[:_SKIPPED_AT_ONCE]))
            tx.put(NOTES, key, note._replace(outcome=note.outcome._replace(parts=rest)))
            continue
        history.add(outcome)
        if outcome.is_skip and outcome.kind not in ("edited", "error"):
            settled.done_with.add(outcome.last)
    for key in sorted(work.records):
        _settle_record(context, tx, history, key, work, now)
    for whole, item_left in work.wholes.items():
        history.sum_up(*whole, is_complete=item_left is None)

    for outcome in history.sent:
        if outcome.is_finished and before.get((outcome.position, outcome.request)) != outcome.state:
            settled.finished.append(outcome)
            # An untracked run may still turn up, and need its entry to be sent again.
            has_ended_well = outcome.state not in TROUBLES and outcome.state != "untracked"
            if has_ended_well and outcome.kind in ("sent", "rerun", "backfill"):
                settled.done_with.add(outcome.last)
    if work.progress or entry:  # Otherwise all that was left of the entry has been deleted.
        # If this process has been frozen, an old `now` would make newer runs look like the future.
        own = _update_ledgers(tx, history, entry, context.clock.now())
        settled.overdue, settled.paused = health.update(context, tx, entry, history, own, now)
        history.trim(context.history_length)
        tx.put(HISTORY, owner, history)
    return settled


def _update_ledgers(tx: Transaction, history: History, entry: Entry | None, now: int) -> Ledger:
    """Write what the history has just taken in, and return the entry's own ledger.

    A worker has written most successes already. A row is locked only if it has to change, so that
    settling does not compete with the workers for it.
    """
    name, parts = history.name, {"", *(part for part, _, _ in history.fresh_items)}
    tx.will_read(LEDGERS, *((name, part) for part in parts))
    ledgers = {part: tx.peek(LEDGERS, (name, part)) or Ledger() for part in parts}
    take_in(ledgers, history, entry, now)
    for whole in history.fresh.values() if entry and entry.policy.for_each else ():
        _credit_slow_keys(tx, ledgers[""], whole)
    for part, new in ledgers.items():
        if new != (tx.peek(LEDGERS, (name, part)) or Ledger()):
            tx.get(LEDGERS, (name, part))
            tx.put(LEDGERS, (name, part), new)
    return ledgers[""]


def _credit_slow_keys(tx: Transaction, own: Ledger, whole: Outcome) -> None:
    """Count a fan-out as having succeeded as far as the keys that it skipped have got.

    Of many keys, a different one may still be busy at each run. No run then succeeds as a whole,
    although every key keeps up. Only a key that falls behind should make the entry overdue.
    """
    slow = [(whole.name, part_of(part.label)) for part in whole.parts if part.state == "skipped"]
    if whole.state == "succeeded" and slow and len(slow) == (whole.counts or {}).get("skipped"):
        tx.will_read(LEDGERS, *slow)
        ledgers = (tx.peek(LEDGERS, key) or Ledger() for key in slow)
        reached = min(whole.last, *(each.last_success or 0 for each in ledgers))
        gap = own.gap_at(reached)  # One without a key is of a run that other keys may still lack.
        if reached > (own.last_success or 0) and not (gap and gap.key is None):
            own.succeed(reached, None)


def _settle_record(
    context: Context, tx: Transaction, history: History, key: RunKey, work: Work, now: int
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
    if key.name != history.name and key.request:
        # This run was sent by hand under the entry's earlier name. A worker that gets a copy of it
        # looks in that name's history to learn that the run is over.
        old = tx.get(HISTORY, key.name) or History(key.name)
        old.last_by_hand = max(old.last_by_hand, key.position)
        tx.put(HISTORY, key.name, old)
    if keep := _how_long_to_keep(context, tx, record, work.entry):
        tx.put(GIVEN_UP, key, replace(record, recorded_as=record.state, expected_at=now + keep))


def _how_long_to_keep(
    context: Context, tx: Transaction, record: RunRecord, entry: Entry | None
) -> int:
    """A run that was given up may yet turn up, and can start only while its record is kept."""
    states = record.counts.keys()
    if {"interrupted", "lost"} & states:
        return context.memory
    if any(step.may_return for step in record.steps.values()):
        return context.memory
    if "untracked" not in states:
        return 0
    # An untracked run may yet send a retry or its next step to a worker that reports, however much
    # later. That message needs the record, or it is dropped as a copy.
    may_turn_up = (
        record.started_at
        or (entry and entry.canvas)
        or (record.queue and tx.peek(QUEUES, record.queue))
    )
    return context.memory if may_turn_up else _UNTRACKED_MEMORY

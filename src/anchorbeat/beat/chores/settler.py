"""Moving finished runs and the leader's notes into history and the ledgers, and acting on them.

This needs no fence, so it runs away from the loop. A run's record is deleted only once the entry's
position has passed it, and the leader adds a record only before it moves that position. So no
record comes back, and a worker that finds none knows that the run is over.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from msgspec.structs import replace

from anchorbeat.beat.chores import health
from anchorbeat.beat.context import Context
from anchorbeat.beat.threads import as_ordinary
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.entry import Entry, Polled, WrappedTrigger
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
    FAILING,
    GIVEN_UP,
    HEALTH_CHANGES,
    HISTORY,
    LEDGERS,
    NOTES,
    PAUSES,
    PROGRESS,
    QUEUES,
    RUNS,
    Note,
    index,
)
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND

PAGE = 500
_SKIPPED_AT_ONCE = 2000
# Well over the hour after which a Redis broker, by default, delivers a message again.
_UNTRACKED_MEMORY = 3 * HOUR
_TRIGGER_TIMEOUT_SECONDS = 1.0


@dataclass(slots=True)
class Work:
    """What there is to settle of one entry."""

    records: list[RunKey] = field(default_factory=list)
    notes: list[RunKey] = field(default_factory=list)
    entry: Entry | None = None
    progress: Progress | None = None
    # The name that has its history, which differs after a rename.
    owner: str = ""
    # A "whole" is one run of a fan-out, as opposed to its items, which have a record each. For each
    # whole, this has an item that is still unsettled after this work, or None if there is none.
    wholes: dict[RunKey, RunKey | None] = field(default_factory=dict)
    # The outcomes and the overdue runs that signals have told of.
    told: list[Outcome | int] = field(default_factory=list)


@dataclass(slots=True)
class Settled:
    finished: list[Outcome] = field(default_factory=list)
    overdue: list[int] = field(default_factory=list)
    # The note of the pause, if `pause_after` has just paused the entry.
    paused: str = ""
    # Whether the entry is a stored one-off that has had its run, and so can be deleted.
    is_spent: bool = False


def may_have_work(context: Context, schedule: str) -> bool:
    """Return False if `settle` would find nothing, which this learns at a fraction of the cost."""
    return context.repository.has_rows(
        [
            (RUNS, index("ended", schedule)),
            (NOTES, index("ended", schedule)),
            (DEADLINES, index("watched", schedule)),
            (DEADLINES, index("overdue", schedule)),
            (HEALTH_CHANGES, index("changed", schedule)),
        ]
    )


def settle(context: Context, schedule: str) -> bool:
    """Settle a page of what has ended, and of the deadlines that are due. Say if more is left."""
    repository, cache, now = context.repository, Cache(), context.clock.now()
    # Records are indexed by when they ended, on the worker's clock, which may be a little ahead of
    # ours. Looking further ahead than a second would find those that `_settle_record` has
    # postponed.
    records = repository.due_keys(
        RUNS, index("ended", schedule), cache, until=now + SECOND, limit=PAGE
    )
    notes = repository.due_keys(
        NOTES, index("ended", schedule), cache, until=END_OF_TIME, limit=PAGE
    )
    deadlines = [
        repository.due_keys(DEADLINES, index(kind, schedule), cache, until=now, limit=PAGE)
        for kind in ("watched", "overdue")
    ]
    # Deadlines wait while more runs have ended: one of those may be the success that meets them.
    judged = chain(*deadlines) if len(records) < PAGE else ()
    work = defaultdict(Work, {name: Work() for name in judged})
    for key in records:
        work[key.name].records.append(key)
    for key in notes:
        work[key.name].notes.append(key)

    progress, stored = repository.get_from([PROGRESS, ENTRIES], list(work))
    for name, each in work.items():
        each.progress = progress.get(name)
        each.owner = runs.present_name(repository, name, each.progress)
        text = stored.get(name) if each.owner == name else repository.get(ENTRIES, each.owner)
        each.entry = _with_timeout(context, context.entry(each.owner, text))
        each.wholes = _wholes(context, name, each)

    jobs = [partial(_settle_and_signal, context, name, each, now) for name, each in work.items()]
    results = dict(zip(work, repository.transact_all(jobs, cache), strict=True))
    for name, settled in results.items():
        health.report(context, schedule, name, settled.finished, settled.overdue, settled.paused)
    spent = [name for name in stored if results[name].is_spent]
    # One-offs are deleted in a transaction of their own. A user's open transaction may have locked
    # such an entry's row, and that must not hold up the history of the others.
    with suppress(StoreUnavailable):
        repository.transact_all([partial(_delete_one_off, name, stored[name]) for name in spent])
    health.announce(context, schedule)
    return PAGE in (len(records), len(notes), *map(len, deadlines))


def _is_spent(work: Work, ended: list[Outcome]) -> bool:
    """Whether the entry is a stored one-off, and these outcomes leave it nothing to do."""
    entry, progress = work.entry, work.progress
    if not (entry and progress and entry.stored and entry.trigger.once):
        return False
    skipped = {each.last for each in ended if each.is_skip and each.kind not in ("edited", "error")}
    # An untracked run may still turn up, and need its entry to be sent again.
    sent = (each for each in ended if each.is_finished and each.kind != "manual")
    ended_well = {each.last for each in sent if each.state not in TROUBLES | {"untracked"}}
    # The run that has ended may belong to an earlier entry of the same name. The present entry must
    # then stay, since it has yet to run.
    is_its_own = entry.trigger.before(progress.position + 1) in skipped | ended_well
    return is_its_own and entry.since <= progress.position


def _wholes(context: Context, name: str, work: Work) -> dict[RunKey, RunKey | None]:
    """Return each fan-out in the work, with an item that is not in it, if any."""
    items = {key for key in work.records if key.part and runs.is_passed(key, work.progress)}
    wholes = {key._replace(part="") for key in items} | {key for key in work.notes if not key.part}
    # If the entry was renamed while a fan-out was going on, some of that run's items are under the
    # earlier name.
    names = sorted({name, *runs.names_of(context.repository, work.owner)}) if wholes else []

    def item_left(whole: RunKey) -> RunKey | None:
        repository, run = context.repository, (whole.position, whole.request)
        rows = chain(*(runs.records_of(repository, each, *run) for each in names))
        return next((key for key, _ in rows if key not in items), None)

    return {whole: item_left(whole) for whole in sorted(wholes)}


def _settle_and_signal(
    context: Context, name: str, work: Work, now: int, tx: Transaction
) -> Settled:
    """Fire the signals before the commit, so that a crash repeats them rather than loses them.

    A transaction that loses a race is called again, so `work` remembers what has been told.
    """
    settled = _settle_entry(context, name, work, now, tx)
    finished = [each for each in settled.finished if each not in work.told]
    overdue = [each for each in settled.overdue if each not in work.told]
    work.told += [*finished, *overdue]
    health.signal(context, work.entry, finished, overdue)
    return settled


def _delete_one_off(name: str, definition: str, tx: Transaction) -> None:
    if tx.get(ENTRIES, name) == definition:
        tx.delete(name, ENTRIES, PAUSES)


def _settle_entry(context: Context, name: str, work: Work, now: int, tx: Transaction) -> Settled:
    entry, owner, settled = work.entry, work.owner, Settled()
    items_left = [key for key in work.wholes.values() if key]
    tx.will_read(RUNS, *items_left)
    note_keys = [*work.notes, *work.wholes]
    tx.will_read(HISTORY, owner, name)
    tx.will_read(NOTES, *note_keys)
    tx.will_read(LEDGERS, (owner, ""), *((owner, k.part) for k in work.records if not k.request))
    is_watched = entry and (entry.policy.deadline or entry.policy.pause_after)
    tx.will_read_from(
        (DEADLINES, FAILING, PAUSES, PROGRESS) if is_watched else (DEADLINES, FAILING), [owner]
    )
    if not all(tx.get(RUNS, key) for key in items_left):
        # Another settler has settled some of these fan-out items since we read them. Nothing is
        # written now, and a later round checks again whether the fan-out has ended.
        return settled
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
    for key, (outcome, schedule) in sorted(
        notes.items(), key=lambda pair: (pair[1].outcome.at, pair[1].outcome.last)
    ):
        if rest := outcome.parts[_SKIPPED_AT_ONCE:]:  # Too many keys' ledgers for one commit.
            history.add_items(outcome._replace(name=owner, parts=outcome.parts[:_SKIPPED_AT_ONCE]))
            tx.put(NOTES, key, Note(outcome._replace(parts=rest), schedule))
        else:
            history.add(outcome._replace(name=owner))
    for key in sorted(work.records):
        _settle_record(context, tx, history, key, work, now)
    # An item that had been given up may have turned up, and be running, since the work was chosen.
    going_on = {k._replace(part="") for k in work.records if k.part and tx.get(RUNS, k) is not None}
    for whole, item_left in work.wholes.items():
        is_complete = item_left is None and whole not in going_on
        history.sum_up(whole.position, whole.request, is_complete=is_complete)

    settled.finished = [
        each
        for each in history.sent
        if each.is_finished and before.get((each.position, each.request)) != each.state
    ]
    settled.is_spent = _is_spent(work, [*settled.finished, *(n.outcome for n in notes.values())])
    if not (entry or work.progress):  # All that was left of the entry has been deleted.
        return settled
    # If this process has been frozen, an old `now` would make newer runs look like the future.
    own = _update_ledgers(tx, history, entry, context.clock.now())
    if entry:
        settled.overdue = health.update(context, tx, entry, history, own, now)
        settled.paused = health.pause_if_due(tx, entry, history, own, now)
    elif tx.peek(DEADLINES, owner):
        tx.put(DEADLINES, owner, None)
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
    if record and not runs.is_passed(key, work.progress):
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
    if {"interrupted", "lost"} & states or any(step.may_return for step in record.steps.values()):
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


def _with_timeout(context: Context, entry: Entry | None) -> Entry | None:
    """Settling serves all entries, so it cannot wait for a user's own trigger that hangs."""
    if entry is None or not entry.has_own_trigger or isinstance(entry.trigger, Polled):
        return entry
    return dataclasses.replace(entry, trigger=_Timed(entry.trigger, context))


@dataclass(frozen=True, slots=True, eq=False)
class _Timed(WrappedTrigger):
    """Asks a trigger in a helper thread, and raises TimeoutError if it does not answer soon."""

    context: Context

    def after(self, instant: int) -> int | None:
        return self._ask(partial(self.inner.after, instant))

    def before(self, instant: int) -> int | None:
        return self._ask(partial(self.inner.before, instant))

    def count(self, after: int, until: int) -> int:
        return self._ask(partial(self.inner.count, after, until)) or 0

    def _ask(self, question: Callable[[], int | None]) -> int | None:
        """Triggers of one class are not asked again while one of them has not answered."""
        kind, asked = self.fingerprint, self.context.asked
        if kind in asked and not asked[kind][0].done():
            raise TimeoutError
        answer: Future[int | None] = Future()

        def ask() -> Iterator[None]:
            try:
                answer.set_result(question())
            except BaseException as error:
                answer.set_exception(as_ordinary(error))
            yield from ()

        job = self.context.offload(ask(), (_Timed, kind))
        asked[kind] = answer, job
        next(job, None)
        return answer.result(_TRIGGER_TIMEOUT_SECONDS)

"""Moving finished runs and the leader's notes into history, and acting on what they show.

This needs no fence, so it runs away from the loop. A run's record is deleted only once the entry's
position has passed it, and the leader adds a record only before it moves that position. So no
record comes back, and a worker that finds none knows that the run is over.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from anchorbeat.beat.chores import health
from anchorbeat.beat.chores.settlement import Settled, Whole, Work, is_passed, settle_entry
from anchorbeat.beat.chores.timed_trigger import with_timeout
from anchorbeat.beat.context import Context
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.progress import Progress
from anchorbeat.model.record import RunKey
from anchorbeat.store import END_OF_TIME, Cache, Transaction, Writes, runs
from anchorbeat.store.tables import (
    DEADLINES,
    ENTRIES,
    GIVEN_UP,
    NOTES,
    PAUSES,
    PROGRESS,
    RUNS,
    index,
)
from anchorbeat.triggers.instants import SECOND

PAGE = 500


def settle(context: Context, schedule: str) -> bool:
    """Settle a page of what has ended, and of the deadlines that are due. Say if more is left."""
    repository, cache, now = context.repository, Cache(), context.clock.now()
    work: dict[str, Work] = defaultdict(Work)
    # A worker's clock may be ahead, but a record that is put off must wait.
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
        each.entry = with_timeout(context, each.entry)
        each.wholes = _wholes(context, name, each)
    jobs = [partial(settle_entry, context, name, each, now) for name, each in work.items()]

    # Signals go before the commit, so that a crash repeats them rather than loses them.
    if context.signals.is_heard("run_finished") or context.signals.is_heard("run_overdue"):
        told = repository.transact_all([partial(_rehearse, job) for job in jobs], cache)
        for each, settled in zip(work.values(), told, strict=True):
            health.signal(context, each.entry, settled.finished, settled.overdue)
        jobs = [partial(_as_told, job, settled) for job, settled in zip(jobs, told, strict=True)]
    results = repository.transact_all(jobs, cache)

    spent = []
    for (name, each), settled in zip(work.items(), results, strict=True):
        health.report(context, schedule, name, settled.finished, settled.overdue)
        _forget_items(context, settled.forgotten)
        if name in stored and _is_spent(each, settled.done_with):
            spent.append(partial(_delete_one_off, name, stored[name]))
    # Apart from the rest, since a user's transaction may have locked such a row.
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
    # What has ended may be a run of what had the name before.
    is_its_own = entry.trigger.before(progress.position + 1) in done_with
    return is_its_own and entry.since <= progress.position


def _wholes(context: Context, name: str, work: Work) -> dict[Whole, RunKey | None]:
    """Return each fan-out or backfill in the work, with an item that is not in it, if any."""
    items: dict[Whole, set[RunKey]] = defaultdict(set)
    for key in work.records:
        if key.part and is_passed(key, work.progress):
            items[key.position, key.request].add(key)
    for key in work.notes:
        if not key.part:
            items.setdefault((key.position, key.request), set())
    others = {}
    for whole, keys in items.items():
        left = runs.records_of(context.repository, name, *whole, page=len(keys) + 1)
        others[whole] = next((key for key, _ in left if key not in keys), None)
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


def _forget_items(context: Context, wholes: list[Outcome]) -> None:
    writes, repository = Writes(), context.repository
    for whole in wholes:
        whose = whole.name, whole.position, whole.request
        for key, record in runs.records_of(repository, *whose, codec=GIVEN_UP):
            if record.state == "failed":
                writes.put(GIVEN_UP, key, None)
    repository.commit(writes)


def _delete_one_off(name: str, definition: str, tx: Transaction) -> None:
    if tx.get(ENTRIES, name) == definition:
        tx.delete(name, ENTRIES, PAUSES)

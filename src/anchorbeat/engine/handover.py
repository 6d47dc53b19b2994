"""An entry's progress passing to another named schedule, or to another name."""

from dataclasses import replace

from anchorbeat.engine.context import Context
from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History
from anchorbeat.model.progress import Progress
from anchorbeat.repository import Transaction, Writes, runs
from anchorbeat.repository.tables import (
    FAILING,
    HANDOVERS,
    HISTORY,
    LATEST,
    LEASES,
    PAUSES,
    PROGRESS,
    new_key,
    prefix_of,
)


def take(context: Context, name: str, schedule: str) -> Progress | None:
    """Take an entry from its schedule, whose leader's next commit then fails, if it has one."""
    token, now = new_key(), context.clock.now()

    def move(tx: Transaction) -> Progress | None:
        progress = tx.get(PROGRESS, name)
        if progress and progress.schedule != schedule:
            if tx.get(LEASES, progress.schedule):
                tx.put(HANDOVERS, progress.schedule, token)
            progress.schedule, progress.due = schedule, now
            tx.put(PROGRESS, name, progress)
        return progress

    return context.repository.transact(move)


def rename(context: Context, writes: Writes, old: str, entry: Entry, now: int) -> Progress | None:
    """Give an entry the pauses and history of its earlier name, and return that name's progress."""
    repository, new = context.repository, entry.name
    progress = take(context, old, entry.policy.schedule)
    if progress is None:
        return None
    keys = [key for key, _ in repository.scan(LATEST, prefix=prefix_of(old)) if key[0] == old]

    def move(tx: Transaction) -> None:
        tx.will_read(LATEST, *keys)
        for key in keys:
            tx.put(LATEST, (new, key[1]), tx.get(LATEST, key))
        if pauses := tx.get(PAUSES, old):
            tx.put(PAUSES, new, pauses)
            tx.put(PAUSES, old, None)
        if history := tx.get(HISTORY, old):
            tx.put(HISTORY, new, _renamed(history, new, context.namespace))
            tx.put(FAILING, new, "1" if history.failures else None)
            runs.forget_outcomes(tx, old)

    repository.transact(move)
    # A run that was sent, but not checkpointed, has a record only if a worker has had it. The
    # position below closes the others, so that each starts under one of the two names alone.
    for key, _ in runs.records_of(repository, old, page=10):
        if not key.request and key.position > progress.position and not key.part:
            progress.move_past(entry, key.position)
    ended = Progress(max(now, progress.position), schedule=progress.schedule, renamed_to=new)
    writes.put(PROGRESS, old, replace(ended, phase="spent", due=now + context.memory))
    return progress


def _renamed(history: History, name: str, namespace: str) -> History:
    sent = [outcome.renamed(name, namespace) for outcome in history.sent]
    return replace(history, name=name, sent=sent)

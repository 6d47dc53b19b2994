"""What happens to an entry's rows when it moves to another schedule, is renamed or is removed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from anchorbeat.beat.context import Context
from anchorbeat.model.clock import TOLERANCE
from anchorbeat.model.entry import Entry
from anchorbeat.model.health import troubles
from anchorbeat.model.history import History
from anchorbeat.model.ledger import Ledger
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import hold_key
from anchorbeat.model.progress import Progress
from anchorbeat.model.record import KEY_MEMORY, Latest, RunKey, RunRecord
from anchorbeat.model.stdlib import batches
from anchorbeat.store import Transaction, Writes, runs
from anchorbeat.store.tables import (
    DEADLINES,
    DECLARED,
    ENTRIES,
    FAILING,
    HANDOVERS,
    HISTORY,
    HOLDS,
    INBOX,
    LATEST,
    LEASES,
    LEDGERS,
    PAUSES,
    PROGRESS,
    RUNS,
    Changed,
    new_key,
    prefix_of,
)


def take(context: Context, name: str, schedule: str) -> Progress | None:
    """Move an entry's progress to this schedule, and return it.

    The leader of the entry's earlier schedule may still have it in memory. Changing that schedule's
    row in `handovers` makes that leader's next commit fail, so that it reads its entries again.
    """

    def move(tx: Transaction) -> Progress | None:
        progress = tx.get(PROGRESS, name)
        if progress and progress.schedule != schedule:
            if tx.get(LEASES, progress.schedule):
                tx.put(HANDOVERS, progress.schedule, new_key())
                # That leader reads its inbox before it sends. Emptying it takes a commit, so it
                # learns of the move before it can send one more run by its own code.
                tx.put(INBOX, new_key(), Changed([], progress.schedule))
            # Should this leader die now, the next must see that the entry has moved.
            if declared := tx.get(DECLARED, name):
                tx.put(DECLARED, name, declared._replace(schedule=schedule))
            progress.schedule, progress.due = schedule, context.clock.now()
            tx.put(PROGRESS, name, progress)
        return progress

    return context.repository.transact(move)


def rename(context: Context, writes: Writes, old: str, entry: Entry, now: int) -> Progress | None:
    """Give an entry the pauses and history of its earlier name, and return that name's progress."""
    repository, new = context.repository, entry.name
    progress = take(context, old, entry.policy.schedule)
    if progress is None:
        return None
    progress.is_being_renamed = False  # An earlier attempt may have been cut short.
    keys = [key for key, _ in repository.scan(LATEST, prefix=prefix_of(old)) if key[0] == old]
    # The entry's own ledger goes first, since a worker looks there for a key that is new.
    repository.transact(partial(_copy_ledger, (old, ""), new))
    done = (key for key, _ in repository.scan(LEDGERS, prefix=prefix_of(old)) if key[0] == old)
    for some in batches(done, 1000):
        repository.transact_all([partial(_copy_ledger, key, new) for key in some if key[1]])

    def copy(tx: Transaction) -> Transaction:
        ledger = _copy_ledger((old, ""), new, tx)
        tx.will_read(LATEST, *keys, *((new, part) for _, part in keys))
        if (row := tx.get(PROGRESS, old)) and not row.renamed_to:
            tx.put(PROGRESS, old, replace(row, is_being_renamed=True, due=now))
        rows = [(key[1], tx.get(LATEST, key), tx.get(LATEST, (new, key[1]))) for key in keys]
        tx.will_read(RUNS, *(r.taken for _, *pair in rows for r in pair if r and r.taken))
        for part, latest, own in rows:
            # If a rename is rolled back, a run may have started under that name meanwhile.
            if latest and own and own.taken:
                latest.taken = max(
                    own.taken, latest.taken or own.taken, key=partial(_precedence, tx)
                )
            tx.put(LATEST, (new, part), latest)
        if pauses := tx.get(PAUSES, old):
            tx.put(PAUSES, new, pauses)
        if hold := tx.get(HOLDS, hold_key(old, is_exact=True)):
            tx.put(HOLDS, hold.key, None)
            tx.put(HOLDS, hold_key(new, is_exact=True), hold._replace(prefix=new))
        if history := tx.get(HISTORY, old):
            sent = [outcome.renamed(new, context.namespace) for outcome in history.sent]
            history = replace(history, name=new, sent=sent)
            tx.put(FAILING, new, "1" if troubles(ledger, entry) else None)
        history = history or tx.get(HISTORY, new) or History(new)
        history.earlier_names = sorted({*history.earlier_names, old} - {new})
        tx.put(HISTORY, new, history)
        return tx

    copied = repository.transact(copy).change.expect
    for table in (PAUSES.table, HISTORY.table):
        writes.change.expect.setdefault(table, {})[old] = copied[table][old]
    # The old name's rows are deleted only with the next checkpoint. If this leader dies before
    # that, the old name is still the one in use.
    writes.put(PAUSES, old, None)
    runs.forget_outcomes(writes, old)
    # Runs that are still queued under the old name must add their successes to the new name's
    # ledger. This row leads them there, and is kept for as long as a fan-out key would be.
    writes.put(
        LEDGERS, (old, ""), Ledger(renamed_to=new, born=entry.born, expires_at=now + KEY_MEMORY)
    )
    if entry.policy.overlap != "allow" and (latest := repository.get(LATEST, (old, ""))):
        # Runs that were sent under the old name still take their turns there.
        writes.put(LATEST, (old, ""), Latest(taken=latest.taken, expires_at=now + context.memory))
    # A run that was sent, but not checkpointed, has a record only if a worker has had it. The
    # position below closes the others, so that each starts under one of the two names alone.
    for key, record in runs.records_of(repository, old, page=10):
        if not key.request and key.position > progress.position:
            stand_in = RunRecord.stand_in(record.sent_at, entry.policy.schedule, now)
            writes.add(RUNS, key._replace(name=new), stand_in)
    writes.put(PROGRESS, old, forwarding(context, entry, max(now, progress.position), now))
    return progress


def _copy_ledger(key: tuple[str, str], new: str, tx: Transaction) -> Ledger:
    """Copy a ledger to the new name, and have workers write to both from now on.

    The old one stays complete, since it is still in use if this leader dies before it has finished.
    """
    ledger = tx.get(LEDGERS, key) or Ledger()
    if (progress := tx.get(PROGRESS, key[0])) and progress.renamed_to:
        return ledger  # Another leader has finished the rename, and the copy has moved on since.
    ledger.renamed_to = new
    tx.put(LEDGERS, key, ledger)
    # If this undoes a rename and is cut short, runs under the name `new` must still reach both.
    leads_back = (tx.get(LEDGERS, (new, key[1])) or Ledger()).renamed_to == key[0]
    ledger.renamed_to = key[0] if leads_back else ""
    tx.put(LEDGERS, (new, key[1]), ledger)
    return ledger


def forwarding(context: Context, entry: Entry, position: int, now: int) -> Progress:
    """Return the row of an earlier name, by which code that still has it finds the entry."""
    schedule, until = entry.policy.schedule, now + context.memory
    return Progress(position, None, schedule, renamed_to=entry.name, phase="spent", due=until)


def _precedence(tx: Transaction, key: RunKey) -> tuple[bool, int]:
    """Rank two runs that both hold an overlap lock. An unfinished one wins, or else the later."""
    record = tx.get(RUNS, key)
    return bool(record and not record.is_finished), key.position


def forget(context: Context, names: Sequence[str], inbox_key: str, now: int) -> None:
    """Delete the history and health of removed entries, so that a new one does not inherit them.

    Runs that have not started are cancelled first, in case the client could not.
    The leader does this, because a client that removes an entry inside its own database transaction
    must not lock those rows.

    This leader may freeze at any point, while another takes over and a new entry takes the name.
    That entry must keep its runs and its history. So later runs are not cancelled, and nothing is
    deleted once another leader has dealt with the inbox item that told of the removal.
    """
    if names := [name for name in names if name not in context.declared]:
        for name in runs.with_cancellable(context.repository, names):
            looked_at = context.clock.now()
            successor = context.entry(name, context.repository.get(ENTRIES, name))
            before = successor.since if successor else looked_at + TOLERANCE
            runs.cancel_unstarted(context.repository, name, before, now)
        context.repository.transact(partial(_forget, context, names, inbox_key, now))


def _forget(
    context: Context, names: Sequence[str], inbox_key: str, now: int, tx: Transaction
) -> None:
    tx.will_read_from([HISTORY, ENTRIES, DEADLINES, FAILING, PROGRESS], names)
    tx.will_read(LEDGERS, *((name, "") for name in names))
    for name in names if tx.get(INBOX, inbox_key) else ():
        history, successor = tx.get(HISTORY, name), context.entry(name, tx.peek(ENTRIES, name))
        # A run of the removed entry may still be going. An empty ledger of a later incarnation
        # stays, so that the worker does not credit that run's success to a new entry of this name.
        ledger, progress = tx.get(LEDGERS, (name, "")) or Ledger(), tx.peek(PROGRESS, name)
        # The removed entry's newest run may be one that was sent by hand, past its position.
        newest = max(progress.position if progress else now, history.last_by_hand if history else 0)
        born = successor.born if successor else newest + 1
        tx.put(LEDGERS, (name, ""), ledger.of_incarnation(born))
        if history or tx.peek(DEADLINES, name) or tx.peek(FAILING, name):
            runs.forget_outcomes(tx, name)
        if history:
            is_back = tx.peek(ENTRIES, name) is not None
            others = [] if is_back else [Outcome.of(name, "removed", now, now)]
            # `last_by_hand` is kept, since workers need it to drop late copies of the runs that
            # were sent by hand.
            tx.put(HISTORY, name, History(name, others=others, last_by_hand=history.last_by_hand))

"""Deleting what has expired, and finding entries that the index does not list as it should."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import cycle, islice
from typing import Any

from anchorbeat.beat.context import Context
from anchorbeat.model.ledger import SENT_REASONS, Ledger
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.progress import Progress
from anchorbeat.model.record import RunKey
from anchorbeat.store import Cache, Transaction, Writes, runs
from anchorbeat.store.codec import Codec, K, V
from anchorbeat.store.tables import (
    ALL,
    DECLARED,
    ENTRIES,
    FAILING,
    GIVEN_UP,
    HEALTH_CHANGES,
    HOLDS,
    INBOX,
    LATEST,
    LEDGERS,
    META,
    NOTES,
    PAUSES,
    PROGRESS,
    QUEUES,
    UNTRACKED_QUEUES,
    Changed,
    Meta,
    Note,
    new_key,
    note_key,
)
from anchorbeat.triggers.instants import DAY, HOUR

_PAGE = 500
_AUDITED_AT_ONCE = 200
# An entry that has left the code keeps its history and its ledger for this long, in case it was
# left out by mistake. That is long enough for a monthly job to be missed.
_KEPT_AFTER_LEAVING = 35 * DAY
_EXPIRING: tuple[Codec[Any, Any], ...] = (GIVEN_UP, LATEST, QUEUES, UNTRACKED_QUEUES)


def sweep(context: Context, store_identity: str) -> bool:
    """Delete a page of each kind of row that expires, and return whether more is left."""
    repository, cache, now = context.repository, Cache(), context.clock.now()
    due = {
        codec: repository.due_keys(codec, ALL, cache, until=now, limit=_PAGE)
        for codec in (*_EXPIRING, LEDGERS, PROGRESS)
    }
    expired = [(each, key, cache.last_seen(each, key)) for each in _EXPIRING for key in due[each]]
    expired += [(HOLDS, key, h) for key, h in repository.scan(HOLDS) if not h.is_in_force(now)]
    jobs = [
        partial(replace_unchanged, META, "store", None, Meta(store_identity)),  # If it is lost.
        *(partial(replace_unchanged, *row, None) for row in expired),
        *(partial(_expire_ledger, key, now) for key in due[LEDGERS]),
    ]
    for name in due[PROGRESS]:
        keys = [key for key, _ in islice(runs.records_of(repository, name, page=10), 10)]
        jobs.append(partial(_forget, context, name, cache.last_seen(PROGRESS, name), keys, now))
    repository.transact_all(jobs, cache)
    return any(len(page) == _PAGE for page in due.values())


def replace_unchanged(
    codec: Codec[K, V], key: K, seen: V | None, new: V | None, tx: Transaction
) -> None:
    """Write a row, or delete it, unless another process has changed it since it was read."""
    if tx.get(codec, key) == seen:
        tx.put(codec, key, new)


def _expire_ledger(key: tuple[str, str], now: int, tx: Transaction) -> None:
    """Forget a fan-out key only if its entry has gone on without it, and it has no work undone.

    During a long pause no key runs. Each must still have its gaps and its last success afterwards.
    And a customer who has left may never have got their last invoice. That gap stays for as far
    back as the entry's own record is complete.
    """
    ledger, own = tx.get(LEDGERS, key), tx.peek(LEDGERS, (key[0], ""))
    if ledger is None or (ledger.expires_at or now + 1) > now:
        return
    if key[1] and own and not own.renamed_to and _is_still_needed(ledger, own):
        ledger.keep_key(None, now)
        tx.put(LEDGERS, key, ledger)
    else:
        tx.put(LEDGERS, key, None)


def _is_still_needed(ledger: Ledger, own: Ledger) -> bool:
    undone = (
        gap.is_repairable and gap.runs and gap.last >= (own.since or 0) for gap in ledger.gaps
    )
    return _last_run(own) <= _last_run(ledger) or any(undone)


def _last_run(ledger: Ledger) -> int:
    sent = (gap.last for gap in ledger.gaps if gap.reason in SENT_REASONS)
    return max([ledger.last_success or 0, *sent])


def _forget(
    context: Context,
    name: str,
    seen: Progress | None,
    running: list[RunKey],
    now: int,
    tx: Transaction,
) -> None:
    """Delete all that is left of an entry that is gone, or of a one-off that has had its run."""
    progress, declared, text = tx.get(PROGRESS, name), tx.get(DECLARED, name), tx.get(ENTRIES, name)
    if progress != seen:
        return
    entry = None if name in context.declared else context.entry(name, text)
    is_back = declared is not None and not declared.has_lapsed(now)
    if progress and entry:
        is_back |= not entry.trigger.once or progress.first_due(entry) is not None
    kept_until = declared.left_at + _KEPT_AFTER_LEAVING if declared and declared.left_at else 0
    if progress and (is_back or running or now < kept_until):
        progress.phase, progress.due = "spent", now + HOUR
        if not is_back:
            _pass_sent_runs(tx, name, progress, running, now)
            if now < kept_until:
                progress.due = kept_until
                tx.delete(name, PAUSES, FAILING)
        elif entry:
            tx.put(INBOX, new_key(), Changed([name], entry.policy.schedule))
        tx.put(PROGRESS, name, progress)
        return
    tx.delete(name, PROGRESS, DECLARED, PAUSES, HEALTH_CHANGES)
    # After a rename, the old name's ledger leads workers to the new one and expires by itself, so
    # it is left alone.
    if not (progress and progress.renamed_to):
        tx.put(LEDGERS, (name, ""), None)
    if entry:  # A one-off whose run did not end well.
        tx.delete(name, ENTRIES)
    runs.forget_outcomes(tx, name)
    # From here on it is this instant that keeps copies of the entry's runs from starting.
    if progress and (meta := tx.get(META, "store")) and progress.position > meta.forgotten:
        tx.put(META, "store", meta._replace(forgotten=min(progress.position, now)))


def _pass_sent_runs(
    tx: Transaction, name: str, progress: Progress, running: list[RunKey], now: int
) -> None:
    """Move the position past what was being sent as an entry left, so that it can be settled."""
    if progress.begun:
        error = "The entry left the code while this run was being sent"
        whole = Outcome.of(name, "sent", progress.begun, now, "partly sent", error=error)
        tx.put(NOTES, note_key(whole), Note(whole, progress.schedule))
    sent = max([progress.begun or 0, *(key.position for key in running if not key.request)])
    if sent > progress.position:
        progress.position, progress.last, progress.begun = sent, sent, None


class Auditor:
    """Walks slowly through all entries, and tells the leader of any that has lost its progress."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._code: Iterator[str] = cycle(context.declared)
        self._stored_after: str | None = None

    def audit(self, schedules: Collection[str]) -> None:
        context, repository = self._context, self._context.repository
        code = islice(self._code, _AUDITED_AT_ONCE)
        rows = repository.scan(ENTRIES, after=self._stored_after, page=_AUDITED_AT_ONCE)
        stored = dict(islice(rows, _AUDITED_AT_ONCE))
        self._stored_after = max(stored) if len(stored) == _AUDITED_AT_ONCE else None
        names, writes = {*code, *stored}, Writes()
        for name in sorted(names - repository.get_many(PROGRESS, list(names)).keys()):
            entry = context.entry(name, stored.get(name))
            if entry and entry.policy.schedule in schedules:
                writes.put(INBOX, new_key(), Changed([name], entry.policy.schedule))
        repository.commit(writes)

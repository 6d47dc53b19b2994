"""Adding, changing and removing stored entries, one at a time or in batches."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from anchorbeat.control.context import PAGE, ControlContext, checked_text
from anchorbeat.control.edit.pausing import Notices, move_hold
from anchorbeat.control.edit.upsert import declared_in_code, upsert
from anchorbeat.control.edit.validation import ValidEntry, amended
from anchorbeat.control.views import Effect
from anchorbeat.declare.keywords import entry_name
from anchorbeat.declare.stored import version_of
from anchorbeat.errors import InvalidSchedule, StaleEdit, StoreUnavailable, shown
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.model.pause import hold_key
from anchorbeat.model.stdlib import batches, sized_batches
from anchorbeat.store import Transaction, runs
from anchorbeat.store.tables import DECLARED, ENTRIES, HOLDS, PAUSES, PROGRESS

# A callback for a progress bar, which is told how many more rows have been dealt with.
Progressed = Callable[[int], object]

BYTES_AT_ONCE = 2_000_000


def unwatched(rows: int) -> None:
    """Stand in for a progress bar."""


def add(context: ControlContext, valid: ValidEntry, version: str | None, tx: Transaction) -> Effect:
    _refuse_stale(context, tx, valid.entry.name, version)
    return upsert(context, [valid], tx)[0]


def add_many(
    context: ControlContext,
    entries: Sequence[ValidEntry],
    prefix: str | None = None,
    *,
    dry_run: bool = False,
) -> Counter[Effect]:
    """With a prefix, all entries must be under it, and the other stored ones there are removed."""
    for each in entries:
        refuse_outside(prefix, each.entry.name)
    names, effects = Counter(_names(entries)), Counter[Effect]()
    for name, uses in names.items():
        if uses > 1:
            raise InvalidSchedule(
                f"Two entries are named {shown(name)}, or renamed from it: keep one of them"
            )
    context.checked_format(may_upgrade=not dry_run)
    # Nothing may be written if any entry is refused, so all batches are checked before the first.
    for batch in list(checked_batches(context, entries)):
        effects.update(context.transact(partial(upsert, context, batch), dry_run=dry_run))
    if prefix is not None:
        effects["removed"] = remove_many(context, prefix, names, dry_run=dry_run)
    return +effects


def update(
    context: ControlContext,
    name: str,
    changes: Mapping[str, Any],
    version: str | None,
    tx: Transaction,
) -> Effect:
    tx.will_read_from([PAUSES, PROGRESS, DECLARED], [name])
    text = tx.get(ENTRIES, name)
    _refuse_stale(context, tx, name, version)
    if text is not None:
        return upsert(context, [amended(context, name, text, changes)], tx)[0]
    is_in_code = context.declarations([name]) or name in context.declared
    raise declared_in_code(name, "changed") if is_in_code else context.unknown(name)


def remove(context: ControlContext, names: Sequence[str], version: str | None) -> list[str]:
    """Remove all these entries or none, and return those that were there.

    This deletes the rows that clients own. The leader deletes the rest when it reads its inbox.
    """

    def job(tx: Transaction) -> list[str]:
        tx.will_read_from([ENTRIES, PROGRESS, DECLARED], [*map(entry_name, names)])
        tx.will_read(HOLDS, *(hold_key(name, is_exact=True) for name in names))
        notices, removed = Notices(of_removals=True), []
        for name in names:
            _refuse_stale(context, tx, name, version)
            text, known = tx.get(ENTRIES, name), tx.peek(DECLARED, name)
            is_in_code = known.left_at is None if known else name in context.names_imported()
            if text is None:
                if is_in_code:
                    raise declared_in_code(name, "removed")
                continue
            context.refuse_if_mirrored(name, text)
            tx.put(ENTRIES, name, None)
            if not is_in_code:  # Where the code has taken the name over, the pause is its entry's.
                tx.put(PAUSES, name, None)
                move_hold(context, tx, name, None)
            entry, progress = context.load(name, text), tx.peek(PROGRESS, name)
            schedule = entry.policy.schedule if isinstance(entry, Entry) else DEFAULT_SCHEDULE
            notices.changed(name, schedule, progress.schedule if progress else schedule)
            removed.append(name)
        notices.post(tx)
        return removed

    removed = context.transact(job)
    # Until the caller's own transaction has committed, workers could not use rows that the
    # cancelling has locked. We never learn of a session's commit, so the leader cancels for that.
    if removed and context.session is None:
        cancel = partial(_cancel_unstarted, context, removed, context.clock.now())
        context.repository.after_commit(cancel)
    return removed


def remove_many(
    context: ControlContext,
    prefix: str,
    spared: Container[str] = (),
    *,
    dry_run: bool,
    progress: Progressed = unwatched,
) -> int:
    context.checked_format(may_upgrade=not dry_run)
    rows, removed = context.repository.scan(ENTRIES, prefix=prefix, page=PAGE), 0
    wanted = (name for name, text in rows if not (name in spared or context.is_mirrored(text)))
    for names in batches(wanted, PAGE):
        removed += len(names if dry_run else remove(context, names, None))
        progress(len(names))
    return removed


def checked_prefix(prefix: object, everything: bool) -> str:
    """An empty prefix is as likely to be a variable that was never set as to be meant."""
    if prefix == "" and not everything:
        raise InvalidSchedule(
            "An empty prefix matches every stored entry. If that is meant, say everything=True "
            "(or --everything)."
        )
    return checked_text(prefix)


def refuse_outside(prefix: str | None, name: str) -> None:
    if prefix and not name.startswith(prefix):
        raise InvalidSchedule(
            f"Entry {shown(name)} does not start with {shown(prefix)}: give each its whole name"
        )


def checked_batches(
    context: ControlContext, entries: Iterable[ValidEntry]
) -> Iterator[list[ValidEntry]]:
    """Yield batches that each fit one commit. Raise if the code declares any of their names."""
    for batch in sized_batches(((e, len(e.dumped)) for e in entries), PAGE, BYTES_AT_ONCE):
        for name in context.in_code(_names(batch)):
            raise declared_in_code(name, "overwritten or renamed")
        yield batch


def _names(entries: Sequence[ValidEntry]) -> list[str]:
    """Return the entries' names, and those that they are being renamed from."""
    return [n for each in entries for n in (each.entry.name, each.entry.policy.renamed_from) if n]


def _refuse_stale(context: ControlContext, tx: Transaction, name: str, version: str | None) -> None:
    if version is None:
        return
    text = tx.get(ENTRIES, name)
    entry = None if text is None else context.load(name, text)
    if (version_of(text) if text and isinstance(entry, Entry) else "") != version:
        fate = "removed" if entry is None else "changed" if version else "added"
        raise StaleEdit(
            f"Entry {shown(name)} has been {fate} meanwhile. Look at it again, and redo the edit."
        )


def _cancel_unstarted(context: ControlContext, names: Sequence[str], removed_at: int) -> None:
    """Cancel the runs of removed entries that were sent and have not started.

    The leader does this too when it hears of the removal, but beat may be down.
    """
    with suppress(StoreUnavailable):
        busy = sorted(runs.with_cancellable(context.repository, names))
        # If a name is in use again, the leader works out which runs are the new entry's.
        in_use = {*context.in_code(busy), *context.repository.get_many(ENTRIES, busy)}
        for name in {*busy} - in_use:
            runs.cancel_unstarted(context.repository, name, removed_at + 1, removed_at)

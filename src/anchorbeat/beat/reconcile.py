"""Bringing the store in line with the entries in this process's code, when it starts to lead."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from anchorbeat.beat import handover
from anchorbeat.beat.checkpointer import Checkpointer
from anchorbeat.beat.context import Context
from anchorbeat.beat.loader import rebuilt_progress
from anchorbeat.model import declared
from anchorbeat.model.alerts import logger
from anchorbeat.model.declared import ROLLOUT, DeclaredEntry
from anchorbeat.model.entry import BACKEND_CLEANUP, Entry
from anchorbeat.model.ledger import runs_between
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.progress import Progress
from anchorbeat.model.stdlib import batches
from anchorbeat.store import Writes, runs
from anchorbeat.store.codec import report_damage
from anchorbeat.store.tables import (
    DEADLINES,
    DECLARED,
    ENTRIES,
    INBOX,
    NOTES,
    PAUSES,
    PROGRESS,
    Changed,
    Deadline,
    Note,
    new_key,
    note_key,
)
from anchorbeat.triggers.instants import to_datetime

_ROWS_AT_ONCE = 5000
# An entry is failing once its start has changed this often with no run in between.
_MOST_START_CHANGES = 3


def _code_entries(context: Context, schedule: str) -> list[Entry]:
    return [entry for entry in context.declared.values() if entry.policy.schedule == schedule]


def reconcile(context: Context, checkpointer: Checkpointer, first_seen: int, now: int) -> None:
    """Write what has changed. Each entry's rows change together, so this can be resumed.

    New entries and new triggers take effect from `first_seen`.
    """
    schedule, entries = checkpointer.schedule, _code_entries(context, checkpointer.schedule)
    known = dict(context.repository.scan(DECLARED, page=_ROWS_AT_ONCE))
    changed = [
        entry
        for entry in entries
        if entry.name not in known
        or known[entry.name] != _take_in(context, entry, known)[1]
        or _is_in_use(known, entry)
    ]
    for some in batches(changed, _ROWS_AT_ONCE):
        declare(context, checkpointer, some, known, first_seen, now)
    ours = {name for entry in entries for name in (entry.name, entry.policy.renamed_from)}
    gone = [
        name
        for name, row in known.items()
        if row.schedule == schedule and row.left_at is None and name not in ours
    ]
    _hint_at_renames(context, gone, [each for each in changed if each.name not in known])
    for names in batches(gone, _ROWS_AT_ONCE):
        _depart(context, checkpointer, names, known, now)
    checkpointer.checkpoint = checkpointer.checkpoint._replace(digest=declared.digest(entries))


def declare(
    context: Context,
    checkpointer: Checkpointer,
    entries: Sequence[Entry],
    known: dict[str, DeclaredEntry],
    first_seen: int,
    now: int,
) -> None:
    """Write the rows of entries that are new, changed, renamed, or back after an absence."""
    writes, schedule = checkpointer.writes, checkpointer.schedule
    names = [entry.name for entry in entries]
    found, shadowed = context.repository.get_from([PROGRESS, ENTRIES], names)
    for name in shadowed:
        logger.warning("The stored entry %r is ignored: the code declares that name.", name)
    for written in entries:
        name, (entry, row) = written.name, _take_in(context, written, known)
        progress, before = found.get(name), known.get(name)
        source = entry.policy.renamed_from if _is_in_use(known, entry) else None
        # An entry that has been renamed and is declared again is the earlier code, rolled back.
        if source := source or (progress.renamed_to if progress else None):
            progress = handover.rename(context, writes, source, entry, now) or progress
            before = known.pop(source, before)
            writes.put(DECLARED, source, None)
        elif (earlier := entry.policy.renamed_from) and not before:
            writes.add(PROGRESS, earlier, handover.forwarding(context, entry, now, now))
        if progress and progress.schedule != schedule:
            progress = handover.take(context, name, schedule)
        if before and not progress and not before.left_at:
            reached = checkpointer.checkpoint.reached or first_seen
            progress = rebuilt_progress(context.repository, entry, reached)
        elif not before and progress and progress.last and not (progress.call or name in shadowed):
            report_damage(f"What is known of {name!r}", "It is taken to be unchanged.")
            before = row
        # After a long absence this counts as a new entry, which the old one's pause must not stop.
        if before and before.has_lapsed(now):
            writes.put(PAUSES, name, None)
        since: int | None = first_seen
        if progress is None or before is None:
            progress = _start(entry, progress, first_seen)
        else:
            has_run = progress.last != before.last_run
            outcomes = _follow(context, entry, progress, before, first_seen, now)
            if row.start != before.start:
                changes = 1 if has_run else before.start_changes + 1
                row = row._replace(start_changes=changes, last_run=progress.last)
                outcomes += _report_new_start(entry, progress, changes, now)
            since = first_seen if outcomes or before.deadline is None else None
            writes.put_many(NOTES, {note_key(each): Note(each, schedule) for each in outcomes})
        writes.put(DECLARED, name, row)
        writes.put(PROGRESS, name, _indexed(entry, progress, now))
        if row.deadline or (before and before.deadline):
            writes.put(DEADLINES, name, Deadline(schedule, 0, since))
    checkpointer.save()


def introduce(context: Context, schedule: str, now: int) -> str:
    """As a standby: make the entries that the leader lacks owed from now.

    Return words that name them, or nothing if the leader has them all.
    """
    unserved, entries = list[str](), _code_entries(context, schedule)
    for some in batches(entries, _ROWS_AT_ONCE):
        known, writes = context.repository.get_many(DECLARED, [e.name for e in some]), Writes()
        for entry in some:
            row = known.get(entry.name)
            if row is None and not entry.policy.renamed_from:
                progress = replace(Progress.start(entry, now), phase="spent", due=now + ROLLOUT)
                writes.add(DECLARED, entry.name, DeclaredEntry.of(entry)._replace(left_at=now))
                writes.add(PROGRESS, entry.name, progress)
            if row is None or row.left_at is not None:
                unserved.append(entry.name)
        context.repository.commit(writes)
    if not unserved:
        return ""
    example = min(unserved, key=lambda name: name == BACKEND_CLEANUP)
    return f"lacks {len(unserved)} of this app's entries, such as {example!r}, so they are not sent"


def _take_in(
    context: Context, entry: Entry, known: dict[str, DeclaredEntry]
) -> tuple[Entry, DeclaredEntry]:
    """Return an entry as it is to run from now on, and its row."""
    before = known.get(entry.name) or known.get(entry.policy.renamed_from or "")
    kept = declared.with_first_start(entry, before) if before else entry
    row = DeclaredEntry.of(kept)
    if kept is not entry and context.declared[entry.name] is entry:
        context.declared[entry.name] = kept
        logger.warning(
            "The start of %r moves with the clock, so each restart would put off its next run. "
            "It keeps its first start, %s. Leave start out, or write a fixed time.",
            *(entry.name, row.start),
            extra={"event": "mistake"},
        )
    if before and before.start_changes:
        row = row._replace(start_changes=before.start_changes, last_run=before.last_run)
    return kept, row


def _is_in_use(known: dict[str, DeclaredEntry], entry: Entry) -> bool:
    """Whether the store still has the entry under its `renamed_from`, so that it must be moved."""
    earlier, own = known.get(entry.policy.renamed_from or ""), known.get(entry.name)
    return earlier is not None and (own is None or earlier.left_at is None)


def _start(entry: Entry, earlier: Progress | None, first_seen: int) -> Progress:
    """Start afresh, but after any earlier position, by which workers drop copies of older runs."""
    return Progress.start(entry, max(first_seen, earlier.position + 1) if earlier else first_seen)


def _follow(
    context: Context,
    entry: Entry,
    progress: Progress,
    before: DeclaredEntry,
    first_seen: int,
    now: int,
) -> list[Outcome]:
    """Go on from where an earlier version of the entry had got to."""
    if before.has_lapsed(now):
        absent = _skip_absent(entry, progress, before, first_seen, now)
        [outcome] = progress.follow_edit(entry, [(None, 0)], first_seen, now)
        return [*absent, outcome._replace(detail="it was absent from the code")]
    if before.has_trigger_of(DeclaredEntry.of(entry)):
        return []
    if (after := declared.moved_run_after(entry, progress, before, first_seen)) is not None:
        progress.position = after
        return [Outcome.of(entry.name, "edited", after, now, "its time moved")]
    old = None if entry.has_own_trigger else before.trigger()
    last_sent = partial(runs.last_sent, context.repository, entry.name)
    return progress.follow_edit(entry, [(old, 0)], first_seen, now, last_sent)


def _skip_absent(
    entry: Entry, progress: Progress, before: DeclaredEntry, until: int, now: int
) -> list[Outcome]:
    """Skip the runs that were planned while the code lacked the entry, which leaves a gap."""
    is_same = before.has_trigger_of(DeclaredEntry.of(entry)) and not entry.has_own_trigger
    trigger = entry.trigger if is_same else before.trigger()
    if not (trigger and (gap := runs_between(trigger, progress.position, until))):
        return []
    follows, progress.last = progress.last, gap.last
    skip = Outcome(entry.name, "absent", gap.first, gap.last, gap.runs, now)
    return [skip._replace(position=gap.last, follows=follows, rule=trigger.outline() or None)]


def _report_new_start(entry: Entry, progress: Progress, changes: int, now: int) -> list[Outcome]:
    """Log the next run, and return an error if the entry seems never to get to one."""
    due = progress.first_due(entry)
    when = "none" if due is None else to_datetime(due, entry.trigger.zone)
    message = "The start of %r has changed. Its next run: %s"
    logger.warning(message, entry.name, when, extra={"event": "edited"})
    if changes < _MOST_START_CHANGES:
        return []
    detail = (
        f"its start has changed {changes} times with no run in between, as with date.today(). "
        "Write a fixed start, or leave it out"
    )
    return [Outcome.of(entry.name, "error", now, now, detail)._replace(runs=0)]


def _indexed(entry: Entry, progress: Progress, now: int) -> Progress:
    progress.schedule, progress.renamed_to, progress.due = entry.policy.schedule, "", now
    # A trigger that the user wrote may hang, so only helper threads call it. Such an entry is
    # indexed as due now.
    if not entry.has_own_trigger:
        with suppress(Exception):
            progress.due = progress.first_due(entry)
    return progress


def _depart(
    context: Context,
    checkpointer: Checkpointer,
    names: list[str],
    known: dict[str, DeclaredEntry],
    now: int,
) -> None:
    """Set aside entries that the code has lost. They may yet come back for what they are owed."""
    writes, schedule = checkpointer.writes, checkpointer.schedule
    found, stored = context.repository.get_from([PROGRESS, ENTRIES], names)
    for name in names:
        progress = found.get(name) or Progress(now, schedule=schedule)
        if progress.schedule != schedule:
            continue
        writes.put(DECLARED, name, known[name]._replace(left_at=now))
        writes.put(PROGRESS, name, replace(progress, phase="spent", due=now + ROLLOUT + 1))
        writes.put(DEADLINES, name, None)
        if moved := context.declared.get(name) or context.entry(name, stored.get(name)):
            writes.put(INBOX, new_key(), Changed([name], moved.policy.schedule))
        if name not in context.declared:
            removed = Outcome.of(name, "removed", now, now, "not in the code")
            writes.put(NOTES, note_key(removed), Note(removed, schedule))
    checkpointer.save()


def _hint_at_renames(context: Context, gone: list[str], new: list[Entry]) -> None:
    vanished = [name for name in gone if name not in context.declared]
    if vanished and new:
        logger.warning(
            "These entries have left the code: %s. These are new: %s. If one was renamed, give "
            "it renamed_from= to keep its owed runs, pause and history.",
            *(", ".join(map(repr, names[:5])) for names in (vanished, [e.name for e in new])),
            extra={"event": "renamed"},
        )

"""Keeping runs from being sent: pauses, holds and cancelling. And telling leaders of any change."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from anchorbeat.app.django import refuse_ambiguous
from anchorbeat.control.context import PAGE, ControlContext, Moment, checked_text
from anchorbeat.control.read.snapshots import snapshots
from anchorbeat.control.views import Cancelled
from anchorbeat.declare.keywords import entry_name
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.model.pause import (
    LONGEST_NOTE,
    Hold,
    Pause,
    Pauses,
    extended,
    hold_key,
    in_force,
    with_pause,
    without_pause,
)
from anchorbeat.model.record import RunKey
from anchorbeat.model.stdlib import batches
from anchorbeat.store import Transaction, Writes, runs
from anchorbeat.store.tables import (
    CHECKPOINTS,
    DECLARED,
    ENTRIES,
    HOLDS,
    INBOX,
    LEASES,
    PAUSES,
    PROGRESS,
    RUNS,
    WORKERS,
    Changed,
    new_key,
    worker_key,
)
from anchorbeat.triggers.datetimes import is_endless, read_end
from anchorbeat.triggers.instants import to_datetime

# The note of the pause that stands for a disabled row, be it imported or mirrored.
ROW_DISABLED = "disabled in django-celery-beat"

# Gives an entry's pauses after a change, or None to leave them as they are.
Amend = Callable[[Pauses], Pauses | None]


def pause(
    context: ControlContext, names: Sequence[str], note: str, until: Moment | None, by: str
) -> list[str]:
    """Pause all these entries or none, and return those whose pause this has changed."""
    now = context.now()
    wanted = Pause(now, checked_note(note), _end(context, until, now), by=checked_note(by))
    amends = {entry_name(name): partial(with_pause, wanted, now) for name in names}
    return context.transact(partial(amend_pauses, context, amends, must_exist=True))


def resume(context: ControlContext, names: Sequence[str]) -> list[str]:
    """Resume all these entries or none, and return those that were paused."""

    def amend(name: str, pauses: Pauses) -> Pauses | None:
        is_disabled = any(each.note == ROW_DISABLED and each.is_in_force(now) for each in pauses)
        if is_disabled and context.protects_mirrored:
            raise InvalidSchedule(f"Entry {shown(name)} is {ROW_DISABLED}: enable its row there")
        return without_pause(now, pauses)

    now = context.now()
    amends = {entry_name(name): partial(amend, name) for name in names}
    return context.transact(partial(amend_pauses, context, amends, must_exist=True))


def cancel(context: ControlContext, names: Sequence[str], *, dry_run: bool) -> list[Cancelled]:
    context.checked_format(may_upgrade=not dry_run)
    now = context.now()
    mark = Pause(now, until=now, cancels=True)
    before = {each.entry.name: each for each in snapshots(context, map(entry_name, names))}
    # The owed runs are dropped first. Under overlap="wait", cancelling the unfinished run first
    # would let beat send the next one.
    amends = dict.fromkeys(names, lambda pauses: (*(p for p in pauses if not p.cancels), mark))
    context.transact(partial(amend_pauses, context, amends, must_exist=True), dry_run=dry_run)
    repository = context.repository
    cannot_stop = {key for key, worker in repository.scan(WORKERS) if not worker.can_terminate}

    def cancel_one(key: RunKey, tx: Transaction) -> str:
        """Return the field of the answer under which the run is counted, if any."""
        was_unfinished, record = runs.cancel(tx, key, now, "Cancelled"), tx.get(RUNS, key)
        if dry_run:
            tx.abort()
        if record is None or record.is_finished:
            return "queued" if was_unfinished else ""
        return "unstoppable" if worker_key(record.holder) in cannot_stop else "running"

    busy = runs.with_cancellable(repository, names)
    sent = ((name, key) for name in busy for key in runs.cancellable(repository, name))
    found = Counter[tuple[str, str]]()
    for some in batches(sent, PAGE):
        fields = repository.transact_all([partial(cancel_one, key) for _, key in some])
        found.update((name, field) for (name, _), field in zip(some, fields, strict=True))
    for name, snapshot in before.items():
        # The leader may not yet have passed the runs that an earlier cancel dropped.
        dropped = (snapshot.owed(each.at)[0] for each in snapshot.pauses if each.cancels)
        found[name, "owed"] = snapshot.owed(now)[0] - max(dropped, default=0)
    counted = ("owed", "queued", "running", "unstoppable")
    return [
        Cancelled(name, **{field: found[name, field] for field in counted}, dry_run=dry_run)
        for name in names
    ]


def hold(
    context: ControlContext, prefix: str, name: str | None, until: Moment | None, note: str, by: str
) -> bool:
    now, text = context.now(), _held_text(prefix, name)
    if name is not None and not (context.declarations([name]) or context.existing([name])):
        raise context.unknown(name)
    end, is_exact = _end(context, until, now), name is not None
    wanted = Hold(text, now, checked_note(note), end, checked_note(by), is_exact)

    return context.transact(partial(_change_hold, context, wanted.key, wanted))


def release(context: ControlContext, prefix: str, name: str | None) -> bool:
    key = hold_key(_held_text(prefix, name), is_exact=name is not None)
    return context.transact(partial(_change_hold, context, key, None))


def _change_hold(context: ControlContext, key: str, wanted: Hold | None, tx: Transaction) -> bool:
    """Make or extend a hold, or with None end it. Return whether that has changed anything."""
    stored = tx.get(HOLDS, key)
    current = stored if stored and stored.is_in_force(context.now()) else None
    new = (extended(current, wanted) or current) if current and wanted else wanted
    if new != current:
        put_hold(context, tx, key, new)
    return new != current


def put_hold(context: ControlContext, tx: Transaction, key: str, hold: Hold | None) -> None:
    """Write or delete a hold. An inbox item without names makes a leader read all holds again."""
    tx.put(HOLDS, key, hold)
    for schedule in {DEFAULT_SCHEDULE, *(name for name, _ in context.repository.scan(LEASES))}:
        tx.put(INBOX, new_key(), Changed([], schedule))


def move_hold(context: ControlContext, tx: Transaction, old: str, new: str | None) -> None:
    """A hold on one entry follows it to its new name, and ends when the entry is removed."""
    if hold := tx.peek(HOLDS, hold_key(old, is_exact=True)):
        put_hold(context, tx, hold.key, None)
        if new is not None:
            put_hold(context, tx, hold_key(new, is_exact=True), hold._replace(prefix=new))


def _held_text(prefix: str, name: str | None) -> str:
    if prefix and name is not None:
        raise InvalidSchedule(
            f"A hold is on the prefix {shown(prefix)} or on the name {shown(name)}: give only one"
        )
    return checked_text(prefix) if name is None else entry_name(name)


def checked_note(note: object) -> str:
    if not isinstance(note, str) or len(note) > LONGEST_NOTE:
        raise InvalidSchedule(
            f"{shown(note)} cannot be a note: use a text of at most {LONGEST_NOTE} characters"
        )
    return note


def _end(context: ControlContext, until: Moment | None, now: int) -> int | None:
    refuse_ambiguous(until, zone=context.zone)
    end = None if until is None or is_endless(until) else read_end(until, context.zone)
    if end is not None and end <= now:
        raise InvalidSchedule(
            f"until={to_datetime(end, context.zone)} has passed: give a time in the future"
        )
    return end


def amend_pauses(
    context: ControlContext, amends: Mapping[str, Amend], tx: Transaction, *, must_exist: bool
) -> list[str]:
    """Change some entries' pauses, drop those that no longer matter, and name the changed entries.

    An entry is looked for in the store before the code. So an operator can pause it even while a
    bad deploy keeps the task modules from being imported.
    """
    tx.will_read_from([ENTRIES, PAUSES, DECLARED, PROGRESS], amends)
    notices, changed, now = Notices(), [], context.now()
    for name, amend in amends.items():
        text, known = tx.get(ENTRIES, name), tx.peek(DECLARED, name)
        entry = None if text is None else context.load(name, text)
        # A pause that has outlived its entry still makes the name known, so that it can be lifted.
        is_paused = in_force(tx.get(PAUSES, name), now)
        if must_exist and not (entry or is_paused or (known and known.left_at is None)):
            entry = context.declared.get(name)
            if entry is None:
                raise context.unknown(name)
        progress, trigger = tx.peek(PROGRESS, name), known.trigger() if known else None
        schedules = {each.schedule for each in (known, progress) if each}
        if isinstance(entry, Entry):
            schedules.add(entry.policy.schedule)
            trigger = entry.trigger if entry.stored and not known else trigger
        needed = []
        # A pause that has ended matters only while the leader has yet to pass runs inside it.
        for each in tx.get(PAUSES, name) or ():
            if each.until is not None and each.until < now:
                if progress and progress.position >= each.until and not progress.edit:
                    continue
                # A deploy that no leader has seen may bring another trigger. Its runs count from
                # where the schedule has got to, so only a pause before that is of no use to it.
                checkpoint = tx.peek(CHECKPOINTS, known.schedule) if known and not text else None
                is_final = text or (checkpoint and each.until < checkpoint.reached)
                has_runs = each.cancels or not trigger or trigger.count(each.at - 1, each.until)
                if is_final and not has_runs:
                    continue
            needed.append(each)
        if (pauses := amend(tuple(needed))) is not None:
            tx.put(PAUSES, name, pauses)
            notices.changed(name, *schedules)
            changed.append(name)
    notices.post(tx)
    return changed


class Notices:
    """Tells leaders which entries have changed, through their inboxes, in the same commit.

    The names are gathered, so that a commit adds one item of each kind for each schedule.
    """

    def __init__(self, *, of_removals: bool = False) -> None:
        self._of_removals = of_removals
        # By schedule and `Changed.indexed_in`: the names, each with when the leader has to look.
        self._dues = defaultdict[tuple[str, str], dict[str, int]](dict)

    def changed(self, name: str, *schedules: str, due: int = 0, indexed_in: str = "") -> None:
        for schedule in schedules:
            self._dues[schedule, indexed_in][name] = due

    def post(self, writes: Writes) -> None:
        for (schedule, indexed_in), dues in self._dues.items():
            item = Changed(list(dues), schedule, min(dues.values()), indexed_in, self._of_removals)
            writes.put(INBOX, new_key(), item)

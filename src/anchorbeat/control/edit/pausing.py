"""Keeping runs from being sent: pauses, holds and cancelling."""

from collections.abc import Callable, Mapping
from functools import partial

from anchorbeat.app.django.naive_times import refuse_ambiguous
from anchorbeat.control.context import ControlContext, Moment, checked_text
from anchorbeat.control.edit.inbox import Notices
from anchorbeat.declare.keywords import entry_name
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.model.pause import Hold, Pause, Pauses, in_force
from anchorbeat.store import Transaction, runs
from anchorbeat.store.tables import (
    DECLARED,
    ENTRIES,
    HOLDS,
    INBOX,
    LEASES,
    PAUSES,
    PROGRESS,
    Changed,
    new_key,
)
from anchorbeat.triggers.clocks.datetimes import read_instant
from anchorbeat.triggers.instants import to_datetime

LONGEST_NOTE = 1000

_ROWS_AT_ONCE = 1000
# A deploy that no leader has yet recorded may have a trigger with runs in an entry's last pauses.
_KEPT_FOR_NEW_CODE = 20

# Gives an entry's pauses after a change, or None to leave them as they are.
Amend = Callable[[Pauses], Pauses | None]


def pause(context: ControlContext, name: str, note: str, until: Moment | None) -> bool:
    now = context.clock.now()
    wanted = Pause(now, checked_note(note), _end(context, until, now))
    return _amend_one(context, name, partial(with_pause, wanted, now))


def resume(context: ControlContext, name: str) -> bool:
    # A pause that has outlived its entry can be lifted too.
    amend = partial(without_pause, context.clock.now())
    return _amend_one(context, name, amend, must_exist=False) or _amend_one(context, name, amend)


def pause_all(context: ControlContext, pauses: Mapping[str, Pause], *, dry_run: bool) -> int:
    """Pause names that need not exist yet, and return how many were not paused before."""
    now = context.clock.now()
    amends = {name: partial(with_pause, wanted, now) for name, wanted in pauses.items()}
    return context.transact(partial(_amend, context, amends, must_exist=False), dry_run=dry_run)


def cancel(context: ControlContext, name: str) -> int:
    now = context.clock.now()
    mark = Pause(now, until=now, cancels=True)
    # Owed runs go first, or cancelling the one that they wait for would let them out.
    _amend_one(context, name, lambda pauses: (*(p for p in pauses if not p.cancels), mark))
    repository, cancelled = context.writable, 0
    for some in batches(runs.cancellable(repository, name), _ROWS_AT_ONCE):
        jobs = [partial(runs.cancel, key=key, now=now, why="Cancelled") for key in some]
        cancelled += sum(repository.transact_all(jobs))
    return cancelled


def hold(context: ControlContext, prefix: str, until: Moment | None, note: str) -> bool:
    now = context.clock.now()
    return set_hold(
        context, prefix, Hold(prefix, now, checked_note(note), _end(context, until, now))
    )


def with_pause(wanted: Pause, now: int, pauses: Pauses) -> Pauses | None:
    return None if in_force(pauses, now) else (*pauses, wanted)


def without_pause(now: int, pauses: Pauses) -> Pauses | None:
    if not in_force(pauses, now):
        return None
    return tuple(each._replace(until=now) if each.is_in_force(now) else each for each in pauses)


def checked_note(note: object) -> str:
    if not isinstance(note, str) or len(note) > LONGEST_NOTE:
        raise InvalidSchedule(
            f"{shown(note)} cannot be a note: use a text of at most {LONGEST_NOTE} characters"
        )
    return note


def _end(context: ControlContext, until: Moment | None, now: int) -> int | None:
    refuse_ambiguous(until, zone=context.zone)
    end = None if until is None else read_instant(until, context.zone, "until")
    if end is not None and end <= now:
        raise InvalidSchedule(
            f"until={to_datetime(end, context.zone)} has passed: give a time in the future"
        )
    return end


def _amend_one(context: ControlContext, name: str, amend: Amend, must_exist: bool = True) -> bool:
    job = partial(_amend, context, {entry_name(name): amend}, must_exist=must_exist)
    return bool(context.transact(job))


def _amend(
    context: ControlContext, amends: Mapping[str, Amend], tx: Transaction, *, must_exist: bool
) -> int:
    """The store is asked first, so that an entry can be paused while the code does not import."""
    for codec in (ENTRIES, PAUSES, DECLARED, PROGRESS):
        tx.will_read(codec, *amends)
    notices, changed, now = Notices(), 0, context.clock.now()
    for name, amend in amends.items():
        text, known = tx.get(ENTRIES, name), tx.peek(DECLARED, name)
        entry = None if text is None else context.load(name, text)
        if must_exist and not (entry or (known and known.left_at is None)):
            entry = context.declared.get(name)
            if entry is None:
                raise context.unknown(name)
        progress, trigger = tx.peek(PROGRESS, name), known.trigger() if known else None
        schedules = {each.schedule for each in (known, progress) if each}
        if isinstance(entry, Entry):
            schedules.add(entry.policy.schedule)
            trigger = entry.trigger if entry.stored and not known else trigger
        needed, earlier = [], tx.get(PAUSES, name) or ()
        judged = earlier if text else earlier[:-_KEPT_FOR_NEW_CODE]
        # One that has ended matters only while there are runs in it to be passed.
        for each in earlier:
            if each.until is not None and each.until < now:
                if progress and progress.position >= each.until and not progress.edit:
                    continue
                is_judged = each in judged and not each.cancels
                if trigger and is_judged and not trigger.count(each.at - 1, each.until):
                    continue
            needed.append(each)
        if (pauses := amend(tuple(needed))) is not None:
            tx.put(PAUSES, name, pauses)
            notices.changed(name, *schedules)
            changed += 1
    notices.post(tx)
    return changed


def set_hold(context: ControlContext, prefix: str, wanted: Hold | None) -> bool:
    checked_text(prefix)
    schedules = {DEFAULT_SCHEDULE, *(name for name, _ in context.writable.scan(LEASES))}

    def job(tx: Transaction) -> bool:
        current = tx.get(HOLDS, prefix)
        if bool(wanted) == bool(current and current.is_in_force(context.clock.now())):
            return False
        tx.put(HOLDS, prefix, wanted)
        for schedule in schedules:
            tx.put(INBOX, new_key(), Changed([], schedule))
        return True

    return context.transact(job)

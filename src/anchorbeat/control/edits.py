"""Changing entries and pauses. Each commit expects the rows it read, and carries its notice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from anchorbeat.control.context import ControlContext, in_force
from anchorbeat.control.outcomes import keep_bounded
from anchorbeat.control.validation import ValidEntry
from anchorbeat.control.views import Effect
from anchorbeat.errors import InvalidSchedule, StoreUnavailable, shown
from anchorbeat.integration.declare.keywords import entry_name
from anchorbeat.integration.declare.stored import stamped
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.model.outcome import JournalRecord, Outcome
from anchorbeat.model.records import (
    CHANGES,
    ENTRIES,
    FORMAT,
    JOURNAL,
    KEPT_NOTICES,
    META,
    PAUSES,
    Notice,
    Pause,
)
from anchorbeat.repository import Change

LONGEST_NOTE = 1000

_ROWS_AT_ONCE = 1000
_BYTES_AT_ONCE = 2_000_000
_ATTEMPTS = 100

T = TypeVar("T")


class _Edit:
    """One commit in the making."""

    def __init__(self, context: ControlContext) -> None:
        self.context, self.now = context, context.clock.now()
        self.notice, self.log = Notice([], [], []), JournalRecord(self.now)
        self._format = context.repository.checked_format()
        self._change = Change({META: {"format": self._format}})
        self._led: dict[str, bool] = {}

    def read(self, table: str, names: Sequence[str]) -> list[str | None]:
        texts = self.context.repository.get(table, names)
        self._change.expect.setdefault(table, {}).update(zip(names, texts, strict=True))
        return texts

    def has_been_led(self, schedule: str) -> bool:
        if schedule not in self._led:
            [marker] = self.context.repository.get(META, [f"schedule:{schedule}"])
            self._led[schedule] = marker is not None
        return self._led[schedule]

    def write(self, table: str, name: str, text: str | None) -> None:
        self._change.put.setdefault(table, {})[name] = text

    def set_pause(self, name: str, pause: Pause | None) -> None:
        self.write(PAUSES, name, pause.dump() if pause else None)
        self.notice.pauses.append(name)

    def commit(self) -> bool:
        if not self._change.put:
            return True
        if self._format is None:
            self.write(META, "format", str(FORMAT))
        self._change.append[CHANGES] = [self.notice.dump()]
        self._change.keep[CHANGES] = KEPT_NOTICES
        if self.log:
            self._change.append[JOURNAL] = [self.log.dump()]
        return self.context.repository.commit(self._change)


def _apply(context: ControlContext, plan: Callable[[_Edit], T], *, dry_run: bool = False) -> T:
    for _ in range(_ATTEMPTS):
        edit = _Edit(context)
        result = plan(edit)
        if dry_run:
            return result
        if edit.commit():
            if edit.log:
                keep_bounded(context)
            return result
    raise StoreUnavailable("Other processes keep changing the same entries. Try again.")


def add(
    context: ControlContext, entries: Sequence[ValidEntry], *, dry_run: bool = False
) -> list[Effect]:
    """Upsert entries whose names have passed `refuse_taken_names`."""
    plans = (partial(_plan_add, batch) for batch in _batches(entries))
    return [effect for plan in plans for effect in _apply(context, plan, dry_run=dry_run)]


def refuse_taken_names(context: ControlContext, entries: Sequence[ValidEntry]) -> None:
    seen: set[str] = set()
    for batch in _batches(entries):
        names = [each.entry.name for each in batch]
        for name in names:
            if name in seen:
                raise InvalidSchedule(f"Two entries are named {shown(name)}: keep one of them")
            seen.add(name)
        for name in context.in_code(names):
            raise _declared_in_code(name, "overwritten")


def remove(context: ControlContext, name: str) -> bool:
    is_declared = bool(context.in_code([entry_name(name)]))

    def plan(edit: _Edit) -> bool:
        if edit.read(ENTRIES, [name]) == [None]:
            if is_declared:
                raise _declared_in_code(name, "removed")
            return False
        edit.write(ENTRIES, name, None)
        edit.notice.changed.append(name)
        # Where the code has taken the name over, the pause and the history are its entry's.
        if not is_declared:
            edit.set_pause(name, None)
            edit.log.others.append(Outcome.of(name, "removed", edit.now, edit.now))
            edit.log.forget.append(name)
        return True

    return _apply(context, plan)


def pause(context: ControlContext, name: str, note: str) -> bool:
    wanted = Pause(context.clock.now(), checked_note(note))

    def plan(edit: _Edit) -> bool:
        _require(edit, name)
        return _plan_pauses({name: wanted}, edit) == 1

    return _apply(context, plan)


def pause_all(context: ControlContext, pauses: Mapping[str, Pause], *, dry_run: bool) -> int:
    """Pause names that need not exist yet, and return how many were not paused before."""
    plans = (partial(_plan_pauses, dict(some)) for some in batches(pauses.items(), _ROWS_AT_ONCE))
    return sum(_apply(context, plan, dry_run=dry_run) for plan in plans)


def resume(context: ControlContext, name: str) -> bool:
    def plan(edit: _Edit) -> bool:
        current = in_force(edit.read(PAUSES, [entry_name(name)])[0])
        if current is None:
            _require(edit, name)
            return False
        edit.set_pause(name, current._replace(until=edit.now))
        return True

    return _apply(context, plan)


def checked_note(note: object) -> str:
    if not isinstance(note, str) or len(note) > LONGEST_NOTE:
        raise InvalidSchedule(
            f"{shown(note)} cannot be a note: use a text of at most {LONGEST_NOTE} characters"
        )
    return note


def _plan_add(entries: Sequence[ValidEntry], edit: _Edit) -> list[Effect]:
    effects: list[Effect] = []
    moved: list[str] = []
    texts = edit.read(ENTRIES, [each.entry.name for each in entries])
    for (entry, dumped), old_text in zip(entries, texts, strict=True):
        name = entry.name
        old = None if old_text is None else edit.context.load(name, old_text)
        kept = old.since if isinstance(old, Entry) and _goes_on(old, entry, edit.now) else None
        owed_after = 0 if entry.trigger.once else entry.since
        # An imported entry brings its last run elsewhere. That is news until a scheduler has led.
        if owed_after and (old is None or not edit.has_been_led(entry.policy.schedule)):
            since, kept = owed_after, kept if kept == owed_after else None
        else:
            since = _start(entry, edit.now) if kept is None else kept
        text = stamped(dumped, since)
        if text == old_text:
            effects.append("unchanged")
            continue
        effects.append("added" if old is None else "updated")
        edit.write(ENTRIES, name, text)
        (edit.notice.started if kept is None else edit.notice.changed).append(name)
        if kept is None and old is not None:
            edited = Outcome.of(name, "edited", edit.now, edit.now, "the trigger changed")
            edit.log.others.append(edited)
            if entry.trigger.once:
                moved.append(name)
        if entry.policy.schedule != DEFAULT_SCHEDULE:
            edit.write(META, f"stored:{entry.policy.schedule}", "1")
    # A lifted pause covers all that is planned before its end, and a one-off may now be.
    for name, pause_text in zip(moved, edit.read(PAUSES, moved), strict=True):
        if pause_text and not in_force(pause_text):
            edit.set_pause(name, None)
    return effects


def _goes_on(old: Entry, new: Entry, now: int) -> bool:
    """Whether the new entry plans the same runs as the old up to now, and so may keep its debts."""
    if (old.fingerprint, old.policy.schedule) != (new.fingerprint, new.policy.schedule):
        return False
    return old.trigger == new.trigger or (
        old.trigger.before(now + 1) == new.trigger.before(now + 1)
        and old.trigger.count(old.since, now) == new.trigger.count(old.since, now)
    )


def _start(entry: Entry, now: int) -> int:
    """A one-off is owed even if its time has passed, as a task with a past `eta` is."""
    overdue = entry.trigger.before(now + 1) if entry.trigger.once else None
    return now if overdue is None else overdue - 1


def _plan_pauses(pauses: Mapping[str, Pause], edit: _Edit) -> int:
    new = 0
    for (name, wanted), text in zip(pauses.items(), edit.read(PAUSES, list(pauses)), strict=True):
        current = in_force(text)
        if current is None:
            new += 1
            edit.set_pause(name, wanted)
        elif wanted.note and wanted.note != current.note:
            edit.set_pause(name, current._replace(note=wanted.note))
    return new


def _require(edit: _Edit, name: str) -> None:
    """The store is asked first, so that an entry can be paused while the code does not import."""
    context = edit.context
    if edit.read(ENTRIES, [entry_name(name)]) != [None] or context.declarations([name]):
        return
    if name not in context.declared:
        raise context.unknown(name)


def _batches(entries: Sequence[ValidEntry]) -> Iterator[list[ValidEntry]]:
    batch: list[ValidEntry] = []
    size = 0
    for each in entries:
        batch.append(each)
        size += len(each.dumped)
        if len(batch) == _ROWS_AT_ONCE or size > _BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _declared_in_code(name: str, verb: str) -> InvalidSchedule:
    return InvalidSchedule(
        f"Entry {shown(name)} is declared in code, so it cannot be {verb} at run time: "
        "change the code, or pause it"
    )

"""What changed rows of django-celery-beat mean for their stored entries.

A row becomes an entry by the importer's conversion. The entry has the row's name, and the row's id
as `periodic_task_id`. The store's table `periodic_tasks` has a record of each row as it was last
converted, which tells what kind of change a row has had: a rename, new times, or only new content.
"""

from collections.abc import Collection, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from hashlib import blake2b

from anchorbeat.beat.lease import LeaseLost
from anchorbeat.control.context import ControlContext
from anchorbeat.control.edit.pausing import ROW_DISABLED, Notices, amend_pauses
from anchorbeat.control.edit.upsert import upsert
from anchorbeat.control.edit.validation import ValidEntry
from anchorbeat.control.transfer.django_celery_beat import (
    CONTENT,
    SOLAR_TOLERANCE,
    TIMING,
    TaskRow,
    aware,
    convert,
    counted_from,
)
from anchorbeat.control.transfer.importing import problem_of, validate_row
from anchorbeat.control.transfer.other_schedulers import Finished
from anchorbeat.declare.stored import load_entry, read_row, stamped
from anchorbeat.errors import CorruptRecord
from anchorbeat.model.alerts import logger
from anchorbeat.model.coordination import Lease
from anchorbeat.model.entry import DEFAULT_SCHEDULE, LONGEST_NAME, Entry
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import Pause, Pauses
from anchorbeat.store import Transaction, Writes
from anchorbeat.store.tables import (
    ENTRIES,
    FAILING,
    LEASES,
    MIRRORED,
    NOTES,
    PAUSES,
    PROGRESS,
    Mirrored,
    Note,
    note_key,
)
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.instants import SECOND, to_datetime, to_instant

# The entry that stands for a bad row. It has no run left, and clients show its `problem`.
_BAD_ROW = {"task": "anchorbeat.bad_row", "trigger": {"every": "1 day", "until": "2000-01-01"}}


def record_of(row: TaskRow, declared: Container[str]) -> Mirrored:
    # A deploy may add the row's name to the code or take it out, and that changes what runs.
    content = row[len(TIMING) : len(TIMING) + len(CONTENT)], row.name in declared, row.unreadable
    # Only a form refuses a blank name, and SQLite does not limit a name's length.
    is_usable = row.name.strip() and len(row.name) <= LONGEST_NAME
    name = row.name if is_usable else f"PeriodicTask {row.id}"
    timing = _digest(row[: len(TIMING)])
    return Mirrored(name, timing, _digest(content), row.saved, row.enabled)


def may_be_spent(row: TaskRow, now: datetime) -> bool:
    """Whether a row may have come to its end without having changed."""
    end, clocked = aware(row.expires), aware(row.clocked__clocked_time)
    has_passed = clocked <= now if clocked else row.one_off
    return bool(row.enabled and (has_passed or (end and end <= now)))


class Batch:
    """The changes to the store that follow from some changed and deleted rows."""

    def __init__(
        self,
        context: ControlContext,
        rows: Sequence[TaskRow],
        deleted: Collection[int],
        code_names: Mapping[str, str],
        *,
        is_taking_over: bool,
    ) -> None:
        self._context, self._now, self._deleted = context, context.clock.now(), deleted
        self._is_taking_over, self._code_names = is_taking_over, code_names
        # The rows' new records, and for each row that is to be disabled, a digest of its times.
        self.records = {row.id: record_of(row, code_names) for row in rows}
        self.spent: dict[int, str] = {}
        self._names = {record.name for record in self.records.values()}
        earlier = context.repository.get_many(MIRRORED, [*self.records, *deleted])
        names = [*self._names.union(old.name for old in earlier.values())]
        names += {code_names.get(name, name) for name in names}.difference(names)
        self._stored, self._progress = context.repository.get_from([ENTRIES, PROGRESS], names)
        self._in_code = {*context.in_code(names), *(n for n in names if n in code_names)}

        self._entries: list[ValidEntry] = []
        # The rows to write or delete in the store before the entries are stored.
        self._writes = Writes()
        self._notices = Notices()
        # The rows that were bad and now run, each with its entry's incarnation.
        self._mended: list[tuple[ValidEntry, int]] = []
        # By entry: None if its row is now disabled, or else the instant from which it is enabled.
        self._enabled_at: dict[str, int | None] = {}
        for pk in earlier.keys() & deleted:
            self._release(pk, earlier[pk])
        for row in rows:
            if self._is_spent(row, earlier.get(row.id)):
                self.spent[row.id] = self.records.pop(row.id).timing
            else:
                self._follow(row, earlier.get(row.id))

    def apply(self, tx: Transaction, lease: Lease | None) -> None:
        # As with the loop's own writes, a leader that has been replaced can change nothing.
        stored = tx.get(LEASES, DEFAULT_SCHEDULE)
        if not (stored and lease and stored.holder and stored.term == lease.term):
            raise LeaseLost
        # The transaction may be run again, so it starts from a copy.
        tx.change.put = {table: dict(rows) for table, rows in self._writes.change.put.items()}
        self._notices.post(tx)
        upsert(self._context, self._entries, tx)
        for valid, born in self._mended:
            # A mended row is still the same entry. As a new incarnation it would lose its gaps.
            if text := tx.get(ENTRIES, name := valid.entry.name):
                tx.put(ENTRIES, name, stamped(valid.dumped, read_row(text)["since"], born=born))
        amends = {name: partial(self._pauses, name, at) for name, at in self._enabled_at.items()}
        amend_pauses(self._context, amends, tx, must_exist=False)
        tx.put_many(MIRRORED, dict.fromkeys(self._deleted) | self.records)

    def _remove(self, name: str) -> None:
        """Unlike `Schedule.remove`, this cancels no run that has been sent.

        Projects delete a one-off's row as soon as it is disabled, and its message may still be in
        the queue then.
        """
        self._writes.delete(name, ENTRIES, *(() if name in self._in_code else (PAUSES, FAILING)))
        self._notices.changed(name, DEFAULT_SCHEDULE)

    def _is_spent(self, row: TaskRow, old: Mirrored | None) -> bool:
        """Whether django-celery-beat would disable the row now."""
        record, end = self.records[row.id], aware(row.expires)
        is_one_off = _is_one_off(row) and record.name not in self._in_code
        is_used_up = is_one_off and (
            (row.one_off and row.total_run_count)
            or (old and old.timing == record.timing and self._has_no_run_left(row.id, old.name))
        )
        return bool(row.enabled and (is_used_up or (end and to_instant(end) <= self._now)))

    def _release(self, pk: int, old: Mirrored) -> None:
        """Undo what a row did under a name that it no longer has, unless another row has it now."""
        if old.name not in self._names and self._entry_of(pk, old.name):
            self._remove(old.name)
        elif old.name in self._in_code:
            self._enabled_at.setdefault(self._code_names.get(old.name, old.name), self._now)

    def _follow(self, row: TaskRow, old: Mirrored | None) -> None:
        name = self.records[row.id].name
        is_copy = name in self._in_code
        if valid := None if is_copy else self._converted(row, old):
            self._entries.append(valid)
        elif self._entry_of(row.id, name) and (is_copy or not self._has_no_run_left(row.id, name)):
            # An entry that has had its last run stays, so that its history can still be seen.
            self._remove(name)
        runs_as = self._code_names.get(name, name)
        if is_copy:
            self._move_position(row, runs_as, is_new=old is None)
        if old and old.name != name and not (valid and valid.entry.policy.renamed_from):
            self._release(row.id, old)
        # A one-off that has been sent gets no pause, which would keep it from being sent again if
        # its message is lost. A new row may find a pause that an import or an earlier row has left.
        was_enabled = old.enabled if old else runs_as not in self._progress
        if (valid or is_copy) and not (row.enabled and was_enabled):
            # A row may have been enabled long before this leader began. Runs are owed since then.
            reached = self._reached(row) if self._is_taking_over else None
            self._enabled_at[runs_as] = (reached or self._now) if row.enabled else None

    def _converted(self, row: TaskRow, old: Mirrored | None) -> ValidEntry | None:
        """Return the row's entry, or None if it is to have none."""
        context, record = self._context, self.records[row.id]
        name, earlier = record.name, old.name if old else record.name
        # An entry's state follows a rename, unless another row or the code has taken the old name.
        is_taken = earlier in self._names or earlier in self._in_code
        is_rename = not is_taken and name not in self._stored
        entry = self._entry_of(row.id, earlier) if earlier == name or is_rename else None
        renamed_from = earlier if entry and is_rename else None
        validate = partial(
            validate_row, context, periodic_task_id=row.id, renamed_from=renamed_from
        )
        forgotten = self._now - round(context.settings.claim_ttl * SECOND)
        goes_on = entry and not entry.policy.problem and not self._has_run_elsewhere(row, earlier)
        try:
            data = convert(context, name, row)
            trigger = rule_from_json(data["trigger"]).bind(name, context.zone)
            has_passed = trigger.once and trigger.after(self._now) is None
            if goes_on and old and old.timing == record.timing:
                # A fresh conversion would move an interval's anchor, or a late one-off's time.
                data["trigger"] = read_row(self._stored[earlier])["trigger"]
            elif has_passed and not row.enabled:
                return None
            elif has_passed and (name in self._progress or not trigger.after(forgotten)):
                # The store would take this time for one that has had its run. But a row that is
                # enabled again is to run again, so it gets the present as its time.
                data["trigger"] = {"at": to_datetime(self._now, context.zone).isoformat()}
            valid = validate(data)
        except Exception as error:  # Celery's schedules raise all sorts for a bad field.
            if isinstance(error, Finished) or not (row.enabled or entry):
                return None
            problem = problem_of(name, error)
            self._report_bad(row, name, problem)
            # If the name has been in use, the entry drops what history says from before its start.
            # So it must start no later than the line that has just been written about it.
            start = to_datetime(self._now).isoformat()
            return validate({"name": name, **_BAD_ROW, "owed_after": start}, problem=problem)
        if not goes_on and name in self._stored:
            # The entry starts afresh from its row's last run, as a new one does.
            self._writes.delete(name, ENTRIES)
            if entry and not self._has_run_elsewhere(row, name):
                self._mended.append((valid, entry.born))
            else:
                self._writes.delete(name, FAILING)
        return valid

    def _report_bad(self, row: TaskRow, name: str, problem: str) -> None:
        """Put the cause into the entry's history, which makes it failing.

        A bad row that is disabled keeps its entry, and so its history. That gets a line for the
        pause instead, which ends the failing (see `model.health.troubles`).
        """
        if row.enabled:
            self.records[row.id] = self.records[row.id]._replace(is_bad=True)
            message = "The PeriodicTask %r cannot run: %s"
            logger.error(message, name, problem, extra={"event": "bad-row"})
            line = Outcome.of(name, "error", self._now, self._now, problem)
        else:
            line = Outcome.of(name, "paused", self._now, self._now, ROW_DISABLED)
        self._writes.put(NOTES, note_key(line), Note(line._replace(runs=0), DEFAULT_SCHEDULE))

    def _move_position(self, row: TaskRow, name: str, *, is_new: bool) -> None:
        """Have an entry in the code go on from where django-celery-beat had got with its copy."""
        reached, progress = self._reached(row), self._progress.get(name)
        # Positions belong to the loop, so they may be moved only before it has begun to send.
        if self._is_taking_over and reached and progress and progress.schedule == DEFAULT_SCHEDULE:
            has_never_run = is_new and row.enabled and progress.last is None and not progress.edit
            if has_never_run or self._has_run_elsewhere(row, name):
                self._writes.put(PROGRESS, name, replace(progress, position=reached, due=self._now))

    def _reached(self, row: TaskRow) -> int | None:
        """Return the instant up to which django-celery-beat's scheduler would send nothing."""
        # While we lead, a row that has no last run has merely been saved.
        counted = counted_from(row) if row.last_run_at or self._is_taking_over else None
        return min(to_instant(counted), self._now) if counted else None

    def _has_run_elsewhere(self, row: TaskRow, name: str) -> bool:
        reached, progress = self._reached(row), self._progress.get(name)
        if not (reached and progress and row.enabled) or _is_one_off(row):
            return False
        # The last run of a solar row gets the tolerance when we write it, and when we read it.
        tolerance = 2 * SOLAR_TOLERANCE * bool(row.solar__event)
        return to_datetime(reached) - tolerance > to_datetime(progress.position)

    def _has_no_run_left(self, pk: int, name: str) -> bool:
        entry, progress = self._entry_of(pk, name), self._progress.get(name)
        # A one-off's entry is deleted once its run has succeeded.
        return entry is None or bool(
            progress and not entry.policy.problem and progress.first_due(entry) is None
        )

    def _entry_of(self, pk: int, name: str) -> Entry | None:
        """Return the stored entry of a name, if it mirrors this row."""
        with suppress(KeyError, CorruptRecord):
            entry = load_entry(name, self._stored[name], self._context.zone)
            return entry if entry.policy.periodic_task_id == pk else None
        return None

    def _pauses(self, name: str, enabled_at: int | None, pauses: Pauses) -> Pauses | None:
        """Begin or end the pause of a disabled row. An operator's own pause is left as it is."""
        ours = [
            each for each in pauses if each.note == ROW_DISABLED and each.is_in_force(self._now)
        ]
        if enabled_at is None:
            # A new leader cannot tell when the row was disabled, so it skips all that is owed.
            progress = self._progress.get(name) if self._is_taking_over else None
            since = min(progress.position, self._now) if progress else self._now
            return None if ours else (*pauses, Pause(since, ROW_DISABLED))
        # If the row's times are older than the pause, `update()` enabled it at an unknown time.
        until = enabled_at if all(each.at < enabled_at for each in ours) else self._now
        ended = (each._replace(until=until) if each in ours else each for each in pauses)
        return tuple(ended) if ours else None


def _is_one_off(row: TaskRow) -> bool:
    """`save()` insists on `one_off` for a clocked row, but `bulk_create()` does not."""
    return bool(row.one_off or row.clocked__clocked_time)


def _digest(values: object) -> str:
    return blake2b(repr(values).encode(errors="replace"), digest_size=6).hexdigest()

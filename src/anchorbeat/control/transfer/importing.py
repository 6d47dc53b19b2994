"""Importing a document. Every row is checked, and spooled to disk, before the first is written."""

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeVar

from anchorbeat.control.context import ControlContext
from anchorbeat.control.edit import edits, pausing
from anchorbeat.control.edit.edits import ROWS_AT_ONCE, Progressed
from anchorbeat.control.edit.upsert import upsert
from anchorbeat.control.edit.validation import ValidEntry, validate
from anchorbeat.control.read.checks import no_such_task
from anchorbeat.control.read.entry_views import steps_of
from anchorbeat.control.read.snapshots import definitions
from anchorbeat.control.transfer.document import (
    PAYLOAD,
    Document,
    Row,
    Source,
    json_object,
    read_sections,
)
from anchorbeat.control.views import Effect, Imported
from anchorbeat.declare import keywords as check
from anchorbeat.declare.recurrence import checked_recurrence
from anchorbeat.declare.stored import load_entry, stamped
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import USUAL_POLICY, Policy
from anchorbeat.model.message import describe_error
from anchorbeat.model.pause import Pause
from anchorbeat.model.stdlib import batches
from anchorbeat.triggers import duration, rule_from_json
from anchorbeat.triggers.datetimes import read_end, read_instant

T = TypeVar("T")

EXPIRED = "its time is further back than anchorbeat_claim_ttl, so it may have run already"

_ENTRY_KEYS = {
    "name",
    "task",
    "trigger",
    "starting_deadline",
    "owed_after",
    *PAYLOAD,
    *check.KEYWORDS,
}
_MOST_NAMED = 100


def import_document(
    context: ControlContext, source: Source, prefix: str | None, dry_run: bool, progress: Progressed
) -> Imported:
    """With a prefix, all entries must be under it, and the other stored ones there are removed."""
    context.checked_format(may_upgrade=not dry_run)
    paused, effects, removed = 0, Counter[Effect](), 0
    with closing(_Spool()) as entries, closing(_Spool()) as pauses:
        warnings = _check(context, source, prefix, entries, pauses, progress)
        # Pauses go first, so that no entry has a run between its own write and that of its pause.
        for some in batches(pauses.rows(), ROWS_AT_ONCE):
            wanted = {name: Pause(*json.loads(body)) for name, body, _ in some}
            paused += pausing.pause_all(context, wanted, dry_run=dry_run)
            others = {name for name in wanted if not entries.has(name)}
            for name in sorted(others - {entry.name for entry, _ in definitions(context, others)}):
                _warn(
                    warnings,
                    f"No entry is named {shown(name)}. Its pause applies once there is one.",
                )
        checked = (
            ValidEntry(load_entry(name, stamped(dumped, since), context.zone), dumped)
            for name, dumped, since in entries.rows()
        )
        for batch in edits.in_batches(checked):
            done = context.transact(partial(upsert, context, batch), dry_run=dry_run)
            for valid, effect in zip(batch, done, strict=True):
                if effect == "expired":
                    _warn(warnings, f"Entry {shown(valid.entry.name)} is left out: {EXPIRED}")
            effects.update(done)
            progress(len(batch))
        if prefix is not None:
            removed = edits.remove_many(context, prefix, is_spared=entries.has, dry_run=dry_run)
    counts = effects["added"], effects["updated"], effects["unchanged"]
    left_out = source.left_out if isinstance(source, Document) else ()
    return Imported(*counts, paused, (*left_out, *warnings), removed, effects["expired"])


def _check(
    context: ControlContext,
    source: Source,
    prefix: str | None,
    entries: "_Spool",
    pauses: "_Spool",
    progress: Progressed,
) -> list[str]:
    """Check every row and put it into its spool. Return the warnings."""
    # For each task of the entries: how many have it, and the name of the first.
    users, first_user = Counter[str](), dict[str, str]()

    def read_entry(row: Row, number: int) -> ValidEntry:
        if number == 1:
            context.app.loader.import_default_modules()  # Arguments are checked against tasks.
        edits.refuse_outside(prefix or "", row["name"])
        valid = validate_row(context, row)
        entry = valid.entry
        entries.add(entry.name, number, valid.dumped, entry.since)
        if entry.policy.renamed_from:  # No other row may have that name either.
            entries.add(entry.policy.renamed_from, number, None)
        for task in {*steps_of(entry)} or {entry.task}:
            users[task] += 1
            first_user.setdefault(task, entry.name)
        return valid

    def read_pause(row: Row, number: int) -> None:
        check.refuse_unknown(row, {"name", "at", "note", "until", "by"})
        zone, now = context.zone, context.clock.now()
        at = read_instant(row["at"], zone) if row.get("at") else now
        until = read_end(row["until"], zone) if row.get("until") else None
        note, by = (pausing.checked_note(row.get(key) or "") for key in ("note", "by"))
        pause = Pause(at, note, until, by=by)
        pauses.add(row["name"], number, json.dumps(pause) if pause.is_in_force(now) else None)

    sections, warnings = {}, []
    for key, value in read_sections(source):
        sections[key] = value
        if key == "entries":
            for some in edits.in_batches(_each_row(key, value, read_entry)):
                edits.refuse_names_in_code(context, some)
                progress(len(some))
        elif key == "pauses":
            list(_each_row(key, value, read_pause))
    if prefix is not None and "entries" not in sections:
        raise InvalidSchedule(
            f'The file has no "entries", so sync would remove all under {shown(prefix)}. '
            'If that is meant, write "entries": [].'
        )
    # An entry with an unknown task is imported all the same, as another app's workers may have it.
    for task in sorted(task for task in users if task not in context.app.tasks):
        more = f" and {users[task] - 1:,} more" if users[task] > 1 else ""
        problem = no_such_task(context.app, task, "It runs only if another app has that task.")
        warnings.append(f"Entry {shown(first_user[task])}{more}: {problem}")
    if users and sections.get("timezone") not in (None, str(context.zone)):
        warnings.append(
            f"The entries come from an app in {sections['timezone']}, and this one is in "
            f"{context.zone}. Those whose triggers name no zone follow this app's."
        )
    return warnings


def _each_row(section: str, rows: Iterable[Row], read: Callable[[Row, int], T]) -> Iterator[T]:
    """Yield what `read` makes of each row. If it raises, say which row that was."""
    for number, row in enumerate(rows, 1):
        try:
            if not isinstance(row, Mapping) or "name" not in row:
                raise InvalidSchedule(f'{shown(row)} is not an object with a "name"')
            check.entry_name(row["name"])
            yield read(row, number)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            cause = str(error) if isinstance(error, InvalidSchedule) else describe_error(error)
            name = shown(row["name"]) if isinstance(row, Mapping) and "name" in row else ""
            label = f" ({name})" if name else ""
            cause = cause.removeprefix(f"Entry {name}: ")
            raise InvalidSchedule(f'Row {number} of "{section}"{label}: {cause}') from None


def _warn(warnings: list[str], text: str) -> None:
    if len(warnings) <= _MOST_NAMED:
        is_last = len(warnings) == _MOST_NAMED
        warnings.append("There are more warnings than these." if is_last else text)


def validate_row(context: ControlContext, row: Row, **internal: Any) -> ValidEntry:
    """`internal` has fields of `Policy` that no document may set."""
    check.refuse_unknown(row, _ENTRY_KEYS)
    for key in ("task", "trigger"):
        if not row.get(key):
            raise InvalidSchedule(f'it has no "{key}"')
    words = {key: value for key, value in row.items() if key in check.KEYWORDS}
    try:
        policy = _shared_policy(**words)
    except TypeError:  # A value that cannot be hashed, which is then refused with its name.
        policy = check.amended(USUAL_POLICY, words)
    if "starting_deadline" in row:
        latest = duration(row["starting_deadline"], "starting_deadline")
        policy = replace(policy, starting_deadline=latest)
    policy = replace(policy, **internal) if internal else policy
    payload = _value(row, "args"), _value(row, "kwargs"), _value(row, "options")
    recurrence = checked_recurrence(rule_from_json(row["trigger"]), policy, None, *payload)
    task = check.mapping("canvas", row.get("canvas")) or row["task"]
    valid = validate(context, row["name"], task, recurrence)
    if row.get("owed_after"):
        since = min(read_instant(row["owed_after"], context.zone), context.clock.now())
        return valid._replace(entry=valid.entry.stored_since(since))
    return valid


@lru_cache(maxsize=1024, typed=True)
def _shared_policy(**keywords: Any) -> Policy:
    """Most rows of a large file have the same few keywords, which are then checked only once."""
    return check.amended(USUAL_POLICY, keywords)


def _value(row: Row, key: str) -> Any:
    """Accept a list or a dict that is JSON inside a text, as django-celery-beat keeps them."""
    value = row.get(key)
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{", "("))):
        return value
    try:
        return json.loads(value, object_pairs_hook=json_object)
    except (ValueError, RecursionError):
        example = '[42, "a"]' if key == "args" else '{"a": 42}'
        raise InvalidSchedule(
            f'"{key}" is the text {shown(value)}, which is not JSON: '
            f"write it like {example}, with no quotes around it"
        ) from None


class _Spool:
    """Checked rows, kept on disk until the last one has passed. There may be millions."""

    def __init__(self) -> None:
        # Without a path, SQLite uses a private temporary file once its cache is full.
        self._db = sqlite3.connect("")
        self._db.execute("PRAGMA cache_size = -32000")  # In KB.
        self._db.execute("CREATE TABLE rows (name UNIQUE, number, body, since)")

    def close(self) -> None:
        self._db.close()

    def add(self, name: str, number: int, body: str | None, since: int = 0) -> None:
        """Keep a row, or without a body only its name. Raise if another row has that name."""
        row = name, number, body, since
        if not self._db.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?)", row).rowcount:
            [(first,)] = self._db.execute("SELECT number FROM rows WHERE name = ?", [name])
            raise InvalidSchedule(f"row {first} has the same name: keep one of them")

    def has(self, name: str) -> bool:
        return any(self._db.execute("SELECT 1 FROM rows WHERE name = ?", [name]))

    def rows(self) -> Iterator[tuple[str, str, int]]:
        return self._db.execute("SELECT name, body, since FROM rows WHERE body IS NOT NULL")

"""Importing a document. Every row is checked, and spooled to disk, before the first is written."""

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from io import BytesIO
from typing import Any, BinaryIO, TypeVar

from anchorbeat.control.context import ControlContext
from anchorbeat.control.edit import edits, pausing
from anchorbeat.control.edit.edits import ROWS_AT_ONCE, Progressed
from anchorbeat.control.edit.upsert import upsert
from anchorbeat.control.edit.validation import ValidEntry, validate
from anchorbeat.control.read.checks import no_such_task
from anchorbeat.control.read.snapshots import definitions
from anchorbeat.control.transfer.document import (
    PAYLOAD,
    Document,
    Row,
    Section,
    json_object,
    read_sections,
)
from anchorbeat.control.views import Effect, Imported
from anchorbeat.declare import keywords as check
from anchorbeat.declare.recurrence import checked_recurrence
from anchorbeat.declare.stored import has_definition, load_entry, stamped
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model import canvas
from anchorbeat.model.entry import USUAL_POLICY, Entry, Policy
from anchorbeat.model.message import describe_error
from anchorbeat.model.pause import Pause
from anchorbeat.model.stdlib import batches, sized_batches
from anchorbeat.store.tables import ENTRIES
from anchorbeat.triggers import duration, rule_from_json
from anchorbeat.triggers.datetimes import read_end, read_instant

Source = Document | BinaryIO | bytes | str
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
    with closing(_Spool()) as spool:
        job = _Import(context, spool, prefix or "", dry_run, progress)
        if "entries" not in job.read(_sections(source)) and prefix is not None:
            raise InvalidSchedule(
                f'The file has no "entries", so sync would remove all under {shown(prefix)}. '
                'If that is meant, write "entries": [].'
            )
        # Pauses go first, so that no run slips out between the two.
        paused, effects, removed = job.write_pauses(), job.write_entries(), 0
        if prefix is not None:
            spared = partial(spool.has, "entries")
            removed = edits.remove_many(context, prefix, is_spared=spared, dry_run=dry_run)
    warnings = (*(source.left_out if isinstance(source, Document) else ()), *job.warnings)
    counts = effects["added"], effects["updated"], effects["unchanged"]
    return Imported(*counts, paused, warnings, removed, effects["expired"])


class _Import:
    def __init__(
        self,
        context: ControlContext,
        spool: "_Spool",
        prefix: str,
        dry_run: bool,
        progress: Progressed,
    ) -> None:
        self._context, self._spool, self._prefix = context, spool, prefix
        self._dry_run, self._progress = dry_run, progress
        self._tasks: Container[str] = ()
        self.warnings: list[str] = []
        # For each task that this app lacks, how many entries have it, and the first of them.
        self._unknown, self._first_user = Counter[str](), dict[str, str]()

    def read(self, sections: Iterable[Section]) -> set[str]:
        """Check every row and set it aside. Return the keys that the document has."""
        context, timezone, has_entries, keys = self._context, None, False, set()
        context.checked_format(may_upgrade=not self._dry_run)
        for key, value in sections:
            keys.add(key)
            if key == "entries":
                for some in edits.in_batches(self._each(key, value, self._read_entry)):
                    edits.refuse_names_in_code(context, some)
                    has_entries = True
                    self._progress(len(some))
            elif key == "pauses":
                for _ in self._each(key, value, self._read_pause):
                    pass
            else:
                timezone = value
        self.warnings += self._unknown_tasks()
        if has_entries and timezone not in (None, str(context.zone)):
            self.warnings.append(
                f"The entries come from an app in {timezone}, and this one is in "
                f"{context.zone}. Those whose triggers name no zone follow this app's."
            )
        return keys

    def write_pauses(self) -> int:
        context, paused = self._context, 0
        for some in batches(self._spool.rows("pauses"), ROWS_AT_ONCE):
            pauses = {name: Pause(*json.loads(body)) for name, body in some}
            others = [name for name in pauses if not self._spool.has("entries", name)]
            found = {entry.name for entry, _ in definitions(context, others)}
            for name in (name for name in others if name not in found):
                self._warn(f"No entry is named {shown(name)}. Its pause applies once there is one.")
            paused += pausing.pause_all(context, pauses, dry_run=self._dry_run)
        return paused

    def write_entries(self) -> Counter[Effect]:
        context, total = self._context, Counter[Effect]()
        entries = (
            ValidEntry(load_entry(name, text, context.zone), _without_stamp(text))
            for name, text in self._changed_rows(total)
        )
        for some in edits.in_batches(entries):
            effects = context.transact(partial(upsert, context, some), dry_run=self._dry_run)
            for valid, effect in zip(some, effects, strict=True):
                if effect == "expired":
                    self._warn(f"Entry {shown(valid.entry.name)} is left out: {EXPIRED}")
            total.update(effects)
            self._progress(len(some))
        return total

    def _changed_rows(self, total: Counter[Effect]) -> Iterator[tuple[str, str]]:
        """Yield the checked rows that differ from the store, and count the others as unchanged.

        A file that is imported on every deploy has mostly not changed. Comparing the texts spares
        building each of those entries a second time.
        """
        rows = ((row, len(row[1])) for row in self._spool.rows("entries"))
        for some in sized_batches(rows, ROWS_AT_ONCE, edits.BYTES_AT_ONCE):
            stored = self._context.repository.get_many(ENTRIES, [name for name, _ in some])
            changed = [row for row in some if not _is_same(row[1], stored.get(row[0], ""))]
            total["unchanged"] += len(some) - len(changed)
            self._progress(len(some) - len(changed))
            yield from changed

    def _each(
        self, section: str, rows: Iterable[Row], read: Callable[[Row, int], T]
    ) -> Iterator[T]:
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

    def _read_entry(self, row: Row, number: int) -> ValidEntry:
        if number == 1:
            self._context.app.loader.import_default_modules()  # Rows are checked against tasks.
            self._tasks = self._context.app.tasks
        edits.refuse_outside(self._prefix, row["name"])
        valid = validate_row(self._context, row)
        entry = valid.entry
        self._keep("entries", entry.name, number, stamped(valid.dumped, entry.since))
        if entry.policy.renamed_from:
            self._keep("entries", entry.policy.renamed_from, number, None)
        self._note_tasks(entry)
        return valid

    def _read_pause(self, row: Row, number: int) -> None:
        check.refuse_unknown(row, {"name", "at", "note", "until", "by"})
        zone, now = self._context.zone, self._context.clock.now()
        at = read_instant(row["at"], zone) if row.get("at") else now
        until = read_end(row["until"], zone) if row.get("until") else None
        note, by = (pausing.checked_note(row.get(key) or "") for key in ("note", "by"))
        pause = Pause(at, note, until, by=by)
        body = json.dumps(pause) if pause.is_in_force(now) else None
        self._keep("pauses", row["name"], number, body)

    def _keep(self, section: str, name: str, number: int, body: str | None) -> None:
        if (first := self._spool.add(section, name, number, body)) != number:
            raise InvalidSchedule(f"row {first} has the same name: keep one of them")

    def _note_tasks(self, entry: Entry) -> None:
        steps = canvas.inputs(entry.canvas, entry.args) if entry.canvas else ()
        for task in {step["task"] for step, _ in steps} or {entry.task}:
            if task not in self._tasks:
                self._unknown[task] += 1
                self._first_user.setdefault(task, entry.name)

    def _unknown_tasks(self) -> Iterator[str]:
        """These are imported all the same, since another app's workers may have them."""
        for task, users in sorted(self._unknown.items()):
            more = f" and {users - 1:,} more" if users > 1 else ""
            remedy = "It runs only if another app has that task."
            problem = no_such_task(self._context.app, task, remedy)
            yield f"Entry {shown(self._first_user[task])}{more}: {problem}"

    def _warn(self, text: str) -> None:
        if len(self.warnings) <= _MOST_NAMED:
            is_last = len(self.warnings) == _MOST_NAMED
            self.warnings.append("There are more warnings than these." if is_last else text)


def _without_stamp(text: str) -> str:
    return f"[{text.partition(',')[2]}"


def _is_same(text: str, stored: str) -> bool:
    """A row with a `since` of its own brings a last run, which only `upsert` can judge."""
    return text.startswith("[0,") and has_definition(stored, _without_stamp(text))


def _sections(source: Source) -> Iterable[Section]:
    if isinstance(source, Document):
        return [(key, getattr(source, key)) for key in ("timezone", "entries", "pauses")]
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    return read_sections(BytesIO(data) if isinstance(data, bytes) else data)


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
        self._db.execute("CREATE TABLE rows (section, name, number, body, UNIQUE (section, name))")

    def close(self) -> None:
        self._db.close()

    def add(self, section: str, name: str, number: int, body: str | None) -> int:
        """Keep a row unless its name is taken, and return the number of the row that has it."""
        row = section, name.encode(), number, body
        if self._db.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?)", row).rowcount:
            return number
        return int(self._find(section, name)[0])

    def has(self, section: str, name: str) -> bool:
        return self._find(section, name) is not None

    def rows(self, section: str) -> Iterator[tuple[str, str]]:
        query = "SELECT name, body FROM rows WHERE section = ? AND body IS NOT NULL"
        return ((name.decode(), body) for name, body in self._db.execute(query, [section]))

    def _find(self, section: str, name: str) -> Any:
        query = "SELECT number FROM rows WHERE section = ? AND name = ?"
        return self._db.execute(query, [section, name.encode()]).fetchone()

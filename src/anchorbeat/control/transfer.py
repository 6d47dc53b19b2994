"""Stored entries and pauses as a document: plain rows that people can read and edit.

`read_document` turns a file into a `Document`. A reader for another scheduler's state only has to
make one too, and `import_document` does the rest.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from anchorbeat.control import edits, imported_one_offs
from anchorbeat.control.context import ControlContext, Damaged, in_force, suggestion
from anchorbeat.control.listing import keywords
from anchorbeat.control.validation import ValidEntry, validate
from anchorbeat.control.views import Imported
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.integration.declare import Recurrence
from anchorbeat.integration.declare import keywords as check
from anchorbeat.integration.declare.stored import JSONEncoder, decode, object_hook
from anchorbeat.model import canvas
from anchorbeat.model.entry import Policy
from anchorbeat.model.message import describe_error
from anchorbeat.model.records import ENTRIES, FORMAT, PAUSES, Pause, check_format
from anchorbeat.triggers import duration, rule_from_json
from anchorbeat.triggers.clocks.datetimes import read_instant
from anchorbeat.triggers.instants import to_datetime

Row = Mapping[str, Any]
T = TypeVar("T")

_encode = JSONEncoder().encode

_PAYLOAD = ("args", "kwargs", "options", "canvas")
_ENTRY_KEYS = {"name", "task", "trigger", "deadline", "owed_after", *_PAYLOAD, *check.POLICY}


@dataclass(frozen=True)
class Document:
    entries: Sequence[Row] = ()
    pauses: Sequence[Row] = ()
    # The zone of the triggers that name none.
    timezone: str | None = None
    # What could not be carried over, and why.
    left_out: Sequence[str] = ()

    def dumps(self) -> str:
        """Return JSON with one row to a line, for grep and diff."""

        def lines(rows: Sequence[Row]) -> str:
            listed = ",\n".join(f"    {_encode(row)}" for row in rows)
            return f"[\n{listed}\n  ]" if rows else "[]"

        return (
            f'{{\n  "anchorbeat": {FORMAT},\n  "timezone": {json.dumps(self.timezone)},\n'
            f'  "entries": {lines(self.entries)},\n  "pauses": {lines(self.pauses)}\n}}\n'
        )


def export_document(context: ControlContext) -> Document:
    context.repository.checked_format()
    entries, left_out = [], []
    for name, text in context.repository.rows(ENTRIES):
        entry = context.load(name, text)
        if isinstance(entry, Damaged):
            left_out.append(f"Entry {shown(name)} is left out, as {entry.problem}")
            continue
        stored = decode(text)
        parts = {key: stored[key] for key in ("task", "trigger", *_PAYLOAD) if key in stored}
        entries.append({"name": name, **parts, **keywords(entry.policy)})
    pauses = [
        {"name": name, "at": to_datetime(pause.at).isoformat(), "note": pause.note}
        for name, text in context.repository.rows(PAUSES)
        if (pause := in_force(text))
    ]
    return Document(entries, pauses, str(context.zone), left_out)


def read_document(content: bytes | str) -> Document:
    try:
        raw = content.encode() if isinstance(content, str) else content
        data = json.loads(raw, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        raise InvalidSchedule(f"The file is not valid JSON: {error}") from None
    if not isinstance(data, dict) or "anchorbeat" not in data:
        raise InvalidSchedule('The file is not an export: it lacks the key "anchorbeat"')
    if type(data["anchorbeat"]) is not int:
        raise InvalidSchedule(f'"anchorbeat" is {shown(data["anchorbeat"])}: write {FORMAT}')
    check_format(data["anchorbeat"])
    check.refuse_unknown(data, {"anchorbeat", "timezone", "entries", "pauses"})
    for key in ("entries", "pauses"):
        if not isinstance(data.setdefault(key, []), list):
            raise InvalidSchedule(f'"{key}" is {shown(data[key])}: use a list of rows')
    return Document(data["entries"], data["pauses"], data.get("timezone"))


def import_document(context: ControlContext, document: Document, dry_run: bool) -> Imported:
    if document.entries:
        context.app.loader.import_default_modules()  # The rows are checked against the tasks.
    entries = list(_each(context, "entries", document.entries, validate_row))
    pauses = dict(_each(context, "pauses", document.pauses, _pause))
    edits.refuse_taken_names(context, entries)
    spent = imported_one_offs.spent(context, [each.entry for each in entries])
    entries = [each for each in entries if each.entry.name not in spent]
    warnings = [
        *document.left_out,
        *(f"Entry {shown(name)} is left out: {imported_one_offs.REASON}" for name in sorted(spent)),
        *_unknown_tasks(context, entries),
        *_warnings(context, document, entries, pauses),
    ]
    # Pauses go first, so that no run slips out between the two.
    paused = edits.pause_all(context, pauses, dry_run=dry_run)
    effects = Counter(edits.add(context, entries, dry_run=dry_run))
    if not dry_run:
        imported_one_offs.remember(context, [each.entry for each in entries])
    return Imported(
        effects["added"], effects["updated"], effects["unchanged"], paused, tuple(warnings)
    )


def _object(pairs: list[tuple[str, Any]]) -> Any:
    if len(mapping := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {shown(key)} is given twice in {shown(mapping)}")
    try:
        return object_hook(mapping)
    except (ValueError, TypeError, AttributeError, ArithmeticError):
        return mapping  # It is refused later, when its row is known.


def _each(
    context: ControlContext,
    section: str,
    rows: Sequence[Row],
    read: Callable[[ControlContext, Row], T],
) -> Iterator[T]:
    numbers: dict[str, int] = {}
    for number, row in enumerate(rows, 1):
        try:
            if not isinstance(row, Mapping) or "name" not in row:
                raise InvalidSchedule(f'{shown(row)} is not an object with a "name"')
            if (first := numbers.setdefault(check.entry_name(row["name"]), number)) != number:
                raise InvalidSchedule(f"row {first} has the same name: keep one of them")
            yield read(context, row)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            cause = str(error) if isinstance(error, InvalidSchedule) else describe_error(error)
            name = shown(row["name"]) if isinstance(row, Mapping) and "name" in row else ""
            label = f" ({name})" if name else ""
            cause = cause.removeprefix(f"Entry {name}: ")
            raise InvalidSchedule(f'Row {number} of "{section}"{label}: {cause}') from None


def validate_row(context: ControlContext, row: Row) -> ValidEntry:
    check.refuse_unknown(row, _ENTRY_KEYS)
    for key in ("task", "trigger"):
        if not row.get(key):
            raise InvalidSchedule(f'it has no "{key}"')
    policy = check.amended(Policy(), row)
    if "deadline" in row:
        policy = replace(policy, starting_deadline=duration(row["deadline"], "deadline"))
    recurrence = Recurrence(
        rule_from_json(row["trigger"]),
        policy,
        args=check.arguments(_value(row, "args")),
        kwargs=check.mapping("kwargs", _value(row, "kwargs")),
        options=check.sending_options(_value(row, "options")),
    )
    task = check.mapping("canvas", row.get("canvas")) or row["task"]
    valid = validate(context, row["name"], task, recurrence)
    if row.get("owed_after"):
        since = min(read_instant(row["owed_after"], context.zone), context.clock.now())
        return valid._replace(entry=valid.entry.owed_from(since))
    return valid


def _value(row: Row, key: str) -> Any:
    """Accept a list or a dict that is JSON inside a text, as django-celery-beat keeps them."""
    value = row.get(key)
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{", "("))):
        return value
    try:
        return json.loads(value, object_pairs_hook=_object)
    except (ValueError, RecursionError):
        example = '[42, "a"]' if key == "args" else '{"a": 42}'
        raise InvalidSchedule(
            f'"{key}" is the text {shown(value)}, which is not JSON: '
            f"write it like {example}, with no quotes around it"
        ) from None


def _pause(context: ControlContext, row: Row) -> tuple[str, Pause]:
    check.refuse_unknown(row, {"name", "at", "note"})
    at = read_instant(row["at"], context.zone) if row.get("at") else context.clock.now()
    return row["name"], Pause(at, edits.checked_note(row.get("note") or ""))


def _unknown_tasks(context: ControlContext, entries: Sequence[ValidEntry]) -> Iterator[str]:
    """These are imported all the same, since another app's workers may have them."""
    users: dict[str, list[str]] = {}
    for entry, _ in entries:
        steps = canvas.inputs(entry.canvas, entry.args) if entry.canvas else ()
        for task in {step["task"] for step, _ in steps} or {entry.task}:
            if task not in context.app.tasks:
                users.setdefault(task, []).append(entry.name)
    own = [task for task in context.app.tasks if not task.startswith("celery.")]
    for task, (first, *others) in sorted(users.items()):
        more = f" and {len(others):,} more" if others else ""
        yield (
            f"Entry {shown(first)}{more}: no task is named {shown(task)}."
            f"{suggestion(task, own) or ' It runs only if another app has that task.'}"
        )


def _warnings(
    context: ControlContext,
    document: Document,
    entries: Sequence[ValidEntry],
    pauses: Mapping[str, Pause],
) -> Iterator[str]:
    if entries and document.timezone not in (None, str(context.zone)):
        yield (
            f"The entries come from an app in {document.timezone}, and this one is in "
            f"{context.zone}. Those whose triggers name no zone follow this app's."
        )
    others = sorted(pauses.keys() - {each.entry.name for each in entries})
    for name, entry in zip(others, context.find_all(others), strict=True):
        if entry is None:
            yield f"No entry is named {shown(name)}. Its pause applies once there is one."

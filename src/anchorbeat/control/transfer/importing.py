"""Importing a document. Every row is checked before the first is written.

A file may have millions of entries, so the checked ones wait in a temporary file. Only their names
stay in memory, and their triggers, which many entries share and which are slow to make again.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from tempfile import TemporaryFile
from typing import Any

from anchorbeat.control.context import PAGE, ControlContext
from anchorbeat.control.edit import edits, pausing
from anchorbeat.control.edit.edits import Progressed
from anchorbeat.control.edit.upsert import upsert
from anchorbeat.control.edit.validation import ValidEntry, validate
from anchorbeat.control.formatting import some_of
from anchorbeat.control.read.checks import no_such_task
from anchorbeat.control.read.entry_views import steps_of
from anchorbeat.control.transfer.document import (
    PAYLOAD,
    Document,
    Row,
    Source,
    read_sections,
)
from anchorbeat.control.views import Effect, Imported
from anchorbeat.declare import keywords as check
from anchorbeat.declare.recurrence import checked_recurrence
from anchorbeat.declare.stored import has_definition, load_entry, stamped
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import USUAL_POLICY, Policy
from anchorbeat.model.message import describe_error
from anchorbeat.model.pause import Pause, with_pause
from anchorbeat.model.stdlib import T, batches
from anchorbeat.store.tables import ENTRIES
from anchorbeat.triggers import duration, rule_from_json
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.datetimes import read_end, read_instant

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


class Import:
    """With a prefix, all entries must be under it, and the other stored ones there are removed."""

    def __init__(self, context: ControlContext, prefix: str | None, *, dry_run: bool) -> None:
        self._context, self._prefix, self._dry_run = context, prefix, dry_run
        # For "entries" and "pauses": the number of the row that has each name.
        self._numbers = defaultdict[str, dict[str, int]](dict)
        # The names of the entries that have each task.
        self._users = defaultdict[str, list[str]](list)
        # The triggers of the entries that have been checked and not yet written, by name.
        self._triggers: dict[str, Trigger] = {}
        self._warnings: list[str] = []

    def run(self, source: Source, progress: Progressed) -> Imported:
        context, prefix, dry_run = self._context, self._prefix, self._dry_run
        context.checked_format(may_upgrade=not dry_run)
        effects, sections, pauses = Counter[Effect](), {}, {}
        with TemporaryFile("w+") as spool:  # Each of its lines is a batch.
            for key, value in read_sections(source):
                sections[key] = value
                if key == "entries":
                    for batch in edits.checked_batches(
                        context, self._each(key, value, self._entry)
                    ):
                        rows = [(each.entry.name, each.dumped, each.entry.since) for each in batch]
                        print(json.dumps(rows), file=spool)
                        progress(len(batch))
                elif key == "pauses":
                    pauses = dict(self._each(key, value, self._pause))
            self._check_whole(sections)
            # Pauses go first, so that no entry has a run between its own write and its pause's.
            paused = self._store_pauses(pauses)
            spool.seek(0)
            for stored in map(self._store_batch, map(json.loads, spool)):
                effects.update(stored)
                progress(len(stored))
        if prefix is not None:
            effects["removed"] = edits.remove_many(
                context, prefix, self._numbers["entries"], dry_run=dry_run
            )
        if len(self._warnings) > _MOST_NAMED:
            self._warnings[_MOST_NAMED:] = ["There are more warnings than these."]
        warnings = (*(source.left_out if isinstance(source, Document) else ()), *self._warnings)
        counts = effects["added"], effects["updated"], effects["unchanged"]
        return Imported(*counts, paused, warnings, effects["removed"], effects["expired"])

    def _each(self, section: str, rows: Iterable[Row], read: Callable[[Row], T]) -> Iterator[T]:
        """Yield what `read` makes of each row. If it raises, say which row that was."""
        numbers = self._numbers[section]
        for number, row in enumerate(rows, 1):
            if not isinstance(row, dict | Mapping) or "name" not in row:
                raise InvalidSchedule(
                    f'Row {number} of "{section}": {shown(row)} is not an object with a "name"'
                )
            try:
                result = read(row)
                # No other row may have the entry's earlier name either.
                for name in filter(None, (row["name"], row.get("renamed_from"))):
                    if (first := numbers.setdefault(name, number)) != number:
                        raise InvalidSchedule(f"row {first} has the same name: keep one of them")
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
                cause = problem_of(row["name"], error)
                raise InvalidSchedule(
                    f'Row {number} of "{section}" ({shown(row["name"])}): {cause}'
                ) from None
            yield result

    def _entry(self, row: Row) -> ValidEntry:
        if not self._users:  # At the first entry, since arguments are checked against tasks.
            self._context.app.loader.import_default_modules()
        valid = validate_row(self._context, row)
        edits.refuse_outside(self._prefix, row["name"])
        self._triggers[row["name"]] = valid.entry.trigger
        for task in {*steps_of(valid.entry)} or {valid.entry.task}:
            self._users[task].append(row["name"])
        return valid

    def _pause(self, row: Row) -> tuple[str, Pause]:
        check.refuse_unknown(row, {"name", "at", "note", "until", "by"})
        zone = self._context.zone
        at = read_instant(row["at"], zone) if row.get("at") else self._context.clock.now()
        until = read_end(row["until"], zone) if row.get("until") else None
        note, by = (pausing.checked_note(row.get(key) or "") for key in ("note", "by"))
        return check.entry_name(row["name"]), Pause(at, note, until, by=by)

    def _check_whole(self, sections: Mapping[str, Any]) -> None:
        app, zone = self._context.app, self._context.zone
        if self._prefix is not None and "entries" not in sections:
            raise InvalidSchedule(
                f'The file has no "entries", so sync would remove all under {shown(self._prefix)}. '
                'If that is meant, write "entries": [].'
            )
        if self._users and sections.get("timezone") not in (None, str(zone)):
            self._warnings.append(
                f"The entries come from an app in {sections['timezone']}, and this one is in "
                f"{zone}. Those whose triggers name no zone follow this app's."
            )
        # An entry with an unknown task is imported all the same, as another app may have that task.
        for task in sorted(self._users.keys() - app.tasks.keys()):
            problem = no_such_task(app, task, "It runs only if another app has that task.")
            names = self._users[task]
            self._warnings.append(f"Entry {some_of(names[:1], len(names))}: {problem}")

    def _store_pauses(self, pauses: Mapping[str, Pause]) -> int:
        """Pause names that need not exist yet, and return how many were not paused before."""
        context, now, paused = self._context, self._context.now(), 0
        amends = {n: partial(with_pause, p, now) for n, p in pauses.items() if p.is_in_force(now)}
        for some in batches(amends.items(), PAGE):
            job = partial(pausing.amend_pauses, context, dict(some), must_exist=False)
            paused += len(context.transact(job, dry_run=self._dry_run))
        others = amends.keys() - self._numbers["entries"].keys()
        for name in sorted(others - context.existing(others)):
            self._warnings.append(
                f"No entry is named {shown(name)}. Its pause applies once there is one."
            )
        return paused

    def _store_batch(self, rows: list[tuple[str, str, int]]) -> list[Effect]:
        """Write entries that have been checked. Each comes as its name, its row and its `since`."""
        context, zone = self._context, self._context.zone
        triggers = {name: self._triggers.pop(name) for name, _, _ in rows}
        # Making an entry of a row again is slow, and is needless if the store has that very row.
        stored = context.repository.get_many(ENTRIES, list(triggers))
        changed = [
            ValidEntry(load_entry(name, stamped(dumped, since), zone, triggers[name]), dumped)
            for name, dumped, since in rows
            if since or not has_definition(stored.get(name, ""), dumped)
        ]
        effects = context.transact(partial(upsert, context, changed), dry_run=self._dry_run)
        self._warnings += [
            f"Entry {shown(valid.entry.name)} is left out: {EXPIRED}"
            for valid, effect in zip(changed, effects, strict=True)
            if effect == "expired"
        ]
        return effects + ["unchanged"] * (len(rows) - len(changed))


def problem_of(name: str, error: Exception) -> str:
    """Say why an entry cannot be read. Another scheduler's code may raise anything."""
    if isinstance(error, InvalidSchedule):
        return str(error).removeprefix(f"Entry {shown(name)}: ")
    return f"it cannot be read ({describe_error(error)})"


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
        internal["starting_deadline"] = duration(row["starting_deadline"], "starting_deadline")
    policy = replace(policy, **internal) if internal else policy
    payload = row.get("args"), row.get("kwargs"), row.get("options")
    recurrence = checked_recurrence(rule_from_json(row["trigger"]), policy, None, *payload)
    task = check.mapping("canvas", row.get("canvas")) or row["task"]
    valid = validate(context, row["name"], task, recurrence)
    if row.get("owed_after"):
        since = min(read_instant(row["owed_after"], context.zone), context.clock.now())
        return valid._replace(entry=replace(valid.entry, since=since))
    return valid


@lru_cache(maxsize=1024, typed=True)
def _shared_policy(**keywords: Any) -> Policy:
    """Most rows of a large file have the same few keywords, which are then checked only once."""
    return check.amended(USUAL_POLICY, keywords)

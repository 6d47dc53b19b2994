"""Another scheduler's entries, read into a document that `import` takes.

Each scheduler has a module beside this one, whose `read` returns a `Source`. The source is only
ever read. This module turns its entries into rows, and tells the user what it leaves out and why.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from celery import schedules

from anchorbeat.control.context import ControlContext
from anchorbeat.control.edit.upsert import upsert
from anchorbeat.control.read.entry_views import keywords
from anchorbeat.control.transfer.document import Document
from anchorbeat.control.transfer.importing import EXPIRED, validate_row
from anchorbeat.declare import as_recurrence
from anchorbeat.declare.keywords import RESERVED_OPTIONS
from anchorbeat.errors import InvalidSchedule, InvalidSetting, shown
from anchorbeat.model.entry import BACKEND_CLEANUP
from anchorbeat.model.message import describe_error
from anchorbeat.store.tables import ENTRIES, PROGRESS
from anchorbeat.triggers import at_rule, rule_from_json
from anchorbeat.triggers.instants import to_datetime, to_instant
from anchorbeat.triggers.zones import zone_name

SCHEDULERS = ("redbeat", "django-celery-beat")


@dataclass(frozen=True)
class Definition:
    """One entry of another scheduler, in terms that all of them share."""

    task: str
    # One of Celery's schedules, or a recurrence.
    schedule: Any
    args: Any
    kwargs: Any
    options: Mapping[str, Any]
    # The last run, or the moment from which the source counts while there has been none.
    counted_from: datetime | None = None
    tz: str | None = None
    start: datetime | None = None
    until: datetime | None = None
    one_off: bool = False
    description: str = ""


class Foreign(NamedTuple):
    name: str
    enabled: bool
    # Reading is put off until this is called, so that one bad entry does not spoil the others.
    define: Callable[[], Definition]


class Source(NamedTuple):
    scheduler: str
    location: str
    entries: Sequence[Foreign]


class Finished(Exception):
    """The entry will not run again, so not even its pause is worth keeping."""


class _Sent(Finished):
    """A one-off that an earlier import brought, and that has been sent since."""


def read_scheduler(context: ControlContext, scheduler: str, url: str | None) -> Document:
    if scheduler not in SCHEDULERS:
        raise InvalidSetting(f"{shown(scheduler)} cannot be read: use {' or '.join(SCHEDULERS)}")
    # Reading the code's entries comes first, since that also sets Django up.
    declared = context.declared
    try:
        reader = import_module(f"{__package__}.{scheduler.replace('-', '_')}")
        source: Source = reader.read(context.app, url)
    except ModuleNotFoundError as error:
        raise InvalidSetting(
            f"Reading from {scheduler} needs that package, and {error.name} is missing: "
            "keep it installed until the import is done."
        ) from None
    # The source may know an entry of the code by its earlier name, as it does one whose generated
    # name has masked arguments. If it has both names, the present one counts.
    heirs = {old: name for name, each in declared.items() if (old := each.policy.renamed_from)}
    found = sorted(source.entries, key=lambda entry: entry.name not in heirs)
    by_name = {heirs.get(entry.name, entry.name): entry for entry in found}
    source = source._replace(entries=[each._replace(name=name) for name, each in by_name.items()])
    return _as_document(context, source, {*declared, *context.in_code(list(by_name))})


def problem_of(name: str, error: Exception) -> str:
    """Say why an entry cannot be converted. The source's own code may raise anything."""
    if isinstance(error, InvalidSchedule):
        return str(error).removeprefix(f"Entry {shown(name)}: ")
    return f"it cannot be read ({describe_error(error)})"


def _as_document(context: ControlContext, source: Source, in_code: Collection[str]) -> Document:
    rows, pauses, left_out, left_to_code, overdue, behind = [], [], [], [], [], []
    for entry in sorted(source.entries, key=lambda entry: entry.name):
        is_paused, problem = not entry.enabled, ""
        try:
            if entry.name in in_code:
                left_to_code.append(entry.name)
            elif entry.name == BACKEND_CLEANUP:
                raise Finished("it is added by itself wherever results need cleaning")
            else:
                row = as_row(context, entry.name, entry.define(), is_paused=is_paused)
                valid, now = validate_row(context, row), context.clock.now()
                ours = valid.entry
                first = ours.trigger.after(ours.since or now)
                if first is None:
                    if is_paused or not ours.trigger.once:
                        raise Finished
                    [effect] = context.transact(partial(upsert, context, [valid]), dry_run=True)
                    if effect == "expired":
                        raise Finished(EXPIRED)
                    progress = context.repository.get(PROGRESS, entry.name)
                    if effect == "unchanged" and progress and progress.call:
                        raise _Sent("it was imported before, and has since been sent")
                    overdue.append(entry.name)  # The source would still send it.
                elif first <= now and not context.repository.get(ENTRIES, entry.name):
                    behind.append(entry.name)
                rows.append(row)
        except Finished as error:
            is_paused, problem = False, str(error) or "it has no run left"
            stored = context.repository.get(ENTRIES, entry.name)
            if stored and not isinstance(error, _Sent):
                problem += ". An entry of that name is stored here: remove it, or it will still run"
        except Exception as error:
            problem = problem_of(entry.name, error)
        if problem:
            left_out.append(f"Entry {shown(entry.name)} is left out: {problem}")
        if is_paused:
            pauses.append({"name": entry.name, "note": f"disabled in {source.scheduler}"})
    if not source.entries:
        left_out.append(f"{source.scheduler} has no entries in {source.location}")
    remarks = {
        "These are overdue, and the latest run of each will be sent at once": behind,
        "These one-offs are overdue, and will be sent at once": overdue,
        "These run as the code declares them": left_to_code,
    }
    left_out += [f"{text}: {', '.join(map(shown, of))}" for text, of in remarks.items() if of]
    return Document(rows, pauses, None, left_out)


def as_row(
    context: ControlContext, name: str, given: Definition, *, is_paused: bool
) -> dict[str, Any]:
    """Return a row of a document. A repeating schedule that runs once becomes a one-off."""
    now = context.clock.now()
    if given.until and to_instant(given.until) < now:
        raise Finished(f"it expired at {given.until:%Y-%m-%d %H:%M %Z}")
    recurrence = as_recurrence(given.schedule, context.app)
    timing = recurrence.rule.to_json()
    if "at" not in timing:
        timing |= _bounds(given, timing.get("tz"), context)
        if given.one_off:
            trigger = rule_from_json(timing).bind(name, context.zone)
            counted = min(to_instant(given.counted_from), now) if given.counted_from else now
            first = trigger.after(to_instant(given.start) - 1 if given.start else counted)
            if first is None:
                raise Finished
            timing = at_rule(to_datetime(first, trigger.zone)).to_json()
    return {
        "name": name,
        "task": given.task,
        "trigger": timing,
        "args": given.args,
        "kwargs": given.kwargs,
        **({"description": given.description} if given.description else {}),
        "options": {k: v for k, v in given.options.items() if k not in RESERVED_OPTIONS},
        **({} if "at" in timing else keywords(recurrence.policy) | {"catch_up": "latest"}),
        **({} if "at" in timing or is_paused else _debt(given, now)),
    }


def _debt(given: Definition, now: int) -> dict[str, str]:
    """Say from when runs are owed. The source would still send one that has come due since."""
    after = given.counted_from or (given.start and given.start - timedelta(microseconds=1))
    return {"owed_after": after.isoformat()} if after and to_instant(after) <= now else {}


def _bounds(given: Definition, zone: str | None, context: ControlContext) -> dict[str, str]:
    start = given.start
    if isinstance(given.schedule, schedules.schedule) and not given.schedule.relative:
        # An interval keeps its phase, so that its next run comes when it would have anyway.
        # A last run in the future, by a clock that is ahead, must not become the first run.
        counted = given.counted_from and min(given.counted_from, to_datetime(context.clock.now()))
        start = max(filter(None, [start, counted]), default=None)
    bounds = {key: at.isoformat() for key, at in (("start", start), ("until", given.until)) if at}
    # A trigger with a start and no zone would take the start's UTC offset for its zone.
    zone = given.tz or zone or (zone_name(context.zone) if start else None)
    return {**bounds, "tz": zone} if zone else bounds

"""What the other schedulers' entries have in common, and how they become rows of ours."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

from celery import schedules

from anchorbeat.control.context import ControlContext
from anchorbeat.control.edit.upsert import upsert
from anchorbeat.control.read.entry_views import keywords
from anchorbeat.control.transfer.document import Document, Row
from anchorbeat.control.transfer.importing import EXPIRED, validate_row
from anchorbeat.declare import as_recurrence
from anchorbeat.declare.keywords import NOTHING, RESERVED_OPTIONS
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import BACKEND_CLEANUP
from anchorbeat.model.message import describe_error
from anchorbeat.store.tables import ENTRIES, PROGRESS
from anchorbeat.triggers import at_rule, rule_from_json
from anchorbeat.triggers.instants import to_datetime, to_instant
from anchorbeat.triggers.zones import zone_name


@dataclass(frozen=True)
class Definition:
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


class Foreign(NamedTuple):
    name: str
    enabled: bool
    # Called for one entry at a time, so that a bad one costs only itself.
    define: Callable[[], Definition]


class Source(NamedTuple):
    scheduler: str
    location: str
    entries: Sequence[Foreign]
    # Something to tell the user -> the entries that it is true of.
    remarks: Mapping[str, Sequence[str]] = NOTHING


class Finished(Exception):
    """The entry will not run again, so not even its pause is worth keeping."""


class _Sent(Finished):
    """A one-off, which stays stored until its run has ended."""


def as_document(context: ControlContext, source: Source, in_code: Collection[str]) -> Document:
    rows, pauses, left_out, left_to_code, overdue, behind = [], [], [], [], [], []
    for entry in sorted(source.entries, key=lambda entry: entry.name):
        is_paused, problem = not entry.enabled, ""
        try:
            if entry.name in in_code:
                left_to_code.append(entry.name)
            elif entry.name == BACKEND_CLEANUP:
                raise Finished("it is added by itself wherever results need cleaning")
            else:
                row = _row(context, entry.name, entry.define(), is_paused=is_paused)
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
        except InvalidSchedule as error:
            problem = str(error).removeprefix(f"Entry {shown(entry.name)}: ")
        except Exception as error:  # The source's own code is reading whatever it was given.
            problem = f"it cannot be read ({describe_error(error)})"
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
        **source.remarks,
    }
    left_out += [f"{text}: {', '.join(map(shown, of))}" for text, of in remarks.items() if of]
    return Document(rows, pauses, None, left_out)


def _row(context: ControlContext, name: str, given: Definition, *, is_paused: bool) -> Row:
    now = context.clock.now()
    if given.until and to_instant(given.until) < now:
        raise Finished(f"it expired at {given.until:%Y-%m-%d %H:%M %Z}")
    recurrence = as_recurrence(given.schedule, context.app)
    timing = recurrence.rule.to_json()
    if "at" not in timing:
        timing |= _bounds(given, timing.get("tz"), context)
        if given.one_off:
            trigger = rule_from_json(timing).bind(name, context.zone)
            counted = to_instant(given.counted_from) if given.counted_from else now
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
        "options": {k: v for k, v in given.options.items() if k not in RESERVED_OPTIONS},
        **({} if "at" in timing else keywords(recurrence.policy) | {"catch_up": "latest"}),
        **({} if "at" in timing or is_paused else _debt(given, now)),
    }


def _debt(given: Definition, now: int) -> dict[str, str]:
    """The source would still send what has come due since its last run, or from its start on."""
    after = given.counted_from or (given.start and given.start - timedelta(microseconds=1))
    return {"owed_after": after.isoformat()} if after and to_instant(after) <= now else {}


def _bounds(given: Definition, zone: str | None, context: ControlContext) -> dict[str, str]:
    start = given.start
    if isinstance(given.schedule, schedules.schedule) and not given.schedule.relative:
        # An interval keeps its phase, so that its next run comes when it would have anyway.
        start = max(filter(None, [start, given.counted_from]), default=None)
    bounds = {key: at.isoformat() for key, at in (("start", start), ("until", given.until)) if at}
    # Left alone, a start's offset would become the zone.
    zone = given.tz or zone or (zone_name(context.zone) if start else None)
    return {**bounds, "tz": zone} if zone else bounds

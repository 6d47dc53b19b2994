"""Another scheduler's entries, read into a document that `import` takes.

Each scheduler has a module beside this one, whose `read` returns where it has looked and the
entries that it found there. It never writes. This module turns those entries into rows, and tells
the user what it leaves out and why.
"""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from celery import schedules

from anchorbeat.control.context import ControlContext
from anchorbeat.control.edit.upsert import upsert
from anchorbeat.control.read.entry_views import keywords
from anchorbeat.control.transfer.document import Document, Row
from anchorbeat.control.transfer.importing import EXPIRED, problem_of, validate_row
from anchorbeat.declare import read_schedule
from anchorbeat.declare.keywords import RESERVED_OPTIONS
from anchorbeat.errors import InvalidSchedule, InvalidSetting, shown
from anchorbeat.model.entry import BACKEND_CLEANUP
from anchorbeat.store.tables import ENTRIES, PROGRESS
from anchorbeat.triggers import at_rule, rule_from_json
from anchorbeat.triggers.instants import MICROSECOND, to_datetime, to_instant
from anchorbeat.triggers.zones import zone_name

# Each scheduler as the user names it, and as messages do.
SCHEDULERS = {"redbeat": "RedBeat", "django-celery-beat": "django-celery-beat"}


class Foreign(NamedTuple):
    name: str
    enabled: bool
    # Returns its row. That is put off, so that one bad entry does not spoil the others.
    convert: Callable[[], Row]


class Finished(Exception):
    """The entry will not run again, so not even its pause is worth keeping."""


def read_scheduler(context: ControlContext, scheduler: str, url: str | None) -> Document:
    location, entries = _read(context, scheduler, url)
    in_code, title = set(context.in_code(list(entries))), SCHEDULERS[scheduler]
    rows, pauses, remarks = [], [], defaultdict[str, list[str]](list)
    left_out = [] if entries else [f"{title} has no entries in {location}"]
    for name, entry in sorted(entries.items()):
        try:
            if name in in_code:
                remarks["These run as the code declares them"].append(name)
            elif name == BACKEND_CLEANUP:
                raise Finished("it is added by itself wherever results need cleaning")
            else:
                row = entry.convert()
                remarks[_remark_on(context, row, is_enabled=entry.enabled)].append(name)
                rows.append(row)
        except Finished as error:
            problem = str(error) or "it has no run left"
            if context.repository.get(ENTRIES, name):
                problem += ". An entry of that name is stored here: remove it, or it will still run"
            left_out.append(f"Entry {shown(name)} is left out: {problem}")
            continue
        except Exception as error:
            left_out.append(f"Entry {shown(name)} is left out: {problem_of(name, error)}")
        if not entry.enabled:
            pauses.append({"name": name, "note": f"disabled in {title}"})
    left_out += [
        f"{text}: {', '.join(map(shown, remarks[text]))}" for text in sorted(remarks) if text
    ]
    return Document(rows, pauses, None, left_out)


def _read(
    context: ControlContext, scheduler: str, url: str | None
) -> tuple[str, dict[str, Foreign]]:
    """Return where the other scheduler keeps its entries, and those by the names they have here."""
    if scheduler not in SCHEDULERS:
        raise InvalidSetting(f"{shown(scheduler)} cannot be read: use {' or '.join(SCHEDULERS)}")
    # The source may know an entry of the code by its earlier name, as it does one whose generated
    # name has masked arguments. Reading the code comes first, since that also sets Django up.
    declared = context.declared.items()
    heirs = {old: name for name, each in declared if (old := each.policy.renamed_from)}
    try:
        reader = import_module(f"{__package__}.{scheduler.replace('-', '_')}")
        location, entries = reader.read(context, url)
    except ModuleNotFoundError as error:
        raise InvalidSetting(
            f"Reading from {scheduler} needs that package, and {error.name} is missing: "
            "keep it installed until the import is done."
        ) from None
    # If the source has both names, the present one comes last, and so counts.
    entries.sort(key=lambda entry: entry.name not in heirs)
    return location, {heirs.get(entry.name, entry.name): entry for entry in entries}


def _remark_on(context: ControlContext, row: Row, *, is_enabled: bool) -> str:
    """Return what the user should know of a row, if anything. Raise to leave it out."""
    valid, now = validate_row(context, row), context.clock.now()
    entry = valid.entry
    if (first := entry.trigger.after(entry.since or now)) is not None:
        is_behind = first <= now and not context.repository.get(ENTRIES, entry.name)
        return (
            "These are overdue, and the latest run of each will be sent at once"
            if is_behind
            else ""
        )
    if not (is_enabled and entry.trigger.once):
        raise Finished
    # The source would still send a one-off whose time has passed.
    [effect] = context.transact(partial(upsert, context, [valid]), dry_run=True)
    if effect == "expired":
        raise Finished(EXPIRED)
    progress = context.repository.get(PROGRESS, entry.name)
    if effect == "unchanged" and progress and progress.call:
        raise InvalidSchedule("it was imported before, and has since been sent")
    return "These one-offs are overdue, and will be sent at once"


def as_row(
    context: ControlContext,
    call: Row,
    schedule: Any,
    *,
    is_enabled: bool,
    counted_from: datetime | None,
    tz: str | None = None,
    start: datetime | None = None,
    until: datetime | None = None,
    one_off: bool = False,
) -> dict[str, Any]:
    """Return the row of a document for another scheduler's entry.

    `call` has the row's name, task, arguments and options. `schedule` is one of Celery's, or a
    recurrence, and with `one_off` only its next run is kept. `counted_from` is the last run, or the
    moment from which the source counts while there has been none.
    """
    now = to_datetime(context.clock.now())
    if until and until < now:
        raise Finished(f"it expired at {until:%Y-%m-%d %H:%M %Z}")
    options = {key: value for key, value in call["options"].items() if key not in RESERVED_OPTIONS}
    recurrence = read_schedule(schedule, context.app)
    timing = recurrence.rule.to_json()
    row = {**call, "trigger": timing, "options": options}
    if "at" in timing:
        return row
    # A last run in the future, by a clock that is ahead, must not become the first run.
    last_run = counted_from and min(counted_from, now)
    # An interval keeps its phase, so that its next run comes when it would have anyway.
    keeps_phase = isinstance(schedule, schedules.schedule) and not schedule.relative
    begins = max(filter(None, [start, last_run]), default=None) if keeps_phase else start
    timing |= {key: at.isoformat() for key, at in (("start", begins), ("until", until)) if at}
    # A trigger with a start and no zone would take the start's UTC offset for its zone.
    if tz or begins:
        timing["tz"] = tz or timing.get("tz") or zone_name(context.zone)
    if one_off:
        trigger = rule_from_json(timing).bind(call["name"], context.zone)
        first = trigger.after(to_instant(start) - 1 if start else to_instant(last_run or now))
        if first is None:
            raise Finished
        return row | {"trigger": at_rule(to_datetime(first, trigger.zone)).to_json()}
    # The source would still send a run that has come due since it last looked.
    owed_after = counted_from or (start and start - MICROSECOND)
    if is_enabled and owed_after and owed_after <= now:
        row["owed_after"] = owed_after.isoformat()
    return row | keywords(recurrence.policy) | {"catch_up": "latest"}

"""An entry on its way into the store, and the refusal of whatever cannot be kept there."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta
from typing import Any, NamedTuple, Protocol

from dateutil.relativedelta import relativedelta

from anchorbeat.app.django import refuse_ambiguous
from anchorbeat.control.context import ControlContext, Damaged
from anchorbeat.declare import keywords as check
from anchorbeat.declare import make_entry, read_schedule
from anchorbeat.declare.handlers import noting_refusals
from anchorbeat.declare.mistakes import argument_problems
from anchorbeat.declare.recurrence import OwnTrigger, Recurrence, checked_recurrence
from anchorbeat.declare.stored import JSONEncoder, decode, dump_entry, read_row
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import Entry, is_lazy
from anchorbeat.store.codec import unusual
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.base import Rule
from anchorbeat.triggers.datetimes import read_instant
from anchorbeat.triggers.instants import SECOND
from anchorbeat.triggers.intervals import Interval
from anchorbeat.triggers.kinds import Repeating

# In bytes of JSON.
LARGEST_ENTRY = 256 * 1024
SHORTEST_INTERVAL = SECOND // 10
DEEPEST_NESTING = 50

_PAYLOAD = ("args", "kwargs", "options")
_FUNCTIONS = [name for name, row in check.KEYWORDS.items() if row.kind == "function"]


# These types only tell a type checker what `Schedule.add` accepts. Celery's classes have
# no types of their own.
class _Task(Protocol):
    @property
    def apply_async(self) -> Any: ...


class _TaskFunction(Protocol):
    """pyright sees the function under `@app.task`, and not the task that takes its place."""

    __name__: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class _CelerySchedule(Protocol):
    @property
    def is_due(self) -> Any: ...


TaskLike = str | _Task | _TaskFunction | Mapping[str, Any]
TriggerLike = (
    Recurrence | str | float | timedelta | relativedelta | date | OwnTrigger | _CelerySchedule
)


class ValidEntry(NamedTuple):
    entry: Entry
    dumped: str
    # True pauses it, False resumes it, and None leaves that as it is.
    paused: bool | None = None


@noting_refusals
def validate_all(
    context: ControlContext, entries: Iterable[Any], paused: bool | None = None
) -> list[ValidEntry]:
    valid = []
    for entry in entries:
        if not isinstance(entry, tuple | list) or len(entry) != 3:
            raise InvalidSchedule(f"{shown(entry)} is not an entry: give (name, task, trigger)")
        valid.append(validate(context, entry[0], entry[1], entry[2], paused))
    return valid


def validate(
    context: ControlContext, name: str, task: Any, trigger: Any, paused: bool | None = None
) -> ValidEntry:
    try:
        if paused not in (None, True, False):
            raise InvalidSchedule(f"paused={shown(paused)} is not valid: use True or False")
        recurrence = read_schedule(trigger, context.app)
        if recurrence.name not in (None, name):
            raise InvalidSchedule(f"its trigger says name={recurrence.name!r}: keep one name")
        entry = make_entry(name, task, recurrence, context.zone, stored=True)
        for keyword in _FUNCTIONS:
            if getattr(entry.policy, keyword):
                raise InvalidSchedule(
                    f"{keyword}= is a function, which cannot be stored: declare the entry in code"
                )
        dumped = _dumped(entry, recurrence.rule)
        _refuse_too_frequent(recurrence.rule)
        for problem in argument_problems(context.app, entry):
            raise InvalidSchedule(problem)
    except ValueError as error:  # Besides our own, Python's for an integer of too many digits.
        raise InvalidSchedule(f"Entry {shown(name)}: {error}") from None
    return ValidEntry(entry, dumped, paused)


def amended(
    context: ControlContext, name: str, text: str, changes: Mapping[str, Any]
) -> ValidEntry:
    """Return a stored entry with some of its parts changed, and the rest as they are."""
    old = context.load(name, text)
    if isinstance(old, Damaged):
        raise InvalidSchedule(f"Entry {shown(name)}: {old.problem}")
    try:
        known = {"task", "trigger", *_PAYLOAD, *check.KEYWORDS, *check.TIME}
        check.refuse_unknown(changes, known)
        task, when, policy = changes.get("task"), read_row(text)["trigger"], old.policy
        # A signature brings its own arguments.
        payload = {
            key: None if isinstance(task, Mapping) else getattr(old, key) for key in _PAYLOAD
        }
        if "trigger" in changes:
            given = read_schedule(changes["trigger"], context.app)
            new = given.rule.to_json()
            when = {**_lasting_bounds(context, old, when, new), **new}
            if given is changes["trigger"]:  # Celery's schedules bring defaults, but no keywords.
                named = (given.given & check.KEYWORDS.keys()) | unusual(given.policy).keys()
                policy = replace(policy, **{key: getattr(given.policy, key) for key in named})
            parts = {key: getattr(given, key) for key in _PAYLOAD}
            payload |= {key: value for key, value in parts.items() if value or key in given.given}
        when |= {key: changes[key] for key in check.TIME if key in changes}
        if not changes.get("tz"):
            refuse_ambiguous(changes.get("start"), changes.get("until"), zone=old.trigger.zone)
        payload |= {key: changes[key] for key in _PAYLOAD if key in changes}
        rule = rule_from_json({key: value for key, value in when.items() if value is not None})
        recurrence = checked_recurrence(rule, check.amended(policy, changes), **payload)
    except InvalidSchedule as error:
        raise InvalidSchedule(f"Entry {shown(name)}: {error}") from None
    return validate(context, name, (old.canvas or old.task) if task is None else task, recurrence)


def _lasting_bounds(
    context: ControlContext, old: Entry, when: Mapping[str, Any], new: Mapping[str, Any]
) -> dict[str, Any]:
    """Return what a new trigger keeps of the old: its zone, and whatever still keeps runs back.

    A start that has passed only anchors the old trigger's interval, so it goes with that.
    """
    kept = ["tz"] if "at" in new else ["tz", "until", "exclude"]
    start = when.get("start")
    if start and "at" not in new and read_instant(start, old.trigger.zone) > context.clock.now():
        kept.append("start")
    return {key: when.get(key) for key in kept}


def _dumped(entry: Entry, rule: Rule) -> str:
    for part in (*_PAYLOAD, "canvas"):
        if value := getattr(entry, part):
            _refuse_lossy(value if part == "args" else dict(value), part, 0)
    dumped = dump_entry(entry, rule)
    if len(dumped) > LARGEST_ENTRY:
        raise InvalidSchedule(
            f"it takes {len(dumped):,} bytes, and the limit is {LARGEST_ENTRY:,}: "
            "pass an id, and let the task fetch the data"
        )
    return dumped


def _refuse_lossy(value: Any, part: str, depth: int) -> None:
    """Raise for whatever would come back from JSON as something else."""
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return
    if depth > DEEPEST_NESTING:
        raise InvalidSchedule(f"{part} is nested more than {DEEPEST_NESTING} deep: flatten it")
    if isinstance(value, list | tuple):
        for item in value:
            _refuse_lossy(item, part, depth + 1)
    elif isinstance(value, dict):
        if value.keys() == {"__type__", "__value__"}:
            raise InvalidSchedule(
                f"{shown(value)} in {part} has keys that Celery reserves for its own types"
            )
        for key, item in value.items():
            if not isinstance(key, str):
                raise InvalidSchedule(f"the key {shown(key)} in {part} is not text: use str(key)")
            _refuse_lossy(item, part, depth + 1)
    elif is_lazy(value):
        raise InvalidSchedule(f"a BeatLazyFunc in {part} cannot be stored: compute it in the task")
    elif not _survives(value):
        raise InvalidSchedule(
            f"{shown(value)} in {part} cannot be stored as JSON: use text, finite numbers, "
            "lists, dicts, dates, decimals or UUIDs"
        )


def _survives(value: Any) -> bool:
    with suppress(TypeError, ValueError, ArithmeticError):  # Comparing a Decimal sNaN raises.
        return bool(decode(JSONEncoder(allow_nan=False).encode(value)) == value)
    return False


def _refuse_too_frequent(rule: Rule) -> None:
    # Only an interval can be shorter than a second.
    pattern = rule.pattern if isinstance(rule, Repeating) else None
    length = pattern.length if isinstance(pattern, Interval) else None
    if length and not length.months and length.microseconds < SHORTEST_INTERVAL:
        raise InvalidSchedule(
            f"it would run every {length.microseconds / SECOND:g} s: "
            f"a stored entry needs at least {SHORTEST_INTERVAL / SECOND:g} s between runs"
        )

"""Everything that an app declares in code: its decorated tasks, and the items of `beat_schedule`.

`add_periodic_task` puts its entries into `beat_schedule` too.
"""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta, tzinfo
from functools import partial
from hashlib import sha256
from typing import Any

from celery import Celery, schedules
from celery.app import backends
from celery.beat import ScheduleEntry
from celery.schedules import crontab

from anchorbeat.app.django import import_tasks
from anchorbeat.declare import keywords as check
from anchorbeat.declare.decorating import decorated_tasks, never_tasks
from anchorbeat.declare.entries import make_entry, with_task_expiry
from anchorbeat.declare.handlers import swallowed_refusals
from anchorbeat.declare.mistakes import calls, masks
from anchorbeat.declare.recurrence import Recurrence
from anchorbeat.declare.stock import read_schedule
from anchorbeat.errors import InvalidSchedule, InvalidSetting, shown
from anchorbeat.model.entry import BACKEND_CLEANUP, LONGEST_NAME, CatchUp, Entry
from anchorbeat.settings import Settings, app_zone


def declared_entries(app: Celery) -> dict[str, Entry]:
    """Import the app's task modules and return its entries, or raise for the first problem."""
    entries, problems = _read(app)
    if problems:
        raise problems[0]
    return entries


def declaration_problems(app: Celery) -> list[str]:
    """Return every reason that `declared_entries` has to raise."""
    try:
        return [str(problem) for problem in _read(app)[1]]
    except InvalidSchedule as problem:  # Raised while importing, so the rest cannot be read.
        return [str(problem)]


def ignored_keys(app: Celery) -> Iterator[str]:
    """Name each key in `beat_schedule` that is meant for another scheduler, with one entry."""
    items = (app.conf.beat_schedule or {}).items()
    found = {
        key: name
        for name, item in reversed([*items])
        if isinstance(item, Mapping)
        for key in item.keys() - _KEYS
    }
    for key, name in found.items():
        yield f"Entry {shown(name)}: anchorbeat does not know the key {shown(key)}, and ignores it"


def _read(app: Celery) -> tuple[dict[str, Entry], list[InvalidSchedule]]:
    import_tasks(app)
    app.finalize()
    items = app.conf.beat_schedule or {}
    if not isinstance(items, Mapping):
        raise InvalidSchedule(f"beat_schedule is {shown(items)}: use a dict of entries by name")
    zone = app_zone(app)
    entries: dict[str, Entry] = {}
    problems: list[InvalidSchedule] = []

    def add(label: Any, read: Callable[..., Entry], *parts: Any) -> None:
        try:
            entry = with_task_expiry(app, read(label, *parts))
        except Exception as error:  # A user's own schedule class may raise anything.
            cause = str(error) if isinstance(error, InvalidSchedule) else repr(error)
            problem = InvalidSchedule(f"Entry {shown(_label_of(label, parts[0]))}: {cause}")
            problem.__cause__ = error
            problems.append(problem)
            return
        for lazy in () if entry.is_plain else entry.lazy_arguments:
            # Beat calls lazy arguments on threads, with one pool for each underlying function.
            lazy.__wrapped__ = getattr(lazy, "_func", lazy.__call__)
        first = entries.setdefault(entry.name, entry)
        if first is not entry:
            tasks = " and ".join(dict.fromkeys([first.task, entry.task]))
            message = f"Two entries are named {shown(entry.name)} (for {tasks})"
            problems.append(InvalidSchedule(f"{message}: give each its own with name="))

    catch_up = None
    with suppress(InvalidSetting):  # Whoever uses the entries reads the settings too.
        catch_up = Settings.of(app).catch_up
    read_item = partial(_read_item, app, zone, catch_up)
    for key, item in items.items():
        add(key, read_item, item)
    for task, recurrence in decorated_tasks(app):
        add(recurrence.name or task, make_entry, task, recurrence, zone)
    if BACKEND_CLEANUP not in entries and _results_need_cleaning(app):
        nightly = {"schedule": crontab(minute=0, hour=4), "options": {"expires": 12 * 3600}}
        add(BACKEND_CLEANUP, read_item, {"task": BACKEND_CLEANUP, **nightly})
    problems += map(InvalidSchedule, (*_rename_problems(entries), *swallowed_refusals(app)))
    problems += [
        InvalidSchedule(
            f"{label} has a schedule but is not a task: add @app.task or @shared_task (or "
            "register the class), and use functools.wraps in any decorator between the two"
        )
        for label in never_tasks()
    ]
    return entries, problems


def _rename_problems(entries: Mapping[str, Entry]) -> Iterator[str]:
    """An earlier name's position and history can pass to only one entry."""
    heirs: dict[str, str] = {}
    for name, entry in entries.items():
        if (old := entry.policy.renamed_from) is None:
            continue
        subject = f"Entry {shown(name)}: renamed_from={shown(old)}"
        if old in entries:
            yield f"{subject} names an entry that is still declared: remove one of the two"
        elif (other := heirs.setdefault(old, name)) != name:
            yield f"{subject} is also given by {shown(other)}: keep it on one of them"


def _results_need_cleaning(app: Celery) -> bool:
    if not app.conf.result_expires:
        return False
    # Only the class is consulted: making a database backend may connect.
    backend, _ = backends.by_url(app.backend_cls or app.conf.result_backend, app.loader)
    return not getattr(backend, "supports_autoexpire", False)


_BASIC_KEYS = ("task", "schedule", "args", "kwargs", "options")
# Stock beat accepts these keys. They are its own bookkeeping, so we pass over them in silence.
_IGNORED_KEYS = {"name", "app", "last_run_at", "total_run_count"}
# Key -> our keyword. In an item, "schedule" already says when.
_POLICY_KEYS = {"schedule_name" if word == "schedule" else word: word for word in check.KEYWORDS}
_KEYS = {*_BASIC_KEYS, *_IGNORED_KEYS, *_POLICY_KEYS, "relative"}
# Keys by which other schedulers stop an entry or limit its runs -> the value that changes nothing,
# and what to write instead. To ignore any other value would send runs that were not wanted.
_STOPPING_KEYS = {
    **dict.fromkeys(["enabled", "active"], (True, "remove the entry, or use `schedule pause`")),
    **dict.fromkeys(["disabled", "paused"], (False, "remove the entry, or use `schedule pause`")),
    "one_off": (False, "write at(...) as its schedule"),
    "start_time": (False, "write every(..., start=...) or cron(..., start=...)"),
    "end_time": (False, "write every(..., until=...) or cron(..., until=...)"),
}
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")


def _read_item(app: Celery, zone: tzinfo, catch_up: CatchUp | None, key: Any, item: Any) -> Entry:
    item = _checked(item)
    value, options = item["schedule"], dict(check.mapping("options", item.get("options")))
    if item.get("relative") and isinstance(value, int | float | timedelta):
        value = schedules.schedule(value, relative=True)
    recurrence = read_schedule(value, app)
    # Celery's own schedules catch up as under stock beat, unless the app has a default.
    if catch_up and recurrence is not value:
        recurrence = replace(recurrence, policy=replace(recurrence.policy, catch_up=catch_up))
    _refuse_time_keywords(options)
    if "expire_seconds" in options:  # The only spelling that django-celery-beat honours.
        options.setdefault("expires", options.pop("expire_seconds"))
    if recurrence is not value:  # Stock beat ran this entry, so it must not stop start-up.
        options = {k: v for k, v in options.items() if k not in check.RESERVED_OPTIONS}
    # `add_periodic_task` files every keyword that it does not know under options.
    given = {k: options.pop(k) for k in [*options] if k in _POLICY_KEYS} | dict(item)
    ours = {_POLICY_KEYS[k]: given[k] for k in given if k in _POLICY_KEYS}
    merged = Recurrence(
        recurrence.rule,
        check.amended(recurrence.policy, ours),
        args=recurrence.args + check.arguments(item.get("args")),
        kwargs={**check.mapping("kwargs", item.get("kwargs")), **recurrence.kwargs},
        options=check.sending_options({**options, **recurrence.options}),
    )
    entry = make_entry(_name(key, item["task"], recurrence), item["task"], merged, zone)
    is_made_up = _is_generated(key, entry.task) and not recurrence.name
    return _without_secrets(entry) if is_made_up and masks(app, entry) else entry


def _checked(item: Any) -> Mapping[str, Any]:
    if isinstance(item, ScheduleEntry):
        item = {key: value for key, value in vars(item).items() if key in _KEYS}
    example = "{'task': 'proj.tasks.add', 'schedule': 60}"
    if not isinstance(item, dict | Mapping):
        raise InvalidSchedule(f"{shown(item)} is not a dict: write one like {example}")
    if unknown := item.keys() - _KEYS:
        _refuse_time_keywords(unknown)
        check.refuse_unknown([key for key in unknown if check.is_near_miss(key, _KEYS)], _KEYS)
        for key, (harmless, remedy) in _STOPPING_KEYS.items():
            if bool(item.get(key, harmless)) != harmless:
                raise InvalidSchedule(
                    f"{key}={shown(item[key])} is another scheduler's key: {remedy}"
                )
    for key in ("task", "schedule"):
        if item.get(key) is None:
            raise InvalidSchedule(f"it has no {key!r}: add one, as in {example}")
    return item


def _refuse_time_keywords(given: Container[str]) -> None:
    for word in check.TIME:
        if word in given:
            raise InvalidSchedule(
                f"{word!r} is part of the schedule: "
                f"write every(..., {word}=...) or cron(..., {word}=...)"
            )


def _name(key: Any, task: Any, recurrence: Recurrence) -> Any:
    if _is_generated(key, task):
        return recurrence.name or _stable(key)
    if recurrence.name not in (None, key):
        raise InvalidSchedule(f"its schedule says name={recurrence.name!r}: keep one of the names")
    return key


def _label_of(key: Any, item: Any) -> Any:
    """Name an item in an error. A generated name spells out arguments, which may be secret."""
    task = item.get("task") if isinstance(item, Mapping) else None
    return f"{task}(...)" if _is_generated(key, task) else key


def _is_generated(key: Any, task: Any) -> bool:
    """Without name=, `add_periodic_task` uses the signature's repr as the key."""
    if not (isinstance(key, str) and isinstance(task, str)):
        return False
    # Celery's own tasks stand for a canvas or a map, whose repr starts with a step's name.
    return key.startswith(task + "(") or (task.startswith("celery.") and "(" in key)


def _without_secrets(entry: Entry) -> Entry:
    """Rename an entry whose generated name has arguments that Celery would mask.

    A short digest tells the entries of one task apart. `renamed_from` hands the entry whatever a
    release that did not mask names has stored for it.
    """
    tasks = ", ".join(dict.fromkeys(call.task for call in calls(entry)))
    name = f"{tasks[:100]}(***) #{sha256(entry.name.encode()).hexdigest()[:8]}"
    policy = replace(entry.policy, renamed_from=entry.policy.renamed_from or entry.name)
    return replace(entry, name=name, policy=policy)


def _stable(generated: str) -> str:
    """Return a generated name that fits, and is the same in every process."""
    name = _ADDRESS.sub("", generated) if " at 0x" in generated else generated
    if len(name) <= LONGEST_NAME:
        return name
    return f"{name[:100]}...#{sha256(name.encode()).hexdigest()[:16]}"

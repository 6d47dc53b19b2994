"""The items of `beat_schedule`, which is also where `add_periodic_task` puts its own."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta, tzinfo
from hashlib import sha256
from typing import Any

from celery import Celery, schedules
from celery.beat import ScheduleEntry

from anchorbeat.declare import keywords as check
from anchorbeat.declare.calls import calls, masks
from anchorbeat.declare.entries import CANVASES, make_entry, read_schedule
from anchorbeat.declare.keywords import NOTHING
from anchorbeat.declare.recurrence import Recurrence
from anchorbeat.declare.stock import sharing_key
from anchorbeat.errors import InvalidSchedule, InvalidSetting, shown
from anchorbeat.model.entry import LONGEST_NAME, Entry, Policy
from anchorbeat.settings import Settings
from anchorbeat.triggers.base import Trigger

_BASIC_KEYS = frozenset({"task", "schedule", "args", "kwargs", "options"})
# Stock beat accepts these, and nothing comes of them here.
_IGNORED_KEYS = {"name", "app", "last_run_at", "total_run_count"}
# Key -> our keyword. In an item, "schedule" already says when.
_POLICY_KEYS = {"schedule_name" if word == "schedule" else word: word for word in check.KEYWORDS}
_KEYS = {*_BASIC_KEYS, *_IGNORED_KEYS, *_POLICY_KEYS, "relative"}
_SPECIAL_OPTIONS = frozenset(
    {*_POLICY_KEYS, *check.TIME, *check.RESERVED_OPTIONS, "expire_seconds"}
)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")


class ItemReader:
    """Reads one app's items. Equal schedules are only worked out once."""

    def __init__(self, app: Celery, zone: tzinfo) -> None:
        self._app, self._zone = app, zone
        self._catch_up = None
        with suppress(InvalidSetting):  # Whoever uses the entries reads the settings too.
            self._catch_up = Settings.of(app).catch_up
        self._known: dict[object, tuple[Trigger, Policy]] = {}

    def entry(self, key: Any, item: Any) -> Entry:
        entry = self._ordinary(key, item) or self._any(key, item)
        is_made_up = _is_generated(key, entry.task) and entry.name == _stable(key)
        return _without_secrets(entry) if is_made_up and masks(self._app, entry) else entry

    def _read(self, value: Any) -> Recurrence:
        """Celery's own schedules catch up as under stock beat, unless the app has a default."""
        recurrence = read_schedule(value, self._app)
        if recurrence is value or not self._catch_up:
            return recurrence
        return replace(recurrence, policy=replace(recurrence.policy, catch_up=self._catch_up))

    def _ordinary(self, key: Any, item: Any) -> Entry | None:
        """The short way, for a task's name on a number or a crontab, with nothing of ours."""
        if type(item) is not dict or type(key) is not str or not _BASIC_KEYS.issuperset(item):
            return None
        task, options = item.get("task"), item.get("options")
        shared = sharing_key(item.get("schedule"))
        if shared is None or type(task) is not str or not task.strip() or task in CANVASES:
            return None
        options = check.mapping("options", options) if options else NOTHING
        if options and not _SPECIAL_OPTIONS.isdisjoint(options):
            return None
        name = check.entry_name(_stable(key) if key.startswith(task + "(") else key)
        known = self._known.get(shared)
        if known is None:
            recurrence = self._read(item["schedule"])
            known = self._known[shared] = recurrence.rule.bind(name, self._zone), recurrence.policy
        args, kwargs = item.get("args", ()), item.get("kwargs")
        kwargs = check.mapping("kwargs", kwargs) if kwargs else NOTHING
        return Entry(name, known[0], task, check.arguments(args), kwargs, options, known[1])

    def _any(self, key: Any, item: Any) -> Entry:
        item = _checked(item)
        value, options = item["schedule"], dict(check.mapping("options", item.get("options")))
        if item.get("relative") and isinstance(value, int | float | timedelta):
            value = schedules.schedule(value, relative=True)
        recurrence = self._read(value)
        _refuse_time_keywords(options)
        if "expire_seconds" in options:  # The only spelling that django-celery-beat honours.
            options.setdefault("expires", options.pop("expire_seconds"))
        if recurrence is not value:  # It worked under stock beat, so it must not stop start-up.
            options = {k: v for k, v in options.items() if k not in check.RESERVED_OPTIONS}
        # `add_periodic_task` files every keyword that it does not know under options.
        ours = {word: options.pop(k) for k, word in _POLICY_KEYS.items() if k in options}
        ours |= {word: item[k] for k, word in _POLICY_KEYS.items() if k in item}
        merged = Recurrence(
            recurrence.rule,
            check.amended(recurrence.policy, ours),
            args=recurrence.args + check.arguments(item.get("args")),
            kwargs={**check.mapping("kwargs", item.get("kwargs")), **recurrence.kwargs},
            options=check.sending_options({**options, **recurrence.options}),
        )
        return make_entry(_name(key, item["task"], recurrence), item["task"], merged, self._zone)


def _checked(item: Any) -> Mapping[str, Any]:
    if isinstance(item, ScheduleEntry):
        item = {key: value for key, value in vars(item).items() if key in _KEYS}
    example = "{'task': 'proj.tasks.add', 'schedule': 60}"
    if not isinstance(item, Mapping):
        raise InvalidSchedule(f"{shown(item)} is not a dict: write one like {example}")
    _refuse_time_keywords(item)
    check.refuse_unknown(item, _KEYS)
    for key in ("task", "schedule"):
        if item.get(key) is None:
            raise InvalidSchedule(f"it has no {key!r}: add one, as in {example}")
    return item


def _refuse_time_keywords(given: Mapping[str, Any]) -> None:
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


def label_of(key: Any, item: Any) -> Any:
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

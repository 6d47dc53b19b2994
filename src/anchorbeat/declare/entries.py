"""An entry made from its three parts: a name, something to send, and a recurrence."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import tzinfo
from typing import Any

from celery import Celery, Task
from celery.canvas import Signature
from celery.utils.functional import _regen

from anchorbeat.declare import keywords as check
from anchorbeat.declare.recurrence import Recurrence
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import Entry, Polled

# The name of a canvas's task -> its kind, and the keyword arguments that hold its parts.
CANVASES = {
    "celery.chain": ("chain", ("tasks",)),
    "celery.group": ("group", ("tasks",)),
    "celery.chord": ("chord", ("header", "body", "kwargs")),
}


def make_entry(
    name: str, target: Any, recurrence: Recurrence, zone: tzinfo, *, stored: bool = False
) -> Entry:
    """Return the entry for a task, a task's name, a signature, or a chain, group or chord.

    As with `apply_async`, the recurrence's args go before the signature's, and its kwargs and
    options win. A canvas keeps only its parts: the rest is the entry's, to be sent along.
    """
    name = check.entry_name(name)
    args, kwargs, options = recurrence.args, recurrence.kwargs, recurrence.options
    if isinstance(target, str) and target.strip():
        task = target
    elif isinstance(target, Task):
        task = target.name
    elif isinstance(target, dict | Mapping) and isinstance(target.get("task"), str):
        if target.get("immutable") and (args or kwargs):
            raise InvalidSchedule(
                f"{shown(target)} is immutable, so it would ignore args and kwargs: "
                "make it with .s(), or give it the arguments itself"
            )
        task = target["task"]
        args += check.arguments(target.get("args"))
        if target.get("kwargs"):
            kwargs = {**_unrolled(target["kwargs"]), **kwargs}
        if target.get("options"):
            options = check.sending_options({**target["options"], **options})
    else:
        raise InvalidSchedule(f"{shown(target)} is not a task: use a task, its name or a signature")
    trigger = recurrence.rule.bind(name, zone)
    entry = Entry(name, trigger, task, args, kwargs, options, recurrence.policy, stored=stored)
    _refuse_unworkable(entry)
    return _with_canvas(entry) if task in CANVASES else entry


def with_task_expiry(app: Celery, entry: Entry) -> Entry:
    expires = getattr(app.tasks.get(entry.task), "expires", None)
    return replace(entry, task_expires=expires) if expires else entry


def _refuse_unworkable(entry: Entry) -> None:
    policy, trigger = entry.policy, entry.trigger
    if policy.renamed_from == entry.name:
        raise InvalidSchedule("renamed_from= is its own name: give the name that it had before")
    if policy.immediately and (trigger.once or isinstance(trigger, Polled)):
        raise InvalidSchedule(
            "immediately=True would make a one-off run twice, and cannot work with a schedule "
            "whose own is_due decides: remove it, or use every() or cron()"
        )
    if policy.deadline and policy.deadline <= policy.jitter:
        raise InvalidSchedule(
            "its jitter may hold a run back until after its deadline: make deadline= the longer"
        )


def _with_canvas(entry: Entry) -> Entry:
    kind, keys = CANVASES[entry.task]
    rest = _unrolled(entry.kwargs)
    parts = {key: rest.pop(key) for key in keys if key in rest}
    if not parts.get(keys[0]) or (kind == "chord" and not parts.get("body")):
        raise InvalidSchedule(
            f"the {kind} is empty or has no body: "
            "give it at least one task, and write a chord as chord(header, body)"
        )
    canvas = Signature(entry.task, kwargs=parts, subtask_type=kind)
    return replace(entry, kwargs=rest, canvas=canvas)


def _unrolled(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy in which the generators that Celery reads lazily have become lists."""

    def unroll(value: Any) -> Any:
        if isinstance(value, Signature):
            return {**value, "kwargs": _unrolled(value.get("kwargs") or {})}
        has_steps = type(value) in (list, tuple) and any(isinstance(v, Signature) for v in value)
        if has_steps or isinstance(value, _regen):
            return [unroll(item) for item in value]
        return value

    return {key: unroll(value) for key, value in kwargs.items()}

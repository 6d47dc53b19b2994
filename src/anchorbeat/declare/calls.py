"""What Celery would hold against the calls that an entry makes, found without sending any."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from celery import Celery, Task
from kombu import Exchange, Queue, serialization

from anchorbeat.declare.mistakes import mistyped_options
from anchorbeat.errors import shown
from anchorbeat.model import canvas
from anchorbeat.model.entry import Entry, is_lazy
from anchorbeat.model.masking import MASKS
from anchorbeat.model.message import describe_error

# Options that Celery passes on unchecked, to fail only in the broker's client or in a worker.
_OPTIONS: dict[str, tuple[tuple[type, ...], str]] = {
    "queue": ((str, Queue), "a queue's name"),
    "exchange": ((str, Exchange), "an exchange's name"),
    "routing_key": ((str,), "a text"),
    "countdown": ((int, float), "a number of seconds"),
    "expires": ((int, float, datetime, str), "a number of seconds, or a datetime"),
    "headers": ((Mapping,), "a dict"),
    "link": ((Mapping, list, tuple), "a signature"),
    "link_error": ((Mapping, list, tuple), "a signature"),
}


class Call(NamedTuple):
    task: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    options: Mapping[str, Any]


def argument_problems(app: Celery, entry: Entry) -> Iterator[str]:
    """Check the options, and the arguments of those tasks that this process has."""
    for call in calls(entry) if entry.canvas else ():
        yield from _option_problems(app, call.task, call.options)
    if entry.options:
        yield from _option_problems(app, entry.task, entry.options)
    if entry.policy.for_each:
        return  # Its items bring the rest of the arguments.
    for call in calls(entry):
        task = app.tasks.get(call.task)
        # Celery does not check a class-based task, and an override may add arguments of its own.
        is_checked = hasattr(task, "__header__") and task.typing
        if is_checked and type(task).apply_async is Task.apply_async:
            try:
                task.__header__(*call.args, **call.kwargs)
            except TypeError as error:
                hint = ". A step made with .s() is also passed the result before it: use .si()"
                given_result = call.args and call.args[0] is canvas.RESULT
                yield f"the arguments do not fit {call.task}: {error}{hint if given_result else ''}"


def sending_problems(app: Celery, task: Task | None, call: Call) -> Iterator[str]:
    options = {**(task._get_exec_options() if task else {}), **call.options}
    args = [None if _is_unknown(value) else value for value in call.args]
    kwargs = {key: None if _is_unknown(value) else value for key, value in call.kwargs.items()}
    try:
        options = app.amqp.router.route(options, call.task, args, kwargs, task)
    except Exception as error:
        yield f"{call.task} cannot be routed: {describe_error(error)}"
    serializer = options.get("serializer") or app.conf.task_serializer
    # Celery dumps pydantic models itself, and an override may convert anything.
    if task and type(task).apply_async is not Task.apply_async:
        return
    if any(hasattr(value, "model_dump") for value in (*args, *kwargs.values())):
        return
    try:
        serialization.dumps((args, kwargs), serializer)
    except Exception as error:
        yield f"the arguments do not fit the {serializer} serializer: {describe_error(error)}"


def _option_problems(app: Celery, task: str, options: Mapping[str, Any]) -> Iterator[str]:
    yield from mistyped_options(app, task, options)
    for key, value in options.items():
        # Celery reads a text as a date.
        is_quoted = key == "expires" and isinstance(value, str) and value.replace(".", "").isdigit()
        is_mistyped = key in _OPTIONS and not isinstance(value, _OPTIONS[key][0])
        if value is not None and (is_mistyped or is_quoted):
            yield f"the option {key}={shown(value)} is not valid: use {_OPTIONS[key][1]}"


def calls(entry: Entry) -> Iterator[Call]:
    if entry.canvas is None:
        yield Call(entry.task, entry.args, entry.kwargs, entry.options)
        return
    for step, passed in canvas.inputs(entry.canvas, entry.args):
        args = (*passed, *(step.get("args") or ()))
        yield Call(step["task"], args, step.get("kwargs") or {}, step.get("options") or {})


def masks(app: Celery, entry: Entry) -> dict[str, str]:
    """Return the `argsrepr` and `kwargsrepr` that Celery would show in place of the arguments.

    They may come from the entry's options, from a step of its canvas, or from a route.
    """
    found: dict[str, Any] = {}
    for call in calls(entry):
        with suppress(Exception):  # A user's router. `check` reports that it fails.
            task, options = app.tasks.get(call.task), dict(call.options)
            found |= app.amqp.router.lookup_route(*call[:3], options, task) or {}
        found |= call.options
    found |= entry.options
    return {key: str(found[key]) for key in MASKS.values() if found.get(key) is not None}


def _is_unknown(value: object) -> bool:
    return value is canvas.RESULT or is_lazy(value)

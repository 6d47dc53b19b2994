"""Mistakes that would otherwise show only when a run is due. Finding them needs no server."""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from celery import Celery, Task
from celery.beat import BeatLazyFunc
from kombu import Exchange, Queue, serialization

from anchorbeat.control.context import ControlContext, Damaged, suggestion
from anchorbeat.errors import InvalidSetting, shown
from anchorbeat.integration.declare import declaration_problems
from anchorbeat.integration.declare.mistakes import mistyped_options, task_problems
from anchorbeat.integration.declare.schedulers import is_ours, override_problems, scheduler_class
from anchorbeat.model import canvas
from anchorbeat.model.entry import Entry, Polled
from anchorbeat.model.message import describe_error
from anchorbeat.model.records import ENTRIES
from anchorbeat.settings import Settings
from anchorbeat.stores import open_store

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


class _Call(NamedTuple):
    task: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    options: Mapping[str, Any]


def problems(access: ControlContext, remote: Collection[str], stored: bool) -> Iterator[str]:
    app = access.app
    try:
        Settings.of(app)
        open_store(app)
    except InvalidSetting as error:
        yield str(error)
        stored = False
    yield from _scheduler_problems(app)
    if undeclarable := declaration_problems(app):
        yield from undeclarable
        return
    entries: list[Entry | Damaged] = list(access.declared.values())
    if stored:
        access.checked_format()
        for name, text in access.store.rows(ENTRIES):
            if name in access.declared:
                yield f"Entry {shown(name)}: a stored entry of that name is ignored: remove it"
            else:
                entries.append(access.load(name, text))
    for entry in entries:
        found = [entry.problem] if isinstance(entry, Damaged) else _of(access, entry, remote)
        yield from (f"Entry {shown(entry.name)}: {problem}" for problem in dict.fromkeys(found))


def argument_problems(app: Celery, entry: Entry) -> Iterator[str]:
    """Check the options, and the arguments of those tasks that this process has."""
    for call in _calls(entry) if entry.canvas else ():
        yield from _option_problems(app, call.task, call.options)
    yield from _option_problems(app, entry.task, entry.options)
    if entry.policy.for_each:
        return  # Its items bring the rest of the arguments.
    for call in _calls(entry):
        task = app.tasks.get(call.task)
        # An override may add arguments of its own.
        if task and task.typing and type(task).apply_async is Task.apply_async:
            try:
                getattr(task, "__header__", _takes_anything)(*call.args, **call.kwargs)
            except TypeError as error:
                hint = ". A step made with .s() is also passed the result before it: use .si()"
                given_result = call.args and call.args[0] is canvas.RESULT
                yield f"the arguments do not fit {call.task}: {error}{hint if given_result else ''}"


def no_such_task(app: Celery, name: str) -> str:
    own = [task for task in app.tasks if not task.startswith("celery.")]
    remedy = " Import its module, or if only another app has it, use --remote."
    return f"no task is named {shown(name)}.{suggestion(name, own) or remedy}"


def _scheduler_problems(app: Celery) -> Iterator[str]:
    name = app.conf.beat_scheduler
    try:
        kind = scheduler_class(name)
    except Exception as error:
        yield f"beat_scheduler={shown(name)} cannot be imported: {describe_error(error)}"
    else:
        yield from override_problems(kind) if is_ours(kind) else ()


def _of(access: ControlContext, entry: Entry, remote: Collection[str]) -> Iterator[str]:
    app = access.app
    for call in _calls(entry):
        task = app.tasks.get(call.task)
        if task is None and not any(fnmatchcase(call.task, pattern) for pattern in remote):
            yield no_such_task(app, call.task)
        yield from task_problems(app, call.task)
        yield from _sending_problems(app, task, call)
    yield from argument_problems(app, entry)
    if isinstance(entry.trigger, Polled) or (entry.stored and entry.trigger.once):
        return
    try:
        if entry.trigger.after(access.clock.now()) is None:
            yield f"it will never run again ({entry.trigger.describe()}): remove it"
    except Exception as error:
        yield f"its trigger raised {describe_error(error)}"


def _sending_problems(app: Celery, task: Task | None, call: _Call) -> Iterator[str]:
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
        if key in _OPTIONS and value is not None and not isinstance(value, _OPTIONS[key][0]):
            yield f"the option {key}={shown(value)} is not valid: use {_OPTIONS[key][1]}"


def _calls(entry: Entry) -> Iterator[_Call]:
    if entry.canvas is None:
        yield _Call(entry.task, entry.args, entry.kwargs, entry.options)
        return
    for step, passed in canvas.inputs(entry.canvas, entry.args):
        args = (*passed, *(step.get("args") or ()))
        yield _Call(step["task"], args, step.get("kwargs") or {}, step.get("options") or {})


def _is_unknown(value: object) -> bool:
    return value is canvas.RESULT or isinstance(value, BeatLazyFunc)


def _takes_anything(*args: object, **kwargs: object) -> None:
    """Stands for the signature of a class-based task, which Celery does not check."""

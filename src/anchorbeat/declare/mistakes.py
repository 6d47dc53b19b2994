"""Mistakes in an entry that Celery accepts without a word, or notices only when a run is due.

All of them are found without sending anything. `Schedule.add` refuses an entry that has one, and
`schedule check` lists them. An entry in the code may have run for years under stock beat with its
mistake, so beat logs a warning and still starts.
"""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any, NamedTuple

from celery import Celery, Task
from celery.concurrency import ALIASES
from kombu import Exchange, Queue, serialization
from kombu.utils.functional import maybe_evaluate

from anchorbeat.declare import keywords as check
from anchorbeat.declare.decorating import task_body
from anchorbeat.errors import shown
from anchorbeat.model import canvas
from anchorbeat.model.entry import Entry, is_lazy
from anchorbeat.model.masking import MASKS
from anchorbeat.model.message import describe_error

_USUAL_OPTIONS = {
    *("countdown", "eta", "expires", "time_limit", "soft_time_limit", "ignore_result", "shadow"),
    *("queue", "exchange", "routing_key", "priority", "delivery_mode", "headers"),
    *("serializer", "compression", "retry", "retry_policy", "link", "link_error"),
}
# Real options that look like a slip for one of the above.
_RARE_OPTIONS = {"exchange_type", "expiration", "expire_seconds", "retries", "stamped_headers"}
_OUR_KEYWORDS = {*check.KEYWORDS} - {"schedule"}
# Parts of an entry, which `add_periodic_task` files under options like any unknown keyword.
_MISPLACED = {
    "options": "give what is in it directly, as in add_periodic_task(..., queue='mail')",
    "args": "give it beside options",
    "kwargs": "give it beside options",
    "queue_name": "did you mean 'queue'?",
    "relative": "write schedule(..., relative=True)",
    "timezone": "write every(..., tz=...) or cron(..., tz=...)",
    **{word: f"write every(..., {word}=...) or cron(..., {word}=...)" for word in _OUR_KEYWORDS},
}
_LIKENESS = 0.75


def quiet_mistakes(app: Celery, entries: Iterable[Entry]) -> Iterator[str]:
    """Yield each mistake once, with the first entry that has it: there may be a million."""
    seen = set()
    for entry in entries:
        for task, options in options_by_task(entry):
            if (key := (task, *options)) not in seen:
                seen.add(key)
                for problem in (*task_problems(app, task), *mistyped_options(app, task, options)):
                    yield f"Entry {shown(entry.name)}: {problem}"


def mistyped_options(app: Celery, task: str, options: Mapping[str, Any]) -> Iterator[str]:
    """Name the options that look like a slip of the pen.

    An unknown option is not wrong in itself, because Celery passes it to routers and to overrides
    of `apply_async`. So an option is also spared if the source of one of those mentions it.
    """
    for key in options:
        remedy = _remedy(key)
        if remedy and key not in (options.get("stamped_headers") or ()):
            word = re.compile(rf"""["']{re.escape(key)}["']|\b{re.escape(key)}=""")
            if not any(word.search(_source(reader)) for reader in _readers(app, task)):
                yield f"Celery has no option {shown(key)}: {remedy}"


def task_problems(app: Celery, name: str) -> Iterator[str]:
    task = app.tasks.get(name)
    # A task class with a `__call__` of its own may await the function, or iterate over it.
    if task is None or type(task).__call__ is not Task.__call__:
        return
    body = task_body(task)
    is_async = inspect.iscoroutinefunction(body) or inspect.isasyncgenfunction(body)
    if is_async and _is_celerys_pool(app.conf.worker_pool):
        yield f"{unawaited_problem(task)}, and name that pool in the setting worker_pool"
    elif inspect.isgeneratorfunction(body):
        yield f"{name} has a yield, so calling it runs none of its code: return a list"


def unawaited_problem(task: Task) -> str:
    return (
        f"{task.name} is an async def, which Celery's pools never await: "
        "call asyncio.run() in a plain def, or use a pool that awaits tasks"
    )


def _is_celerys_pool(pool: str | type) -> bool:
    path = ALIASES.get(pool) or pool if isinstance(pool, str) else pool.__module__
    return path.startswith("celery.concurrency.")


@lru_cache(maxsize=1024)
def _remedy(key: object) -> str | None:
    if not isinstance(key, str) or key in _USUAL_OPTIONS or key in _RARE_OPTIONS:
        return None
    if key in _MISPLACED:
        return _MISPLACED[key]
    close = get_close_matches(key.lower(), _USUAL_OPTIONS | _OUR_KEYWORDS, n=1, cutoff=_LIKENESS)
    return f"did you mean {close[0]!r}?" if close else None


def _readers(app: Celery, task: str) -> Iterator[Any]:
    """Yield the user's functions that are given a task's options."""
    found: list[Any] = []
    with suppress(Exception):  # A router that cannot be imported is reported as that.
        routers = map(maybe_evaluate, app.amqp.router.routes)
        found += [each if inspect.isroutine(each) else type(each).__call__ for each in routers]
    found += [vars(kind).get("apply_async") for kind in type(app.tasks.get(task)).__mro__]
    found += [vars(kind).get("send_task") for kind in type(app).__mro__]
    for each in filter(None, found):
        if not (getattr(each, "__module__", None) or "").startswith("celery."):
            yield each


@cache
def _source(function: Any) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(function)
    return ""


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
    for task_name, options in options_by_task(entry):
        yield from _option_problems(app, task_name, options)
    if entry.policy.for_each:
        return  # A fan-out's items add arguments, which are not known yet.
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
    has_override = task and type(task).apply_async is not Task.apply_async
    if has_override or any(hasattr(value, "model_dump") for value in (*args, *kwargs.values())):
        return
    try:
        serialization.dumps((args, kwargs), serializer)
    except Exception as error:
        yield f"the arguments do not fit the {serializer} serializer: {describe_error(error)}"


def _option_problems(app: Celery, task: str, options: Mapping[str, Any]) -> Iterator[str]:
    yield from mistyped_options(app, task, options)
    for key, value in options.items():
        # Celery reads a text as a date, so expires="60" does not mean a minute.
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


def options_by_task(entry: Entry) -> list[tuple[str, Mapping[str, Any]]]:
    """Return the entry's own sending options, and those of each step of its canvas."""
    steps = canvas.tasks(entry.canvas) if entry.canvas else ()
    return [(entry.task, entry.options), *((s["task"], s.get("options") or {}) for s in steps)]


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

"""What Celery accepts without a word, although it does not do what its author meant.

Such an entry may have run for years under stock beat, so beat reports it and still starts.
"""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any

from celery import Celery, Task
from celery.concurrency import ALIASES
from kombu.utils.functional import maybe_evaluate

from anchorbeat.declare import keywords as check
from anchorbeat.declare.decorating import task_body
from anchorbeat.errors import shown
from anchorbeat.model import canvas
from anchorbeat.model.entry import Entry

_USUAL_OPTIONS = {
    *("countdown", "eta", "expires", "time_limit", "soft_time_limit", "ignore_result", "shadow"),
    *("queue", "exchange", "routing_key", "priority", "delivery_mode", "headers"),
    *("serializer", "compression", "retry", "retry_policy", "link", "link_error"),
}
# Real options that look like a slip for one of the above.
_RARE_OPTIONS = {"exchange_type", "expiration", "expire_seconds", "retries", "stamped_headers"}
# Parts of an entry, which `add_periodic_task` files under options like any unknown keyword.
_MISPLACED = {
    "options": "give what is in it directly, as in add_periodic_task(..., queue='mail')",
    "args": "give it beside options",
    "kwargs": "give it beside options",
    "queue_name": "did you mean 'queue'?",
    "relative": "write schedule(..., relative=True)",
    "timezone": "write every(..., tz=...) or cron(..., tz=...)",
}
_OUR_KEYWORDS = {*check.KEYWORDS} - {"schedule"}
_LIKENESS = 0.75


def quiet_mistakes(app: Celery, entries: Iterable[Entry]) -> Iterator[str]:
    """Yield each mistake once, with the first entry that has it: there may be a million."""
    seen = set()
    for entry in entries:
        calls = [(entry.task, entry.options)]
        if entry.canvas:
            calls += [(s["task"], s.get("options") or {}) for s in canvas.tasks(entry.canvas)]
        for task, options in calls:
            if (key := (task, *options)) not in seen:
                seen.add(key)
                for problem in (*task_problems(app, task), *mistyped_options(app, task, options)):
                    yield f"Entry {shown(entry.name)}: {problem}"


def mistyped_options(app: Celery, task: str, options: Mapping[str, Any]) -> Iterator[str]:
    """Celery hands any option on to routers and overrides, so only a likely slip is named."""
    for key in options:
        remedy = _remedy(key)
        if remedy and key not in (options.get("stamped_headers") or ()):
            word = re.compile(rf"""["']{re.escape(key)}["']|\b{re.escape(key)}=""")
            if not any(word.search(_source(reader)) for reader in _readers(app, task)):
                yield f"Celery has no option {shown(key)}: {remedy}"


def task_problems(app: Celery, name: str) -> Iterator[str]:
    task = app.tasks.get(name)
    if task is None or not is_called_as_it_is(task):
        return
    if is_async(task_body(task)) and is_celerys_pool(app.conf.worker_pool):
        yield f"{unawaited_problem(task)}, and name that pool in the setting worker_pool"
    elif inspect.isgeneratorfunction(task_body(task)):
        yield f"{name} has a yield, so calling it runs none of its code: return a list"


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def unawaited_problem(task: Task) -> str:
    return (
        f"{task.name} is an async def, which Celery's pools never await: "
        "call asyncio.run() in a plain def, or use a pool that awaits tasks"
    )


def is_celerys_pool(pool: str | type) -> bool:
    path = ALIASES.get(pool) or pool if isinstance(pool, str) else pool.__module__
    return path.startswith("celery.concurrency.")


def is_called_as_it_is(task: Task) -> bool:
    """Tell whether a task's class lacks a `__call__` of its own, which might await it."""
    return type(task).__call__ is Task.__call__


@lru_cache(maxsize=1024)
def _remedy(key: object) -> str | None:
    if not isinstance(key, str) or key in _USUAL_OPTIONS or key in _RARE_OPTIONS:
        return None
    if key in _MISPLACED:
        return _MISPLACED[key]
    if key in _OUR_KEYWORDS:
        return f"write every(..., {key}=...) or cron(..., {key}=...)"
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

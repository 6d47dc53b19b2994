"""Which function is whose task. Celery does not say, so this reads its private records.

Celery copies every `@app.task` into each app that is finalized later. Such a copy must not bring
its schedule along, while a `@shared_task` belongs to every app.
"""

from collections.abc import Callable, Iterator
from inspect import getclosurevars, isfunction
from typing import Any, NamedTuple

from celery import Celery, Task, _state
from celery.app import base

from anchorbeat.errors import InvalidSchedule

_ORIGINS = "_anchorbeat_origins"


class _Origins(NamedTuple):
    # Task name -> the functions given to this app's own `@app.task` before it was finalized.
    own: dict[str, list[Any]]
    # The ids of the functions that Celery offered to this app from other apps.
    copied: set[int]


def behind_shared_task(proxy: Any) -> tuple[Any, Callable[[Celery], str]]:
    """Return the function of a `@shared_task`, and a way to tell the task's name in an app."""
    cells = _cells(object.__getattribute__(proxy, "_Proxy__local"))
    if "fun" not in cells:
        raise InvalidSchedule("this proxy is not a task: decorate an @app.task or a @shared_task")
    function, name = cells["fun"], cells["name"]
    return function, lambda app: name or app.gen_task_name(function.__name__, function.__module__)


def own_functions(app: Celery, task: Task) -> list[Any]:
    """Return the functions that were declared as a task for this app, rather than for another."""
    own, copied = getattr(app, _ORIGINS, None) or _Origins({}, set())
    body = task_body(task)
    return [*own.get(task.name, ()), *([] if id(body) in copied else [body])]


def everything_registered() -> Iterator[Any]:
    """Yield each function or class that is a task of any app, or will be once it is finalized."""
    for finalizer in list(_state._on_app_finalizers):
        yield _cells(finalizer).get("fun")
    for app in list(_state._get_active_apps()):
        yield from map(_promised_function, list(app._pending))
        for task in list(app._tasks.values()):
            yield from (type(task), task_body(task))


def _finalize_noting_origins(app: Celery) -> None:
    """Until the finalizers have run, every task that an app has or awaits is its own."""
    own = {name: [task_body(task)] for name, task in app._tasks.items()}

    def adopt(promise: Any, function: Any) -> None:
        own.setdefault(promise.name, []).append(function)

    for promise in list(app._pending):
        promise.__then__(adopt, promise, _promised_function(promise))
    offered: dict[bool, set[int]] = {True: set(), False: set()}
    for finalizer in list(_state._on_app_finalizers):
        if function := _cells(finalizer).get("fun"):
            offered[finalizer.__module__ == Celery.__module__].add(id(function))
    setattr(app, _ORIGINS, _Origins(own, copied=offered[True] - offered[False]))
    _run_finalizers(app)


# As one more finalizer it could come too late: they run in no order.
_run_finalizers = base._announce_app_finalized
base._announce_app_finalized = _finalize_noting_origins


def _promised_function(promise: Any) -> Any:
    if promise.__evaluated__():
        return task_body(promise._get_current_object())
    return object.__getattribute__(promise, "_Proxy__args")[0]


def task_body(task: Task) -> Any:
    """Return the function that a task was made from, without Celery's own wrappers."""
    run = getattr(task, "_orig_run", task.run)  # Set by autoretry_for.
    function = getattr(run, "__func__", run)
    is_pydantic = getattr(function, "__globals__", {}).get("__name__") == Celery.__module__
    return function.__wrapped__ if is_pydantic else function


def _cells(function: Any) -> dict[str, Any]:
    if not isfunction(function) or not function.__module__.startswith("celery.app"):
        return {}
    return dict(getclosurevars(function).nonlocals)

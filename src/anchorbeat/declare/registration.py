"""Which function is whose task. Celery does not say, so this reads its private records.

Celery copies every `@app.task` into each app that is finalized later. Such a copy must not bring
its schedule along, while a `@shared_task` belongs to every app. Celery does both with finalizers:
functions that it calls, in no order, with each app that it finalizes.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakSet

from celery import Celery, Task, _state, shared_task
from celery.exceptions import NotRegistered

_ORIGINS = "_anchorbeat_origins"


class _Origins(NamedTuple):
    # Task name -> the functions given to this app's own `@app.task` before it was finalized.
    own: dict[str, list[Any]]
    # The ids of the functions that Celery offered to this app from other apps.
    copied: set[int]


# The finalizers whose function's owner has been noted.
_settled: WeakSet[Any] = WeakSet()
# Kept alive until the next app is finalized, or that one could be taken for the owner.
_possible_owners: set[Celery] = set()


def watch_origins() -> None:
    """From now on, note whose task each function is. Called when one is given a schedule."""
    _possible_owners.update(_state._get_active_apps())
    _state.connect_on_app_finalize(_note_origins)


def is_shared_task(proxy: Any) -> bool:
    source = object.__getattribute__(proxy, "_Proxy__local")
    return bool(getattr(source, "__module__", None) == shared_task.__module__)


def shared_task_name(app: Celery, proxy: Any) -> str | None:
    """Return the name of a `@shared_task` in a finalized app. The proxy asks the current one."""
    current = _state._tls.current_app
    app.set_current()
    try:
        return str(proxy.name)
    except NotRegistered:
        return None
    finally:
        _state._tls.current_app = current


def own_functions(app: Celery, task: Task) -> list[Any]:
    """Return the functions that were declared as a task for this app, rather than for another."""
    own, copied = _origins(app)
    body = task_body(task)
    return [*own.get(task.name, ()), *([] if id(body) in copied else [body])]


def everything_registered() -> Iterator[Any]:
    """Yield each function or class that is a task of any app, or will be once it is finalized."""
    yield from _offers(Celery.__module__).values()
    yield from _offers(shared_task.__module__).values()
    for app in list(_state._get_active_apps()):
        yield from _functions(app)
        yield from map(type, list(app._tasks.values()))


def task_body(task: Task) -> Any:
    """Return the function that a task was made from, without Celery's own wrappers."""
    run = getattr(task, "_orig_run", task.run)  # Set by autoretry_for.
    function = getattr(run, "__func__", run)
    is_pydantic = getattr(function, "__globals__", {}).get("__name__") == Celery.__module__
    return function.__wrapped__ if is_pydantic else function


def _note_origins(app: Celery) -> None:
    """Our finalizer. Others may have put copies into the app already."""
    offers, shared = _offers(Celery.__module__), _offers(shared_task.__module__)
    _origins(app).copied.update({*map(id, offers.values())} - {*map(id, shared.values())})
    elsewhere = {id(function) for finalizer, function in offers.items() if finalizer in _settled}
    for other in list(_state._get_active_apps()):
        if other is not app:
            elsewhere.update(map(id, _functions(other)))
            if not other.finalized:  # So it has no copies yet.
                _adopt_tasks(other, set())
    _adopt_tasks(app, elsewhere)

    def adopt(promise: Any, function: Any) -> None:
        _origins(app).own.setdefault(promise.name, []).append(function)

    for promise in list(app._pending):
        promise.__then__(adopt, promise, _promised_function(promise))
    _settled.update(offers)
    _possible_owners.clear()


def _adopt_tasks(app: Celery, elsewhere: set[int]) -> None:
    for name, task in list(app._tasks.items()):
        if id(body := task_body(task)) not in elsewhere:
            _origins(app).own.setdefault(name, [body])


def _origins(app: Celery) -> _Origins:
    origins: _Origins = vars(app).setdefault(_ORIGINS, _Origins({}, set()))
    return origins


def _offers(module: str) -> dict[Any, Any]:
    """Return the function that each of a module's finalizers would make a task of."""
    stand_in = SimpleNamespace(_task_from_fun=lambda function, **_: function)
    finalizers = list(_state._on_app_finalizers)
    return {each: each(stand_in) for each in finalizers if each.__module__ == module}


def _functions(app: Celery) -> Iterator[Any]:
    yield from map(_promised_function, list(app._pending))
    yield from map(task_body, list(app._tasks.values()))


def _promised_function(promise: Any) -> Any:
    if promise.__evaluated__():
        return task_body(promise._get_current_object())
    return object.__getattribute__(promise, "_Proxy__args")[0]

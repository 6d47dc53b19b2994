"""How a decorator's declaration finds its task, whichever of the two decorators comes first.

`@every(...)` puts a mark on the thing that it decorates: a function, a task or a task class. Once
the app is finalized, `decorated_tasks` collects the marks. Nothing here evaluates a lazy task,
since that would finalize an app that may not be configured yet.

The second half of the module works out which app a decorated function belongs to. Celery copies
every `@app.task` into each app that is finalized later, and such a copy must not bring its schedule
along, while a `@shared_task` belongs to every app. Celery does both with finalizers: functions that
it calls, in no order, with each app that it finalizes. It offers no way to ask about them, so this
reads its private records.
"""

import gc
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from celery import Celery, Task, _state, shared_task
from celery.exceptions import NotRegistered
from celery.local import PromiseProxy, Proxy

from anchorbeat.declare.handlers import noting_refusals
from anchorbeat.errors import InvalidSchedule, shown

# A `Recurrence` calls this module, which only keeps it and hands it back.
Recurrence = Any
_MARKS = "_anchorbeat_marks"


@dataclass(eq=False)
class _Mark:
    recurrence: Recurrence
    label: str = ""


# The marks on functions and classes that were not tasks when they were decorated. `never_tasks`
# uses them to report a forgotten `@app.task`.
_awaiting_task: WeakSet[_Mark] = WeakSet()
# Schedules above @shared_task, with its proxy. Like the task, they are for every app.
_on_shared_tasks: list[tuple[Any, Recurrence]] = []


@noting_refusals
def decorate(target: Any, recurrence: Recurrence) -> None:
    inner = [target, *_layers(target)][-1]
    # `isinstance` would ask a proxy for its class, and so evaluate it.
    if issubclass(type(inner), PromiseProxy):
        inner.__then__(_add, inner, _Mark(recurrence))
    elif issubclass(type(inner), Proxy):
        if not _is_shared_task(inner):
            raise InvalidSchedule(
                "this proxy is not a task: decorate an @app.task or a @shared_task"
            )
        _on_shared_tasks.append((inner, recurrence))
    elif isinstance(inner, Task):
        _add(inner, _Mark(recurrence))
    # Celery makes no task of what has no name, such as a `partial` or a signature.
    elif not (callable(target) and hasattr(target, "__dict__") and hasattr(target, "__name__")):
        raise InvalidSchedule(
            f"{shown(target)} cannot be scheduled: decorate a task, and give arguments as args=. "
            "For a signature, call app.add_periodic_task(schedule, signature)"
        )
    else:
        name = getattr(target, "__qualname__", type(target).__qualname__)
        mark = _Mark(recurrence, label=f"{target.__module__}.{name}")
        _add(target, mark)
        _awaiting_task.add(mark)
        # From now on, it matters whose task each function is.
        _possible_owners.update(_state._get_active_apps())
        _state.connect_on_app_finalize(_note_copies)


def decorated_tasks(app: Celery) -> Iterator[tuple[str, Recurrence]]:
    """Yield the name of each decorated task of a finalized app, once for each decorator."""
    for name, task in sorted(app.tasks.items()):
        body = task_body(task)
        is_copy = id(body) in vars(app).get(_COPIED, ())
        for mark in _marks(task, type(task), None if is_copy else body):
            yield name, mark.recurrence
    for proxy, recurrence in _on_shared_tasks:
        if name := _shared_task_name(app, proxy):
            yield name, recurrence


def never_tasks() -> list[str]:
    """Name what was decorated, yet is a task of no app."""
    if _awaiting_task:
        _awaiting_task.difference_update(_marks(*_everything_registered()))
    if _awaiting_task:
        gc.collect()  # A mark on a task of a discarded app is no mistake, and goes with it.
    return sorted({mark.label for mark in _awaiting_task})


def _add(holder: Any, mark: _Mark) -> None:
    # `functools.wraps` copies this attribute to wrappers. With a list, they would all share a mark.
    marks = (*vars(holder).get(_MARKS, ()), mark)
    setattr(holder.__func__ if inspect.ismethod(holder) else holder, _MARKS, marks)


def _marks(*holders: Any) -> list[_Mark]:
    layers = (layer for holder in holders for layer in _layers(holder))
    found = (getattr(layer, "__dict__", {}).get(_MARKS, ()) for layer in layers)
    return list(dict.fromkeys(mark for marks in found for mark in marks))


def _layers(target: Any) -> Iterator[Any]:
    """Yield a callable, then what it wraps, as far as a task."""
    seen = set()
    while target is not None and id(target) not in seen:
        seen.add(id(target))
        yield target
        if issubclass(type(target), Proxy | Task | type):
            return
        target = getattr(target, "__wrapped__", None)


# Which app each function belongs to.

# An app's attribute: the ids of the functions that Celery has copied into it from other apps.
_COPIED = "_anchorbeat_copied"
# For each finalizer that `@app.task` has made, that app.
_owners: WeakKeyDictionary[Any, ref[Celery]] = WeakKeyDictionary()
# The apps that may own a decorated function. They are kept alive until the next app is finalized:
# if the real owner had been collected by then, the new app would take the function for its own.
_possible_owners: set[Celery] = set()


def _is_shared_task(proxy: Any) -> bool:
    source = object.__getattribute__(proxy, "_Proxy__local")
    return bool(getattr(source, "__module__", None) == shared_task.__module__)


def _shared_task_name(app: Celery, proxy: Any) -> str | None:
    """Return the name of a `@shared_task` in a finalized app. The proxy asks the current one."""
    current = _state._tls.current_app
    app.set_current()
    try:
        return str(proxy.name)
    except NotRegistered:
        return None
    finally:
        _state._tls.current_app = current


def _everything_registered() -> Iterator[Any]:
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


def _note_copies(app: Celery) -> None:
    """Note which of an app's functions are copies, as it is being finalized.

    This is a finalizer itself, so Celery's may already have put copies into this app. But no other
    app has been finalized since a new function was offered, so one that has the function owns it.
    """
    others = [other for other in list(_state._get_active_apps()) if other is not app]
    holders = {id(function): other for other in others for function in _functions(other)}
    copied = set()
    for finalizer, function in _offers(Celery.__module__).items():
        owner = _owners.setdefault(finalizer, ref(holders.get(id(function), app)))
        if owner() is not app:
            copied.add(id(function))
    vars(app)[_COPIED] = copied - {*map(id, _offers(shared_task.__module__).values())}
    # A copy may take the name of one of the app's own lazy tasks, so those are marked directly.
    for promise in list(app._pending):
        for mark in _marks(_promised_function(promise)):
            promise.__then__(_add, promise, mark)
    _possible_owners.clear()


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

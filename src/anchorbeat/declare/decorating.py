"""How a decorator's declaration finds its task, whichever of the two decorators comes first.

A declaration is a mark on the thing decorated: a function, a task or a task class. Nothing here
evaluates a lazy task, since that would finalize an app that may not be configured yet.
"""

import gc
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from celery import Celery, Task
from celery.canvas import Signature
from celery.local import PromiseProxy, Proxy

from anchorbeat.declare import registration
from anchorbeat.declare.handlers import noting_refusals
from anchorbeat.errors import InvalidSchedule, shown

# A `Recurrence` calls this module, which only keeps it and hands it back.
Recurrence = Any
_MARKS = "_anchorbeat_marks"


@dataclass(eq=False)
class _Mark:
    recurrence: Recurrence
    label: str = ""


# Marks on what was not a task yet. Only used to find those that never became one.
_awaiting_task: WeakSet[_Mark] = WeakSet()
# Schedules above @shared_task, with its proxy. Like the task, they are for every app.
_on_shared_tasks: list[tuple[Any, Recurrence]] = []


@noting_refusals
def decorate(target: Any, recurrence: Recurrence) -> None:
    for layer in _layers(target):
        # `isinstance` would ask a proxy for its class, and so evaluate it.
        kind = type(layer)
        if issubclass(kind, PromiseProxy):
            layer.__then__(_add, layer, _Mark(recurrence))
            return
        if issubclass(kind, Proxy):
            if not registration.is_shared_task(layer):
                raise InvalidSchedule(
                    "this proxy is not a task: decorate an @app.task or a @shared_task"
                )
            _on_shared_tasks.append((layer, recurrence))
            return
        if issubclass(kind, Task):
            _add(layer, _Mark(recurrence))
            return
    if isinstance(target, Signature):
        raise InvalidSchedule(
            f"a signature cannot be decorated: call app.add_periodic_task(schedule, {target!r})"
        )
    # Celery makes no task of what has no name, such as a `partial`.
    if not (callable(target) and hasattr(target, "__dict__") and hasattr(target, "__name__")):
        raise InvalidSchedule(
            f"{shown(target)} cannot be scheduled: decorate a task, and give arguments as args="
        )
    name = getattr(target, "__qualname__", type(target).__qualname__)
    mark = _Mark(recurrence, label=f"{target.__module__}.{name}")
    _add(target, mark)
    _awaiting_task.add(mark)
    registration.watch_origins()


def decorated_tasks(app: Celery) -> Iterator[tuple[str, Recurrence]]:
    """Yield the name of each decorated task of a finalized app, once for each decorator."""
    for name, task in sorted(app.tasks.items()):
        for mark in _marks(task, type(task), *registration.own_functions(app, task)):
            yield name, mark.recurrence
    for proxy, recurrence in _on_shared_tasks:
        if name := registration.shared_task_name(app, proxy):
            yield name, recurrence


def never_tasks() -> list[str]:
    """Name what was decorated, yet is a task of no app."""
    if not _awaiting_task:
        return []
    for mark in _marks(*registration.everything_registered()):
        _awaiting_task.discard(mark)
    if _awaiting_task:
        gc.collect()  # What belonged to a discarded app is not a mistake.
    return sorted({mark.label for mark in _awaiting_task})


def _add(holder: Any, mark: _Mark) -> None:
    # A new tuple, because `functools.wraps` shares the old one with other functions.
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

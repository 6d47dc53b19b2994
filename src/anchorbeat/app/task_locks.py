"""The locks that celery-singleton and celery-once take in `apply_async`.

Both free a lock when its task ends, so one whose message never starts must be freed for them.
Neither package is imported: a task is recognised by its base classes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self


class TaskCall(NamedTuple):
    task: Any
    task_id: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @classmethod
    def from_body(cls, task: Any, task_id: str, body: Any) -> Self:
        """Read a message body of either protocol."""
        args, kwargs = (body["args"], body["kwargs"]) if isinstance(body, dict) else body[:2]
        return cls(task, task_id, args, kwargs)


def takes_lock(task: Any) -> bool:
    return _is_from("celery_singleton", task) or _is_from("celery_once", task)


def is_lock_refusal(error: Exception) -> bool:
    """Whether `apply_async` raised this to say that the task is already queued or running."""
    return _is_from("celery_singleton", error) or _is_from("celery_once", error)


def anonymous_lock(call: TaskCall) -> str | None:
    """Return the key of the call's celery-once lock. Such a lock does not record its holder."""
    is_once = _is_from("celery_once", call.task)
    return str(call.task.get_key(call.args, call.kwargs)) if is_once else None


def lock_holder(call: TaskCall) -> str | None:
    """Return the id of the task that holds the call's celery-singleton lock, if any does."""
    is_singleton = _is_from("celery_singleton", call.task)
    return call.task.get_existing_task_id(_singleton_lock(call)) if is_singleton else None


def release_lock(call: TaskCall) -> None:
    """Free the lock that this call is known to have taken."""
    if key := anonymous_lock(call):
        call.task.once_backend.clear_lock(key)
    release_leftover_lock(call)


def release_leftover_lock(call: TaskCall) -> None:
    """Free a lock that is held under this call's task id. celery-once's locks name no holder."""
    if lock_holder(call) == call.task_id:
        call.task.unlock(_singleton_lock(call))


def _singleton_lock(call: TaskCall) -> str:
    return str(call.task.generate_lock(call.task.name, call.args, call.kwargs))


def _is_from(package: str, value: object) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(value).__mro__)

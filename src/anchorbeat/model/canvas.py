"""Chains, groups and chords, handled as the plain data that Celery's signatures are."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from anchorbeat.model.header import HEADER, Fields, for_added_step, for_step
from anchorbeat.model.run import derived_id

Signature = dict[str, Any]

# Stands for what an earlier step returned.
RESULT = object()


def stamped(canvas: Mapping[str, Any], task_id: str, headers: Mapping[str, Any]) -> Signature:
    """Return a copy in which every id derives from the run's, and every task has our headers.

    As with `apply_async(task_id=...)`, the run's id names a group itself, else the last task.
    """
    copy = _with_ids(canvas, task_id, (derived_id(f"{task_id}/{n}") for n in count()))
    steps = list(_steps(copy, []))
    numbers = {id(task): number for number, (task, _) in enumerate(steps)}
    for number, (task, later) in enumerate(steps):
        options, needing_it = task["options"], [numbers[id(other)] for other in later]
        own = for_step(headers[HEADER], options["task_id"], number, len(steps), needing_it)
        options["headers"] = {**headers, **(options.get("headers") or {}), HEADER: own}
    return copy


def stamp_replacement(canvas: Signature, fields: Fields, retries: int, first_number: int) -> None:
    """Make the tasks that replace a task part of its run.

    The last of them goes on with the replaced task's step, as its next attempt. The others get new
    steps, numbered from `first_number`.
    """

    def replaces_it(task: Signature) -> bool:
        # The rest of the task's chain is in the canvas too, and keeps the header that it has.
        options = task["options"]
        known_as = (options.get("headers") or {}).get(HEADER, {}).get("id", "")
        return bool(options.get("task_id") != known_as or known_as == fields["id"])

    steps = [(task, later) for task, later in _steps(canvas, []) if replaces_it(task)]
    step, added = fields.get("step", 0), range(first_number, first_number + len(steps) - 1)
    numbers = {id(task): number for (task, _), number in zip(steps, [*added, step], strict=True)}
    for task, later in steps:
        needing_it = [numbers[id(other)] for other in later if id(other) in numbers]
        needing_it += fields.get("later", [])
        options = task["options"]
        own = for_added_step(fields, options.get("task_id"), numbers[id(task)], added, needing_it)
        own |= {"replaces": step, "attempt": fields.get("attempt", 0) + retries + 1}
        options["headers"] = {**(options.get("headers") or {}), HEADER: own}


def tasks(canvas: Mapping[str, Any]) -> list[Any]:
    """Return the signatures of the plain tasks in a canvas."""
    parts = _parts(canvas)
    return [canvas] if parts is None else [task for part in parts for task in tasks(part)]


def names_with_links(node: Mapping[str, Any]) -> set[str]:
    """Return the name of every task that a signature can lead to, its callbacks included."""
    parts, options = _parts(node), node.get("options") or {}
    others = list(parts or ())
    for linked in filter(None, (options.get("link"), options.get("link_error"))):
        others += linked if isinstance(linked, list | tuple) else [linked]
    own = {str(node.get("task"))} if parts is None else set()
    return own.union(*(names_with_links(each) for each in others if isinstance(each, Mapping)))


def inputs(node: Mapping[str, Any], args: tuple[Any, ...]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yield each plain task, with the arguments that Celery puts before its own."""
    parts, args = _parts(node), () if node.get("immutable") else args
    if parts is None:
        yield node, args
    for index, part in enumerate(parts or ()):
        is_first = index == 0 or node["subtask_type"] == "group"
        yield from inputs(part, (*args, *(node.get("args") or ())) if is_first else (RESULT,))


def _parts(node: Mapping[str, Any]) -> list[Any] | None:
    kind, kwargs = node.get("subtask_type"), node.get("kwargs") or {}
    if kind in ("chain", "group"):
        return list(kwargs["tasks"])
    if kind == "chord":
        header = kwargs["header"]
        if not isinstance(header, Mapping):
            header = {"task": "celery.group", "subtask_type": "group", "kwargs": {"tasks": header}}
        return [header, kwargs["body"]]
    return None


def _with_ids(node: Mapping[str, Any], task_id: str, spare: Iterator[str]) -> Signature:
    """Return a copy with this id, which a chain or a chord shares with its last part."""
    kind, kwargs, parts = node.get("subtask_type"), dict(node.get("kwargs") or {}), _parts(node)
    if parts:
        last = None if kind == "group" else len(parts) - 1
        copies = [
            _with_ids(part, task_id if number == last else next(spare), spare)
            for number, part in enumerate(parts)
        ]
        kwargs |= {"header": copies[0], "body": copies[1]} if kind == "chord" else {"tasks": copies}
    options = {**(node.get("options") or {}), "task_id": task_id}
    return {"args": (), **node, "kwargs": kwargs, "options": options}


def _steps(node: Signature, later: list[Signature]) -> Iterator[tuple[Signature, list[Signature]]]:
    """Yield each task with those that can only start once it has succeeded."""
    parts = _parts(node)
    if parts is None:
        yield node, later
    for index, part in enumerate(parts or ()):
        rest = [] if node["subtask_type"] == "group" else (parts or [])[index + 1 :]
        yield from _steps(part, [task for other in rest for task in tasks(other)] + later)

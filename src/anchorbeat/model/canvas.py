"""Chains, groups and chords, handled as the plain data that Celery's signatures are."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from anchorbeat.model.batches import batches
from anchorbeat.model.header import HEADER, Fields, for_added_step, for_replacement, for_step
from anchorbeat.model.run import derived_id

Signature = dict[str, Any]

# Stands for what an earlier step returned.
RESULT = object()


def stamped(canvas: Mapping[str, Any], task_id: str, headers: Mapping[str, Any]) -> Signature:
    """Return a copy in which every id derives from the run's, and every task has our headers.

    As with `apply_async(task_id=...)`, the run's id names a group itself, else the last task.
    """
    copy = _copy(canvas)
    _assign_ids(copy, task_id, (derived_id(f"{task_id}/{n}") for n in count()))
    steps = list(_steps(copy, []))
    numbers = {id(task): number for number, (task, _) in enumerate(steps)}
    for number, (task, later) in enumerate(steps):
        options, needing_it = task["options"], [numbers[id(other)] for other in later]
        own = for_step(headers[HEADER], options["task_id"], number, len(steps), needing_it)
        options["headers"] = {**headers, **(options.get("headers") or {}), HEADER: own}
    return copy


def stamp_replacement(canvas: Signature, fields: Fields, retries: int, first_number: int) -> None:
    """Make the tasks that replace one part of its run, with new steps from `first_number` on."""

    def is_new(task: Signature) -> bool:
        # The rest of the task's chain is here too, and keeps the header that it has.
        options = task["options"]
        known_as = (options.get("headers") or {}).get(HEADER, {}).get("id", "")
        return options.get("task_id") not in (fields["id"], known_as)

    steps = list(_steps(canvas, []))
    new = [id(task) for task, _ in steps if is_new(task)]
    numbers = {identity: number for number, identity in enumerate(new, first_number)}
    heir = for_replacement(fields, retries, range(first_number, first_number + len(new)))
    for task, later in steps:
        options, own = task["options"], heir
        if id(task) in numbers:
            needing_it = [numbers[id(other)] for other in later if id(other) in numbers]
            own = for_added_step(heir, options.get("task_id"), numbers[id(task)], needing_it)
        elif options.get("task_id") != fields["id"]:
            continue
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


def _copy(node: Mapping[str, Any]) -> Signature:
    kind, kwargs = node.get("subtask_type"), dict(node.get("kwargs") or {})
    copy = {"args": (), **node, "kwargs": kwargs, "options": dict(node.get("options") or {})}
    if kind == "chunks":
        # Celery would make this group only as it sends it, too late to give each chunk a step.
        chunks = [
            {**node, "task": "celery.starmap", "subtask_type": "xstarmap", "options": {}}
            | {"kwargs": {"task": kwargs["task"], "it": some}}
            for some in batches(kwargs["it"], kwargs["n"])
        ]
        group = {"task": "celery.group", "subtask_type": "group", "kwargs": {"tasks": chunks}}
        return _copy(copy | group)
    if kind in ("xmap", "xstarmap"):
        # These are single tasks, but before Celery 5.7 they are sent without their options.
        copy["options"].setdefault("route_name", kwargs["task"]["task"])
        return copy | {"subtask_type": None, "immutable": True}
    parts = [_copy(part) for part in _parts(node) or ()]
    if kind == "chord":
        kwargs.update(header=parts[0], body=parts[1])
    elif parts:
        kwargs["tasks"] = parts
    return copy


def _assign_ids(node: Signature, task_id: str, spare: Iterator[str]) -> None:
    node["options"]["task_id"] = task_id
    parts = _parts(node) or []
    for part in parts:
        ends_it = part is parts[-1] and node["subtask_type"] != "group"
        _assign_ids(part, task_id if ends_it else next(spare), spare)


def _steps(node: Signature, later: list[Signature]) -> Iterator[tuple[Signature, list[Signature]]]:
    """Yield each task with those that can only start once it has succeeded."""
    parts = _parts(node)
    if parts is None:
        yield node, later
    for index, part in enumerate(parts or ()):
        rest = [] if node["subtask_type"] == "group" else (parts or [])[index + 1 :]
        yield from _steps(part, [task for other in rest for task in tasks(other)] + later)

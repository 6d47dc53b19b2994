"""Chains, groups and chords, handled as the plain data that Celery's signatures are."""

from collections.abc import Iterator, Mapping
from typing import Any

Signature = dict[str, Any]

# Stands for what an earlier step returned.
RESULT = object()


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


def with_ids(node: Mapping[str, Any], task_id: str, spare: Iterator[str]) -> Signature:
    """Return a copy with this id, which a chain or a chord shares with its last part."""
    kind, kwargs, parts = node.get("subtask_type"), dict(node.get("kwargs") or {}), _parts(node)
    if parts:
        last = None if kind == "group" else len(parts) - 1
        copies = [
            with_ids(part, task_id if number == last else next(spare), spare)
            for number, part in enumerate(parts)
        ]
        kwargs |= {"header": copies[0], "body": copies[1]} if kind == "chord" else {"tasks": copies}
    options = {**(node.get("options") or {}), "task_id": task_id}
    return {"args": (), **node, "kwargs": kwargs, "options": options}


def steps_of(
    node: Signature, later: list[Signature]
) -> Iterator[tuple[Signature, list[Signature]]]:
    """Yield each task with those that can only start once it has succeeded."""
    parts = _parts(node)
    if parts is None:
        yield node, later
    for index, part in enumerate(parts or ()):
        rest = [] if node["subtask_type"] == "group" else (parts or [])[index + 1 :]
        yield from steps_of(part, [task for other in rest for task in tasks(other)] + later)

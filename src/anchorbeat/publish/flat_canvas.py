"""A chain or a group of plain tasks, which starts with messages much like those of single tasks.

Any other canvas is left to Celery: a chord, for one, also writes to the result backend.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from anchorbeat.model import canvas
from anchorbeat.model.entry import Entry
from anchorbeat.model.header import HEADER, Fields
from anchorbeat.publish.template import BEAT_HEADER

# Given to a canvas as a whole, these do not simply go to its first tasks.
_SPREAD_BY_CELERY = {"link", "link_error", "headers"}


class Start(NamedTuple):
    """What one run adds to the call of a first task."""

    # Our header, which has the task's id.
    fields: Fields
    # Celery's headers for a member of a group.
    group: dict[str, Any]
    # The rest of a chain, last step first.
    chain: list[canvas.Signature] | None


def first_entries(entry: Entry) -> list[Entry]:
    """Return an entry for each task that the scheduler sends, or none if the canvas is not flat."""
    whole = entry.canvas or {}
    kind, steps = whole.get("subtask_type"), (whole.get("kwargs") or {}).get("tasks", ())
    given = {name: value for name, value in entry.options.items() if name != "headers"}
    options = {**(whole.get("options") or {}), **given}
    if (
        kind not in ("chain", "group")
        or len(steps) < 2
        or any(step.get("subtask_type") for step in steps)
        or whole.get("args")
        or whole.get("immutable")
        or options.keys() & _SPREAD_BY_CELERY
    ):
        return []
    return [_as_entry(entry, step, options) for step in (steps[:1] if kind == "chain" else steps)]


def starts(entry: Entry, task_id: str, headers: dict[str, Any], reply_to: str) -> Iterator[Start]:
    """Yield what a run adds to each of `first_entries`."""
    assert entry.canvas is not None
    whole = canvas.stamped(entry.canvas, task_id, headers)
    steps = whole["kwargs"]["tasks"]
    if whole["subtask_type"] == "group":
        for index, step in enumerate(steps):
            yield Start(fields_of(step), {"group": task_id, "group_index": index}, None)
    else:
        for step in steps[1:]:
            step["options"].setdefault("reply_to", reply_to)
        yield Start(fields_of(steps[0]), {}, steps[:0:-1])


def _as_entry(entry: Entry, step: canvas.Signature, options: dict[str, Any]) -> Entry:
    args, kwargs = ((), {}) if step.get("immutable") else (entry.args, entry.kwargs)
    own = step.get("options") or {}
    headers = {**(entry.options.get("headers") or {}), BEAT_HEADER: True}
    return replace(
        entry,
        task=step["task"],
        args=(*args, *(step.get("args") or ())),
        kwargs={**(step.get("kwargs") or {}), **kwargs},
        options={**own, **options, "headers": {**headers, **(own.get("headers") or {})}},
        canvas=None,
    )


def fields_of(step: canvas.Signature) -> Fields:
    fields: Fields = step["options"]["headers"][HEADER]
    return fields

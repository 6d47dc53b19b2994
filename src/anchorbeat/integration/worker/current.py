"""Telling a task which run it is."""

from collections.abc import Callable
from typing import Any
from uuid import uuid4

from celery import current_task

from anchorbeat.model import canvas
from anchorbeat.model.header import HEADER, for_step, run_of
from anchorbeat.model.run import Run


def current_run() -> Run | None:
    """Return the run that the calling task belongs to, or None if it was not scheduled."""
    header = _header(current_task.request) if current_task else None
    return run_of(header) if header else None


def follow_replacements(task: Any) -> None:
    """Make what `task.replace()` sends belong to the same run: Celery would drop our header."""
    send: Callable[[Any], Any] = task.on_replace

    def on_replace(replacement: Any) -> Any:
        if header := _header(task.request):
            for step in canvas.tasks(replacement):
                options = step["options"]
                own = _part_of(header, task.request.id, options.get("task_id"))
                # The rest of the task's chain is here too, and keeps the header that it has.
                options["headers"] = {HEADER: own, **(options.get("headers") or {})}
        return send(replacement)

    task.on_replace = on_replace


def _part_of(header: dict[str, Any], replaced_id: str, task_id: str | None) -> dict[str, Any]:
    """The task that inherits the id takes over the step. Others are new steps, which it needs."""
    step, later = header.get("step", 0), header.get("later", [])
    if task_id != replaced_id:
        step, later = uuid4().int >> 80, [step, *later]
    return for_step(header, replaced_id, step, later)


def _header(request: Any) -> dict[str, Any] | None:
    return request.get(HEADER) or (request.headers or {}).get(HEADER)

"""Telling a task which run it is."""

from collections.abc import Callable
from typing import Any

from celery import current_task

from anchorbeat.core import canvas
from anchorbeat.core.run import HEADER, Run


def current_run() -> Run | None:
    """Return the run that the calling task belongs to, or None if it was not scheduled."""
    header = _header(current_task.request) if current_task else None
    return Run.from_header(header) if header else None


def follow_replacements(task: Any) -> None:
    """Make what `task.replace()` sends belong to the same run: Celery would drop our header."""
    send: Callable[[Any], Any] = task.on_replace

    def on_replace(replacement: Any) -> Any:
        if header := _header(task.request):
            for step in canvas.tasks(replacement):
                options = step["options"]
                # The step that inherits the task's id is the one whose end ends the run.
                ends_run = options.get("task_id") == task.request.id
                own = header if ends_run else {**header, "overlap": "allow"}
                options["headers"] = {**(options.get("headers") or {}), HEADER: own}
        return send(replacement)

    task.on_replace = on_replace


def _header(request: Any) -> dict[str, Any] | None:
    return request.get(HEADER) or (request.headers or {}).get(HEADER)

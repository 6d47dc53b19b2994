"""A Celery beat scheduler that loses no run and starts none twice."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anchorbeat.control import Schedule
    from anchorbeat.declare import Recurrence, at, cron, every
    from anchorbeat.errors import AnchorbeatError, InvalidSchedule
    from anchorbeat.model.run import Run
    from anchorbeat.service.scheduler import Scheduler
    from anchorbeat.worker.execution import current_run

__all__ = [
    "AnchorbeatError",
    "InvalidSchedule",
    "Recurrence",
    "Run",
    "Schedule",
    "Scheduler",
    "at",
    "cron",
    "current_run",
    "every",
]

# Every `celery` command imports this package, so each name is loaded when it is first used.
_HOMES = {
    "AnchorbeatError": "errors",
    "InvalidSchedule": "errors",
    "Recurrence": "declare",
    "Run": "model.run",
    "Schedule": "control",
    "Scheduler": "service.scheduler",
    "at": "declare",
    "cron": "declare",
    "current_run": "worker.execution",
    "every": "declare",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # A worker that is started from code, without the `celery` command, needs the guard too.
    import_module(f"{__name__}.plugin")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

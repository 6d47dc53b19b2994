"""A Celery beat scheduler that loses no run and starts none twice."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anchorbeat.control import Schedule
    from anchorbeat.errors import AnchorbeatError, InvalidSchedule
    from anchorbeat.integration.beat import Scheduler
    from anchorbeat.integration.declare import Recurrence, at, cron, every
    from anchorbeat.integration.worker import current_run
    from anchorbeat.model.run import Run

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
    "Recurrence": "integration.declare",
    "Run": "model.run",
    "Schedule": "control",
    "Scheduler": "integration.beat",
    "at": "integration.declare",
    "cron": "integration.declare",
    "current_run": "integration.worker",
    "every": "integration.declare",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # A worker that is started from code, without the `celery` command, needs the guard too.
    import_module(f"{__name__}.plugin")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

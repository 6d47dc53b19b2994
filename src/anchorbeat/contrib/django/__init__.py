"""The Django app: add "anchorbeat.contrib.django" to INSTALLED_APPS."""

from typing import TYPE_CHECKING, Any

from django.utils.functional import SimpleLazyObject

if TYPE_CHECKING:
    from anchorbeat import Schedule
    from anchorbeat.contrib.django.scheduler import DatabaseScheduler

__all__ = ["DatabaseScheduler", "schedule"]


def __getattr__(name: str) -> Any:
    """Only beat needs the scheduler, so web processes do not import it."""
    if name != "DatabaseScheduler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from anchorbeat.contrib.django.scheduler import DatabaseScheduler

    return DatabaseScheduler


def _open() -> "Schedule":
    from anchorbeat import Schedule
    from anchorbeat.contrib.django.project import celery_app

    return Schedule(celery_app())


# The schedule of the project's Celery app.
schedule: "Schedule" = SimpleLazyObject(_open)

"""The Django app: add "anchorbeat.contrib.django" to INSTALLED_APPS."""

from typing import TYPE_CHECKING

from django.utils.functional import SimpleLazyObject

if TYPE_CHECKING:
    from anchorbeat import Schedule

__all__ = ["schedule"]


def _open() -> "Schedule":
    from anchorbeat import Schedule
    from anchorbeat.contrib.django.project import celery_app

    return Schedule(celery_app())


# The schedule of the project's Celery app.
schedule: "Schedule" = SimpleLazyObject(_open)

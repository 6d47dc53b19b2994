"""Finding the project's Celery app."""

from importlib import import_module
from importlib.util import find_spec

from celery import Celery, current_app
from django.conf import settings

from anchorbeat.errors import InvalidSetting

_USUAL_MODULES = ("celery", "celery_app", "celeryapp")


def celery_app() -> Celery:
    """Look beside the settings, as in proj/celery.py, and then for an app made anywhere else."""
    package = settings.SETTINGS_MODULE or ""
    while package := package.rpartition(".")[0]:
        for name in filter(find_spec, (f"{package}.{module}" for module in _USUAL_MODULES)):
            found = vars(import_module(name))
            for value in (found.get("app"), *found.values()):
                if issubclass(type(value), Celery):  # isinstance would evaluate lazy objects.
                    return value
    # Celery makes one of this name when there is none.
    if current_app.main == "default" and not current_app.fixups:
        raise InvalidSetting(
            "The project has no Celery app. Make one in celery.py, beside the settings, or import "
            "yours in the __init__.py there."
        )
    return current_app._get_current_object()

"""Finding the project's Celery app."""

from importlib import import_module
from importlib.util import find_spec

from celery import Celery
from django.conf import settings

from anchorbeat.app import current_app_unless_blank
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
    if (app := current_app_unless_blank()) is None:
        raise InvalidSetting(
            "The project has no Celery app. Make one in celery.py, beside the settings, or import "
            "yours in the __init__.py there."
        )
    return app

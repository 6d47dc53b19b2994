"""What changes in a process that uses Django. Importing this does not import Django."""

import sys

from celery import Celery

from anchorbeat.app.stores import django_alias, open_repository
from anchorbeat.store import Repository
from anchorbeat.store.drivers.base import Store


def open_client_repository(app: Celery, store: Store | None) -> Repository:
    """Return the state as a `Schedule` sees it: under Django, in the caller's transaction."""
    if store is None:
        app.conf.get("result_backend")  # Celery may be the first to read Django's settings.
        if django_settings() is not None:
            from anchorbeat.app.django.transactions import DjangoRepository

            return DjangoRepository(app, django_alias(app))
    return open_repository(app, store)


def import_tasks(app: Celery) -> None:
    """Celery would first set Django up again and run its checks, in the middle of a request."""
    is_set_up = "django.apps" in sys.modules and sys.modules["django.apps"].apps.ready
    djangos = (each for each in app._fixups if type(each).__name__ == "DjangoFixup")
    fixups = [each.worker_fixup for each in djangos if is_set_up]
    for fixup in fixups:
        fixup.validate_models = lambda: None
    try:
        app.loader.import_default_modules()
    finally:
        for fixup in fixups:
            vars(fixup).pop("validate_models", None)


def django_settings() -> object | None:
    """Return Django's settings, if this process has read them."""
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    return settings if settings is not None and settings.configured else None

"""What changes in a process that uses Django. Importing this does not import Django."""

import sys

from celery import Celery

from anchorbeat.integration.stores import open_repository
from anchorbeat.repository import Repository
from anchorbeat.stores.base import Store


def open_client_repository(app: Celery, store: Store | None) -> Repository:
    """Return the state as a `Schedule` sees it: under Django, in the caller's transaction."""
    repository = None if store is not None else _following_django(app)
    return repository or open_repository(app, store)


def django_settings() -> object | None:
    """Return Django's settings, if this process has read them."""
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    return settings if settings is not None and settings.configured else None


def _following_django(app: Celery) -> Repository | None:
    app.conf.get("result_backend")  # Celery may be the first to read Django's settings.
    if django_settings() is None:
        return None
    from anchorbeat.integration.django.transactions import DjangoRepository

    return DjangoRepository(app)

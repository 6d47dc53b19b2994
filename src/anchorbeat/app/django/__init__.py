"""What changes in a process that uses Django. Importing this does not import Django."""

import sys
from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo

from celery import Celery, current_app

from anchorbeat.app.stores import django_alias, open_repository
from anchorbeat.errors import InvalidSchedule
from anchorbeat.settings import app_zone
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
    """Import the app's task modules.

    Celery would first set Django up again and run its checks. If Django is already set up, we may
    be in the middle of a web request, so that step is left out.
    """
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


def refuse_ambiguous(*moments: object, zone: tzinfo | None = None) -> None:
    """Raise for a naive datetime that Django and we would take for different instants.

    Without USE_TZ, Django's datetimes have no zone and are meant in TIME_ZONE. We read a naive one
    in `zone`, or else in the Celery app's.
    """
    settings = django_settings()
    name = None if getattr(settings, "USE_TZ", True) else getattr(settings, "TIME_ZONE", None)
    for moment in moments if name else ():
        if isinstance(moment, datetime) and moment.tzinfo is None:
            ours = zone or app_zone(current_app)
            if ZoneInfo(str(name)).utcoffset(moment) != ours.utcoffset(moment):
                raise InvalidSchedule(
                    f"{moment} has no zone, and could be in Django's ({name}) or in Celery's "
                    f"({ours}): pass it through django.utils.timezone.make_aware, or give tz="
                )

"""Without USE_TZ, Django's datetimes have no zone and are in TIME_ZONE. Ours are in the app's."""

from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo

from celery import current_app

from anchorbeat.app.django import django_settings
from anchorbeat.errors import InvalidSchedule
from anchorbeat.settings import app_zone


def refuse_ambiguous(*moments: object, zone: tzinfo | None = None) -> None:
    """Raise for a naive datetime that Django reads otherwise than this zone, or the app's."""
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

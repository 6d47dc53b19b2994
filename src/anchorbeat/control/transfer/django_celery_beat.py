"""django-celery-beat's rows, through its models. Its scheduler is avoided, as that writes."""

from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from celery import Celery

from anchorbeat.control.transfer.foreign import Definition, Finished, Foreign, Source
from anchorbeat.declare import at
from anchorbeat.declare.stored import decode
from anchorbeat.errors import InvalidSetting, SourceUnavailable
from anchorbeat.model.message import describe_error
from anchorbeat.triggers import zone_of
from anchorbeat.triggers.zones import zone_name

_ROUTING = ("queue", "exchange", "routing_key", "priority")


def read(app: Celery, url: str | None) -> Source:
    from django.apps import apps
    from django.db import Error

    if url is not None:
        raise InvalidSetting("django-celery-beat is read through Django's DATABASES: drop the URL")
    if not (apps.ready and apps.is_installed("django_celery_beat")):
        raise InvalidSetting(
            "django-celery-beat is not set up in this app: set DJANGO_SETTINGS_MODULE, and keep "
            "'django_celery_beat' in INSTALLED_APPS until the import is done."
        )
    tasks = apps.get_model("django_celery_beat", "PeriodicTask").objects.all()
    location = f"the database {tasks.db!r}"
    try:
        rows = list(tasks.select_related("interval", "crontab", "solar", "clocked"))
    except Error as error:
        raise SourceUnavailable(f"Cannot read {location}. {describe_error(error)}") from None
    entries = [Foreign(row.name, row.enabled, partial(_define, row, app)) for row in rows]
    described = [row.name for row in rows if row.description]
    remarks = {"Entries have no description here, so these lose theirs": described}
    return Source("django-celery-beat", location, entries, remarks)


def _define(row: Any, app: Celery) -> Definition:
    start, end = _aware(row.start_time), _aware(row.expires)
    # Its scheduler disables a one-off only the next time that it looks at it.
    if row.one_off and row.total_run_count:
        raise Finished
    schedule, zone = row.schedule, None
    if row.scheduler is row.clocked:
        moment = max(filter(None, [schedule.clocked_time, start]))
        if end and end <= moment:
            raise Finished("it expires before it is due")
        schedule = at(moment.astimezone(app.timezone))
    elif row.scheduler is row.crontab:
        zone = zone_name(zone_of(schedule.tz))
    options = {key: getattr(row, key) for key in _ROUTING if getattr(row, key) not in (None, "")}
    options["headers"] = {**decode(row.headers or "{}"), "periodic_task_name": row.name}
    if expiry := end or row.expire_seconds:
        options["expires"] = expiry
    return Definition(
        row.task,
        schedule,
        decode(row.args or "[]"),
        decode(row.kwargs or "{}"),
        options,
        counted_from=_aware(row.last_run_at or (None if start else row.date_changed)),
        tz=zone,
        start=start,
        until=end and end - timedelta(microseconds=1),  # Its end is exclusive, and ours is not.
        one_off=row.one_off,
    )


def _aware(moment: datetime | None) -> datetime | None:
    """Without USE_TZ the times are naive, and django-celery-beat takes them to be in UTC."""
    return moment and moment.replace(tzinfo=moment.tzinfo or UTC)

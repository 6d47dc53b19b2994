"""What a row of django-celery-beat means. The importer and `DatabaseScheduler` both use this.

The rows are read through Django's ORM, as plain tuples. That package's own scheduler is never
used, because it writes to the rows as it reads them.
"""

from collections import namedtuple
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any, cast

from celery import Celery, schedules

from anchorbeat.app.django.periodic_tasks import periodic_tasks
from anchorbeat.control.context import ControlContext
from anchorbeat.control.transfer.other_schedulers import Finished, Foreign, as_row
from anchorbeat.declare import Recurrence, at, read_schedule
from anchorbeat.declare.stock import CRONTAB_FIELDS
from anchorbeat.declare.stored import decode
from anchorbeat.errors import InvalidSchedule, InvalidSetting, SourceUnavailable
from anchorbeat.model.message import describe_error
from anchorbeat.triggers import zone_of
from anchorbeat.triggers.zones import zone_name

_ROUTING = ("queue", "exchange", "routing_key", "priority")
_CRONTAB = tuple(f"crontab__{field}" for field in CRONTAB_FIELDS)
_SOLAR = ("solar__event", "solar__latitude", "solar__longitude")
# The columns that say when a row runs, those that say what it sends, and the rest.
TIMING = (
    *("enabled", "one_off", "start_time", "expires", "interval__every", "interval__period"),
    *(*_CRONTAB, "zone", *_SOLAR, "clocked__clocked_time"),
)
CONTENT = ("task", "args", "kwargs", "headers", "expire_seconds", "description", *_ROUTING)
_OTHERS = ("id", "name", "date_changed", "saved", "last_run_at", "total_run_count")
_COLUMNS = (*TIMING, *CONTENT, *_OTHERS)

# A `PeriodicTask` with its schedule. `unreadable` names the columns that could not be decoded, and
# those are then None.
TaskRow = Any
_Row = cast(Any, namedtuple)("_Row", (*_COLUMNS, "unreadable"), defaults=[()])

# Our time for a solar event and Celery's differ by up to this much. Whichever scheduler takes over
# from the other must not take its own time for a second event.
SOLAR_TOLERANCE = timedelta(seconds=2)


def read(context: ControlContext, url: str | None) -> tuple[str, list[Foreign]]:
    from django.db import Error

    if url is not None:
        raise InvalidSetting("django-celery-beat is read through Django's DATABASES: drop the URL")
    if (tasks := periodic_tasks()) is None:
        raise InvalidSetting(
            "django-celery-beat is not set up in this app: set DJANGO_SETTINGS_MODULE, and keep "
            "'django_celery_beat' in INSTALLED_APPS until the import is done."
        )
    location = f"the database {tasks.db!r}"
    try:
        rows = read_rows(tasks)
    except Error as error:
        raise SourceUnavailable(f"Cannot read {location}. {describe_error(error)}") from None
    return location, [
        Foreign(row.name, row.enabled, partial(convert, context, row.name, row)) for row in rows
    ]


def read_rows(tasks: Any, limit: int | None = None) -> list[TaskRow]:
    """Return a queryset's rows in the order of their ids.

    A database can hold values that Python cannot, such as PostgreSQL's time `infinity`, and one of
    those fails the whole query. The rows are then halved until the bad one is read by itself.
    """
    from django.db import DataError
    from django.db.models import CharField
    from django.db.models.functions import Cast

    # Django's own converters raise the last two, as for MySQL's zero date or SQLite's 31 February.
    undecodable = (DataError, AttributeError, ValueError)
    # These two are read as text, which works whatever the columns hold.
    tasks = tasks.order_by("pk").annotate(
        zone=Cast("crontab__timezone", CharField()), saved=Cast("date_changed", CharField())
    )
    with suppress(*undecodable):
        return [_Row(*values) for values in tasks.values_list(*_COLUMNS)[:limit]]
    ids = list(tasks.values_list("pk", flat=True)[:limit])
    if len(ids) > 1:
        middle = ids[len(ids) // 2]
        lower, upper = tasks.filter(pk__lt=middle), tasks.filter(pk__range=(middle, ids[-1]))
        return read_rows(lower) + read_rows(upper)
    found = {}
    for column in _COLUMNS:
        with suppress(*undecodable):
            found[column] = tasks.filter(pk__in=ids).values_list(column, flat=True).first()
    unreadable = tuple(column for column in _COLUMNS if column not in found)
    # If the name is missing, the row has been deleted meanwhile.
    return [_Row(*map(found.get, _COLUMNS), unreadable)] if found["name"] is not None else []


def convert(context: ControlContext, name: str, row: TaskRow) -> dict[str, Any]:
    """Return a `PeriodicTask` as a row of a document.

    Raise Finished if it will not run again, and InvalidSchedule if it is bad.
    """
    from django.conf import settings

    for column in row.unreadable:
        raise InvalidSchedule(
            f"its {column.rpartition('__')[2]} cannot be read: "
            "set it to a real time between the years 1 and 9999, or to NULL"
        )
    start, end = aware(row.start_time), aware(row.expires)
    # django-celery-beat counts a one-off's run at once, and disables the row a little later.
    if row.one_off and row.total_run_count:
        raise Finished
    schedule: Any
    zone = None
    # A row should have one schedule. If it has several, django-celery-beat picks in this order.
    if row.interval__every is not None:
        schedule = schedules.schedule(timedelta(**{row.interval__period: row.interval__every}))
    elif row.crontab__minute is not None:
        schedule = _crontab(context.app, *(getattr(row, column) for column in _CRONTAB))
        # With this setting off, django-celery-beat runs every crontab in the app's zone.
        is_aware = getattr(settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True)
        zone = zone_name(zone_of(row.zone)) if is_aware else None
    elif row.solar__event is not None:
        schedule = schedules.solar(*(getattr(row, column) for column in _SOLAR))
    elif clocked := aware(row.clocked__clocked_time):
        moment = max(clocked, start or clocked)
        if end and end <= moment:
            raise Finished("it expires before it is due")
        schedule = at(moment.astimezone(context.app.timezone))
    else:
        raise InvalidSchedule("it has no schedule: give it an interval, crontab, solar or clocked")
    options = {key: getattr(row, key) for key in _ROUTING if getattr(row, key) not in (None, "")}
    options["headers"] = {**_json(row, "headers", dict), "periodic_task_name": row.name}
    if expiry := end or row.expire_seconds:
        options["expires"] = expiry
    call = {
        "name": name,
        "task": row.task,
        "args": _json(row, "args", list),
        "kwargs": _json(row, "kwargs", dict),
        "options": options,
        **({"description": row.description} if row.description else {}),
    }
    return as_row(
        context,
        call,
        schedule,
        is_enabled=row.enabled,
        counted_from=counted_from(row),
        tz=zone,
        start=start,
        until=end and end - timedelta(microseconds=1),  # Its end is exclusive, and ours is not.
        one_off=row.one_off,
    )


def counted_from(row: TaskRow) -> datetime | None:
    """Return the moment after which django-celery-beat would look for the row's next run.

    That is its last run, or else its last save. It is None for a row that has never run and has a
    `start_time`, because such a row is due from that time on.
    """
    from django.utils import timezone

    if last_run := aware(row.last_run_at):
        return last_run + SOLAR_TOLERANCE if row.solar__event else last_run
    # Without USE_TZ, Django itself writes `date_changed` in the project's zone.
    saved: datetime | None = None if row.start_time else row.date_changed
    return saved and saved.replace(tzinfo=saved.tzinfo or timezone.get_default_timezone())


def aware(moment: datetime | None) -> datetime | None:
    """Without USE_TZ the times are naive, and django-celery-beat takes them to be in UTC."""
    return moment and moment.replace(tzinfo=moment.tzinfo or UTC)


@lru_cache(maxsize=4096)
def _crontab(app: Celery, *fields: str) -> Recurrence:
    """Many rows share a crontab, and reading one takes longer than the rest of the row."""
    return read_schedule(schedules.crontab(**dict(zip(CRONTAB_FIELDS, fields, strict=True))), app)


def _json(row: TaskRow, column: str, kind: type) -> Any:
    example = '[42, "a"]' if kind is list else '{"a": 42}'
    try:
        # Any empty value will do, as it does for Celery: people write "null" or "{}" for args.
        value = decode(getattr(row, column) or "null") or kind()
    except ValueError as error:  # The text itself is not quoted, as it may hold a secret.
        raise InvalidSchedule(f"{column} is not JSON ({error}): write it like {example}") from None
    if not isinstance(value, kind):
        raise InvalidSchedule(f"{column} is not a {kind.__name__}: write it like {example}")
    return value

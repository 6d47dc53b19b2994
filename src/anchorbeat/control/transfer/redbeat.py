"""RedBeat's entries, through its own connection settings and its own decoder."""

from contextlib import suppress
from datetime import datetime
from functools import partial
from json import loads
from typing import Any

from celery import Celery

from anchorbeat.control.context import PAGE, ControlContext
from anchorbeat.control.transfer.document import Row
from anchorbeat.control.transfer.other_schedulers import Finished, Foreign, as_row
from anchorbeat.declare import Recurrence, at, every
from anchorbeat.errors import InvalidSetting, SourceUnavailable
from anchorbeat.model.masking import without_passwords
from anchorbeat.model.message import describe_error
from anchorbeat.model.stdlib import batches


def read(context: ControlContext, url: str | None) -> tuple[str, list[Foreign]]:
    from redbeat.schedulers import ensure_conf, get_redis
    from redis import RedisError

    app = context.app if url is None else _app_for(url, context.app)
    conf = ensure_conf(app)
    try:
        client = get_redis(app)
        location = f"{without_passwords(conf.redis_url)}, under the prefix {conf.key_prefix!r}"
    except (ValueError, AttributeError):
        # The error's text may quote a password from the URL, so `from None` hides it.
        raise InvalidSetting(
            "RedBeat's Redis is not known: set redbeat_redis_url, or give a URL such as "
            "--url redis://localhost:6379/0"
        ) from None
    entries = []
    try:
        keys = [*map(_text, client.zrange(conf.schedule_key, 0, -1))]
        copies = {*map(_text, client.smembers(conf.statics_key))}
        for some in batches(keys, PAGE):
            pipeline = client.pipeline()
            for key in some:
                pipeline.hmget(key, "definition", "meta")
            for key, (definition, meta) in zip(some, pipeline.execute(), strict=True):
                name = key.removeprefix(conf.key_prefix)
                convert = partial(_convert, context, name, definition, meta, is_copy=name in copies)
                entries.append(Foreign(name, _is_enabled(definition), convert))
    except (RedisError, TypeError) as error:  # TypeError is for an option redis-py lacks.
        raise SourceUnavailable(f"Cannot read {location}. {describe_error(error)}") from None
    return location, entries


def _app_for(url: str, app: Celery) -> Celery:
    """Return a blank app, so that the passwords in the settings are not sent to another server."""
    blank = Celery(set_as_current=False, fixups=[])
    prefix = app.conf.first("redbeat_key_prefix", "REDBEAT_KEY_PREFIX")
    blank.conf.update(redbeat_redis_url=url, redbeat_redis_options={})
    if prefix is not None:
        blank.conf.redbeat_key_prefix = prefix
    return blank


def _is_enabled(definition: Any) -> bool:
    with suppress(TypeError, ValueError, AttributeError):  # `_convert` reports it.
        return bool(loads(definition).get("enabled", True))
    return True


def _convert(
    context: ControlContext, name: str, definition: Any, meta: Any, *, is_copy: bool
) -> Row:
    from redbeat import RedBeatSchedulerEntry
    from redbeat.schedules import rrule

    # RedBeat itself would drop such an entry at its next start.
    if is_copy:
        raise Finished("it was copied from beat_schedule, which no longer has it")
    if not definition:
        raise Finished("its definition has been deleted")
    entry = RedBeatSchedulerEntry.decode_definition(definition)
    schedule, last_run = entry["schedule"], RedBeatSchedulerEntry.decode_meta(meta)["last_run_at"]
    return as_row(
        context,
        {
            "name": name,
            "task": entry["task"],
            "args": entry.get("args"),
            "kwargs": entry.get("kwargs"),
            "options": entry.get("options") or {},
        },
        _calendar_rule(schedule, last_run) if isinstance(schedule, rrule) else schedule,
        is_enabled=_is_enabled(definition),
        counted_from=last_run,
    )


def _calendar_rule(schedule: Any, last_run: datetime | None) -> Recurrence:
    if schedule.count != 1:
        # dateutil writes its times without their zones, so those go as keywords.
        text = str(schedule.rrule.replace(until=None)).splitlines()[-1]
        return every(text, start=schedule.dtstart, until=schedule.until)
    # RedBeat has no one-offs, so people write a rule with count=1.
    only = next(iter(schedule.rrule), None)
    if only is None or (last_run and last_run >= only):
        raise Finished
    return at(only)


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value

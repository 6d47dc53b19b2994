"""Sending through stock beat's `apply_entry`, for the tools that wrap it.

That is where Sentry starts a trace for each run, and opens the check-in of a beat monitor.
"""

from collections.abc import Callable
from concurrent.futures import Future
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from math import ceil
from types import SimpleNamespace
from typing import Any
from zoneinfo import ZoneInfo

from celery import Celery, beat, schedules

from anchorbeat.declare.stock import CRONTAB_FIELDS
from anchorbeat.model.entry import Entry
from anchorbeat.publish.template import is_celerys_own
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.cron import read_cron
from anchorbeat.triggers.datetimes import DEFAULT_ANCHOR, read_moment
from anchorbeat.triggers.instants import DAY, MINUTE, SECOND
from anchorbeat.triggers.intervals import Length, read_length


def is_hooked() -> bool:
    return not is_celerys_own(beat.Scheduler, "apply_entry")


def send_through_hook(app: Celery, entry: Entry, send: Callable[[dict[str, Any]], str]) -> str:
    """Call `send` with the entry's options as the tools have changed them. Return its result."""
    sent = Future[str]()

    def apply_async(changed: Any, **_: Any) -> None:
        try:
            sent.set_result(send(changed.options))
        except Exception as error:  # `apply_entry` would only log it, and the run would be lost.
            sent.set_exception(error)

    options = {**entry.options, "headers": _Headers(entry)}
    stock_entry = beat.ScheduleEntry(
        name=entry.name,
        task=entry.task,
        last_run_at=datetime.now(UTC),  # Celery would find the time by a much slower way.
        schedule=_as_celerys(entry.trigger, app),
        args=entry.args,
        kwargs=dict(entry.kwargs),
        options=options,
        app=app,
    )
    # These two attributes are all that `apply_entry` and its wrappers use of a scheduler.
    beat.Scheduler.apply_entry(SimpleNamespace(app=app, apply_async=apply_async), stock_entry)
    return sent.result() if sent.done() else ""  # A tool may have chosen not to go on.


class _Headers(dict[str, Any]):
    """An entry's headers, which widen a Sentry monitor's margin to cover the entry's jitter.

    Sentry has no option for that. It puts the monitor's settings here just before it checks in.
    """

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry.options.get("headers") or {})
        self._jitter = entry.policy.jitter

    def update(self, *others: Any, **more: Any) -> None:
        super().update(*others, **more)
        if self._jitter and (monitor := self.get("sentry-monitor-config")):
            # In minutes, on top of the one that Sentry allows by default.
            monitor.setdefault("checkin_margin", ceil(self._jitter / MINUTE) + 1)


@lru_cache(maxsize=8192)
def _as_celerys(trigger: Trigger, app: Celery) -> Any:
    """Return a Celery schedule from which Sentry makes a monitor that expects the same runs.

    If there is none, return a blank schedule, for which Sentry makes no monitor. A monitor that
    expects other times would page somebody for runs that were never planned.
    """
    data, zone = trigger.outline(), _named_zone(trigger.zone)
    length, schedule = read_length(data.get("every")), schedules.BaseSchedule(app=app)
    if data.keys() & {"second", "until", "exclude"} or (length and length.months):
        return schedule
    if length and not (length.on_calendar and isinstance(trigger.zone, ZoneInfo)):
        # Sentry counts 24 hours as a day on its monitor's clock. Only UTC has no short days.
        schedule = schedules.schedule(length.microseconds / SECOND, app=app)
        schedule.tz = UTC
    elif zone and (expression := _as_cron(trigger, data, length)):
        schedule = schedules.crontab(app=app)
        for name, text in zip(CRONTAB_FIELDS, expression.split(), strict=True):
            setattr(schedule, f"_orig_{name}", text)
        schedule.tz = zone
    return schedule


def _as_cron(trigger: Trigger, data: dict[str, Any], length: Length | None) -> str | None:
    """Return a Unix cron expression with the trigger's runs, if there is one."""
    if expression := data.get("cron") or data.get("crontab"):
        return read_cron(expression, is_celerys="crontab" in data).as_unix()
    if not length or length.microseconds not in (DAY, 7 * DAY):
        return None
    start = read_moment(data.get("start", DEFAULT_ANCHOR), "start")
    assert isinstance(start, datetime)
    local = start.astimezone(trigger.zone) if start.tzinfo else start
    weekday = "*" if length.microseconds == DAY else f"{local:%w}"
    return f"{local.minute} {local.hour} * * {weekday}"


def _named_zone(zone: tzinfo) -> tzinfo | None:
    """Sentry takes only IANA names. Those of fixed offsets have the opposite sign."""
    if isinstance(zone, ZoneInfo) or zone is UTC:
        return zone
    hours, rest = divmod(zone.utcoffset(None) or timedelta(), timedelta(hours=1))
    return None if rest or not -12 <= hours <= 14 else ZoneInfo(f"Etc/GMT{-hours:+}")

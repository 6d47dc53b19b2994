"""Sending through stock beat's `apply_entry`, for the tools that wrap it.

That is where Sentry starts a trace for each run, and opens the check-in of a beat monitor.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from math import ceil
from typing import Any

from celery import Celery, beat, schedules

from anchorbeat.declare.stock import CRONTAB_FIELDS
from anchorbeat.model.entry import Entry
from anchorbeat.publish.template import is_celerys_own
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import MINUTE, SECOND
from anchorbeat.triggers.intervals import read_length

Options = dict[str, Any]


def is_hooked() -> bool:
    return not is_celerys_own(beat.Scheduler, "apply_entry")


def send_through_hook(app: Celery, entry: Entry, send: Callable[[Options], None]) -> None:
    """Call `send` with the entry's options, as the tools have changed them."""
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
    scheduler = _StandIn(app, send)
    beat.Scheduler.apply_entry(scheduler, stock_entry)
    if scheduler.error:
        raise scheduler.error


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


class _StandIn:
    def __init__(self, app: Celery, send: Callable[[Options], None]) -> None:
        self.app, self._send = app, send
        self.error: Exception | None = None

    def apply_async(self, entry: Any, **_: Any) -> None:
        try:
            self._send(entry.options)
        except Exception as error:  # `apply_entry` would only log it, and the run would be lost.
            self.error = error


@lru_cache(maxsize=8192)
def _as_celerys(trigger: Trigger, app: Celery) -> Any:
    """Return a schedule for a monitor to read, or a blank if it would expect other runs."""
    data = trigger.outline()
    length = read_length(data.get("every"))
    if not data.keys() & {"second", "until", "exclude"}:
        if expression := data.get("cron") or data.get("crontab"):
            crontab = schedules.crontab(app=app)
            for name, text in zip(
                CRONTAB_FIELDS, expression.replace("?", "*").split(), strict=True
            ):
                setattr(crontab, f"_orig_{name}", text)
            crontab.tz = trigger.zone
            return crontab
        if length and not length.months:
            return schedules.schedule(length.microseconds / SECOND, app=app)
    return schedules.BaseSchedule(app=app)

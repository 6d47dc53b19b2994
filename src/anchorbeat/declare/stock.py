"""Celery's own schedule types, with the meaning that they have under stock beat.

An interval, a `crontab` or a `solar` becomes one of our rules, whose runs can be computed for any
time. A subclass with timing of its own cannot, so it is *polled*: beat asks its `is_due`, as stock
beat does.
"""

from dataclasses import dataclass, field
from datetime import date, timedelta, tzinfo
from hashlib import sha256
from typing import Any, NoReturn

from celery import VERSION, Celery, schedules
from celery.beat import DEFAULT_MAX_INTERVAL
from celery.utils.time import maybe_make_aware

from anchorbeat.declare.recurrence import Recurrence, at
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import Policy, Polled
from anchorbeat.triggers import crontab_rule, every_rule, rule_from_json
from anchorbeat.triggers.base import Rule
from anchorbeat.triggers.instants import SECOND, to_datetime

_LATEST = Policy(catch_up="latest")
_TIMING_METHODS = (
    "is_due",
    "remaining_estimate",
    "remaining_delta",
    "_delta_to_next",
    "_next_event",
    "_horizons",
)
# django-celery-beat's `TzAwareCrontab` overrides `is_due` only to apply its zone,
# so it need not be polled.
_ZONED_CRONTAB = "django_celery_beat.tzcrontab"
# The anchor of `relative=True` intervals, which must fall on the hour. The usual anchor would not
# do for a zone whose offset has changed by half an hour since then.
_RECENT_MONDAY = date(2024, 1, 1)
CRONTAB_FIELDS = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")


def read_schedule(value: Any, app: Celery) -> Recurrence:
    """Read anything that may stand as a `schedule`. A date or a datetime means once."""
    if isinstance(value, Recurrence):
        return value
    if isinstance(value, date):
        return at(value)
    if isinstance(value, int | float | timedelta):
        return Recurrence(every_rule(value), _LATEST)
    if hasattr(value, "next_after") or not hasattr(value, "is_due"):
        return Recurrence(every_rule(value))
    lacks_is_due = getattr(value.is_due, "__func__", None) is schedules.BaseSchedule.is_due
    if isinstance(value, type) or not hasattr(value, "now") or lacks_is_due:
        raise InvalidSchedule(
            f"{shown(value)} is not a schedule: "
            "use an instance of a Celery schedule class that has an is_due method"
        )
    value.app = app  # As stock beat does: the schedule's clock and zone are the app's.
    if _is_plain(value, schedules.schedule):
        return Recurrence(_interval(value, app), _LATEST)
    if _is_plain(value, schedules.crontab) and not clock_shift(value):
        return Recurrence(_crontab(value, app), _crontab_policy(app))
    if _is_plain(value, schedules.solar) and not clock_shift(value):
        solar = {"solar": value.event, "latitude": value.lat, "longitude": value.lon}
        return Recurrence(rule_from_json(solar), _LATEST)
    return Recurrence(PolledRule(value), _LATEST)


def _is_plain(value: Any, base: type) -> bool:
    """Tell whether a value is of a type of Celery's, and leaves the timing to that type."""
    if not isinstance(value, base):
        return False
    own = [kind for kind in type(value).__mro__ if kind not in base.__mro__]
    layers = [value, *(kind for kind in own if kind.__module__ != _ZONED_CRONTAB)]
    return not any(method in vars(layer) for layer in layers for method in _TIMING_METHODS)


def _interval(value: Any, app: Celery) -> Rule:
    length = value.run_every
    if not value.relative or not isinstance(length, timedelta):
        return every_rule(length)
    # Stock beat rounds each due time down to the largest unit that fits in the interval, so the
    # rest of the interval never counts.
    zone = _other_than_apps(value.maybe_make_aware(value.now()).tzinfo, app)
    if days := max(length.days, 0):
        return every_rule(f"{days} days", tz=zone)
    for unit in (timedelta(hours=1), timedelta(minutes=1), timedelta(seconds=1)):
        if length >= unit:
            return every_rule(length // unit * unit, tz=zone, start=_RECENT_MONDAY)
    return every_rule(length)


def _crontab(value: Any, app: Celery) -> Rule:
    now = value.now()
    # Celery 5.5 and 5.6 follow the zone of `nowfun`, and 5.7 only follows `tz`. A `nowfun` is
    # written to choose the zone, so it counts on every version, unless `tz` has been set too.
    if value.nowfun and now.tzinfo and value.tz is app.timezone:
        zone = now.tzinfo
    else:
        zone = value.remaining_delta(value.maybe_make_aware(now))[0].tzinfo
    fields = (getattr(value, field) for field in CRONTAB_FIELDS)
    return crontab_rule(fields, tz=_other_than_apps(zone, app))


def _other_than_apps(zone: tzinfo, app: Celery) -> tzinfo | None:
    return None if zone is app.timezone else zone


def _crontab_policy(app: Celery) -> Policy:
    seconds = app.conf.beat_cron_starting_deadline
    if seconds is None:
        return _LATEST
    if not isinstance(seconds, int | float) or not 0 <= seconds < float("inf"):
        raise InvalidSchedule(
            f"beat_cron_starting_deadline={shown(seconds)} is not valid: use a number of seconds"
        )
    # No run is sent at its very instant, and one within the grace would ignore the deadline.
    deadline = max(round(seconds * SECOND), SECOND)
    return Policy(catch_up="latest", grace=min(_LATEST.grace, deadline), starting_deadline=deadline)


def clock_shift(schedule: Any) -> timedelta:
    """Return how far a schedule's `nowfun` is ahead of the app's clock, to the minute."""
    ahead = maybe_make_aware(schedule.now()).timestamp() - schedule.app.now().timestamp()
    return timedelta(minutes=round(ahead / 60))


@dataclass(frozen=True)
class PolledRule(Rule):
    schedule: Any

    def to_json(self) -> NoReturn:
        raise InvalidSchedule(
            f"{self.schedule!r} cannot be stored: declare it in beat_schedule, "
            "or use every(), cron() or at()"
        )

    def bind(self, name: str, zone: tzinfo) -> Polled:
        # Every process must compute the same fingerprint. The schedule's attributes and its repr
        # may differ between processes, so only its class goes into it.
        kind = type(self.schedule)
        digest = sha256(f"{kind.__module__}.{kind.__qualname__}:{name}".encode()).hexdigest()
        return _PolledSchedule(self.schedule, zone, f"polled:{digest[:16]}")


@dataclass(frozen=True, slots=True, eq=False)
class _PolledSchedule(Polled):
    schedule: Any
    zone: tzinfo = field()
    fingerprint: str = field()

    def is_due(self, last_run: int) -> tuple[bool, float]:
        # Stock beat hands back what the schedule's own clock said at the last run.
        now = self.schedule.now()
        moment = to_datetime(last_run) + clock_shift(self.schedule)
        moment = moment.astimezone(now.tzinfo) if now.tzinfo else moment.replace(tzinfo=None)
        due, wait = self.schedule.is_due(moment)
        wait = float(DEFAULT_MAX_INTERVAL if wait is None else wait)
        if not due and VERSION < (5, 7):  # There, stock beat asks again whenever it wakes.
            wait = min(wait, DEFAULT_MAX_INTERVAL)
        return bool(due), wait

    def describe(self) -> str:
        return f"whenever {type(self.schedule).__name__} says it is due"

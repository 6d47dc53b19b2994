"""A Celery schedule with timing of its own, which can only be asked whether it is due."""

from dataclasses import dataclass, field
from datetime import timedelta, tzinfo
from hashlib import sha256
from typing import Any, NoReturn

from celery import VERSION
from celery.beat import DEFAULT_MAX_INTERVAL
from celery.utils.time import maybe_make_aware

from anchorbeat.errors import InvalidSchedule
from anchorbeat.model.entry import Polled
from anchorbeat.triggers.base import Rule
from anchorbeat.triggers.instants import to_datetime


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
        # Its attributes and its repr may differ in every process, so only its class counts.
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
        if not due and VERSION < (5, 7):  # Their beat asks again whenever it wakes.
            wait = min(wait, DEFAULT_MAX_INTERVAL)
        return bool(due), wait

    def describe(self) -> str:
        return f"whenever {type(self.schedule).__name__} says it is due"

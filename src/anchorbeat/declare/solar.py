"""Celery's `solar` as a pure trigger.

ephem's searches give slightly different answers from different starting points, and a run must
have one identity. So time is cut into fixed half-days, between the sun's lowest and highest points,
and each is searched for the whole second at which the sun crosses the horizon.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import tzinfo
from functools import lru_cache
from typing import Any

from anchorbeat.declare.polled import CodeOnlyRule
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import SECOND

_DAY = 86_400
_HALF_DAY = _DAY // 2
# ephem counts days from noon on the last day of 1899.
_UNIX_EPOCH = 25_567.5
# Even at a pole, every event comes once a year.
_HALF_DAYS_SEARCHED = 2 * 370


class SolarRule(CodeOnlyRule):
    def bind(self, name: str, zone: tzinfo) -> Trigger:
        solar = self.schedule
        sky = float(solar.cal.horizon), solar.method, solar.use_center
        return _Solar(solar.event, float(solar.lat), float(solar.lon), *sky, zone)


@dataclass(frozen=True, slots=True)
class _Solar(Trigger):
    event: str
    latitude: float
    longitude: float
    horizon: float
    method: str
    use_center: bool
    zone: tzinfo = field()

    @property
    def fingerprint(self) -> str:
        return f"solar:{self.event}:{self.latitude}:{self.longitude}"

    def after(self, instant: int) -> int | None:
        first = self._half_day(instant) - 1
        runs = self._runs(range(first, first + _HALF_DAYS_SEARCHED))
        return next((run for run in runs if run > instant), None)

    def before(self, instant: int) -> int | None:
        last = self._half_day(instant) + 1
        runs = self._runs(range(last, last - _HALF_DAYS_SEARCHED, -1))
        return next((run for run in runs if run < instant), None)

    def count(self, after: int, until: int) -> int:
        runs = self._runs(range(self._half_day(after) - 1, self._half_day(until) + 2))
        return sum(after < run <= until for run in runs)

    def describe(self) -> str:
        event = " ".join(self.event.split("_")[:: 1 if self.event == "solar_noon" else -1])
        return f"at {event}, latitude {self.latitude:g}, longitude {self.longitude:g}"

    def outline(self) -> dict[str, Any]:
        return {"solar": self.event, "latitude": self.latitude, "longitude": self.longitude}

    def _half_day(self, instant: int) -> int:
        """Number the half-days of mean solar time. Even ones are mornings."""
        return int((instant / SECOND + self.longitude / 360 * _DAY) // _HALF_DAY)

    def _runs(self, half_days: range) -> Iterator[int]:
        seconds = (_event_in(self, half_day) for half_day in half_days)
        return (second * SECOND for second in seconds if second is not None)


@lru_cache(maxsize=4096)
def _event_in(solar: _Solar, half_day: int) -> int | None:
    """Return the Unix second of the event in a half-day, if it has one."""
    import ephem

    observer, sun = ephem.Observer(), ephem.Sun()
    observer.lat, observer.lon = str(solar.latitude), str(solar.longitude)
    observer.pressure = 0  # As in Celery, whose horizons already allow for refraction.

    def start_of(number: int) -> int:
        mean = number / 2 - solar.longitude / 360 + _UNIX_EPOCH
        turn = observer.next_transit if number % 2 else observer.next_antitransit
        return round((float(turn(sun, start=mean - 0.25)) - _UNIX_EPOCH) * _DAY)

    def has_happened(second: int) -> bool:
        observer.date = second / _DAY + _UNIX_EPOCH
        sun.compute(observer)
        is_up = sun.alt + (0 if solar.use_center else sun.radius) > solar.horizon
        return bool(is_up == (solar.method == "next_rising"))

    if solar.method == "next_transit":
        return start_of(half_day) if half_day % 2 else None
    seconds = range(start_of(half_day), start_of(half_day + 1) + 1)
    if has_happened(seconds[0]) or not has_happened(seconds[-1]):
        return None
    return seconds[bisect_left(seconds, True, key=has_happened)]

"""Sunrise, sunset and the other events of Celery's `solar`, as a pattern.

Every process must agree on a run's planned time, because the task id is derived from it. But
ephem's own searches give slightly different answers from different starting points. So this module
cuts time into fixed half-days, between the sun's lowest and highest points, and searches each for
the whole second at which the sun crosses the horizon.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from math import radians
from typing import Any

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers.base import Anchor, Pattern, Series
from anchorbeat.triggers.instants import SECOND

# Event -> the sun's altitude then, in degrees, as Celery has it. Noon is the sun's highest point.
_ALTITUDES = {
    "dawn_astronomical": -18,
    "dawn_nautical": -12,
    "dawn_civil": -6,
    "sunrise": -34 / 60,
    "solar_noon": 0,
    "sunset": -34 / 60,
    "dusk_civil": -6,
    "dusk_nautical": -12,
    "dusk_astronomical": -18,
}
_DAY = 86_400
_HALF_DAY = _DAY // 2
# ephem counts days from noon on the last day of 1899.
_UNIX_EPOCH = 25_567.5
# Even at a pole, every event comes once a year.
_HALF_DAYS_SEARCHED = 2 * 370


def read_solar(event: Any, latitude: Any, longitude: Any) -> Pattern:
    if not isinstance(event, str) or event not in _ALTITUDES:
        raise InvalidSchedule(f"{shown(event)} is not a solar event: use {', '.join(_ALTITUDES)}")
    try:
        solar = _Solar(event, float(latitude), float(longitude))
    except (TypeError, ValueError):
        solar = None
    if not (solar and abs(solar.latitude) <= 90 and abs(solar.longitude) <= 180):
        raise InvalidSchedule(
            f"{shown(latitude)}, {shown(longitude)} is not a place: "
            "give a latitude from -90 to 90 and a longitude from -180 to 180"
        )
    if not find_spec("ephem"):
        raise InvalidSchedule("a solar event needs ephem: pip install 'celery[solar]'")
    return solar


@dataclass(frozen=True, slots=True)
class _Solar(Pattern, Series):
    event: str
    latitude: float
    longitude: float

    def runs(self, anchor: Anchor) -> Series:
        return self

    def identity(self, anchor: Anchor) -> tuple[object, ...]:
        return self.event, self.latitude, self.longitude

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

    def describe(self, anchor: Anchor) -> str:
        event = " ".join(self.event.split("_")[:: 1 if self.event == "solar_noon" else -1])
        return f"at {event}, latitude {self.latitude:g}, longitude {self.longitude:g}"

    def to_json(self) -> dict[str, Any]:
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
        # Sunrise and sunset go by the sun's upper edge, and twilight by its centre.
        altitude = sun.alt + (sun.radius if solar.event.startswith("sun") else 0)
        is_up = altitude > radians(_ALTITUDES[solar.event])
        return bool(is_up == solar.event.startswith(("dawn", "sunrise")))

    if solar.event == "solar_noon":
        return start_of(half_day) if half_day % 2 else None
    seconds = range(start_of(half_day), start_of(half_day + 1) + 1)
    if has_happened(seconds[0]) or not has_happened(seconds[-1]):
        return None
    return seconds[bisect_left(seconds, True, key=has_happened)]

"""Sunrise, sunset and the other events of Celery's `solar`, as a pattern.

Every process must agree on a run's planned time, because the task id is derived from it. But
ephem's own searches give slightly different answers from different starting points. So this module
cuts time into fixed half-days, between the sun's lowest and highest points, and searches each for
the whole second at which the sun crosses the horizon.
"""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from math import floor, radians
from typing import Any

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers.base import Anchor, Calendar, Pattern, Series, first_day_of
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
# ephem counts days from noon on the last day of 1899.
_UNIX_EPOCH = 25_567.5


def read_solar(event: Any, latitude: Any, longitude: Any) -> Pattern:
    if not isinstance(event, str) or event not in _ALTITUDES:
        raise InvalidSchedule(f"{shown(event)} is not a solar event: use {', '.join(_ALTITUDES)}")
    if not find_spec("ephem"):
        raise InvalidSchedule("a solar event needs ephem: pip install 'celery[solar]'")
    with suppress(TypeError, ValueError):
        if abs(float(latitude)) <= 90 and abs(float(longitude)) <= 180:
            return _Solar(event, float(latitude), float(longitude))
    raise InvalidSchedule(
        f"{shown(latitude)}, {shown(longitude)} is not a place: "
        "give a latitude from -90 to 90 and a longitude from -180 to 180"
    )


@dataclass(frozen=True)
class _Solar(Pattern, Calendar):
    """The sun ignores zones, so this is a calendar of UTC, whose readings are instants."""

    event: str
    latitude: float
    longitude: float

    def runs(self, anchor: Anchor) -> Series:
        return self

    def identity(self, anchor: Anchor) -> tuple[object, ...]:
        return self.event, self.latitude, self.longitude

    def days_in(self, year: int) -> Sequence[int]:
        return range(first_day_of(12 * year), first_day_of(12 * year + 12))

    def times_on(self, day: int) -> Sequence[int]:
        # Half-days are numbered in mean solar time, which is a few minutes off the sun's own.
        first = floor(2 * (day + self.longitude / 360))
        seconds = (_event_in(self, half_day) for half_day in range(first - 1, first + 4))
        return [at % _DAY * SECOND for at in seconds if at is not None and at // _DAY == day]

    def describe(self, anchor: Anchor) -> str:
        event = " ".join(self.event.split("_")[:: 1 if self.event == "solar_noon" else -1])
        return f"at {event}, latitude {self.latitude:g}, longitude {self.longitude:g}"

    def to_json(self) -> dict[str, Any]:
        return {"solar": self.event, "latitude": self.latitude, "longitude": self.longitude}


@lru_cache(maxsize=4096)
def _event_in(solar: _Solar, half_day: int) -> int | None:
    """Return the Unix second of the event in a half-day, if it has one. Mornings are even."""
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

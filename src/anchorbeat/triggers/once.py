"""One-offs. There may be a million of them, so they are small."""

from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from typing import Any

from anchorbeat.triggers import describe
from anchorbeat.triggers.base import Rule, Trigger
from anchorbeat.triggers.clocks.datetimes import instant_of
from anchorbeat.triggers.clocks.zones import zone_name
from anchorbeat.triggers.instants import to_datetime


@dataclass(frozen=True, slots=True)
class OneOff(Rule):
    moment: datetime
    zone: tzinfo | None

    def bind(self, name: str, zone: tzinfo) -> Trigger:
        zone = self.zone or zone
        return _Once(instant_of(self.moment, zone), zone)

    def to_json(self) -> dict[str, Any]:
        data = {"at": self.moment.isoformat()}
        return {**data, "tz": zone_name(self.zone)} if self.zone else data


@dataclass(frozen=True, slots=True)
class _Once(Trigger):
    instant: int
    zone: tzinfo = field()

    once = True

    @property
    def fingerprint(self) -> str:
        return f"at:{self.instant}"

    def after(self, instant: int) -> int | None:
        return self.instant if instant < self.instant else None

    def before(self, instant: int) -> int | None:
        return self.instant if self.instant < instant else None

    def count(self, after: int, until: int) -> int:
        return int(after < self.instant <= until)

    def describe(self) -> str:
        return f"once, at {describe.moment(to_datetime(self.instant, self.zone))}, {self.zone}"

"""The two kinds of rule, repeating and one-off, and the triggers that they become.

Many entries have the same repeating rule, so they share one trigger and its cached answers.
One-offs are all different, and there may be a million of them, so they are kept small.
"""

from contextlib import suppress
from datetime import date, datetime, tzinfo
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct, field

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import (
    EARLIEST,
    LATEST,
    Anchor,
    Bounded,
    Pattern,
    Rule,
    Series,
    Trigger,
)
from anchorbeat.triggers.datetimes import DEFAULT_ANCHOR, instant_of, last_instant_of
from anchorbeat.triggers.exclusions import Exclusions
from anchorbeat.triggers.instants import to_datetime
from anchorbeat.triggers.zones import wall_clock, zone_name


class Repeating(Rule, Struct, frozen=True):
    pattern: Pattern
    zone: tzinfo | None = None
    start: datetime | None = None
    until: date | None = None
    exclusions: Exclusions | None = None

    @property
    def depends_on_name(self) -> bool:
        return self.pattern.for_entry("") is not self.pattern

    def bind(self, name: str, zone: tzinfo) -> Trigger:
        pattern, zone = self.pattern.for_entry(name), self.zone or zone
        rule = Repeating(pattern, zone, self.start, self.until, self.exclusions)
        return _in_use.get(rule) or _in_use.setdefault(rule, _RepeatingTrigger(rule, zone))

    def to_json(self) -> dict[str, Any]:
        given = {
            "tz": self.zone and zone_name(self.zone),
            "start": self.start and self.start.isoformat(),
            "until": self.until and self.until.isoformat(),
            "exclude": self.exclusions and self.exclusions.to_json(),
        }
        return self.pattern.to_json() | {key: value for key, value in given.items() if value}


# The triggers that something still refers to, by all that decides their runs.
_in_use: WeakValueDictionary[Repeating, Trigger] = WeakValueDictionary()


class _RepeatingTrigger(Trigger, Struct, eq=False, dict=True, weakref=True):
    """There is one for each distinct rule, so triggers compare and hash by identity.

    Nothing is worked out until it is needed: an import, for one, never asks for a run.
    """

    _rule: Repeating
    zone: tzinfo = field()

    @cached_property
    def fingerprint(self) -> str:
        # `until` and `exclude` only take runs away, so a change to them keeps what is owed.
        rule, anchor = self._rule, _anchor(self._rule.start, self.zone)
        identity = rule.pattern.identity(anchor), rule.start and anchor.instant
        return blake2b(repr(identity).encode(), digest_size=8).hexdigest()

    # The many entries that share a trigger ask it the same question, one after another.
    @lru_cache(maxsize=4096)  # noqa: B019
    def after(self, instant: int) -> int | None:
        return self._runs.after(instant)

    @lru_cache(maxsize=4096)  # noqa: B019
    def before(self, instant: int) -> int | None:
        return self._runs.before(instant)

    @lru_cache(maxsize=4096)  # noqa: B019
    def count(self, after: int, until: int) -> int:
        return self._runs.count(after, until) if after < until else 0

    @lru_cache(maxsize=1024)  # noqa: B019
    def describe(self) -> str:
        rule, anchor = self._rule, _anchor(self._rule.start, self.zone)
        parts = [rule.pattern.describe(anchor)]
        if anchor.local.date() != DEFAULT_ANCHOR.date():
            parts.append(f"from {describe.moment(anchor.local)}")
        if isinstance(rule.until, datetime):
            until = to_datetime(instant_of(rule.until, self.zone), self.zone)
            parts.append(f"until {describe.moment(until.replace(microsecond=0))}")
        elif rule.until:
            parts.append(f"until the end of {rule.until}")
        if rule.exclusions:
            parts.append(rule.exclusions.describe(self.zone))
        return ", ".join([*parts, str(self.zone)])

    def outline(self) -> dict[str, Any]:
        with suppress(InvalidSchedule):
            return self._rule.to_json()
        return {}

    @cached_property
    def _runs(self) -> Series:
        rule, anchor = self._rule, _anchor(self._rule.start, self.zone)
        runs = rule.pattern.runs(anchor)
        if rule.start or rule.until:
            last = last_instant_of(rule.until, self.zone) if rule.until else LATEST
            runs = Bounded(runs, anchor.instant if rule.start else EARLIEST, last)
        return rule.exclusions.applied_to(runs, anchor.clock) if rule.exclusions else runs


@lru_cache(maxsize=4096)
def _anchor(start: datetime | None, zone: tzinfo) -> Anchor:
    start = start or DEFAULT_ANCHOR
    local = start.astimezone(zone).replace(tzinfo=None, fold=0) if start.tzinfo else start
    return Anchor(wall_clock(zone), local, instant_of(start, zone))


class OneOff(Rule, Struct, frozen=True):
    moment: datetime
    zone: tzinfo | None

    def bind(self, name: str, zone: tzinfo) -> Trigger:
        zone = self.zone or zone
        return _Once(instant_of(self.moment, zone), zone)

    def to_json(self) -> dict[str, Any]:
        data = {"at": self.moment.isoformat()}
        return {**data, "tz": zone_name(self.zone)} if self.zone else data


class _Once(Trigger, Struct, frozen=True):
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

"""The interfaces of this package.

A `Rule` is what the user declared, checked but not yet tied to an entry. `Rule.bind` adds the
entry's name and the app's zone, and gives a `Trigger`, which answers "when is the next run?". A
repeating rule is a `Pattern` (an interval, a cron expression or an RFC 5545 rule) plus a zone,
bounds and exclusions.
"""

from abc import ABC, abstractmethod
from datetime import datetime, tzinfo
from typing import Any, NamedTuple

from anchorbeat.triggers.zones import WallClock


class Series(ABC):
    """An ordered set of instants, or of readings of a wall clock."""

    __slots__ = ()

    @abstractmethod
    def after(self, instant: int) -> int | None:
        """Return the first run strictly after an instant."""

    @abstractmethod
    def before(self, instant: int) -> int | None:
        """Return the last run strictly before an instant."""

    @abstractmethod
    def count(self, after: int, until: int) -> int:
        """Return the number of runs in (after, until]."""


class Trigger(Series):
    """When an entry runs. Its answers depend on nothing but the question."""

    __slots__ = ()

    # True for a one-off.
    once = False

    @property
    @abstractmethod
    def zone(self) -> tzinfo:
        """The zone in which people think of these instants."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A short text, the same in every process and release, that changes with the runs."""

    @abstractmethod
    def describe(self) -> str:
        """Say when it runs, in plain words."""

    def outline(self) -> dict[str, Any]:
        """Return a repeating rule as data, with its zone and hashes filled in, if it has such."""
        return {}


class Rule(ABC):
    """A checked declaration that still lacks what only its entry knows."""

    __slots__ = ()

    @property
    def depends_on_name(self) -> bool:
        return False

    @abstractmethod
    def bind(self, name: str, zone: tzinfo) -> Trigger:
        """Return the trigger for an entry's name and the app's zone. Equal ones are shared."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return plain data for `rule_from_json`, or raise InvalidSchedule if there is none."""


class Anchor(NamedTuple):
    """Where a pattern counts from."""

    clock: WallClock
    local: datetime
    instant: int


class Pattern(ABC):
    """The part of a rule that repeats: an interval, a cron expression or a calendar rule."""

    __slots__ = ()

    def for_entry(self, name: str) -> "Pattern":
        """Return the pattern with whatever depends on the entry's name filled in."""
        return self

    @abstractmethod
    def runs(self, anchor: Anchor) -> Series: ...

    @abstractmethod
    def identity(self, anchor: Anchor) -> tuple[object, ...]:
        """Return the plain values that decide the runs. Stored fingerprints depend on them."""

    @abstractmethod
    def describe(self, anchor: Anchor) -> str: ...

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

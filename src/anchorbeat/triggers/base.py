"""The two shapes of "when": a rule as it was declared, and the trigger that it becomes."""

from abc import ABC, abstractmethod
from datetime import tzinfo
from typing import Any


class Trigger(ABC):
    """A set of instants. Its answers depend on nothing but the question."""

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
    def after(self, instant: int) -> int | None:
        """Return the first run strictly after an instant."""

    @abstractmethod
    def before(self, instant: int) -> int | None:
        """Return the last run strictly before an instant."""

    @abstractmethod
    def count(self, after: int, until: int) -> int:
        """Return the number of runs in (after, until]."""

    @abstractmethod
    def describe(self) -> str:
        """Say when it runs, in plain words."""


class Rule(ABC):
    """A checked declaration that still lacks what only its entry knows."""

    __slots__ = ()

    @abstractmethod
    def bind(self, name: str, zone: tzinfo) -> Trigger:
        """Return the trigger for an entry's name and the app's zone. Equal ones are shared."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return plain data for `rule_from_json`, or raise InvalidSchedule if there is none."""

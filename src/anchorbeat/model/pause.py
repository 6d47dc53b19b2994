"""What operators do to keep runs from being sent."""

from collections.abc import Iterable
from typing import NamedTuple


class Pause(NamedTuple):
    """Runs planned from `at` to `until` are skipped. Nothing at all is sent while it lasts.

    It is kept after it has ended, since a scheduler may yet have to pass those runs.
    """

    at: int
    note: str = ""
    until: int | None = None
    # Set by `cancel`, which also skips every earlier run that is still owed, and a one-off.
    cancels: bool = False

    def is_in_force(self, now: int) -> bool:
        return not self.cancels and (self.until is None or now < self.until)

    def covers(self, planned: int) -> bool:
        return (self.cancels or self.at <= planned) and not self.is_before(planned)

    def is_before(self, planned: int) -> bool:
        return self.until is not None and self.until < planned


# An entry's pauses, oldest first.
Pauses = tuple[Pause, ...]


def in_force(pauses: Pauses | None, now: int) -> Pause | None:
    return next((pause for pause in pauses or () if pause.is_in_force(now)), None)


class Hold(NamedTuple):
    """Nothing is sent for the entries whose names start with `prefix`. Their runs stay owed."""

    prefix: str
    at: int
    note: str = ""
    until: int | None = None

    def is_in_force(self, now: int) -> bool:
        return self.until is None or now < self.until


def hold_on(name: str, holds: Iterable[Hold], now: int) -> Hold | None:
    return next((h for h in holds if name.startswith(h.prefix) and h.is_in_force(now)), None)

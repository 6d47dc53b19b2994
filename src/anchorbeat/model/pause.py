"""What operators do to keep runs from being sent."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

# In characters, for a note and for the name of whoever wrote it.
LONGEST_NOTE = 1000
# The `by` of a pause that beat has made because runs kept failing.
AFTER_FAILURES = "pause_after"


class Pause(NamedTuple):
    """Runs planned from `at` to `until` are skipped. Nothing at all is sent while it lasts.

    It is kept after it has ended, since a scheduler may yet have to pass those runs.
    """

    at: int
    note: str = ""
    until: int | None = None
    # Set by `cancel`, which also skips every earlier run that is still owed, and a one-off.
    cancels: bool = False
    # Who made it. Empty if the caller did not say.
    by: str = ""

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


def with_pause(wanted: Pause, now: int, pauses: Pauses) -> Pauses | None:
    """Return an entry's pauses with one more, or None if it is paused for that long already."""
    if (current := in_force(pauses, now)) is None:
        return (*pauses, wanted)
    # A person who pauses an entry that `pause_after` has paused takes the pause over.
    is_taken_over = current.by == AFTER_FAILURES != wanted.by
    longer = wanted._replace(at=current.at) if is_taken_over else extended(current, wanted)
    return longer and tuple(longer if each == current else each for each in pauses)


def without_pause(now: int, pauses: Pauses) -> Pauses | None:
    """Return an entry's pauses with the present one ended, or None if it is not paused."""
    if not in_force(pauses, now):
        return None
    return tuple(each._replace(until=now) if each.is_in_force(now) else each for each in pauses)


class Hold(NamedTuple):
    """Nothing is sent for the entries whose names start with `prefix`. Their runs stay owed."""

    prefix: str
    at: int
    note: str = ""
    until: int | None = None
    by: str = ""
    # Whether `prefix` is a whole name, so that a hold on "digest:42" leaves "digest:420" alone.
    is_exact: bool = False
    # Set if beat has made the hold, because the store seems to be a copy. `status` then fails.
    is_for_copy: bool = False

    @property
    def key(self) -> str:
        return hold_key(self.prefix, is_exact=self.is_exact)

    def is_in_force(self, now: int) -> bool:
        return self.until is None or now < self.until

    def matches(self, name: str) -> bool:
        return name == self.prefix if self.is_exact else name.startswith(self.prefix)


def hold_key(text: str, *, is_exact: bool) -> str:
    """Return the key of a hold's row. A name and a prefix of the same text are two holds."""
    return f"{text}\x1fname" if is_exact else text


def hold_on(name: str, holds: Iterable[Hold], now: int) -> Hold | None:
    return next((h for h in holds if h.matches(name) and h.is_in_force(now)), None)


Stop = TypeVar("Stop", Pause, Hold)


def extended(current: Stop, wanted: Stop) -> Stop | None:
    """Combine a pause or hold that is in force with a second one. Return None if that adds no time.

    Each person relies on nothing being sent before the end that they gave, so the later end wins.
    """
    if current.until is None or (wanted.until is not None and wanted.until <= current.until):
        return None
    note, by = _joined(current.note, wanted.note), _joined(current.by, wanted.by)
    return current._replace(until=wanted.until, note=note, by=by)


def _joined(first: str, second: str) -> str:
    """A script may extend a hold every minute, so repeats are left out and the length is capped."""
    parts = dict.fromkeys(filter(None, f"{first}; {second}".split("; ")))
    return "; ".join(parts)[-LONGEST_NOTE:]

"""The stored format: where each record lives, and what it holds. All records are JSON."""

import json
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from anchorbeat.errors import CorruptRecord, NewerFormat

FORMAT = 1

# Tables.
META = "meta"  # "format"; "schedule:NAME" if ever led; "stored:NAME" if ever given a stored entry
SCHEDULES = "schedules"  # "lease:NAME", "pulse:NAME" and "checkpoint:NAME"
STANDBYS = "standbys"  # "SCHEDULE:REPLICA" -> Pulse
ROSTER = "roster"  # name of an entry declared in code -> Enrolment
ENTRIES = "entries"  # name of an entry added at run time -> the entry
PAUSES = "pauses"  # entry name -> Pause
HISTORY = "history"  # entry name -> its recent outcomes

# Logs.
CHANGES = "changes"  # Notice: what has changed in ENTRIES and PAUSES
JOURNAL = "journal"  # outcomes, a batch to a record, on their way into HISTORY

KEPT_NOTICES = 5000

dumps = json.JSONEncoder(separators=(",", ":")).encode


def checkpoint_key(schedule: str) -> str:
    return f"checkpoint:{schedule}"


def gaps_table(schedule: str) -> str:
    """Entry name -> a planned instant, after which the entry's runs are still owed."""
    return f"gaps:{schedule}"


P = ParamSpec("P")
T = TypeVar("T")


def reader(read: Callable[P, T]) -> Callable[P, T]:
    """Make a function raise CorruptRecord for whatever is wrong with the text that it reads."""

    @wraps(read)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return read(*args, **kwargs)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise CorruptRecord(str(error)) from error

    return checked


def check_format(stored: object) -> None:
    if str(stored).isdecimal() and int(str(stored)) > FORMAT:
        raise NewerFormat(
            f"The stored schedule has format {stored}, and this release reads only format "
            f"{FORMAT}. Upgrade anchorbeat here. The state has been left as it is."
        )


def instant(value: Any) -> int:
    if type(value) is not int or not -(2**55) < value < 2**57:
        raise ValueError(f"{value!r} is not an instant")
    return value


@reader
def load_gap(text: str) -> int:
    return instant(json.loads(text))


def _optional(read: Callable[[Any], T], value: Any) -> T | None:
    return None if value is None else read(value)


class Cursor(NamedTuple):
    """A place in the order of sending: by due instant, then by entry name."""

    instant: int
    # The last entry dealt with at that instant, or None when all have been.
    name: str | None = None

    def edge(self, name: str) -> int:
        """Return the last due instant that has been passed for an entry."""
        return self.instant if self.name is None or name <= self.name else self.instant - 1

    @classmethod
    def of(cls, data: Any) -> "Cursor":
        return cls(instant(data[0]), _optional(str, data[1]))


class Checkpoint(NamedTuple):
    cursor: Cursor
    # The last Notice that the cursor and the gaps take into account.
    revision: int
    # Stands for the leader's code entries, so that a standby can tell whether it has others.
    digest: str = ""
    # Where the cursor stood before it was rewound to follow a corrected clock.
    high: int | None = None
    # Makes each write differ from the last, so that a delayed one cannot undo its successors.
    serial: int = 0

    def dump(self) -> str:
        return dumps({"format": FORMAT, **self._asdict()})

    @classmethod
    @reader
    def load(cls, text: str) -> "Checkpoint":
        data = json.loads(text)
        check_format(data["format"])
        return cls(
            Cursor.of(data["cursor"]),
            int(data["revision"]),
            str(data["digest"]),
            _optional(instant, data["high"]),
            int(data["serial"]),
        )


class Heartbeat(NamedTuple):
    """A replica's sign of life."""

    replica: str
    # By the store's clock.
    until: int
    # The replica's own clock when it wrote this.
    clock: int
    troubles: list[str]
    # The addresses that it sends to. Older releases give none.
    broker: tuple[str, ...] = ()

    def dump(self) -> str:
        return dumps(self._asdict())

    @classmethod
    @reader
    def load(cls, text: str) -> "Heartbeat":
        data = json.loads(text)
        troubles = [str(trouble) for trouble in data["troubles"]]
        broker = tuple(str(address) for address in data.get("broker", ()))
        until, clock = instant(data["until"]), instant(data["clock"])
        return cls(str(data["replica"]), until, clock, troubles, broker)


class DeclaredEntry(NamedTuple):
    """What the store knows of an entry that is declared in code."""

    fingerprint: str
    since: int
    schedule: str
    # Set while the leader's code lacks the entry: the cursor when it left, and the time then.
    left: Cursor | None = None
    left_at: int = 0

    def dump(self) -> str:
        return dumps(self if self.left else self[:3])

    @classmethod
    @reader
    def load(cls, text: str) -> "DeclaredEntry":
        fingerprint, since, schedule, *absence = json.loads(text)
        left = (Cursor.of(absence[0]), instant(absence[1])) if absence else (None, 0)
        return cls(str(fingerprint), instant(since), str(schedule), *left)


class Pause(NamedTuple):
    at: int
    note: str = ""
    # When it was lifted. The record stays, as a leader may yet have to skip the runs before that.
    until: int | None = None

    def covers(self, planned: int) -> bool:
        return self.until is None or planned <= self.until

    def dump(self) -> str:
        return dumps(self._asdict())

    @classmethod
    @reader
    def load(cls, text: str) -> "Pause":
        data = json.loads(text)
        return cls(instant(data["at"]), str(data["note"]), _optional(instant, data["until"]))


class Notice(NamedTuple):
    """Tells running schedulers which rows to read again. It is appended with the change."""

    # Entries that are new or have a new trigger, and so are owed from their `since`.
    started: list[str]
    # Entries that were removed, or changed in any other way.
    changed: list[str]
    pauses: list[str]

    def dump(self) -> str:
        return dumps(self._asdict())

    @classmethod
    @reader
    def load(cls, text: str) -> "Notice":
        data = json.loads(text)
        return cls(*([str(name) for name in data[field]] for field in cls._fields))

"""The rows and logs of format 1. A row that cannot be read costs only what it describes.

meta        "schedule:NAME" if it was ever led
schedules   "lease:NAME", "pulse:NAME" and "checkpoint:NAME"
roster      name -> what is known of an entry in the code
entries     name -> a stored entry, as in format 2
pauses      name -> its pause
history     name -> its outcomes, up to some record of the journal
gaps:NAME   name -> the instant after which its runs are owed, if it is behind the cursor
changes     a log of the entries that clients have changed
journal     a log of outcomes on their way into history
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from anchorbeat.model.entry import DEFAULT_SCHEDULE
from anchorbeat.model.pause import Pause
from anchorbeat.store.codec import UNREADABLE, instant, optional_instant, report_damage
from anchorbeat.store.drivers.base import Store, Table

T = TypeVar("T")

META, SCHEDULES, STANDBYS = Table("meta"), Table("schedules"), Table("standbys")
ROSTER, PAUSES, HISTORY = Table("roster"), Table("pauses"), Table("history")
CHANGES, JOURNAL = "changes", "journal"

_ROWS_AT_ONCE = 1000
_RECORDS_AT_ONCE = 20


def gaps(schedule: str) -> Table:
    return Table(f"gaps:{schedule}")


class Cursor(NamedTuple):
    """A place in a schedule's order of sending: by due instant, then by entry name."""

    instant: int
    # The last entry dealt with at that instant, or None when all have been.
    name: str | None = None

    @classmethod
    def of(cls, data: Any) -> "Cursor":
        return cls(instant(data[0]), None if data[1] is None else str(data[1]))

    def edge(self, name: str) -> int:
        """Return the last due instant that has been passed for an entry."""
        return self.instant if self.name is None or name <= self.name else self.instant - 1


class Checkpoint(NamedTuple):
    cursor: Cursor
    # The last record of `changes` that the cursor and the gaps take into account.
    revision: int
    digest: str
    high: int | None

    @classmethod
    def of(cls, data: Any) -> "Checkpoint":
        cursor, high = Cursor.of(data["cursor"]), optional_instant(data["high"])
        return cls(cursor, int(data["revision"]), str(data["digest"]), high)


class Definition(NamedTuple):
    """As much of an entry as its position depends on."""

    since: int
    schedule: str
    jitter: int
    is_one_off: bool = False
    # The rest is for entries in the code. While the code lacks one: the cursor and time it left.
    fingerprint: str = ""
    left: Cursor | None = None
    left_at: int | None = None

    @classmethod
    def stored(cls, data: Any) -> "Definition":
        policy = data.get("policy", {})
        schedule, jitter = policy.get("schedule", DEFAULT_SCHEDULE), policy.get("jitter", 0)
        return cls(instant(data["since"]), str(schedule), int(jitter), "at" in data["trigger"])

    @classmethod
    def declared(cls, data: Any) -> "Definition":
        stamp, since, schedule, *absence = data
        fingerprint, _, jitter = stamp.rpartition("~")
        if not (fingerprint and jitter.isdecimal()):
            fingerprint, jitter = stamp, 0
        left = (Cursor.of(absence[0]), instant(absence[1])) if absence else (None, None)
        return cls(instant(since), str(schedule), int(jitter), False, fingerprint, *left)


def pause(data: Any) -> Pause:
    return Pause(instant(data["at"]), str(data["note"]), optional_instant(data["until"]))


def started(data: Any) -> list[str]:
    """Return the entries that a record of `changes` says are new, or have a new trigger."""
    return [str(name) for name in data["started"]]


def read(load: Callable[[Any], T], text: str | None, what: str) -> T | None:
    if text is None:
        return None
    try:
        return load(json.loads(text))
    except UNREADABLE:
        report_damage(f"In format 1, {what}", "The upgrade passes it over.")
        return None


def page(store: Store, table: Table, after: str | None = None, prefix: str = "") -> dict[str, str]:
    return dict(store.scan(table, prefix=prefix, after=after, limit=_ROWS_AT_ONCE))


def rows(store: Store, table: Table, prefix: str) -> Iterator[tuple[str, str]]:
    """Yield the rows under a prefix, and leave it out of their keys."""
    after = None
    while found := page(store, table, after, prefix):
        yield from ((key.removeprefix(prefix), text) for key, text in found.items())
        after = list(found)[-1]


def log(store: Store, name: str, after: int, load: Callable[[Any], T]) -> Iterator[tuple[int, T]]:
    while records := store.format1.tail(name, after, _RECORDS_AT_ONCE).records:
        for number, text in records:
            if record := read(load, text, f"record {number} of the log {name!r}"):
                yield number, record
        after = records[-1][0]

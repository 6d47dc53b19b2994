"""From when each entry in the code is owed, given what earlier deploys declared."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

from anchorbeat.model.clock_steps import CLOCK_CORRECTION
from anchorbeat.model.entry import Entry
from anchorbeat.model.records import Cursor, DeclaredEntry
from anchorbeat.triggers.instants import HOUR

# An entry that the leader's code has lacked for less than this is taken to be part of a
# rolling deploy, and is caught up when it returns.
ROLLOUT = HOUR


class Admission(NamedTuple):
    since: int
    # Why runs that an earlier version planned will not be sent, if that is so.
    dropped: str = ""


def admit(entry: Entry, known: DeclaredEntry | None, first_seen: int, now: int) -> Admission:
    if known is None:
        return Admission(first_seen)
    if known.fingerprint != entry.fingerprint:
        return Admission(max(first_seen, known.since), dropped="the trigger changed")
    if has_lapsed(known, now):
        return Admission(max(first_seen, known.since), dropped="it was absent from the code")
    return Admission(known.since)


def has_lapsed(known: DeclaredEntry, now: int) -> bool:
    return known.left is not None and now - known.left_at > ROLLOUT


def plausible(since: int, cursor: Cursor, now: int) -> int:
    """Return `since`, unless it was stamped by a clock that was far ahead."""
    latest = max(now, cursor.instant)
    return since if since <= latest + CLOCK_CORRECTION else latest


def digest(entries: Iterable[Entry]) -> str:
    names = "\n".join(sorted(entry.name for entry in entries))
    return blake2b(names.encode(), digest_size=8).hexdigest()

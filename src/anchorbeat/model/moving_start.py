"""A `start` in code that is read from the clock, and so would put off the next run at each deploy.

One process cannot tell that from a time that was typed, but two can: between them it has moved
as far as the clock has. The entry then keeps its first start.
"""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, time, timedelta, tzinfo
from functools import lru_cache
from itertools import product

from anchorbeat.errors import InvalidSchedule
from anchorbeat.model.declared import DeclaredEntry
from anchorbeat.model.entry import Entry
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.datetimes import DEFAULT_ANCHOR
from anchorbeat.triggers.instants import to_datetime

_DAY, _HOUR = timedelta(days=1), timedelta(hours=1)
# An app reads the clock up to this long before its entries are loaded.
_IMPORTING = timedelta(minutes=2)


@lru_cache(maxsize=4096)
def start_of(trigger: Trigger) -> str | None:
    return trigger.outline().get("start")


def follow(entry: Entry, known: DeclaredEntry | None, read_at: int) -> tuple[Entry, DeclaredEntry]:
    """Return an entry that was loaded at an instant as it is to run, and its row."""
    row = DeclaredEntry.of(entry)
    if not row.rule or (start := row.rule.get("start")) is None:
        return entry, row
    if known and _follows_clock(known, start, read_at, entry.trigger.zone):
        entry = as_run(entry, known)
        row, first_read = DeclaredEntry.of(entry), known.read_at
    else:
        first_read = None  # It has stood still while the clock went on, so it was typed.
    is_same = known is not None and known.written_start == start
    return entry, row._replace(written_start=start, read_at=first_read if is_same else read_at)


def as_run(entry: Entry, known: DeclaredEntry) -> Entry:
    """Return the entry with the start that the scheduler uses, if its own may be the clock's."""
    trigger, kept = entry.trigger, (known.rule or {}).get("start")
    if known.read_at is not None and kept and start_of(trigger) not in (None, kept):
        with suppress(InvalidSchedule):
            rule = rule_from_json(trigger.outline() | {"start": kept})
            return replace(entry, trigger=rule.bind(entry.name, trigger.zone))
    return entry


def _follows_clock(known: DeclaredEntry, start: str, read_at: int, zone: tzinfo) -> bool:
    if known.read_at is None or known.written_start is None or known.has_lapsed(read_at):
        return False
    old, new = datetime.fromisoformat(known.written_start), datetime.fromisoformat(start)
    if (old.tzinfo is None) != (new.tzinfo is None):
        return False
    moved, is_kept = new - old, known.written_start != (known.rule or {}).get("start")
    # Somebody who tries an entry out may well type a time a few minutes after the last one.
    is_round = not (old.second or old.microsecond or new.second or new.microsecond)
    if is_round and not is_kept and timedelta() < abs(moved) < 5 * _IMPORTING:
        return False
    # The clock may have been read in the entry's zone, in UTC or in the machine's.
    for reader in (zone, UTC, None):
        then, now = (
            to_datetime(each).astimezone(reader).replace(tzinfo=None)
            for each in (known.read_at, read_at)
        )
        drift = moved - (now - then)
        if new.date() == DEFAULT_ANCHOR.date():  # A time of day alone.
            drift = (drift + _DAY / 2) % _DAY - _DAY / 2
        if abs(drift) <= _IMPORTING or _is_rounded(new.replace(tzinfo=None), moved, then, now):
            return True
    return False


def _is_rounded(start: datetime, moved: timedelta, then: datetime, now: datetime) -> bool:
    """Whether it goes with the clock in whole days or hours, as `date.today()` does."""
    midnight = datetime.combine(then, time())
    readings = product((then, then - _IMPORTING), (now, now - _IMPORTING), (_DAY, _HOUR))
    return any(
        abs(start - late) <= 2 * unit
        and moved == ((late - midnight) // unit - (early - midnight) // unit) * unit
        for early, late, unit in readings
    )

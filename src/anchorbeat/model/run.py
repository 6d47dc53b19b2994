"""A run: one entry at one planned instant, and how it is identified in a message."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha1
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import to_datetime

HEADER = "anchorbeat"

_ID_SPACE = UUID("6f1d7c0e-3b52-4c8a-9a47-5e2b8d90c1f3").bytes
_VARIANT = {digit: "89ab"[int(digit, 16) % 4] for digit in "0123456789abcdef"}


@dataclass(frozen=True, slots=True)
class Run:
    """What `current_run()`, `when` and `for_each` see. Times are in the trigger's zone."""

    name: str
    scheduled_at: datetime
    # The neighbouring planned runs, whether or not they were sent.
    previous_at: datetime | None
    next_at: datetime | None
    # The item's key, in a task sent by `for_each`.
    key: str | None = None
    last_success_at: datetime | None = None

    @classmethod
    def of(
        cls,
        name: str,
        trigger: Trigger,
        planned: int,
        key: str | None = None,
        previous: int | None = None,
    ) -> "Run":
        a, b, c = _moments(trigger, planned)
        return cls(name, a, b if previous is None else to_datetime(previous, trigger.zone), c, key)

    def to_header(self) -> dict[str, str | None]:
        times = _times(self.scheduled_at, self.previous_at, self.next_at)
        return {"entry": self.name, "key": self.key, **times}

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "Run":
        def moment(text: str) -> datetime:
            parsed = datetime.fromisoformat(text)
            return parsed.astimezone(ZoneInfo(header["zone"])) if header["zone"] else parsed

        return cls(
            header["entry"],
            moment(header["scheduled_at"]),
            moment(header["previous_at"]) if header["previous_at"] else None,
            moment(header["next_at"]) if header["next_at"] else None,
            header.get("key"),
        )


def header_times(trigger: Trigger, planned: int) -> dict[str, str | None]:
    """Return the part of the header that all entries with one trigger have in common."""
    return _times(*_moments(trigger, planned))


def _times(
    scheduled_at: datetime, previous_at: datetime | None, next_at: datetime | None
) -> dict[str, str | None]:
    return {
        "scheduled_at": scheduled_at.isoformat(),
        "previous_at": previous_at.isoformat() if previous_at else None,
        "next_at": next_at.isoformat() if next_at else None,
        "zone": getattr(scheduled_at.tzinfo, "key", None),
    }


def labelled(kwargsrepr: str | None, header: Mapping[str, Any]) -> str:
    """Add the entry and its planned time to the one free text that monitors such as Flower show."""
    # As a comment, because Flower's search reads that text as a Python literal.
    return f"{kwargsrepr or '{}'}  # {header['entry']!r} at {header['scheduled_at']}"


def run_id(namespace: str, name: str, planned: int, key: str | None = None) -> str:
    """Return the task id on which every process agrees.

    The named schedule is left out, so that an entry that moves between two is not run by both.
    """
    # Lengths keep the parts apart, whatever characters they hold.
    text = f"{len(namespace)}:{namespace}{len(name)}:{name}{planned}"
    return derived_id(text if key is None else f"{text}:{key}")


def derived_id(text: str) -> str:
    """Return `str(uuid5(...))`, in a third of its time."""
    h = sha1(_ID_SPACE + text.encode(), usedforsecurity=False).hexdigest()
    return f"{h[:8]}-{h[8:12]}-5{h[13:16]}-{_VARIANT[h[16]]}{h[17:20]}-{h[20:32]}"


def _moments(trigger: Trigger, planned: int) -> tuple[datetime, datetime | None, datetime | None]:
    zone = trigger.zone

    def neighbour(ask: Callable[[int], int | None]) -> datetime | None:
        try:
            instant = ask(planned)
        except InvalidSchedule:  # A user's trigger that fails elsewhere must not cost this run.
            return None
        return None if instant is None else to_datetime(instant, zone)

    return to_datetime(planned, zone), neighbour(trigger.before), neighbour(trigger.after)

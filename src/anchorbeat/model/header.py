"""The header of a scheduled message: the one contract between beats and workers of any release.

    version       1. Messages of the first release have none, and mean the same
    entry, key    the entry's name, and the item's key in a fan-out
    token         differs between sendings of one run, and is kept by redeliveries and retries
    scheduled_at, previous_at, next_at, zone      what `current_run()` gives
    overlap       the entry's policy
    run, step, later      in a canvas: the run's own task id, this step's number, and the steps
                          that can only start if this one succeeds

A worker ignores fields that it does not know. For speed, the envelopes in `integration.publish`
encode `own_fields` themselves, and are used only if that gives the same message.
"""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from anchorbeat.model.entry import Overlap
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.run import Run
from anchorbeat.triggers.instants import to_instant

HEADER = "anchorbeat"
VERSION = 1

Fields = dict[str, Any]


def shared_fields(message: OutgoingMessage) -> Fields:
    """Return the fields that follow from the trigger, the planned time and the overlap policy."""
    run = Run.of(message.entry.name, message.entry.trigger, message.planned)
    return {"version": VERSION, **_times(run), "overlap": message.entry.policy.overlap}


def own_fields(message: OutgoingMessage, token: str) -> Fields:
    fields = {"entry": message.entry.name, "token": token}
    return {**fields, "key": message.item.key} if message.item else fields


def for_step(fields: Fields, run_id: str, step: int, later: list[int]) -> Fields:
    """Return the header of one task in a canvas, or of one that `replace()` sends."""
    return {"run": run_id, **fields, "step": step, "later": later}


def for_run(run: Run) -> Fields:
    """Return just what `current_run()` reads."""
    return {"entry": run.name, "key": run.key, **_times(run)}


def run_of(fields: Mapping[str, Any]) -> Run:
    def moment(text: str) -> datetime:
        parsed = datetime.fromisoformat(text)
        return parsed.astimezone(ZoneInfo(fields["zone"])) if fields["zone"] else parsed

    neighbours = (moment(fields[at]) if fields[at] else None for at in ("previous_at", "next_at"))
    previous_at, next_at = neighbours
    return Run(
        fields["entry"], moment(fields["scheduled_at"]), previous_at, next_at, fields.get("key")
    )


def labelled(kwargsrepr: str | None, fields: Mapping[str, Any]) -> str:
    """Add the entry and its planned time to the one free text that monitors such as Flower show."""
    # As a comment, because Flower's search reads that text as a Python literal.
    return f"{kwargsrepr or '{}'}  # {fields['entry']!r} at {fields['scheduled_at']}"


class Header(NamedTuple):
    """The fields as a worker needs them."""

    entry: str
    key: str | None
    token: str
    planned: int
    overlap: Overlap
    # The time to the entry's next run, or 0.
    period: int = 0
    # Set only in a canvas, and after `replace()`.
    run_id: str | None = None
    step: int = 0
    later: tuple[int, ...] = ()

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Header":
        """Raise LookupError, TypeError or ValueError for what is no header."""
        times = fields["scheduled_at"], fields["next_at"] or fields["scheduled_at"]
        planned, following = (to_instant(datetime.fromisoformat(text)) for text in times)
        own = fields["entry"], fields.get("key"), fields["token"]
        place = fields.get("run"), int(fields.get("step", 0)), tuple(fields.get("later", ()))
        return cls(*own, planned, fields["overlap"], following - planned, *place)


def _times(run: Run) -> Fields:
    return {
        "scheduled_at": run.scheduled_at.isoformat(),
        "previous_at": run.previous_at.isoformat() if run.previous_at else None,
        "next_at": run.next_at.isoformat() if run.next_at else None,
        "zone": getattr(run.scheduled_at.tzinfo, "key", None),
    }

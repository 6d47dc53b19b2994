"""The header of a scheduled message: the one contract between beats and workers of any release.

    version       2. Messages of the first release have none
    entry, key    the entry's name, and the item's key in a fan-out
    id            the task id that this header is for. On any other message it means nothing
    token         differs between sendings of one run, and is kept by redeliveries and retries
    scheduled_at, previous_at, next_at, zone      what `current_run()` gives
    overlap       the entry's policy
    store         the identity of the store that has the run's record
    schedule      the named schedule
    sent_at       when it was sent, in microseconds
    incremental   true if the entry is
    born          the entry's incarnation, if its name was in use before
    position, request, part, kind      the record's key and kind, where they cannot be derived
    run, step, steps, later      in a canvas: the run's own task id, this step's number, how many
                                 there are, and those that can only start if this one succeeds
    attempt       after `replace()`, what is added to the message's count of retries
    replaces      after `replace()`, the number of the step whose task was replaced
    added         the range of the numbers of the steps that a task has added to its run

A worker ignores fields that it does not know.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from itertools import count
from typing import Any
from zoneinfo import ZoneInfo

from anchorbeat.model.canvas import Signature, steps_of, with_ids
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Overlap
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.record import RunKey, SentBy, part_of
from anchorbeat.model.run import Run, derived_id
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import to_instant

HEADER = "anchorbeat"
VERSION = 2

Fields = dict[str, Any]


def shared_fields(message: OutgoingMessage, store: str, sent_at: int) -> Fields:
    """Return the fields that are the same for the messages that have one `sharing_key`."""
    policy = message.entry.policy
    fields = {
        "version": VERSION,
        **times_around(message.entry.trigger, message.planned, message.previous),
        "overlap": policy.overlap,
        "store": store,
        "schedule": policy.schedule,
        "sent_at": sent_at,
    }
    if policy.incremental:
        fields["incremental"] = True
    if message.entry.born:
        fields["born"] = message.entry.born
    if message.position != message.planned or message.request:
        fields["position"] = message.position
    if message.request:
        fields |= {"request": message.request, "part": message.key.part, "kind": message.kind}
    return fields


def sharing_key(message: OutgoingMessage) -> object:
    entry = message.entry
    if message.request or message.position != message.planned or entry.born:
        return message
    policy = entry.policy
    return (
        id(entry.trigger),
        message.planned,
        message.previous,
        policy.incremental,
        policy.overlap,
        policy.schedule,
    )


def own_fields(message: OutgoingMessage, task_id: str, token: str) -> Fields:
    fields = {"entry": message.entry.name, "id": task_id, "token": token}
    return {**fields, "key": message.item.key} if message.item else fields


def without_own(fields: Fields) -> Fields:
    """Return all but the fields that `own_fields` gives."""
    return {k: v for k, v in fields.items() if k not in ("entry", "id", "token", "key")}


def stamped(canvas: Mapping[str, Any], task_id: str, headers: Mapping[str, Any]) -> Signature:
    """Return a copy in which every id derives from the run's, and every task has our headers.

    As with `apply_async(task_id=...)`, the run's id names a group itself, else the last task.
    """
    copy = with_ids(canvas, task_id, (derived_id(f"{task_id}/{n}") for n in count()))
    steps = list(steps_of(copy, []))
    numbers = {id(task): number for number, (task, _) in enumerate(steps)}
    for number, (task, later) in enumerate(steps):
        options = task["options"]
        own = {
            **headers[HEADER],
            "id": options["task_id"],
            "run": headers[HEADER]["id"],
            "step": number,
            "steps": len(steps),
            "later": [numbers[id(other)] for other in later],
        }
        options["headers"] = {**headers, **(options.get("headers") or {}), HEADER: own}
    return copy


def stamp_replacement(canvas: Signature, fields: Fields, retries: int, first_number: int) -> None:
    """Make the tasks that replace a task part of its run.

    The last of them goes on with the replaced task's step, as its next attempt. The others get new
    steps, numbered from `first_number`.
    """

    def replaces_it(task: Signature) -> bool:
        # The rest of the task's chain is in the canvas too, and keeps the header that it has.
        options = task["options"]
        known_as = (options.get("headers") or {}).get(HEADER, {}).get("id", "")
        return bool(options.get("task_id") != known_as or known_as == fields["id"])

    steps = [(task, later) for task, later in steps_of(canvas, []) if replaces_it(task)]
    step, added = fields.get("step", 0), range(first_number, first_number + len(steps) - 1)
    numbers = {id(task): number for (task, _), number in zip(steps, [*added, step], strict=True)}
    for task, later in steps:
        needing_it = [numbers[id(other)] for other in later if id(other) in numbers]
        needing_it += fields.get("later", [])
        options = task["options"]
        own = for_added_step(fields, options.get("task_id"), numbers[id(task)], added, needing_it)
        own |= {"replaces": step, "attempt": fields.get("attempt", 0) + retries + 1}
        options["headers"] = {**(options.get("headers") or {}), HEADER: own}


def for_added_step(
    fields: Fields, task_id: str | None, step: int, added: range, later: list[int]
) -> Fields:
    """Return the header of a task that another task, which has `fields`, adds to its run."""
    own = {"id": task_id, "step": step, "later": later, "added": [added.start, added.stop]}
    return {"run": fields.get("id"), **fields, **own, "replaces": None}


def for_run(run: Run) -> Fields:
    """Return just what `current_run()` reads."""
    last_success_at = run.last_success_at and run.last_success_at.isoformat()
    return {"entry": run.name, "key": run.key, "last_success_at": last_success_at, **_times(run)}


def run_of(fields: Mapping[str, Any]) -> Run:
    planned = datetime.fromisoformat(fields["scheduled_at"])
    zone = ZoneInfo(fields["zone"]) if fields["zone"] else planned.tzinfo
    previous_at, next_at, last_success_at = (
        datetime.fromisoformat(text).astimezone(zone) if (text := fields.get(name)) else None
        for name in ("previous_at", "next_at", "last_success_at")
    )
    return Run(
        fields["entry"],
        planned.astimezone(zone),
        previous_at,
        next_at,
        fields.get("key"),
        last_success_at,
    )


def is_for(fields: Mapping[str, Any], task_id: str) -> bool:
    """Whether a header is the task's own, and not one that a user has passed on to another."""
    return fields.get("id") in (None, task_id)


def labelled(kwargsrepr: str | None, fields: Mapping[str, Any]) -> str:
    """Add the entry and its planned time to the one free text that monitors such as Flower show."""
    # As a comment, because Flower's search reads that text as a Python literal.
    return f"{kwargsrepr or '{}'}  # {fields['entry']!r} at {fields['scheduled_at']}"


@dataclass(slots=True)
class Header:
    """The fields as a worker needs them."""

    key: RunKey
    item: str | None
    token: str
    planned: int
    # The time to the entry's next run, or 0.
    period: int
    overlap: Overlap
    store: str
    schedule: str
    sent_at: int
    kind: SentBy
    run_id: str | None
    step: int
    steps: int
    later: tuple[int, ...]
    attempt: int
    added: range = range(0)
    replaces: int | None = None
    # The planned time of the run before.
    previous: int | None = None
    incremental: bool = False
    born: int = 0

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> "Header":
        """Raise LookupError, TypeError or ValueError for what is no header."""
        get, planned = fields.get, _instant(fields["scheduled_at"])
        item = None if get("key") is None else str(fields["key"])
        position, part = int(get("position", planned)), get("part") or part_of(item)
        return cls(
            RunKey(str(fields["entry"]), position, str(get("request", "")), str(part)),
            item,
            str(fields["token"]),
            planned,
            _instant(fields["next_at"]) - planned if fields["next_at"] else 0,
            fields["overlap"],
            str(get("store", "")),
            str(get("schedule", DEFAULT_SCHEDULE)),
            int(get("sent_at", 0)),
            get("kind", "sent"),
            get("run") or get("id"),
            int(get("step", 0)),
            int(get("steps", 1)),
            tuple(map(int, get("later", ()))),
            int(get("attempt", 0)),
            range(*get("added", (0, 0))),
            get("replaces"),
            _instant(fields["previous_at"]) if get("previous_at") else None,
            bool(get("incremental")),
            int(get("born", 0)),
        )


@lru_cache(maxsize=256)
def _instant(text: str) -> int:
    return to_instant(datetime.fromisoformat(text))


@lru_cache(maxsize=8192)
def times_around(trigger: Trigger, planned: int, previous: int | None) -> Fields:
    """Return the fields for a run and its neighbours, which the entries of a trigger share."""
    return _times(Run.of("", trigger, planned, None, previous))


def _times(run: Run) -> Fields:
    return {
        "scheduled_at": run.scheduled_at.isoformat(),
        "previous_at": run.previous_at.isoformat() if run.previous_at else None,
        "next_at": run.next_at.isoformat() if run.next_at else None,
        "zone": getattr(run.scheduled_at.tzinfo, "key", None),
    }

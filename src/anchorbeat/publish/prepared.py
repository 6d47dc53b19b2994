"""What is the same for every run of an entry: its template, and its arguments as they are sent.

The leader has this worked out in spare time before a run is due, so that a burst does as little as
possible. It is kept for as long as the entry runs often.
"""

import pickle
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from celery import Celery

from anchorbeat.model import canvas
from anchorbeat.model.entry import Entry
from anchorbeat.model.header import HEADER, Fields
from anchorbeat.model.message import Item
from anchorbeat.publish.envelope import NAME_HEADER, EncodedCall, encode_call
from anchorbeat.publish.template import BEAT_HEADER, Call, TaskTemplate
from anchorbeat.settings import Settings

# In a template, this stands for the name of whichever entry is being sent.
OWN_NAME = "anchorbeat-entry-name"

_KEPT_SECONDS = 90
_MOST_CALLS = 150_000

# Given to a canvas as a whole, these do not simply go to its first tasks.
_SPREAD_BY_CELERY = {"link", "link_error", "headers"}


@dataclass(slots=True)
class PreparedCall:
    template: TaskTemplate
    call: Call
    # Its `countdown`, or its `eta` as a header has it.
    start: timedelta | str | None
    _encoded: EncodedCall | None = None

    def encoded(self, route: Mapping[str, Any]) -> EncodedCall:
        if self._encoded is not None:
            return self._encoded
        body = self.template.serialized(self.call, route)
        encoded = encode_call(self.call.argsrepr, self.call.kwargsrepr, body)
        if self.template.fixed_route is not None:  # A router may choose another serializer.
            self._encoded = encoded
        return encoded


# The calls that start a run. Only a group has more than one.
Prepared = tuple[PreparedCall, ...]


class PreparedCalls:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._always_apply_async = Settings.of(app).always_apply_async
        self._templates: dict[tuple[str, bytes], TaskTemplate | None] = {}
        # Two generations: what neither has used is let go, so memory follows what is due.
        self._recent: dict[Entry, Prepared] = {}
        self._older: dict[Entry, Prepared] = {}
        self._aged_at = time.monotonic()

    def age(self) -> bool:
        """Start a new generation if it is time to, and return whether it was."""
        if time.monotonic() - self._aged_at < _KEPT_SECONDS:
            return False
        self._aged_at = time.monotonic()
        self._recent, self._older = {}, self._recent
        in_use = {each.template for prepared in self._older.values() for each in prepared}
        self._templates = {
            key: template for key, template in self._templates.items() if template in in_use
        }
        return True

    def get(self, entry: Entry, item: Item | None, *, is_ahead: bool = False) -> Prepared:
        """Return the prepared calls of one run or item, or none if it needs `apply_async`."""
        if item is None and (prepared := self._recent.get(entry)):
            return prepared
        if self._always_apply_async:
            return ()
        if item is not None or entry.lazy_arguments:
            return () if entry.canvas else self._build(entry, item)
        known = self._older.pop(entry, None)
        prepared = known or self._build(entry, None)
        # A million stored entries may each pass through once, and keeping those would only fill
        # memory. A stored entry is kept once the leader has asked for it ahead of time.
        is_kept = known or is_ahead or not entry.stored
        if prepared and is_kept and len(self._recent) < _MOST_CALLS:
            self._recent[entry] = prepared
        return prepared

    def prepare(self, entry: Entry, *, for_envelope: bool) -> None:
        if len(self._recent) < _MOST_CALLS and not entry.lazy_arguments:
            prepared = () if entry.policy.for_each else self.get(entry, None, is_ahead=True)
            for each in prepared:
                if for_envelope and each.template.fixed_route is not None:
                    each.encoded(each.template.fixed_route)

    def _build(self, entry: Entry, item: Item | None) -> Prepared:
        if entry.canvas is not None:
            built = [self._build(first, None) for first in _first_entries(entry)]
            is_fixed = all(each and each[0].template.fixed_route is not None for each in built)
            return tuple(each[0] for each in built) if is_fixed else ()
        options, start = _without_start(entry.options)
        # Every entry from django-celery-beat has its own name in a header. With a blank there,
        # they can all share a template, unless there is a routing function that may read it.
        headers, template = options.get("headers") or {}, None
        if headers.get(NAME_HEADER) == entry.name:
            blanked = {**options, "headers": {**headers, NAME_HEADER: OWN_NAME}}
            template = self._template(entry, item, blanked)
        if template is None or template.fixed_route is None:
            template = self._template(entry, item, options)
        if template is None:
            return ()
        return (PreparedCall(template, template.call(*arguments(entry, item)), start),)

    def _template(
        self, entry: Entry, item: Item | None, options: Mapping[str, Any]
    ) -> TaskTemplate | None:
        try:
            key = (entry.task, pickle.dumps(dict(options)) if options else b"")
        except Exception:  # Options that cannot be compared are not shared.
            return None
        if key not in self._templates:
            # Lazy arguments stay as they are here: they are called once, for the real message.
            args, kwargs = _with_item(entry, item)
            self._templates[key] = TaskTemplate.of(self._app, entry.task, options, args, kwargs)
        return self._templates[key]


def _without_start(options: Mapping[str, Any]) -> tuple[Mapping[str, Any], timedelta | str | None]:
    """Take out a usual `countdown` or `eta`. Entries that differ only there share a template."""
    if not options:
        return options, None
    rest = dict(options)
    countdown, eta = rest.pop("countdown", None) or 0, rest.pop("eta", None)
    if isinstance(countdown, int | float) and countdown >= 0 and isinstance(eta, datetime | None):
        return rest, timedelta(seconds=countdown) or (eta.isoformat() if eta else None)
    return options, None


def arguments(entry: Entry, item: Item | None) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    return _with_item(entry.evaluated(), item)


def _with_item(entry: Entry, item: Item | None) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    if item is None:
        return entry.args, entry.kwargs
    return entry.args + item.args, {**entry.kwargs, **item.kwargs}


class Start(NamedTuple):
    """What one run adds to the call of a first task."""

    # Our header, which has the task's id.
    fields: Fields
    # Celery's headers for a member of a group.
    group: dict[str, Any]
    # The rest of a chain, last step first.
    chain: list[canvas.Signature] | None


def _first_entries(entry: Entry) -> list[Entry]:
    """Return an entry for each task that beat sends to start a canvas.

    That is done only for a chain or a group of plain tasks, whose messages are much like those of
    single tasks. For any other canvas this returns nothing, and it is left to Celery: a chord, for
    one, also writes to the result backend.
    """
    whole = entry.canvas or {}
    kind, steps = whole.get("subtask_type"), (whole.get("kwargs") or {}).get("tasks", ())
    given = {name: value for name, value in entry.options.items() if name != "headers"}
    options = {**(whole.get("options") or {}), **given}
    if (
        kind not in ("chain", "group")
        or len(steps) < 2
        or any(step.get("subtask_type") for step in steps)
        or whole.get("args")
        or whole.get("immutable")
        or options.keys() & _SPREAD_BY_CELERY
    ):
        return []
    return [_as_entry(entry, step, options) for step in (steps[:1] if kind == "chain" else steps)]


def canvas_starts(
    entry: Entry, task_id: str, headers: dict[str, Any], reply_to: str
) -> Iterator[Start]:
    """Yield what a run adds to each of the canvas's first tasks."""
    assert entry.canvas is not None
    whole = canvas.stamped(entry.canvas, task_id, headers)
    steps = whole["kwargs"]["tasks"]
    if whole["subtask_type"] == "group":
        for index, step in enumerate(steps):
            yield Start(fields_of(step), {"group": task_id, "group_index": index}, None)
    else:
        for step in steps[1:]:
            step["options"].setdefault("reply_to", reply_to)
        yield Start(fields_of(steps[0]), {}, steps[:0:-1])


def _as_entry(entry: Entry, step: canvas.Signature, options: dict[str, Any]) -> Entry:
    args, kwargs = ((), {}) if step.get("immutable") else (entry.args, entry.kwargs)
    own = step.get("options") or {}
    headers = {**(entry.options.get("headers") or {}), BEAT_HEADER: True}
    return replace(
        entry,
        task=step["task"],
        args=(*args, *(step.get("args") or ())),
        kwargs={**(step.get("kwargs") or {}), **kwargs},
        options={**own, **options, "headers": {**headers, **(own.get("headers") or {})}},
        canvas=None,
    )


def fields_of(step: canvas.Signature) -> Fields:
    """Return our header from one step of a canvas."""
    fields: Fields = step["options"]["headers"][HEADER]
    return fields

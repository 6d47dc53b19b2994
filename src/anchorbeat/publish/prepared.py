"""What is the same for every run of an entry, kept for as long as the entry runs often."""

import pickle
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from celery import Celery

from anchorbeat.model.entry import Entry
from anchorbeat.model.message import Item
from anchorbeat.publish import flat_canvas, known_fields
from anchorbeat.publish.envelope import Envelope
from anchorbeat.publish.template import Call, TaskTemplate
from anchorbeat.settings import Settings

_KEPT_SECONDS = 90
_MOST_CALLS = 150_000


@dataclass(slots=True)
class PreparedCall:
    template: TaskTemplate
    call: Call
    # Its `countdown`, or its `eta` as a header has it.
    start: timedelta | str | None
    _encoded: Any = None

    def encoded(self, route: Mapping[str, Any], kind: type[Envelope]) -> Any:
        if self._encoded is not None:
            return self._encoded
        body = self.template.serialized(self.call, route)
        encoded = kind.encode_call(self.call.argsrepr, self.call.kwargsrepr, body)
        if self.template.fixed_route is not None:  # A router may choose another serializer.
            self._encoded = encoded
        return encoded

    def route_of(
        self, entry: Entry, task_id: str, inputs: tuple[Any, ...], routed: Mapping[str, Any]
    ) -> Mapping[str, Any] | None:
        """Return the route, if Celery is about to build this very message but for its headers."""
        template, call, option = self.template, self.call, entry.options.get
        own = (task_id, template.name, call.args, call.kwargs, option("countdown"), option("eta"))
        positional, keywords = template.inputs
        route, fixed = {**routed, "headers": None}, template.fixed_route
        given = {name: route.pop(name, None) for name in keywords}
        if inputs != own + positional[len(own) :] or given != keywords:
            return None
        if fixed is None:
            return route if route.keys() <= known_fields.ROUTE else None
        return fixed if route == {**fixed, "headers": None} else None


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
        # Stored entries may stream through in millions. One that stays is prepared in spare time.
        is_kept = known or is_ahead or not entry.stored
        if prepared and is_kept and len(self._recent) < _MOST_CALLS:
            self._recent[entry] = prepared
        return prepared

    def prepare(self, entry: Entry, kind: type[Envelope] | None) -> None:
        if len(self._recent) < _MOST_CALLS and not entry.lazy_arguments:
            prepared = () if entry.policy.for_each else self.get(entry, None, is_ahead=True)
            for each in prepared:
                if kind and each.template.fixed_route is not None:
                    each.encoded(each.template.fixed_route, kind)

    def _build(self, entry: Entry, item: Item | None) -> Prepared:
        if entry.canvas is not None:
            built = [self._build(first, None) for first in flat_canvas.first_entries(entry)]
            is_fixed = all(each and each[0].template.fixed_route is not None for each in built)
            is_plain = is_fixed and not any(each[0].template.is_wrapped for each in built)
            return tuple(each[0] for each in built) if is_plain else ()
        options, start = _without_start(entry.options)
        try:
            key = (entry.task, pickle.dumps(dict(options)) if options else b"")
        except Exception:  # Options that cannot be compared are not shared.
            return ()
        if key not in self._templates:
            # Lazy arguments stay as they are here: they are called once, for the real message.
            args, kwargs = _with_item(entry, item)
            self._templates[key] = TaskTemplate.of(self._app, entry.task, options, args, kwargs)
        if (template := self._templates[key]) is None:
            return ()
        return (PreparedCall(template, template.call(*arguments(entry, item)), start),)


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

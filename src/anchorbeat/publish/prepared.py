"""What is the same for every run of an entry: its template, and its arguments as they are sent.

The leader has this worked out in spare time before a run is due, so that a burst does as little as
possible. It is kept for as long as the leader keeps the entry in memory.
"""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any
from weakref import WeakKeyDictionary

from celery import Celery
from kombu.utils.functional import LRUCache

from anchorbeat.model import canvas
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import Item
from anchorbeat.publish.envelope import NAME_HEADER
from anchorbeat.publish.template import BEAT_HEADER, Call, TaskTemplate
from anchorbeat.settings import Settings

# In a template, this stands for the name of whichever entry is being sent.
OWN_NAME = "anchorbeat-entry-name"

_MOST_TEMPLATES = 10_000

# Given to a canvas as a whole, these do not simply go to its first tasks.
_SPREAD_BY_CELERY = {"link", "link_error", "headers"}


class PreparedCalls:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._always_apply_async = Settings.of(app).always_apply_async
        # By task and options. There is a limit, since each entry may have options of its own.
        self._templates: dict[tuple[str, bytes], TaskTemplate | None] = LRUCache(_MOST_TEMPLATES)
        self._kept = WeakKeyDictionary[Entry, list[Call]]()

    def get(self, entry: Entry, item: Item | None) -> list[Call]:
        """Return the calls that start a run or an item, or none if that needs `apply_async`.

        Only a group has more than one.
        """
        if item is None and (calls := self._kept.get(entry)):
            return calls
        has_own_arguments = item is not None or entry.lazy_arguments
        if self._always_apply_async or (entry.canvas and has_own_arguments):
            return []
        calls = self._build_canvas(entry) if entry.canvas else self._build(entry, item)
        if not has_own_arguments:
            self._kept[entry] = calls
        return calls

    def _build_canvas(self, entry: Entry) -> list[Call]:
        built = [self._build(first, None) for first in _first_entries(entry)]
        is_fixed = all(each and each[0].template.fixed_route is not None for each in built)
        return [call for [call] in built] if is_fixed else []

    def _build(self, entry: Entry, item: Item | None) -> list[Call]:
        options, start = _without_start(entry.options)
        # Every entry from django-celery-beat has its own name in a header. With a blank there,
        # they can all share a template, unless there is a routing function that may read it.
        headers, template = options.get("headers") or {}, None
        if headers.get(NAME_HEADER) == entry.name:
            blanked = {**options, "headers": {**headers, NAME_HEADER: OWN_NAME}}
            template = self._template(entry, item, blanked)
        if template is None or template.fixed_route is None:
            template = self._template(entry, item, options)
        return [template.call(*arguments(entry, item), start)] if template else []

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

"""Entries from the code and from the store, as one list in the order of their names."""

import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from heapq import merge
from itertools import groupby, islice, takewhile
from typing import get_args

from anchorbeat.control.context import ControlContext, checked_text
from anchorbeat.control.formatting import clean
from anchorbeat.control.read import counting
from anchorbeat.control.read.entry_views import entry_view, steps_of
from anchorbeat.control.read.snapshots import (
    PAGE,
    Definition,
    definitions,
    holds_in_force,
    snapshots,
)
from anchorbeat.control.views import EntryView, Health, State
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import Entry
from anchorbeat.store.tables import ENTRIES
from anchorbeat.triggers.base import Trigger

# Finds every task's name in a stored row, and perhaps other texts, without decoding it.
_TASK_IN_ROW = re.compile(r'(?:^\[\d+,|\]\],|"task":)("(?:[^"\\]|\\.)*")')
_SPACES = re.compile(r"\s+")
_SPARSE_PAGE = 200


@dataclass(frozen=True)
class Filter:
    prefix: str
    search: str
    health: Health | None
    state: State | None
    finished: bool = True

    def __post_init__(self) -> None:
        checked_text(self.prefix)
        for word, value, kind in (("health", self.health, Health), ("state", self.state, State)):
            if value is not None and value not in get_args(kind):
                choices = ", ".join(get_args(kind))
                raise InvalidSchedule(f"{word}={shown(value)} is not valid: use one of {choices}")

    def passes(self, view: EntryView) -> bool:
        """An entry that is overdue may be failing as well, and one that is paused may be held."""
        is_over = view.state == "finished" and view.health not in ("failing", "overdue")
        if is_over and not (self.finished or self.state):
            return False
        also = {"failing": view.failures, "paused": view.pause, "held": view.hold}
        return all(
            wanted is None or also.get(wanted, wanted == actual)
            for wanted, actual in ((self.health, view.health), (self.state, view.state))
        )


def entries(
    context: ControlContext,
    prefix: str = "",
    search: str = "",
    after: str | None = None,
    page: int = PAGE,
) -> Iterator[Definition]:
    """Yield entries in name order. Only rows that may match are decoded."""
    wanted = _folded(search)
    for name, row in rows(context, prefix, after, PAGE if search else page):
        if not wanted or row is None or _may_match(wanted, name, row):
            entry = context.declared[name] if row is None else context.load(name, row)
            if _matches(wanted, found := Definition(entry, row)):
                yield found


def rows(
    context: ControlContext, prefix: str, after: str | None = None, page: int = PAGE
) -> Iterator[tuple[str, str | None]]:
    """Yield names in order, each with its row unless it is in the code."""
    names, declared = context.declared_names, context.declared
    first = max(bisect_left(names, prefix), 0 if after is None else bisect_right(names, after))
    in_code = takewhile(lambda name: name.startswith(prefix), islice(names, first, None))
    stored = context.repository.scan(ENTRIES, prefix=prefix, after=after, page=page)
    return merge(((name, None) for name in in_code), (r for r in stored if r[0] not in declared))


def views(
    context: ControlContext, chosen: Filter, after: str | None, limit: int | None, at: int | None
) -> Iterator[EntryView]:
    """Yield the entries that pass a filter. Those in trouble are found by their indexes."""
    checked_text(after or "")
    prefix, page = chosen.prefix, min(limit or PAGE, PAGE)
    names = _candidates(context, prefix, chosen.health, chosen.state, after)
    if names is not None:
        wanted = _folded(chosen.search)
        names = (n for n in names if n.startswith(prefix) and (after is None or n > after))
        found: Iterator[Definition] = (
            each for each in definitions(context, names, page) if _matches(wanted, each)
        )
    else:
        # Where many may be passed over, small pages would cost a round trip for every few.
        page = max(page, _SPARSE_PAGE) if chosen.health or chosen.state else page
        found = entries(context, prefix, chosen.search, after, page)
    every = (entry_view(context, each, at) for each in snapshots(context, found, page))
    return islice(filter(chosen.passes, every), limit)


def matching_names(context: ControlContext, chosen: Filter) -> Iterator[str]:
    """Yield the names that pass a filter, reading no more of each entry than it takes to tell."""
    if chosen.health or chosen.state:
        return (view.name for view in views(context, chosen, None, None, None))
    if chosen.search:
        return (entry.name for entry, _ in entries(context, chosen.prefix, chosen.search))
    return (name for name, _ in rows(context, chosen.prefix))


def planned_runs(trigger: Trigger, after: int) -> Iterator[int]:
    planned = trigger.after(after)
    while planned is not None:
        yield planned
        planned = trigger.after(planned)


def _candidates(
    context: ControlContext, prefix: str, health: str | None, state: str | None, after: str | None
) -> Iterable[str] | None:
    """Return names in order that include all that pass the filters, or None if any may."""
    if health == "overdue":
        return sorted(set(counting.maybe_overdue(context)))
    if health == "failing":
        return _distinct(counting.maybe_failing(context, prefix, after))
    if state == "paused":
        return counting.paused_names(context, prefix, after)
    if state == "held":
        longer = {max(prefix, hold.prefix, key=len) for hold in holds_in_force(context)}
        under = (rows(context, each, after) for each in longer)
        return _distinct(merge(*((name for name, _ in each) for each in under)))
    return None


def _distinct(in_order: Iterable[str]) -> Iterator[str]:
    return (name for name, _ in groupby(in_order))


def _matches(wanted: str, found: Definition) -> bool:
    entry = found.entry
    tasks = (entry.task, *steps_of(entry)) if isinstance(entry, Entry) else ()
    return not wanted or any(_contains(text, wanted) for text in (entry.name, *tasks))


def _may_match(wanted: str, name: str, row: str) -> bool:
    return _contains(name, wanted) or any(
        _quoted_contains(task, wanted) for task in _TASK_IN_ROW.findall(row)
    )


@lru_cache(maxsize=1024)
def _quoted_contains(quoted: str, wanted: str) -> bool:
    try:
        return _contains(json.loads(quoted), wanted)
    except ValueError:  # A garbled row.
        return False


def _contains(text: str, wanted: str) -> bool:
    return wanted in _folded(text) or (not text.isprintable() and wanted in _folded(clean(text)))


def _folded(text: str) -> str:
    """Give one spelling to texts that look the same on a page, in any case."""
    if text.isascii() and text.isprintable() and "  " not in text:
        return text.lower()
    return _SPACES.sub(" ", unicodedata.normalize("NFKC", text.casefold()))

"""Entries from the code and from the store, as one list in the order of their names."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from heapq import merge
from itertools import groupby, islice, takewhile
from typing import TypeVar, get_args

from anchorbeat.control.context import ControlContext, Damaged, checked_text
from anchorbeat.control.read.entry_views import EntrySummary, entry_summary, entry_view, steps_of
from anchorbeat.control.read.health import maybe_failing, maybe_overdue, paused_names
from anchorbeat.control.read.snapshots import (
    PAGE,
    Definition,
    Snapshot,
    definitions,
    holds_in_force,
    snapshots,
)
from anchorbeat.control.views import EntryView, Health, Page, State
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import Entry
from anchorbeat.store import Search
from anchorbeat.store.search import needles_for, terms_of, terms_of_row
from anchorbeat.store.tables import ENTRIES
from anchorbeat.triggers.base import Trigger

Shown = TypeVar("Shown", EntryView, EntrySummary)

_SPARSE_PAGE = 200
# An entry's health and state are worked out from its rows, so counting by them reads each entry.
_MOST_COUNTED = 1000
_MOST_NAMES_AT_ONCE = 200_000


@dataclass(frozen=True)
class Filter:
    prefix: str
    search: str
    health: Health | None
    state: State | None
    finished: bool = True
    task: str = ""

    def __post_init__(self) -> None:
        checked_text(self.prefix)
        for word, value, kind in (("health", self.health, Health), ("state", self.state, State)):
            if value is not None and value not in get_args(kind):
                choices = ", ".join(get_args(kind))
                raise InvalidSchedule(f"{word}={shown(value)} is not valid: use one of {choices}")

    @property
    def query(self) -> Search:
        """The part of the filter that the store can answer by itself."""
        return Search(needles_for(self.search, self.task), self.prefix)

    def passes(self, view: EntryView | EntrySummary) -> bool:
        """An entry that is overdue may be failing as well, and one that is paused may be held."""
        is_over = view.state == "finished" and view.health not in ("failing", "overdue")
        if is_over and not (self.finished or self.state):
            return False
        also = {
            "failing": view.failure or view.health == "failing",
            "paused": view.pause,
            "held": view.hold,
        }
        return all(
            wanted is None or also.get(wanted, wanted == actual)
            for wanted, actual in ((self.health, view.health), (self.state, view.state))
        )


def entries(
    context: ControlContext, prefix: str = "", after: str | None = None, page: int = PAGE
) -> Iterator[Definition]:
    """Yield entries in name order."""
    for name, row in rows(context, prefix, after, page):
        yield Definition(context.declared[name] if row is None else context.load(name, row), row)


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
    make: Callable[[ControlContext, Snapshot, int | None], Shown],
    context: ControlContext,
    chosen: Filter,
    past: str | None,
    limit: int | None,
    at: int | None,
    *,
    reverse: bool = False,
) -> Iterator[Shown]:
    """Yield the entries that pass a filter, from just after a name, or backwards from before it."""
    checked_text(past or "")
    page = min(limit or PAGE, PAGE)
    if chosen.health or chosen.state:  # Many may be passed over, at a round trip for each page.
        page = max(page, _SPARSE_PAGE)
    query = chosen.query._replace(past=past, reverse=reverse, limit=page)
    names = _candidates(
        context, query.prefix, chosen.health, chosen.state, None if reverse else past
    )
    found: Iterable[Definition]
    if names is not None:
        if reverse:
            names = sorted((name for name in names if past is None or name < past), reverse=True)
        elif past is not None:
            names = (name for name in names if name > past)
        found = (each for each in definitions(context, names, page) if _is_match(query, each.entry))
    elif query.needles or reverse:
        found = definitions(context, _searched_names(context, query), page)
    else:
        found = entries(context, query.prefix, past, page)
    every = (make(context, each, at) for each in snapshots(context, found, page))
    return islice(filter(chosen.passes, every), limit)


def page_of(
    context: ControlContext, chosen: Filter, past: str | None, limit: int, *, reverse: bool
) -> Page:
    """Return a page and the total. One entry more is read, to tell whether the list goes on."""
    query = chosen.query._replace(
        past=past and checked_text(past), reverse=reverse, limit=limit + 1
    )
    is_exact = True
    if chosen.health or chosen.state:
        found = [*views(entry_view, context, chosen, past, query.limit, None, reverse=reverse)]
        is_all = past is None and len(found) <= limit
        total = len(found) if is_all else count(context, chosen, _MOST_COUNTED + 1)
        if total > _MOST_COUNTED:
            total, is_exact = _MOST_COUNTED, False
    elif query.needles or query.prefix or reverse:
        total, names = _search(context, query)
        found = [entry_view(context, e) for e in snapshots(context, definitions(context, names))]
    else:
        found, total = (
            [*views(entry_view, context, chosen, past, query.limit, None)],
            count(context, chosen),
        )
    goes_on, has_passed_some = len(found) > limit, past is not None
    if reverse:
        return Page(tuple(found[:limit][::-1]), total, is_exact, goes_on, has_passed_some)
    return Page(tuple(found[:limit]), total, is_exact, has_passed_some, goes_on)


def count(context: ControlContext, chosen: Filter, limit: int | None = None) -> int:
    if chosen.health or chosen.state:
        return sum(1 for _ in views(entry_summary, context, chosen, None, limit, None))
    total, _ = _search(context, chosen.query)
    return total if limit is None else min(total, limit)


def matching_names(context: ControlContext, chosen: Filter) -> Iterator[str]:
    """Yield the names that pass a filter, reading no more of each entry than it takes to tell."""
    if chosen.health or chosen.state:
        return (view.name for view in views(entry_summary, context, chosen, None, None, None))
    if chosen.query.needles:
        return _searched_names(context, chosen.query._replace(limit=PAGE))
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
        return sorted(set(maybe_overdue(context)))
    if health == "failing":
        return _distinct(maybe_failing(context, prefix, after))
    if state == "paused":
        return paused_names(context, prefix, after)
    if state == "held":
        longer = {max(prefix, hold.prefix, key=len) for hold in holds_in_force(context)}
        under = (rows(context, each, after) for each in longer)
        return _distinct(merge(*((name for name, _ in each) for each in under)))
    return None


def _distinct(in_order: Iterable[str]) -> Iterator[str]:
    return (name for name, _ in groupby(in_order))


def _search(context: ControlContext, query: Search) -> tuple[int, list[str]]:
    """Search the store and the code together. Return the total, and a page of names."""
    repository, declared = context.repository, context.declared
    # If a stored row has the name of an entry in the code, the entry in the code is the one shown.
    shadowed = repository.get_many(ENTRIES, context.declared_names).items()
    hidden = sum(query.matches(name, terms_of_row(name, row)) for name, row in shadowed)
    if query.needles or query.prefix or query.limit:
        total, stored = repository.search(ENTRIES, query._replace(limit=query.limit + hidden))
    else:
        total, stored = repository.count(ENTRIES), []
    in_code = [name for name, entry in declared.items() if _is_match(query, entry)]
    page = query.page_of([*in_code, *(name for name in stored if name not in declared)])
    return total - hidden + len(in_code), page.keys


def _searched_names(context: ControlContext, query: Search) -> Iterator[str]:
    """Each search is a pass over the store's whole index, so the pages grow quickly."""
    while True:
        _, names = _search(context, query)
        yield from names
        if len(names) < query.limit:
            return
        query = query._replace(past=names[-1], limit=min(20 * query.limit, _MOST_NAMES_AT_ONCE))


def _is_match(query: Search, entry: Entry | Damaged) -> bool:
    terms = ""
    if query.needles and isinstance(entry, Entry):
        terms = terms_of(entry.name, entry.policy.description, [entry.task, *steps_of(entry)])
    elif query.needles:
        terms = terms_of(entry.name)
    return query.matches(entry.name, terms)

"""Entries from the code and from the store, as one list in the order of their names.

The store filters by prefix, search text and task. An entry's health and state are worked out from
several rows, so a filter on those takes a snapshot of each candidate and tests that. Where few
entries are likely to pass, an index names the candidates.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from heapq import merge
from itertools import groupby, islice
from sys import maxsize
from typing import get_args

from anchorbeat.control.context import PAGE, ControlContext, Damaged, checked_text
from anchorbeat.control.read.entry_views import entry_view, steps_of
from anchorbeat.control.read.health import (
    count_failing,
    count_overdue,
    maybe_failing,
    maybe_ok,
    maybe_overdue,
    pauses_without_entry,
)
from anchorbeat.control.read.snapshots import (
    Snapshot,
    edited_names,
    holds_in_force,
    indexed,
    snapshots,
)
from anchorbeat.control.views import Counts, Health, Page, State
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import Entry
from anchorbeat.model.pause import in_force
from anchorbeat.store import END_OF_TIME, Search
from anchorbeat.store.search import needles_for, terms_of, terms_of_row
from anchorbeat.store.tables import ALL, ENTRIES, PAUSES, PROGRESS

# A filter on health or state may pass over many entries, at a round trip for each page.
_SPARSE_PAGE = 200
# Counting by health or state reads each entry, so a page's total stops here.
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

    @cached_property
    def query(self) -> Search:
        """The part of the filter that the store can answer by itself."""
        return Search(needles_for(self.search, self.task), self.prefix)

    def passes(self, snapshot: Snapshot) -> bool:
        is_hidden = snapshot.state == "finished" and not (self.finished or self.state)
        if is_hidden and snapshot.health() not in ("failing", "overdue"):
            return False
        if not (self.health or self.state):
            return True
        # An entry that is overdue may be failing as well, and one that is paused may be held.
        healths = None, snapshot.health(), snapshot.troubles() and "failing"
        states = None, snapshot.state, snapshot.pause and "paused", snapshot.hold and "held"
        is_wanted = self.health in healths and self.state in states
        return is_wanted and _is_match(self.query, snapshot.entry)


def names_under(
    context: ControlContext, prefix: str, after: str | None = None, page: int = PAGE
) -> Iterator[str]:
    """Yield in order the names that start with a prefix."""
    in_code = (n for n in context.declared_names if n.startswith(prefix) and n > (after or ""))
    stored = context.repository.scan(ENTRIES, prefix=prefix, after=after, page=page)
    return _distinct(merge(in_code, (name for name, _ in stored)))


def matching(
    context: ControlContext,
    chosen: Filter,
    past: str | None = None,
    limit: int | None = None,
    *,
    at: int | None = None,
    reverse: bool = False,
) -> Iterator[Snapshot]:
    """Yield the entries that pass a filter, from just after a name, or backwards from before it."""
    least = _SPARSE_PAGE if chosen.health or chosen.state else 1
    page = max(min(limit or PAGE, PAGE), least)
    query = chosen.query._replace(past=past, reverse=reverse, limit=page)
    names = _candidates(context, chosen, query, at)
    found = snapshots(
        context, maybe_ok(context, names) if chosen.health == "ok" else names, page, at=at
    )
    return islice(filter(chosen.passes, found), limit)


def page_of(
    context: ControlContext, chosen: Filter, past: str | None, limit: int, *, reverse: bool
) -> Page:
    """Return a page and the total. One entry more is read, to tell whether the list goes on."""
    most = _MOST_COUNTED if chosen.health or chosen.state else maxsize - 1
    if (chosen.query.needles or reverse) and not (chosen.health or chosen.state):
        # A search is a pass over the whole index, so one has to give both the page and the total.
        query = chosen.query._replace(past=past, reverse=reverse, limit=limit + 1)
        total, names = _search(context, query)
        found = [*snapshots(context, names)]
    else:
        found = [*matching(context, chosen, past, limit + 1, reverse=reverse)]
        is_all = past is None and len(found) <= limit
        total = len(found) if is_all else count(context, chosen, most + 1)
    entries = tuple(entry_view(context, each) for each in found[:limit])
    goes_on, has_passed_some = len(found) > limit, past is not None
    if reverse:
        return Page(entries[::-1], min(total, most), total <= most, goes_on, has_passed_some)
    return Page(entries, min(total, most), total <= most, has_passed_some, goes_on)


def count(context: ControlContext, chosen: Filter, limit: int | None = None) -> int:
    if chosen.health or chosen.state:
        return sum(1 for _ in matching(context, chosen, None, limit))
    total, _ = _search(context, chosen.query)
    return total if limit is None else min(total, limit)


def counts(context: ControlContext) -> Counts:
    declared, stored = len(context.declared), context.repository.count(ENTRIES)
    [pauses] = context.repository.count_due(PAUSES, ALL, context.clock.now() + 1, END_OF_TIME + 1)
    return Counts(
        declared=declared,
        stored=stored,
        paused=pauses - len(pauses_without_entry(context)),
        held=_count_held(context),
        failing=count_failing(context)[0],
        overdue=count_overdue(context)[0],
    )


def _candidates(
    context: ControlContext, chosen: Filter, query: Search, at: int | None
) -> Iterable[str]:
    """Return names in the query's order. They include all that pass the filter, and maybe more."""
    prefix, past = query.prefix, query.past
    after = None if query.reverse else past
    names: Iterable[str]
    if chosen.health == "overdue":
        names = sorted(set(maybe_overdue(context)))
    elif chosen.health == "failing":
        names = _distinct(maybe_failing(context, prefix, after))
    elif chosen.state == "paused":
        rows = context.repository.scan(PAUSES, prefix=prefix, after=after)
        names = (name for name, pauses in rows if in_force(pauses, context.clock.now()))
    elif chosen.state == "held":
        names = _held_names(context, prefix, after)
    # No index can say which entries will have finished by some other time.
    elif chosen.state in ("finishing", "finished", "broken") and at is None and _few_ended(context):
        listed = (name for _, name, _ in indexed(context.repository, PROGRESS, [ALL]))
        names = sorted({*context.declared, *edited_names(context.repository), *listed})
    elif query.needles or query.reverse:
        return _searched_names(context, query)
    else:
        return names_under(context, prefix, after, query.limit)
    if query.reverse:
        return sorted((name for name in names if past is None or name < past), reverse=True)
    return (name for name in names if name > (past or "") and name.startswith(prefix))


def _few_ended(context: ControlContext) -> bool:
    """Whether the index of entries with no run to send is a shorter way than reading every entry.

    That index also has the names that were removed lately, which may outnumber the entries.
    """
    [listed] = context.repository.count_due(PROGRESS, ALL, 0, END_OF_TIME + 1)
    return context.repository.count(ENTRIES) > max(listed, PAGE)


def _count_held(context: ControlContext) -> int:
    """A prefix may hold a million entries, so the store counts them."""
    holds = holds_in_force(context)
    prefixes = {hold.prefix for hold in holds if not hold.is_exact}
    # What is held under a shorter prefix too must not be counted twice.
    outer = tuple(p for p in prefixes if not any(p[:end] in prefixes for end in range(len(p))))
    names = {hold.prefix for hold in holds if hold.is_exact and not hold.prefix.startswith(outer)}
    under_prefixes = sum(_search(context, Search(prefix=prefix))[0] for prefix in outer)
    return under_prefixes + len(context.existing(names))


def _held_names(context: ControlContext, prefix: str, after: str | None) -> Iterator[str]:
    of_each_hold = (
        filter(hold.matches, names_under(context, max(prefix, hold.prefix, key=len), after))
        for hold in holds_in_force(context)
    )
    return _distinct(merge(*of_each_hold))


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
    if query.needles and isinstance(entry, Entry):
        terms = terms_of(entry.name, entry.policy.description, [entry.task, *steps_of(entry)])
        return query.matches(entry.name, terms)
    return query.matches(entry.name, terms_of(entry.name) if query.needles else "")

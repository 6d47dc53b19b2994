"""Finding and counting the entries that need attention, without reading the others.

An index only names candidates, since beat keeps it up to date and beat may be down. A few are each
checked against their entry. Very many are counted as the index has them.
"""

from collections.abc import Iterator
from heapq import merge
from itertools import chain, islice

from anchorbeat.control.context import ControlContext
from anchorbeat.control.read.snapshots import (
    Snapshot,
    definitions,
    edited_names,
    holds_in_force,
    indexes,
    snapshots,
    walk,
)
from anchorbeat.control.views import Counts
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import Entry
from anchorbeat.model.health import TROUBLES
from anchorbeat.model.pause import Pause, in_force
from anchorbeat.store import END_OF_TIME
from anchorbeat.store.tables import (
    ALL,
    DEADLINES,
    DECLARED,
    ENTRIES,
    FAILING,
    PAUSES,
    RUNS,
    read_index,
)

_MOST_CHECKED = 500
# A running beat settles what has ended within seconds, so more than this is a passing burst.
_MOST_UNSETTLED = 2000


def counts(context: ControlContext) -> Counts:
    declared, stored = len(context.declared), context.repository.count(ENTRIES)
    [pauses] = context.repository.count_due(PAUSES, ALL, context.clock.now() + 1, END_OF_TIME + 1)
    return Counts(
        declared=declared,
        stored=stored,
        paused=pauses - len(pauses_without_entry(context)),
        held=_count_held(context, declared + stored),
        failing=failing(context)[0],
        overdue=overdue(context)[0],
    )


def failing(context: ControlContext) -> tuple[int, list[str]]:
    """Return how many entries are failing, and the first of their names."""
    repository, ended = context.repository, _unsettled_endings(context)
    listed = [name for name, _ in islice(repository.scan(FAILING), _MOST_CHECKED)]
    unread = repository.count(FAILING) - len(listed) if len(listed) == _MOST_CHECKED else 0
    known = {*listed, *repository.get_many(FAILING, list(ended))}
    changing = {name for name, has_failed in ended.items() if has_failed or name in known}
    unread -= len(known) - len(listed)
    found = [entry.name for entry, _ in definitions(context, known - changing)]
    checked = snapshots(context, definitions(context, changing))
    found += [each.entry.name for each in checked if each.troubles()]
    return len(found) + max(unread, 0), sorted(found)


def overdue(context: ControlContext) -> tuple[int, list[str]]:
    """Return how many entries are overdue, and the first of their names."""
    repository, now = context.repository, context.clock.now()
    listed = list(islice(_late_by_index(context), _MOST_CHECKED))
    unread = 0
    if len(listed) == _MOST_CHECKED:
        spans = _deadline_indexes(context, now)
        total = sum(repository.count_due(DEADLINES, name, 0, end + 1)[0] for name, end in spans)
        unread = max(total - len(listed), 0)
    edited = [] if unread else islice(edited_names(repository), _MOST_UNSETTLED)
    found = sorted(each.entry.name for each in _overdue_among(context, {*listed, *edited}))
    return len(found) + unread, found


def maybe_failing(context: ControlContext, prefix: str, after: str | None) -> Iterator[str]:
    """Yield names in order, perhaps twice."""
    lately = sorted(name for name, has_failed in _unsettled_endings(context).items() if has_failed)
    listed = context.repository.scan(FAILING, prefix=prefix, after=after)
    return merge(lately, (name for name, _ in listed))


def maybe_overdue(context: ControlContext) -> Iterator[str]:
    edited = _overdue_among(context, set(islice(edited_names(context.repository), _MOST_UNSETTLED)))
    return chain(_late_by_index(context), (each.entry.name for each in edited))


def paused_names(context: ControlContext, prefix: str, after: str | None) -> Iterator[str]:
    """Yield in order the names that have a pause in force."""
    now, rows = context.clock.now(), context.repository.scan(PAUSES, prefix=prefix, after=after)
    return (name for name, pauses in rows if in_force(pauses, now))


def pauses_without_entry(context: ControlContext) -> dict[str, Pause]:
    """Return the pauses in force whose entry has left the code, or has yet to come."""
    repository, now = context.repository, context.clock.now()
    rows = repository.due(PAUSES, ALL, after=(now + 1, ""), limit=_MOST_CHECKED)
    paused = {name: pauses for _, name, pauses in rows}
    if len(rows) == _MOST_CHECKED:  # A stored entry's pause is removed with it.
        left = (name for name, _ in repository.scan(DECLARED) if name not in context.declared)
        for names in batches(left, _MOST_CHECKED):
            paused |= repository.get_many(PAUSES, names)
    unknown = sorted(name for name in paused if name not in context.declared)
    stored = repository.get_many(ENTRIES, unknown)
    found = ((name, in_force(paused[name], now)) for name in unknown if name not in stored)
    return {name: pause for name, pause in found if pause}


def _count_held(context: ControlContext, total: int) -> int:
    holds = holds_in_force(context)
    prefixes = [hold.prefix for hold in holds if not hold.is_exact]
    if "" in prefixes:
        return total
    held = sum(name.startswith(tuple(prefixes)) for name in context.declared) if prefixes else 0
    names = (h.prefix for h in holds if h.is_exact and not h.prefix.startswith(tuple(prefixes)))
    held += sum(1 for _ in definitions(context, names))
    for prefix in prefixes:
        if not any(prefix != other and prefix.startswith(other) for other in prefixes):
            rows = context.repository.scan(ENTRIES, prefix=prefix)
            held += sum(name not in context.declared for name, _ in rows)
    return held


def _unsettled_endings(context: ControlContext) -> dict[str, bool]:
    """Return the entries with runs that have ended and are not in history, and if any failed."""
    repository, ended = context.repository, dict[str, bool]()
    for index in indexes(repository, RUNS, "ended"):
        for _, key, record in repository.due(RUNS, index, limit=_MOST_UNSETTLED, reverse=True):
            if record:
                ended[key.name] = ended.get(key.name, False) or record.state in TROUBLES
    return ended


def _deadline_indexes(context: ControlContext, now: int) -> list[tuple[str, int]]:
    """Return each index of deadlines, with the instant up to which its entries may be overdue."""
    names = context.repository.indexes(DEADLINES)
    return [(name, END_OF_TIME if read_index(name)[0] == "overdue" else now) for name in names]


def _late_by_index(context: ControlContext) -> Iterator[str]:
    for index, until in _deadline_indexes(context, context.clock.now()):
        yield from (name for _, name, _ in walk(context.repository, DEADLINES, index, until=until))


def _overdue_among(context: ControlContext, names: set[str]) -> Iterator[Snapshot]:
    found = definitions(context, sorted(names))
    watched = (
        each for each in found if isinstance(each.entry, Entry) and each.entry.policy.deadline
    )
    return (each for each in snapshots(context, watched) if each.overdue() is not None)

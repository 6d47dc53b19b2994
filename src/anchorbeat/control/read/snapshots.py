"""Entries together with what the store knows of them, read a page at a time.

Beat may be down or behind, so a snapshot also takes in what beat has not: edits that are still in
the inbox, and runs that are not yet part of the history.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from heapq import nlargest
from sys import maxsize
from typing import Any, NamedTuple, TypeVar

from anchorbeat.control.context import ControlContext, Damaged
from anchorbeat.control.views import Health
from anchorbeat.model import health
from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History, take_in
from anchorbeat.model.ledger import Gap, Ledger
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import Hold, Pause, Pauses, hold_on, in_force
from anchorbeat.model.progress import Phase, Progress
from anchorbeat.model.stdlib import batches
from anchorbeat.store import END_OF_TIME, Repository, runs
from anchorbeat.store.codec import Codec
from anchorbeat.store.tables import (
    ALL,
    DEADLINES,
    DECLARED,
    ENTRIES,
    HISTORY,
    HOLDS,
    INBOX,
    LEDGERS,
    NOTES,
    PAUSES,
    PROGRESS,
    RUNS,
    Deadline,
    read_index,
)

K = TypeVar("K")
V = TypeVar("V")

PAGE = 1000
# The indexes that list the entries which have a run to come.
PHASES: tuple[Phase, ...] = ("next", "waiting", "held", "paused")


class Definition(NamedTuple):
    entry: Entry | Damaged
    # As it is stored. None for an entry in the code.
    row: str | None


@dataclass(slots=True)
class Snapshot:
    entry: Entry | Damaged
    row: str | None
    now: int
    # None for an entry in the code that no scheduler has seen with this trigger.
    progress: Progress | None
    pauses: Pauses
    hold: Hold | None
    history: History
    ledger: Ledger
    deadline: Deadline | None

    @property
    def pause(self) -> Pause | None:
        return in_force(self.pauses, self.now)

    def owed(self, now: int) -> tuple[int, int | None]:
        """Return how many runs that are due have not been dealt with, and the oldest of them."""
        entry, progress = self.entry, self.progress
        with suppress(Exception):  # A user's trigger. The list shows its entry as broken.
            if progress and isinstance(entry, Entry):
                trigger, after = progress.trigger(entry), progress.owed_after(entry)
                oldest = trigger.after(after)
                if oldest is not None and entry.due(oldest) <= now:
                    return trigger.count(after, now), oldest
        return 0, None

    def overdue(self) -> int | None:
        """Return the planned time of the oldest run that is overdue."""
        entry, history = self.entry, self.history
        if not (isinstance(entry, Entry) and entry.policy.deadline and self.progress):
            return None
        since = entry.since if entry.stored else self.deadline.since if self.deadline else None
        # The leader moves this mark when it takes in a new trigger or deadline, and may not have.
        excused = health.excused_until(entry, history, since, self.now)
        with suppress(Exception):  # As above.
            judged = replace(history, excused=excused, reported=self.now)
            return health.Deadlines(entry, judged, self.ledger, self.pauses).judge(self.now).overdue
        return self.deadline.overdue if self.deadline else None

    def troubles(self) -> list[Gap]:
        """Return the gaps that make the entry failing."""
        return health.troubles(self.ledger, self.entry if isinstance(self.entry, Entry) else None)

    def health(self) -> Health:
        if isinstance(self.entry, Damaged):
            return "failing"
        return health.health_of(self.ledger, self.entry, is_overdue=self.overdue() is not None)


def definitions(
    context: ControlContext, names: Iterable[str], page: int = PAGE
) -> Iterator[Definition]:
    """Yield the entries that have these names. The code wins over the store."""
    declared = context.declared
    for some in batches(names, page):
        rows = context.repository.get_many(ENTRIES, [name for name in some if name not in declared])
        for name in some:
            if name in declared:
                yield Definition(declared[name], None)
            elif name in rows:
                yield Definition(context.load(name, rows[name]), rows[name])


def snapshots(
    context: ControlContext,
    found: Iterable[Definition],
    page: int = PAGE,
    *,
    with_history: bool = True,
) -> Iterator[Snapshot]:
    repository, holds = context.repository, holds_in_force(context)
    for some in batches(found, page):
        names, now = [entry.name for entry, _ in some], context.clock.now()
        tables = repository.get_from([PROGRESS, PAUSES, DEADLINES, DECLARED], names)
        positions, pauses, watched, known = tables
        past = histories(repository, names) if with_history else {}
        done = repository.get_many(LEDGERS, [(name, "") for name in names if with_history])
        for entry, row in some:
            name, progress = entry.name, positions.get(entry.name)
            if isinstance(entry, Entry) and entry.stored:
                progress = progress or Progress.start(entry, entry.since)
                if entry.since > progress.position:
                    progress.follow_edits(entry, now)
            elif isinstance(entry, Entry):
                seen = known.get(name)
                if (
                    not seen
                    or seen.has_lapsed(now)
                    or seen.fingerprint != entry.trigger.fingerprint
                ):
                    progress = None
            history, hold = past.get(name) or History(name), hold_on(name, holds, now)
            ledgers, history.fresh_items = {"": done.get((name, "")) or Ledger()}, []
            if name in past or (name, "") in done:
                take_in(ledgers, history, entry if isinstance(entry, Entry) else None, now)
            stops = pauses.get(name, ()), hold
            yield Snapshot(
                entry, row, now, progress, *stops, history, ledgers[""], watched.get(name)
            )


def histories(repository: Repository, names: Sequence[str]) -> dict[str, History]:
    unsettled = runs.with_rows(repository, RUNS, names) | runs.with_rows(repository, NOTES, names)
    found = repository.get_many(HISTORY, [name for name in names if name not in unsettled])
    # A run that was sent before a rename has its record under the earlier name.
    earlier = {old: name for name, history in found.items() for old in history.earlier_names}
    unsettled |= {earlier[old] for old in runs.with_rows(repository, RUNS, list(earlier))}
    return found | {name: runs.history_of(repository, name, maxsize) for name in unsettled}


def holds_in_force(context: ControlContext) -> list[Hold]:
    now = context.clock.now()
    return [hold for _, hold in context.repository.scan(HOLDS) if hold.is_in_force(now)]


def indexes(repository: Repository, codec: Codec[Any, Any], *kinds: str) -> list[str]:
    """Return the indexes of these kinds, of every schedule."""
    return [name for name in repository.indexes(codec) if read_index(name)[0] in kinds]


def walk(
    repository: Repository,
    codec: Codec[K, V],
    index: str,
    *,
    after: tuple[int, K] | None = None,
    until: int = END_OF_TIME,
    page: int = 100,
) -> Iterator[tuple[int, K, V | None]]:
    """Yield the rows of an index in order, in pages that grow."""
    while True:
        rows = repository.due(codec, index, after=after, until=until, limit=page)
        yield from rows
        if len(rows) < page:
            return
        after, page = rows[-1][:2], min(2 * page, PAGE)


def edited_names(repository: Repository) -> Iterator[str]:
    """Yield the entries whose changes no leader has taken in, so that the indexes may be wrong."""
    for index in repository.indexes(INBOX):
        for _, _, item in walk(repository, INBOX, index, until=0, page=10):
            yield from item.names if item else ()


# The items of one fan-out have a record each, and must not crowd out the other entries.
_LEAST_UNSETTLED = 500


def recent_outcomes(repository: Repository, limit: int) -> list[Outcome]:
    """Return the latest outcomes of all entries, newest first.

    They belong to the entries that were active last, so only those histories are read.
    """
    if limit < 1:
        return []
    page, times = max(limit, _LEAST_UNSETTLED), list[tuple[int, str]]()
    # Records are read before history, so that a run which moves there meanwhile is not missed.
    for index in repository.indexes(RUNS):
        rows = repository.due(RUNS, index, limit=page, reverse=True)
        times += [(record.sent_at, key.name) for _, key, record in rows if record]
    for index in repository.indexes(NOTES):
        notes = repository.due(NOTES, index, limit=page, reverse=True)
        times += [(at, key.name) for at, key, _ in notes]
    times += [row[:2] for row in repository.due(HISTORY, ALL, limit=limit, reverse=True)]
    names = list(dict.fromkeys(name for _, name in sorted(times, reverse=True)))[:limit]
    found = (each for some in batches(names, PAGE) for each in histories(repository, some).values())
    outcomes = (outcome for history in found for outcome in history.outcomes)
    return nlargest(limit, outcomes, key=lambda each: (each.at, each.last, each.name))

"""Entries together with what the store knows of them, read a page at a time.

A `Snapshot` is an entry's present state, and every question about entries is answered from those.
A `Past` is all that one entry has done, for finding its gaps and for sending runs by hand.

Beat may be down or behind, so both also take in what beat has not: edits that are still in the
inbox, and runs that are not yet part of the history.
"""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import tzinfo
from heapq import merge, nlargest
from operator import itemgetter
from sys import maxsize
from typing import Any

from anchorbeat.control.context import PAGE, ControlContext, Damaged
from anchorbeat.control.views import Health, State
from anchorbeat.model import health
from anchorbeat.model.declared import DeclaredEntry
from anchorbeat.model.entry import Entry, Polled
from anchorbeat.model.history import History, take_in
from anchorbeat.model.ledger import Gap, Ledger
from anchorbeat.model.message import OutgoingMessage, describe_error
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import Hold, Pause, Pauses, hold_on, in_force
from anchorbeat.model.progress import Phase, Progress
from anchorbeat.model.stdlib import batches
from anchorbeat.store import END_OF_TIME, Repository, runs
from anchorbeat.store.codec import Codec, V
from anchorbeat.store.tables import (
    ALL,
    DEADLINES,
    DECLARED,
    HISTORY,
    HOLDS,
    INBOX,
    LEDGERS,
    NOTES,
    PAUSES,
    PROGRESS,
    RUNS,
    Deadline,
    prefix_of,
    read_index,
)
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import MINUTE

# The indexes that list the entries which have a run to come.
PHASES: tuple[Phase, ...] = ("next", "waiting", "held", "paused")
# A deploy may leave a schedule without a beat for a shorter time.
_LONGEST_UNSENT = 5 * MINUTE


@dataclass(slots=True)
class Snapshot:
    entry: Entry | Damaged
    # The entry as it is stored. None for an entry in the code.
    row: str | None
    # That of its trigger, or the app's if the entry is damaged.
    zone: tzinfo
    now: int
    # None for an entry in the code that no scheduler has seen with this trigger.
    progress: Progress | None
    pauses: Pauses
    # The pause and the hold that are in force.
    pause: Pause | None
    hold: Hold | None
    history: History
    ledger: Ledger
    deadline: Deadline | None
    # These three are set by `look_ahead`. `problem` says why the state is "broken".
    state: State = "broken"
    next_run: int | None = None
    problem: str | None = None

    def look_ahead(self, after: int) -> None:
        """Work out the entry's next run after an instant, and its state."""
        entry, pause = self.entry, self.pause
        if isinstance(entry, Damaged):
            self.problem = entry.problem
            return
        try:
            planned = entry.trigger.after(after)
            # An entry's last runs are still to come until they have been sent, however late.
            if planned is None and self.progress and after <= self.now:
                planned = self.progress.first_owed(entry)
            # A one-off waits for the end of a pause. Other runs inside a pause are skipped.
            if pause is None or (pause.until and entry.trigger.once):
                self.next_run = planned
            elif pause.until:
                self.next_run = entry.trigger.after(max(after, pause.until))
        except Exception as raised:
            self.problem = f"its trigger raised {describe_error(raised)}"
            return
        if planned is None and not isinstance(entry.trigger, Polled):
            is_over = all(each.is_finished for each in self.history.sent)
            self.state = "finished" if is_over else "finishing"
        else:
            self.state = "paused" if pause else "held" if self.hold else "active"

    def owed(self, now: int) -> tuple[int, int | None]:
        """Return how many runs that are due have not been dealt with, and the oldest of them."""
        entry, progress = self.entry, self.progress
        with suppress(Exception):  # A user's own trigger may raise. `problem` then says so.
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
        with suppress(Exception):  # As above.
            # Judging changes the history, so it gets a copy. That says that all overdue runs have
            # been reported, which spares listing them.
            known = replace(history, reported=self.now), self.ledger, self.progress, self.pauses
            return health.judge_deadline(entry, *known, since, self.now).overdue
        return self.deadline.overdue if self.deadline else None

    def troubles(self) -> list[Gap]:
        """Return the gaps that make the entry failing."""
        return health.troubles(self.ledger, self.entry if isinstance(self.entry, Entry) else None)

    def health(self) -> Health:
        if isinstance(self.entry, Damaged):
            # A bad row of django-celery-beat stops failing when it is disabled.
            is_disabled = self.entry.periodic_task_id and self.pause and not self.troubles()
            return "unknown" if is_disabled else "failing"
        found = health.health_of(self.ledger, self.entry, is_overdue=self.overdue() is not None)
        return "unknown" if found == "ok" and self._is_neglected(self.entry) else found

    def _is_neglected(self, entry: Entry) -> bool:
        """Whether a run has long been due and nothing keeps it back, as when no beat is running.

        Only beat records trouble, so without this the entry would stay "ok" for the whole outage.
        """
        is_queuing = entry.policy.overlap == "wait" and not all(
            each.is_finished for each in self.history.sent
        )
        is_kept_back = self.pause or self.hold or is_queuing
        return not is_kept_back and self.owed(self.now - _LONGEST_UNSENT)[0] > 0


class Past:
    """All the records, history and ledgers of one entry."""

    def __init__(self, repository: Repository, entry: Entry, now: int) -> None:
        self._entry, name = entry, entry.name
        # The tables are read in the order in which a run passes through them. A run that moves on
        # meanwhile is then found twice, which is harmless, and is never missed.
        self.progress = repository.get(PROGRESS, name)
        names = runs.names_of(repository, name)
        self.records = [pair for each in names for pair in runs.records_of(repository, each)]
        self.history = runs.history_of(repository, name, maxsize, self.records)
        rows = repository.scan(LEDGERS, prefix=prefix_of(name))
        self.key_ledgers = {part: ledger for (owner, part), ledger in rows if owner == name}
        take_in(self.key_ledgers, self.history, entry, now)
        self.ledger = self.key_ledgers.pop("")
        # The planned times of the runs that have been sent and have not ended.
        self.unfinished = {
            r.planned or key.position for key, r in self.records if not r.is_finished
        }
        self._recorded = {key.position for key, _ in self.records if not key.request}
        # Whether the trigger has changed, and beat has yet to drop the old one's owed runs.
        edits = self.progress.follow_edits(entry, now) if self.progress else []
        seen = None if entry.stored else repository.get(DECLARED, name)
        self.has_unseen_edit = any(edit.runs for edit in edits) or bool(
            seen and seen.fingerprint != entry.trigger.fingerprint
        )

    def gaps(self, after: int, until: int) -> list[tuple[str, Ledger, Gap]]:
        """Return the gaps in (after, until], oldest first, each with its key's part and ledger."""
        found = [
            (part, ledger, gap)
            for part, ledger in {"": self.ledger, **self.key_ledgers}.items()
            for gap in ledger.gaps_between(after, until, self._entry.trigger)
        ]
        return sorted(found, key=lambda each: (each[2].first, each[1].key or ""))

    def is_repairable(self, part: str, _: Ledger, gap: Gap) -> bool:
        """Once an entry has lost its `for_each`, one key's run cannot be sent by itself."""
        return gap.is_repairable and (not part or self._entry.policy.for_each is not None)

    def parts_done(self, planned: int) -> set[str]:
        """Return the parts of the fan-out keys for which a run has succeeded."""
        return {part for part, ledger in self.key_ledgers.items() if ledger.is_done(planned)}

    def parts_sent_since(self, earlier: "Past", planned: int) -> set[str]:
        """Return the parts of those keys of a run that have been sent since an earlier reading.

        An item that has been settled meanwhile has no record, and is found only if it succeeded.
        """
        known = dict(earlier.records)
        new = [(key, record) for key, record in self.records if key not in known]
        sent = {key.item_part(r) for key, r in new if (r.planned or key.position) == planned}
        return sent | (self.parts_done(planned) - earlier.parts_done(planned))

    def owed_run(self, planned: int) -> OutgoingMessage | None:
        """Return a run as beat will send it, unless beat has passed it or it has been sent."""
        progress, entry = self.progress, self._entry
        if progress is None or planned <= progress.owed_after(entry):
            return None
        trigger, position = progress.trigger(entry), entry.position_of(planned)
        if trigger.after(planned - 1) != planned or position in self._recorded:
            return None
        before = trigger.before(planned)
        previous = before if before and before > progress.position else progress.last
        return OutgoingMessage(entry, planned, position, previous)


def snapshot_of(context: ControlContext, name: str) -> Snapshot | None:
    return next(snapshots(context, [name]), None)


def snapshots(
    context: ControlContext,
    names: Iterable[str],
    page: int = PAGE,
    *,
    at: int | None = None,
    with_history: bool = True,
) -> Iterator[Snapshot]:
    """Yield the entries that have these names. `at` is the time to look ahead from."""
    repository, holds = context.repository, holds_in_force(context)
    for some in batches(context.definitions(names, page), page):
        found, now = [entry.name for entry, _ in some], context.clock.now()
        positions, pauses, deadlines = repository.get_from([PROGRESS, PAUSES, DEADLINES], found)
        declarations = repository.get_many(DECLARED, [e.name for e, row in some if row is None])
        past = runs.histories(repository, found) if with_history else {}
        done = repository.get_many(LEDGERS, [(name, "") for name in found if with_history])
        for entry, row in some:
            name, readable = entry.name, entry if isinstance(entry, Entry) else None
            history = past.get(name) or History(name)
            # The ledgers of a fan-out's keys are not read, so there is nothing to add to them.
            ledgers, history.fresh_items = {"": done.get((name, "")) or Ledger()}, []
            if name in past or (name, "") in done:
                take_in(ledgers, history, readable, now)
            snapshot = Snapshot(
                entry,
                row,
                readable.trigger.zone if readable else context.zone,
                now,
                _progress(readable, positions.get(name), declarations.get(name), now),
                pauses.get(name, ()),
                in_force(pauses[name], now) if name in pauses else None,
                hold_on(name, holds, now) if holds else None,
                history,
                ledgers[""],
                deadlines.get(name),
            )
            snapshot.look_ahead(now if at is None else at)
            yield snapshot


def _progress(
    entry: Entry | None, stored: Progress | None, seen: DeclaredEntry | None, now: int
) -> Progress | None:
    """Return the progress that the leader will have once it has taken in the entry's last edit."""
    if entry and entry.stored:
        progress = stored or Progress.start(entry, entry.since)
        if entry.since > progress.position:
            progress.follow_edits(entry, now)
        return progress
    has_same_trigger = entry and seen and seen.fingerprint == entry.trigger.fingerprint
    return stored if seen and has_same_trigger and not seen.has_lapsed(now) else None


def planned_runs(trigger: Trigger, after: int) -> Iterator[int]:
    while (planned := trigger.after(after)) is not None:
        yield planned
        after = planned


def outcomes_of(context: ControlContext, name: str, snapshot: Snapshot | None) -> list[Outcome]:
    """Return an entry's history, newest first. That of a finished one-off outlasts its entry."""
    # Only a snapshot leaves out the runs of an earlier entry that had the same name.
    history = snapshot.history if snapshot else runs.history_of(context.repository, name, maxsize)
    return history.outcomes


def holds_in_force(context: ControlContext) -> list[Hold]:
    now = context.clock.now()
    return [hold for _, hold in context.repository.scan(HOLDS) if hold.is_in_force(now)]


def indexes(
    repository: Repository, codec: Codec[Any, Any], kinds: Container[str], schedule: str = ""
) -> list[str]:
    """Return a table's indexes of these kinds, of one schedule or of all."""
    parts = {index: read_index(index) for index in repository.indexes(codec)}
    return [
        index for index, (kind, of, _) in parts.items() if kind in kinds and schedule in ("", of)
    ]


def indexed(
    repository: Repository,
    codec: Codec[str, V],
    kinds: Container[str],
    schedule: str = "",
    *,
    start: int = -END_OF_TIME,
    until: int = END_OF_TIME,
    page: int = 100,
) -> Iterator[tuple[int, str, V | None]]:
    """Yield the rows of those indexes, by their instants and then their keys."""

    def walk(index: str) -> Iterator[tuple[int, str, V | None]]:
        after, limit = (start, ""), page
        while True:
            rows = repository.due(codec, index, after=after, until=until, limit=limit)
            yield from rows
            if len(rows) < limit:
                return
            after, limit = rows[-1][:2], min(2 * limit, PAGE)

    return merge(*map(walk, indexes(repository, codec, kinds, schedule)), key=itemgetter(0, 1))


def edited_names(repository: Repository, schedule: str = "") -> Iterator[str]:
    """Yield the entries whose changes no leader has taken in, so that the indexes may be wrong."""
    for _, _, item in indexed(repository, INBOX, ["changed"], schedule, until=0, page=10):
        yield from item.names if item else ()


# The items of one fan-out have a record each, and must not crowd out the other entries.
_LEAST_UNSETTLED = 500


def recent_outcomes(repository: Repository, limit: int) -> list[Outcome]:
    """Return the latest outcomes of all entries, newest first.

    They belong to the entries that were active last, so only those histories are read.
    """
    page, times = max(limit, _LEAST_UNSETTLED), list[tuple[int, str]]()
    # Records are read before history, so that a run which moves there meanwhile is not missed.
    for index in repository.indexes(RUNS):
        rows = repository.due(RUNS, index, limit=page, reverse=True)
        times += [(record.sent_at, key.name) for _, key, record in rows if record]
    for index in repository.indexes(NOTES):
        notes = repository.due(NOTES, index, limit=page, reverse=True)
        times += [(at, key.name) for at, key, _ in notes]
    times += [row[:2] for row in repository.due(HISTORY, ALL, limit=max(limit, 1), reverse=True)]
    names = list(dict.fromkeys(name for _, name in sorted(times, reverse=True)))[:limit]
    pages = (runs.histories(repository, some) for some in batches(names, PAGE))
    outcomes = (each for found in pages for history in found.values() for each in history.outcomes)
    return nlargest(limit, outcomes, key=lambda each: (each.at, each.last, each.name))

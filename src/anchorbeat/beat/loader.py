"""Reading entries from the store for the leader.

The `progress` table is indexed by each entry's next run, so the leader reads only the entries that
are due soon. The `Loader` turns their rows into `LoadedEntry` objects, and repairs rows that are
missing or out of date.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from anchorbeat.beat import handover
from anchorbeat.beat.checkpointer import Checkpointer
from anchorbeat.beat.context import Context
from anchorbeat.model.coordination import CLOCK_CORRECTION
from anchorbeat.model.declared import ROLLOUT
from anchorbeat.model.entry import Entry
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import Pauses
from anchorbeat.model.progress import Phase, Progress
from anchorbeat.store import Repository, runs
from anchorbeat.store.codec import report_damage
from anchorbeat.store.tables import (
    DEADLINES,
    DECLARED,
    ENTRIES,
    FAILING,
    PAUSES,
    PROGRESS,
    Deadline,
)


@dataclass(slots=True, eq=False)
class LoadedEntry:
    # After an edit, its trigger also plans the runs that are still owed from before the edit.
    entry: Entry
    progress: Progress
    pauses: Pauses
    # Whether a run that is on time can simply be sent.
    is_plain: bool
    # Set when loading, or a turn in the backlog, has changed its progress, which must be written.
    is_changed: bool = False
    # The planned time of the run whose task id was derived in spare time, and that id.
    prepared_for: int | None = None
    next_task_id: str | None = None


class CachedProgress(NamedTuple):
    """What this replica remembers having sent when it last led.

    If the store loses recent writes, as Redis can in a failover, its positions go back in time. The
    replica then trusts this instead, so that it does not send those runs again.
    """

    reached: int
    # The exact progress of the entries that were in memory, since some were behind `reached`.
    progress: Mapping[str, Progress]


def rebuilt_progress(repository: Repository, entry: Entry, reached: int) -> Progress:
    """Stand in for a lost row. Without a history, the entry goes on from `reached`."""
    report_damage(f"The progress of {entry.name!r}", "It goes on from its last recorded run.")
    outcomes = runs.history_of(repository, entry.name).outcomes
    passed = [each.last for each in outcomes if each.kind == "sent" or each.is_skip]
    passed += [each.at for each in outcomes if each.kind == "edited"]
    return Progress(max(passed, default=reached), None, entry.policy.schedule)


class Loader:
    """Reads entries, and stages whatever has to be put right in their rows."""

    def __init__(
        self,
        context: Context,
        checkpointer: Checkpointer,
        cached_progress: CachedProgress | None,
        notes: list[Outcome],
    ) -> None:
        self._context, self._checkpointer, self._notes = context, checkpointer, notes
        self._schedule = checkpointer.schedule
        self.cached_progress = cached_progress
        # How far the schedule had got when this leader began, or 0 if it is the first.
        self._reached = checkpointer.checkpoint.reached
        self._started = context.clock.now()

    def load(
        self, rows: Sequence[tuple[int, str, Progress | None]], phase: Phase, now: int
    ) -> list[LoadedEntry]:
        """Load the entries on a page of an index."""
        context, names = self._context, [name for _, name, _ in rows]
        pauses = context.repository.get_many(PAUSES, names)
        stored = context.repository.get_many(
            ENTRIES, [n for n in names if n not in context.declared]
        )
        departed = self._departed(names, stored)
        loaded = []
        for due, name, progress in rows:
            entry = self._ours(name, stored.get(name), progress, now, departed)
            if entry is None:
                continue
            before = progress.position if progress else None
            if progress is None:  # A row that cannot be read still has its place in the index.
                progress = Progress(min(due - entry.policy.jitter - 1, now), None, self._schedule)
            progress.phase, progress.due = phase, due
            if self.cached_progress:
                self._skip_already_sent(entry, progress, self.cached_progress)
            loaded.append(self._loaded(entry, progress, before, pauses.get(name, ()), now))
        return loaded

    def load_changed(self, names: list[str], now: int) -> list[LoadedEntry]:
        """Load entries by name, whatever state their rows are in."""
        context, schedule, writes = self._context, self._schedule, self._checkpointer.writes
        tables = context.repository.get_from([ENTRIES, PROGRESS, PAUSES, DEADLINES, FAILING], names)
        stored, found, pauses, watched, failing = tables
        loaded, renamed, departed = [], set(), self._departed(names, stored)
        # Removed entries come last, since one of the others may be the same entry under a new name.
        for name in sorted(names, key=lambda name: name not in stored):
            progress = found.get(name)
            if name in renamed:
                continue
            if (entry := self._ours(name, stored.get(name), progress, now, departed)) is None:
                continue
            old = entry.policy.renamed_from
            # The new name may have been in use before, and so have what is left of a progress.
            is_free = not progress or (not progress.last and old in found and old not in stored)
            if old and entry.stored and is_free:
                progress = handover.rename(context, writes, old, entry, now) or progress
                pauses[name] = context.repository.get(PAUSES, name) or ()
                renamed.add(old)
            if progress and progress.schedule != schedule:
                # Two versions of the code may disagree. The one that started to lead last decides.
                progress = handover.take(context, name, schedule) if entry.stored else None
                if progress is None:
                    continue
            progress = progress or self._restart(entry, now)
            # This has the settler judge the entry's health again, which a mended row needs too.
            if entry.policy.deadline or name in watched or failing.get(name) == "garbled":
                since = entry.since if entry.stored else None
                writes.put(DEADLINES, name, Deadline(schedule, 0, since))
            before = found[name].position if progress is found.get(name) else None
            loaded.append(self._loaded(entry, progress, before, pauses.get(name, ()), now))
        return loaded

    def _departed(self, names: list[str], stored: Mapping[str, str]) -> set[str]:
        """Return the names that only another version of the code has."""
        gone = [name for name in names if name not in stored and name not in self._context.declared]
        return set(self._context.repository.get_many(DECLARED, gone))

    def _ours(
        self, name: str, text: str | None, progress: Progress | None, now: int, departed: set[str]
    ) -> Entry | None:
        """Return the entry if it is this schedule's. Take one that is gone out of the index."""
        if entry := self._context.entry(name, text):
            zones = self._checkpointer.checkpoint.earlier_zones
            if zones and text and progress and progress.position < zones[-1][1] and entry.stored:
                entry = self._with_earlier_zones(entry, text)
            return entry if entry.policy.schedule == self._schedule else None
        if progress and progress.schedule == self._schedule:
            if text is not None:  # Its row is garbled.
                row = replace(progress, due=None)
            elif progress.renamed_to:  # The row leads to the new name until it expires.
                row = replace(progress, phase="spent", due=now + self._context.memory)
            elif name in departed:
                # Another version of the code has this entry. If that version leads again soon, as
                # in a rolling deploy, it needs the progress to catch up.
                row = replace(progress, phase="spent", due=now + ROLLOUT + 1)
            else:
                # Moving the position to now makes workers drop any run of the removed entry that
                # was sent but never checkpointed.
                position, until = max(now, progress.position), now + self._context.memory
                row = Progress(position, call=progress.call, phase="spent", due=until)
            self._checkpointer.writes.put(PROGRESS, name, row)
            if text is not None:
                self._checkpointer.writes.put(FAILING, name, "garbled")
        return None

    def _with_earlier_zones(self, entry: Entry, text: str) -> Entry:
        """Treat a change of the app's zone as an edit of each stored entry that names no zone.

        Otherwise a time that has passed in the new zone, and was never planned, would be sent.
        """
        spans, since = list(entry.earlier), entry.since
        for zone, until in self._checkpointer.checkpoint.earlier_zones:
            if until > since and not entry.trigger.once:
                spans.append((self._context.read_trigger(entry.name, text, zone), since))
                since = until
        if all(trigger == entry.trigger for trigger, _ in spans[len(entry.earlier) :]):
            return entry
        return replace(entry, since=since, earlier=tuple(spans))

    def _restart(self, entry: Entry, now: int) -> Progress:
        """Return the progress of an entry that has no row: it is new, or its row has been lost."""
        if entry.stored and (entry.since > self._reached or entry.trigger.once):
            return Progress.start(entry, entry.since)
        reached = min(self._reached or self._started, now)
        return rebuilt_progress(self._context.repository, entry, reached)

    def _skip_already_sent(
        self, entry: Entry, progress: Progress, cached_progress: CachedProgress
    ) -> None:
        """Pass the runs that this replica has sent, if the store has forgotten them."""
        reached, known = cached_progress
        if remembered := known.get(entry.name):
            last = remembered.last
        elif entry.has_own_trigger or progress.phase != "next":
            return
        else:
            last = entry.last_due_before(reached + 1)
        if last is not None and progress.position < entry.position_of(last) <= reached:
            progress.move_past(entry, last)

    def _loaded(
        self,
        entry: Entry,
        progress: Progress,
        stored_position: int | None,
        pauses: Pauses,
        now: int,
    ) -> LoadedEntry:
        """`stored_position` is the position in the entry's row, or None if the progress is new."""
        # If this is set, an earlier leader died in the middle of renaming the entry.
        progress.is_being_renamed = False
        checkpoint, before = self._checkpointer.checkpoint, (stored_position, progress.edit)
        latest = max(now, checkpoint.reached) + CLOCK_CORRECTION
        if entry.since > latest and not entry.trigger.once:  # Stamped by a clock far ahead.
            entry = replace(entry, since=checkpoint.rewound_to or now, earlier=())
        if progress.position > latest and not entry.trigger.once:
            progress = Progress(checkpoint.rewound_to or now, None, self._schedule)
        # Runs were sent after the time of the edit. Moving the position back to the edit would let
        # copies of those runs start, so the edit is dated after them.
        if progress.has_overtaken(entry):
            entry, progress.call = replace(entry, since=progress.position + 1), ""
        if entry.since > progress.position:
            last_sent = partial(runs.last_sent, self._context.repository, entry.name)
            self._notes += progress.follow_edits(entry, now, last_sent)
        if progress.edit:
            entry = replace(entry, trigger=progress.trigger(entry))
        is_usual = not (progress.edit or progress.begun)
        is_changed = before != (progress.position, progress.edit)
        return LoadedEntry(entry, progress, pauses, is_usual and entry.is_plain, is_changed)

"""Which entries a leader has in memory: those that are due soon, found through the index."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from anchorbeat.beat import handover
from anchorbeat.beat.checkpointer import Checkpointer
from anchorbeat.beat.context import Context
from anchorbeat.beat.cursor import Page
from anchorbeat.model.checkpoint import CLOCK_CORRECTION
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
    PAUSES,
    PROGRESS,
    Deadline,
)

# So many entries are loaded at a time.
PAGE = 2000


@dataclass(slots=True, eq=False)
class LoadedEntry:
    # With the trigger that plans its runs from here on.
    entry: Entry
    progress: Progress
    pauses: Pauses
    # Whether a run that is on time can simply be sent.
    is_plain: bool
    # Whether loading has changed its progress, which has then to be written.
    is_changed: bool = False


class Recollection(NamedTuple):
    """What a leader knows to have been dealt with, although the store may say otherwise."""

    reached: int
    # For the entries that it had in memory, some of which were behind.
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
        recollection: Recollection | None,
        notes: list[Outcome],
    ) -> None:
        self._context, self._checkpointer, self._notes = context, checkpointer, notes
        self._schedule = checkpointer.schedule
        self.recollection = recollection
        # How far the schedule had got when this leader began, or 0 if it is the first.
        self._reached = checkpointer.checkpoint.reached
        self._started = context.clock.now()

    def load(self, page: Page, phase: Phase, now: int) -> list[LoadedEntry]:
        """Load rows of an index."""
        rows, pauses, stored = page.rows, page.pauses, page.definitions
        departed = self._departed([name for _, name, _ in rows], stored)
        loaded = []
        for due, name, progress in rows:
            entry = self._ours(name, stored.get(name), progress, now, departed)
            if entry is None:
                continue
            before = progress.position if progress else None
            if progress is None:  # A row that cannot be read still has its place in the index.
                progress = Progress(min(due - entry.policy.jitter - 1, now), None, self._schedule)
            progress.phase, progress.due = phase, due
            if self.recollection:
                self._recollect(entry, progress, self.recollection)
            one = self._loaded(entry, progress, pauses.get(name, ()), now)
            one.is_changed |= progress.position != before
            loaded.append(one)
        return loaded

    def load_changed(self, names: list[str], now: int) -> list[LoadedEntry]:
        """Load entries by name, whatever state their rows are in."""
        context, schedule, writes = self._context, self._schedule, self._checkpointer.writes
        tables = context.repository.get_from([ENTRIES, PROGRESS, PAUSES, DEADLINES], names)
        stored, found, pauses, watched = tables
        loaded, renamed, departed = [], set(), self._departed(names, stored)
        # Those that are gone come last: a new entry may have taken their place.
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
            if entry.policy.deadline or name in watched:
                since = entry.since if entry.stored else None
                writes.put(DEADLINES, name, Deadline(schedule, 0, since))
            loaded.append(one := self._loaded(entry, progress, pauses.get(name, ()), now))
            one.is_changed |= progress is not found.get(name)
        return loaded

    def _departed(self, names: list[str], stored: Mapping[str, str]) -> set[str]:
        """Return the names that only another version of the code has."""
        gone = [name for name in names if name not in stored and name not in self._context.declared]
        return set(self._context.repository.get_many(DECLARED, gone))

    def _ours(
        self, name: str, text: str | None, progress: Progress | None, now: int, departed: set[str]
    ) -> Entry | None:
        """Return the entry if it is this schedule's. Take one that is gone out of the index."""
        entry = self._context.entry(name, text)
        if entry:
            return entry if entry.policy.schedule == self._schedule else None
        if (
            text is None
            and progress
            and progress.schedule == self._schedule
            and not progress.renamed_to
        ):
            # The position closes any run that was sent and never checkpointed.
            position, until = max(now, progress.position), now + self._context.memory
            spent = Progress(position, call=progress.call, phase="spent", due=until)
            if name in departed:  # It may yet come back for what it is owed.
                spent = replace(progress, phase="spent", due=now + ROLLOUT + 1)
            self._checkpointer.writes.put(PROGRESS, name, spent)
        elif progress and progress.schedule == self._schedule:
            self._checkpointer.writes.put(PROGRESS, name, replace(progress, due=None))
        return None

    def _restart(self, entry: Entry, now: int) -> Progress:
        if entry.stored and (entry.since > self._reached or entry.trigger.once):
            return Progress.start(entry, entry.since)
        reached = min(self._reached or self._started, now)
        return rebuilt_progress(self._context.repository, entry, reached)

    def _recollect(self, entry: Entry, progress: Progress, recollection: Recollection) -> None:
        """Pass the runs that this replica has sent, if the store has forgotten them."""
        reached, known = recollection
        if remembered := known.get(entry.name):
            last = remembered.last
        elif entry.has_own_trigger or progress.phase != "next":
            return
        elif (last := entry.trigger.before(reached + 1)) is not None and entry.due(last) > reached:
            last = entry.trigger.before(last)
        if last is not None and progress.position < entry.position_of(last) <= reached:
            progress.move_past(entry, last)

    def _loaded(self, entry: Entry, progress: Progress, pauses: Pauses, now: int) -> LoadedEntry:
        progress.is_being_renamed = False  # The leader that began it did not get to the end.
        has_more = progress.edit or progress.begun or entry.trigger.once
        if entry.since <= progress.position <= now and not has_more:  # As nearly all are.
            return LoadedEntry(entry, progress, pauses, entry.is_plain)
        checkpoint, before = self._checkpointer.checkpoint, (progress.position, progress.edit)
        latest = max(now, checkpoint.reached) + CLOCK_CORRECTION
        if entry.since > latest and not entry.trigger.once:  # Stamped by a clock far ahead.
            entry = replace(entry, since=checkpoint.rewound_to or now, earlier=())
        if progress.position > latest and not entry.trigger.once:
            position = checkpoint.rewound_to or now
            progress = Progress(position, None, self._schedule)
        if progress.has_overtaken(entry):  # Going back would let copies of the earlier runs start.
            entry, progress.call = replace(entry, since=progress.position + 1), ""
        if entry.since > progress.position:
            last_sent = partial(runs.last_sent, self._context.repository, entry.name)
            self._notes += progress.follow_edits(entry, now, last_sent)
        if progress.edit:
            entry = replace(entry, trigger=progress.trigger(entry))
        is_usual = not (progress.edit or progress.begun)
        is_changed = before != (progress.position, progress.edit)
        return LoadedEntry(entry, progress, pauses, is_usual and entry.is_plain, is_changed)

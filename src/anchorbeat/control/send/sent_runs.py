"""Which of an entry's past runs have been sent. In doubt a run counts as sent."""

from bisect import bisect_right
from collections.abc import Collection, Sequence

from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History
from anchorbeat.model.progress import Progress
from anchorbeat.store import Repository, runs
from anchorbeat.store.tables import PROGRESS
from anchorbeat.triggers.base import Trigger

# Planned times from first to last, in order and apart.
Ranges = list[tuple[int, int]]

WHOLE_HISTORY = 3000
_MOST_RANGES = 500


class SentRuns:
    """History lists the latest. Of older ones it knows the first, and the longest gaps."""

    def __init__(self, entry: Entry, progress: Progress | None, history: History, now: int) -> None:
        self._entry, self._progress = entry, progress
        self._listed = {each.last for each in history.sent if each.kind == "sent"}
        self._skips = [(each.first, each.last) for each in history.others if each.is_skip]
        self._skips += history.gaps
        self._backfilled, self._oldest = history.backfilled, min(self._listed, default=now)
        self._first = min(history.first_sent or self._oldest, self._oldest)
        self._passed = progress.position if progress and self._listed else self._first - 1
        edits = [each.at for each in history.others if each.kind == "edited"]
        self._edited = max([entry.since, *edits])
        if progress:
            progress.follow_edits(entry, now)

    @classmethod
    def read(cls, repository: Repository, entry: Entry, now: int) -> "SentRuns":
        # Read first: a run that is sent meanwhile then counts as owed, and keeps its key.
        progress = repository.get(PROGRESS, entry.name)
        return cls(entry, progress, runs.history_of(repository, entry.name, WHOLE_HISTORY), now)

    def __contains__(self, planned: int) -> bool:
        if planned in self._listed or covers(self._backfilled, planned):
            return True
        # What the earlier trigger sent there would be listed.
        is_known_unsent = self._oldest <= planned <= self._edited
        is_skipped = any(first <= planned <= last for first, last in self._skips)
        return self._first <= planned <= self._passed and not (is_known_unsent or is_skipped)

    def is_owed(self, planned: int) -> bool:
        """Whether the scheduler has yet to come to it."""
        progress, entry = self._progress, self._entry
        if progress is None or planned <= progress.owed_after(entry):
            return False
        return progress.trigger(entry).after(planned - 1) == planned

    def previous(self, owed: int) -> int | None:
        """Return the planned time of the run before one that is owed."""
        assert self._progress
        before = self._progress.trigger(self._entry).before(owed)
        return before if before and before > self._progress.position else self._progress.last


def covers(ranges: Sequence[tuple[int, int]], planned: int) -> bool:
    index = bisect_right(ranges, planned, key=lambda each: each[0])
    return bool(index) and planned <= ranges[index - 1][1]


def with_runs(ranges: Ranges, planned: Collection[int], trigger: Trigger) -> Ranges:
    joined: Ranges = []
    for first, last in sorted([*ranges, *zip(planned, planned, strict=True)]):
        if joined and first <= (trigger.after(joined[-1][1]) or joined[-1][1]):
            joined[-1] = joined[-1][0], max(last, joined[-1][1])
        else:
            joined.append((first, last))
    while len(joined) > _MOST_RANGES:
        n = min(range(1, len(joined)), key=lambda n: joined[n][0] - joined[n - 1][1])
        joined[n - 1 : n + 1] = [(joined[n - 1][0], joined[n][1])]
    return joined


def without_runs(ranges: Ranges, planned: Collection[int], trigger: Trigger) -> Ranges:
    for run in sorted(planned):
        before, after, kept = trigger.before(run), trigger.after(run), []
        for first, last in ranges:
            parts = [(first, before), (after, last)] if first <= run <= last else [(first, last)]
            kept += [(a, b) for a, b in parts if a is not None and b is not None and a <= b]
        ranges = kept
    return ranges

"""What an entry has done and has not, including the runs that beat has yet to settle."""

from contextlib import suppress
from datetime import tzinfo
from sys import maxsize

from anchorbeat.app.django import refuse_ambiguous
from anchorbeat.control.context import ControlContext, Moment
from anchorbeat.control.views import Gaps, GapView
from anchorbeat.errors import InvalidSchedule
from anchorbeat.model.entry import Entry
from anchorbeat.model.history import take_in
from anchorbeat.model.ledger import Gap, Ledger
from anchorbeat.model.record import part_of
from anchorbeat.store import END_OF_TIME, Repository, runs
from anchorbeat.store.tables import LEDGERS, PROGRESS, prefix_of
from anchorbeat.triggers.datetimes import read_end, read_instant
from anchorbeat.triggers.instants import optional_datetime, to_datetime


class Past:
    def __init__(self, repository: Repository, entry: Entry, now: int) -> None:
        self._entry, name = entry, entry.name
        # In the order in which a run passes through them, so that it is found twice and not never.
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
        if self.progress:
            self.progress.follow_edits(entry, now)

    def gaps(self, after: int, until: int) -> list[tuple[str, Ledger, Gap]]:
        """Return the gaps in (after, until], oldest first, each with its key's part and ledger."""
        found = [
            (part, ledger, gap)
            for part, ledger in {"": self.ledger, **self.key_ledgers}.items()
            for gap in ledger.gaps_between(after, until, self._entry.trigger)
        ]
        return sorted(found, key=lambda each: (each[2].first, each[1].key or ""))

    def is_owed(self, planned: int) -> bool:
        """Whether the scheduler has yet to come to a run, and nobody has sent it in its stead."""
        progress, entry = self.progress, self._entry
        if progress is None or planned <= progress.owed_after(entry):
            return False
        is_planned = progress.trigger(entry).after(planned - 1) == planned
        return is_planned and entry.position_of(planned) not in self._recorded

    def before_owed(self, owed: int) -> int | None:
        """Return the planned time of the run before one that is owed."""
        assert self.progress
        before = self.progress.trigger(self._entry).before(owed)
        return before if before and before > self.progress.position else self.progress.last


def read_range(start: Moment | None, until: Moment | None, zone: tzinfo) -> tuple[int, int]:
    """Return a range of planned times as (after, until]. An end date is its whole day."""
    refuse_ambiguous(start, until, zone=zone)
    after = 0 if start is None else read_instant(start, zone, "start") - 1
    end = END_OF_TIME if until is None else read_end(until, zone)
    if end <= after:
        raise InvalidSchedule(f"The range ends ({until}) before it starts ({start})")
    return after, end


def gaps(
    context: ControlContext, name: str, start: Moment | None, until: Moment | None, key: object
) -> Gaps:
    entry, now = context.require(name), context.clock.now()
    zone, past = entry.trigger.zone, Past(context.repository, entry, now)
    found = past.gaps(*read_range(start, until, zone))
    ledgers = [*past.key_ledgers.values()]
    if key is not None:
        # A run that was skipped as a whole is missing for this key too, unless it has it by now.
        own = past.key_ledgers.get(wanted := part_of(str(key))) or Ledger()
        own.rules |= past.ledger.rules
        ledgers, whole = [own], own.without([g for p, _, g in found if not p], entry.trigger)
        found = [each for each in found if each[0] == wanted] + [("", own, gap) for gap in whole]
        found.sort(key=lambda each: each[2].first)
    forgotten = max(each.forgotten for each in (past.ledger, *ledgers))
    since = past.ledger.since
    if forgotten and forgotten >= (since or 0):
        since = forgotten + 1
        with suppress(Exception):  # A user's own trigger.
            since = entry.trigger.after(forgotten) or since
    stretches = tuple(_view(part, ledger, gap, zone) for part, ledger, gap in found)
    return Gaps(
        name,
        optional_datetime(since, zone),
        stretches,
        sum(each.runs for each in stretches),
        sum(each.runs for each in stretches if each.repairable),
    )


def _view(part: str, ledger: Ledger, gap: Gap, zone: tzinfo) -> GapView:
    is_pause = gap.reason == "paused"
    return GapView(
        first=to_datetime(gap.first, zone),
        last=to_datetime(gap.last, zone),
        runs=gap.runs,
        reason=gap.reason,
        # A key is known only by its digest until a worker has had one of its messages.
        key=None if not part else f"#{part}" if ledger.key is None else ledger.key,
        detail="" if is_pause else gap.detail,
        note=gap.detail if is_pause else "",
        by=gap.by,
        repairable=gap.is_repairable,
    )

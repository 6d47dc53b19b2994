"""Bringing the stored roster in line with the entries in this process's code."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from anchorbeat.engine.context import Context
from anchorbeat.errors import CorruptRecord
from anchorbeat.model import redraws, roster
from anchorbeat.model.alerts import logger, report_damage
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import Entry
from anchorbeat.model.outcome import JournalRecord, Outcome
from anchorbeat.model.records import (
    JOURNAL,
    ROSTER,
    SCHEDULES,
    Checkpoint,
    Cursor,
    DeclaredEntry,
    checkpoint_key,
    gaps_table,
)
from anchorbeat.repository import Change
from anchorbeat.repository.catalog import Catalog

_ROWS_AT_ONCE = 5000
_CLEANUP = "celery.backend_cleanup"

# Entries of one deploy mostly have the same row.
_load = lru_cache(maxsize=4096)(DeclaredEntry.load)
_dump = lru_cache(maxsize=4096)(DeclaredEntry.dump)


class _Revision(NamedTuple):
    name: str
    row: DeclaredEntry | None
    outcome: Outcome | None = None
    owed_after: int | None = None
    moved_from: str | None = None


class Enroller:
    """Finds `since` for each code entry of a schedule that has just come under this leader."""

    def __init__(
        self,
        context: Context,
        catalog: Catalog,
        schedule: str,
        checkpoint: Checkpoint,
        gaps: dict[str, str],
        now: int,
    ) -> None:
        self._repository, self._catalog, self._schedule = context.repository, catalog, schedule
        self._cursor, self._gaps, self._now = checkpoint.cursor, gaps, now
        self._entries = code_entries(catalog, schedule)
        self._led = catalog.schedules[schedule]
        self.digest = roster.digest(self._entries)
        self._same_code = self.digest == checkpoint.digest
        # Entries that the schedule has lost, but that may yet claim what they are owed.
        self.absent: set[str] = set()

    def enrol(self, started: int, commit: Callable[[Change], None]) -> None:
        """Write what has changed, adding to the gaps. Each entry's rows change together."""
        revisions = list(self._revisions(min(started, self._now)))
        for some in batches(revisions, _ROWS_AT_ONCE):
            rows: dict[str, dict[str, str | None]] = defaultdict(dict)
            log = JournalRecord(self._now)
            for name, row, outcome, owed_after, origin in some:
                rows[ROSTER][name] = _dump(row) if row else None
                if outcome:
                    log.others.append(outcome)
                if row is None and self._catalog.find(name) is None:
                    log.forget.append(name)
                if owed_after is not None:
                    self._gaps[name] = rows[gaps_table(self._schedule)][name] = str(owed_after)
                if origin is not None:
                    rows[gaps_table(origin)][name] = None
            commit(Change(put=dict(rows), append={JOURNAL: [log.dump()]} if log else {}))

    def _revisions(self, started: int) -> Iterator[_Revision]:
        rows = dict(self._repository.rows(ROSTER))
        first_seen = max(self._cursor.instant, started)
        damaged: list[str] = []
        for entry in self._entries:
            text = rows.pop(entry.name, None)
            known = _known(text)
            if known is None and (text is not None or self._same_code):
                damaged.append(entry.name)
                reached = _reached(entry, self._cursor, self._gaps.get(entry.name))
                admission = roster.Admission(reached or started)
            elif known and (redrawn := self._redrawn(entry, known, first_seen)):
                yield redrawn
                continue
            else:
                admission = roster.admit(entry, known, first_seen, self._now)
            since = roster.plausible(admission.since, self._cursor, self._now)
            self._led[entry.name] = entry = entry.owed_from(since)
            if known != (entry.fingerprint, since, self._schedule, None, 0):
                yield self._revise(entry, known, admission.dropped)
        if damaged:
            more = f" (and of {len(damaged) - 1} more)" if damaged[1:] else ""
            report_damage(f"The record of {damaged[0]!r}{more}", "It goes on from the checkpoint.")
        yield from self._departures(rows)

    def _redrawn(self, entry: Entry, known: DeclaredEntry, first_seen: int) -> _Revision | None:
        if known.fingerprint == entry.fingerprint or known.left or known.schedule != self._schedule:
            return None
        if (earlier := redraws.earlier_draw(entry, known.fingerprint)) is None:
            return None
        name, now = entry.name, self._now
        earlier = earlier.owed_from(roster.plausible(known.since, self._cursor, now))
        reached = max(_reached(earlier, self._cursor, self._gaps.get(name)), earlier.since)
        since = redraws.since(entry, earlier, reached, first_seen)
        self._led[name] = entry.owed_from(since)
        detail = "its time moved"
        if (entry.trigger.after(first_seen) or since + 1) <= since:
            detail += ", and this hour has had its run already"
            logger.info("Entry %r: %s", name, detail, extra={"event": "edited"})
        edited = Outcome.of(name, "edited", min(since, now), now, detail)
        return _Revision(
            name, DeclaredEntry(entry.fingerprint, since, self._schedule), edited, since
        )

    def _departures(self, rows: dict[str, str]) -> Iterator[_Revision]:
        for name, text in rows.items():
            known, has_moved = _known(text), name in self._catalog.declared
            if known and known.schedule != self._schedule:
                continue
            if known is None or roster.has_lapsed(known, self._now):
                if not has_moved:
                    yield _Revision(name, None)
                continue
            if self._catalog.find(name) is None or has_moved:
                self.absent.add(name)
            if known.left is None:
                removed = Outcome.of(name, "removed", self._now, self._now, "not in the code")
                left = known._replace(left=self._cursor, left_at=self._now)
                yield _Revision(name, left, None if has_moved else removed)

    def _revise(self, entry: Entry, known: DeclaredEntry | None, dropped: str) -> _Revision:
        name, row = entry.name, DeclaredEntry(entry.fingerprint, entry.since, self._schedule)
        origin = known.schedule if known and known.schedule != self._schedule else None
        if dropped:
            edited = Outcome.of(name, "edited", entry.since, self._now, dropped)
            return _Revision(name, row, edited, None, origin)
        if known and origin is not None:
            return _Revision(name, row, None, self._owed_from_elsewhere(entry, known), origin)
        if known and known.left:
            return _Revision(name, row, None, _reached(entry, known.left, self._gaps.get(name)))
        return _Revision(name, row)

    def _owed_from_elsewhere(self, entry: Entry, known: DeclaredEntry) -> int | None:
        """An entry that comes from another named schedule goes on from where that one left it."""
        # The cursor is read first: a run that it has passed is by then sent, or in the gap.
        checkpoint = self._repository.get(SCHEDULES, [checkpoint_key(known.schedule)])[0]
        gap = self._repository.get(gaps_table(known.schedule), [entry.name])[0]
        try:
            return _reached(entry, known.left or Checkpoint.load(checkpoint or "").cursor, gap)
        except CorruptRecord:
            return None


def _reached(entry: Entry, cursor: Cursor, gap: str | None) -> int:
    """Return the planned instant up to which a schedule has dealt with an entry."""
    try:
        return entry.dealt_with(cursor, gap)
    except Exception:  # A user's trigger. The backlog reports it.
        return cursor.edge(entry.name)


def code_entries(catalog: Catalog, schedule: str) -> list[Entry]:
    return [entry for entry in catalog.declared.values() if entry.policy.schedule == schedule]


def introduce(context: Context, schedule: str, entries: list[Entry], now: int) -> None:
    """As a standby: make the entries that the leader lacks owed from now, and say so."""
    unserved: list[str] = []
    for some in batches(entries, _ROWS_AT_ONCE):
        new: dict[str, str | None] = {}
        for entry, text in zip(
            some, context.repository.get(ROSTER, [e.name for e in some]), strict=True
        ):
            known = _known(text)
            if text is None:
                new[entry.name] = _dump(
                    DeclaredEntry(entry.fingerprint, now, schedule, Cursor(now), now)
                )
            if text is None or (known and known.left):
                unserved.append(entry.name)
        if new:
            context.repository.commit(Change({ROSTER: dict.fromkeys(new)}, {ROSTER: new}))

    subject = entries_subject(schedule)
    if not unserved:
        context.alerts.clear(subject)
        return
    shares_none = {*unserved, _CLEANUP} >= {entry.name for entry in entries}
    context.alerts.report(
        subject,
        f"The leader of schedule {schedule!r} in namespace {context.namespace!r} lacks "
        f"{len(unserved)} of this app's entries, such as {unserved[0]!r}, so they are not being "
        "sent. In a rolling deploy they are caught up once this version leads. If the leader is "
        "a different app, give each app its own anchorbeat_namespace.",
        logging.ERROR if shares_none else logging.WARNING,
    )


def entries_subject(schedule: str) -> str:
    return f"the entries of schedule {schedule!r}"


def _known(text: str | None) -> DeclaredEntry | None:
    try:
        return _load(text) if text else None
    except CorruptRecord:
        return None

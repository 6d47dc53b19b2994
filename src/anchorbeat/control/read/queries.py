"""The half of `Schedule` that only reads."""

import builtins
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any

from anchorbeat.control.context import ControlContext, Moment, checked_text
from anchorbeat.control.read import explaining, listing, upcoming
from anchorbeat.control.read.entry_views import (
    EntrySummary,
    entry_summary,
    entry_view,
    hold_view,
    outcome_view,
)
from anchorbeat.control.read.gaps import gaps
from anchorbeat.control.read.health import counts, status
from anchorbeat.control.read.snapshots import (
    definitions,
    histories,
    holds_in_force,
    recent_outcomes,
    snapshots,
)
from anchorbeat.control.views import (
    ComingRun,
    Counts,
    EntryView,
    Explanation,
    Forecast,
    Gaps,
    Health,
    HoldView,
    OutcomeView,
    Page,
    SlotEntries,
    State,
    Status,
)
from anchorbeat.declare.entries import read_schedule
from anchorbeat.declare.keywords import entry_name
from anchorbeat.errors import UnknownEntry
from anchorbeat.store import END_OF_TIME
from anchorbeat.triggers.datetimes import read_end, read_instant
from anchorbeat.triggers.instants import to_datetime


class Queries:
    def __init__(self, context: ControlContext) -> None:
        self._context = context

    def get(self, name: str) -> EntryView | None:
        context = self._checked()
        snapshot = next(snapshots(context, definitions(context, [entry_name(name)])), None)
        return entry_view(context, snapshot) if snapshot else None

    def list(
        self,
        *,
        prefix: str = "",
        search: str = "",
        task: str = "",
        health: Health | None = None,
        state: State | None = None,
        after: str | None = None,
        limit: int | None = None,
        at: Moment | None = None,
        finished: bool = True,
    ) -> builtins.list[EntryView]:
        """Return entries in name order. For the next page, pass the last name as `after`.

        `search` is a part of the name, the description or a task's name, and `task` is a task's
        whole name, both in any case. `at` is the time to look ahead from. `finished=False` leaves
        out those that have no run left and are in no trouble.
        """
        chosen = listing.Filter(prefix, search, health, state, finished, task)
        return [*listing.views(entry_view, self._checked(), chosen, after, limit, self._given(at))]

    def scan(
        self,
        *,
        prefix: str = "",
        search: str = "",
        task: str = "",
        health: Health | None = None,
        state: State | None = None,
        after: str | None = None,
        limit: int | None = None,
        at: Moment | None = None,
        finished: bool = True,
    ) -> Iterator[EntryView]:
        """As `list`, but read a page at a time, however many entries there are."""
        chosen = listing.Filter(prefix, search, health, state, finished, task)
        return listing.views(entry_view, self._checked(), chosen, after, limit, self._given(at))

    def _summaries(
        self, *, after: str | None, limit: int | None, at: Moment | None, **filters: Any
    ) -> Iterator[EntrySummary]:
        """As `scan`, with only what the command line's table shows."""
        chosen = listing.Filter(**filters)
        return listing.views(entry_summary, self._checked(), chosen, after, limit, self._given(at))

    def count(
        self,
        *,
        prefix: str = "",
        search: str = "",
        task: str = "",
        health: Health | None = None,
        state: State | None = None,
        limit: int | None = None,
    ) -> int:
        """Return how many entries `list` would give. Counting stops at `limit`."""
        chosen = listing.Filter(prefix, search, health, state, task=task)
        return listing.count(self._checked(), chosen, limit)

    def page(
        self,
        *,
        prefix: str = "",
        search: str = "",
        task: str = "",
        health: Health | None = None,
        state: State | None = None,
        after: str | None = None,
        before: str | None = None,
        last: bool = False,
        limit: int = 50,
    ) -> Page:
        """As `list`, with the total, for the page `after` a name, `before` one, or the `last`."""
        chosen = listing.Filter(prefix, search, health, state, task=task)
        reverse = last or before is not None
        past = None if last else before if reverse else after
        return listing.page_of(self._checked(), chosen, past, limit, reverse=reverse)

    def counts(self) -> Counts:
        return counts(self._checked())

    def holds(self) -> builtins.list[HoldView]:
        """Return the holds that are in force."""
        return [hold_view(hold, self._context.zone) for hold in holds_in_force(self._checked())]

    def upcoming(
        self,
        limit: int = 20,
        *,
        prefix: str = "",
        at: Moment | None = None,
        until: Moment | None = None,
    ) -> builtins.list[ComingRun]:
        """Return the coming runs of all entries that are not paused."""
        context = self._checked()
        end = END_OF_TIME if until is None else read_end(until, context.zone)
        return upcoming.coming_runs(context, limit, checked_text(prefix), self._given(at), end)

    def forecast(self) -> Forecast:
        """Count the next 24 hours' runs by the quarter hour. Of very many, it is an estimate."""
        return upcoming.forecast(self._checked())

    def slot(self, start: Moment, end: Moment, *, limit: int = 50) -> SlotEntries:
        """Return the entries that run in a slot of the forecast."""
        context = self._checked()
        return upcoming.entries_between(context, self._instant(start), self._instant(end), limit)

    def preview(
        self, trigger: Any, limit: int = 20, *, at: Moment | None = None, name: str = ""
    ) -> tuple[str, builtins.list[datetime]]:
        """Return a trigger in words, and its coming runs. Hashed fields depend on the name."""
        rule = read_schedule(trigger, self._context.app).rule
        bound = rule.bind(checked_text(name), self._context.zone)
        runs = islice(listing.planned_runs(bound, self._instant(at)), limit)
        return bound.describe(), [to_datetime(planned, bound.zone) for planned in runs]

    def explain(self, name: str, *, runs: int = 5, outcomes: int = 10) -> Explanation:
        """Return an entry with its next runs, its history, and why it is not running if so."""
        return explaining.explain(self._checked(), entry_name(name), runs, outcomes)

    def history(self, name: str | None = None, *, limit: int = 50) -> builtins.list[OutcomeView]:
        """Return what became of recent runs, newest first, of one entry or of all."""
        context = self._checked()
        if name is None:
            outcomes = recent_outcomes(context.repository, limit)
        else:
            # Only a snapshot leaves out the runs of an entry that had the name before.
            snapshot = next(snapshots(context, definitions(context, [checked_text(name)])), None)
            found = (
                snapshot.history if snapshot else histories(context.repository, [name]).get(name)
            )
            outcomes = found.outcomes[:limit] if found else []
        return [outcome_view(context, each, context.zone) for each in outcomes]

    def gaps(
        self,
        name: str,
        *,
        start: Moment | None = None,
        until: Moment | None = None,
        key: object = None,
    ) -> Gaps:
        """Return the stretches of planned runs that have not succeeded, oldest first.

        Runs that are still owed, queued or running are in no gap. For a fan-out the answer has the
        gaps of every key, unless `key` chooses one.
        """
        return gaps(self._checked(), name, start, until, key)

    def status(self, *, max_lag: float = 60, needs_leader: bool = True) -> Status:
        """Return each schedule's leader, lag and backlog, what needs attention, and a verdict."""
        return status(self._checked(), max_lag, needs_leader)

    def unknown(self, name: str) -> UnknownEntry:
        """Return the error for a name that no entry has, with the names that are close to it."""
        return self._context.unknown(name)

    def now(self) -> datetime:
        """Return the time in the app's zone, to tell how far off the other times are."""
        return to_datetime(self._context.clock.now(), self._context.zone)

    def _instant(self, moment: Moment | None) -> int:
        context = self._context
        return context.clock.now() if moment is None else read_instant(moment, context.zone)

    def _given(self, moment: Moment | None) -> int | None:
        return None if moment is None else self._instant(moment)

    def _checked(self) -> ControlContext:
        """A newer release may have upgraded the store since this process last looked."""
        self._context.checked_format()
        return self._context

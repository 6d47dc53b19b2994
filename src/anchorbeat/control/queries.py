"""The half of `Schedule` that only reads."""

import builtins
from datetime import datetime
from itertools import islice, takewhile
from typing import Any

from anchorbeat.control.context import ControlContext, Moment, checked_text
from anchorbeat.control.views import ComingRun, Counts, EntryView, Explanation, OutcomeView, Status
from anchorbeat.errors import UnknownEntry
from anchorbeat.integration.declare import as_recurrence
from anchorbeat.repository.tables import ENTRIES
from anchorbeat.triggers.clocks.datetimes import read_end, read_instant
from anchorbeat.triggers.instants import to_datetime, to_instant


class Queries:
    def __init__(self, context: ControlContext) -> None:
        self._context = context

    def get(self, name: str) -> EntryView | None:
        context, entry = self._context, self._context.find(name)
        return next(listing.views(context, [entry], context.clock.now(), 1)) if entry else None

    def list(
        self,
        *,
        prefix: str = "",
        search: str = "",
        after: str | None = None,
        limit: int | None = None,
        at: Moment | None = None,
        finished: bool = True,
    ) -> builtins.list[EntryView]:
        """Return entries in name order. For the next page, pass the last name as `after`.

        `search` is a part of the name, in any case. `at` is the time to look ahead from.
        """
        found = listing.entries(self._context, prefix, search, after, limit or 0)
        views = listing.views(self._context, found, self._instant(at), limit or 0)
        return [*islice((view for view in views if finished or view.state != "finished"), limit)]

    def counts(self) -> Counts:
        context = self._context
        context.repository.checked_format()
        return Counts(
            len(context.declared), context.repository.count(ENTRIES), self._counting.paused()
        )

    def upcoming(
        self,
        limit: int = 20,
        *,
        prefix: str = "",
        at: Moment | None = None,
        until: Moment | None = None,
    ) -> builtins.list[ComingRun]:
        """Return the coming runs of all entries. The first call loads them all; others follow."""
        context = self._context
        catalog = self._spare_catalog.pop(None, None)
        catalog = catalog or context.catalog()
        runs = listing.coming_runs(catalog, self._instant(at), prefix)
        if until is not None:
            end = read_end(until, context.zone)
            runs = takewhile(lambda run: to_instant(run.planned) <= end, runs)
        found = [*islice(runs, limit)]
        self._spare_catalog[None] = catalog
        return found

    def forecast(self) -> "Forecast":
        """Count the next 24 hours' runs by the quarter hour. The first call loads all entries."""
        forecaster = self._spare_forecaster.pop(None, None) or Forecaster(self._context)
        found = forecaster.forecast()
        self._spare_forecaster[None] = forecaster
        return found

    def preview(
        self, trigger: Any, limit: int = 20, *, at: Moment | None = None, name: str = ""
    ) -> tuple[str, builtins.list[datetime]]:
        """Return a trigger in words, and its coming runs. Hashed fields depend on the name."""
        rule = as_recurrence(trigger, self._context.app).rule
        bound = rule.bind(checked_text(name), self._context.zone)
        runs = islice(listing.planned_runs(bound, self._instant(at)), limit)
        return bound.describe(), [to_datetime(planned, bound.zone) for planned in runs]

    def explain(self, name: str, *, runs: int = 5, outcomes: int = 10) -> Explanation:
        """Return an entry with its next runs, its history, and why it is not running if so."""
        return explaining.explain(self._context, name, runs, outcomes)

    def history(self, name: str | None = None, *, limit: int = 50) -> builtins.list[OutcomeView]:
        """Return what became of recent runs, newest first, of one entry or of all."""
        context = self._context
        context.repository.checked_format()
        if name is None:
            outcomes = journal.recent(context.repository)
        else:
            outcomes = iter(journal.history_of(context.repository, checked_text(name)))
        return [outcome_view(context, each, context.zone) for each in islice(outcomes, limit)]

    def status(self, *, max_lag: float = 60, needs_leader: bool = True) -> Status:
        """Return each schedule's leader, standbys, lag in seconds and backlog, with a verdict."""
        return health.status(self._context, self._counting, max_lag, needs_leader)

    def unknown(self, name: str) -> UnknownEntry:
        """Return the error for a name that no entry has, with the names that are close to it."""
        return self._context.unknown(name)

    def now(self) -> datetime:
        """Return the time in the app's zone, to tell how far off the other times are."""
        return to_datetime(self._context.clock.now(), self._context.zone)

    def _instant(self, moment: Moment | None) -> int:
        context = self._context
        return context.clock.now() if moment is None else read_instant(moment, context.zone)

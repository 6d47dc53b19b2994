"""`Schedule`: the one door to everything that can be asked of a schedule, or done to it."""

import builtins
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from itertools import islice, takewhile
from typing import Any

from celery import Celery

from anchorbeat.control import checks, edits, explaining, health, listing, sending, transfer
from anchorbeat.control.context import ControlContext, Moment, checked_text
from anchorbeat.control.counting import Counting
from anchorbeat.control.forecast import Forecast, Forecaster
from anchorbeat.control.importers import read_scheduler
from anchorbeat.control.outcomes import outcome_view
from anchorbeat.control.transfer import Document
from anchorbeat.control.validation import validate
from anchorbeat.control.views import (
    Backfill,
    ComingRun,
    Counts,
    Effect,
    EntryView,
    Explanation,
    Imported,
    OutcomeView,
    Status,
)
from anchorbeat.errors import UnknownEntry
from anchorbeat.integration.declare import as_recurrence
from anchorbeat.model.clock import Clock
from anchorbeat.model.entry import Entry
from anchorbeat.model.masking import without_passwords
from anchorbeat.model.message import Publisher
from anchorbeat.model.records import ENTRIES
from anchorbeat.repository import journal
from anchorbeat.repository.catalog import Catalog
from anchorbeat.stores import Store
from anchorbeat.triggers.clocks.datetimes import read_end, read_instant
from anchorbeat.triggers.instants import to_datetime, to_instant


class Schedule:
    """An app's entries, from any process or thread, with or without a beat running.

    Making one reads no setting and opens no connection, so it can stand at the top of a module.
    """

    def __init__(
        self,
        app: Celery,
        *,
        store: Store | None = None,
        clock: Clock | None = None,
        publisher: Publisher | None = None,
        declared: Mapping[str, Entry] | None = None,
    ) -> None:
        self._context = ControlContext(app, store, clock or Clock(), publisher, declared)
        self._counting = Counting(self._context)
        # A catalog is taken out while in use, which unlike a lock is safe across a fork.
        self._spare_catalog: dict[None, Catalog] = {}
        self._spare_forecaster: dict[None, Forecaster] = {}

    def add(self, name: str, task: Any, trigger: Any) -> Effect:
        """Store an entry, or replace the one of that name. Adding the same again writes nothing.

        The task is a signature, a canvas, a task or a task's name.
        """
        [effect] = self.add_many([(name, task, trigger)])
        return effect

    def add_many(self, entries: Iterable[tuple[str, Any, Any]]) -> Counter[Effect]:
        """Add `(name, task, trigger)` triples. If any is refused, none is written."""
        valid = [validate(self._context, *entry) for entry in entries]
        edits.refuse_taken_names(self._context, valid)
        return Counter(edits.add(self._context, valid))

    def remove(self, name: str) -> bool:
        """Delete a stored entry with its pause and history. Return whether there was one."""
        return edits.remove(self._context, name)

    def pause(self, name: str, note: str = "") -> bool:
        """Skip an entry's runs until it is resumed. Return False if it was paused already."""
        return edits.pause(self._context, name, note)

    def resume(self, name: str) -> bool:
        """Go on with the next planned run. Return False if the entry was not paused."""
        return edits.resume(self._context, name)

    def run_now(self, name: str) -> OutcomeView:
        """Send one extra run from this process. The planned runs stay as they are."""
        return sending.run_now(self._context, name)

    def backfill(
        self,
        name: str,
        start: Moment,
        until: Moment | None = None,
        *,
        again: bool = False,
        dry_run: bool = False,
        progress: Callable[[int], object] = lambda runs: None,
        sleep: Callable[[float], object] = time.sleep,
    ) -> Backfill:
        """Send the runs planned from `start` to `until` inclusive, oldest first.

        They have their usual ids, so workers drop those they have had lately, unless `again`.
        `progress` is told how many more runs have been dealt with.
        """
        backfiller = sending.Backfiller(self._context, name, start, until)
        return backfiller.plan() if dry_run else backfiller.send(again, progress, sleep)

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

    def forecast(self) -> Forecast:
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

    def check(self, *, remote: Collection[str] = (), stored: bool = False) -> builtins.list[str]:
        """Return the mistakes in the settings and the code's entries, without using a server.

        `remote` has patterns for tasks that only other apps have. `stored` also checks the store.
        """
        return [*map(without_passwords, checks.problems(self._context, remote, stored))]

    def export(self) -> Document:
        """Return the stored entries and all pauses. Its `dumps()` is what `import_` reads."""
        return transfer.export_document(self._context)

    def import_(self, source: Document | bytes | str, *, dry_run: bool = False) -> Imported:
        """Add a document's entries and pauses. If any row is refused, none is written."""
        document = source if isinstance(source, Document) else transfer.read_document(source)
        return transfer.import_document(self._context, document, dry_run)

    def export_from(self, scheduler: str, *, url: str | None = None) -> Document:
        """Return what "redbeat" or "django-celery-beat" holds, for `import_`."""
        return read_scheduler(self._context, scheduler, url)

    def unknown(self, name: str) -> UnknownEntry:
        """Return the error for a name that no entry has, with the names that are close to it."""
        return self._context.unknown(name)

    def now(self) -> datetime:
        """Return the time in the app's zone, to tell how far off the other times are."""
        return to_datetime(self._context.clock.now(), self._context.zone)

    def close(self) -> None:
        """Drop the connections to the store. A later call opens new ones."""
        self._context.close()

    def _instant(self, moment: Moment | None) -> int:
        context = self._context
        return context.clock.now() if moment is None else read_instant(moment, context.zone)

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
from anchorbeat.control.census import Census
from anchorbeat.control.context import ControlContext, Moment, checked_text
from anchorbeat.control.forecast import Forecast, Forecaster
from anchorbeat.control.importers import read_scheduler
from anchorbeat.control.outcomes import outcome_view
from anchorbeat.control.transfer import Document
from anchorbeat.control.validation import draft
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
from anchorbeat.engine import journal
from anchorbeat.engine.catalog import Catalog
from anchorbeat.engine.context import Clock, Publisher
from anchorbeat.errors import UnknownEntry
from anchorbeat.integration.declare import as_recurrence
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import without_passwords
from anchorbeat.model.records import ENTRIES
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
        self._access = ControlContext(app, store, clock or Clock(), publisher, declared)
        self._census = Census(self._access)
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
        drafts = [draft(self._access, *entry) for entry in entries]
        edits.refuse_taken_names(self._access, drafts)
        return Counter(edits.add(self._access, drafts))

    def remove(self, name: str) -> bool:
        """Delete a stored entry with its pause and history. Return whether there was one."""
        return edits.remove(self._access, name)

    def pause(self, name: str, note: str = "") -> bool:
        """Skip an entry's runs until it is resumed. Return False if it was paused already."""
        return edits.pause(self._access, name, note)

    def resume(self, name: str) -> bool:
        """Go on with the next planned run. Return False if the entry was not paused."""
        return edits.resume(self._access, name)

    def run_now(self, name: str) -> OutcomeView:
        """Send one extra run from this process. The planned runs stay as they are."""
        return sending.run_now(self._access, name)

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
        backfiller = sending.Backfiller(self._access, name, start, until)
        return backfiller.plan() if dry_run else backfiller.send(again, progress, sleep)

    def get(self, name: str) -> EntryView | None:
        access, entry = self._access, self._access.find(name)
        return next(listing.views(access, [entry], access.clock.now(), 1)) if entry else None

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
        found = listing.entries(self._access, prefix, search, after, limit or 0)
        views = listing.views(self._access, found, self._instant(at), limit or 0)
        return [*islice((view for view in views if finished or view.state != "finished"), limit)]

    def counts(self) -> Counts:
        access = self._access
        access.checked_format()
        return Counts(len(access.declared), access.store.count(ENTRIES), self._census.paused())

    def upcoming(
        self,
        limit: int = 20,
        *,
        prefix: str = "",
        at: Moment | None = None,
        until: Moment | None = None,
    ) -> builtins.list[ComingRun]:
        """Return the coming runs of all entries. The first call loads them all; others follow."""
        access = self._access
        catalog = self._spare_catalog.pop(None, None)
        catalog = catalog or Catalog(access.store, access.declared, access.zone)
        runs = listing.coming_runs(catalog, self._instant(at), prefix)
        if until is not None:
            end = read_end(until, access.zone)
            runs = takewhile(lambda run: to_instant(run.planned) <= end, runs)
        found = [*islice(runs, limit)]
        self._spare_catalog[None] = catalog
        return found

    def forecast(self) -> Forecast:
        """Count the next 24 hours' runs by the quarter hour. The first call loads all entries."""
        forecaster = self._spare_forecaster.pop(None, None) or Forecaster(self._access)
        found = forecaster.forecast()
        self._spare_forecaster[None] = forecaster
        return found

    def preview(
        self, trigger: Any, limit: int = 20, *, at: Moment | None = None, name: str = ""
    ) -> tuple[str, builtins.list[datetime]]:
        """Return a trigger in words, and its coming runs. Hashed fields depend on the name."""
        rule = as_recurrence(trigger, self._access.app).rule
        bound = rule.bind(checked_text(name), self._access.zone)
        runs = islice(listing.planned_runs(bound, self._instant(at)), limit)
        return bound.describe(), [to_datetime(planned, bound.zone) for planned in runs]

    def explain(self, name: str, *, runs: int = 5, outcomes: int = 10) -> Explanation:
        """Return an entry with its next runs, its history, and why it is not running if so."""
        return explaining.explain(self._access, name, runs, outcomes)

    def history(self, name: str | None = None, *, limit: int = 50) -> builtins.list[OutcomeView]:
        """Return what became of recent runs, newest first, of one entry or of all."""
        access = self._access
        access.checked_format()
        store = access.store
        outcomes = (
            journal.recent(store) if name is None else journal.history_of(store, checked_text(name))
        )
        return [outcome_view(access, each, access.zone) for each in islice(outcomes, limit)]

    def status(self, *, max_lag: float = 60, needs_leader: bool = True) -> Status:
        """Return each schedule's leader, standbys, lag in seconds and backlog, with a verdict."""
        return health.status(self._access, self._census, max_lag, needs_leader)

    def check(self, *, remote: Collection[str] = (), stored: bool = False) -> builtins.list[str]:
        """Return the mistakes in the settings and the code's entries, without using a server.

        `remote` has patterns for tasks that only other apps have. `stored` also checks the store.
        """
        return [*map(without_passwords, checks.problems(self._access, remote, stored))]

    def export(self) -> Document:
        """Return the stored entries and all pauses. Its `dumps()` is what `import_` reads."""
        return transfer.export_document(self._access)

    def import_(self, source: Document | bytes | str, *, dry_run: bool = False) -> Imported:
        """Add a document's entries and pauses. If any row is refused, none is written."""
        document = source if isinstance(source, Document) else transfer.read_document(source)
        return transfer.import_document(self._access, document, dry_run)

    def export_from(self, scheduler: str, *, url: str | None = None) -> Document:
        """Return what "redbeat" or "django-celery-beat" holds, for `import_`."""
        return read_scheduler(self._access, scheduler, url)

    def unknown(self, name: str) -> UnknownEntry:
        """Return the error for a name that no entry has, with the names that are close to it."""
        return self._access.unknown(name)

    def now(self) -> datetime:
        """Return the time in the app's zone, to tell how far off the other times are."""
        return to_datetime(self._access.clock.now(), self._access.zone)

    def close(self) -> None:
        """Drop the connections to the store. A later call opens new ones."""
        self._access.close()

    def _instant(self, moment: Moment | None) -> int:
        access = self._access
        return access.clock.now() if moment is None else read_instant(moment, access.zone)

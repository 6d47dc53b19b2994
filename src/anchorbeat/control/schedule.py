"""`Schedule`: the one door to everything that can be asked of a schedule, or done to it."""

import builtins
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import copy
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, Self

from celery import Celery

from anchorbeat.control.awaiting import async_iterable, awaitable
from anchorbeat.control.context import ControlContext, Moment, SessionContext, checked_text
from anchorbeat.control.edit import edits, pausing
from anchorbeat.control.edit.edits import Progressed, unwatched
from anchorbeat.control.edit.validation import TaskLike, TriggerLike, validate, validate_all
from anchorbeat.control.read import checks, explaining, listing, upcoming
from anchorbeat.control.read.entry_views import entry_view, gaps_view, hold_view, outcome_view
from anchorbeat.control.read.health import status
from anchorbeat.control.read.snapshots import (
    Snapshot,
    holds_in_force,
    outcomes_of,
    planned_runs,
    recent_outcomes,
    snapshot_of,
)
from anchorbeat.control.send import by_hand
from anchorbeat.control.send.backfill import Backfiller
from anchorbeat.control.transfer import document
from anchorbeat.control.transfer.document import Document
from anchorbeat.control.transfer.importing import Import
from anchorbeat.control.transfer.other_schedulers import read_scheduler
from anchorbeat.control.views import (
    Backfill,
    Cancelled,
    ComingRun,
    Counts,
    Effect,
    EntryView,
    Explanation,
    Forecast,
    Gaps,
    Health,
    HoldView,
    Imported,
    OutcomeView,
    Page,
    SlotEntries,
    State,
    Status,
)
from anchorbeat.declare import read_schedule
from anchorbeat.declare.keywords import entry_name
from anchorbeat.errors import AnchorbeatError, NotSent, UnknownEntry, shown
from anchorbeat.model.alerts import logger
from anchorbeat.model.clock import Clock
from anchorbeat.model.entry import Entry
from anchorbeat.model.masking import without_passwords
from anchorbeat.model.message import Publisher
from anchorbeat.model.outcome import Outcome
from anchorbeat.store import END_OF_TIME
from anchorbeat.store.drivers.base import Store
from anchorbeat.triggers.datetimes import read_end, read_instant
from anchorbeat.triggers.instants import to_datetime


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

    def using(self, session: Any) -> Self:
        """Return this schedule as part of an SQLAlchemy `Session`'s or `Connection`'s transaction.

        The store must be in that database. Changes take effect when the session commits.
        """
        other = copy(self)
        other._context = SessionContext(self._context, session)
        return other

    def add(
        self,
        name: str,
        task: TaskLike,
        trigger: TriggerLike,
        *,
        paused: bool | None = None,
        version: str | None = None,
    ) -> Effect:
        """Store an entry, or replace the one of that name. Adding the same again writes nothing.

        The task is a signature, a canvas, a task or a task's name. `paused` pauses or resumes it
        in the same step. With a `version` from `get` ("" for no entry), raise StaleEdit if the
        entry has changed since.
        """
        valid = validate(self._context, name, task, trigger, paused)
        return self._context.transact(partial(edits.add, self._context, valid, version))

    def add_many(
        self, entries: Iterable[tuple[str, TaskLike, TriggerLike]], *, paused: bool | None = None
    ) -> Counter[Effect]:
        """Add `(name, task, trigger)` triples. If any is refused, none is written."""
        return edits.add_many(self._context, validate_all(self._context, entries, paused))

    def update(self, /, name: str, *, version: str | None = None, **changes: Any) -> Effect:
        """Change a stored entry's `task`, `trigger` or any keyword of a trigger, and keep the rest.

        A new trigger that names no zone keeps the entry's. `version` is as in `add`.
        """
        return self._context.transact(
            partial(edits.update, self._context, entry_name(name), changes, version)
        )

    def remove(self, name: str, *, version: str | None = None) -> bool:
        """Delete a stored entry with its pause and history. Return whether there was one."""
        return bool(edits.remove(self._context, [name], version))

    def remove_many(
        self,
        prefix: str,
        *,
        everything: bool = False,
        dry_run: bool = False,
        progress: Progressed = unwatched,
    ) -> int:
        """Remove the stored entries under a prefix. An empty one needs `everything`."""
        prefix = edits.checked_prefix(prefix, everything)
        return edits.remove_many(self._context, prefix, dry_run=dry_run, progress=progress)

    def sync(
        self,
        prefix: str,
        entries: Iterable[tuple[str, TaskLike, TriggerLike]],
        *,
        everything: bool = False,
        dry_run: bool = False,
    ) -> Counter[Effect]:
        """Make the stored entries under a prefix equal to these. Pauses stay as they are."""
        context, prefix = self._context, edits.checked_prefix(prefix, everything)
        return edits.add_many(context, validate_all(context, entries), prefix, dry_run=dry_run)

    def pause(
        self, name: str, note: str = "", *, until: Moment | None = None, by: str = ""
    ) -> bool:
        """Skip an entry's runs until it is resumed. `by` says who does it.

        If it is paused already, the later end wins and both notes are kept. Return False if it
        was paused for that long already.
        """
        return bool(pausing.pause(self._context, [name], note, until, by))

    def resume(self, name: str) -> bool:
        """Go on with the next planned run. Return False if the entry was not paused."""
        return bool(pausing.resume(self._context, [name]))

    def hold(
        self,
        prefix: str = "",
        until: Moment | None = None,
        note: str = "",
        *,
        name: str | None = None,
        by: str = "",
    ) -> bool:
        """Send nothing under a prefix, or for the one entry with `name`. Runs stay owed.

        A hold that is given again is extended, as a pause is. Return False if that adds no time.
        """
        return pausing.hold(self._context, prefix, name, until, note, by)

    def release(self, prefix: str = "", *, name: str | None = None) -> bool:
        """End the hold on exactly this prefix, or this name. Return False if there was none."""
        return pausing.release(self._context, prefix, name)

    def cancel(self, name: str, *, dry_run: bool = False) -> Cancelled:
        """Cancel an entry's owed and unfinished runs, and return what there was to cancel."""
        return pausing.cancel(self._context, [name], dry_run=dry_run)[0]

    def run_now(self, name: str) -> OutcomeView:
        """Send one extra run from this process. The planned runs stay as they are."""
        entry = self._to_send(name)
        return self._sent(entry, by_hand.run_now(self._context, [entry])[name])

    def rerun(self, name: str, scheduled_at: Moment) -> OutcomeView:
        """Execute a failed, interrupted or lost run again. Of a fan-out, only those items."""
        entry = self._to_send(name)
        return self._sent(entry, by_hand.rerun(self._context, entry, scheduled_at))

    def backfill(
        self,
        name: str,
        start: Moment,
        until: Moment | None = None,
        *,
        again: bool = False,
        dry_run: bool = False,
        progress: Progressed = unwatched,
        sleep: Callable[[float], object] | None = None,
    ) -> Backfill:
        """Send the runs planned from `start` to `until` inclusive, oldest first.

        Those that the scheduler or a backfill has sent before are left out, unless `again`.
        `progress` is told how many more runs have been dealt with.
        """
        entry = self._to_send(name, dry_run=dry_run)
        backfiller = Backfiller(self._context, entry, "again" if again else "unsent", start, until)
        return backfiller.plan() if dry_run else backfiller.send(progress, sleep)

    def repair(
        self,
        name: str,
        start: Moment | None = None,
        until: Moment | None = None,
        *,
        dry_run: bool = False,
        progress: Progressed = unwatched,
        sleep: Callable[[float], object] | None = None,
    ) -> Backfill:
        """Send each run in the entry's gaps once, oldest first. Of a fan-out, only those items.

        Runs that someone chose to skip are left out, and so are those that are being repaired.
        """
        entry = self._to_send(name, dry_run=dry_run)
        backfiller = Backfiller(self._context, entry, "repair", start, until)
        return backfiller.plan() if dry_run else backfiller.send(progress, sleep)

    def export(self) -> Document:
        """Return the stored entries and all pauses. Its `dumps()` is what `import_` reads."""
        context, left_out = self._checked(), builtins.list[str]()
        entries = [*document.entry_rows(context, left_out.append, unwatched)]
        return Document(entries, [*document.pause_rows(context)], str(context.zone), left_out)

    def export_lines(
        self, *, warn: Callable[[str], object] = logger.warning, progress: Progressed = unwatched
    ) -> Iterator[str]:
        """Yield the lines of `export().dumps()`, holding only a page of entries at a time."""
        context = self._checked()
        entries = document.entry_rows(context, warn, progress)
        return document.lines(str(context.zone), entries, document.pause_rows(context))

    def import_(
        self,
        source: document.Source,
        *,
        dry_run: bool = False,
        sync: str | None = None,
        everything: bool = False,
        progress: Progressed = unwatched,
    ) -> Imported:
        """Add a document's entries and pauses. If any row is refused, none is written.

        A binary file is read a part at a time. With `sync`, the stored entries under that prefix
        become the document's. `progress` hears of each entry when it is checked, and when written.
        """
        prefix = None if sync is None else edits.checked_prefix(sync, everything)
        return Import(self._context, prefix, dry_run=dry_run).run(source, progress)

    def export_from(self, scheduler: str, *, url: str | None = None) -> Document:
        """Return what "redbeat" or "django-celery-beat" holds, for `import_`."""
        return read_scheduler(self._context, scheduler, url)

    def get(self, name: str) -> EntryView | None:
        snapshot = snapshot_of(self._checked(), entry_name(name))
        return entry_view(self._context, snapshot) if snapshot else None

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
        return [
            *self.scan(
                prefix=prefix,
                search=search,
                task=task,
                health=health,
                state=state,
                after=after,
                limit=limit,
                at=at,
                finished=finished,
            )
        ]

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
        return (
            entry_view(self._context, each) for each in self._matching(chosen, after, limit, at)
        )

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
        return listing.page_of(
            self._checked(), chosen, past and checked_text(past), limit, reverse=reverse
        )

    def counts(self) -> Counts:
        return listing.counts(self._checked())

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
        runs = islice(planned_runs(bound, self._instant(at)), limit)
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
            outcomes = outcomes_of(context, name, snapshot_of(context, checked_text(name)))[:limit]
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
        return gaps_view(self._context, self._checked().require(name), start, until, key)

    def status(self, *, max_lag: float = 60, needs_leader: bool = True) -> Status:
        """Return each schedule's leader, lag and backlog, what needs attention, and a verdict."""
        return status(self._checked(), max_lag, needs_leader)

    def unknown(self, name: str) -> UnknownEntry:
        """Return the error for a name that no entry has, with the names that are close to it."""
        return self._context.unknown(name)

    def now(self) -> datetime:
        """Return the time in the app's zone, to tell how far off the other times are."""
        return to_datetime(self._context.clock.now(), self._context.zone)

    def check(self, *, remote: Collection[str] = (), stored: bool = False) -> builtins.list[str]:
        """Return the mistakes in the settings and the code's entries, without using a server.

        `remote` has patterns for tasks that only other apps have. `stored` also checks the store.
        """
        return [*map(without_passwords, checks.problems(self._context, remote, stored))]

    def close(self) -> None:
        """Drop the connections to the store. A later call opens new ones."""
        self._context.close()

    # For `await` and `async for`.
    aadd = awaitable(add)
    aadd_many = awaitable(add_many)
    aupdate = awaitable(update)
    aremove = awaitable(remove)
    aremove_many = awaitable(remove_many)
    apause = awaitable(pause)
    aresume = awaitable(resume)
    ahold = awaitable(hold)
    arelease = awaitable(release)
    acancel = awaitable(cancel)
    arun_now = awaitable(run_now)
    arerun = awaitable(rerun)
    abackfill = awaitable(backfill)
    arepair = awaitable(repair)
    aexport = awaitable(export)
    aimport_ = awaitable(import_)
    aexport_from = awaitable(export_from)
    acheck = awaitable(check)
    aclose = awaitable(close)
    async_ = awaitable(sync)  # "async" itself is a keyword.
    aexport_lines = async_iterable(export_lines)
    aget = awaitable(get)
    alist = awaitable(list)
    apage = awaitable(page)
    acount = awaitable(count)
    acounts = awaitable(counts)
    aholds = awaitable(holds)
    aupcoming = awaitable(upcoming)
    aforecast = awaitable(forecast)
    aslot = awaitable(slot)
    apreview = awaitable(preview)
    aexplain = awaitable(explain)
    ahistory = awaitable(history)
    agaps = awaitable(gaps)
    astatus = awaitable(status)
    ascan = async_iterable(scan)

    def _instant(self, moment: Moment | None) -> int:
        context = self._context
        return context.clock.now() if moment is None else read_instant(moment, context.zone)

    def _given(self, moment: Moment | None) -> int | None:
        return None if moment is None else self._instant(moment)

    def _matching(
        self, chosen: listing.Filter, after: str | None, limit: int | None, at: Moment | None
    ) -> Iterator[Snapshot]:
        """As `scan`, for the command line's table, which needs only a little of each entry."""
        return listing.matching(
            self._checked(), chosen, after and checked_text(after), limit, at=self._given(at)
        )

    def _checked(self) -> ControlContext:
        """A newer release may have upgraded the store since this process last looked."""
        self._context.checked_format()
        return self._context

    def _for_another_thread(self) -> Self:
        """A `scoped_session` would give that thread another session, which nobody commits."""
        session = self._context.session
        is_scoped = any(kind.__name__ == "scoped_session" for kind in type(session).__mro__)
        return self.using(session()) if is_scoped else self

    def _to_send(self, name: str, *, dry_run: bool = False) -> Entry:
        if self._context.session is not None and not dry_run:
            raise NotSent(
                f"A run of {shown(name)} cannot be sent in a transaction, since no rollback would "
                "take it back. Commit first, and then make this call without using()."
            )
        self._context.checked_format(may_upgrade=not dry_run)
        return self._context.require(name)

    def _sent(self, entry: Entry, result: Outcome | AnchorbeatError) -> OutcomeView:
        if isinstance(result, AnchorbeatError):
            raise result
        return outcome_view(self._context, result, entry.trigger.zone)

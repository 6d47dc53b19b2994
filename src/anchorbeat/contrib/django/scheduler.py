"""`DatabaseScheduler`: beat, with django-celery-beat's rows as a further source of entries.

The rows stay the truth. The beat that leads the default schedule mirrors each row as a stored
entry, on a thread beside its loop, and the loop sends those entries like any others. This module
finds the rows that have changed and writes the runs back. `mirror.py` decides what a change means.

A changed row is found in one of three ways:

- A new leader compares every row before it sends anything, because rows may have been deleted in
  the meantime, or run by django-celery-beat's own scheduler.
- Every `save()` and `delete()` moves a stamp, `PeriodicTasks.last_update`. When it has moved, the
  leader compares the rows with a recent `date_changed`, and counts rows to find the deleted ones.
- `update()`, `bulk_create()` and plain SQL move nothing. For those, the leader sweeps through all
  rows, a page at a time, more than once a minute.

A run is written back only after its checkpoint, and `last_run_at` gets its planned time. So that
column is ahead of the entry's position only if another scheduler has run the row.
"""

import signal
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from threading import Event, Lock, Thread
from typing import Any

from celery import Celery
from django.apps import apps
from django.conf import settings
from django.db import connections, transaction

from anchorbeat.app.django.periodic_tasks import periodic_tasks
from anchorbeat.app.schedulers import DATABASE_SCHEDULER, runs_periodic_tasks
from anchorbeat.beat.lease import LeaseLost
from anchorbeat.beat.replica import Replica
from anchorbeat.contrib.django.mirror import Batch, may_be_spent, record_of
from anchorbeat.control.context import ControlContext
from anchorbeat.control.transfer.django_celery_beat import (
    SOLAR_TOLERANCE,
    TaskRow,
    aware,
    read_rows,
)
from anchorbeat.errors import InvalidSetting, StoreUnavailable
from anchorbeat.model.alerts import logger
from anchorbeat.model.coordination import Lease
from anchorbeat.model.entry import DEFAULT_SCHEDULE
from anchorbeat.model.message import OutgoingMessage, describe_error
from anchorbeat.model.stdlib import batches
from anchorbeat.service.runtime import Runtime
from anchorbeat.service.scheduler import Scheduler
from anchorbeat.store import runs
from anchorbeat.store.tables import MIRRORED, PROGRESS, Mirrored
from anchorbeat.triggers.instants import MINUTE, SECOND, to_datetime, to_instant

_POLL_SECONDS = 0.75
_PAGE = 1000
# A sweep starts this long after the start of the one before, and takes at most this many polls.
_SWEEP_PERIOD = 30 * SECOND
_SWEEP_POLLS = 70
# The stamp and `date_changed` are written a moment apart, and by the clocks of many machines.
_STAMP_MARGIN = timedelta(seconds=5)
_SUBJECT = "django-celery-beat's rows"
# Only these two columns are written, so no edit is undone and no stamp moves. A disabled row has no
# last run. The last condition keeps a leader and its successor from both counting one run.
_COUNT_RUNS = """
    UPDATE {table} SET total_run_count = total_run_count + %s,
        last_run_at = CASE WHEN enabled THEN %s ELSE last_run_at END
    WHERE id = %s AND (last_run_at IS NULL OR last_run_at < %s)
"""


class DatabaseScheduler(Scheduler):
    _follower: "RowFollower | None" = None
    _is_asked_to_stop = False
    # SIGTERM does not cut this scheduler's sleep short, and a standby is waiting for it to stop.
    max_interval = 0.5

    def tick(self, *_: Any, **__: Any) -> float:
        wait = super().tick()
        if self._is_asked_to_stop and wait:  # No wait means that a burst is not all sent yet.
            raise SystemExit
        return wait

    def close(self) -> None:
        if self._follower and not self._is_ticking:
            self._follower.close()
        super().close()

    def _start(self) -> Runtime:
        if not runs_periodic_tasks(self.app):
            raise InvalidSetting(
                f'Set CELERY_BEAT_SCHEDULER = "{DATABASE_SCHEDULER}" in the settings. The command '
                "line is not enough, because workers and the admin must know of it too."
            )
        runtime = super()._start()
        self._follower = RowFollower(self.app, runtime.replica).start()
        with suppress(ValueError):  # `worker -B` may run beat on a thread, which gets no signals.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._stop_after_batch)
        return runtime

    def _stop_after_batch(self, *_: object) -> None:
        """Celery's handler would exit at once, perhaps between sending a batch and recording it.

        Another anchorbeat would send that batch again, and workers would drop the copies. But the
        next scheduler may be django-celery-beat's, whose copies would run. A second signal exits.
        """
        if self._is_asked_to_stop:
            raise SystemExit
        self._is_asked_to_stop = True


class RowFollower:
    """Keeps one replica's store and the rows in step, whenever that replica leads."""

    def __init__(self, app: Celery, replica: Replica) -> None:
        self._tasks = periodic_tasks()
        if self._tasks is None or not apps.is_installed("anchorbeat.contrib.django"):
            raise InvalidSetting(
                "DatabaseScheduler needs DJANGO_SETTINGS_MODULE to be set, and both "
                "'django_celery_beat' and 'anchorbeat.contrib.django' in INSTALLED_APPS."
            )
        self._replica, beat = replica, replica.context
        self._clock, self._repository, self._declared = beat.clock, beat.repository, beat.declared
        # The name of a row that is a copy of an entry in the code -> the entry that it stands for.
        self._code_names: dict[str, str] = {}
        self._context = ControlContext(app, beat.repository.store, beat.clock, None, beat.declared)
        self._context.protects_mirrored = False
        # The lease under which the rows are being followed, and the one under which all of them
        # have been compared. While the two differ, this replica is taking over.
        self._lease: Lease | None = None
        self._ready_for: Lease | None = None
        # A copy of the store's table `periodic_tasks`, which only the leader writes.
        self._known: dict[int, Mirrored] = {}
        # The ids of the rows that django-celery-beat once copied from `beat_schedule`, by name.
        self._copies: dict[str, int] = {}
        self._stamp: datetime | None = None
        # The last id that the sweep has passed, or None between sweeps, and when the next is due.
        self._swept_to: int | None = None
        self._sweep_at = 0
        # The loop appends each batch that it has checkpointed. Until its runs are written back,
        # each row has their number and the last planned time in `_unwritten`.
        self._sent: deque[Sequence[OutgoingMessage]] = deque()
        self._unwritten: dict[int, tuple[int, int]] = {}
        self._closed, self._stepping = Event(), Lock()
        # The uptime at which the thread last made progress. None if there is no thread.
        self._active_at: int | None = None
        beat.on_sent, beat.may_send = self._sent.append, self._may_send

    def start(self) -> "RowFollower":
        """Follow the rows on a thread. Without one, as in `schedule tick`, they are read once."""
        self._active_at = self._clock.uptime()
        Thread(target=self._follow, name="anchorbeat-rows", daemon=True).start()
        return self

    def close(self) -> None:
        """Write back the last runs. Call this while the replica still has its lease."""
        self._closed.set()
        if self._stepping.acquire(timeout=5):  # The thread may be waiting for the database.
            self._reporting_errors(self._write_back)
            self._stepping.release()

    def step(self) -> None:
        """Write back what has been sent and, as the leader, take in the rows that have changed."""
        self._write_back()
        # The leader has a dispatcher once it has stored the progress of the code's entries.
        elector = self._replica.electors.get(DEFAULT_SCHEDULE)
        if not (elector and elector.dispatcher and (lease := elector.lease.held)):
            return
        stamps = apps.get_model("django_celery_beat", "PeriodicTasks").objects.using(self._tasks.db)
        stamp = stamps.values_list("last_update", flat=True).first()
        if lease is not self._ready_for:
            self._take_over(lease)
        elif stamp != self._stamp:
            since = min(filter(None, [self._stamp, stamp])) - _STAMP_MARGIN
            saved = self._tasks.filter(date_changed__gte=since)
            self._compare_ids(saved.values_list("pk", flat=True))
            self._remove_deleted()
            # The admin's actions use `update()` and then move the stamp. A sweep finds those rows,
            # and in a small table its first page is all of them.
            self._sweep_at = 0
        self._stamp = stamp
        if self._swept_to is not None or self._clock.uptime() >= self._sweep_at:
            self._sweep(max(_PAGE, len(self._known) // _SWEEP_POLLS))

    def _follow(self) -> None:
        self._context.app.set_current()
        rest = _POLL_SECONDS / 5
        while not self._closed.wait(rest):
            began = self._clock.uptime()
            with self._stepping:
                self._reporting_errors(self.step)
            rest = max(_POLL_SECONDS - (self._clock.uptime() - began) / SECOND, _POLL_SECONDS / 5)

    def _reporting_errors(self, work: Callable[[], None]) -> None:
        """A replica's alert is logged once, and `schedule status` shows it while it lasts."""
        beat = self._replica.context
        try:
            with suppress(StoreUnavailable, LeaseLost):  # The loop reports those.
                work()
            self._active_at = self._active_at and self._clock.uptime()
            beat.alerts.clear(_SUBJECT)
            beat.problem = ""
        except Exception as error:
            beat.alerts.report(
                _SUBJECT, f"Cannot follow {_SUBJECT}, and trying again: {describe_error(error)}"
            )
            connections.close_all()

    def _may_send(self, schedule: str) -> bool:
        """The loop asks this before each batch, which is also a chance to watch the thread."""
        lease = self._replica.electors[schedule].lease.held
        if self._active_at is None and lease is not self._ready_for:
            self.step()
        elif self._active_at and self._clock.uptime() - self._active_at > MINUTE:
            # Rows that are added meanwhile do not run, and those that are disabled go on running.
            beat = self._replica.context
            silence = f"Cannot follow {_SUBJECT}: the database has not answered for a minute."
            beat.problem = beat.alerts.current.get(_SUBJECT, silence)
            beat.alerts.report(_SUBJECT, beat.problem)
        return schedule != DEFAULT_SCHEDULE or lease is self._ready_for

    def _take_over(self, lease: Lease) -> None:
        self._lease, self._swept_to = lease, 0
        # A row under an entry's earlier name is a copy too, and must not also run. It stands for
        # that entry unless there is a row with the present name.
        names = {name: name for name in self._declared}
        renamed = {old: n for n, e in self._declared.items() if (old := e.policy.renamed_from)}
        copied = set(self._tasks.filter(name__in=renamed.values()).values_list("name", flat=True))
        self._code_names = {old: old if n in copied else n for old, n in renamed.items()} | names
        self._known = dict(self._repository.scan(MIRRORED, page=5 * _PAGE))
        while self._swept_to is not None:
            self._recover_runs(self._sweep(_PAGE))
            self._active_at = self._active_at and self._clock.uptime()
        self._ready_for = lease
        logger.info("Following %d of %s", len(self._known), _SUBJECT, extra={"event": "following"})

    def _sweep(self, size: int) -> list[TaskRow]:
        """Compare the next page of rows, and after the last one look for deleted rows."""
        if not self._swept_to:
            self._sweep_at = self._clock.uptime() + _SWEEP_PERIOD
        rows = read_rows(self._tasks.filter(pk__gt=self._swept_to or 0), size)
        self._compare(rows)
        if len(rows) < size:
            self._remove_deleted()
        self._swept_to = rows[-1].id if len(rows) >= size else None
        return rows

    def _compare_ids(self, ids: Collection[int]) -> None:
        for some in batches(ids, _PAGE):
            self._compare(read_rows(self._tasks.filter(pk__in=some)))

    def _remove_deleted(self) -> None:
        """This follows every save, so a large table's ids are listed only if its count is wrong."""
        rows = self._tasks.filter(pk__lte=max(self._known, default=0))
        if len(self._known) <= _PAGE or rows.count() != len(self._known):
            deleted = self._known.keys() - rows.values_list("pk", flat=True)
            for some in batches(sorted(deleted), _PAGE):
                self._compare([], deleted=some)

    def _compare(self, rows: Sequence[TaskRow], deleted: Collection[int] = ()) -> None:
        """Bring the entries of some rows up to date. Unchanged rows cost no call to the store."""
        now, is_taking_over = to_datetime(self._clock.now()), self._lease is not self._ready_for
        self._copies |= {name: row.id for row in rows if (name := self._code_names.get(row.name))}
        changed = [
            row
            for row in rows
            if (old := self._known.get(row.id)) is None
            or old._replace(is_bad=False) != record_of(row, self._code_names)
            # A new leader tries bad rows again, since its code may accept their arguments.
            or (is_taking_over if old.is_bad else may_be_spent(row, now))
        ]
        if changed or deleted:
            batch = Batch(
                self._context, changed, deleted, self._code_names, is_taking_over=is_taking_over
            )
            self._context.transact(lambda tx: batch.apply(tx, self._lease))
            self._known |= batch.records
            for pk in deleted:
                del self._known[pk]
            self._disable(batch.spent)

    def _disable(self, spent: dict[int, str]) -> None:
        """Leave the rows as django-celery-beat would, so that enabling a one-off runs it again."""
        with transaction.atomic(self._tasks.db):
            # Someone may just have given a row a new time, so it is read again under its lock.
            rows = read_rows(self._tasks.filter(pk__in=self._lock(spent)))
            ids = [row.id for row in rows if record_of(row, ()).timing == spent[row.id]]
            self._tasks.filter(pk__in=ids, one_off=True).update(total_run_count=0)
            self._tasks.filter(pk__in=ids).update(enabled=False, last_run_at=None)
        self._compare_ids(ids)

    def _recover_runs(self, rows: Sequence[TaskRow]) -> None:
        """A leader that was killed may not have written back its last runs. History has them."""
        # A row with a count and no last run has been disabled since, and its history is counted.
        rows = [r for r in rows if r.enabled and (r.last_run_at or not r.total_run_count)]
        names = {r.id: self._code_names.get(r.name, r.name) for r in rows if not r.one_off}
        progress = self._repository.get_many(PROGRESS, [*names.values()])
        for row in rows:
            written = to_instant(aware(row.last_run_at) or to_datetime(0))
            if (name := names.get(row.id, "")) in progress and (progress[name].last or 0) > written:
                sent = runs.history_of(self._repository, name).sent
                times = [each.last for each in sent if each.kind == "sent" and each.last > written]
                self._unwritten |= {row.id: (len(times), max(times))} if times else {}

    def _write_back(self) -> None:
        """Count the runs in their rows, and disable the one-offs that have been sent."""
        one_offs = set()
        while self._sent:
            for message in self._sent.popleft():
                entry, planned = message.entry, message.planned
                pk = entry.policy.periodic_task_id or self._copies.get(entry.name)
                if pk and entry.trigger.once:
                    one_offs.add(pk)
                elif pk:  # A fan-out has many messages for one run.
                    count, last = self._unwritten.get(pk, (0, 0))
                    self._unwritten[pk] = count + (planned > last), max(planned, last)
        for ids in batches(sorted(self._unwritten), _PAGE):
            self._count_runs(ids)
        self._compare_ids(one_offs)

    def _count_runs(self, ids: list[int]) -> None:
        connection = connections[self._tasks.db]
        table = connection.ops.quote_name(self._tasks.model._meta.db_table)
        with transaction.atomic(self._tasks.db), connection.cursor() as cursor:
            locked, values = self._lock(ids), []
            for pk, solar_id in locked.items():
                count, planned = self._unwritten[pk]
                moment = to_datetime(planned) + bool(solar_id) * SOLAR_TOLERANCE
                moment = moment if settings.USE_TZ else moment.replace(tzinfo=None)
                last_run_at = connection.ops.adapt_datetimefield_value(moment)
                values.append((count, last_run_at, pk, last_run_at))
            cursor.executemany(_COUNT_RUNS.format(table=table), values)
        for pk in ids:
            if pk in locked or pk not in self._known:
                del self._unwritten[pk]

    def _lock(self, ids: Collection[int]) -> dict[int, int | None]:
        """Lock rows, and return each one's `solar_id`.

        A row that a user's transaction has locked is left for later. Waiting for it could
        deadlock, and the database might then abort the user's transaction rather than ours.
        """
        rows = self._tasks.filter(pk__in=ids).select_for_update(skip_locked=True)
        return dict(rows.values_list("pk", "solar_id"))

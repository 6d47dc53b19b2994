"""One app's scheduler, in time that the test moves."""

import warnings
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from operator import attrgetter
from unittest.mock import patch

from celery import Celery

from anchorbeat.control import Schedule
from anchorbeat.control.context import Moment, suggestion
from anchorbeat.errors import UnknownEntry, shown
from anchorbeat.model.message import describe_error
from anchorbeat.service.runtime import engine_context
from anchorbeat.settings import Settings, app_zone
from anchorbeat.store import Repository
from anchorbeat.store.drivers.memory import MemoryStore
from anchorbeat.testing.beat import StridingBeat
from anchorbeat.testing.runs import SentRun, Skip
from anchorbeat.testing.worker import Failure, StridingClock, TimelineWorker
from anchorbeat.triggers import duration, every_rule
from anchorbeat.triggers.datetimes import read_end, read_instant
from anchorbeat.triggers.instants import to_datetime

Span = timedelta | float | str


class Timeline:
    """Beat, started at `start`. Times without a zone are in the app's.

    `durations` says how long tasks take, by entry name or task name. The others take no time.
    """

    def __init__(
        self, app: Celery, start: Moment, *, durations: Mapping[str, Span] | None = None
    ) -> None:
        self._app, self._zone = app, app_zone(app)
        self._clock = StridingClock(read_instant(start, self._zone, "start"), self._wait_for_worker)
        self._repository = Repository(MemoryStore(self._clock.now))
        spans = {name: duration(span, "durations") for name, span in (durations or {}).items()}
        self._unmatched = set(spans)
        self._worker = TimelineWorker(self._repository, self._clock, Settings.of(app), spans)
        self._beat: StridingBeat | None = None
        self.restart()

    @property
    def now(self) -> datetime:
        return to_datetime(self._clock.instant, self._zone)

    @property
    def schedule(self) -> Schedule:
        """A Schedule whose changes are made in this timeline, at its present time."""
        return Schedule(
            self._app, store=self._repository.store, clock=self._clock, publisher=self._worker
        )

    def runs(self, name: str | None = None) -> list[SentRun]:
        """Return all that has been sent, or one entry's part of it, in the order of sending."""
        self._refuse_unknown(name)
        return [run for run in self._worker.runs if name is None or run.name == name]

    def skips(self, name: str | None = None) -> list[Skip]:
        """Return the runs that were not sent, and why."""
        self._refuse_unknown(name)
        return [
            Skip(o.name, o.kind, self._moment(o.first), self._moment(o.last), o.runs, o.detail)
            for o in self._worker.skips
            if name in (None, o.name)
        ]

    def fail(
        self,
        name: str,
        *,
        times: int | None = None,
        when: Callable[[SentRun], object] = lambda run: True,
        error: BaseException | None = None,
    ) -> None:
        """Have an entry's runs fail from now on: those that `when` chooses, at most `times`.

        This replaces what was said of the entry before, so `times=0` lets its runs succeed again.
        """
        self._refuse_unknown(name)
        if times is not None and not (isinstance(times, int) and times >= 0):
            raise ValueError(f"times is {times!r}. Give a number from 0 up, or None for no limit.")
        text = describe_error(error or RuntimeError("The test made this run fail"))
        self._worker.failures[name] = Failure(when, times, text)

    def run_for(self, span: Span) -> list[SentRun]:
        """Let time pass with beat up, and return what it sends."""
        return self._run(self._after(span))

    def run_until(self, moment: Moment) -> list[SentRun]:
        """As `run_for`. A run at that very moment is included, and so is all of a date's day."""
        return self._run(self._future(moment))

    def down_for(self, span: Span) -> None:
        """Let time pass with no beat. The next `run_for` or `run_until` starts a new one."""
        self._stop(self._after(span))

    def down_until(self, moment: Moment) -> None:
        self._stop(self._future(moment))

    def restart(self, app: Celery | None = None) -> list[SentRun]:
        """Start a new beat, which for a deploy has another app's entries. Return what it sends."""
        self._stop(self._clock.instant)
        self._app = app or self._app
        self._zone = app_zone(self._app)
        return self._run(self._clock.instant)

    def _refuse_unknown(self, name: str | None) -> None:
        """With a mistyped name, a test that expects no runs could never fail."""
        schedule = self.schedule
        if name is None or schedule.get(name) or schedule.history(name, limit=1):
            return
        if name not in {r.name for r in self._worker.runs} | {s.name for s in self._worker.skips}:
            raise schedule.unknown(name)

    def _check_durations(self) -> None:
        """A key that matches nothing is a typo, or is for an entry that the test adds later."""
        in_use = {name for entry in self.schedule.scan() for name in (entry.name, entry.task)}
        for key in sorted(self._unmatched - in_use - self._app.tasks.keys()):
            problem = f"durations has {shown(key)}, which names no entry or task."
            if meant := suggestion(key, sorted(in_use - self._worker.durations.keys())):
                raise UnknownEntry(problem + meant)
            warnings.warn(f"{problem} It applies once there is one.", stacklevel=4)
        self._unmatched.clear()

    def _wait_for_worker(self) -> None:
        """Let time pass until a run ends, as it would while a backfill waits for its turn."""
        if self._worker.work():
            return
        ending = self._worker.next_ending()
        if ending is None or self._worker.is_queueing:
            raise RuntimeError(
                "A backfill or a repair is waiting for a run that cannot end now. In a timeline, "
                "call it from the test itself, and not from a signal's receiver."
            )
        (self._run if self._beat else self._stop)(ending)

    def _stop(self, until: int) -> None:
        if self._beat:
            self._beat.replica.close()
        self._beat, clock, worker = None, self._clock, self._worker
        worker.work()
        while clock.instant < until:
            clock.stride_began = clock.instant = min(until, worker.next_ending() or until)
            worker.work()

    def _run(self, end: int) -> list[SentRun]:
        app, clock, runs = self._app, self._clock, self._worker.runs
        if self._beat is None:
            context = engine_context(app, self._repository, self._worker, clock=clock)
            self._beat = StridingBeat(context, clock, self._worker)
        first = len(runs)
        queueing = patch.object(self._worker, "is_queueing", True)
        # Celery's own schedule classes ask the app for the time.
        with patch.object(app, "now", lambda: self.now), queueing:
            self._beat.run_until(clock.instant)
            if self._unmatched and clock.instant < end:
                self._check_durations()
            if clock.instant < end:
                self._beat.run_until(end)
        runs[first:] = sorted(runs[first:], key=attrgetter("_sent_at"))
        return runs[first:]

    def _after(self, span: Span) -> int:
        steps = every_rule(span, start=self.now).bind("", self._zone)
        return steps.after(self._clock.instant) or self._clock.instant

    def _future(self, moment: Moment) -> int:
        instant = read_end(moment, self._zone)
        if instant < self._clock.instant:
            raise ValueError(f"{moment!r} has passed: the timeline is at {self.now}")
        return instant

    def _moment(self, instant: int) -> datetime:
        return to_datetime(instant, self._zone)

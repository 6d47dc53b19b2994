"""The class behind `celery beat -S anchorbeat.Scheduler`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from threading import Thread
from typing import Any

import click
from celery import Celery, beat

from anchorbeat.app.django.periodic_tasks import periodic_tasks, rows_not_run
from anchorbeat.app.schedulers import override_problems, runs_periodic_tasks
from anchorbeat.app.stores import open_repository
from anchorbeat.beat.context import Context
from anchorbeat.declare import Recurrence
from anchorbeat.errors import AnchorbeatError, InvalidSetting
from anchorbeat.model.alerts import logger
from anchorbeat.service import liveness
from anchorbeat.service.runtime import Runtime, close_stale_connections
from anchorbeat.service.spawning import original_app
from anchorbeat.settings import Settings
from anchorbeat.triggers.instants import SECOND


class _Entry(beat.ScheduleEntry):
    """What `add` and `update_from_dict` make. Celery's own class takes no `Recurrence`."""

    def __init__(self, *args: Any, **fields: Any) -> None:
        ours = fields.pop("schedule") if isinstance(fields.get("schedule"), Recurrence) else None
        super().__init__(*args, **fields)
        if ours:
            self.schedule = ours


class Scheduler(beat.Scheduler):
    Entry = _Entry
    max_interval: float = 1.0
    # Under `worker -B`, the process that this one must not outlive.
    worker_pid: int | None = None

    def __init__(self, app: Celery, *args: Any, lazy: bool = False, **options: Any) -> None:
        app = original_app(app)
        super().__init__(app, *args, lazy=True, **options)
        self._is_ticking = False
        # None while beat is to go on. Otherwise 0 once it has been closed, or 1 if it cannot start.
        self._exit_code: int | None = None
        with self._exiting_on_mistakes():
            if problems := override_problems(type(self)):
                raise InvalidSetting(" ".join(problems))
            self._settings, self._location = Settings.of(app), open_repository(app).store.location
        # The first tick makes this. Celery also builds a scheduler only to print its banner, and a
        # receiver of `beat_init` may still add entries.
        self._runtime: Runtime | None = None
        self._liveness_file: Path | None = None

    @property
    def info(self) -> str:
        served = ", ".join(sorted(self._settings.schedules or ["all"]))
        return (
            f"    . state -> {self._location}\n"
            f"    . namespace -> {self._settings.namespace!r}, schedules: {served}"
        )

    def setup_schedule(self) -> None:
        """Called before the first tick, for a subclass to add entries."""

    def tick(self, *_: Any, **__: Any) -> float:
        """Send what is due, and return the seconds until there is more to do."""
        # Celery's SIGTERM handler calls `close` and raises SystemExit. If the signal arrives inside
        # a finalizer, Python drops that exception, and beat would go on.
        if self._exit_code is not None:
            raise SystemExit
        if self.worker_pid and os.getppid() != self.worker_pid:
            # Nothing would ever stop this process, and it would lead with the old code for ever.
            logger.warning("Stopping, because the worker is gone.", extra={"event": "orphaned"})
            raise SystemExit
        if self._runtime is None:
            with self._exiting_on_mistakes():
                self._runtime = self._start()
        self._is_ticking = True
        try:
            close_stale_connections()
            wait = self._runtime.replica.tick()
            if self._liveness_file:
                liveness.refresh(self._liveness_file, self._runtime.replica.context.alerts)
        except Exception:
            logger.exception("Unexpected error. Going back to the checkpoint.")
            self._runtime.replica.drop_state()
            wait = SECOND
        finally:
            self._is_ticking = False
        return min(wait / SECOND, self.max_interval)

    def close(self) -> None:
        self._exit_code = self._exit_code or 0
        # SIGTERM calls this in the middle of a tick, and again once the tick has been unwound.
        if self._runtime is not None and not self._is_ticking:
            self._runtime.close()
        if self._exit_code:  # Beat swallows the SystemExit from `tick`, and would exit with 0.
            raise SystemExit(self._exit_code)

    @contextmanager
    def _exiting_on_mistakes(self) -> Iterator[None]:
        """Under the `celery` command, which would bury the remedy in tracebacks, log one line."""
        try:
            yield
        except AnchorbeatError as error:
            if click.get_current_context(silent=True) is None:
                raise
            logger.critical("Beat cannot start. %s", error, extra={"event": "cannot-start"})
            self._exit_code = 1
            raise SystemExit(1) from None

    def _start(self) -> Runtime:
        if self._settings.liveness_file:
            self._liveness_file = Path(self._settings.liveness_file).absolute()
            liveness.touch(self._liveness_file)
        self.setup_schedule()
        if self.schedule:  # Filled by `add` and `update_from_dict`.
            self.app.conf.beat_schedule.update(self.schedule)
        runtime, settings = Runtime(self.app), self._settings
        if periodic_tasks() is not None and not runs_periodic_tasks(self.app):
            context = runtime.replica.context
            Thread(target=_watch_rows, args=[context], name="anchorbeat-rows", daemon=True).start()
        if settings.metrics_port:
            if not find_spec("prometheus_client"):
                raise InvalidSetting(
                    "anchorbeat_metrics_port is set, but prometheus-client is missing. "
                    "Install it, or anchorbeat's extra [metrics]."
                )
            from anchorbeat.service.metrics import serve_metrics

            serve_metrics(runtime.replica, settings.metrics_address, settings.metrics_port)
        return runtime


def _watch_rows(context: Context) -> None:
    """A project may go on writing django-celery-beat's rows, which this scheduler never runs."""
    reported = None
    while True:
        if (problem := rows_not_run(context.repository, context.declared)) not in (None, reported):
            logger.error("%s", reported := problem, extra={"event": "mistake"})
        close_stale_connections()
        time.sleep(60)

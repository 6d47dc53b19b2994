"""The class behind `celery beat -S anchorbeat.Scheduler`."""

from typing import Any

from celery import Celery, beat

from anchorbeat.engine.context import logger
from anchorbeat.runtime import Runtime, close_stale_connections
from anchorbeat.settings import Settings
from anchorbeat.stores import open_store
from anchorbeat.triggers.instants import SECOND


class Scheduler(beat.Scheduler):
    max_interval: float = 0.5

    def __init__(self, app: Celery, *args: Any, lazy: bool = False, **options: Any) -> None:
        super().__init__(app, *args, lazy=True, **options)
        self._ticking = False
        self._settings, self._location = Settings.of(app), open_store(app).location
        # Beat makes a lazy instance just for its banner.
        self._runtime = None if lazy else Runtime(app)

    @property
    def info(self) -> str:
        served = ", ".join(sorted(self._settings.schedules or ["all"]))
        return (
            f"    . state -> {self._location}\n"
            f"    . namespace -> {self._settings.namespace!r}, schedules: {served}"
        )

    def tick(self, *_: Any, **__: Any) -> float:
        """Send what is due, and return the seconds until there is more to do."""
        if self._runtime is None:
            self._runtime = Runtime(self.app)
        self._ticking = True
        try:
            close_stale_connections()
            wait = self._runtime.replica.tick()
        except Exception:
            logger.exception("Unexpected error. Going back to the checkpoint.")
            self._runtime.replica.drop_state()
            wait = SECOND
        finally:
            self._ticking = False
        return min(wait / SECOND, self.max_interval)

    def should_sync(self) -> bool:
        return False  # Every batch is checkpointed as it is sent.

    def close(self) -> None:
        # SIGTERM calls this in the middle of a tick, and again once the tick has been unwound.
        if self._runtime is not None and not self._ticking:
            self._runtime.close()

"""Assembling a replica for a Celery app, for beat and for the one-shot tick alike."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event, Thread

from celery import Celery

from anchorbeat.engine.context import Context, logger
from anchorbeat.engine.replica import Replica
from anchorbeat.engine.threads import Threads
from anchorbeat.errors import StoreUnavailable
from anchorbeat.integration.declare import declared_entries
from anchorbeat.integration.declare.mistakes import quiet_mistakes
from anchorbeat.integration.publish import CeleryPublisher
from anchorbeat.model.brokers import addresses
from anchorbeat.model.records import META, check_format
from anchorbeat.settings import Settings, app_zone
from anchorbeat.stores import open_store

_KEEPER_SECONDS = 1.0


class Runtime:
    def __init__(self, app: Celery) -> None:
        settings, store = Settings.of(app), open_store(app)
        with _loading():
            declared = declared_entries(app)
        for mistake in quiet_mistakes(app, declared.values()):
            logger.warning("%s", mistake, extra={"event": "mistake"})
        with suppress(StoreUnavailable):  # The loop reports an outage, and outlives it.
            check_format(store.get(META, ["format"])[0])
            for hazard in store.hazards():
                logger.warning("%s", hazard, extra={"event": "hazard"})
        self._publisher = CeleryPublisher(app, settings.namespace)
        offload = Threads(partial(_as_user_code, app)).offload
        context = Context(
            settings.namespace, store, self._publisher, offload=offload, loading=_loading
        )
        context.broker = addresses(app.conf.broker_write_url, app.conf.broker_transport_options)
        self.replica = Replica(context, declared, app_zone(app), settings.schedules)
        self._closed = Event()
        Thread(target=self._keep_leases, name="anchorbeat-lease", daemon=True).start()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self.replica.close()
            self._publisher.close()

    def _keep_leases(self) -> None:
        while not self._closed.wait(_KEEPER_SECONDS):
            self.replica.keep_leases()


@contextmanager
def _loading() -> Iterator[None]:
    """Hide what is built from the cycle collector: a pass over a million entries takes seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _as_user_code(app: Celery) -> Iterator[None]:
    # In a new thread, `current_app` and every `shared_task` would belong to a blank app.
    app.set_current()
    try:
        yield
    finally:
        close_stale_connections()


def close_stale_connections() -> None:
    """Close this thread's Django connections: by its next run, a kept one may have gone stale."""
    if database := sys.modules.get("django.db"):
        with suppress(Exception):  # A connection that will not close is the next query's news.
            database.connections.close_all()

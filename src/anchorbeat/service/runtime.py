"""Assembling a replica for a Celery app, for beat and for the one-shot tick alike."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from threading import Event, Thread
from typing import Any

from celery import Celery

from anchorbeat import signals
from anchorbeat.app.stores import open_repository
from anchorbeat.beat.context import Context, Signals
from anchorbeat.beat.replica import Replica
from anchorbeat.beat.threads import Threads
from anchorbeat.declare import declared_entries
from anchorbeat.declare.entries import with_task_expiry
from anchorbeat.declare.mistakes import quiet_mistakes
from anchorbeat.declare.reading import ignored_keys
from anchorbeat.declare.stored import load_entry
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.alerts import logger
from anchorbeat.model.coordination import broker_addresses
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import Publisher
from anchorbeat.publish.publisher import CeleryPublisher
from anchorbeat.service.inspector import CeleryInspector
from anchorbeat.settings import Settings, app_zone, zones_in_use
from anchorbeat.store import Repository
from anchorbeat.store.tables import FORMATS, check_format
from anchorbeat.triggers import zone_of
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import SECOND


class CelerySignals(Signals):
    def is_heard(self, signal: str) -> bool:
        return bool(getattr(signals, signal).receivers)

    def send(self, signal: str, sender: str, **arguments: Any) -> bool:
        answers = getattr(signals, signal).send(sender=sender, **arguments)
        return not any(isinstance(answer, Exception) for _, answer in answers)


def engine_context(
    app: Celery, repository: Repository, publisher: Publisher, **rest: Any
) -> Context:
    """Return a context with an app's entries and settings, which fires signals as Celery does."""
    settings, zone = Settings.of(app), app_zone(app)

    def with_defaults(entry: Entry) -> Entry:
        if settings.catch_up is None or entry.policy.catch_up:
            return entry
        return replace(entry, policy=replace(entry.policy, catch_up=settings.catch_up))

    def read_trigger(name: str, text: str, earlier_zone: str) -> Trigger:
        return load_entry(name, text, zone_of(earlier_zone.removeprefix("UTC") or "UTC")).trigger

    return Context(
        settings.namespace,
        repository,
        publisher,
        {name: with_defaults(entry) for name, entry in declared_entries(app).items()},
        lambda name, text: with_defaults(with_task_expiry(app, load_entry(name, text, zone))),
        zones_in_use(zone),
        read_trigger=read_trigger,
        signals=CelerySignals(),
        default_queue=str(app.conf.task_default_queue),
        history_length=settings.history_length,
        memory=round(settings.claim_ttl * SECOND),
        **rest,
    )


class Runtime:
    def __init__(self, app: Celery) -> None:
        """Import the app's tasks, read its entries, check the store and start renewing leases."""
        settings, repository = Settings.of(app), open_repository(app)
        publisher = CeleryPublisher(app, settings.namespace, repository)
        spare = CeleryPublisher(app, settings.namespace, repository, shares_process=True)
        with _loading():
            context = engine_context(
                app,
                repository,
                publisher,
                inspector=CeleryInspector(app),
                spare_publisher=spare,
                broker=broker_addresses(
                    app.conf.broker_write_url, app.conf.broker_transport_options
                ),
                offload=Threads(partial(_as_user_code, app)).offload,
                loading=_loading,
            )
            # These last as long as the process, and a pass over a million entries takes seconds.
            # Nothing is frozen later on: the garbage of that moment would stay for ever.
            gc.freeze()
        for mistake in (*ignored_keys(app), *quiet_mistakes(app, context.declared.values())):
            logger.warning("%s", mistake, extra={"event": "mistake"})
        self.replica = Replica(context, settings.schedules)
        self._publishers, self._closed = (publisher, spare), Event()
        with suppress(StoreUnavailable):  # The loop reports an outage, and outlives it.
            check_format(repository.get(FORMATS, "format"))
            for hazard in repository.hazards():
                logger.warning("%s", hazard, extra={"event": "hazard"})
        Thread(target=self._keep_leases, name="anchorbeat-lease", daemon=True).start()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self.replica.close()
            for publisher in self._publishers:
                publisher.close()

    def _keep_leases(self) -> None:
        while not self._closed.is_set():
            self._closed.wait(self.replica.keep_leases() / SECOND)


@contextmanager
def _loading() -> Iterator[None]:
    """Pause the cycle collector, which would go over the new objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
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
        with suppress(Exception):  # If a connection is broken, the next query reports it.
            database.connections.close_all()

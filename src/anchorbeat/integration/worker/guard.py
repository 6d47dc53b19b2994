"""The guard between a worker's consumer and Celery's handling of a task message.

It stands in the main process, before the message becomes a request. So it serves every pool and
task class alike, and a copy is gone before it can touch a result, an event or a callback.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from threading import RLock
from typing import Any, NamedTuple

from celery import Celery
from celery.exceptions import InvalidTaskError
from celery.utils.imports import symbol_by_name

from anchorbeat.admission import Gate
from anchorbeat.errors import InvalidSetting, NoStore, StoreUnavailable
from anchorbeat.integration.stores import open_repository
from anchorbeat.integration.worker.current import follow_replacements
from anchorbeat.integration.worker.flights import Flights
from anchorbeat.integration.worker.received import Received
from anchorbeat.model.alerts import Alerts, logger
from anchorbeat.model.clock import Clock
from anchorbeat.model.flight import Patience
from anchorbeat.model.header import HEADER
from anchorbeat.settings import Settings


class Timings(NamedTuple):
    patience: Patience = Patience()
    retry_seconds: float = 0.25
    # Brokers take back a message that stays unacknowledged for long, and it would then run twice.
    longest_hold_seconds: float = 600


def install(app: Celery) -> None:
    guard = Guard(app)
    for task in app.tasks.values():
        if getattr(task.Strategy, "__module__", None) == __name__:
            continue  # An earlier worker in this process has guarded it.
        follow_replacements(task)
        task.Strategy = guard.around(symbol_by_name(task.Strategy))


class Guard:
    timings = Timings()

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._alerts = Alerts()
        self._store_rests_until = 0.0
        # On transports without an event loop, the timer that retries is another thread.
        self._lock = RLock()
        self._held: list[Received] = []
        self._timer_for: Any = None

    def around(self, strategy: Callable[..., Any]) -> Callable[..., Any]:
        def guarded_strategy(task: Any, app: Celery, consumer: Any, **options: Any) -> Any:
            handle = strategy(task, app, consumer, **options)

            def guarded(message: Any, *rest: Any, **more: Any) -> Any:
                if not message.headers or HEADER not in message.headers:
                    return handle(message, *rest, **more)
                try:
                    delivery = Received(task, consumer, message, rest, partial(handle, **more))
                except (LookupError, TypeError, ValueError) as error:
                    raise InvalidTaskError(f"Unreadable {HEADER} header: {error!r}") from error
                with self._lock:
                    if not self._admit(delivery):
                        self._hold(delivery)
                return None

            return guarded

        return guarded_strategy

    @cached_property
    def _flights(self) -> Flights | None:
        """Opened at the first scheduled message: a worker that gets none is never troubled."""
        try:
            repository = open_repository(self._app)
        except NoStore as error:
            logger.warning("Scheduled tasks run here without the check for copies. %s", error)
            return None
        claim_ttl = Settings.of(self._app).claim_ttl
        return Flights(Gate(repository, Clock(), claim_ttl, self.timings.patience))

    def _admit(self, delivery: Received) -> bool:
        """Start the task or drop it. Return False if that cannot be decided yet."""
        began = time.monotonic()
        if began < self._store_rests_until:
            return False
        try:
            flights = self._flights
            verdict = flights.gate.admit(delivery) if flights else "start"
        except (StoreUnavailable, InvalidSetting) as error:
            # A store that hangs must leave the worker most of its time for other tasks.
            ended = time.monotonic()
            self._store_rests_until = ended + 2 * (ended - began)
            message = f"Holding scheduled tasks back until the store can be used. {error}"
            self._alerts.report("the store", message)
            return False
        self._alerts.clear("the store")
        if verdict == "copy":
            logger.info("Dropped a copy of %s", delivery, extra={"event": "copy"})
            delivery.drop()
        elif verdict == "overlap":
            logger.info("Skipped (overlap) %s", delivery, extra={"event": "overlap"})
            delivery.skip()
        elif verdict == "start":
            with flights.following(delivery) if flights else nullcontext():
                delivery.start()
        return verdict != "wait"

    def _hold(self, delivery: Received) -> None:
        """Keep a message unacknowledged, like one with an ETA: it takes no slot in the pool."""
        consumer = delivery.consumer
        consumer.qos.increment_eventually()
        self._held.append(delivery)
        if self._timer_for is not consumer.connection:
            self._timer_for = consumer.connection
            consumer.timer.call_after(self.timings.retry_seconds, self._retry, (consumer,))

    def _retry(self, consumer: Any) -> None:
        with self._lock:
            held, self._held, self._timer_for = self._held, [], None
            waiting: set[str] = set()
            for delivery in sorted(held, key=lambda delivery: delivery.header.planned):
                if delivery.is_stale:
                    continue
                consumer.qos.decrement_eventually()
                if delivery.flight_key not in waiting and self._admit_safely(delivery):
                    continue
                waiting.add(delivery.flight_key)
                if time.monotonic() - delivery.received_at > self.timings.longest_hold_seconds:
                    delivery.requeue()
                else:
                    self._hold(delivery)

    def _admit_safely(self, delivery: Received) -> bool:
        try:
            return self._admit(delivery)
        except Exception as error:  # The consumer, which would have caught this, is not the caller.
            delivery.consumer.on_invalid_task(None, delivery.message, error)
            return True

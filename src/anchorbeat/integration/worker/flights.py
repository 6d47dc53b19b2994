"""Following the tasks that have started, so that their flights are extended and closed."""

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event, Thread
from typing import Any

from celery.signals import task_received

from anchorbeat.admission import Delivery, Ending, Gate
from anchorbeat.errors import StoreUnavailable
from anchorbeat.integration.worker.endings import watch
from anchorbeat.triggers.instants import SECOND


class Flights:
    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        # Each with a weak reference to its request.
        self._started: dict[Delivery, Callable[[], object]] = {}
        self._starting: Delivery | None = None
        self._ended = Event()
        self._thread: Thread | None = None
        task_received.connect(self._on_received, weak=False, dispatch_uid=id(self))

    @contextmanager
    def following(self, delivery: Delivery) -> Iterator[None]:
        """Follow the request that Celery makes of a delivery inside this block."""
        self._starting = delivery if delivery.header.overlap != "allow" else None
        try:
            yield
        finally:
            if self._starting:  # No request was accepted: it had expired, or been revoked.
                delivery.ending = "failure"
                self._keep(delivery, lambda: None)
                self._ended.set()

    def _on_received(self, request: Any, **_: Any) -> None:
        if self._starting and request.id == self._starting.task_id:
            watch(request, partial(self._end, self._starting))
            self._keep(self._starting, weakref.ref(request))

    def _keep(self, delivery: Delivery, request: Callable[[], object]) -> None:
        self._started[delivery], self._starting = request, None
        if self._thread is None:
            self._thread = Thread(target=self._tend, name="anchorbeat-flights", daemon=True)
            self._thread.start()

    def _end(self, delivery: Delivery, ending: Ending) -> None:
        delivery.ending = delivery.ending or ending
        self._ended.set()

    def _tend(self) -> None:
        extend_at = 0.0
        while True:
            self._ended.wait(1)
            self._ended.clear()
            extends, started = time.monotonic() >= extend_at, self._started.copy()
            for delivery, request in started.items():
                # Celery drops the requests that it has not started when it loses its connection.
                if extends and request() is None:
                    delivery.ending = delivery.ending or "again"
            ended = [delivery for delivery in started if delivery.ending]
            with suppress(StoreUnavailable):  # They stay until they have been reported.
                self.gate.report(started if extends else ended)
                for delivery in ended:
                    del self._started[delivery]
                if extends:
                    extend_at = time.monotonic() + self.gate.patience.held / SECOND / 6

"""The worker's side of overlap control (see core.flight)."""

import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from threading import Event, Thread
from typing import Any
from uuid import uuid4

from celery.signals import task_received

from anchorbeat.engine import copies, journal, overlap
from anchorbeat.errors import StoreUnavailable
from anchorbeat.integration.worker.delivery import Delivery
from anchorbeat.integration.worker.endings import Ending, watch
from anchorbeat.model.flight import HELD, Flight, Verdict
from anchorbeat.model.outcome import Outcome
from anchorbeat.stores.base import Store
from anchorbeat.triggers.instants import SECOND

_EXTEND_SECONDS = HELD / SECOND / 6


@dataclass(eq=False)
class _Hold:
    """One step of a flight that this worker has."""

    key: str
    step: int
    later_steps: list[int]
    name: str = field(default_factory=lambda: uuid4().hex)
    request: weakref.ref[Any] | None = None
    ending: Ending | None = None

    def apply(self, flight: Flight, ending: Ending | None, now: int) -> Flight:
        if flight.open.get(str(self.step)) != self.name:
            return flight  # It has lapsed, or a retry has been received already.
        if ending is None:
            return flight.held(self.step, self.name, now)
        if ending == "again":
            return flight.requeued(self.step, now)
        return flight.closed([self.step, *(self.later_steps if ending == "failure" else ())], now)


class Flights:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._holds: set[_Hold] = set()
        self._entering: _Hold | None = None
        self._entering_id = ""
        self._ended = Event()
        self._thread: Thread | None = None
        task_received.connect(self._on_received, weak=False, dispatch_uid=id(self))

    def enter(self, delivery: Delivery) -> Verdict:
        """Hold the delivery's step, unless another run of its entry is in the way."""
        if delivery.header["overlap"] == "allow":
            return "start"
        hold = _Hold(delivery.flight_key, delivery.step, delivery.later_steps)
        run, planned = delivery.run_id, delivery.planned
        may_skip = delivery.header["overlap"] == "skip" and delivery.begins_run
        verdict: Verdict = "start"

        def enter(_: str, flight: Flight, now: int) -> Flight:
            nonlocal verdict
            verdict = flight.verdict(run, planned, now, may_skip=may_skip)
            if verdict != "start":
                return flight
            if flight.run != run:
                flight = Flight.taken(run, planned, hold.later_steps, now)
            return flight.held(hold.step, hold.name, now)

        overlap.update(self._store, [hold.key], enter)
        if verdict == "start":
            self._entering, self._entering_id = hold, delivery.task_id
        elif verdict == "overlap":
            now = time.time_ns() // 1000
            skipped = Outcome.of(delivery.header["entry"], "overlap", planned, now, "by the worker")
            journal.append(self._store, [skipped._replace(task_id=delivery.task_id)])
        return verdict

    def forget_copy(self, delivery: Delivery) -> None:
        if delivery.header["overlap"] != "allow":
            copies.forget_copy(self._store, delivery.flight_key, delivery.run_id)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow the request that Celery makes, inside this block, of the step just entered."""
        try:
            yield
        finally:
            hold, self._entering = self._entering, None
            if hold is not None:  # No request was accepted: it had expired, or been revoked.
                self._keep(hold)
                self._end(hold, "failure")

    def _on_received(self, request: Any, **_: Any) -> None:
        hold = self._entering
        if hold is not None and request.id == self._entering_id:
            self._entering = None
            hold.request = weakref.ref(request)
            watch(request, lambda ending: self._end(hold, ending))
            self._keep(hold)

    def _keep(self, hold: _Hold) -> None:
        self._holds.add(hold)
        if self._thread is None:
            self._thread = Thread(target=self._tend, name="anchorbeat-flights", daemon=True)
            self._thread.start()

    def _end(self, hold: _Hold, ending: Ending) -> None:
        hold.ending = hold.ending or ending
        self._ended.set()

    def _tend(self) -> None:
        extend_at = 0.0
        while True:
            self._ended.wait(1)
            self._ended.clear()
            extends = time.monotonic() >= extend_at
            with suppress(StoreUnavailable):  # Holds stay until they have been written.
                self._write([hold for hold in self._holds.copy() if extends or hold.ending])
                if extends:
                    extend_at = time.monotonic() + _EXTEND_SECONDS

    def _write(self, holds: list[_Hold]) -> None:
        by_key: dict[str, list[tuple[_Hold, Ending | None]]] = {}
        for hold in holds:
            # Celery drops the requests that it has not started when it loses its connection.
            is_gone = hold.request is not None and hold.request() is None
            by_key.setdefault(hold.key, []).append(
                (hold, hold.ending or ("again" if is_gone else None))
            )

        def apply(key: str, flight: Flight, now: int) -> Flight:
            for hold, ending in by_key[key]:
                flight = hold.apply(flight, ending, now)
            return flight

        if by_key:
            overlap.update(self._store, list(by_key), apply)
        self._holds -= {hold for pairs in by_key.values() for hold, ending in pairs if ending}

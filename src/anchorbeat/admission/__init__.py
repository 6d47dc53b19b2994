"""A worker's decisions: whether a scheduled message starts, and what its ending changes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal
from uuid import uuid4

from anchorbeat.model.clock import Clock
from anchorbeat.model.flight import Flight, Patience, Verdict
from anchorbeat.model.header import Header
from anchorbeat.model.outcome import Outcome
from anchorbeat.repository import Repository, claims, journal, overlap
from anchorbeat.triggers.instants import DAY, SECOND

# "again": another message carries on, be it a retry, a redelivery or a replacement.
Ending = Literal["success", "failure", "again"]

# A run can be sent again until it is this many runs old: the default catch_up_limit.
_RUNS = 1000


@dataclass(eq=False)
class Delivery:
    """One scheduled message in a worker's hands."""

    task_id: str
    header: Header
    # Whether it is a retry or a replacement, so that a part of its run has been executed.
    is_repeat: bool = False
    is_claimed: bool = False
    ending: Ending | None = None
    name: str = field(default_factory=lambda: uuid4().hex)

    @property
    def flight_key(self) -> str:
        return overlap.flight_key(self.header.entry, self.header.key)


@dataclass
class Gate:
    repository: Repository
    clock: Clock
    # In seconds. By default it follows the entry's period.
    claim_ttl: float | None = None
    patience: Patience = field(default_factory=Patience)

    def admit(self, delivery: Delivery) -> Verdict | Literal["copy"]:
        """Say what to do with a message. One that starts holds its step of the entry's flight."""
        header = delivery.header
        run, is_exclusive = header.run_id or delivery.task_id, header.overlap != "allow"
        if not delivery.is_claimed:
            # Between a day and a week: frequent entries would otherwise fill the store.
            lifetime = min(max(_RUNS * header.period, DAY), 7 * DAY) if header.period else 7 * DAY
            seconds = self.claim_ttl or lifetime / SECOND
            if not claims.claim(self.repository, delivery.task_id, header.token, seconds):
                if is_exclusive:
                    claims.forget_copy(self.repository, delivery.flight_key, run)
                return "copy"
            delivery.is_claimed = True
        return self._enter(delivery, run) if is_exclusive else "start"

    def report(self, deliveries: Iterable[Delivery]) -> None:
        """Close the steps of the started deliveries that have ended, and extend the others."""
        by_key: dict[str, list[Delivery]] = {}
        for delivery in deliveries:
            if delivery.header.overlap != "allow":
                by_key.setdefault(delivery.flight_key, []).append(delivery)

        def apply(key: str, flight: Flight, now: int) -> Flight:
            for delivery in by_key[key]:
                flight = self._reported(delivery, flight, now)
            return flight

        if by_key:
            overlap.update(self.repository, list(by_key), apply)

    def _enter(self, delivery: Delivery, run: str) -> Verdict:
        header = delivery.header
        may_skip = header.overlap == "skip" and not (delivery.is_repeat or header.run_id)
        verdict: Verdict = "start"

        def enter(_: str, flight: Flight, now: int) -> Flight:
            nonlocal verdict
            verdict = flight.verdict(run, header.planned, now, may_skip=may_skip)
            if verdict != "start":
                return flight
            if flight.run != run:
                flight = Flight.taken(run, header.planned, header.later, now)
            return flight.held(header.step, delivery.name, now, self.patience)

        overlap.update(self.repository, [delivery.flight_key], enter)
        if verdict == "overlap":
            now = self.clock.now()
            skipped = Outcome.of(header.entry, "overlap", header.planned, now, "by the worker")
            journal.append(self.repository, [skipped._replace(task_id=delivery.task_id)])
        return verdict

    def _reported(self, delivery: Delivery, flight: Flight, now: int) -> Flight:
        step, ending = delivery.header.step, delivery.ending
        if flight.open.get(str(step)) != delivery.name:
            return flight  # It has lapsed, or a retry has been received already.
        if ending is None:
            return flight.held(step, delivery.name, now, self.patience)
        if ending == "again":
            return flight.requeued(step, now, self.patience)
        later = delivery.header.later if ending == "failure" else ()
        return flight.closed([step, *later], now, self.patience)

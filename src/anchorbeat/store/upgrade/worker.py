"""A worker's part in format 1's claims and flights, which it shares with older processes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, Protocol

from anchorbeat.model.header import Header
from anchorbeat.model.record import StepState
from anchorbeat.store.repository import Repository
from anchorbeat.store.upgrade import claims, flights
from anchorbeat.store.upgrade.flights import IN_QUEUE, Flight

Refusal = Literal["copy", "overlap", "wait"]


class Delivery(Protocol):
    header: Header
    task_id: str
    id: str

    @property
    def attempt(self) -> int: ...

    @property
    def begins_run(self) -> bool: ...


class Ending(Protocol):
    @property
    def state(self) -> StepState: ...

    @property
    def continues(self) -> bool: ...


class OldRules:
    """Times are by the store's clock. Each method is safe to call again after an outage."""

    def __init__(self, repository: Repository, worker: str) -> None:
        self._repository, self._worker = repository, worker
        # The deliveries that have taken a claim, and those that hold a step of a flight.
        self._claiming: set[Delivery] = set()
        self._holding: set[Delivery] = set()

    def refusals(
        self, wanted: Sequence[tuple[Delivery, bool]], claims_until: int, now: int
    ) -> dict[Delivery, Refusal]:
        """Return the deliveries that may not go ahead, of those that start (True) or are held.

        One that is only held takes nothing, so that its run can be sent again if this worker dies.
        An older message has no record to hold it, and so counts as starting.
        """
        is_mixed = claims.has_old_workers(claims_until, now)
        wanted = [
            (each, starts or each.header.version == 1)
            for each, starts in wanted
            if is_mixed or each.header.version == 1
        ]
        if not wanted:
            return {}
        refused: dict[Delivery, Refusal] = dict.fromkeys(self._copies(wanted), "copy")
        starts = dict(wanted)

        def enter(key: str, flight: Flight) -> Flight:
            for delivery in by_key[key]:
                if refused.get(delivery) == "copy":
                    # An older beat may have taken the flight for it, and no worker would end that.
                    is_for_copy = flight.run == _run_id(delivery) and not flight.started
                    flight = Flight() if is_for_copy else flight
                elif refusal := _refusal(flight, delivery, now):
                    refused[delivery] = refusal
                else:
                    refused.pop(delivery, None)
                    flight = self._entered(flight, delivery, now) if starts[delivery] else flight
            return flight

        by_key = _by_flight([each for each in starts if each.header.overlap != "allow"])
        flights.update(self._repository.store.format1, by_key, enter)
        for deliveries in by_key.values():
            self._holding.update(d for d in deliveries if starts[d] and d not in refused)
        return refused

    def extend(self, now: int) -> None:
        self._write(dict.fromkeys(self._holding), now)

    def end(self, ended: Sequence[tuple[Delivery, Ending]], now: int) -> None:
        if self._claiming or self._holding:
            self._write({each: ending for each, ending in ended if each in self._holding}, now)
            for deliveries in (self._claiming, self._holding):
                deliveries.difference_update(each for each, _ in ended)

    def _copies(self, wanted: Sequence[tuple[Delivery, bool]]) -> list[Delivery]:
        # A rerun is meant to repeat a run, under the same task id.
        wanted = [pair for pair in wanted if pair[0].header.kind != "rerun"]
        cells, tokens = self._repository.store.format1, dict[str, str | None]()
        held = [each for each, starts in wanted if not starts]
        starting = [each for each, starts in wanted if starts]
        # It had leave to start and did not use it. A retry's claim is also that of what has run.
        if unused := [each for each in held if each in self._claiming and not each.attempt]:
            cells.swap([claims.release(each.task_id, each.header) for each in unused])
            self._claiming.difference_update(unused)
        if ids := [each.task_id for each in held]:
            tokens.update(zip(ids, cells.peek(list(map(claims.claim_key, ids))), strict=True))
        # Of two copies that come together, the first is tried.
        if swaps := {d.task_id: claims.claim(d.task_id, d.header) for d in reversed(starting)}:
            tokens.update(zip(swaps, cells.swap(list(swaps.values())), strict=True))
        self._claiming.update(d for d in starting if tokens[d.task_id] == d.header.token)
        return [d for d, _ in wanted if tokens[d.task_id] not in (None, d.header.token)]

    def _entered(self, flight: Flight, delivery: Delivery, now: int) -> Flight:
        header = delivery.header
        if flight.run != _run_id(delivery):
            # An older message does not say how many steps its run has.
            others = range(header.steps) if header.version > 1 else header.later
            waiting = dict.fromkeys(map(str, others), IN_QUEUE)
            flight = Flight(_run_id(delivery), header.planned, open=waiting)
        steps = {**flight.open, str(header.step): self._holder(delivery)}
        return flight.with_steps(steps, now, is_recorded=header.version > 1)

    def _write(self, endings: dict[Delivery, Ending | None], now: int) -> None:
        """Close the steps that have ended, and extend the others."""

        def apply(key: str, flight: Flight) -> Flight:
            for delivery in by_key[key]:
                header, ending, steps = delivery.header, endings[delivery], dict(flight.open)
                if steps.get(str(header.step)) != self._holder(delivery):
                    continue  # It has lapsed, or a retry has been received already.
                if ending and ending.state in ("queued", "retrying"):
                    steps[str(header.step)] = IN_QUEUE
                elif ending:
                    goes_on = ending.state == "succeeded" and ending.continues
                    for step in (header.step, *(() if goes_on else header.later)):
                        steps.pop(str(step), None)
                flight = flight.with_steps(steps, now, is_recorded=header.version > 1)
            return flight

        if by_key := _by_flight(list(endings)):
            flights.update(self._repository.store.format1, by_key, apply)

    def _holder(self, delivery: Delivery) -> str:
        return f"{self._worker}/{delivery.id}"


def _refusal(flight: Flight, delivery: Delivery, now: int) -> Refusal | None:
    header = delivery.header
    # Between two runs that have records, it is the records that decide.
    is_decided = header.version > 1 and flight.is_recorded
    if flight.run == _run_id(delivery) or not flight.started or is_decided:
        return None
    # An older header has the id of its run only in a canvas, or after `replace()`.
    is_whole = header.version > 1 or header.run_id is None
    may_skip = header.overlap == "skip" and delivery.begins_run and is_whole
    if flight.is_busy(now):
        return "overlap" if may_skip else "wait"
    # It may have lain in the queue while a newer run came and went.
    is_overtaken = not (flight.open or header.key.request) and flight.planned > header.planned
    return "overlap" if may_skip and is_overtaken else None


def _run_id(delivery: Delivery) -> str:
    return delivery.header.run_id or delivery.task_id


def _by_flight(deliveries: list[Delivery]) -> dict[str, list[Delivery]]:
    found = defaultdict(list)
    for delivery in deliveries:
        found[flights.flight_key(delivery.header.key.name, delivery.header.item)].append(delivery)
    return found

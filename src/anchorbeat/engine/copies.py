"""What senders and workers both need to know about a second message for one run."""

from anchorbeat.engine import overlap
from anchorbeat.model.flight import Flight
from anchorbeat.stores.base import Store


def claim_key(task_id: str) -> str:
    return f"claim:{task_id}"


def was_received(store: Store, task_id: str) -> bool:
    """Whether a worker has had a message with this id, so that it would drop another."""
    return store.peek([claim_key(task_id)]) != [None]


def forget_copy(store: Store, flight_key: str, run_id: str) -> None:
    """End a flight that was taken for a copy: no worker would ever start it."""

    def end(_: str, flight: Flight, now: int) -> Flight:
        is_for_copy = flight.run == run_id and not flight.started
        return Flight() if is_for_copy else flight

    overlap.update(store, [flight_key], end)

"""The claim: of all the messages ever sent under one task id, the first to be received wins.

Each sending has a token of its own. A retry or a redelivery carries the winner's, and passes.
"""

from anchorbeat.model.flight import Flight
from anchorbeat.repository import Repository, overlap
from anchorbeat.stores import Swap


def claim_key(task_id: str) -> str:
    return f"claim:{task_id}"


def claim(repository: Repository, task_id: str, token: str, seconds: float) -> bool:
    return repository.store.swap([Swap(claim_key(task_id), None, token, seconds)]) == [token]


def sweep(repository: Repository) -> None:
    """Free some of the claims and flights that have expired."""
    repository.store.sweep()


def was_received(repository: Repository, task_id: str) -> bool:
    """Whether a worker has had a message with this id, so that it would drop another."""
    return repository.store.peek([claim_key(task_id)]) != [None]


def forget_copy(repository: Repository, flight_key: str, run_id: str) -> None:
    """End a flight that was taken for a copy: no worker would ever start it."""

    def end(_: str, flight: Flight, now: int) -> Flight:
        is_for_copy = flight.run == run_id and not flight.started
        return Flight() if is_for_copy else flight

    overlap.update(repository, [flight_key], end)

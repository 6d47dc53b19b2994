"""Flights in the store, and the sender's side of overlap control (see model.flight)."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from anchorbeat.errors import CorruptRecord, StoreUnavailable
from anchorbeat.model import canvas
from anchorbeat.model.alerts import logger
from anchorbeat.model.flight import QUEUED, Flight
from anchorbeat.model.message import Item, OutgoingMessage, Publisher, SendError
from anchorbeat.model.run import run_id
from anchorbeat.repository import Repository
from anchorbeat.stores import Swap

# Long after a flight ends, it still tells a worker that a stale message has been overtaken.
_KEPT_SECONDS = 7 * 24 * 3600

BUSY = SendError("busy")

# The messages that were not sent, and why.
Errors = dict[OutgoingMessage, SendError]


def flight_key(name: str, key: str | None) -> str:
    return "flight:" + run_id("", name, 0, key)


def update(
    repository: Repository, keys: Sequence[str], change: Callable[[str, Flight, int], Flight]
) -> None:
    """Replace each flight by `change(key, flight, now)`, asking again where another write won."""
    now = repository.now()
    pending = dict(zip(keys, repository.store.peek(keys), strict=True))
    while pending:
        swaps = []
        for key, text in pending.items():
            flight = Flight()
            with suppress(CorruptRecord):
                flight = Flight.load(text) if text else flight
            changed = change(key, flight, now)
            if changed is not flight:
                swaps.append(Swap(key, text, changed.dump(), _KEPT_SECONDS))
        results = zip(swaps, repository.store.swap(swaps) if swaps else (), strict=True)
        pending = {swap.key: held for swap, held in results if held != swap.new}


def deliver(
    repository: Repository,
    namespace: str,
    publisher: Publisher,
    messages: list[OutgoingMessage],
    *,
    worker_waits: bool = False,
) -> Errors:
    """Publish what overlap control allows, or with `worker_waits` all, and confirm the flights.

    StoreUnavailable means that nothing was published.
    """
    exclusive = [message for message in messages if message.entry.policy.overlap != "allow"]
    errors: Errors = {}
    stranded = _take_flights(repository, namespace, exclusive, errors) if exclusive else []
    flying = stranded + [message for message in exclusive if message not in errors]
    if worker_waits:
        errors.clear()
    outgoing = stranded + (
        [each for each in messages if each not in errors] if errors else messages
    )
    results = zip(outgoing, publisher.publish(outgoing), strict=True)
    errors |= {message: result for message, result in results if not isinstance(result, str)}
    if flying:
        with suppress(StoreUnavailable):  # Unconfirmed flights lapse soon, which is safe.
            _confirm_flights(repository, namespace, flying, errors)
    return errors


def _take_flights(
    repository: Repository, namespace: str, sends: Sequence[OutgoingMessage], errors: Errors
) -> list[OutgoingMessage]:
    """Mark each send whose entry is busy, and return the stranded runs to send again."""
    by_key: dict[str, OutgoingMessage] = {}
    for send in sends:
        if by_key.setdefault(flight_key(send.entry.name, send.key), send) is not send:
            errors[send] = BUSY
    stranded: dict[str, OutgoingMessage] = {}
    unseen: set[str] = set()

    def take(key: str, flight: Flight, now: int) -> Flight:
        send = by_key[key]
        entry, task_id = send.entry, send.task_id(namespace)
        stranded.pop(key, None)
        errors.pop(send, None)
        if flight.run == task_id:  # A copy, which the worker will sort out.
            return flight
        if flight.is_busy(now):
            errors[send] = BUSY
            return flight
        if flight.is_stranded(now):
            unseen.add(entry.name)
            if _must_run(send, flight):
                item = _item_of(repository, flight)
                stranded[key] = OutgoingMessage(entry, flight.planned, item, flight.run)
                errors[send] = BUSY
                return replace(flight, until=now + QUEUED)
        steps = len(canvas.tasks(entry.canvas)) if entry.canvas else 1
        taken = Flight.taken(task_id, send.planned, range(steps), now)
        with suppress(TypeError, ValueError):  # An item that is not JSON cannot be sent again.
            if send.item and entry.policy.overlap == "wait":
                return replace(taken, item=repository.json.dumps(send.item))
        return taken

    update(repository, list(by_key), take)
    if unseen:
        logger.warning(
            "No worker has reported the last run of %r%s. If workers do receive it, give them "
            "anchorbeat, this store and the namespace %r: overlap control needs all three.",
            min(unseen),
            f" and {len(unseen) - 1} more entries" if len(unseen) > 1 else "",
            namespace,
            extra={"event": "stranded"},
        )
    return list(stranded.values())


def _confirm_flights(
    repository: Repository, namespace: str, sends: Sequence[OutgoingMessage], errors: Errors
) -> None:
    """After publishing: give runs that are now queued their full time, and let the rest lapse."""
    by_key = {flight_key(send.entry.name, send.key): send for send in sends}

    def confirm(key: str, flight: Flight, now: int) -> Flight:
        if flight.started or flight.run != by_key[key].task_id(namespace):
            return flight
        setback = errors.get(by_key[key])
        if setback is None:
            return replace(flight, until=now + QUEUED, published=True)
        if setback.kind == "declined" and not flight.published:
            return Flight()
        # Under "wait" the flight may be all that is left of a run that is to be sent again.
        return replace(flight, until=now)

    update(repository, list(by_key), confirm)


def _item_of(repository: Repository, flight: Flight) -> Item | None:
    if not flight.item:
        return None
    key, args, kwargs = repository.json.loads(flight.item)
    return Item(key, tuple(args), kwargs)


def _must_run(later: OutgoingMessage, flight: Flight) -> bool:
    """Whether a stranded run is to be sent again, rather than make way for a later one."""
    entry = later.entry
    can_rebuild = flight.planned > entry.since and (later.item is None or flight.item is not None)
    return entry.policy.overlap == "wait" and can_rebuild and not entry.options.get("expires")

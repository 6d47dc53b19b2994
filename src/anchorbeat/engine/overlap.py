"""Flights in the store, and the sender's side of overlap control (see core.flight)."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from kombu.utils import json as kombu_json

from anchorbeat.engine.context import logger
from anchorbeat.model import canvas
from anchorbeat.model.flight import QUEUED, Flight
from anchorbeat.model.message import Item, OutgoingMessage, SendError
from anchorbeat.model.records import CorruptRecord
from anchorbeat.model.run import run_id
from anchorbeat.stores.base import Store, Swap

# Long after a flight ends, it still tells a worker that a stale message has been overtaken.
_KEPT_SECONDS = 7 * 24 * 3600

BUSY = SendError("busy")


def flight_key(name: str, key: str | None) -> str:
    return "flight:" + run_id("", name, 0, key)


def update(store: Store, keys: Sequence[str], change: Callable[[str, Flight, int], Flight]) -> None:
    """Replace each flight by `change(key, flight, now)`, asking again where another write won."""
    now = store.now()
    pending = dict(zip(keys, store.peek(keys), strict=True))
    while pending:
        swaps = []
        for key, text in pending.items():
            flight = Flight()
            with suppress(CorruptRecord):
                flight = Flight.load(text) if text else flight
            changed = change(key, flight, now)
            if changed is not flight:
                swaps.append(Swap(key, text, changed.dump(), _KEPT_SECONDS))
        results = zip(swaps, store.swap(swaps) if swaps else (), strict=True)
        pending = {swap.key: held for swap, held in results if held != swap.new}


def take_flights(
    store: Store, namespace: str, sends: Sequence[OutgoingMessage]
) -> list[OutgoingMessage]:
    """Mark each send whose entry is busy, and return the stranded runs to send again."""
    by_key: dict[str, OutgoingMessage] = {}
    for send in sends:
        if by_key.setdefault(flight_key(send.entry.name, send.key), send) is not send:
            send.setback = BUSY
    stranded: dict[str, OutgoingMessage] = {}
    unseen: set[str] = set()

    def take(key: str, flight: Flight, now: int) -> Flight:
        send = by_key[key]
        entry, task_id = send.entry, send.task_id(namespace)
        stranded.pop(key, None)
        send.setback = None
        if flight.run == task_id:  # A copy, which the worker will sort out.
            return flight
        if flight.is_busy(now):
            send.setback = BUSY
            return flight
        if flight.is_stranded(now):
            unseen.add(entry.name)
            if _must_run(send, flight):
                stranded[key] = OutgoingMessage(entry, flight.planned, _item_of(flight), flight.run)
                send.setback = BUSY
                return replace(flight, until=now + QUEUED)
        steps = len(canvas.tasks(entry.canvas)) if entry.canvas else 1
        taken = Flight.taken(task_id, send.planned, range(steps), now)
        with suppress(TypeError, ValueError):  # An item that is not JSON cannot be sent again.
            if send.item and entry.policy.overlap == "wait":
                return replace(taken, item=kombu_json.dumps(send.item))
        return taken

    update(store, list(by_key), take)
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


def confirm_flights(store: Store, namespace: str, sends: Sequence[OutgoingMessage]) -> None:
    """After publishing: give runs that are now queued their full time, and let the rest lapse."""
    by_key = {flight_key(send.entry.name, send.key): send for send in sends}

    def confirm(key: str, flight: Flight, now: int) -> Flight:
        if flight.started or flight.run != by_key[key].task_id(namespace):
            return flight
        setback = by_key[key].setback
        if setback is None:
            return replace(flight, until=now + QUEUED, published=True)
        if setback.kind == "declined" and not flight.published:
            return Flight()
        # Under "wait" the flight may be all that is left of a run that is to be sent again.
        return replace(flight, until=now)

    update(store, list(by_key), confirm)


def _item_of(flight: Flight) -> Item | None:
    if not flight.item:
        return None
    key, args, kwargs = kombu_json.loads(flight.item)
    return Item(key, tuple(args), kwargs)


def _must_run(later: OutgoingMessage, flight: Flight) -> bool:
    """Whether a stranded run is to be sent again, rather than make way for a later one."""
    entry = later.entry
    can_rebuild = flight.planned > entry.since and (later.item is None or flight.item is not None)
    return entry.policy.overlap == "wait" and can_rebuild and not entry.options.get("expires")

"""How format 1 keeps runs from overlapping.

An entry's flight is a cell that names its one run that is queued, running or retrying. A worker
holds a step of it, extends it for as long as it has the task, and closes the step at the end. If
nobody extends it, the flight lapses. Older workers do this for any message, of either release.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from anchorbeat.model.checkpoint import CLOCK_CORRECTION
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.record import part_of
from anchorbeat.model.run import run_id
from anchorbeat.store.codec import UNREADABLE, dumps, instant
from anchorbeat.store.drivers.format1 import Format1, Swap
from anchorbeat.store.repository import Repository
from anchorbeat.store.tables import LATEST, RUNS
from anchorbeat.store.transaction import Transaction
from anchorbeat.store.upgrade.claims import has_old_workers
from anchorbeat.triggers.instants import MINUTE, SECOND

# The holder of a step whose message is in a queue.
IN_QUEUE = ""

# How long a flight lasts with no word from a worker: one that has a task, and one that has none.
_HELD = 30 * SECOND
_QUEUED = 10 * MINUTE
_KEPT_SECONDS = 7 * 24 * 3600
# Kept in `item`, which an older worker clears with each write. It could not read a further field.
_RECORDED = "recorded"


class Flight(NamedTuple):
    # The run's task id.
    run: str = ""
    planned: int = 0
    # By the store's clock: when it lapses or, once no step is open, when it ended.
    until: int = 0
    # Unfinished steps, each with the delivery that holds it.
    open: dict[str, str] = {}  # noqa: RUF012 - never changed in place
    published: bool = False
    started: bool = False
    item: Any = None

    @classmethod
    def load(cls, text: str | None) -> "Flight":
        with suppress(*UNREADABLE):
            flight = cls(**json.loads(text or ""))
            planned, until = instant(flight.planned), instant(flight.until)
            return flight._replace(planned=planned, until=until, open=dict(flight.open))
        return cls()

    @property
    def is_recorded(self) -> bool:
        """Whether the last worker to touch it keeps the run's record up to date too."""
        return bool(self.item == _RECORDED)

    def is_busy(self, now: int) -> bool:
        # One that would last much longer than any can was stamped by a wrong clock.
        return bool(self.open) and now < self.until <= now + CLOCK_CORRECTION

    def with_steps(self, steps: dict[str, str], now: int, *, is_recorded: bool) -> "Flight":
        patience = _QUEUED if IN_QUEUE in steps.values() else _HELD if steps else 0
        item = _RECORDED if is_recorded else None
        return self._replace(open=steps, started=True, until=now + patience, item=item)


def flight_key(name: str, item: str | None) -> str:
    return "flight:" + run_id("", name, 0, item)


def update(cells: Format1, keys: Iterable[str], change: Callable[[str, Flight], Flight]) -> None:
    """Replace each flight by `change(key, flight)`, asking again where another write won."""
    distinct = list(set(keys))
    pending = dict(zip(distinct, cells.peek(distinct), strict=True)) if distinct else {}
    while pending:
        swaps = []
        for key, text in pending.items():
            flight = Flight.load(text)
            if (changed := change(key, flight)) != flight:
                swaps.append(Swap(key, text, dumps(changed._asdict()), _KEPT_SECONDS))
        results = zip(swaps, cells.swap(swaps), strict=True)
        pending = {swap.key: held for swap, held in results if held != swap.new}


def end_unreported(
    repository: Repository, claims_until: int, messages: Sequence[OutgoingMessage], now: int
) -> None:
    """End the runs that these messages would wait for, if older workers are done with them."""
    if not has_old_workers(claims_until, now):
        return
    keys = [flight_key(message.entry.name, message.item_key) for message in messages]
    flights = map(Flight.load, repository.store.format1.peek(keys))
    over = [(m, f) for m, f in zip(messages, flights, strict=True) if f.started and not f.open]
    repository.transact_all([partial(_end_record, *pair, now) for pair in over])


def _end_record(message: OutgoingMessage, flight: Flight, now: int, tx: Transaction) -> None:
    latest = tx.peek(LATEST, (message.entry.name, part_of(message.item_key)))
    for key in {latest.sent, latest.taken} if latest else ():
        record = tx.peek(RUNS, key) if key else None
        if not (key and record) or record.is_finished or record.holder:
            continue
        if (record.planned or key.position) == flight.planned:
            tx.get(RUNS, key)
            record.end_unheld("untracked", now)
            tx.put(RUNS, key, record)

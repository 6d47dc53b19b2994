"""Overlap control: the one run of an entry that is queued, running or retrying.

The sender takes the entry's flight before it publishes. A worker that receives a step of the run
holds that step, extends the flight for as long as it has the task, and closes the step at the end.
If nobody extends it, the flight lapses. Each change is a compare-and-set on one cell.

A message can outlive its flight, so workers also check on receipt that no other run has started.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from anchorbeat.model.clock_steps import CLOCK_CORRECTION
from anchorbeat.model.records import dumps, instant, reader
from anchorbeat.triggers.instants import MINUTE, SECOND

# How long a flight lasts with no word from a worker: one that has a task, and one that has none.
HELD = 30 * SECOND
QUEUED = 10 * MINUTE

_IN_QUEUE = ""

Verdict = Literal["start", "wait", "overlap"]


class Patience(NamedTuple):
    held: int = HELD
    queued: int = QUEUED


_USUAL = Patience()


@dataclass(frozen=True, slots=True)
class Flight:
    # The run's task id.
    run: str = ""
    planned: int = 0
    # By the store's clock: when it lapses or, once no step is open, when it ended.
    until: int = 0
    # Unfinished steps, each with the delivery that holds it. A plain task is step "0".
    open: dict[str, str] = field(default_factory=dict)
    # The broker is known to have had it; a worker has had it.
    published: bool = False
    started: bool = False
    # A fan-out item's arguments, should the message have to be sent again.
    item: Any = None

    @classmethod
    def taken(cls, run: str, planned: int, steps: Iterable[int], now: int) -> "Flight":
        """Return a flight that lapses soon, in case its sender dies before publishing."""
        return cls(run, planned, now + HELD, dict.fromkeys(map(str, steps), _IN_QUEUE))

    def is_busy(self, now: int) -> bool:
        # One that would last much longer than any can was stamped by a wrong clock.
        return bool(self.open) and now < self.until <= now + CLOCK_CORRECTION

    def is_stranded(self, now: int) -> bool:
        """Whether no worker has seen the run in time: all are away, or the queue was purged."""
        return self.published and not self.started and not self.is_busy(now)

    def verdict(self, run: str, planned: int, now: int, *, may_skip: bool) -> Verdict:
        """Say what a worker is to do with a run that it has just received."""
        if self.run == run or not self.started:
            return "start"
        if self.is_busy(now):
            return "overlap" if may_skip else "wait"
        # It may have lain in the queue while another run came and went.
        return "overlap" if may_skip and not self.open and self.until > planned else "start"

    def held(self, step: int, delivery: str, now: int, patience: Patience = _USUAL) -> "Flight":
        return self._with({**self.open, str(step): delivery}, now, patience)

    def requeued(self, step: int, now: int, patience: Patience) -> "Flight":
        return self.held(step, _IN_QUEUE, now, patience)

    def closed(self, steps: Iterable[int], now: int, patience: Patience = _USUAL) -> "Flight":
        done = set(map(str, steps))
        still_open = {step: by for step, by in self.open.items() if step not in done}
        return self._with(still_open, now, patience)

    def _with(self, steps: dict[str, str], now: int, patience: Patience) -> "Flight":
        lasts = patience.queued if _IN_QUEUE in steps.values() else patience.held if steps else 0
        return replace(self, open=steps, started=True, until=now + lasts, item=None)

    def dump(self) -> str:
        return dumps({name: getattr(self, name) for name in self.__slots__})

    @classmethod
    @reader
    def load(cls, text: str) -> "Flight":
        flight = cls(**json.loads(text))
        planned, until = instant(flight.planned), instant(flight.until)
        return replace(flight, planned=planned, until=until, open=dict(flight.open))

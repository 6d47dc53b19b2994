"""What the engine is given from outside: time, a store, a publisher and spare threads."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from anchorbeat.model.entry import Entry
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.stores.base import Store

logger = logging.getLogger("anchorbeat")


class Clock:
    """Microseconds. Runs follow `now`, which may step; waits follow `uptime`, which may not."""

    def now(self) -> int:
        return time.time_ns() // 1000

    def uptime(self) -> int:
        return time.monotonic_ns() // 1000

    def watching_since(self, now: int) -> int:
        """Return the instant from which a run counts as on time. The test kit takes long steps."""
        return now


class Publisher(Protocol):
    def connect(self) -> None:
        """Be connected, or raise BrokerUnavailable."""

    def prepare(self, entry: Entry) -> None:
        """Work out ahead of time what is the same for every run of an entry."""

    def publish(self, sends: Sequence[OutgoingMessage]) -> None:
        """Return once each message is with the broker or has a setback."""


class Alerts:
    """What is wrong at present. Each subject is logged once when it goes wrong, once when over."""

    def __init__(self) -> None:
        self.current: dict[str, str] = {}

    def report(self, subject: str, message: str, level: int = logging.ERROR) -> None:
        if subject not in self.current:
            logger.log(level, "%s", message, extra={"event": "trouble", "subject": subject})
        self.current[subject] = message

    def clear(self, subject: str) -> None:
        if self.current.pop(subject, None) is not None:
            extra = {"event": "recovered", "subject": subject}
            logger.warning("Back to normal: %s.", subject, extra=extra)


@dataclass(slots=True)
class Context:
    namespace: str
    store: Store
    publisher: Publisher
    clock: Clock = field(default_factory=Clock)
    # Runs an iterator away from the loop, yielding None while its next value is not ready.
    # Jobs of one kind share threads. By default user code runs in the loop, as the test kit wants.
    offload: Callable[[Iterator[Any], Hashable], Iterator[Any]] = lambda values, kind: values
    # Surrounds the building of state that is large and lasts.
    loading: Callable[[], AbstractContextManager[object]] = nullcontext
    # The addresses that the publisher sends to, for comparing with other replicas.
    broker: tuple[str, ...] = ()
    troubles: Alerts = field(default_factory=Alerts)
    # Runs by (schedule, kind of outcome), since the process started.
    tally: Counter[tuple[str, str]] = field(default_factory=Counter)


def report_damage(what: str, remedy: str) -> None:
    logger.error("%s is missing or garbled. %s", what, remedy, extra={"event": "damage"})

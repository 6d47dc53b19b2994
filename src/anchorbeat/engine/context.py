"""What the engine is given from outside: time, the stored state, a publisher and spare threads."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from anchorbeat.model.alerts import Alerts
from anchorbeat.model.clock import Clock
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import Publisher
from anchorbeat.repository import Repository


class Signals:
    """Fires `anchorbeat.signals`. This one has no receivers."""

    def is_heard(self, signal: str) -> bool:
        return False

    def send(self, signal: str, sender: str, **arguments: Any) -> None:
        pass


@dataclass(slots=True)
class Context:
    namespace: str
    repository: Repository
    publisher: Publisher
    # Makes an entry of a name and its stored row.
    read_entry: Callable[[str, str], Entry]
    clock: Clock = field(default_factory=Clock)
    signals: Signals = field(default_factory=Signals)
    # Runs an iterator away from the loop, yielding None while its next value is not ready.
    # Jobs of one kind share threads. By default user code runs in the loop, as the test kit wants.
    offload: Callable[[Iterator[Any], Hashable], Iterator[Any]] = lambda values, kind: values
    # Surrounds the building of state that is large and lasts.
    loading: Callable[[], AbstractContextManager[object]] = nullcontext
    # The addresses that the publisher sends to, for comparing with other replicas.
    broker: tuple[str, ...] = ()
    alerts: Alerts = field(default_factory=Alerts)
    # Runs by (schedule, kind of outcome), since the process started.
    tally: Counter[tuple[str, str]] = field(default_factory=Counter)

"""What the engine is given from outside: entries, time, a store, a broker and spare threads."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from anchorbeat.model.alerts import Alerts
from anchorbeat.model.clock import Clock
from anchorbeat.model.coordination import Survey
from anchorbeat.model.entry import Entry
from anchorbeat.model.history import DEFAULT_LENGTH
from anchorbeat.model.message import OutgoingMessage, Publisher
from anchorbeat.store import Repository
from anchorbeat.store.codec import UNREADABLE, report_damage
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import DAY, SECOND


class Inspector:
    """Asks the broker, the workers and the result backend. It may be slow, and may raise.

    This one, which the test kit uses, has nobody to ask.
    """

    def survey(self, queues: Collection[str]) -> Survey:
        return Survey(frozenset(), (), has_asked=False)

    def with_results(self, task_ids: Sequence[str]) -> set[str]:
        """Return the tasks that the result backend knows of."""
        return set()

    def redeliver(self, tags: Sequence[str]) -> None:
        """Put messages that a dead worker never acknowledged back in their queues."""


class Signals(Protocol):
    """Fires `anchorbeat.signals`, by name."""

    def is_heard(self, signal: str) -> bool:
        """Whether the signal has any receivers."""

    def send(self, signal: str, sender: str, **arguments: Any) -> bool:
        """Return whether no receiver raised."""


@dataclass(slots=True)
class Context:
    namespace: str
    repository: Repository
    publisher: Publisher
    # The entries in the code, and how to read one that is stored.
    declared: dict[str, Entry]
    read_entry: Callable[[str, str], Entry]
    # Stands for the app's zone and the version of tzdata.
    zones: str = "unknown"
    clock: Clock = field(default_factory=Clock)
    signals: Signals = field(kw_only=True)
    # For finding lost runs and sending them again, away from the loop.
    inspector: Inspector = field(default_factory=Inspector)
    spare_publisher: Publisher | None = None
    # The addresses that the publisher sends to, for comparing with other replicas.
    broker: tuple[str, ...] = ()
    default_queue: str = ""
    # Reads a stored entry's trigger as it was when the app had another zone, given by name.
    read_trigger: Callable[[str, str, str], Trigger | None] = lambda name, text, zone: None
    history_length: int = DEFAULT_LENGTH
    # How long a one-off that has run, a removed entry and a run that was given up are remembered.
    memory: int = 7 * DAY
    # How far ahead entries are loaded.
    lookahead: int = 30 * SECOND
    # Given the time of a tick, returns the instant by which a run's lateness is judged. The test
    # kit passes days in one tick, and a run that fell due during those days is not late.
    watching_since: Callable[[int], int] = lambda now: now
    # Runs an iterator away from the loop, yielding None while its next value is not ready.
    # Jobs of one kind share threads. By default they run in the loop, as the test kit wants.
    offload: Callable[[Iterator[Any], Hashable], Iterator[Any]] = lambda values, kind: values
    # Surrounds each tick, in which the leader may load many entries at once. Beat's process uses it
    # to hold off the garbage collector.
    loading: Callable[[], AbstractContextManager[object]] = nullcontext
    alerts: Alerts = field(default_factory=Alerts)
    # Since the process started: runs by (schedule, kind of outcome or final state), and a function
    # that is told each finished run's schedule and duration.
    tally: Counter[tuple[str, str]] = field(default_factory=Counter)
    on_duration: Callable[[str, int], object] = lambda schedule, duration: None
    # For `DatabaseScheduler`: whether a schedule's entries are up to date with their source, and a
    # function that is given each batch of messages once it has been checkpointed.
    may_send: Callable[[str], bool] = lambda schedule: True
    on_sent: Callable[[Sequence[OutgoingMessage]], object] = lambda messages: None
    # Why it cannot tell whether they are up to date, if that has lasted. `status` then fails.
    problem: str = ""
    # The answer to the last question that a chore has put to a user's own trigger, and the job that
    # works it out, by the trigger's fingerprint. A trigger is not asked again until it has
    # answered, so one that hangs takes up only one thread.
    asked: dict[str, tuple[Future[int | None], Iterator[None]]] = field(default_factory=dict)

    def entry(self, name: str, stored: str | None) -> Entry | None:
        """Return the entry of a name, given its row if it has one. The code wins over the store."""
        if name in self.declared or stored is None:
            return self.declared.get(name)
        try:
            return self.read_entry(name, stored)
        except UNREADABLE as error:
            report_damage(f"The stored entry {name!r} ({error})", "Add it again, or remove it.")
            return None

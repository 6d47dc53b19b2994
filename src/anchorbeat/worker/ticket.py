"""What a worker's main process knows of one delivery, from its receipt to its ending."""

import os
import weakref
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Literal

from celery.worker import state as worker_state

from anchorbeat.runs import Delivery, Ending
from anchorbeat.triggers.instants import SECOND
from anchorbeat.worker.mailboxes import ANSWER, ARRIVAL, ENDING, Mailboxes
from anchorbeat.worker.received import Received

# new      the store has not yet said whether it may start
# decided  the consumer has yet to act on the verdict
# handed   Celery has it
Stage = Literal["new", "decided", "handed"]
Answer = Literal["start", "drop", "give back"]

# Celery says why a request has ended a moment after it has.
_SIGNAL_DELAY = SECOND // 2


@dataclass(slots=True, eq=False, weakref_slot=True)
class Ticket:
    """Instants are uptimes, but for those in endings."""

    received: Received
    delivery: Delivery
    received_at: int
    # Set for a task whose start cannot be gated, and which is so recorded as started at once.
    is_ungated: bool = False
    stage: Stage = "new"
    decided: Event | None = None
    # Whether the store may have it as this worker's, and as running.
    is_on_record: bool = False
    is_recorded_running: bool = False
    ask_at: int = 0
    # Whether the consumer may prefetch one more message while this one waits.
    is_set_aside: bool = False
    slot: int | None = None
    answer: Answer | None = None
    # When the task came to start, by the clock, and in which process.
    arrived_at: int | None = None
    _pid: int = field(default=0, init=False)
    request: "weakref.ref[Any] | None" = None
    # What a signal in the main process says of its end, should the task itself not.
    signalled: Ending | None = None
    ending: Ending | None = None
    is_being_stopped: bool = False
    _doubted_at: int | None = field(default=None, init=False)

    @property
    def is_waiting_to_start(self) -> bool:
        return bool(self.arrived_at) and self.answer in (None, "give back")

    @property
    def was_stopped(self) -> bool:
        """Whether Celery has discarded or terminated the task."""
        by_celery = self.signalled and self.ending and self.signalled.state == self.ending.state
        return bool(by_celery and self.ending and self.ending.state in ("revoked", "expired"))

    def has_slot(self, mailboxes: Mailboxes) -> bool:
        """Take a slot if need be, and return whether there was one."""
        if self.slot is None:
            self.slot = mailboxes.take()
        return self.slot is not None

    def tell(
        self, mailboxes: Mailboxes, answer: Answer | None, now: int, last_success: int | None = None
    ) -> None:
        assert self.slot is not None
        self.answer = answer
        mailboxes.write(self.slot, ANSWER, (self.delivery.id, answer, last_success))
        if self.arrived_at:
            mailboxes.bell_of(self.slot).ring()

    def observe(self, mailboxes: Mailboxes, uptime: int, now: int) -> Ending | None:
        """Find out whether the task has come to start, and return its ending if it has one."""
        assert self.slot is not None
        is_gone = self._is_gone()  # First: a task writes its ending before Celery lets go of it.
        if not self.arrived_at and (arrival := mailboxes.read(self.slot, ARRIVAL)):
            self.arrived_at, self._pid = arrival
        written = mailboxes.read(self.slot, ENDING)
        ending = Ending(*written) if written else None
        if ending and ending.state != "interrupted":
            self.ending = ending
        elif self.signalled and (ending or is_gone):
            # A task that has been told to stop may take its time, or never do so.
            if ending or not (self.arrived_at and _is_alive(self._pid)):
                self.ending = self.signalled._replace(started_at=self.arrived_at)
        elif ending or is_gone:
            self._doubted_at = self._doubted_at or uptime
            if uptime - self._doubted_at >= _SIGNAL_DELAY:
                self.ending = ending or self._unexplained_ending(now)
        return self.ending

    def last_word(self, now: int) -> Ending:
        """Return its ending as the worker exits."""
        signalled = self.signalled and self.signalled._replace(started_at=self.arrived_at)
        return self.ending or signalled or self._unexplained_ending(now)

    def _is_gone(self) -> bool:
        request = self.request() if self.request else None
        return request is None or bool(
            (request.time_start or self.signalled) and request not in worker_state.active_requests
        )

    def _unexplained_ending(self, now: int) -> Ending:
        if self.is_ungated:
            return Ending("untracked", now)
        if self.arrived_at and self.is_recorded_running:
            return Ending("interrupted", now, "Its process ended", self.arrived_at)
        # Celery drops the requests that it has not started when it loses its connection.
        return Ending("queued", now)


def _is_alive(pid: int) -> bool:
    if pid != os.getpid():
        try:
            os.kill(pid, 0)
        except OSError:
            return False
    return True

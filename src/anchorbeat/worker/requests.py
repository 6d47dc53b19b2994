"""Following the requests that Celery makes of scheduled messages, by its signals.

A task reports its own ending. These signals tell of those that never started, or were killed.
"""

import weakref
from contextlib import suppress
from typing import Any

from celery import signals
from celery.exceptions import TimeLimitExceeded, WorkerLostError

from anchorbeat.model.clock import Clock
from anchorbeat.model.message import describe_error
from anchorbeat.model.record import StepState
from anchorbeat.runs import Ending
from anchorbeat.worker.execution import is_executing
from anchorbeat.worker.ticket import Ticket


class Requests:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._by_task_id: weakref.WeakValueDictionary[str, Ticket] = weakref.WeakValueDictionary()
        signals.task_received.connect(self._on_received)
        signals.task_revoked.connect(self._on_revoked)
        signals.task_failure.connect(self._on_failure)
        signals.task_retry.connect(self._on_retry)

    def hand_over(self, ticket: Ticket) -> None:
        self._by_task_id[ticket.delivery.task_id] = ticket
        try:
            ticket.received.hand_over([ticket.slot, ticket.delivery.id])
        except Exception as error:
            ticket.ending = Ending("failed", self._clock.now(), describe_error(error))
        ticket.stage = "handed"

    def terminate(self, ticket: Ticket) -> None:
        """On a pool that cannot stop a task, it runs to its end."""
        pool, request = ticket.received.consumer.pool, ticket.request and ticket.request()
        if request and not ticket.ending:
            with suppress(NotImplementedError):
                request.terminate(pool)

    def _on_received(self, request: Any, **_: Any) -> None:
        if (ticket := self._by_task_id.get(request.id)) and ticket.stage == "decided":
            # From here on the tracker may answer the task, which on the solo pool starts at once.
            ticket.request, ticket.stage = weakref.ref(request), "handed"

    def _on_revoked(self, request: Any, expired: bool, terminated: bool, **_: Any) -> None:
        error = "Terminated" if terminated else ""
        self._note(request.id, "expired" if expired else "revoked", error)

    def _on_failure(self, sender: Any, task_id: str, exception: Any, **_: Any) -> None:
        is_acknowledged = getattr(sender, "acks_on_timeout", sender.acks_on_failure_or_timeout)
        # Only an interrupted run may start again when the broker delivers it again.
        is_interrupted = isinstance(exception, WorkerLostError | SystemExit) or (
            isinstance(exception, TimeLimitExceeded) and sender.acks_late and not is_acknowledged
        )
        state: StepState = "interrupted" if is_interrupted else "failed"
        self._note(task_id, state, describe_error(exception))

    def _on_retry(self, request: Any, einfo: Any, **_: Any) -> None:
        # Celery also sends this, with no error, when it stops a task and leaves it to the broker.
        self._note(request.id, "retrying" if einfo else "interrupted", "")

    def _note(self, task_id: str, state: StepState, error: str) -> None:
        # A signal from within a task is about that attempt, and the ticket may be the next one's.
        ticket = None if is_executing(task_id) else self._by_task_id.get(task_id)
        if ticket and ticket.signalled is None:
            ticket.signalled = Ending(state, self._clock.now(), error)

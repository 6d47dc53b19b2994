"""The guard between a worker's consumer and Celery's handling of a task message.

It stands in the main process, before the message becomes a request. So it serves every pool and
task class alike, and a copy is gone before it can touch a result, an event or a callback.
"""

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Event, Lock
from typing import Any

from billiard.exceptions import TimeLimitExceeded, WorkerLostError
from celery import Celery, signals
from celery.exceptions import InvalidTaskError
from celery.utils.imports import symbol_by_name

from anchorbeat.admission import Ending, Gate
from anchorbeat.errors import InvalidSetting, NoStore
from anchorbeat.integration.stores import open_repository
from anchorbeat.integration.worker.execution import SLOT, Hooks
from anchorbeat.integration.worker.mailboxes import Doorbell, Mailboxes
from anchorbeat.integration.worker.received import GIVEN_BACK_BY, Received
from anchorbeat.integration.worker.ticket import Ticket
from anchorbeat.integration.worker.tracker import Action, Timings, Tracker
from anchorbeat.model import header
from anchorbeat.model.alerts import logger
from anchorbeat.model.clock import Clock
from anchorbeat.model.header import HEADER
from anchorbeat.model.message import describe_error
from anchorbeat.model.record import StepState

# Without an event loop, the consumer waits this long for a verdict before it leaves it to a timer.
_WAIT_SECONDS = 0.05
# The consumer's loop gets a turn after this many microseconds, which matters on the solo pool.
_LONGEST_TURN = 20_000


class Guard:
    # Tests shorten these.
    timings = Timings()

    def __init__(self, app: Celery, hostname: str) -> None:
        self._clock, self._mailboxes, self._doorbell = Clock(), Mailboxes(), Doorbell()
        self._actions: deque[tuple[Ticket, Action]] = deque()
        self._acting = Lock()
        self._consumer: Any = None
        self._connection: Any = None
        # By task id, for Celery's signals.
        self._handed: weakref.WeakValueDictionary[str, Ticket] = weakref.WeakValueDictionary()
        # A pool process that is not forked does not share the mailboxes.
        self._is_forked = app.conf.get("worker_pool_start_method", "fork") == "fork"
        self._problem: InvalidSetting | None = None
        self._tracker: Tracker | None = None
        try:
            gate = Gate(open_repository(app), hostname, self._clock)
        except InvalidSetting as error:
            self._problem = error
        else:
            wiring = self._mailboxes, self._enqueue, self._queues, self.timings, self._clock
            self._tracker = Tracker(gate, *wiring)

    def install(self, app: Celery) -> None:
        hooks = Hooks(self._mailboxes)
        for task in app.tasks.values():
            # An earlier worker in this process may have guarded it.
            strategy = getattr(task.Strategy, "unguarded", None) or symbol_by_name(task.Strategy)
            hooks.add_to(task)
            task.Strategy = self._around(strategy)
        for signal, receiver in (
            (signals.task_received, self._on_request),
            (signals.task_revoked, self._on_revoked),
            (signals.task_failure, self._on_failure),
            (signals.task_retry, self._on_retry),
            (signals.worker_shutdown, self._on_shutdown),
        ):
            signal.connect(receiver, weak=False)

    def _around(self, strategy: Callable[..., Any]) -> Callable[..., Any]:
        def guarded_strategy(task: Any, app: Celery, consumer: Any, **options: Any) -> Any:
            handle = strategy(task, app, consumer, **options)
            self._consumer = consumer
            if self._tracker:
                self._tracker.start()
            # A strategy of the task's own, such as celery-batches has, may never call our hooks.
            is_gated = self._is_forked and strategy.__module__ == "celery.worker.strategy"

            def guarded(message: Any, *rest: Any, **more: Any) -> Any:
                if not message.headers or HEADER not in message.headers:
                    return handle(message, *rest, **more)
                try:
                    received = Received(task, consumer, message, rest, partial(handle, **more))
                except (LookupError, TypeError, ValueError, AttributeError) as error:
                    raise InvalidTaskError(f"Unreadable {HEADER} header: {error!r}") from error
                if not header.is_for(received.fields, received.delivery.task_id):
                    del message.headers[HEADER]
                    return handle(message, *rest, **more)
                return self._admit(received, is_gated)

            return guarded

        guarded_strategy.unguarded = strategy  # type: ignore[attr-defined]
        return guarded_strategy

    def _admit(self, received: Received, is_gated: bool) -> None:
        consumer, tracker, uptime = received.consumer, self._tracker, self._clock.uptime()
        received.fields.pop(SLOT, None)
        if tracker is None:
            self._admit_without_store(received)
            return
        if (name := received.fields.pop(GIVEN_BACK_BY, None)) not in (None, consumer.hostname):
            tracker.cut_off[str(name)] = uptime
        ticket = Ticket(received, received.delivery, uptime, is_ungated=not is_gated)
        if consumer.hub and self._connection is not consumer.connection:
            self._connection = consumer.connection
            consumer.hub.add_reader(self._doorbell.descriptor, self._take_turn)
        elif not consumer.hub and tracker.is_answering:
            ticket.decided = Event()
        tracker.add(ticket)
        if ticket.decided:
            ticket.decided.wait(_WAIT_SECONDS)
            ticket.decided = None
            self._take_turn()

    def _admit_without_store(self, received: Received) -> None:
        problem = self._problem
        if isinstance(problem, NoStore) or problem is None:
            self._problem = None
            if problem:
                logger.warning("Scheduled tasks run here without the check for copies. %s", problem)
            received.hand_over()
            return
        logger.error("Giving %s back, since the store cannot be used. %s", received, problem)
        received.consumer.timer.call_after(10, partial(received.give_back, is_cut_off=True))

    def _queues(self) -> list[str]:
        consumer = self._consumer.task_consumer
        return [queue.name for queue in consumer.queues] if consumer else []

    def _enqueue(self, actions: list[tuple[Ticket, Action]]) -> None:
        """Pass work from the tracker's thread to the consumer's."""
        self._actions.extend(actions)
        waiting = [event for ticket, _ in actions if (event := ticket.decided)]
        for event in waiting:
            event.set()
        if len(waiting) < len(actions):
            self._wake_consumer()

    def _wake_consumer(self) -> None:
        if self._consumer.hub:
            self._doorbell.ring()
        else:
            self._consumer.timer.call_after(0.001, self._take_turn)

    def _take_turn(self) -> None:
        self._doorbell.clear()
        if self._acting.acquire(blocking=False):
            try:
                end = self._clock.uptime() + _LONGEST_TURN
                while self._actions and self._clock.uptime() < end:
                    self._act(*self._actions.popleft())
            finally:
                self._acting.release()
            if self._actions:
                self._wake_consumer()

    def _act(self, ticket: Ticket, action: Action) -> None:
        received, consumer = ticket.received, ticket.received.consumer
        if action == "terminate":
            with suppress(NotImplementedError):  # On such a pool the task runs to its end.
                if request := ticket.request and ticket.request():
                    request.terminate(consumer.pool)
            return
        if action == "set aside":
            if ticket.stage == "new" and not (ticket.is_set_aside or received.is_stale):
                ticket.is_set_aside = True
                consumer.qos.increment_eventually()
            return
        if ticket.is_set_aside and not received.is_stale:
            consumer.qos.decrement_eventually()
        if received.is_stale:
            pass  # The broker has it again.
        elif action in ("start", "untracked"):
            self._hand_over(ticket)
            return
        elif action == "copy":
            logger.info("Dropped a copy of %s", received, extra={"event": "copy"})
            received.drop()
        elif action == "overlap":
            logger.info("Skipped (overlap) %s", received, extra={"event": "overlap"})
            received.skip()
        else:
            received.give_back(is_cut_off=action == "cut off")
        ticket.ending = Ending("queued", self._clock.now())

    def _hand_over(self, ticket: Ticket) -> None:
        ticket.received.fields[SLOT] = [ticket.slot, ticket.delivery.id]
        self._handed[ticket.delivery.task_id] = ticket
        try:
            ticket.received.hand_over()
        except Exception as error:
            ticket.ending = Ending("failed", self._clock.now(), describe_error(error))
        ticket.stage = "handed"

    def _on_request(self, request: Any, **_: Any) -> None:
        if (ticket := self._handed.get(request.id)) and ticket.stage == "decided":
            # From here on the tracker may answer the task, which on the solo pool starts at once.
            ticket.request, ticket.stage = weakref.ref(request), "handed"

    def _on_revoked(self, request: Any, expired: bool, terminated: bool, **_: Any) -> None:
        self._signal(request.id, "expired" if expired else "revoked", "Terminated" * terminated)

    def _on_failure(self, sender: Any, task_id: str, exception: Any, **_: Any) -> None:
        # With `acks_late` the broker may deliver it again after a time limit, and it must then run.
        kinds = (WorkerLostError, TimeLimitExceeded) if sender.acks_late else WorkerLostError
        state: StepState = "interrupted" if isinstance(exception, kinds) else "failed"
        self._signal(task_id, state, describe_error(exception))

    def _on_retry(self, request: Any, einfo: Any, **_: Any) -> None:
        # Celery also sends this, with no error, for a task that it cancels and leaves to the broker.
        self._signal(request.id, "retrying" if einfo else "interrupted", "")

    def _signal(self, task_id: str, state: StepState, error: str) -> None:
        if (ticket := self._handed.get(task_id)) and ticket.signalled is None:
            ticket.signalled = Ending(state, self._clock.now(), error)

    def _on_shutdown(self, **_: Any) -> None:
        if self._tracker:
            self._tracker.close()

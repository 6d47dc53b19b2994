"""The guard between a worker's consumer and Celery's handling of task messages.

It stands in the main process, in two places. Every message passes it before Celery looks up the
task, so a copy is gone before it can touch a result, an event or a callback. And every request
passes it on its way to the pool, so no scheduled task starts without asking.
"""

import logging
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from threading import Event, Lock
from typing import Any
from weakref import WeakValueDictionary

from celery import bootsteps, signals
from celery.concurrency.base import BasePool
from celery.exceptions import InvalidTaskError, Terminated, TimeLimitExceeded, WorkerLostError
from celery.worker import state as worker_state

from anchorbeat.app.task_locks import takes_lock
from anchorbeat.errors import InvalidSetting, NoStore
from anchorbeat.model import header
from anchorbeat.model.alerts import Alerts
from anchorbeat.model.clock import Clock
from anchorbeat.model.header import HEADER
from anchorbeat.model.message import describe_error
from anchorbeat.model.record import StepState
from anchorbeat.runs.rules import Ending
from anchorbeat.triggers.instants import SECOND
from anchorbeat.worker.channel import Wakeup, reply
from anchorbeat.worker.execution import Permit, execute, fields_of, is_executing
from anchorbeat.worker.received import Received
from anchorbeat.worker.thread import TrackerThread
from anchorbeat.worker.tracker import Action, Ticket, Timings

# Without an event loop, the consumer waits this long for a verdict before it goes on without one.
_VERDICT_SECONDS = 0.5
# The consumer's loop gets a turn after this many microseconds, which matters on the solo pool.
_LONGEST_TURN = 20_000
# How long a worker with faulty settings keeps a message before it gives it back.
_KEEP_SECONDS = 10
# The tracker always answers a task within a minute, unless its process has died or stands still.
_SHORTEST_PATIENCE_SECONDS, _LONGEST_PATIENCE_SECONDS = 0.2, 60.0
# The attribute by which a message that Celery has been given leads back to its ticket.
_TICKET = "anchorbeat_ticket"

_clock = Clock()


class Guard(bootsteps.Step):
    """A step of the consumer, and the `Host` of its tracker."""

    # Tests shorten these.
    timings = Timings()

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        self._consumer, self._alerts = consumer, Alerts()
        self._create_handler = consumer.create_task_handler
        consumer.create_task_handler = self._on_connected
        self._apply_async, consumer.pool.apply_async = consumer.pool.apply_async, self._to_pool
        # Celery's own handler of messages, for the present connection.
        self._handle: Any = None
        # What the tracker has decided and the consumer's thread has yet to do.
        self._actions: deque[tuple[Ticket, Action]] = deque()
        self._acting, self._wakeup = Lock(), Wakeup()
        # The tickets that take up a place in the prefetch, and that Celery does not yet know of.
        self._undecided: set[Ticket] = set()
        # Celery's signals give a request's headers, and not its message. A task id would not find
        # the ticket, since a worker may hold one message twice, so the key is our header's `id()`.
        self._by_header: WeakValueDictionary[int, Ticket] = WeakValueDictionary()
        # How many callers are waiting for the pool to take a request.
        self._blocked = 0
        self._problem: InvalidSetting | None = None
        try:
            self._thread = TrackerThread(consumer, self, self.timings)
        except InvalidSetting as error:
            self._problem = error
            return
        self._tracker, self._post = self._thread.tracker, self._thread.post
        signals.task_revoked.connect(self._on_revoked)
        signals.task_retry.connect(self._on_retry)
        signals.worker_shutdown.connect(self._on_shutdown, sender=consumer.controller)

    # From the broker to the tracker.

    def _on_connected(self, *arguments: Any, **options: Any) -> Callable[[Any], Any]:
        """Return the handler of messages. Celery asks for one with each new connection."""
        consumer, is_first = self._consumer, self._handle is None
        self._handle = self._create_handler(*arguments, **options)
        self._undecided.clear()
        if not self._problem:
            self._thread.start() if is_first else self._post(self._tracker.disconnect)
        if consumer.hub:
            consumer.hub.add_reader(self._wakeup.reader.fileno(), self._take_turn)
        # Under `worker_disable_prefetch` Celery replaces this method with one that counts its
        # requests. A message that awaits its verdict is no request yet, but is about to be one.
        qos = getattr(consumer.task_consumer.channel, "qos", None)
        can_consume = getattr(qos, "__dict__", {}).get("can_consume")
        self._is_prefetch_disabled = can_consume is not None
        if qos and can_consume:
            qos.can_consume = lambda: not self._undecided and can_consume()
        return self._on_message

    def _on_message(self, message: Any) -> Any:
        if not message.headers or HEADER not in message.headers:
            return self._handle(message)
        try:
            received = Received(self._consumer, message)
        except Exception as error:
            problem = InvalidTaskError(f"Unreadable message with an {HEADER} header: {error!r}")
            return self._consumer.on_invalid_task(None, message, problem)
        if not header.is_for(received.fields, received.delivery.task_id):
            del message.headers[HEADER]
            return self._handle(message)
        ticket = Ticket(received.delivery, received, received.will_ask, takes_lock(received.task))
        return self._admit_without_store(ticket) if self._problem else self._admit(ticket)

    def _admit(self, ticket: Ticket) -> None:
        consumer, received = self._consumer, ticket.message
        self._undecided.add(ticket)
        # A consumer that has no event loop cannot be woken while it waits for the broker.
        is_stalled = self._tracker.stalled_for > _VERDICT_SECONDS * SECOND
        if not consumer.hub and (not is_stalled or self.is_crowded()):
            received.decided = Event()
        # While the pool has other requests to go on with, this can ride on the next call.
        has_backlog = len(worker_state.reserved_requests) > (consumer.pool.num_processes or 1)
        is_urgent = not (consumer.hub and has_backlog)
        self._post(self._tracker.add, ticket, received.given_back_by, is_urgent=is_urgent)
        if received.decided:
            received.decided.wait(_VERDICT_SECONDS)
            received.decided = None
            self._take_turn()

    def _admit_without_store(self, ticket: Ticket) -> None:
        if isinstance(self._problem, NoStore):
            message = f"Scheduled tasks run here without the check for copies. {self._problem}"
            self._alerts.report("the store", message, logging.WARNING)
            self._hand_over(ticket)
        else:
            message = (
                f"Giving scheduled tasks back, since the store cannot be used. {self._problem}"
            )
            self._alerts.report("the store", message)
            self._consumer.timer.call_after(_KEEP_SECONDS, ticket.message.give_back, (True,))

    # What the tracker asks of its host, from its own thread.

    def act(self, ticket: Ticket, action: Action) -> None:
        if ticket.message.asker and action != "terminate":
            reply(ticket.message.asker, (action, ticket.last_success))
            if action != "drop":  # A drop goes on to the consumer, which logs the reason.
                return
        if action == "terminate" and not self._consumer.hub:
            ticket.message.terminate()  # The consumer may be waiting for the place that this frees.
            return
        self._actions.append((ticket, action))
        if decided := ticket.message.decided:
            decided.set()
        elif len(self._actions) == 1:
            self._wake_consumer()

    def clean_up(self, ticket: Ticket) -> None:
        if ticket.is_skipped:
            ticket.message.store_skip(ticket.verdict)
        if ticket.takes_lock:
            ticket.message.free_lock()

    def describe(self) -> dict[str, Any]:
        consumer, pool = self._consumer.task_consumer, self._consumer.pool
        return {
            "queues": [queue.name for queue in consumer.queues] if consumer else [],
            "can_terminate": pool.terminate_job.__func__ is not BasePool.terminate_job,
            # A full gevent pool, for one, keeps the consumer from reading its connection. Messages
            # that wait there are in no queue and on no record, and yet they are not lost.
            "is_blocked": self._blocked > 0,
        }

    def is_crowded(self) -> bool:
        room = self._consumer.qos.value - len(worker_state.reserved_requests)
        return self._is_prefetch_disabled or len(self._undecided) >= room

    # From the tracker to Celery, in the consumer's thread.

    def _wake_consumer(self) -> None:
        if self._consumer.hub:
            self._wakeup.set()
        elif self._consumer.pool.is_green:
            self._consumer.timer.call_after(0.001, self._take_turn)
        else:
            self._consumer.call_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._wakeup.clear()
        if self._acting.acquire(blocking=False):
            try:
                end = _clock.uptime() + _LONGEST_TURN
                while self._actions and _clock.uptime() < end:
                    self._carry_out(*self._actions.popleft())
            finally:
                self._acting.release()
                # Also after an error: `act` wakes the consumer only for the first of the actions.
                if self._actions:
                    self._wake_consumer()

    def _carry_out(self, ticket: Ticket, action: Action) -> None:
        received = ticket.message
        self._undecided.discard(ticket)
        received.set_aside(action == "set aside")
        if action == "terminate":
            received.terminate()
        elif action == "drop":
            received.drop(ticket.verdict)
        elif action == "give back":
            received.give_back(self._tracker.has_failed)
        elif action == "hand over":
            # A stale message stays with the broker, which delivers it again.
            ending = _ending("queued") if received.is_stale else self._hand_over(ticket)
            if ending:
                self._post(self._tracker.report, ticket.delivery.id, ending)

    def _hand_over(self, ticket: Ticket) -> Ending | None:
        """Let Celery go on with a message. If that is the last to be seen of it, say why."""
        received, message = ticket.message, ticket.message.message
        if ticket.will_ask:
            setattr(message, _TICKET, ticket)
            self._by_header[id(received.fields)] = ticket
        received.label()
        try:
            self._handle(message)
        except Exception as error:
            self._consumer.on_invalid_task(None, message, error)
        if not ticket.will_ask:
            return _ending("untracked")
        if received.request or not message.acknowledged:
            return None
        if received.task is None:
            return _ending(
                "failed", f"NotRegistered: the worker has no task {ticket.delivery.task!r}"
            )
        return _ending("failed", "Celery could not read its message. The worker's log says why")

    # From Celery to its pool, and back.

    def _to_pool(self, target: Any, args: Any = None, *rest: Any, **options: Any) -> Any:
        """Stand in for the pool's `apply_async`. Other tasks go through as they are."""
        request: Any = getattr(options.get("accept_callback"), "__self__", None)
        message = getattr(request, "message", None)
        if ticket := getattr(message, "__dict__", {}).pop(_TICKET, None):
            ticket.message.request = request
            permit = None if self._problem else self._follow_job(ticket, options)
            target, args = execute, (permit, target, *args)
        self._blocked += 1
        try:
            return self._apply_async(target, args, *rest, **options)
        finally:
            self._blocked -= 1

    def _follow_job(self, ticket: Ticket, options: dict[str, Any]) -> Permit:
        """Put our callbacks before Celery's, and return the task's means to ask for its start."""
        options["callback"] = partial(self._on_result, ticket, options["callback"])
        options["error_callback"] = partial(self._on_error, ticket, options["error_callback"])
        pool = self._consumer.pool.options
        limits = [options.get(name) or pool.get(name) for name in ("timeout", "soft_timeout")]
        patience = self._patience(min(filter(None, limits), default=math.inf))
        return self._thread.listener.address, ticket.delivery.id, patience

    def _patience(self, time_limit: float) -> float:
        """Return how many seconds a task may wait in the pool for its permission.

        The wait counts towards the task's time limit. So after a tenth of that limit the task goes
        back to the broker, and gets its full time later. With a store that is always slower than
        that it would never start, so it then waits for a few calls, up to half of its limit.
        """
        few_calls = 3 * min(self._tracker.call_times.copy(), default=0) / SECOND
        wait = max(time_limit / 10, min(few_calls, time_limit / 2), _SHORTEST_PATIENCE_SECONDS)
        return min(wait, _LONGEST_PATIENCE_SECONDS)

    def _on_result(self, ticket: Ticket, callback: Callable[[Any], Any], result: Any) -> Any:
        if not isinstance(result, str):
            self._post(self._tracker.report, ticket.delivery.id, _ending("untracked"))
            return callback(result)
        # The task did not begin, and Celery must not take that for a result.
        request = ticket.message.request
        worker_state.task_ready(request)
        ticket.message.give_back(False) if result == "give back" else request.acknowledge()
        return self._post(self._tracker.report, ticket.delivery.id, _ending("queued"))

    def _on_error(self, ticket: Ticket, callback: Callable[[Any], Any], info: Any) -> None:
        """Celery calls this when a pool process has died, or has been killed for its time limit."""
        task, error = ticket.message.task, getattr(info.exception, "exc", info.exception)
        is_acknowledged = getattr(task, "acks_on_timeout", task.acks_on_failure_or_timeout)
        is_death = isinstance(error, WorkerLostError | Terminated | SystemExit)
        # In these cases Celery leaves the message to the broker, and the run may start again.
        may_return = task.acks_late and (
            task.reject_on_worker_lost
            if is_death
            else isinstance(error, TimeLimitExceeded) and not is_acknowledged
        )
        cause = _ending(
            "interrupted" if is_death or may_return else "failed",
            describe_error(error),
            may_return=bool(may_return),
        )
        try:
            callback(info)  # First, since it may revoke or retry the task, which is then the cause.
        finally:
            self._post(self._tracker.explain, ticket.delivery.id, cause)
            self._post(self._tracker.report, ticket.delivery.id, _ending("untracked"))

    def _on_revoked(self, request: Any, expired: bool, terminated: bool, **_: Any) -> None:
        error = "Terminated" if terminated else ""
        self._explain(request, _ending("expired" if expired else "revoked", error))

    def _on_retry(self, sender: Any, request: Any, einfo: Any, **_: Any) -> None:
        # Celery also sends this, with no error, when it stops a task and leaves it to the broker.
        stopped = _ending("interrupted", may_return=bool(sender.acks_late))
        self._explain(request, _ending("retrying") if einfo else stopped)

    def _explain(self, request: Any, cause: Ending) -> None:
        # On the threads pool, for one, a task's own signals come here too. That task reports its
        # ending by itself, and knows more of it.
        if not is_executing(request.id) and (ticket := self._by_header.get(id(fields_of(request)))):
            self._post(self._tracker.explain, ticket.delivery.id, cause)

    def _on_shutdown(self, **_: Any) -> None:
        # The consumer has stopped, so what it was yet to hand over has certainly not begun.
        for ticket, action in list(self._actions):
            if action == "hand over":
                self._post(self._tracker.report, ticket.delivery.id, _ending("queued"))
        self._thread.close()


def _ending(state: StepState, error: str = "", *, may_return: bool = False) -> Ending:
    return Ending(state, _clock.now(), error, may_return=may_return)

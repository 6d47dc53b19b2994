"""The guard between a worker's consumer and Celery's handling of a task message.

It stands in the main process, before the message becomes a request. So it serves every pool and
task class alike, and a copy is gone before it can touch a result, an event or a callback.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Event, Lock
from typing import Any

from celery import Celery, signals
from celery.exceptions import InvalidTaskError
from celery.utils.imports import symbol_by_name

from anchorbeat.app.stores import open_repository
from anchorbeat.errors import InvalidSetting, NoStore
from anchorbeat.model import header
from anchorbeat.model.alerts import Alerts, logger
from anchorbeat.model.clock import Clock
from anchorbeat.model.header import HEADER
from anchorbeat.runs import Ending, Gate
from anchorbeat.worker import spare_heartbeat
from anchorbeat.worker.execution import add_hooks
from anchorbeat.worker.mailboxes import Doorbell, Mailboxes
from anchorbeat.worker.received import Received
from anchorbeat.worker.requests import Requests
from anchorbeat.worker.store_link import StoreLink
from anchorbeat.worker.ticket import Ticket
from anchorbeat.worker.timings import Timings
from anchorbeat.worker.tracker import Action, Actions, Tracker

# Without an event loop, the consumer waits this long for a verdict before it leaves it to a timer.
_WAIT_SECONDS = 0.05
# The consumer's loop gets a turn after this many microseconds, which matters on the solo pool.
_LONGEST_TURN = 20_000
# How long a worker with faulty settings keeps a message before it gives it back.
_KEEP_SECONDS = 10


class Guard:
    # Tests shorten these.
    timings = Timings()

    def __init__(self, app: Celery, hostname: str) -> None:
        self._clock, self._mailboxes, self._doorbell = Clock(), Mailboxes(), Doorbell()
        self._actions: deque[tuple[Ticket, Action]] = deque()
        self._acting = Lock()
        self._consumer: Any = None
        self._connection: Any = None
        self._requests, self._alerts = Requests(self._clock), Alerts()
        # The last ticket whose verdict the consumer has waited for.
        self._awaited: Ticket | None = None
        # A pool process that is not forked does not share the mailboxes.
        self._is_forked = app.conf.get("worker_pool_start_method", "fork") == "fork"
        self._problem: InvalidSetting | None = None
        self._tracker: Tracker | None = None
        try:
            gate = Gate(open_repository(app), hostname, self._clock)
        except InvalidSetting as error:
            self._problem = error
        else:
            timings, clock = self.timings, self._clock
            store = StoreLink(gate, self._queues, timings, clock)
            self._tracker = Tracker(store, self._mailboxes, self._enqueue, timings, clock)
            spare_heartbeat.start_if_green(app, store, timings.heartbeat)

    def install(self, app: Celery) -> None:
        for task in app.tasks.values():
            # An earlier worker in this process may have guarded it.
            strategy = getattr(task.Strategy, "unguarded", None) or symbol_by_name(task.Strategy)
            add_hooks(task, self._mailboxes)
            task.Strategy = self._around(strategy)
        signals.worker_shutdown.connect(self._on_shutdown)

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
        if tracker is None:
            self._admit_without_store(received)
            return
        if received.given_back_by not in (None, consumer.hostname):
            tracker.store.note_cut_off(str(received.given_back_by))
        ticket = Ticket(received, received.delivery, uptime, is_ungated=not is_gated)
        if consumer.hub:
            if self._connection is not consumer.connection:  # A new connection resets the loop.
                self._connection = consumer.connection
                consumer.hub.add_reader(self._doorbell.descriptor, self._take_turn)
        elif self._is_worth_waiting(tracker.store):
            ticket.decided, self._awaited = Event(), ticket
        tracker.add(ticket)
        if ticket.decided:
            ticket.decided.wait(_WAIT_SECONDS)
            ticket.decided = None
            self._take_turn()

    def _is_worth_waiting(self, store: StoreLink) -> bool:
        last = self._awaited
        is_behind = last and last.stage == "new" and not (last.ask_at or last.ending)
        return not (is_behind or store.is_stalled or store.was_slow)

    def _admit_without_store(self, received: Received) -> None:
        problem = self._problem
        if problem and not isinstance(problem, NoStore):
            message = f"Giving scheduled tasks back, since the store cannot be used. {problem}"
            self._alerts.report("the store", message)
            give_back = partial(received.give_back, is_cut_off=True)
            received.consumer.timer.call_after(_KEEP_SECONDS, give_back)
            return
        if problem:
            logger.warning("Scheduled tasks run here without the check for copies. %s", problem)
            self._problem = None
        with suppress(Exception):  # It has been logged, and the message rejected.
            received.hand_over()

    def _queues(self) -> list[str]:
        consumer = self._consumer.task_consumer
        return [queue.name for queue in consumer.queues] if consumer else []

    def _enqueue(self, actions: Actions) -> None:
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
            self._requests.terminate(ticket)
            return
        if action == "set aside":
            if ticket.stage == "new" and not (ticket.is_set_aside or received.is_stale):
                ticket.is_set_aside = True
                consumer.qos.increment_eventually()
            return
        if ticket.is_set_aside and not received.is_stale:
            consumer.qos.decrement_eventually()
        if received.is_stale:
            pass  # The broker delivers it again.
        elif action in ("start", "untracked"):
            self._requests.hand_over(ticket)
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

    def _on_shutdown(self, **_: Any) -> None:
        if self._tracker:
            self._tracker.close()

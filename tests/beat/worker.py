"""An imitation worker, and one on a list that serves as its queue, with knobs for tests to turn."""

import sys
from collections import deque
from typing import Any, NamedTuple

from anchorbeat.model.clock import Clock
from anchorbeat.model.header import Header
from anchorbeat.model.record import StepState
from anchorbeat.runs.gate import Gate
from anchorbeat.runs.rules import Delivery, Ending
from anchorbeat.store import END_OF_TIME, Repository
from anchorbeat.worker.tracker import Action, Ticket, Timings, Tracker

QUEUE = "celery"
# For a clock that stands still while the worker works: nothing is put off until a later moment.
PROMPT = Timings(ask_again=0, look_for_cancels=0, longest_wait=END_OF_TIME)


class Task(NamedTuple):
    """How a task that has begun is going to end."""

    # By the clock's uptime.
    ends_at: int
    state: StepState = "succeeded"
    error: str = ""


class ImitationWorker:
    """A real worker's tracker, with an imitation of Celery's consumer and pool around it.

    The tests of beat and the simulation both use it. A subclass says where messages come from
    (`fetch`), what their tasks do (`begin`), and where those go that do not start.
    """

    # It runs this many tasks at a time, and prefetches the others.
    concurrency = sys.maxsize

    def __init__(self, gate: Gate, clock: Clock, timings: Timings) -> None:
        self._gate, self._clock = gate, clock
        self.tracker = Tracker(gate, self, clock, timings)
        self.tasks: dict[Ticket, Task] = {}
        # The messages that wait for a place in the pool, and those that have one and ask to start.
        self._prefetched, self._asking = deque[Ticket](), set[Ticket]()

    def work(self) -> None:
        """Do all that can be done at this moment."""
        self._has_news, tracker = True, self.tracker
        while self._has_news:
            # After an outage it looks again, since it may have fetched nothing during it.
            self._has_news = tracker.has_failed
            for ticket, task in list(self.tasks.items()):
                if task.ends_at <= self._clock.uptime():
                    self.end(ticket, self.tasks.pop(ticket))
            while self._prefetched and len(self.tasks) + len(self._asking) < self.concurrency:
                if asking := tracker.ask(self._prefetched.popleft().delivery.id):
                    self._asking.add(asking)
            self.fetch()
            tracker.step()
            tracker.make_room()
            self._has_news &= not tracker.has_failed

    def fetch(self) -> None:
        """Give the tracker a ticket for each message that the worker receives now."""
        raise NotImplementedError

    def begin(self, ticket: Ticket) -> Task:
        raise NotImplementedError

    def end(self, ticket: Ticket, task: Task) -> None:
        ending = Ending(task.state, self._clock.now(), task.error, ticket.started_at)
        self.tracker.report(ticket.delivery.id, ending)

    # What the tracker asks of its host. Subclasses add what "drop" and "give back" mean to them.

    def act(self, ticket: Ticket, action: Action) -> None:
        self._has_news = True
        self._asking.discard(ticket)
        if action == "hand over":
            self._prefetched.append(ticket)
        elif action == "start":
            self.tasks[ticket] = self.begin(ticket)
        elif action == "terminate":
            self.tasks[ticket] = Task(0, "revoked", "Terminated")

    def clean_up(self, ticket: Ticket) -> None:
        """These tasks have neither locks nor results."""

    def describe(self) -> dict[str, Any]:
        return {"queues": [QUEUE]}

    def is_crowded(self) -> bool:
        return False


class Worker(ImitationWorker):
    def __init__(self, store, queue, clock, hostname="worker@host"):
        self._repository, self._queue, self._clock = Repository(store), queue, clock
        self.hostname = hostname
        self.duration = lambda message: 0
        # Returns the error with which a message's task fails, if it does.
        self.error = lambda message: None
        self.on_start = lambda message: None
        self.can_terminate, self.acks_late = True, False
        # It takes no more messages, and is gone once it has finished those that it has.
        self.is_away = False
        # It is busy with other messages, which are ahead in the queue.
        self.is_behind = False
        self.executed = []
        # Message -> what its task was told of the last success.
        self.last_success = {}
        self.kill()

    @property
    def running(self):
        """Message -> the uptime at which it ends."""
        return {ticket.message: task.ends_at for ticket, task in self.tasks.items()}

    def kill(self):
        """A new process takes its place at once."""
        super().__init__(Gate(self._repository, self.hostname, self._clock), self._clock, PROMPT)

    def work(self):
        if self.tracker.tickets or not self.is_away:
            super().work()

    def fetch(self):
        # One at a time, so that each run sees how the one before it went.
        is_ready = not (self.is_away or self.is_behind or self._asking or self.tracker.has_failed)
        if self._queue and is_ready:
            message = self._queue.pop(0)
            self.tracker.add(Ticket(delivery_of(message, self.acks_late), message))

    def begin(self, ticket):
        message = ticket.message
        self.on_start(message)
        self.executed.append(message)
        self.last_success[message] = ticket.last_success
        return Task(self._clock.uptime() + self.duration(message))

    def end(self, ticket, task):
        error = task.state == "succeeded" and self.error(ticket.message)
        super().end(ticket, task._replace(state="failed", error=error) if error else task)

    def act(self, ticket, action):
        if action != "terminate" or self.can_terminate:
            super().act(ticket, action)
        if action == "give back":
            self._queue.append(ticket.message)


def delivery_of(message, acks_late=False):
    header = Header.read(dict(message.header))
    return Delivery(header, "task", message.task_id, QUEUE, acks_late=acks_late)

"""The imitation worker, on a list that serves as its queue, with knobs for tests to turn."""

from anchorbeat.model.header import Header
from anchorbeat.runs import Delivery, Gate
from anchorbeat.store import Repository
from anchorbeat.testing.worker import PROMPT, QUEUE, ImitationWorker, Task
from anchorbeat.worker.tracker import Ticket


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

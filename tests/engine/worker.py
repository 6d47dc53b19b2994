"""A worker with the real decisions, around tasks that only take time."""

from contextlib import suppress
from dataclasses import dataclass

from anchorbeat.admission import Delivery, Ending, Gate
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.header import Header
from anchorbeat.model.members import WORKER_HEARTBEAT
from anchorbeat.repository import Repository


@dataclass
class Task:
    message: object
    delivery: Delivery
    is_held: bool = False
    started_at: int | None = None
    ends_at: int | None = None
    ending: Ending | None = None


class Worker:
    def __init__(self, store, queue, clock, hostname="worker@host"):
        self._repository, self._queue, self._clock = Repository(store), queue, clock
        self.hostname = hostname
        self.duration = lambda message: 0
        # Returns the error with which a message's task fails, if it does.
        self.error = lambda message: None
        self.on_start = lambda message: None
        # It starts this many tasks at a time, and prefetches all others.
        self.concurrency = 10**9
        self.is_away = False
        self.executed, self.skipped = [], []
        # Message -> what its task was told of the last success.
        self.last_success = {}
        self.kill()

    @property
    def running(self):
        """Message -> the uptime at which it ends."""
        return {task.message: task.ends_at for task in self._tasks if task.ends_at is not None}

    @property
    def has_tasks(self):
        return bool(self._tasks)

    def kill(self):
        """A new process takes its place at once."""
        self._gate = Gate(self._repository, self.hostname, self._clock)
        self._tasks, self._heartbeat_at = [], -1

    def work(self):
        if not self.is_away:
            self._tasks += [Task(message, delivery_of(message)) for message in self._queue]
            self._queue.clear()
        with suppress(StoreUnavailable):
            self._end_tasks()
            if self._clock.uptime() >= self._heartbeat_at and (self._tasks or not self.is_away):
                self._gate.heartbeat(["celery"])
                self._heartbeat_at = self._clock.uptime() + WORKER_HEARTBEAT
            self._report()
            for task in [task for task in self._tasks if task.started_at is None]:
                self._admit(task)

    def _admit(self, task):
        starts = len(self.running) < self.concurrency
        if task.is_held and not starts:
            return
        [verdict] = self._gate.exchange(wanted=[(task.delivery, starts)])
        task.is_held = verdict == "start"
        if verdict in ("copy", "overlap"):
            self._tasks.remove(task)
            self.skipped += [task.message] * (verdict == "overlap")
        elif verdict != "wait" and starts:
            message = task.message
            self.on_start(message)
            self.executed.append(message)
            self.last_success[message] = self._gate.last_success(task.delivery)
            task.started_at = self._clock.now()
            task.ends_at = self._clock.uptime() + self.duration(message)
            self._end_tasks()
            self._report()

    def _end_tasks(self):
        for task in self._tasks:
            if task.ends_at is not None and task.ends_at <= self._clock.uptime():
                error = self.error(task.message)
                self._end(task, "failed" if error else "succeeded", error or "")

    def _end(self, task, state, error):
        task.ending, task.ends_at = Ending(state, self._clock.now(), error, task.started_at), None

    def _report(self):
        running = {task.delivery: task for task in self._tasks if task.ends_at is not None}
        for delivery in self._gate.cancelled(list(running)):
            self._end(running[delivery], "revoked", "Terminated")
        if ended := [(task.delivery, task.ending) for task in self._tasks if task.ending]:
            self._gate.exchange(ended)
            self._tasks = [task for task in self._tasks if not task.ending]


def delivery_of(message):
    return Delivery(Header.read(dict(message.header)), "task", message.task_id, "celery")

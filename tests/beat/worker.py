"""A worker with the real decisions, around tasks that only take time."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.header import Header
from anchorbeat.model.members import WORKER_HEARTBEAT
from anchorbeat.runs import Delivery, Ending, Gate
from anchorbeat.store import Repository


@dataclass(eq=False)
class Task:
    message: object
    delivery: Delivery
    is_held: bool = False
    started_at: int | None = None
    ends_at: int | None = None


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
        self.can_terminate, self.acks_late = True, False
        # It takes no more messages, and is gone once it has finished those that it has.
        self.is_away = False
        # It is busy with other messages, which are ahead in the queue.
        self.is_behind = False
        self.executed, self.skipped = [], []
        # Message -> what its task was told of the last success.
        self.last_success = {}
        self.kill()

    @property
    def running(self):
        """Message -> the uptime at which it ends."""
        return {task.message: task.ends_at for task in self._running}

    def kill(self):
        """A new process takes its place at once."""
        self._gate = Gate(self._repository, self.hostname, self._clock)
        self._waiting, self._running, self._unreported = deque(), [], []
        self._heartbeat_at = -1

    def work(self):
        if not (self.is_away or self.is_behind):
            self._waiting += [
                Task(message, delivery_of(message, self.acks_late)) for message in self._queue
            ]
            self._queue.clear()
        with suppress(StoreUnavailable):
            self._end_tasks()
            is_up = self._waiting or self._running or not self.is_away
            if is_up and self._clock.uptime() >= self._heartbeat_at:
                self._gate.heartbeat(["celery"])
                self._heartbeat_at = self._clock.uptime() + WORKER_HEARTBEAT
            self._stop_cancelled()
            self._report()
            for _ in range(len(self._waiting)):
                self._admit_first()

    def _admit_first(self):
        task, starts = self._waiting[0], len(self._running) < self.concurrency
        verdict = "start"
        if starts or not task.is_held:
            [verdict] = self._gate.exchange(wanted=[(task.delivery, starts)])
        self._waiting.popleft()
        task.is_held = verdict == "start"
        if verdict == "overlap":
            self.skipped.append(task.message)
        elif verdict == "wait" or (verdict != "copy" and not starts):
            self._waiting.append(task)
        elif verdict != "copy":
            self._start(task)

    def _start(self, task):
        message = task.message
        self.on_start(message)
        self.executed.append(message)
        self.last_success[message] = self._gate.last_success(task.delivery)
        task.started_at = self._clock.now()
        task.ends_at = self._clock.uptime() + self.duration(message)
        self._running.append(task)
        self._end_tasks()
        self._report()

    def _end_tasks(self):
        for task in [task for task in self._running if task.ends_at <= self._clock.uptime()]:
            error = self.error(task.message)
            self._end(task, "failed" if error else "succeeded", error or "")

    def _stop_cancelled(self):
        running = {task.delivery: task for task in self._running}
        for delivery in self._gate.cancelled(list(running)) if self.can_terminate else ():
            self._end(running[delivery], "revoked", "Terminated")

    def _end(self, task, state, error):
        self._running.remove(task)
        ending = Ending(state, self._clock.now(), error, task.started_at)
        self._unreported.append((task.delivery, ending))

    def _report(self):
        if self._unreported:
            self._gate.exchange(self._unreported)
            self._unreported = []


def delivery_of(message, acks_late=False):
    return Delivery(
        Header.read(dict(message.header)), "task", message.task_id, "celery", 0, acks_late
    )

"""Workers: one with the real decisions, and one that has never heard of anchorbeat."""

from contextlib import suppress
from dataclasses import dataclass

from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.members import WORKER_HEARTBEAT
from anchorbeat.runs import Delivery, Ending, Gate
from anchorbeat.store import Repository
from tests.beat.rig import Crash
from tests.simulation.broker import QUEUE
from tests.simulation.model import FOREVER, SECOND
from tests.simulation.process import Connection, Process

CONCURRENCIES, PREFETCHES = (1, 2, 8), (1, 4, 30)


@dataclass(eq=False)
class Task:
    message: object
    delivery: Delivery
    is_held: bool = False
    # Whether the broker would deliver it again if this worker were gone.
    is_unacknowledged: bool = True
    execution: object = None
    started_at: int | None = None
    ends_at: int = 0


class Worker(Process):
    reports = True

    def __init__(self, world):
        super().__init__(world)
        self._gate = Gate(Repository(Connection(self)), self.label, self)
        self._concurrency, self._prefetch = map(self.rng.choice, (CONCURRENCIES, PREFETCHES))
        self._waiting, self._running, self._unreported = [], [], []
        self._heartbeat_at = self.frozen_until = self.was_silent_at = self.was_mute_at = 0

    @property
    def answers(self):
        return self.world.now >= self.frozen_until

    @property
    def is_idle(self):
        return not (self._waiting or self._running or self._unreported)

    def was_unheard_since(self, instant):
        return max(self.booted, self.was_silent_at) >= instant

    def note_silence(self):
        self._fall_silent(self.world.now)

    def kill(self):
        super().kill()
        self.world.workers.remove(self)
        self.was_mute_at = FOREVER
        self._fall_silent(FOREVER)
        self._disconnect()
        for task in self._running:
            task.execution.state = "interrupted"

    def freeze(self, until):
        self.frozen_until, self.was_mute_at = until, max(until, self.was_mute_at)
        self._fall_silent(until)
        if self.rng.random() < 0.5:
            self._disconnect()

    def stall(self):
        self._fall_silent(FOREVER)
        super().stall()
        if not self.is_dead:
            self.was_silent_at = max(self.world.now, self.frozen_until)

    def hurry(self):
        self.frozen_until = self.cut_off_until = 0
        self._concurrency = self._prefetch = 1000
        for task in self._running:
            task.ends_at = 0

    def work(self):
        if self.is_busy or self.is_dead or not self.answers:
            return
        self.is_busy = True
        with suppress(Crash):
            try:
                self._work()
            except StoreUnavailable:
                self._give_back()
        self.is_busy = False

    def _fall_silent(self, until):
        """Nothing tells a message that it has not yet reported from one that the broker lost."""
        self.was_silent_at = max(until, self.was_silent_at)
        for task in self._waiting:
            self._item(task).was_lost |= not task.is_held

    def _item(self, task):
        return self.world.runs_of(task.message.name).of(task.message)

    def _work(self):
        self._end_tasks()
        if self.uptime() >= self._heartbeat_at:
            self._gate.heartbeat([QUEUE])
            self._heartbeat_at = self.uptime() + WORKER_HEARTBEAT
            running = {task.delivery: task for task in self._running}
            for delivery in self._gate.cancelled(list(running)):
                self._end(running[delivery], "revoked")
        while self._fetch() or self._waiting or self._unreported:
            if not self._exchange():
                break
            self._end_tasks()

    def _fetch(self):
        broker = self.world.broker
        while broker.queue and not broker.is_down and len(self._waiting) < self._prefetch:
            message = broker.queue.pop(0)
            acks_late = self.world.plan_of(message.name).policy.acks_late
            facts = message.header, "task", message.task_id, QUEUE, message.retries, acks_late
            delivery = Delivery(*facts, tag=message.tag, id=str(next(self.world.numbers)))
            self._waiting.append(Task(message, delivery))

    def _exchange(self):
        """Report what has ended and ask about what waits. Return whether anything came of it."""
        world, free = self.world, self._concurrency - len(self._running)
        asked = [(t, n < free) for n, t in enumerate(self._waiting) if n < free or not t.is_held]
        for task, starts in asked:
            world.runs_of(task.message.name).delivered(task.message, self, world.now)
            if starts:
                self._item(task).askers.append((self, world.now))
        ended = [(task.delivery, ending) for task, ending in self._unreported]
        if not (asked or ended):
            return False
        known = {
            task: world.done_of(task.message.name).last_success(
                task.message.planned, task.message.key
            )
            for task, starts in asked
            if starts
        }
        verdicts = self._gate.exchange(ended, [(task.delivery, starts) for task, starts in asked])
        for task, _ in self._unreported:
            if task.execution:
                task.execution.reported(world.now)
        self._unreported = []
        for (task, starts), verdict in zip(asked, verdicts, strict=True):
            if starts and verdict == "start":
                message, told = task.message, self._gate.last_success(task.delivery)
                world.done_of(message.name).started(
                    message.planned, message.key, message.previous, told, known[task]
                )
        for (task, starts), verdict in zip(asked, verdicts, strict=True):
            world.trace(self.label, "start?" if starts else "hold?", verdict, task.message[:5])
            task.is_held = verdict in ("start", "untracked")
            self._waiting.remove(task)
            if task.is_held and starts:
                self._start(task)
            elif task.is_held or verdict == "wait":
                self._waiting.append(task)
            elif verdict == "copy":
                world.seen["dropped copy"] += 1
                self._item(task).was_dropped = True
        return bool(ended) or any(verdict != "wait" for verdict in verdicts)

    def _start(self, task):
        world = self.world
        world.seen["execution"] += 1
        task.execution = world.runs_of(task.message.name).started(task.message, self, world.now)
        task.is_unacknowledged &= task.delivery.acks_late
        seconds = self.rng.choice([0, 0, 0, 5, 25, 50]) if world.danger else 0
        task.started_at, task.ends_at = self.now(), world.now + seconds * SECOND
        self._running.append(task)

    def _end_tasks(self):
        for task in [task for task in self._running if task.ends_at <= self.world.now]:
            states = ["succeeded"] * 6 + ["failed"] + ["retrying"] * (task.message.retries < 2)
            self._end(task, self.rng.choice(states))

    def _end(self, task, state):
        self.world.trace(self.label, state, task.message[:5])
        self._running.remove(task)
        task.execution.state = state
        if state == "retrying":
            self.world.seen["retry"] += 1
            self.world.broker.put(task.message._replace(retries=task.message.retries + 1))
        self._unreported.append((task, Ending(state, self.now(), "", task.started_at)))

    def _give_back(self):
        """Let a worker that can reach the store have them."""
        if self.rng.random() < 0.5:
            for task in self._waiting:
                self.world.trace(self.label, "gives back", task.message[:5])
                self.world.broker.queue += [task.message] * task.is_unacknowledged
                self._item(task).was_lost |= not task.is_unacknowledged
                self._unreported.append((task, Ending("queued", self.now())))
            self._waiting = []

    def _disconnect(self):
        tasks = [task for task in self._running + self._waiting if task.is_unacknowledged]
        for task in tasks:
            task.is_unacknowledged = False
        self.world.broker.take_back([task.message for task in tasks])


class Stranger:
    """It never reports. But it answers through the broker, or else it stores results."""

    reports, was_silent_at, label = False, 0, "stranger"

    def __init__(self, world):
        self._world, self.answers = world, world.rng.random() < 0.5

    def was_unheard_since(self, instant):
        return True

    def work(self):
        world, broker = self._world, self._world.broker
        if broker.queue and world.danger and world.rng.random() < 0.5:
            message = broker.queue.pop(0)
            world.trace(self.label, "runs", message[:5])
            world.seen["unreported execution"] += 1
            world.runs_of(message.name).started(message, self, world.now).state = "succeeded"
            if not self.answers:
                broker.results.add(message.task_id)

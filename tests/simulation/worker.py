"""Workers: one with the real tracker, and one that has never heard of anchorbeat."""

from contextlib import suppress

from anchorbeat.errors import StoreUnavailable
from anchorbeat.runs.gate import Gate
from anchorbeat.runs.rules import Delivery
from anchorbeat.store import Repository
from anchorbeat.worker.tracker import Ticket, Timings
from tests.beat.rig import Crash
from tests.beat.worker import ImitationWorker, Task
from tests.simulation.broker import QUEUE
from tests.simulation.model import FOREVER, SECOND
from tests.simulation.process import Connection, Process

CONCURRENCIES, PREFETCHES = (1, 2, 8), (1, 4, 30)
TASK_SECONDS = 0, 0, 0, 0, 5, 25, 50, 150


class WatchedGate(Gate):
    """Tells the model what a worker asks of the store, and which endings the store has taken."""

    def __init__(self, worker):
        super().__init__(Repository(Connection(worker)), worker.label, worker)
        self._worker, self._world = worker, worker.world

    def exchange(self, ended=(), wanted=()):
        worker, world = self._worker, self._world
        messages = [worker.tracker.tickets[delivery.id].message for delivery, _ in wanted]
        for message, (delivery, starts) in zip(messages, wanted, strict=True):
            world.runs_with(message).asked(message, worker, world.now, starts=starts)
            if starts:
                done = world.done_of(message.name)
                worker.known_success[delivery] = done.last_success(message.planned, message.key)
        verdicts = super().exchange(ended, wanted)
        for delivery, _ in ended:
            if execution := worker.executions.pop(delivery, None):
                execution.reported(world.now)
        for message, (_, starts), verdict in zip(messages, wanted, verdicts, strict=True):
            world.trace(worker.label, "start?" if starts else "hold?", verdict, message[:5])
        return verdicts


class Worker(Process, ImitationWorker):
    reports = True

    def __init__(self, world):
        Process.__init__(self, world)
        # A real worker gets many turns a second. This one gets one with each event in the world.
        ImitationWorker.__init__(self, WatchedGate(self), self, Timings(ask_again=0))
        self.concurrency, self._prefetch = map(self.rng.choice, (CONCURRENCIES, PREFETCHES))
        # By delivery, until the store has their endings.
        self.executions = {}
        # By delivery: the last success that had been reported when it asked to start.
        self.known_success = {}
        # The broker would deliver these again if this worker were gone.
        self._unacknowledged = {}
        self.frozen_until = self.was_silent_at = self.was_mute_at = 0
        self._has_lost_connection = False

    @property
    def answers(self):
        return self.world.now >= self.frozen_until

    def was_unheard_since(self, instant):
        return max(self.booted, self.was_silent_at) >= instant

    def note_silence(self):
        self._fall_silent(self.world.now)

    def kill(self):
        super().kill()
        self.world.workers.remove(self)
        self._stop()

    def shut_down(self):
        """A cold shutdown: its tasks are stopped, and the store is told so if it answers."""
        if not self.is_busy and self.answers:
            self.is_busy = True
            self._stop()
            with suppress(Crash, StoreUnavailable):
                self.tracker.leave()
            if not self.is_dead:
                self.kill()

    def freeze(self, until):
        self.frozen_until, self.was_mute_at = until, max(until, self.was_mute_at)
        self._fall_silent(until)
        if self.rng.random() < 0.5:
            self._disconnect()

    def stall(self):
        self._fall_silent(FOREVER)
        super().stall()
        if self.was_mute_at != FOREVER:
            self.was_silent_at = max(self.world.now, self.frozen_until)

    def hurry(self):
        self.frozen_until = self.cut_off_until = 0
        self.concurrency = self._prefetch = 1000
        self.tasks = {ticket: task._replace(ends_at=0) for ticket, task in self.tasks.items()}

    def work(self):
        if self.is_busy or self.is_dead or not self.answers:
            return
        self.is_busy = True
        with suppress(Crash):
            super().work()
        self.is_busy = False

    def fetch(self):
        if self._has_lost_connection:  # It finds that out only now that it runs again.
            self._has_lost_connection = False
            self.tracker.disconnect()
        broker, tickets = self.world.broker, self.tracker.tickets.values()
        if not broker.queue or broker.is_down:
            return
        # A message that has to wait for another run is set aside, and takes up no room.
        room = self._prefetch - sum(t.state != "running" and t.verdict != "wait" for t in tickets)
        for _ in range(min(room, len(broker.queue))):
            message = broker.queue.pop(0)
            acks_late = self.world.plan_of(message.name).policy.acks_late
            facts = message.header, "task", message.task_id, QUEUE, message.retries, acks_late
            delivery = Delivery(*facts, tag=message.tag, id=str(next(self.world.numbers)))
            self.tracker.add(ticket := Ticket(delivery, message))
            self._unacknowledged[ticket] = message

    def begin(self, ticket):
        world, message = self.world, ticket.message
        world.seen["execution"] += 1
        if not message.request:
            world.by_hand_of(message.name).check_turned_up(message)
        execution = world.runs_with(message).started(message, self, world.now)
        self.executions[ticket.delivery] = execution
        run = message.planned, message.key, message.previous
        world.done_of(message.name).started(
            *run, ticket.last_success, self.known_success[ticket.delivery]
        )
        if not ticket.delivery.acks_late:
            self._unacknowledged.pop(ticket, None)
        seconds = self.rng.choice(TASK_SECONDS) if world.danger else 0
        states = ["succeeded"] * 6 + ["failed"] + ["retrying"] * (message.retries < 2)
        return Task(self.uptime() + seconds * SECOND, self.rng.choice(states))

    def end(self, ticket, task):
        super().end(ticket, task)
        message = ticket.message
        self.world.trace(self.label, task.state, message[:5])
        self.executions[ticket.delivery].state = task.state
        self._unacknowledged.pop(ticket, None)
        if task.state == "retrying":
            self.world.seen["retry"] += 1
            self.world.broker.put(message._replace(retries=message.retries + 1))

    def act(self, ticket, action):
        super().act(ticket, action)
        if action == "drop":
            self._unacknowledged.pop(ticket, None)
            if ticket.verdict == "copy":
                self.world.seen["dropped copy"] += 1
                self._item(ticket).dropped_as.add(ticket.message.name)
        elif action == "give back":
            self.world.seen["message given back"] += 1
            self.world.trace(self.label, "gives back", ticket.message[:5])
            if self._unacknowledged.pop(ticket, None):
                self.world.broker.queue.append(ticket.message)
            else:
                self._item(ticket).was_lost = True

    def _stop(self):
        self.was_mute_at = FOREVER
        self._fall_silent(FOREVER)
        self._disconnect()
        for ticket in self.tasks:
            self.executions[ticket.delivery].state = "interrupted"
        self.tasks.clear()

    def _fall_silent(self, until):
        """Nothing tells a message that it has not yet reported from one that the broker lost."""
        self.was_silent_at = max(until, self.was_silent_at)
        for ticket in self.tracker.tickets.values():
            self._item(ticket).was_lost |= ticket.state == "new"

    def _item(self, ticket):
        return self.world.runs_with(ticket.message).of(ticket.message)

    def _disconnect(self):
        messages, self._unacknowledged = list(self._unacknowledged.values()), {}
        self._has_lost_connection = True
        self.world.broker.take_back(messages)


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

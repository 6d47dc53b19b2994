"""One scheduler process, with fate waiting before each of its calls to the store or the broker."""

from copy import deepcopy
from functools import partial

from anchorbeat.engine.replica import Replica
from anchorbeat.errors import BrokerUnavailable, StoreUnavailable
from anchorbeat.model.clock import Clock
from anchorbeat.model.message import SendError
from tests.engine.rig import NAMESPACE, Crash, Message, entries, new_context
from tests.simulation.apps import recurrence
from tests.simulation.model import SECOND, SKEW


class Process(Clock):
    """To its replica, this is the clock, the store and the publisher."""

    def __init__(self, world, code):
        self._world, self._rng, self.code = world, world.rng, code
        self._skew = self._rng.randint(-SKEW, SKEW) if world.has_skew else 0
        self._booted = world.now
        self._tick_began = world.now
        self.is_busy = False
        world.model.started(code, world.now)
        declared = entries({name: recurrence(spec) for name, spec in code.items()})
        context = new_context(NAMESPACE, _Store(self, world), self, self)
        self.replica = Replica(context, declared, world.schedules)

    def do(self, action):
        """Return what one of the replica's methods does, or None if the process dies in it."""
        self.is_busy, self._tick_began = True, self._world.now
        try:
            return action()
        except Crash:
            self._world.processes.remove(self)
            return None
        finally:
            self.is_busy = False

    def meet_fate(self):
        world, roll = self._world, self._rng.random()
        if roll >= world.danger:
            return
        if roll < world.danger / 3:
            world.seen["crash"] += 1
            raise Crash
        world.stall()

    def now(self):
        return self._world.now + self._skew

    def uptime(self):
        return self._world.now - self._booted

    def connect(self):
        if self._world.now < self._world.broker_down_until:
            raise BrokerUnavailable("refused")

    def prepare(self, entry):
        pass

    def publish(self, messages):
        world, outage, refused, results = self._world, None, set(), []
        for outgoing in messages:
            self.meet_fate()
            name, result = outgoing.entry.name, "celery"
            if outage or world.now < world.broker_down_until:
                result = outage = SendError("outage")
            elif name in self.code and self.code[name].poison:
                result = SendError("invalid")
            elif name in refused or world.now < world.refusing_until.get(name, 0):
                world.seen["refusal"] += 1
                refused.add(name)
                result = SendError("refused")
            else:
                world.model.published(name, outgoing.planned, self._tick_began, world.now)
                world.queue.append(Message.of(outgoing, world.now))
                world.seen["message"] += 1
                if self._rng.random() < world.danger:
                    world.seen["unconfirmed message"] += 1
                    result = outage = SendError("outage")
            results.append(result)
        return results


class _Store:
    def __init__(self, process, world):
        self._process, self._world = process, world

    def __getattr__(self, name):
        call = partial(self._read, getattr(self._world.store, name))
        setattr(self, name, call)
        return call

    def rows(self, table):
        return self.scan(table, limit=1000)

    def commit(self, change):
        return self._write(partial(self._world.store.commit, code=self._process.code), change)

    def swap(self, swaps):
        return self._write(self._world.store.swap, swaps)

    def _read(self, call, *args, **kwargs):
        self._process.meet_fate()
        if self._world.now < self._world.store_down_until:
            raise StoreUnavailable("refused")
        return call(*args, **kwargs)

    def _write(self, call, what):
        world = self._world
        if world.rng.random() >= 2 * world.danger:
            return self._read(call, what)
        if world.rng.random() < 0.5:
            world.seen["unanswered write"] += 1
            self._read(call, what)
        else:
            world.seen["late write"] += 1
            lands_at = world.now + world.rng.randint(0, 15 * SECOND)
            world.late_writes.append((lands_at, partial(call, deepcopy(what))))
        raise StoreUnavailable("no answer")

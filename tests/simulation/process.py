"""What beats and workers share: a clock of their own, and fate waiting before each call."""

from copy import deepcopy
from functools import partial

from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.clock import Clock
from tests.beat.rig import Crash
from tests.simulation.model import SECOND, SKEW


class Process(Clock):
    def __init__(self, world):
        self.world, self.rng, self.booted = world, world.rng, world.now
        self._skew = self.rng.randint(-SKEW, SKEW) if world.has_skew else 0
        self.label = f"{type(self).__name__.lower()}{next(world.numbers)}"
        self.is_busy = self.is_dead = False
        self.cut_off_until = 0
        # When it last began to look for lost runs.
        self.looked_at = 0

    def now(self):
        return self.world.now + self._skew

    def uptime(self):
        return self.world.now - self.booted

    def kill(self):
        self.world.trace(self.label, "dies")
        self.is_dead = True

    def note_silence(self):
        """Called whenever it may have missed a heartbeat."""

    def meet_fate(self):
        world = self.world
        if world.danger and (roll := self.rng.random()) < world.danger and not self.is_dead:
            if roll < world.danger / 3:
                world.seen["crash"] += 1
                self.kill()
            else:
                world.trace(self.label, "stalls")
                self.stall()
                world.trace(self.label, "goes on")
        if self.is_dead:  # Another of its threads may have been the one to die.
            raise Crash

    def stall(self):
        self.world.stall()


class Connection:
    """A process's way to the store."""

    def __init__(self, process):
        self._process, self._world = process, process.world

    def __getattr__(self, name):
        value = getattr(self._world.store, name)
        setattr(self, name, partial(self._call, value) if callable(value) else value)
        return getattr(self, name)

    def apply(self, changes, read):
        world = self._world
        apply = partial(world.store.apply_for, self._process)
        if not changes or world.rng.random() >= 2 * world.danger:
            return self._call(apply, changes, read)
        if world.rng.random() < 0.5:
            world.seen["unanswered write"] += 1
            self._call(apply, changes, read)
        else:
            world.seen["late write"] += 1
            lands_at = world.now + world.rng.randint(0, 15 * SECOND)
            world.late_writes.append((lands_at, partial(apply, deepcopy(changes), {})))
        world.trace(self._process.label, "gets no answer")
        self._process.note_silence()
        raise StoreUnavailable("no answer")

    def _call(self, call, *args, **kwargs):
        process, world = self._process, self._world
        process.meet_fate()
        if world.now < world.store_down_until or world.now < process.cut_off_until:
            process.note_silence()
            raise StoreUnavailable("refused")
        return call(*args, **kwargs)

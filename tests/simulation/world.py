"""One history: a seed decides the app, and everything that happens to it."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache
from random import Random
from unittest.mock import patch

from celery import Celery

from anchorbeat.control import Schedule
from anchorbeat.engine import dispatcher
from anchorbeat.errors import UnknownEntry
from anchorbeat.model.alerts import logger
from anchorbeat.model.clock import Clock
from anchorbeat.stores.memory import MemoryStore
from tests.engine.rig import NAMESPACE, Worker, entries
from tests.simulation import apps
from tests.simulation.model import SECOND, SKEW, Broken, Model
from tests.simulation.process import Process

_EVENTS = 70
_MOST_PROCESSES = 3


def simulate(seed):
    """Raise Broken if a promise is not kept. Return how often each kind of trouble came up."""
    world = World(Random(seed))
    # Small batches end between entries that are due together.
    batch = patch.object(dispatcher, "BATCH", world.rng.choice([2, 3, 8, 2000]))
    with batch, patch.object(logger, "handle"), patch.object(logger, "level", logging.CRITICAL):
        try:
            world.live()
        except Exception as error:
            error.add_note(f"Repeat it with: python -m tests.simulation --seed {seed}")
            raise
    return world.seen


class WatchedStore(MemoryStore):
    def __init__(self, world):
        skew = world.rng.randint(-SKEW, SKEW)
        super().__init__(lambda: world.now + skew)
        self._world = world

    def commit(self, change, code=None):
        if not super().commit(change):
            return False
        model, now = self._world.model, self._world.now
        for key in change.expect.get("schedules", ()):
            if key.startswith("checkpoint:"):
                model.led(key.removeprefix("checkpoint:"), code, now)
        for record in change.append.get("journal", ()):
            model.journalled(record, now)
        return True


class _TrueClock(Clock):
    def __init__(self, world):
        self.now = self.uptime = lambda: world.now


@cache
def _app():
    return Celery(NAMESPACE, set_as_current=False)


class World:
    def __init__(self, rng):
        self.rng, self.now, self.seen = rng, apps.ORIGIN + rng.randint(1, 60) * SECOND, Counter()
        # The chance that something goes wrong at any one call.
        self.danger = rng.choice([0.003, 0.01, 0.03])
        self.has_skew = rng.random() < 0.7
        self._has_mover = rng.random() < 0.2
        self.schedules = ["default", "reports"] if self._has_mover else ["default"]
        self.model = Model(movers={apps.MOVER})
        self.store = WatchedStore(self)
        self.processes, self.queue, self.late_writes = [], [], []
        self.store_down_until = self.broker_down_until = 0
        self.refusing_until = {}
        self._versions = apps.random_versions(rng, with_mover=self._has_mover)
        self._code = self._versions[0]
        self._names = sorted({name for code in self._versions for name in code})
        self._stored, self._editions, self._stalls = {}, 0, 0
        self._worker = Worker(self.store, self.queue, lambda: self.now)
        self._worker.duration = lambda _: rng.choice([0, 0, 0, 5, 25]) * SECOND
        self._worker.on_start = self._on_start
        declared = entries({n: apps.recurrence(s) for c in self._versions for n, s in c.items()})
        self._schedule = Schedule(
            _app(), store=self.store, clock=_TrueClock(self), publisher=None, declared=declared
        )
        self._odds = {
            self._tick: 60,
            self._start: 6,
            self._terminate: 2,
            self._deploy: 3,
            self._edit: 5,
            self._book: 1,
            self._remove: 1,
            self._pause: 2,
            self._resume: 3,
            self._cut_store: 1,
            self._cut_broker: 1,
            self._refuse: 2,
            self._upset_worker: 1,
            self._sleep: 1,
        }

    def live(self):
        self._start()
        self._happen(_EVENTS)
        self._calm_down()
        for message in self._worker.skipped:
            self.model.skipped_by_worker(message.name, message.planned)
        self.model.finished(self._calm_at - SKEW)
        self.seen["execution"] = len(self._worker.executed)

    def stall(self):
        """Let the world go on, from inside one process's call."""
        if self._stalls < 2:
            self.seen["stall"] += 1
            self._stalls += 1
            self._pass(self.rng.choice([0, 1, 6, 6, 20]) * SECOND)
            self._happen(self.rng.randint(1, 6))
            self._stalls -= 1

    def _happen(self, events):
        for event in self.rng.choices(list(self._odds), self._odds.values(), k=events):
            self._pass(self.rng.randint(1, self.rng.choice([1, 1, 3, 12]) * SECOND))
            event()

    def _pass(self, span):
        self.now += span
        if self.late_writes:
            landing = [write for at, write in self.late_writes if at <= self.now]
            self.late_writes = [late for late in self.late_writes if late[0] > self.now]
            for write in landing:
                write()
        self._worker.work()

    def _on_start(self, message):
        # A run that was sent before its entry had overlap control is not followed.
        beside = {(m.name, m.key) for m in self._worker.running if m.overlap != "allow"}
        self.model.executed(message.name, message.planned, message.key, beside)

    def _idle_process(self):
        idle = [process for process in self.processes if not process.is_busy]
        return self.rng.choice(idle) if idle else self._start()

    def _tick(self):
        process = self._idle_process()
        for _ in range(self.rng.randint(1, 6)):
            if process.do(process.replica.tick) != 0:
                break

    def _start(self):
        if sum(not process.is_busy for process in self.processes) >= _MOST_PROCESSES:
            self._terminate()
        self.processes.append(Process(self, self._code))
        return self.processes[-1]

    def _terminate(self):
        process = self._idle_process()
        process.do(process.replica.close)
        with suppress(ValueError):  # It may have crashed on its way out.
            self.processes.remove(process)

    def _deploy(self):
        self.seen["deploy"] += 1
        self._code = self.rng.choice(self._versions)
        self._start()

    def _edit(self):
        """Add a stored entry, or give one a new trigger, or only new arguments."""
        self.seen["edit"] += 1
        name, self._editions = self.rng.choice("pq"), self._editions + 1
        spec = self._stored.get(name)
        if spec is None or self.rng.random() < 0.6:
            spec = spec or apps.random_spec(self.rng, name, in_code=False)
            spec = replace(spec, schedule=self.rng.choice(self.schedules))
            spec = self._stored[name] = apps.retimed(spec, self._editions)
            self.model.added(spec, self.now)
        self._schedule.add(name, _app().signature("task", [self._editions]), apps.recurrence(spec))

    def _book(self):
        self._editions += 1
        spec = apps.random_spec(self.rng, f"once{self._editions}", in_code=False)
        spec = replace(spec, first=self.now + self.rng.randint(1, 40 * SECOND), period=None)
        self.model.added(spec, self.now)
        self._schedule.add(spec.name, "task", apps.recurrence(spec))

    def _remove(self):
        if self._stored:
            name = self.rng.choice(sorted(self._stored))
            del self._stored[name]
            self.model.removed(name, self.now)
            self._schedule.remove(name)

    def _pause(self):
        self.seen["pause"] += 1
        name = self._any_name()
        self.model.paused(name, self.now)
        self._schedule.pause(name)

    def _resume(self):
        for name in (self._any_name(), self._any_name()):
            self.model.resumed(name, self.now)
            with suppress(UnknownEntry):
                self._schedule.resume(name)

    def _any_name(self):
        return self.rng.choice([*self._names, *self._stored])

    def _cut_store(self):
        self.store_down_until = self._a_while()

    def _cut_broker(self):
        self.broker_down_until = self._a_while()

    def _refuse(self):
        self.refusing_until[self._any_name()] = self._a_while()

    def _a_while(self):
        return self.now + self.rng.randint(1, 40) * SECOND

    def _upset_worker(self):
        self._worker.kill()
        self._worker.is_away = not self._worker.is_away and self.rng.random() < 0.5

    def _sleep(self):
        """No scheduler runs for minutes or, rarely, for longer than a rolling deploy may last."""
        is_long = self.rng.random() < 0.1 and not (self._stalls or self._has_mover)
        self._pass((3900 if is_long else self.rng.randint(30, 200)) * SECOND)

    def _calm_down(self):
        """End all trouble, and give one process the time to work off what is owed."""
        self.danger = self.store_down_until = self.broker_down_until = 0
        self.refusing_until.clear()
        self._worker.is_away, self._worker.duration = False, lambda _: 0
        self._calm_at = self.now
        # Whatever a survivor has in memory must not be needed, nor do any harm.
        self.processes[:] = [p for p in self.processes if p.code is self._code][:1]
        process = self._idle_process()
        for span in (31, 31, 1, 1, 15):
            self._pass(span * SECOND)
            self._drain(process)

    def _drain(self, process):
        for _ in range(20_000):
            wait, had_messages = process.do(process.replica.tick), bool(self.queue)
            if wait >= SECOND // 4 and not had_messages and not self._is_retrying(process):
                return
            self._pass(wait)
        raise Broken("the backlog never ends")

    def _is_retrying(self, process):
        """Each run of a poisoned entry is tried a few times, with rests, before it is given up."""
        leader = process.replica.electors["default"].leader
        gap = leader and leader.backlog.gaps.get("bad")
        return gap and gap.entry.trigger.after(gap.after) <= self._calm_at

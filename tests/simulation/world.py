"""One history: a seed decides the app, and everything that happens to it."""

import re
from collections import Counter
from itertools import count

from anchorbeat.settings import app_zone, zones_in_use
from anchorbeat.triggers.instants import to_instant
from tests.beat.rig import entries
from tests.simulation import apps
from tests.simulation.beat import Beat
from tests.simulation.broker import Broker
from tests.simulation.model import SECOND, SKEW, Broken, ByHand, Done, Plan, Runs
from tests.simulation.operator import Operator, app
from tests.simulation.store import WatchedStore
from tests.simulation.worker import Stranger, Worker

_MOST_BEATS = _MOST_WORKERS = 3
# A test that looks for one fault changes these, so that it needs few histories. They are: events,
# by name, that come three times as often, the chances that a call goes wrong, and workers' mishaps.
FAVOURED = ()
DANGERS = [0.002, 0.006, 0.02]
UPSETS = ["dead", "frozen", "cut off"] * 3 + ["stopped"]


class World:
    def __init__(self, rng, *, is_traced=False):
        self.rng, self.now, self.seen = rng, apps.ORIGIN + rng.randint(1, 60) * SECOND, Counter()
        self.numbers, self._is_traced, self.zones = (
            count(),
            is_traced,
            zones_in_use(app_zone(app())),
        )
        # The chance that something goes wrong at any one call.
        self.danger = rng.choice(DANGERS)
        self.has_skew, self.may_roll_back = rng.random() < 0.7, rng.random() < 0.2
        self.schedules = ["default", "reports"] if rng.random() < 0.2 else ["default"]
        self.names_schedules = rng.random() < 0.5
        self.store, self.broker = WatchedStore(self), Broker(self)
        self.beats, self.late_writes, self.store_down_until = [], [], 0
        self.workers = [Worker(self), *[Stranger(self)] * (rng.random() < 0.15)]
        self.plans, self.runs, self.done, self._first_started = {}, {}, {}, {}
        self.by_hand = {}
        codes = apps.random_versions(rng, self.schedules)
        self._versions = [
            (c, entries({n: apps.recurrence(s) for n, s in c.items()})) for c in codes
        ]
        self.version, self._stalls, self._snapshot = self._versions[0], 0, None
        # The schedules that have had no checkpoint since a rollback.
        self._unaware = set()
        self.operator = Operator(self, {n: e for _, v in self._versions for n, e in v.items()})
        self._odds = {
            self._tick: 60,
            self._do_chores: 8,
            self.start_beat: 4,
            self._terminate_beat: 2,
            self._deploy: 3,
            self.operator.edit: 6,
            self.operator.book: 2,
            self.operator.remove: 1,
            self.operator.pause: 2,
            self.operator.resume: 2,
            self.operator.cancel: 1,
            self.operator.hold: 1,
            self.operator.release: 2,
            self._cut_store: 1,
            self._cut_broker: 1,
            self._refuse: 1,
            self.broker.purge: 2,
            self.broker.deliver_again: 3,
            self.start_worker: 4,
            self._upset_worker: 5,
            self._sleep: 1,
            self._roll_back: 6 * self.may_roll_back,
        }
        for event in self._odds:
            self._odds[event] *= 3 if event.__name__.strip("_") in FAVOURED else 1

    def plan_of(self, name):
        return self.plans[apps.original_name(name)]

    def runs_of(self, name):
        return self.runs[apps.original_name(name)]

    def by_hand_of(self, name):
        return self.by_hand[apps.original_name(name)]

    def runs_with(self, message):
        """Return the part of the model that follows a message."""
        return self.by_hand_of(message.name) if message.request else self.runs_of(message.name)

    def done_of(self, name):
        return self.done[apps.original_name(name)]

    def check_what_was_done(self):
        """Ask as a user would, about each entry of which anything has been committed since."""
        for name, done in self.done.items():
            plan = self.plans[name]
            if not (done.has_changed and self.operator.can_name(plan)):
                continue
            # The user's process has the same code as the leader.
            same = (v for code, v in self._versions if code.get(plan.spec.name) == plan.spec)
            schedule = self.operator.with_code(next(same, {}))
            if entry := schedule.get(plan.spec.name):
                done.has_changed = False
                self.seen["look at gaps"] += 1
                gaps = [
                    (to_instant(g.first), to_instant(g.last), g.runs, g.reason, apps.key_of(g.key))
                    for g in schedule.gaps(plan.spec.name)
                ]
                done.check_gaps(gaps)
                why = entry.failure and f"{entry.failure.reason}: {entry.failure.error}"
                others = "delayed", "limit", "error: its start has changed"
                is_other = (why or "").startswith(others)
                done.check_health(entry.health, is_other)

    def new_plan(self, spec, *, is_stored):
        self.trace(spec)
        name = apps.original_name(spec.name)
        plan = self.plans[name] = Plan(name, spec, is_stored=is_stored)
        self.runs[name], self.done[name] = Runs(plan), Done(plan)
        self.by_hand[name] = ByHand(plan, self.runs[name], self.done[name])
        if self.seen["rollback"]:
            plan.blurred_until = max(other.blurred_until for other in self.plans.values())
            self.runs[name].rolled_back(self._snapshot[0])
        return plan

    def led(self, schedule, beat):
        """A leader has written a checkpoint, so its code is what counts for the entries it has."""
        if schedule in self._unaware:
            self.notice_rollback(schedule)
        specs = {apps.original_name(name): spec for name, spec in beat.code.items()}
        for name, plan in self.plans.items():
            spec = specs.get(name)
            if spec and spec.schedule == schedule:
                # In a rolling deploy, newer code may have taken the entry to another schedule. The
                # older leader then goes on without it, and its checkpoints do not move it back.
                has_moved = plan.spec and plan.spec.schedule != schedule
                if has_moved and self.store.schedule_of(plan.spec.name) != schedule:
                    continue
                began = beat.booted if len(plan.orders.editions) > 1 else self._first_started[name]
                self.seen["rename"] += bool(plan.spec) and plan.spec.name != spec.name
                plan.edited(spec, began - SKEW, self.now)
            elif not (spec or plan.is_stored) and plan.spec and plan.spec.schedule == schedule:
                # A new leader takes several checkpoints to compare its code with the store. If it
                # dies before it has come to this entry, the entry has never left.
                if self.store.is_declared(plan.spec.name):
                    continue
                plan.edited(None, self.now, self.now)

    def notice_rollback(self, *schedules):
        """Leaders have written to the store. Any replica may find out later than the others."""
        self._unaware -= set(schedules)
        if self.seen["rollback"] and not self._unaware:
            for plan in self.plans.values():
                plan.noticed_rollback(self.now)

    def end_rollback(self):
        """A schedule that has nothing to do may never have a leader again."""
        if self._unaware:
            self.notice_rollback(*self._unaware)

    def happen(self, events):
        for n, event in enumerate(
            self.rng.choices(list(self._odds), self._odds.values(), k=events)
        ):
            self.pass_time(self.rng.randint(1, self.rng.choice([1, 1, 3, 12, 20]) * SECOND))
            event()
            if n % 4 == 3:  # This is costly, and a wrong answer stays wrong for a while.
                self.check_what_was_done()

    def stall(self):
        """Let the world go on, from inside one process's call."""
        if self._stalls < 2:
            self.seen["stall"] += 1
            self._stalls += 1
            try:
                self.pass_time(self.rng.choice([0, 0, 1, 6, 20]) * SECOND)
                self.happen(self.rng.randint(1, 5))
            except Exception as error:  # The stalled process would take it for its own.
                raise Broken(f"unexpected error: {error!r}") from error
            self._stalls -= 1

    def pass_time(self, span):
        self.now += span
        if self.late_writes:
            landing = [write for at, write in self.late_writes if at <= self.now]
            self.late_writes = [late for late in self.late_writes if late[0] > self.now]
            for write in landing:
                write()
        for worker in self.rng.sample(self.workers, len(self.workers)):
            worker.work()

    def start_beat(self):
        if sum(not beat.is_busy for beat in self.beats) >= _MOST_BEATS:
            self._terminate_beat()
        for spec in self.version[0].values():
            if (name := apps.original_name(spec.name)) not in self.plans:
                self.new_plan(spec, is_stored=False)
                self._first_started[name] = self.now
        self.beats.append(beat := Beat(self, *self.version))
        self.trace(beat.label, "has", [(s.name, s.first, s.period) for s in beat.code.values()])
        return beat

    def start_worker(self):
        if len(self.workers) < _MOST_WORKERS:
            self.workers.append(Worker(self))

    def trace(self, *what):
        """Print what happens, with times in seconds from the origin."""
        if self._is_traced:
            line = " ".join(map(str, [self.now, *what]))
            print(re.sub(r"180\d{13}", lambda m: f"{(int(m[0]) - apps.ORIGIN) / SECOND:g}s", line))

    def trace_change(self, who, change):
        for table, rows in [*change.put.items(), *change.add.items()] if self._is_traced else ():
            if table.name not in ("heartbeats", "queues", "standing_by"):
                self.trace("   ", who, table.name, rows)

    def _idle_beat(self):
        idle = [beat for beat in self.beats if not beat.is_busy]
        return self.rng.choice(idle) if idle else self.start_beat()

    def _tick(self):
        beat = self._idle_beat()
        for _ in range(self.rng.randint(1, 6)):
            if beat.tick() != 0:
                break
        if self.rng.random() < 0.6:
            beat.do_chores()

    def _do_chores(self):
        for beat in self.beats.copy():
            beat.do_chores()

    def _terminate_beat(self):
        self._idle_beat().terminate()

    def _deploy(self):
        self.seen["deploy"] += 1
        self.version = self.rng.choice(self._versions)
        self.start_beat()

    def _cut_store(self):
        self.store_down_until = self._a_while()

    def _cut_broker(self):
        self.broker.down_until = self._a_while()

    def _refuse(self):
        self.broker.refusing_until[self.rng.choice(list(self.plans))] = self._a_while()

    def _a_while(self):
        return self.now + self.rng.randint(1, 60) * SECOND

    def _upset_worker(self):
        if workers := [worker for worker in self.workers if worker.reports]:
            worker = self.rng.choice(workers)
            how = self.rng.choice(UPSETS)
            self.seen[f"{how} worker"] += 1
            self.trace(worker.label, "is", how)
            if how == "dead":
                worker.kill()
            elif how == "stopped":
                worker.shut_down()
            elif how == "frozen":
                worker.freeze(self._a_while())
            else:
                # Often for long enough that beat finds it silent, and asks whether it is dead.
                worker.cut_off_until = self._a_while() + self.rng.choice([0, 90]) * SECOND

    def _sleep(self):
        self.pass_time(self.rng.randint(30, 200) * SECOND)

    def _roll_back(self):
        """The first time, take a snapshot. The second time, go back to it."""
        if self._snapshot is None:
            self.trace("snapshot")
            orders = {name: plan.snapshot() for name, plan in self.plans.items()}
            self._snapshot = self.store.checkpointed_at(self.schedules), self.store.rows(), orders
        elif not self.seen["rollback"]:
            self.seen["rollback"] += 1
            self.trace("rollback")
            taken_at, rows, orders = self._snapshot
            self.store.restore(rows)
            self.late_writes.clear()
            self._unaware = set(self.schedules)
            for name, plan in self.plans.items():
                plan.rolled_back(orders.get(name))
                self.runs[name].rolled_back(taken_at)

"""A history's course: trouble, then calm in which all must come right, then days later."""

import gc
import logging
import time
from collections import Counter
from random import Random
from unittest.mock import patch

from anchorbeat.beat import dispatcher, working_set
from anchorbeat.model.alerts import logger
from anchorbeat.store.tables import RUNS
from anchorbeat.triggers.instants import DAY, MINUTE, to_instant
from tests.simulation import by_hand
from tests.simulation.model import SECOND, SKEW, Broken, require
from tests.simulation.world import World

_EVENTS = 50
# Promise 11: these hold only what is unfinished.
_PASSING_TABLES = {"runs", "given_up", "notes", "inbox"}


def simulate(seed, *, is_traced=False):
    """Raise Broken if a promise is not kept. Return how often each kind of trouble came up."""
    with (
        patch("os.urandom", Random(seed).randbytes),  # Random ids decide the order of some rows.
        patch.object(logger, "isEnabledFor", lambda level: level > logging.CRITICAL),
        # A chore logs what it did not expect, and goes on.
        patch.object(logger, "exception", _raise_again),
    ):
        world = World(Random(seed), is_traced=is_traced)
        try:
            # Small batches and pages end between entries that are due together.
            with (
                patch.object(dispatcher, "BATCH", world.rng.choice([2, 3, 8, 2000])),
                patch.object(working_set, "PAGE", world.rng.choice([1, 2000, 2000])),
            ):
                world.start_beat()
                world.happen(_EVENTS)
                _Calm(world).check()
        except (Broken, Exception) as error:
            error.add_note(f"Repeat it with: python -m tests.simulation --seed {seed} --trace")
            raise
    return +world.seen


def attempt(seed):
    """Return what came up in a history, its problem if it has one, and its CPU time."""
    began = time.process_time()
    try:
        return simulate(seed), None, time.process_time() - began
    except (Broken, Exception) as error:
        return Counter(), f"Seed {seed}: {error!r}", time.process_time() - began


def spare_the_collector():
    """A history makes very many objects, and the imported modules never become garbage."""
    gc.freeze()
    gc.set_threshold(50_000)


def _raise_again(*_, **__):
    raise


class _Calm:
    """All trouble has ended, and one beat has the time to work off what is owed."""

    def __init__(self, world):
        self._world, self._began = world, world.now
        world.trace("calm")
        world.danger = world.store_down_until = world.broker.down_until = 0
        world.broker.refusing_until.clear()
        # Whatever a survivor has in memory must not be needed, nor do any harm.
        survivors = [beat for beat in world.beats if beat.code is world.version[0]][:1]
        for beat in [beat for beat in world.beats if beat not in survivors]:
            beat.kill()
        self._beat = survivors[0] if survivors else world.start_beat()
        if not any(worker.reports for worker in world.workers):
            world.start_worker()
        for worker in world.workers:
            if worker.reports:
                worker.hurry()

    def check(self):
        world, operator = self._world, self._world.operator
        self._pass(16 * SECOND)  # Late writes land, and leases run out.
        world.end_rollback()
        operator.resume()
        operator.release()
        self._recover()
        self._catch_up()
        # The hold below would keep back what has yet to be found missing, and sent again.
        for _ in range(5):
            if any(i.startswith(("resend", "queued")) for i in world.store.indexes(RUNS.table)):
                self._pass(10 * SECOND)
        # Nothing more is sent, so that hours cost no more than seconds.
        operator.schedule.hold()
        for span in (SECOND, 11 * MINUTE, MINUTE):
            if not self._leftovers() - {"given_up"}:
                break
            self._pass(span)
        for name, plan in world.plans.items():
            plan.check_order()
            world.runs[name].check_complete()
            world.done[name].check_windows(world.runs[name].may_have_had_a_rival)
            self._check_history(plan)
        world.check_what_was_done()
        if world.rng.random() < by_hand.SHARE:
            by_hand.close_gaps(world, self._pass)
        # Copies come while what was given up is remembered, and again when it is forgotten.
        world.broker.deliver_again(most=12)
        world.pass_time(SECOND)
        if world.rng.random() < 0.5:
            self._pass(8 * DAY)
        else:
            self._wind_up()
        world.broker.deliver_again(most=12)
        world.pass_time(SECOND)

    def _recover(self):
        """Promise 7: a minute for a dead worker's runs, and two for those that the broker lost."""
        world, began = self._world, self._world.now
        has_stranger = not all(worker.reports for worker in world.workers)
        while True:
            self._pass(10 * SECOND)
            waited = world.now - began
            waiting = {n: found for n, r in world.runs.items() if (found := r.waiting(began))}
            if not waiting or (has_stranger and waited >= MINUTE):
                return
            require(waited < 2 * MINUTE, "left behind", waiting)
            for name in waiting if waited >= MINUTE else ():
                stranded = world.runs[name].waiting(began, only_stranded=True)
                require(not stranded, "left behind by a dead worker", name, stranded)

    def _catch_up(self):
        """Runs may have to wait for one that a dead worker had, or be tried a few times."""
        world = self._world
        for plan in world.plans.values():
            oldest, since = None, world.now
            while owed := next(plan.missing(self._began - SKEW), None):
                # Earlier runs, which the model does not insist on, may be worked off first.
                front = owed, plan.skips_before(owed)
                oldest, since = front, since if front == oldest else world.now
                require(world.now - since < 12 * MINUTE, "vanished", plan.name, owed)
                self._pass(min(SECOND + world.now - since, MINUTE))

    def _wind_up(self):
        """Promise 11: with every entry gone, the store soon has nothing left of their runs."""
        world = self._world
        world.operator.remove_all()
        self._beat.terminate()
        world.version = {}, {}
        self._beat = world.start_beat()
        self._pass(SECOND)
        world.operator.schedule.release()
        for _ in range(5):  # What is given up only now is remembered for a week too.
            self._pass(8 * DAY)
            if not self._leftovers():
                return
        raise Broken(f"the store keeps finished runs: {self._leftovers()}")

    def _check_history(self, plan):
        """What a user reads is what the workers did."""
        runs = self._world.runs[plan.name]
        for outcome in self._world.operator.schedule.history(plan.spec.name) if plan.spec else ():
            planned = to_instant(outcome.last)
            if outcome.kind == "sent" and (truth := runs.known_state(planned)):
                require(outcome.state == truth, f"history lacks {truth}", plan.name, planned)

    def _leftovers(self):
        return self._world.store.rows().keys() & _PASSING_TABLES

    def _pass(self, span):
        """Let time pass, and then let beat work until it has nothing to do but wait."""
        world, beat = self._world, self._beat
        world.pass_time(span)
        busy_at = world.now
        for _ in range(2000):
            wait, had_messages = beat.tick(), bool(world.broker.queue)
            # Workers take a message within moments. Without that, beat's chores would find the
            # queue full whenever they come right after a tick, and never see it empty.
            world.pass_time(0)
            beat.do_chores()
            if not wait or had_messages or world.broker.queue:
                busy_at = world.now
            # Each entry that waits for its previous run looks four times a second. If two do so at
            # different moments, beat never rests for that long, although it has nothing to send.
            elif wait >= SECOND // 4 or world.now - busy_at >= 5 * SECOND:
                return
            world.pass_time(wait)
        raise Broken("the backlog never ends")

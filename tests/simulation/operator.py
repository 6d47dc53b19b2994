"""What people do to a schedule, through `Schedule`. The model is told of each thing."""

from dataclasses import replace
from functools import cache

from celery import Celery

from anchorbeat.control import Schedule
from anchorbeat.model.clock import Clock
from anchorbeat.triggers.instants import to_datetime
from tests.beat.rig import NAMESPACE
from tests.simulation import apps
from tests.simulation.model import FOREVER, SECOND, Spec


@cache
def app():
    return Celery(NAMESPACE, set_as_current=False)


class Operator(Clock):
    def __init__(self, world, declared):
        self._world, self._rng = world, world.rng
        self.now = self.uptime = lambda: world.now
        self.schedule, self._one_offs = self.with_code(declared), []

    def with_code(self, declared, **more):
        return Schedule(app(), store=self._world.store, clock=self, declared=declared, **more)

    def edit(self):
        """Add a stored entry, or give one a new trigger, schedule or arguments."""
        world, rng, name = self._world, self._rng, self._rng.choice("ppq")
        plan = world.plans.get(name) or self._new(apps.random_spec(rng, name, in_code=False))
        spec = replace(plan.spec or plan.policy, schedule=rng.choice(world.schedules))
        spec = apps.retimed(rng, spec) if rng.random() < 0.7 else spec
        self._note("edit", name, spec.first, spec.period, spec.schedule)
        plan.edited(spec, world.now, world.now)
        self.schedule.add(
            name, app().signature("task", [next(world.numbers)]), apps.recurrence(spec)
        )

    def book(self):
        """Add a one-off, whose time may have passed, or save an earlier one again."""
        world, rng = self._world, self._rng
        if self._one_offs and rng.random() < 0.4 and not world.may_roll_back:
            spec = rng.choice(self._one_offs)
            if world.plans[spec.name].cancels:
                return
        else:
            at = world.now + rng.randint(-20 * SECOND, 40 * SECOND)
            spec = Spec(f"once{next(world.numbers)}", at, None, acks_late=rng.random() < 0.3)
            self._new(spec).edited(spec, world.now, world.now)
            self._one_offs.append(spec)
        self._note("one-off", spec.name, spec.first)
        self.schedule.add(spec.name, "task", apps.recurrence(spec))

    def remove(self):
        self._remove(self._world.plans.get(self._rng.choice("pq")))

    def remove_all(self):
        for plan in self._world.plans.values():
            self._remove(plan)

    def _remove(self, plan):
        if plan and plan.spec and plan.is_stored:
            self._note("removal", plan.name)
            plan.edited(None, self.now(), self.now())
            self._end(plan.orders.pauses)
            self.schedule.remove(plan.name)

    def pause(self):
        plan, until = self._any_plan(), self._maybe_until()
        if plan and not self._is_in_force(plan.orders.pauses):
            self._note("pause", plan.spec.name, until)
            plan.orders.pauses.append([self.now(), until])
            self.schedule.pause(plan.spec.name, until=_moment(until))

    def resume(self):
        for plan in self._world.plans.values():
            if self._is_in_force(plan.orders.pauses) and self.can_name(plan):
                self._note("resume", plan.spec.name)
                self._end(plan.orders.pauses)
                self.schedule.resume(plan.spec.name)

    def cancel(self):
        if plan := self._any_plan():
            self._note("cancel", plan.spec.name)
            # A one-off is cancelled only once it is owed.
            plan.cancels.append(self.now())
            self.schedule.cancel(plan.spec.name)

    def hold(self):
        plan, until = self._any_plan(), self._maybe_until()
        if plan and not self._is_in_force(plan.orders.holds) and plan.policy.period:
            self._note("hold", plan.name, until)
            plan.orders.holds.append([self.now(), until])
            self.schedule.hold(plan.name, until=_moment(until))

    def release(self):
        for plan in self._world.plans.values():
            if self._is_in_force(plan.orders.holds):
                self._note("release", plan.name)
                self._end(plan.orders.holds)
                self.schedule.release(plan.name)

    def _new(self, spec):
        return self._world.new_plan(spec, is_stored=True)

    def _any_plan(self):
        plans = [plan for plan in self._world.plans.values() if self.can_name(plan)]
        return self._rng.choice(plans) if plans else None

    def can_name(self, plan):
        """A one-off that has had its run is gone, and a rename may be under way."""
        if plan.spec is None or plan.policy.period is None:
            return plan.spec and self.schedule.get(plan.name) is not None
        names = (name for beat in self._world.beats for name in beat.code)
        return all(n == plan.spec.name for n in names if apps.original_name(n) == plan.name)

    def _maybe_until(self):
        return self._rng.choice([FOREVER, self.now() + self._rng.randint(1, 60) * SECOND])

    def _is_in_force(self, spans):
        return any(ended > self.now() for _, ended in spans)

    def _end(self, spans):
        for span in spans:
            span[1] = min(span[1], self.now())

    def _note(self, what, *details):
        self._world.seen[what] += 1
        self._world.trace("operator", what, *details)


def _moment(until):
    return None if until == FOREVER else to_datetime(until)

"""After the trouble, a person closes an entry's gaps with `backfill` and `repair`.

Meanwhile tasks still fail, the broker may not confirm a message, and old messages turn up.
"""

from contextlib import suppress

from anchorbeat.errors import BrokerUnavailable
from anchorbeat.model.message import SendError
from anchorbeat.triggers.instants import to_datetime
from tests.simulation import apps
from tests.simulation.broker import QUEUE, Message
from tests.simulation.model import SECOND, SKEW, Broken

# The share of histories that have this, and of its messages that the broker does not confirm.
SHARE, _UNCONFIRMED = 0.4, 0.05
_MOST_REPAIRS = 20


def close_gaps(world, let_pass):
    """`let_pass(span)` lets beat and the workers do what there is to do."""
    plans = [plan for plan in world.plans.values() if _is_suitable(world, plan)]
    if plans:
        _Mender(world, world.rng.choice(plans), let_pass).mend()


def _is_suitable(world, plan):
    """Whether the entry can be sent, and the model knows for certain what it has done."""
    return (
        plan.spec
        and plan.sent
        and plan.policy.period
        and not (plan.policy.poison or plan.blurred_until or plan.was_removed(0))
        and world.operator.can_name(plan)
    )


class _Mender:
    """To its `Schedule`, this is the publisher."""

    def __init__(self, world, plan, let_pass):
        self._world, self._plan, self._let_pass = world, plan, let_pass
        self._model = world.by_hand[plan.name]
        self._schedule = world.operator.with_code(world.version[1], publisher=self)
        # Later runs are still owed, and are beat's to send.
        self._until = min(max(plan.sent), world.now - SKEW)

    def mend(self):
        for call in self._world.rng.choice([["repair", "backfill"], ["backfill"], []]):
            self._make(call)
        for _ in range(_MOST_REPAIRS):
            if self._make("repair") == 0:
                return self._world.check_what_was_done()
        raise Broken(f"repair never runs out of work: {self._plan.name!r}")

    def _make(self, call):
        """Return how many runs were sent, or None if the call broke off."""
        world, sent = self._world, None
        world.trace("operator", call, self._plan.spec.name, self._until)
        self._call, span = call, map(to_datetime, (apps.ORIGIN, self._until))
        self._model.call_began(call, self._until)
        with suppress(BrokerUnavailable):
            send = getattr(self._schedule, call)
            sent = send(self._plan.spec.name, *span, sleep=self._wait).sent
            self._model.call_returned()
        self._wait()
        return sent

    def _wait(self, _=None):
        self._world.broker.deliver_again(most=1)
        self._let_pass(SECOND)

    def connect(self):
        pass

    def publish(self, messages, store, now):
        world, results = self._world, []
        for outgoing in messages:
            message = Message.of(outgoing, store, now, str(next(world.numbers)))
            world.trace("operator sends", message[:6])
            world.broker.put(message)
            if world.rng.random() < _UNCONFIRMED:
                return results + [SendError("outage")] * (len(messages) - len(results))
            world.seen[f"{self._call} message"] += 1
            self._model.published(message)
            results.append(QUEUE)
        return results

"""One scheduler process. Its chores run between and inside its ticks, as their threads would."""

from contextlib import suppress

from anchorbeat.beat.context import Context, Signals
from anchorbeat.beat.replica import Replica
from anchorbeat.model.message import SendError
from anchorbeat.store import Repository
from anchorbeat.store.tables import QUEUES
from anchorbeat.triggers.instants import to_instant
from tests.beat.rig import NAMESPACE, Crash, read_entry
from tests.simulation.broker import QUEUE, Message
from tests.simulation.model import SECOND
from tests.simulation.process import Connection, Process


class Beat(Process, Signals):
    """To its replica, this is the clock, the inspector and the receiver of signals."""

    def __init__(self, world, code, declared):
        super().__init__(world)
        self.code, self._chores, declared = code, [], dict(declared)  # A leader may change it.
        self._publisher, self._resender = _Publisher(self), _Publisher(self, resends=True)
        wiring = NAMESPACE, Repository(Connection(self)), self._publisher, declared, read_entry
        context = Context(*wiring, world.zones, self, self, self._resender, signals=self)
        context.offload = self._offload
        self.replica = Replica(context, world.schedules if world.names_schedules else None)

    @property
    def tick_began(self):
        return self._publisher.began

    def kill(self):
        super().kill()
        self.world.beats.remove(self)

    def tick(self):
        """Return the time until there is more to do, or None if the process has died."""
        self.world.now += 10  # No two ticks read the same time.
        self.is_busy, self._publisher.began = True, self.world.now
        try:
            return self.replica.tick()
        except Crash:
            return None
        finally:
            self.is_busy = False

    def do_chores(self):
        while self._chores and not self.is_dead:
            job, done, is_recovery = self._chores.pop(self.rng.randrange(len(self._chores)))
            if is_recovery:
                self._resender.began = self.looked_at = self.world.now
            with suppress(Crash):
                list(job)
            done.append(True)
        with suppress(Crash):
            self.replica.chores.start_those_due(is_busy=False)  # It sees that they have ended.

    def terminate(self):
        self.is_busy = True
        with suppress(Crash):
            self.replica.close()
            if not self.is_dead:
                self.kill()

    def survey(self, queues):
        self.meet_fate()
        world, lately = self.world, self._resender.began - 30 * SECOND
        is_new = Repository(world.store).get(QUEUES, QUEUE) is None
        if is_new or any(w.answers and w.was_unheard_since(lately) for w in world.workers):
            for runs in world.runs.values():
                runs.doubted(world.now)
        return world.broker.survey()

    def with_results(self, task_ids):
        self.meet_fate()
        return self.world.broker.results.intersection(task_ids)

    def redeliver(self, tags):
        self.meet_fate()
        self.world.broker.redeliver(tags)

    def is_heard(self, signal):
        return signal == "run_finished"

    def send(self, signal, sender, **arguments):
        if signal == "run_finished":
            planned, state = to_instant(arguments["run"].scheduled_at), arguments["state"]
            self.world.trace(self.label, "signals", sender, planned, state)
            self.world.seen[f"{state} run"] += 1
            self.world.runs_of(sender).finished(planned, state)

    def _offload(self, values, kind):
        if work := getattr(kind, "work", None):  # A chore, rather than user code.
            self._chores.append((values, done := [], work == self.replica.chores.recover))
            while not done:
                yield None
        else:
            yield from values


class _Publisher:
    def __init__(self, beat, *, resends=False):
        self._beat, self._world, self._resends = beat, beat.world, resends
        # When the tick or the chore began that is using it.
        self.began = 0

    def connect(self):
        self._world.broker.connect()

    def prepare(self, entry):
        pass

    def publish(self, messages, store, now):
        world, outage, refused, results = self._world, None, set(), []
        for outgoing in messages:
            self._beat.meet_fate()
            name, result = outgoing.entry.name, QUEUE
            if outage or world.broker.is_down:
                result = outage = SendError("outage")
            elif world.plan_of(name).policy.poison:
                result = SendError("invalid")
            elif name in refused or world.now < world.broker.refusing_until.get(name, 0):
                world.seen["refusal"] += 1
                refused.add(name)
                result = SendError("refused")
            else:
                self._put(Message.of(outgoing, store, now, str(next(world.numbers))))
                if world.rng.random() < world.danger:
                    world.seen["unconfirmed message"] += 1
                    result = outage = SendError("outage")
            results.append(result)
        return results

    def _put(self, message):
        world = self._world
        world.trace(self._beat.label, "resends" if self._resends else "sends", message[:6])
        world.seen["resend" if self._resends else "message"] += 1
        if self._resends:
            # The broker's own duplicates share a token, and are not the scheduler's doing.
            copies = len({each.token for each in world.broker.queue if each[:3] == message[:3]})
            world.runs_of(message.name).resent(message, self.began, copies)
        else:
            world.plan_of(message.name).published(message.planned, self.began, world.now)
            world.runs_of(message.name).of(message).sent_as.add(message.name)
        world.broker.put(message)

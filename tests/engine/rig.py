"""Real replicas on a clock that the test moves, with a broker and a worker that only pretend."""

from collections import Counter
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

from anchorbeat.admission import Delivery, Gate
from anchorbeat.engine.replica import Replica
from anchorbeat.errors import BrokerUnavailable, StoreUnavailable
from anchorbeat.integration.declare import make_entry
from anchorbeat.integration.runtime import engine_context
from anchorbeat.integration.stores import open_repository
from anchorbeat.model.clock import Clock
from anchorbeat.model.header import Header
from anchorbeat.model.message import SendError
from anchorbeat.model.outcome import SKIPS
from anchorbeat.repository import journal
from anchorbeat.stores.memory import MemoryStore
from anchorbeat.triggers.instants import SECOND, to_datetime, to_instant

NAMESPACE = "shop"
_tokens = count()


def instant(text):
    """Read a UTC time. Without a date it is on Monday 2 March 2026."""
    text = text if "-" in text else f"2026-03-02 {text}"
    return to_instant(datetime.fromisoformat(text).replace(tzinfo=UTC))


def instants(*texts):
    return [instant(text) for text in texts]


def entries(recurrences):
    return {name: make_entry(name, "task", value, UTC) for name, value in recurrences.items()}


class Message(NamedTuple):
    name: str
    planned: int
    key: str | None
    task_id: str
    token: str
    overlap: str
    args: tuple
    sent_at: int

    @classmethod
    def of(cls, outgoing, now):
        entry, task_id, token = outgoing.entry, outgoing.task_id(NAMESPACE), str(next(_tokens))
        args = entry.args + (outgoing.item.args if outgoing.item else ())
        policy = entry.policy
        return cls(
            entry.name, outgoing.planned, outgoing.key, task_id, token, policy.overlap, args, now
        )


class Crash(BaseException):
    """The process is killed: nothing catches this."""


class HandClock(Clock):
    def __init__(self, now):
        self.wall, self.elapsed = now, 0

    def now(self):
        return self.wall

    def uptime(self):
        return self.elapsed

    def advance(self, span):
        self.wall += span
        self.elapsed += span


class Broker:
    def __init__(self, clock):
        self.clock = clock
        self.sent, self.queue = [], []
        self.is_down = False
        # Entry name -> what happens to its messages.
        self.errors = {}
        self.attempts = Counter()
        self.largest_batch = 0
        self.after_each = lambda message: None

    def connect(self):
        if self.is_down:
            raise BrokerUnavailable("Connection refused")

    def prepare(self, entry):
        pass

    def publish(self, messages):
        self.largest_batch = max(self.largest_batch, len(messages))
        return [self._publish(outgoing) for outgoing in messages]

    def _publish(self, outgoing):
        self.attempts[outgoing.entry.name] += 1
        outage = SendError("outage", "Connection reset") if self.is_down else None
        if error := outage or self.errors.get(outgoing.entry.name):
            return error
        message = Message.of(outgoing, self.clock.now())
        self.sent.append(message)
        self.queue.append(message)
        self.after_each(message)
        return "celery"


class Worker:
    """A real worker's decisions, around tasks that only take time."""

    def __init__(self, store, queue, uptime):
        self._gate, self._queue, self._uptime = Gate(repository_of(store), store), queue, uptime
        self.duration = lambda message: 0
        self.on_start = lambda message: None
        self.is_away = False
        self.executed, self.skipped = [], []
        # Message -> when it ends.
        self.running = {}
        self._deliveries = {}

    def work(self):
        for message in list(self.running):
            self._tend(message)
        if not self.is_away:
            self._queue[:] = [message for message in self._queue if not self._receive(message)]

    def kill(self):
        self.running.clear()

    def _receive(self, message):
        """Return whether the message leaves the queue."""
        header = Header(message.name, message.key, message.token, message.planned, message.overlap)
        verdict = self._gate.admit(delivery := Delivery(message.task_id, header))
        if verdict == "overlap":
            self.skipped.append(message)
        elif verdict == "start":
            self.on_start(message)
            self.executed.append(message)
            self.running[message] = self._uptime() + self.duration(message)
            self._deliveries[message] = delivery
            self._tend(message)
        return verdict != "wait"

    def _tend(self, message):
        delivery = self._deliveries[message]
        if self.running[message] <= self._uptime():
            del self.running[message], self._deliveries[message]
            delivery.ending = "success"
        self._gate.report([delivery])


def repository_of(store):
    return open_repository(None, store)


def new_context(namespace, store, publisher, clock, **rest):
    return engine_context(namespace, repository_of(store), publisher, UTC, clock=clock, **rest)


class Connection:
    """A way to the store that counts its calls, and can be cut."""

    def __init__(self, store):
        self.store, self.calls, self.is_down = store, Counter(), False

    def __getattr__(self, name):
        if self.is_down:
            raise StoreUnavailable("Connection refused")
        self.calls[name] += 1
        return getattr(self.store, name)


class Rig:
    def __init__(self, start):
        self.clock = HandClock(instant(start))
        self.store = MemoryStore(self.clock.now)
        self.connection = Connection(self.store)
        self.broker = Broker(self.clock)
        self.worker = Worker(self.store, self.broker.queue, self.clock.uptime)
        self.replicas = []

    def spawn(self, recurrences, served=None, **context):
        """Return a replica that has not ticked, and that the rig leaves alone."""
        context = {"clock": self.clock, **context}
        context = new_context(NAMESPACE, self.connection, self.broker, **context)
        return Replica(context, entries(recurrences), served)

    def start(self, recurrences, served=None, **context):
        self.replicas.append(replica := self.spawn(recurrences, served, **context))
        self.settle()
        return replica

    def stop(self, replica):
        self.replicas.remove(replica)
        replica.close()

    def restart(self, recurrences, at=None):
        """Stop every replica, stay down until a time, and start a new one."""
        for replica in self.replicas.copy():
            self.stop(replica)
        if at:
            self.skip_to(at)
        return self.start(recurrences)

    def skip_to(self, time):
        """Let time pass without a tick."""
        self.clock.advance(instant(time) - self.clock.now())

    def run_until(self, time):
        end = instant(time)
        self.settle()
        while self.clock.now() < end:
            self.clock.advance(min([end - self.clock.now(), *self._waits()]))
            self.settle()

    def settle(self):
        """Tick until nothing is due. Leaders go first, as they would have renewed all along."""
        self.worker.work()
        for replica in sorted(self.replicas, key=lambda replica: not leads(replica)):
            try:
                while replica.tick() == 0:
                    self.worker.work()
            except Crash:
                self.replicas.remove(replica)
        self.worker.work()

    def sent(self, name):
        return [message.planned for message in self.broker.sent if message.name == name]

    def executed(self, name):
        return [message.planned for message in self.worker.executed if message.name == name]

    def history(self, name):
        return journal.history_of(repository_of(self.store), name)[::-1]

    def skips(self, name):
        return [(o.kind, o.first, o.last, o.runs) for o in self.history(name) if o.kind in SKIPS]

    def _waits(self):
        yield from (end - self.clock.uptime() for end in self.worker.running.values())
        for replica in self.replicas:
            if replica.context.alerts.current.keys() & {"the store", "the broker"}:
                yield SECOND // 2
                continue
            for elector in replica.electors.values():
                if elector.leader is None:
                    yield SECOND
                    continue
                if (due := elector.leader.timetable.next_due()) is not None:
                    yield max(due - replica.context.clock.now(), 1)
                if wait := elector.leader.backlog.wait():
                    yield wait


def leads(replica):
    return any(elector.lease.is_held for elector in replica.electors.values())


def events(caplog, event):
    return [record for record in caplog.records if getattr(record, "event", None) == event]


def clock_times(planned):
    return [f"{to_datetime(one):%H:%M}" for one in planned]

"""Real replicas on a clock that the test moves, with a broker and a worker that only pretend."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from typing import NamedTuple

from anchorbeat.beat.context import Context, Signals
from anchorbeat.beat.replica import Replica
from anchorbeat.declare import make_entry
from anchorbeat.declare.stored import load_entry
from anchorbeat.errors import BrokerUnavailable, StoreUnavailable
from anchorbeat.model import header
from anchorbeat.model.clock import Clock
from anchorbeat.model.coordination import Survey
from anchorbeat.model.health import failures
from anchorbeat.model.message import SendError
from anchorbeat.store import Repository, runs
from anchorbeat.store.drivers.base import Change, Table
from anchorbeat.store.drivers.memory import MemoryStore
from anchorbeat.store.tables import DEADLINES, LEDGERS, PROGRESS, RUNS, index
from anchorbeat.triggers.instants import HOUR, SECOND, to_datetime, to_instant
from tests.beat.operator import Operator
from tests.beat.worker import Worker

NAMESPACE = "shop"
_tokens = count()


def instant(text):
    """Read a UTC time. Without a date it is on Monday 2 March 2026."""
    text = text if "-" in text else f"2026-03-02 {text}"
    return to_instant(datetime.fromisoformat(text).replace(tzinfo=UTC))


def instants(*texts):
    return [instant(text) for text in texts]


def entry_of(name, value):
    """The value is a recurrence, or the pair that `with_policy` makes of one."""
    recurrence, policy = value if type(value) is tuple else (value, {})
    entry = make_entry(name, "task", recurrence, UTC)
    return replace(entry, policy=replace(entry.policy, **policy)) if policy else entry


def with_policy(recurrence, **policy):
    return recurrence, policy


def entries(recurrences):
    return {name: entry_of(name, value) for name, value in recurrences.items()}


def read_entry(name, text):
    return load_entry(name, text, UTC)


class Message(NamedTuple):
    name: str
    planned: int
    key: str | None
    task_id: str
    token: str
    overlap: str
    args: tuple
    sent_at: int
    previous: int | None
    header: tuple

    @classmethod
    def of(cls, message, store, now):
        entry, task_id, token = message.entry, message.task_id(NAMESPACE), str(next(_tokens))
        args = entry.args + (message.item.args if message.item else ())
        fields = header.shared_fields(message, store, now)
        fields |= header.own_fields(message, task_id, token)
        previous = message.run.previous_at
        return cls(
            *(entry.name, message.planned, message.item_key, task_id, token, entry.policy.overlap),
            *(args, now, previous and to_instant(previous), tuple(fields.items())),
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
        self.setbacks = {}
        self.attempts = Counter()
        self.largest_batch = 0
        self.after_each = lambda message: None

    def connect(self):
        if self.is_down:
            raise BrokerUnavailable("Connection refused")

    def prepare(self, entry):
        pass

    def publish(self, messages, store, now):
        self.largest_batch = max(self.largest_batch, len(messages))
        results = []
        for outgoing in messages:
            self.attempts[outgoing.entry.name] += 1
            outage = SendError("outage", "Connection reset") if self.is_down else None
            results.append(outage or self.setbacks.get(outgoing.entry.name) or "celery")
            if results[-1] == "celery":
                message = Message.of(outgoing, store, now)
                self.sent.append(message)
                self.queue.append(message)
                self.after_each(message)
        return results


class Inspector:
    def __init__(self, broker, workers):
        self._broker, self._workers = broker, workers
        # Names of workers that answer and do not report, and the task ids that have results.
        self.strangers, self.results = set(), set()
        self.has_remote_control, self.redelivered = True, []

    def survey(self, queues):
        self._broker.connect()
        names = [worker.hostname for worker in self._workers if not worker.is_away]
        empty = frozenset(() if self._broker.queue else queues)
        if not self.has_remote_control:
            return Survey(empty, [], has_asked=False)
        return Survey(empty, [(name, ["celery"]) for name in [*names, *self.strangers]])

    def redeliver(self, tags):
        self.redelivered += tags

    def with_results(self, task_ids):
        return self.results.intersection(task_ids)


class Connection:
    """A way to the store that counts its calls, and can be cut."""

    def __init__(self, store):
        self.store, self.calls, self.is_down = store, Counter(), False

    def __getattr__(self, name):
        """Make a method when it is first used. A failed lookup costs more than most calls."""

        def call(*arguments, **keywords):
            if self.is_down:
                raise StoreUnavailable("Connection refused")
            self.calls[name] += 1
            return getattr(self.store, name)(*arguments, **keywords)

        if not callable(value := getattr(self.store, name)):
            return value
        setattr(self, name, call)
        return call


class HeardSignals(Signals):
    def __init__(self):
        self.calls, self.is_on = [], False

    def is_heard(self, signal):
        return self.is_on

    def send(self, signal, sender, **arguments):
        self.calls.append((signal, sender, arguments))
        return True

    def of(self, signal):
        return [arguments for name, _, arguments in self.calls if name == signal]


class Rig:
    def __init__(self, start):
        self.clock = HandClock(instant(start))
        self.store = MemoryStore(self.clock.now)
        self.connection = Connection(self.store)
        self.broker = Broker(self.clock)
        self.worker_connection = Connection(self.store)
        self.worker = Worker(self.worker_connection, self.broker.queue, self.clock)
        self.inspector = Inspector(self.broker, [self.worker])
        self.repository = Repository(self.store)
        self.operator = Operator(self.repository, self.clock)
        self.signals = HeardSignals()
        self.replicas = []
        # The longest step of the clock while any run is unfinished.
        self.stride = 5 * SECOND
        # A leader looks several times a second whether a run that waits can go. A test in which one
        # waits for long may make it look less often.
        self.least_retry_wait = 1

    def spawn(self, recurrences, served=None, **context):
        """Return a replica that has not ticked, and that the rig leaves alone."""
        usual = {"clock": self.clock, "inspector": self.inspector, "spare_publisher": self.broker}
        usual["signals"] = self.signals
        wiring = NAMESPACE, Repository(self.connection), self.broker, entries(recurrences)
        return Replica(Context(*wiring, **{"read_entry": read_entry} | usual | context), served)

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
        return runs.history_of(self.repository, name).outcomes[::-1]

    def failures(self, name):
        return failures(self.repository.get(LEDGERS, (name, "")))

    def states(self, name):
        return [outcome.state for outcome in self.history(name) if outcome.state]

    def rows(self):
        """Return every row of the store, by table."""
        tables = self.store._tables.items()
        return {name: dict(table.rows) for name, table in tables if table.rows}

    def write(self, codec, key, body):
        """Garble a row, which keeps its place in an index, or delete it."""
        key = codec.key_text(key)
        _, *place = self.rows().get(codec.table.name, {}).get(key, ("", None, 0))
        row = None if body is None else (body, *place)
        self.store.apply([Change(put={codec.table: {key: row}})], {})

    def restore(self, rows):
        """Put the store back to what `rows` once returned."""
        gone = {Table(name): dict.fromkeys(table) for name, table in self.rows().items()}
        back = {Table(name): table for name, table in rows.items()}
        self.store.apply([Change(put=gone), Change(put=back)], {})

    def skips(self, name):
        return [(o.kind, o.first, o.last, o.runs) for o in self.history(name) if o.is_skip]

    def _waits(self):
        yield from (end - self.clock.uptime() for end in self.worker.running.values())
        # Workers have to show that they live, and beat has to look for runs that are stuck.
        if self.repository.indexes(RUNS):
            yield self.stride
        for replica in self.replicas:
            if replica.context.alerts.current.keys() & {"the store", "the broker"}:
                yield SECOND // 2
                continue
            for elector in replica.electors.values():
                yield (
                    SECOND
                    if elector.dispatcher is None
                    else self._wait(elector, replica.context.clock)
                )

    def _wait(self, elector, clock):
        """Return the time until a leader has something to do, in steps as long as can be."""
        entries, now = elector.dispatcher.entries, clock.now()
        repository, schedule = self.repository, elector.schedule
        dues = [entries.timetable.next_due(), *(hold.until for hold in entries.holds)]
        indexes = [(PROGRESS, kind) for kind in ("next", "paused")]
        for codec, kind in [*indexes, (DEADLINES, "watched"), (DEADLINES, "overdue")]:
            rows = repository.due(codec, index(kind, schedule), after=(now + 1, ""), limit=1)
            dues += [due for due, *_ in rows]
        waits = [max(due - now, 1) for due in dues if due is not None]
        return min([*waits, max(min(entries.backlog.wait() or HOUR, HOUR), self.least_retry_wait)])


def leads(replica):
    return any(elector.lease.is_held for elector in replica.electors.values())


def events(caplog, event):
    return [record for record in caplog.records if getattr(record, "event", None) == event]


def clock_times(planned):
    return [f"{to_datetime(one):%H:%M}" for one in planned]

"""An app, a `Schedule` and a real replica, on one store in memory and a clock that is moved."""

from celery import Celery

from anchorbeat import Schedule
from anchorbeat.beat.replica import Replica
from anchorbeat.service.runtime import engine_context
from anchorbeat.store import Repository, runs
from anchorbeat.store.drivers.memory import MemoryStore
from anchorbeat.store.tables import RUNS
from anchorbeat.triggers.instants import SECOND, to_datetime
from tests.beat.rig import Broker, HandClock, instant
from tests.beat.worker import Worker


def moment(text):
    return to_datetime(instant(text))


class Recorder(Broker):
    def __init__(self, clock):
        super().__init__(clock)
        self.messages = []
        self.error = None

    def publish(self, messages, store, now):
        if self.error:
            return [self.error] * len(messages)
        results = super().publish(messages, store, now)
        self.messages += [
            m for m, result in zip(messages, results, strict=True) if result == "celery"
        ]
        return results


def new_app(**settings):
    app = Celery("shop", set_as_current=False)
    app.conf.update(result_expires=None, anchorbeat_store_url="memory://", timezone="UTC")
    app.conf.update(settings)

    @app.task(name="shop.report", shared=False)
    def report(*args, **kwargs):
        pass

    @app.task(name="billing.close_month", shared=False)
    def close_month(account=None):
        pass

    @app.task(name="shop.ping", shared=False)
    def ping():
        pass

    return app


class World:
    def __init__(self):
        self.clock = HandClock(instant("10:00:30"))
        self.store = MemoryStore(self.clock.now)
        self.publisher = Recorder(self.clock)
        self.repository = Repository(self.store)
        self.worker = Worker(self.store, self.publisher.queue, self.clock)
        self.app = new_app()
        self.report = self.app.tasks["shop.report"]
        self.beat = None

    @property
    def schedule(self):
        """A new one each time, as each process has."""
        return Schedule(self.app, store=self.store, clock=self.clock, publisher=self.publisher)

    def declare(self, name, trigger, task="shop.report", **item):
        entry = {"task": task, "schedule": trigger, **item}
        self.app.conf.beat_schedule = {**self.app.conf.beat_schedule, name: entry}

    def replica(self):
        context = engine_context(self.app, self.repository, self.publisher, clock=self.clock)
        replica = Replica(context, None)
        replica.run_once(self.sleep)
        return replica

    def start(self):
        """Start beat, or replace it."""
        self.stop()
        self.beat = self.replica()

    def stop(self):
        if self.beat:
            self.beat.close()
        self.beat = None

    def until(self, time, step=60):
        """Let time pass, with a pass of beat (if it runs) every `step` seconds."""
        while (left := instant(time) - self.clock.now()) > 0:
            self.clock.advance(min(step * SECOND, left) if self.beat else left)
            if self.beat:
                self.beat.run_once(self.sleep)

    def sleep(self, seconds):
        self.clock.advance(round(seconds * SECOND))

    def give_up(self, name, state):
        """End an entry's queued runs, as beat does when it finds them in no queue."""
        for key, record in runs.records_of(self.repository, name):
            record.give_up(state, self.clock.now())
            self.repository.transact(lambda tx, key=key, record=record: tx.put(RUNS, key, record))

    def rows(self):
        """Return every row by table, but for those that any use of a store sets up."""
        tables = self.store._tables.items()
        return {name: dict(table.rows) for name, table in tables if table.rows and name != "meta"}

    def sent(self, name, form="%H:%M"):
        mine = (outgoing for outgoing in self.publisher.messages if outgoing.entry.name == name)
        return [format(to_datetime(outgoing.planned), form) for outgoing in mine]

"""Where a trial happens: its own folder, servers and processes, and ways to watch them."""

import sys
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from anchorbeat.app.stores import open_repository
from anchorbeat.store.tables import INBOX
from tests.project import Project, wait_for
from tests.servers import PostgreSQL, RabbitMQ, Redis

OURS = "anchorbeat.Scheduler"
REDBEAT = "redbeat.RedBeatScheduler"

# The sentinel's first message shows that beat has finished starting.
APP = """
from datetime import UTC, datetime
from celery.schedules import crontab

@app.task(name="noop")
def noop(*args):
    pass

def declare(number, schedule, **item):
    for i in range(number):
        entries[f"entry-{i}"] = {"task": "noop", "args": [i], "schedule": schedule(i), **item}

entries = app.conf.beat_schedule = {
    "sentinel": {"task": "noop", "schedule": 1.0, "options": {"queue": "sentinel"}},
}
"""


class Stage(ExitStack):
    def __init__(self):
        super().__init__()
        self.project = Project(Path(self.enter_context(TemporaryDirectory())))
        self.redis = self.enter_context(Redis())
        self.client = self.enter_context(self.redis.client())
        self._poll, self._database = 0.003, None
        self.broker, self.backend = self.redis.url_of(0), self.redis.url_of(1)

    def __exit__(self, kind, *rest):
        for process in self.project.processes:
            process.kill()
            if kind:
                print(process.log[-2000:], file=sys.stderr)
        return super().__exit__(kind, *rest)

    def use_postgresql(self):
        self._database = self.enter_context(PostgreSQL(durable=True))
        self.backend = "db+" + self._database.url

    def use_rabbitmq(self):
        self.broker = self.enter_context(RabbitMQ()).new_virtual_host()
        self._poll = 0.02  # Counting a queue's messages takes the queue away from receiving them.

    def write(self, source=""):
        self.project.write(APP + source, broker=self.broker, backend=self.backend, timezone="UTC")

    @cached_property
    def app(self):
        return self.project.app()

    @cached_property
    def repository(self):
        return open_repository(self.app)

    def store_bytes(self, *, with_free_space=True):
        """Free space is what PostgreSQL has yet to use again, and then indexes count too."""
        if self._database is None:
            with self.redis.client(1) as store:
                if with_free_space:
                    return store.info("memory")["used_memory"]
                return sum(store.memory_usage(key, samples=0) for key in store.scan_iter())
        size = "SELECT pg_total_relation_size('anchorbeat_rows')"
        rows = "SELECT sum(pg_column_size(r.*)) FROM anchorbeat_rows r"
        return self._database.execute(size if with_free_space else rows)[0][0]

    def wait_for_inbox(self):
        wait_for(lambda: not self.repository.indexes(INBOX), seconds=600)

    def drain(self):
        """Empty the queue, and return how many messages it had."""
        return self.client.pipeline().llen("celery").unlink("celery").execute()[0]

    def beat(self, scheduler=OURS, *options):
        return Watched(self.project.start("beat", "-S", scheduler, *options))

    def ready(self):
        wait_for(lambda: self.length("sentinel"), seconds=600)

    def length(self, queue="celery"):
        if self.broker.startswith("redis"):
            return self.client.llen(queue)
        return self._channel.queue_declare(queue, durable=True, auto_delete=False).message_count

    def fills(self, number, seconds=120, queue="celery"):
        """Return the time at which a queue holds a number of messages, or when patience ends."""
        end = time.time() + seconds
        while self.length(queue) < number and time.time() < end:
            time.sleep(self._poll)
        return time.time()

    @cached_property
    def _channel(self):
        return self.enter_context(self.app.connection_for_read()).default_channel


class Watched:
    def __init__(self, process):
        self.process, self.started = process, time.time()
        self._usage = psutil.Process(process.pid)

    def cpu(self):
        """Return the seconds on a processor, of all threads, finer than the kernel's tick."""
        threads = Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def megabytes(self):
        return self._usage.memory_info().rss / 1e6


def sleep_until(moment):
    time.sleep(max(moment - time.time(), 0))


def timed(action, *arguments, **keywords):
    began = time.perf_counter()
    action(*arguments, **keywords)
    return time.perf_counter() - began

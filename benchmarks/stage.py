"""Where a trial happens: its own folder, servers and processes, and ways to watch them."""

import sys
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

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
        self._poll = 0.003
        self.broker, self.backend = self.redis.url_of(0), self.redis.url_of(1)

    def __exit__(self, kind, *rest):
        for process in self.project.processes:
            process.kill()
            if kind:
                print(process.log[-2000:], file=sys.stderr)
        return super().__exit__(kind, *rest)

    def use_postgresql(self):
        self.backend = "db+" + self.enter_context(PostgreSQL(durable=True)).new_database()

    def use_rabbitmq(self):
        self.broker = self.enter_context(RabbitMQ()).new_virtual_host()
        self._poll = 0.02  # Counting a queue's messages takes the queue away from receiving them.

    def write(self, source=""):
        self.project.write(APP + source, broker=self.broker, backend=self.backend, timezone="UTC")

    @cached_property
    def app(self):
        return self.project.app()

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

    def megabytes(self):
        return self._usage.memory_info().rss / 1e6


def sleep_until(moment):
    time.sleep(max(moment - time.time(), 0))


def timed(action, *arguments, **keywords):
    began = time.perf_counter()
    action(*arguments, **keywords)
    return time.perf_counter() - began

"""What the record of runs costs a prefork worker with two children, on tasks that do nothing."""

import math
import time
from functools import partial

import psutil

from anchorbeat.model.header import HEADER
from anchorbeat.store.tables import RUNS
from benchmarks.stage import Stage, sleep_until
from tests.project import wait_for

NUMBER = 10_000
# The clock of a throughput starts after these, when the worker has all its connections.
WARM_UP = 300
ENTRIES = "entries.clear()\ndeclare({}, lambda i: every('1 hour', {}))"


def start_worker(stage):
    return stage.project.start("worker", "-c2", "--without-mingle", "--without-gossip")


def keep_results_apart(stage):
    """Results stay in Redis: kept in SQL, they would cost far more than the record does."""
    stage.store, stage.backend = stage.backend.removeprefix("db+"), stage.redis.url_of(2)


def write(stage, source=""):
    stage.write(f"app.conf.anchorbeat_store_url = {stage.store!r}\n{source}")
    stage.project.settings["anchorbeat_store_url"] = stage.store


def queue_up(stage, number, keywords="", *, is_recorded):
    """The same messages both times, but for the name of our header."""
    write(stage, ENTRIES.format(number, f"immediately=True, {keywords}"))
    stage.project.run("schedule", "tick").check_returncode()
    messages = stage.client.lrange("celery", 0, -1)
    assert len(messages) == number
    if not is_recorded:
        ours, other = (f'"{name}":'.encode() for name in (HEADER, HEADER.upper()))
        renamed = (each.replace(ours, other) for each in messages)
        stage.client.pipeline().delete("celery").rpush("celery", *renamed).execute()
    write(stage)


def down_to(stage, length):
    while stage.length() > length:
        time.sleep(0.02)
    return time.time()


def cpu(*processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def throughput(keywords="", *, is_recorded=True, on_postgresql=False, number=5000):
    with Stage() as stage:
        if on_postgresql:
            stage.use_postgresql()
        keep_results_apart(stage)
        queue_up(stage, number + WARM_UP, keywords, is_recorded=is_recorded)
        main = psutil.Process(start_worker(stage).pid)
        began, everything = down_to(stage, number), psutil.Process().children(recursive=True)
        before = cpu(main), cpu(*everything)
        seconds = down_to(stage, 0) - began
        return {
            "tasks a second": number / seconds,
            "main process's CPU µs a task": (cpu(main) - before[0]) / number * 1e6,
            "with children and servers": (cpu(*everything) - before[1]) / number * 1e6,
        }


def wait_for_results(stage):
    """Return when the last task stored its result. Nothing is asked of Redis that takes long."""
    down_to(stage, 0)
    with stage.redis.client(2) as results:
        while results.dbsize() < NUMBER:
            time.sleep(0.005)
    return time.time()


def idle_worker(stage):
    start_worker(stage)
    wait_for(lambda: stage.app.control.ping(limit=1))


def due_until_done():
    """From the instant when all are due until each has been executed, and has that on record."""
    with Stage() as stage:
        keep_results_apart(stage)
        write(stage)
        idle_worker(stage)
        due = math.ceil(time.time() + 6)
        write(stage, ENTRIES.format(NUMBER, f"start=datetime.fromtimestamp({due}, UTC)"))
        stage.beat()
        sleep_until(due - 0.1)
        assert not stage.length(), "Messages left early"
        stage.fills(1)
        wait_for_results(stage)
        while any(not index.startswith("ended") for index in stage.repository.indexes(RUNS)):
            time.sleep(0.005)
        return {"s": time.time() - due}


def queued_until_done():
    """The same messages without our header, which all appear in the queue at one instant."""
    with Stage() as stage:
        keep_results_apart(stage)
        queue_up(stage, NUMBER, is_recorded=False)
        stage.client.rename("celery", "ready")
        idle_worker(stage)
        began = time.time()
        stage.client.rename("ready", "celery")
        return {"s": wait_for_results(stage) - began}


MEASURES = {
    "worker": {
        "no record": partial(throughput, is_recorded=False),
        "Redis": throughput,
        "Redis, overlap": partial(throughput, "overlap='skip'"),
        "PostgreSQL": partial(throughput, on_postgresql=True),
        "PostgreSQL, overlap": partial(throughput, "overlap='skip'", on_postgresql=True),
    },
    "due-to-done": {"queued beforehand": queued_until_done, "scheduled": due_until_done},
}

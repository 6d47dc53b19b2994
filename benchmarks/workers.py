"""What the record of runs costs a prefork worker and its servers, against the same plain tasks."""

import math
import time
from functools import partial
from pathlib import Path

import psutil

from anchorbeat.store.tables import RUNS
from benchmarks.stage import Stage, sleep_until
from tests.project import START_METHOD, wait_for

NUMBER = 10_000
# The clock of a throughput starts after these, when the worker has all its connections.
WARM_UP = 300
SLEEPER = """
@app.task(name="work")
def work(*args):
    if {0}:
        time.sleep({0})
"""
# The worker then takes our messages for plain ones, so that both kinds are equally long.
UNRECORDED = """
from anchorbeat.worker import guard
guard.HEADER = "another"
"""
NOTING_CHILDREN = """
from celery.signals import worker_process_init
worker_process_init.connect(lambda **_: note("child"), weak=False)
"""
ENTRIES = "entries.clear()\ndeclare({}, lambda i: every('1 hour', {}), task={!r})"


def start_worker(stage, *options, method="fork"):
    options = *options, "--without-mingle", "--without-gossip"
    return stage.project.start("worker", *options, **{START_METHOD: method})


def keep_results_apart(stage):
    """Results stay in Redis: kept in SQL, they would cost far more than the record does."""
    stage.store, stage.backend = stage.backend.removeprefix("db+"), stage.redis.url_of(2)


def write(stage, source=""):
    stage.write(f"app.conf.anchorbeat_store_url = {stage.store!r}\n{source}")
    stage.project.settings["anchorbeat_store_url"] = stage.store


def queue_up(stage, number, keywords="", task="noop"):
    entries = ENTRIES.format(number, f"immediately=True, {keywords}", task)
    write(stage, SLEEPER.format(0) + entries)
    stage.project.run("schedule", "tick").check_returncode()
    assert stage.fills(number) and stage.length() == number


def down_to(stage, length):
    while stage.length() > length:
        time.sleep(0.02)
    return time.time()


def cpu(processes):
    """Return the seconds on a processor, of all threads, finer than the kernel's tick."""
    threads = [t for each in processes for t in Path(f"/proc/{each.pid}/task").glob("*/schedstat")]
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def drain(stage, source, keywords, number, method):
    """Return the tasks a second, and the CPU for each: the main process's and everyone's."""
    queue_up(stage, number + WARM_UP, keywords, "work")
    write(stage, source + NOTING_CHILDREN)
    worker = start_worker(stage, "-c8", "-Qidle", method=method)
    main = psutil.Process(worker.pid)
    # Spawned children take a while to import the app, and that is no cost of a task.
    stage.project.wait_for_notes("child", 8)
    wait_for(lambda: stage.app.control.add_consumer("celery", reply=True, limit=1))
    down_to(stage, number)
    everything = psutil.Process().children(recursive=True)
    began, left, before = time.time(), stage.length(), (cpu([main]), cpu(everything))
    seconds = down_to(stage, 0) - began
    used = cpu([main]) - before[0], cpu(everything) - before[1]
    worker.terminate()
    worker.wait()
    return left / seconds, used[0] / left * 1e6, used[1] / left * 1e6


def cost(seconds=0.01, keywords="", *, server=None, method="fork", number=3000):
    """Work through a queue of plain tasks and then of scheduled ones, on eight children."""
    figures, source = [], SLEEPER.format(seconds)
    for guard in (UNRECORDED, ""):
        with Stage() as stage:
            if server:
                server(stage)
            keep_results_apart(stage)
            figures.append(drain(stage, source + guard, keywords, number, method))
    (plain_rate, _, plain_cpu), (rate, main_cpu, all_cpu) = figures
    return {
        "CPU, times plain": all_cpu / plain_cpu,
        "CPU µs a task": all_cpu,
        "plain": plain_cpu,
        "of it the main process": main_cpu,
        "tasks a second": rate,
        "plain, a second": plain_rate,
    }


def wait_for_results(stage):
    """Return when the last task stored its result. Nothing is asked of Redis that takes long."""
    down_to(stage, 0)
    with stage.redis.client(2) as results:
        while results.dbsize() < NUMBER:
            time.sleep(0.005)
    return time.time()


def idle_worker(stage):
    start_worker(stage, "-c2")
    wait_for(lambda: stage.app.control.ping(limit=1))


def due_until_done():
    """From the instant when all are due until each has been executed, and has that on record."""
    with Stage() as stage:
        keep_results_apart(stage)
        write(stage)
        idle_worker(stage)
        due = math.ceil(time.time() + 6)
        write(stage, ENTRIES.format(NUMBER, f"start=datetime.fromtimestamp({due}, UTC)", "noop"))
        stage.beat()
        sleep_until(due - 0.1)
        assert not stage.length(), "Messages left early"
        stage.fills(1)
        wait_for_results(stage)
        while any(not index.startswith("ended") for index in stage.repository.indexes(RUNS)):
            time.sleep(0.005)
        return {"s": time.time() - due}


def queued_until_done():
    """The same messages as plain tasks, which all appear in the queue at one instant."""
    with Stage() as stage:
        keep_results_apart(stage)
        queue_up(stage, NUMBER)
        write(stage, UNRECORDED)
        stage.client.rename("celery", "ready")
        idle_worker(stage)
        began = time.time()
        stage.client.rename("ready", "celery")
        return {"s": wait_for_results(stage) - began}


MEASURES = {
    "worker": {
        "Redis": cost,
        "Redis, overlap": partial(cost, keywords="overlap='skip'"),
        "PostgreSQL store": partial(cost, server=Stage.use_postgresql),
        "RabbitMQ broker": partial(cost, server=Stage.use_rabbitmq),
        "spawn": partial(cost, method="spawn"),
        "tasks that do nothing": partial(cost, 0),
    },
    "due-to-done": {"queued beforehand": queued_until_done, "scheduled": due_until_done},
}

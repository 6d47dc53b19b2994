"""Senders killed between publishing and checkpointing, with real workers counting executions."""

import time
from collections import Counter

import pytest

from tests.project import wait_for

KILLS = 20
ENTRIES = 12

SOURCE = f"""
import random, signal
from anchorbeat.engine import lease
from anchorbeat.integration.publish import CeleryPublisher

# Each death would otherwise cost the test five seconds.
lease.DURATION = 200_000
publish = CeleryPublisher.publish

def publish_and_die(self, sends):
    publish(self, sends[: random.Random(os.environ["SEED"]).randint(1, len(sends))])
    os.kill(os.getpid(), signal.SIGKILL)

if "SEED" in os.environ:
    CeleryPublisher.publish = publish_and_die

@app.task(ignore_result=True)
def count():
    note("ran")

for n in range({ENTRIES}):
    app.conf.beat_schedule[f"e{{n}}"] = {{"task": count.name, "schedule": every(2)}}
"""


@pytest.mark.parametrize(
    ("broker", "store"), [("redis_url", "redis_url"), ("rabbitmq_url", "postgres_url")]
)
def test_each_run_executes_exactly_once(project, request, broker, store):
    broker, store = request.getfixturevalue(broker), request.getfixturevalue(store)
    project.write(SOURCE, broker=broker, backend=store if "redis" in store else f"db+{store}")
    workers = [project.worker(pool="prefork", concurrency=1), project.worker()]
    for seed in range(KILLS):
        assert project.beat(SEED=str(seed)).wait(60) == -9
    end = time.time() // 2 * 2
    project.beat()

    first = min(note["planned"] for note in project.wait_for_notes("ran"))
    planned = {(f"e{n}", at) for n in range(ENTRIES) for at in range(int(first), int(end) + 5, 2)}

    def executions():
        return Counter((note["entry"], note["planned"]) for note in project.notes("ran"))

    wait_for(lambda: planned <= executions().keys())
    assert set(executions().values()) == {1}
    assert sum(worker.log.count("Dropped a copy") for worker in workers) >= KILLS

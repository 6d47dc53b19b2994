"""A real worker that races through short tasks, and so acknowledges them in batches."""

import json
from collections import Counter

import pytest
import redis

from tests.integration.worker.rig import Sender
from tests.project import wait_for

RACING = """
from anchorbeat.integration.worker import acks, guard, pace

pace.Pace.is_racing, pace.Pace.tasks_in = lambda *_: True, lambda *_: 3
guard.Guard.timings = guard.Guard.timings._replace(permission=60_000_000)
acks._GATHER_SECONDS = float(os.environ["GATHER"])

@app.task(name="quick")
def quick():
    note("quick")

@app.task(name="late", acks_late=True)
def late():
    note("late")

@app.task(name="stuck")
def stuck():
    note("stuck")
    time.sleep(600)
"""
NAMES = [f"entry-{number}" for number in range(20)]


def run_all(project, url, gather, task="quick", **settings):
    project.write(RACING, broker=url, backend=url, **settings)
    sender, worker = Sender(project), project.worker(pool="prefork", concurrency=2, GATHER=gather)
    worker.wait_for_log("ready.")
    for name in NAMES:
        sender.send(name, task)
    wait_for(lambda: all(sender.states(name) == ["succeeded"] for name in NAMES))
    return worker, redis.Redis.from_url(url)


@pytest.mark.parametrize("prefix", ["", "shop:"])
def test_each_message_is_acknowledged_in_the_end(project, redis_url, prefix):
    options = {"global_keyprefix": prefix}
    _, broker = run_all(project, redis_url, "0.05", broker_transport_options=options)
    wait_for(lambda: not broker.exists(f"{prefix}unacked", f"{prefix}unacked_index"))


def test_the_last_batch_is_sent_at_shutdown(project, redis_url):
    worker, broker = run_all(project, redis_url, "600")
    assert broker.hlen("unacked") == len(NAMES)
    worker.terminate()
    worker.wait()
    assert not broker.exists("unacked", "unacked_index", "celery")


def test_what_a_killed_worker_had_not_acknowledged_comes_back_as_copies(project, redis_url):
    worker, broker = run_all(project, redis_url, "600")
    worker.kill()
    for kept in broker.hvals("unacked"):  # As kombu does after its visibility timeout.
        broker.lpush("celery", json.dumps(json.loads(kept)[0]))
    second = project.worker(GATHER="600")
    wait_for(lambda: second.log.count("Dropped a copy") == len(NAMES))
    assert Counter(note["entry"] for note in project.notes("quick")) == Counter(NAMES)


def test_a_task_with_acks_late_does_not_wait_for_a_batch(project, redis_url):
    _, broker = run_all(project, redis_url, "600", "late")
    wait_for(lambda: not broker.exists("unacked"))


def test_only_the_tasks_that_are_next_in_line_are_recorded_as_running(project, redis_url):
    project.write(RACING, broker=redis_url, backend=redis_url, worker_prefetch_multiplier=50)
    sender = Sender(project)
    for name in NAMES:
        sender.send(name, "stuck")
    project.worker(pool="prefork", concurrency=1, GATHER="600")
    project.wait_for_notes("stuck")
    # The one that has begun, and three with permission.
    expected = [["running"]] * 4 + [["queued"]] * 16
    wait_for(lambda: list(map(sender.states, NAMES)) == expected)

"""A real worker that races through short tasks, and so acknowledges and fetches them in batches."""

import json
from collections import Counter

import pytest
import redis

from tests.project import wait_for
from tests.worker.rig import Sender

RACING = """
from anchorbeat.worker import acks, guard, pace, tracker

pace.Pace.is_racing, pace.Pace.tasks_in = lambda *_: True, lambda *_: 3
guard.Guard.timings = guard.Guard.timings._replace(permission=60_000_000, gather=200_000)
tracker.Tracker._batch_size = lambda *_: 4
acks._GATHER_SECONDS = float(os.environ.get("GATHER", 600))
deliver = acks.Acks._deliver

def noting(self, messages, queue):
    for message in messages:
        note("fetched", task=message["headers"]["task"], queue=queue)
    deliver(self, messages, queue)

acks.Acks._deliver = noting

@app.task(name="quick")
def quick(*args):
    note("quick", args=args)

@app.task(name="plain")
def plain(*args):
    note("quick", args=args)

@app.task(name="late", acks_late=True)
def late():
    note("late")

@app.task(name="stuck")
def stuck():
    note("stuck")
    while not os.path.exists("go"):
        time.sleep(0.02)
"""
BROADCASTING = """
from kombu import Queue
from kombu.common import Broadcast

to_all = Broadcast("all")
app.conf.task_queues = [Queue("celery"), to_all]

@app.task(name="broadcast")
def broadcast(_):
    address = {"exchange": to_all.exchange, "routing_key": "celery", "declare": [to_all.exchange]}
    plain.apply_async(["to all"], queue=to_all, **address)
"""
NAMES = [f"entry-{number}" for number in range(20)]


def queue_up(project, url, tasks, options=None, **settings):
    project.write(RACING, broker=url, backend=url, **settings)
    sender = Sender(project)
    for name, task in zip(NAMES, tasks, strict=False):
        sender.send(name, task, **options or {})
    return sender, redis.Redis.from_url(url)


def wait_for_successes(sender):
    wait_for(lambda: all(sender.states(name) == ["succeeded"] for name in NAMES))


@pytest.mark.parametrize(
    ("pool", "prefix", "options"),
    [
        ("prefork", "", {}),
        ("threads", "shop:", {"queue": "other", "priority": 6}),
        ("solo", "", {"queue": "other"}),
    ],
)
def test_each_message_runs_once_and_is_acknowledged(project, redis_url, pool, prefix, options):
    transport = {"broker_transport_options": {"global_keyprefix": prefix}}
    sender, broker = queue_up(project, redis_url, ["quick"] * 20, options, **transport)
    project.worker("-Q", "celery,other", pool=pool, concurrency=1)
    wait_for_successes(sender)
    wait_for(lambda: not broker.exists(f"{prefix}unacked", f"{prefix}unacked_index"))
    assert [note["entry"] for note in project.notes("quick")] == NAMES
    assert {note["queue"] for note in project.notes("fetched")} == {options.get("queue", "celery")}


def test_other_messages_and_other_queues_keep_their_turns(project, redis_url):
    sender, _ = queue_up(project, redis_url, [])
    for number, name in enumerate(NAMES):
        sender.send(name, "quick", number, priority=0 if number >= 12 else 9)
    sender.app.send_task("plain", ["last"], priority=9)
    project.worker(pool="prefork", concurrency=1)
    order = [note["args"][0] for note in project.wait_for_notes("quick", 21)]
    # The last is not scheduled, so it waits for no verdict, and may pass those that do.
    assert order.index("last") >= 17
    assert [each for each in order if each != "last"] == [*range(12, 20), *range(12)]
    assert {note["task"] for note in project.notes("fetched")} == {"quick"}


def test_a_broadcast_does_not_wait_for_the_queue_to_empty(project, redis_url):
    project.write(RACING + BROADCASTING, broker=redis_url, backend=redis_url)
    sender = Sender(project)
    for number, name in enumerate(NAMES):
        sender.send(name, "broadcast" if number == 5 else "quick", number)
    project.worker(pool="prefork", concurrency=1)
    order = [note["args"][0] for note in project.wait_for_notes("quick", 20)]
    assert order.index("to all") < order.index(16)


def test_a_message_that_is_no_task_is_left_to_kombu(project, redis_url):
    sender, broker = queue_up(project, redis_url, ["quick"] * 10)
    odd = json.loads(broker.lindex("celery", 0)) | {"headers": None}
    odd["properties"]["delivery_tag"] = "odd"
    broker.lpush("celery", json.dumps(odd))
    for name in NAMES[10:]:
        sender.send(name, "quick")
    worker = project.worker(pool="prefork", concurrency=1)
    wait_for_successes(sender)
    assert "unknown message" in worker.log


def test_a_broker_that_refuses_scripts_is_still_acknowledged(project, redis_url):
    admin = redis.Redis.from_url(redis_url)
    admin.execute_command("ACL SETUSER no-eval on nopass ~* &* +@all -eval")
    url = redis_url.replace("://", "://no-eval:any@")
    project.write(RACING, broker=url, backend=redis_url)
    sender = Sender(project)
    for name in NAMES:
        sender.send(name, "quick")
    project.worker(pool="prefork", concurrency=1)
    wait_for_successes(sender)
    wait_for(lambda: not admin.exists("unacked"))
    assert not project.notes("fetched")


def test_a_worker_does_without_the_redis_package(project):
    project.write("""
        import sys
        sys.modules["redis"] = None

        @app.task(name="quick")
        def quick():
            pass
    """)
    sender = Sender(project)
    sender.send("quick")
    project.worker()
    wait_for(lambda: sender.states("quick") == ["succeeded"])


def test_a_worker_that_has_raced_on_rabbitmq_stops_cleanly(project, rabbitmq_url):
    project.write(RACING, broker=rabbitmq_url)
    sender = Sender(project)
    for name in NAMES:
        sender.send(name, "quick")
    worker = project.worker(pool="prefork", concurrency=1)
    wait_for_successes(sender)
    worker.terminate()
    assert worker.wait(60) == 0
    assert "Traceback" not in worker.log


@pytest.fixture
def stuck_in_a_batch(project, redis_url):
    """The sixth task keeps a pool of one busy, while others of its batch wait."""
    return queue_up(project, redis_url, ["quick"] * 5 + ["stuck"] + ["quick"] * 14)


def start_stuck(project, **variables):
    worker = project.worker(pool="prefork", concurrency=1, **variables)
    project.wait_for_notes("stuck")
    return worker


def test_a_batch_waits_only_briefly_for_a_busy_pool(project, stuck_in_a_batch):
    _, broker = stuck_in_a_batch
    start_stuck(project, GATHER="0.05")
    # The prefetch is four messages, and is full again.
    wait_for(lambda: (broker.llen("celery"), broker.hlen("unacked")) == (10, 4))


def test_what_has_run_does_not_go_back_to_the_queue_at_shutdown(project, stuck_in_a_batch):
    _, broker = stuck_in_a_batch
    worker = start_stuck(project)
    worker.terminate()
    worker.wait_for_log("Warm shutdown")
    (project.folder / "go").touch()
    worker.wait()
    assert not broker.exists("unacked", "unacked_index")
    assert broker.llen("celery") + len(project.notes("quick")) == 19


def test_what_a_killed_worker_had_not_acknowledged_comes_back(project, stuck_in_a_batch):
    sender, broker = stuck_in_a_batch
    worker = start_stuck(project)
    wait_for(lambda: sender.states(NAMES[4]) == ["succeeded"])
    worker.kill()
    assert broker.hlen("unacked") == broker.zcard("unacked_index") == 4
    with sender.app.connection() as connection:  # As kombu does after its visibility timeout.
        for tag in broker.hkeys("unacked"):
            connection.default_channel.qos.restore_by_tag(tag)
    second = project.worker()
    project.wait_for_notes("quick", entry=NAMES[-1])
    second.wait_for_log("Dropped a copy")
    assert set(Counter(note["entry"] for note in project.notes("quick")).values()) == {1}
    assert len(project.notes("stuck")) == 1


def test_a_task_with_acks_late_does_not_wait_for_a_batch(project, redis_url):
    sender, broker = queue_up(project, redis_url, ["late"] * 20)
    project.worker(pool="prefork", concurrency=2)
    wait_for_successes(sender)
    wait_for(lambda: not broker.exists("unacked"))
    assert not project.notes("fetched")


def test_only_the_tasks_that_are_next_in_line_are_recorded_as_running(project, redis_url):
    sender, _ = queue_up(project, redis_url, ["stuck"] * 20, worker_prefetch_multiplier=50)
    start_stuck(project)
    # The one that has begun, and three with permission.
    expected = [["running"]] * 4 + [["queued"]] * 16
    wait_for(lambda: list(map(sender.states, NAMES)) == expected)

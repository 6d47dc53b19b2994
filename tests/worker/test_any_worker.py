"""The promises hold however a real worker is set up."""

import time
from collections import Counter
from datetime import UTC, datetime

import celery
import pytest
from celery.beat import Service
from redis import Redis

from anchorbeat import Schedule
from anchorbeat.store.tables import RUNS
from tests.project import START_METHOD, wait_for
from tests.worker.rig import IMPATIENT, Sender, runs

WORK = """
@app.task(name="work")
def work(label="work", gate=None, fails=False):
    note(label)
    while gate and not os.path.exists(gate):
        time.sleep(0.02)
    assert not fails
"""


def states(project, name):
    return [run.state for run in runs(project, name)]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_with_its_own_beat_under_each_start_method(project, redis_url, method):
    app = project.app()
    if method != "fork" and Service(app).__reduce__()[1][0] is not app:
        pytest.skip("This Celery mixes up its beat's arguments as it pickles them")
    source = """
    import billiard
    from anchorbeat.worker import channel

    # Where pools are spawned, as on macOS, there are no abstract sockets either.
    channel._HAS_ABSTRACT_SOCKETS = os.environ["ANCHORBEAT_TEST_START_METHOD"] != "spawn"

    @every(0.5, name="decorated", overlap="wait")
    @app.task
    def decorated():
        last = current_run().last_success_at
        note("ran", last=last and last.timestamp(), method=billiard.get_start_method())

    schedule = every(0.5, overlap="wait", when=lambda run: True)  # This cannot be pickled.
    app.conf.beat_schedule = {"listed": {"task": decorated.name, "schedule": schedule}}
    """
    # Under forkserver, Celery's own pool runs one task and stalls if the broker has an event loop.
    broker = None if method == "forkserver" else redis_url
    project.write(source, broker=broker, backend=redis_url, task_ignore_result=True)
    options = {"pool": "prefork", "concurrency": 1, START_METHOD: method}
    worker = project.worker("-B", "--scheduler=anchorbeat.Scheduler", **options)
    for name in ("decorated", "listed"):
        notes = project.wait_for_notes("ran", 3, entry=name)
        assert [note["last"] for note in notes] == [None, *(n["planned"] for n in notes[:-1])]
        assert notes[0]["method"] == method
        wait_for(lambda name=name: states(project, name)[:3] == ["succeeded"] * 3)
    worker.terminate()
    assert worker.wait(60) == 0
    assert "ERROR" not in worker.log


def test_a_task_that_is_registered_as_the_worker_starts_is_tracked(project, redis_url):
    source = """
    from celery.signals import worker_init

    @worker_init.connect
    def register(**_):
        @app.task(name="late", ignore_result=True)
        def late():
            note("late")
    """
    project.write(source, broker=redis_url, backend=redis_url)
    sender, worker = Sender(project), project.worker()
    sender.send("late", copies=2)
    worker.wait_for_log("Dropped a copy")
    wait_for(lambda: sender.states("late") == ["succeeded"])
    assert len(project.notes("late")) == 1


def test_a_task_that_the_worker_lacks_fails_and_can_be_rerun(project, redis_url):
    source = """
    if os.getenv("HAS_TASK"):
        @app.task(name="new")
        def new():
            note("new")

    app.conf.beat_schedule = {"new": {"task": "new", "schedule": every("day", immediately=True)}}
    """
    project.write(source, broker=redis_url, backend=redis_url, task_ignore_result=True)
    old = project.worker()
    project.beat(HAS_TASK="1")
    wait_for(lambda: states(project, "new") == ["failed"])
    [run], schedule = runs(project, "new"), Schedule(project.app())
    assert run.error.startswith("NotRegistered")
    wait_for(lambda: project.run("schedule", "show", "new").stdout.count("failing"))
    old.kill()
    project.worker(HAS_TASK="1")
    planned = datetime.fromtimestamp(run.first / 1e6, UTC).isoformat()
    project.run("schedule", "rerun", "new", planned, HAS_TASK="1").check_returncode()
    wait_for(lambda: schedule.history("new")[0].state == "succeeded")
    assert len(project.notes("new")) == 1


def test_history_keeps_the_error_of_each_attempt(project, redis_url):
    source = """
    @every("1 year", name="flaky", immediately=True)
    @app.task(bind=True)
    def flaky(self):
        if self.request.retries < 2:
            raise self.retry(exc=OSError(f"number {self.request.retries}"), countdown=0.5)
    """
    project.write(source, broker=redis_url, backend=redis_url)
    project.worker(pool="prefork", concurrency=1)
    project.beat()
    schedule = Schedule(project.app())
    wait_for(lambda: states(project, "flaky") == ["succeeded"] and not schedule.status().running)
    [run] = schedule.history("flaky")
    assert [(each.attempt, each.error) for each in run.retries] == [
        (1, "OSError: number 0"),
        (2, "OSError: number 1"),
    ]
    assert run.error is None and run.retries[0].finished_at < run.retries[1].finished_at


def test_a_run_that_waits_for_its_retry_is_retrying_and_shows_why(project, redis_url):
    source = """
    @app.task(name="flaky", autoretry_for=(KeyError,), default_retry_delay=600)
    def flaky():
        raise KeyError("no rates")
    """
    project.write(source, broker=redis_url, backend=redis_url)
    sender, worker = Sender(project), project.worker()
    sender.send("flaky")
    wait_for(lambda: worker.log.count("] received") == 2)  # The worker now holds the retry.
    wait_for(lambda: "no rates" in sender.runs("flaky")[0].error)
    assert sender.states("flaky") == ["retrying"]


def test_a_pool_process_is_not_forked_while_the_store_has_sqlite_locked(project, redis_url):
    source = """
    import threading
    from anchorbeat.store.drivers.sql import database, writers
    from anchorbeat.worker.guard import Guard

    # Each fork is made to come in the middle of a transaction, such as a heartbeat's.
    Guard.timings = Guard.timings._replace(heartbeat=200_000)
    write, is_writing = writers.SQLiteWriter.write, threading.Event()

    def write_slowly(*arguments):
        is_writing.set()
        time.sleep(0.05)
        is_writing.clear()
        return write(*arguments)

    writers.SQLiteWriter.write = write_slowly
    os.register_at_fork(before=lambda: is_writing.wait(0.5))

    @app.task(name="work")
    def work():
        pass
    """
    project.write(source, broker=redis_url)
    sender = Sender(project)
    sender.app.backend.get_state("any")  # Creates the tables, or pool processes would race to.
    ids = [sender.send("work", run=run) for run in range(6)]
    options = {"pool": "prefork", "concurrency": 2, START_METHOD: "fork"}
    worker = project.worker("--max-tasks-per-child=1", **options)
    wait_for(lambda: sender.states("work") == ["succeeded"] * 6 or "locked" in worker.log)
    assert "locked" not in worker.log
    assert {sender.app.backend.get_state(each) for each in ids} == {"SUCCESS"}


def test_a_full_gevent_pool_loses_no_waiting_run_and_can_be_cancelled(
    project, rabbitmq_url, redis_url
):
    entries = """
app.conf.beat_schedule = {
    "long": {"task": "work", "schedule": every(0.25), "args": ["long", "go"]},
    "stuck": {"task": "work", "schedule": every("day"), "args": ["stuck", "never"]},
}
"""
    settings = {"anchorbeat_history_length": 1000, "worker_prefetch_multiplier": 200}
    project.write(IMPATIENT + WORK + entries, broker=rabbitmq_url, backend=redis_url, **settings)
    project.run("schedule", "run", "stuck").check_returncode()
    project.worker(pool="gevent", concurrency=2)
    project.wait_for_notes("stuck")
    for _ in range(2):  # One fills the pool, and the consumer waits with the other in its hands.
        project.app().send_task("work", ["ordinary", "go"], ignore_result=True)
    project.wait_for_notes("ordinary")
    project.beat()
    wait_for(lambda: len(runs(project, "long")) > 28)  # Ample time to be taken for lost.
    assert set(states(project, "long")) == {"queued"}

    project.run("schedule", "cancel", "stuck").check_returncode()
    wait_for(lambda: states(project, "stuck") == ["revoked"])
    (project.folder / "go").touch()
    wait_for(lambda: states(project, "long")[:28] == ["succeeded"] * 28)
    assert set(Counter(note["planned"] for note in project.notes("long")).values()) == {1}


def test_a_worker_without_prefetch_takes_one_run_at_a_time(project, redis_url):
    if celery.VERSION < (5, 6):
        pytest.skip("This Celery has no worker_disable_prefetch")
    project.write(WORK, broker=redis_url, backend=redis_url, worker_disable_prefetch=True)
    sender, broker = Sender(project), Redis.from_url(redis_url)
    for run in range(4):
        sender.send("work", "work", "work", "go", run=run)
    project.worker(pool="prefork", concurrency=1)
    project.wait_for_notes("work")
    time.sleep(0.5)  # In which it would take more.
    assert broker.llen("celery") == 3
    (project.folder / "go").touch()
    wait_for(lambda: sender.states("work") == ["succeeded"] * 4)


def test_a_redelivery_that_loses_leaves_the_result_alone(project, redis_url):
    project.write(WORK, broker=redis_url, backend=redis_url, task_track_started=True)
    sender, broker = Sender(project), Redis.from_url(redis_url)
    sender.app.send_task("work", ["busy", "go"], ignore_result=True)
    task_id = sender.send("fails", "work", "fails", None, True)
    message = broker.lindex("celery", 0)
    first = project.worker(pool="prefork", concurrency=1)
    wait_for(lambda: first.log.count("] received") == 2)
    assert sender.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=60)
    time.sleep(1.5)  # Its last request to Redis for a message is still open for a second.
    project.worker()
    broker.lpush("celery", message)  # As kombu does when the visibility timeout has passed.
    wait_for(lambda: sender.states("fails") == ["failed"])
    (project.folder / "go").touch()
    first.wait_for_log("Dropped a copy")
    wait_for(lambda: not broker.exists("unacked"))
    assert sender.app.backend.get_state(task_id) == "FAILURE"
    assert len(project.notes("fails")) == 1


def cancel(sender, name):
    def mark(tx):
        record = tx.get(RUNS, key)
        record.cancel(record.sent_at, "Cancelled")
        tx.put(RUNS, key, record)

    [key] = [key for key, _ in sender.repository.scan(RUNS) if key.name == name]
    sender.repository.transact(mark)


def test_a_cancel_is_recorded_although_the_worker_holds_the_message_twice(project, redis_url):
    project.write(WORK, broker=redis_url, backend=redis_url)
    sender, broker = Sender(project), Redis.from_url(redis_url)
    sender.app.send_task("work", ["busy", "go"], ignore_result=True)
    sender.send("twice", "work", "twice", "never")
    broker.lpush("celery", broker.lindex("celery", 0))  # As after the visibility timeout.
    worker = project.worker(pool="prefork", concurrency=1)
    wait_for(lambda: worker.log.count("] received") == 3)
    (project.folder / "go").touch()
    project.wait_for_notes("twice")
    cancel(sender, "twice")
    wait_for(lambda: sender.states("twice") != ["running"])
    assert (sender.states("twice"), len(project.notes("twice"))) == (["revoked"], 1)


def test_a_worker_outlives_a_cancel_that_the_result_backend_refuses(project, redis_url):
    source = """
def refuse(*_, **__):
    raise RuntimeError("The backend is away")

type(app.backend).mark_as_revoked = refuse
"""
    project.write(WORK + source, broker=redis_url, backend=redis_url)
    sender, worker = Sender(project), project.worker(pool="prefork", concurrency=1)
    sender.send("stuck", "work", "stuck", "never")
    project.wait_for_notes("stuck")
    cancel(sender, "stuck")
    worker.wait_for_log("The backend is away")
    sender.send("next", "work")
    wait_for(lambda: sender.states("next") == ["succeeded"] or worker.poll() is not None)
    assert worker.poll() is None


def test_a_worker_does_without_the_redis_package(project):
    project.write('import sys\nsys.modules["redis"] = None\n' + WORK)
    sender = Sender(project)
    sender.send("work")
    project.worker()
    wait_for(lambda: sender.states("work") == ["succeeded"])

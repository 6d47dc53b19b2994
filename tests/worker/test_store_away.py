"""Real workers whose store is slow, away or missing."""

import time
from collections import Counter

import pytest

from anchorbeat.store.tables import WORKERS
from tests.project import wait_for
from tests.servers import Proxy
from tests.worker.rig import Sender

TASKS = """
from anchorbeat.worker.guard import Guard

Guard.timings = Guard.timings._replace(cut_off=int(os.getenv("CUT_OFF", 500_000)))
app.conf.anchorbeat_store_url = os.getenv("STORE")

@app.task(name="work", ignore_result=True)
def work(label="scheduled", seconds=0):
    note(label)
    time.sleep(seconds)
"""


def assert_each_ran_once(project, sender, number):
    wait_for(lambda: sender.states("work") == ["succeeded"] * number)
    executions = Counter(note["planned"] for note in project.notes("scheduled"))
    assert list(executions.values()) == [1] * number


@pytest.mark.parametrize(
    ("broker", "pool", "fault"),
    [("rabbitmq_url", "threads", "refuse"), ("redis_url", "gevent", "black_hole")],
)
def test_other_tasks_pass_while_the_store_is_away_and_it_may_return_slow(
    project, request, redis_server, redis_url, broker, pool, fault
):
    project.write(TASKS, broker=request.getfixturevalue(broker), backend=redis_url)
    sender = Sender(project)
    with Proxy(redis_server) as store:
        worker = project.worker(pool=pool, STORE=store.through(redis_url)).wait_for_log("ready.")
        getattr(store, fault)()
        for run in range(50):  # Many more than the worker prefetches.
            sender.send("work", run=run, copies=2)
        sender.app.send_task("work", ["ordinary"], ignore_result=True)
        project.wait_for_notes("ordinary")
        assert not project.notes("scheduled")

        # A slow store is waited for, so an ordinary task now takes its turn behind the runs.
        store.restore()
        store.delay(0.6)
        sender.app.send_task("work", ["ordinary"], ignore_result=True)
        project.wait_for_notes("scheduled")
        store.restore()
        project.wait_for_notes("ordinary", 2)
        assert_each_ran_once(project, sender, 50)
        worker.terminate()
        assert worker.wait(30) == 0
    assert "Traceback" not in worker.log


def test_a_solo_worker_obeys_sigterm_between_the_runs_that_it_has_held(
    project, redis_server, redis_url
):
    project.write(TASKS, broker=redis_url, backend=redis_url)
    sender = Sender(project)
    with Proxy(redis_server) as store:
        store.black_hole()
        for run in range(30):
            sender.send("work", "work", "scheduled", 0.3, run=run)
        sender.app.send_task("work", ["ordinary"], ignore_result=True)
        worker = project.worker(pool="solo", STORE=store.through(redis_url))
        project.wait_for_notes("ordinary")
        store.restore()
        project.wait_for_notes("scheduled")
        worker.terminate()
        assert worker.wait(30) == 0
    assert len(project.notes("scheduled")) < 30
    project.worker(concurrency=30)
    assert_each_ran_once(project, sender, 30)


def test_a_worker_that_cannot_reach_the_store_leaves_the_runs_to_one_that_can(
    project, redis_server, redis_url
):
    project.write(TASKS, broker=redis_url, backend=redis_url)
    sender = Sender(project)
    with Proxy(redis_server) as store:
        store.refuse()
        for run in range(20):
            sender.send("work", run=run)
        cut_off = project.worker("-ncut-off@host", STORE=store.through(redis_url))
        cut_off.wait_for_log("Giving scheduled tasks back")
        project.worker()
        assert_each_ran_once(project, sender, 20)
        wait_for(
            lambda: any("cut-off@host" in w.cut_off for _, w in sender.repository.scan(WORKERS))
        )
    assert cut_off.log.count("Giving scheduled tasks back") == 1


def test_a_worker_with_no_store_runs_without_the_guard(project, redis_url):
    sender = Sender(project.write(TASKS, broker=redis_url, backend=redis_url))
    worker = project.write(TASKS, broker=redis_url, backend="disabled").worker()
    sender.send("work", copies=2)
    project.wait_for_notes("scheduled", 2)
    assert worker.log.count("without the check for copies") == 1


def test_a_store_that_freezes_as_a_run_reaches_the_pool_does_not_use_up_its_time_limit(
    project, redis_server, redis_url
):
    source = """
@app.task(name="blocks", ignore_result=True)
def blocks():
    while not os.path.exists("go"):
        time.sleep(0.02)
"""
    project.write(TASKS + source, broker=redis_url, backend=redis_url)
    sender = Sender(project)
    sender.app.send_task("blocks", ignore_result=True)
    sender.send("work", time_limit=2)
    with Proxy(redis_server) as store:
        worker = project.worker(pool="prefork", concurrency=1, STORE=store.through(redis_url))
        wait_for(lambda: worker.log.count("] received") == 2)
        store.black_hole()
        (project.folder / "go").touch()
        sender.app.send_task("work", ["ordinary"], ignore_result=True)
        project.wait_for_notes("ordinary")
        time.sleep(3)  # Longer than the time limit.
        store.restore()
        assert_each_ran_once(project, sender, 1)
    assert "time limit" not in worker.log


def test_a_run_with_a_short_time_limit_starts_although_the_store_is_always_slow(
    project, redis_server, redis_url
):
    project.write(TASKS, broker=redis_url, backend=redis_url)
    sender = Sender(project)
    sender.send("work", time_limit=2)
    with Proxy(redis_server) as store:
        store.delay(0.3)  # More than a tenth of the limit.
        project.worker(pool="prefork", concurrency=1, STORE=store.through(redis_url))
        assert_each_ran_once(project, sender, 1)


def test_other_tasks_pass_on_a_quorum_queue_whose_prefetch_cannot_grow(
    project, rabbitmq_url, redis_server, redis_url
):
    settings = {"task_default_queue_type": "quorum", "task_default_exchange_type": "topic"}
    project.write(TASKS, broker=rabbitmq_url, backend=redis_url, **settings)
    sender = Sender(project)
    for run in range(100):
        sender.send("work", run=run)
    sender.app.send_task("work", ["ordinary"], ignore_result=True)
    with Proxy(redis_server) as store:
        store.refuse()
        # Holding each prefetched message for the 3 s that is usual would take five minutes.
        options = {"pool": "prefork", "concurrency": 1, "CUT_OFF": "3000000"}
        worker = project.worker(
            "--prefetch-multiplier=1", STORE=store.through(redis_url), **options
        )
        project.wait_for_notes("ordinary")
        assert "Global QoS is disabled" in worker.log and not project.notes("scheduled")
        store.restore()
        assert_each_ran_once(project, sender, 100)

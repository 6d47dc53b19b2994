"""Overlap control with a real beat and real workers."""

import os
import signal
import time
from itertools import pairwise

import pytest

from anchorbeat.integration.stores import open_store
from anchorbeat.repository import journal
from tests.engine.rig import repository_of
from tests.integration.worker.rig import send
from tests.project import wait_for

TASKS = """
from celery import group
from anchorbeat.model import flight
from anchorbeat.repository import overlap
from anchorbeat.integration.worker.guard import Guard, Timings

# The real figures are 30 s and 10 minutes, which no test can wait for.
patience = flight.Patience(3_000_000, int(os.getenv("QUEUED", 60_000_000)))
Guard.timings = Timings(patience)
flight.HELD, overlap.QUEUED = patience  # For beat.

@app.task(name="work", bind=True)
def work(self, *args, seconds=0, gate=None, retries=0, fails=False):
    note("start")
    time.sleep(seconds)
    while gate and not os.path.exists(gate):
        time.sleep(0.02)
    if self.request.retries < retries:
        self.retry(countdown=0.3)
    note("end")
    assert not fails

def declare(name, task="work", every_seconds=0.25, **options):
    app.conf.beat_schedule[name] = {"task": task, "schedule": every(every_seconds, **options)}
"""


def history(project, name):
    return journal.history_of(repository_of(open_store(project.app())), name)


def spans(project, name, **facts):
    """Return each finished run's planned time, first start and last end, in order of starting."""
    starts, ends = (project.notes(what, entry=name, **facts) for what in ("start", "end"))
    ended = {note["planned"]: note["at"] for note in ends}
    began = {note["planned"]: note["at"] for note in reversed(starts)}
    return sorted(((p, began[p], ended[p]) for p in ended if p in began), key=lambda span: span[1])


def assert_apart(spans):
    assert all(earlier[2] <= later[1] for earlier, later in pairwise(spans))


def test_runs_never_overlap_across_workers(project, redis_url):
    entries = """
declare("skip", overlap="skip", kwargs={"seconds": 0.6})
declare("retrying", overlap="skip", kwargs={"retries": 2})
declare("failing", overlap="skip", kwargs={"seconds": 0.3, "fails": True})
declare("expiring", overlap="skip", options={"expires": 0.0001})
declare("wait", overlap="wait", kwargs={"seconds": 0.4})
declare("tenants", overlap="wait", kwargs={"seconds": 0.3}, for_each=lambda run: [(1, ()), (2, ())])
steps = work.si(seconds=0.2) | group(work.si(seconds=0.1), work.si(seconds=0.3)) | work.si()
declare("canvas", steps, overlap="wait")
"""
    project.write(TASKS + entries, broker=redis_url, backend=redis_url)
    for worker in [project.worker(concurrency=8), project.worker(pool="prefork", concurrency=4)]:
        worker.wait_for_log("ready.")
    project.beat()
    names = ["skip", "retrying", "failing", "wait", "canvas"]
    wait_for(lambda: all(len(spans(project, name)) >= 5 for name in names))

    for name in names:
        assert_apart(spans(project, name))
    for found in [spans(project, "wait"), *(spans(project, "tenants", key=key) for key in "12")]:
        assert_apart(found)
        assert {later[0] - earlier[0] for earlier, later in pairwise(found)} == {0.25}
    recorded = sorted(history(project, "skip"), key=lambda outcome: outcome.first)
    assert {outcome.kind for outcome in recorded} == {"sent", "overlap"}
    assert {later.first - earlier.last for earlier, later in pairwise(recorded)} == {250_000}
    assert sum(outcome.kind == "sent" for outcome in history(project, "expiring")) > 3


def test_a_run_lasts_exactly_as_long_as_what_replaces_its_task(project, redis_url):
    entries = """
@app.task(name="replaced", bind=True)
def replaced(self, *_, by):
    return self.replace(app.signature(by))

slow, failing = work.si(seconds=0.3), work.si(fails=True)
declare("in a chain", replaced.si(by=slow) | work.si(), overlap="wait")
declare("by a group", replaced.si(by=group(slow, work.si())) | work.si(), overlap="wait")
declare("nested", replaced.si(by=replaced.si(by=slow) | work.si()), overlap="wait")
declare("failing", replaced.si(by=slow | failing | work.si()), overlap="wait")
"""
    project.write(TASKS + entries, broker=redis_url, backend=redis_url)
    project.worker(concurrency=8).wait_for_log("ready.")
    project.beat(QUEUED="600000000")
    for name in ["in a chain", "by a group", "nested", "failing"]:
        wait_for(lambda name=name: len(spans(project, name)) >= 3)
        assert_apart(spans(project, name))


@pytest.mark.parametrize("victim", ["child", "worker"])
def test_a_long_task_keeps_its_entry_until_it_is_killed(project, redis_url, victim):
    entry = 'declare("long", overlap="skip", kwargs={"gate": "go"})'
    project.write(TASKS + entry, broker=redis_url, backend=redis_url)
    worker = project.worker(pool="prefork", concurrency=2)
    project.beat()
    [first] = project.wait_for_notes("start")
    time.sleep(4.5)  # Longer than a flight lasts by itself.
    assert len(project.notes("start")) == 1

    if victim == "child":
        os.kill(first["pid"], signal.SIGKILL)
    else:
        worker.kill()
        project.worker()
    project.wait_for_notes("start", 2)


def test_a_worker_that_returns_runs_one_of_the_runs_that_piled_up(project, redis_url):
    project.write(TASKS, broker=redis_url, backend=redis_url)
    app = project.app()
    ids = [send(app, "work", run=run, overlap="skip") for run in range(4)]
    project.worker()
    wait_for(lambda: all(app.AsyncResult(task_id).ready() for task_id in ids))
    assert [app.AsyncResult(task_id).state for task_id in ids] == ["SUCCESS", *["REVOKED"] * 3]
    assert sum(outcome.runs for outcome in history(project, "work")) == 3


def test_skip_queues_one_run_while_no_worker_is_there(project, redis_url):
    project.write(TASKS + 'declare("skip", overlap="skip")', broker=redis_url, backend=redis_url)
    project.beat()
    wait_for(lambda: sum(outcome.runs for outcome in history(project, "skip")) > 8)
    [queued] = [outcome for outcome in history(project, "skip") if outcome.kind == "sent"]
    returned = time.time()
    project.worker()
    planned = [note["planned"] for note in project.wait_for_notes("start", 3)]
    assert planned[0] == queued.first / 1e6 and planned[1] > returned


def test_a_waiting_run_that_was_purged_is_sent_again(project, redis_url):
    project.write(TASKS + 'declare("wait", overlap="wait")', broker=redis_url, backend=redis_url)
    project.beat(QUEUED="1000000")
    [purged] = wait_for(lambda: history(project, "wait"))
    wait_for(project.app().control.purge)
    project.worker()
    planned = [note["planned"] for note in project.wait_for_notes("start", 3)]
    assert planned[:3] == [purged.first / 1e6 + n / 4 for n in range(3)]


def test_a_run_that_arrives_while_another_is_running_waits_outside_the_pool(project, redis_url):
    project.write(
        TASKS + "work.run.__kwdefaults__['gate'] = 'go'", broker=redis_url, backend=redis_url
    )
    app = project.app()
    for run in (0, 2, 1):
        send(app, "work", run=run, overlap="wait")
    app.send_task("work", kwargs={"gate": None})
    project.worker(concurrency=2)
    project.wait_for_notes("end")
    assert len(project.notes("start", entry="work")) == 1

    (project.folder / "go").touch()
    project.wait_for_notes("end", 4)
    found = spans(project, "work")
    assert_apart(found)
    assert found == sorted(found)

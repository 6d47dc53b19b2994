"""Overlap control and recovery, with a real beat and real workers."""

import time
from itertools import pairwise

import pytest

from anchorbeat import Schedule, at
from tests.project import wait_for
from tests.servers import Proxy
from tests.worker.rig import IMPATIENT, Sender, history, runs

KEEP_ALL = {"anchorbeat_history_length": 1000}
TASKS = """
from celery import group

@app.task(name="work", bind=True, ignore_result=False)
def work(self, *args, seconds=0, gate=None, retries=0, fails=False):
    last = current_run() and current_run().last_success_at
    note("start", last=last and last.timestamp())
    try:
        time.sleep(seconds)
        while gate and not os.path.exists(gate):
            time.sleep(0.02)
        if self.request.retries < retries:
            self.retry(countdown=0.3)
    finally:
        note("end")
    assert not fails

@app.task(name="replaced", bind=True)
def replaced(self, *_, by):
    return self.replace(app.signature(by))

def declare(name, task="work", every_seconds=0.25, **options):
    app.conf.beat_schedule[name] = {"task": task, "schedule": every(every_seconds, **options)}
"""


def spans(project, name, **facts):
    """Return each finished run's planned time, first start and last end, in order of starting."""
    starts, ends = (project.notes(what, entry=name, **facts) for what in ("start", "end"))
    ended = {note["planned"]: note["at"] for note in ends}
    began = {note["planned"]: note["at"] for note in reversed(starts)}
    return sorted(((p, began[p], ended[p]) for p in ended if p in began), key=lambda span: span[1])


def assert_apart(spans):
    assert all(earlier[2] <= later[1] for earlier, later in pairwise(spans))


def states(project, name):
    return [run.state for run in runs(project, name)]


def test_runs_never_overlap_across_workers(project, redis_url):
    entries = """
declare("skip", overlap="skip", kwargs={"seconds": 0.6})
declare("retrying", overlap="skip", kwargs={"retries": 2})
declare("failing", overlap="skip", kwargs={"seconds": 0.3, "fails": True})
declare("expiring", overlap="skip", options={"expires": 0.0001})
declare("wait", overlap="wait", kwargs={"seconds": 0.4})
declare("tenants", overlap="wait", kwargs={"seconds": 0.3}, for_each=lambda run: [(1, ()), (2, ())])
declare("one bad", every_seconds=1, for_each=lambda run: [(1, ()), (2, {"fails": True})])
slow, failing = work.si(seconds=0.3), work.si(fails=True)
declare("canvas", work.si(seconds=0.2) | group(work.si(), slow) | work.si(), overlap="wait")
declare("in a chain", replaced.si(by=slow) | work.si(), overlap="wait")
declare("by a group", replaced.si(by=group(slow, work.si())) | work.si(), overlap="wait")
declare("nested", replaced.si(by=replaced.si(by=slow) | work.si()), overlap="wait")
declare("in vain", replaced.si(by=slow | failing | work.si()), overlap="wait")
"""
    project.write(TASKS + entries, broker=redis_url, backend=redis_url, **KEEP_ALL)
    for worker in [project.worker(concurrency=12), project.worker(pool="prefork", concurrency=4)]:
        worker.wait_for_log("ready.")
    project.beat()
    well = ["skip", "retrying", "wait", "canvas", "in a chain", "by a group", "nested"]
    endings = dict.fromkeys([*well, "tenants"], "succeeded") | {"expiring": "expired"}
    endings |= dict.fromkeys(["failing", "in vain", "one bad"], "failed")
    for name, state in endings.items():
        wait_for(lambda name=name: sum(run.is_finished for run in runs(project, name)[:3]) == 3)
        assert states(project, name)[:3] == [state] * 3, name

    for name in [*well, "failing", "in vain"]:
        assert_apart(spans(project, name))
    for found in [spans(project, "wait"), *(spans(project, "tenants", key=key) for key in "12")]:
        assert_apart(found)
        assert {later[0] - earlier[0] for earlier, later in pairwise(found)} == {0.25}
    assert runs(project, "one bad")[0].counts == {"succeeded": 1, "failed": 1}
    assert {outcome.kind for outcome in history(project, "skip").others} == {"overlap"}
    for name, facts in [("skip", {}), ("tenants", {"key": "2"})]:
        starts = project.notes("start", entry=name, **facts)
        assert [n["last"] for n in starts] == [None, *(n["planned"] for n in starts[:-1])]
    assert {note["last"] for note in project.notes("start", entry="failing")} == {None}


def test_replace_terminates_where_the_pool_can_and_otherwise_waits(project, redis_url):
    entries = """
for pool in ("prefork", "gevent", "threads"):
    options = {"kwargs": {"gate": "go"}, "options": {"queue": pool}}
    declare(pool, every_seconds=1, overlap="replace", **options)
"""
    project.write(IMPATIENT + TASKS + entries, broker=redis_url, backend=redis_url, **KEEP_ALL)
    for worker in [project.worker(f"-Q{p}", pool=p) for p in ("prefork", "gevent", "threads")]:
        worker.wait_for_log("ready.")
    project.beat()
    for pool in ("prefork", "gevent"):
        project.wait_for_notes("start", 3, entry=pool)
        first = runs(project, pool)[0]
        assert (first.state, first.error) == ("revoked", "Terminated")
        assert_apart(spans(project, pool))
    assert len(project.notes("start", entry="threads")) == 1
    (project.folder / "go").touch()
    project.wait_for_notes("end", 2, entry="threads")
    assert_apart(spans(project, "threads"))
    assert states(project, "threads")[:2] == ["succeeded", "revoked"]


def test_a_long_task_keeps_its_entry_through_a_frozen_store_until_its_worker_dies(
    project, redis_server, redis_url
):
    entries = """
declare("long", overlap="skip", kwargs={"gate": "go"})
if os.getenv("MORE"):
    declare("wait", overlap="wait")
"""
    with Proxy(redis_server) as store:
        url = store.through(redis_url)
        project.write(
            IMPATIENT + TASKS + entries, broker=redis_url, backend=url, task_ignore_result=True
        )
        worker, beat = project.worker(pool="prefork", concurrency=1), project.beat()
        project.wait_for_notes("start")
        store.black_hole()
        time.sleep(4)  # Longer than it takes to find a worker dead.
        store.restore()
        thawed = time.time() * 1e6
        wait_for(lambda: any(skip.last > thawed + 2e6 for skip in history(project, "long").others))
        assert states(project, "long") == ["running"]

        # The worker prefetches the first run of another entry, and dies with it.
        beat.terminate(), beat.wait()
        project.beat(MORE="1")
        wait_for(lambda: worker.log.count("] received") == 2)
        [prefetched] = runs(project, "wait")
        worker.kill()
        project.worker()
        planned = [note["planned"] for note in project.wait_for_notes("start", 3, entry="wait")]
        assert planned[:3] == [prefetched.first / 1e6 + n / 4 for n in range(3)]
        project.wait_for_notes("start", 2, entry="long")
        assert states(project, "long") == ["interrupted", "running"]


def test_purged_runs_are_sent_again_if_they_are_the_newest(project, rabbitmq_url, redis_url):
    entries = """
declare("wait", overlap="wait")
declare("skip", overlap="skip")
declare("allow")
"""
    project.write(IMPATIENT + TASKS + entries, broker=rabbitmq_url, backend=redis_url, **KEEP_ALL)
    # A one-off in the code would not run at all if beat took until after its time to start.
    schedule = Schedule(project.app())
    schedule.add("once", "work", at(schedule.now()))
    project.beat()
    wait_for(lambda: len(runs(project, "allow")) > 4 and runs(project, "once"))
    assert project.app().control.purge() > 7
    # One run stands in the queue for all that would overlap it.
    purged = {name: runs(project, name) for name in ("wait", "skip", "once")}
    project.worker()
    for name, [run] in purged.items():
        assert project.wait_for_notes("start", entry=name)[0]["planned"] == run.first / 1e6
        wait_for(lambda name=name: states(project, name)[0] == "succeeded")
    wait_for(lambda: states(project, "allow")[:4] == ["lost"] * 4)
    assert len(project.notes("start", entry="once")) == 1


def test_runs_that_piled_up_are_skipped_or_wait_outside_the_pool(project, redis_url):
    project.write(TASKS, broker=redis_url, backend=redis_url)
    sender, gated = Sender(project), {"kwargs": {"gate": "go"}}
    ids = [sender.send("skip", "work", run=run, overlap="skip", **gated) for run in range(4)]
    for run in (0, 2, 1):
        sender.send("wait", "work", run=run, overlap="wait", **gated)
    sender.app.send_task("work", ignore_result=True)
    project.worker(concurrency=3)
    project.wait_for_notes("end")
    project.wait_for_notes("start", entry="wait")
    wait_for(lambda: all(sender.app.backend.get_state(each) == "REVOKED" for each in ids[1:]))
    assert len(project.wait_for_notes("start", 3)) == 3

    (project.folder / "go").touch()
    project.wait_for_notes("end", 5)
    found = spans(project, "wait")
    assert_apart(found)
    assert found == sorted(found)
    assert sum(outcome.runs for outcome in history(project, "skip").others) == 3


@pytest.mark.parametrize("pool", ["gevent", "eventlet"])
def test_a_task_that_never_yields_does_not_make_its_worker_look_dead(project, redis_url, pool):
    source = """
@app.task(name="computes")
def computes():
    note("start")
    while not os.path.exists("go"):
        pass

declare("long", "computes", overlap="skip")
"""
    settings = {"anchorbeat_store_url": redis_url}
    project.write(IMPATIENT + TASKS + source, broker=redis_url, backend="disabled", **settings)
    project.worker(pool=pool).wait_for_log("ready.")
    project.beat()
    [start] = project.wait_for_notes("start")

    def has_outlasted_a_dead_worker():
        past = history(project, "long")
        return any(each.last > (start["at"] + 5) * 1e6 for each in past.outcomes)

    try:
        wait_for(has_outlasted_a_dead_worker)
        assert states(project, "long") == ["running"]
    finally:
        (project.folder / "go").touch()

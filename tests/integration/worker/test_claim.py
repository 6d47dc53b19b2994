"""A real worker, with no line about anchorbeat in its set-up, executes each run once."""

import os
import signal

import pytest
from celery import chord, group

from tests.integration.worker.rig import EIGHT_O_CLOCK, send
from tests.project import wait_for
from tests.servers import Proxy

TASKS = """
from celery import Task, signals

class Hooked(Task):
    def before_start(self, task_id, args, kwargs):
        note("before_start")

@app.task(name="mark")
def mark(*args):
    note("mark", label=args[-1])
    return args[-1]

@app.task(name="fail", base=Hooked)
def fail():
    note("fail")
    raise ValueError

@app.task(name="flaky", bind=True, autoretry_for=(KeyError,), default_retry_delay=0.1)
def flaky(self):
    run = current_run()
    note("flaky", previous=run.previous_at.isoformat(), scheduled=run.scheduled_at.isoformat())
    if self.request.retries == 0:
        self.retry()
    if self.request.retries == 1:
        raise KeyError

@app.task(name="replaced", bind=True)
def replaced(self):
    note("replaced")
    return self.replace(mark.si("first part") | mark.si("second part"))

@app.task(name="parent")
def parent():
    mark.delay("child")

@app.task(name="dies", acks_late=True, reject_on_worker_lost=True)
def dies():
    note("dies")
    time.sleep(600 if not os.path.exists("survive") else 0)
"""


def labels(project):
    return sorted(note["label"] for note in project.notes("mark"))


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_copies_are_dropped_and_celerys_own_repeats_pass(project, redis_url, pool):
    project.write(TASKS, broker=redis_url, backend=redis_url, task_track_started=True)
    worker, app = project.worker(pool=pool, concurrency=2), project.app()
    errback, callback = (app.signature("mark", (n,), immutable=True) for n in ("errback", "link"))

    failed = send(app, "fail", link_error=errback)
    send(app, "mark", "plain", copies=3, link=callback)
    send(app, "flaky", copies=2)
    replaced = send(app, "replaced", copies=2)
    send(app, "parent", copies=2)
    (
        app.send_task("mark", ("by hand",), task_id="same"),
        app.send_task("mark", ("by hand",), task_id="same"),
    )
    wait_for(lambda: app.AsyncResult(failed).state == "FAILURE")
    send(app, "fail", link_error=errback)
    send(app, "fail", link_error=errback, expires=0.001)

    wait_for(lambda: worker.log.count("Dropped a copy") == 7 and len(labels(project)) >= 8)
    assert labels(project) == [
        *("by hand", "by hand", "child", "errback", "first part", "link", "plain", "second part")
    ]
    assert len(project.notes("fail")) == len(project.notes("before_start")) == 1
    assert app.AsyncResult(failed).state == "FAILURE"
    assert app.AsyncResult(replaced).get(timeout=30) == "second part"
    assert project.notes("mark", label="second part")[0]["entry"] == "replaced"
    assert "entry" not in project.notes("mark", label="child")[0]
    # Every attempt sees the planned times, however late it is.
    attempts = [(n["previous"], n["scheduled"]) for n in project.wait_for_notes("flaky", 3)]
    assert attempts == [("2026-01-05T06:00:00+00:00", "2026-01-05T08:00:00+00:00")] * 3


def test_a_late_acknowledged_task_runs_again_after_its_process_dies(project, redis_url):
    project.write(TASKS, broker=redis_url, backend=redis_url)
    project.worker(pool="prefork", concurrency=1)
    task_id = send(project.app(), "dies")
    [first] = project.wait_for_notes("dies")
    (project.folder / "survive").touch()
    os.kill(first["pid"], signal.SIGKILL)
    wait_for(lambda: project.app().AsyncResult(task_id).state == "SUCCESS")
    assert len(project.notes("dies")) == 2


def test_protocol_1_messages_are_claimed_too(project):
    project.write(TASKS, task_protocol=1)
    worker = project.worker()
    send(project.app(), "mark", "old", copies=2)
    worker.wait_for_log("Dropped a copy")
    [note] = project.wait_for_notes("mark")
    assert note["planned"] * 1e6 == EIGHT_O_CLOCK


@pytest.mark.parametrize("backend", ["redis", "sqlite"])
def test_each_step_of_a_canvas_executes_once(project, redis_url, backend):
    project.write(TASKS, broker=redis_url, backend=redis_url if backend == "redis" else None)
    worker, app = project.worker(), project.app()

    def mark(label):
        return app.signature("mark", (label,))

    canvases = {
        "chain": mark("a1") | mark("a2") | mark("a3"),
        "group": group(mark("b1"), mark("b2") | mark("b3"), app=app),
        "chord": chord([mark("c1"), mark("c2")], mark("c3"), app=app),
        "mixed": mark("d1") | group(mark("d2"), mark("d3"), app=app) | mark("d4") | mark("d5"),
    }
    ids = {name: send(app, name, canvas=canvas, copies=2) for name, canvas in canvases.items()}
    for name, last in {"chain": "a3", "chord": "c3", "mixed": "d5"}.items():
        assert app.AsyncResult(ids[name]).get(timeout=60) == last
    copies = 6 if backend == "redis" else 7  # Without Redis, each copy of a chord sends its body.
    wait_for(lambda: worker.log.count("Dropped a copy") == copies and len(labels(project)) >= 14)
    sizes = {"a": 3, "b": 3, "c": 3, "d": 5}
    assert labels(project) == [f"{x}{n + 1}" for x, size in sizes.items() for n in range(size)]
    assert {note["entry"] for note in project.notes("mark")} == set(canvases)


@pytest.mark.parametrize("fault", ["refuse", "black_hole"])
def test_runs_are_held_back_while_the_store_is_away(project, redis_server, redis_url, fault):
    with Proxy(redis_server) as store:
        url = store.through(redis_url)
        project.write(TASKS, broker=redis_url, backend=redis_url, anchorbeat_store_url=url)
        getattr(store, fault)()
        worker, app = project.worker(concurrency=1), project.app()
        for run in range(6):  # More than the worker prefetches.
            send(app, "mark", "scheduled", copies=2, run=run)
        app.send_task("mark", ("ordinary",))
        project.wait_for_notes("mark", label="ordinary")
        assert labels(project) == ["ordinary"]

        store.restore()
        wait_for(lambda: worker.log.count("Dropped a copy") == 6)
        assert len(project.wait_for_notes("mark", 6, label="scheduled")) == 6
        assert worker.log.count("Holding scheduled tasks back") == 1


def test_a_worker_with_no_store_runs_without_the_guard(project, redis_url):
    project.write(TASKS, broker=redis_url, backend="disabled")
    worker = project.worker()
    send(project.app(), "mark", "unguarded", copies=2)
    project.wait_for_notes("mark", 2)
    assert "without the check for copies" in worker.log

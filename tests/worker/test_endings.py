"""A real worker, with no line about anchorbeat in its set-up, runs each run once and records it."""

import json
import os
import signal
from collections import Counter
from contextlib import closing, suppress
from importlib.util import find_spec

import pytest
from celery import chord, group
from redis import Redis

from tests.project import wait_for
from tests.worker.rig import EIGHT_O_CLOCK, Sender

TASKS = """
import asyncio, sys
from asgiref.sync import async_to_sync
from celery import Task
from celery.exceptions import Ignore, Reject

class Hooked(Task):
    def before_start(self, task_id, args, kwargs):
        note("before_start")

class OwnStrategy(Task):
    @staticmethod
    def Strategy(task, app, consumer):
        def handle(message, body, ack, reject, callbacks):
            note("own strategy")
            message.ack()
        return handle

def is_first(name):
    return not os.path.exists(name) and not open(name, "w").close()

@app.task(name="mark")
def mark(*args):
    last = current_run() and current_run().last_success_at
    note("mark", label=args[-1], last=last and last.isoformat())
    return args[-1]

@app.task(name="fail", base=Hooked)
def fail(*args):
    note("fail")
    raise ValueError("no good")

@app.task(name="flaky", bind=True, autoretry_for=(KeyError,), default_retry_delay=0.1)
def flaky(self):
    run = current_run()
    note("flaky", previous=run.previous_at.isoformat(), scheduled=run.scheduled_at.isoformat())
    if self.request.retries == 0:
        self.retry(headers={"x": 1})
    if self.request.retries == 1:
        raise KeyError

@app.task(name="gives up", autoretry_for=(KeyError,), default_retry_delay=0, max_retries=2)
def gives_up():
    raise KeyError("for good")

@app.task(name="replaced", bind=True)
def replaced(self, by):
    return self.replace(app.signature(by))

@app.task(name="parent", bind=True)
def parent(self):
    mark.delay("child")
    mark.apply_async(["heir"], headers=self.request.headers)

@app.task(name="asynchronous")
def asynchronous():
    async def main():
        note("coroutine")
        await asyncio.to_thread(note, "thread")
    async_to_sync(main)()

@app.task(name="ignores")
def ignores():
    raise Ignore

@app.task(name="stores its state", bind=True)
def stores_its_state(self, state):
    self.update_state(state=state, meta={"exc_type": "KeyError", "exc_message": ["no rates"]})
    raise Ignore

@app.task(name="rejects", acks_late=True)
def rejects(requeue):
    note("rejects")
    if not requeue or is_first("rejected"):
        raise Reject("not now", requeue=requeue)

@app.task(name="fails once", acks_late=True, acks_on_failure_or_timeout=False)
def fails_once():
    assert not is_first("failed")

@app.task(name="exits")
def exits():
    sys.exit(3)

@app.task(name="hangs")
def hangs():
    note("hangs")
    time.sleep(600)

@app.task(name="dies once", acks_late=True, reject_on_worker_lost=True)
def dies_once():
    note("dies once")
    if is_first("died"):
        os.kill(os.getpid(), 9)

@app.task(name="own strategy", base=OwnStrategy)
def own_strategy():
    pass
"""

GREEN = ("gevent", "eventlet")


def labels(project):
    return sorted(note["label"] for note in project.notes("mark"))


def assert_endings(sender, expected):
    """Each entry's runs end as expected: in a state, and with an error that starts so."""

    def found():
        runs = {name: sender.runs(name) for name in expected}
        return {
            name: (runs[name][-1].state, runs[name][-1].error[: len(error)]) if runs[name] else None
            for name, (_, error) in expected.items()
        }

    with suppress(AssertionError):  # The assertion below says which differ.
        wait_for(lambda: found() == expected, 20)
    assert {name: end for name, end in found().items() if end != expected[name]} == {}


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent", "eventlet"])
def test_every_way_that_a_task_can_end_is_recorded(project, redis_url, pool):
    # Some pools have no result backend, and the others have one that keeps nothing.
    backend = redis_url if pool in ("threads", "gevent") else "disabled"
    settings = {"anchorbeat_store_url": redis_url, "task_ignore_result": True}
    project.write(TASKS, broker=redis_url, backend=backend, **settings)
    worker, sender = project.worker(pool=pool, concurrency=3), Sender(project)
    app, expected = sender.app, {}

    def mark(label):
        return app.signature("mark", (label,), immutable=True)

    def case(name, *args, ends, error="", **options):
        expected[name] = ends, error
        return sender.send(name, *args, overlap="skip", **options)

    fail = app.signature("fail")
    case("plain", "mark", "plain", copies=3, link=mark("link"), ends="succeeded")
    case("fail", copies=2, link_error=mark("errback"), ends="failed", error="ValueError: no good")
    case("flaky", copies=2, ends="succeeded")
    case("gives up", ends="failed", error="KeyError: 'for good'")
    case("replaced", "replaced", mark("part 1") | mark("part 2"), ends="succeeded")
    case("replaced in vain", "replaced", fail | mark("never"), ends="failed", error="ValueError")
    case("chain", canvas=mark("step 1") | mark("step 2"), ends="succeeded")
    case("broken chain", canvas=mark("step 3") | fail | mark("never"), ends="failed", error="Val")
    case("parent", ends="succeeded")
    case("ignores", ends="revoked")
    case("own failure", "stores its state", "FAILURE", ends="failed", error="TaskError: {'exc_t")
    case("own success", "stores its state", "SUCCESS", ends="succeeded")
    case("unknown", ends="failed", error="NotRegistered")
    case("unreadable", "mark", "never", serializer="pickle", ends="failed", error="Celery could")
    case("requeued", "rejects", True, ends="succeeded")
    case("rejected", "rejects", False, ends="failed", error="Reject")
    case("expired", "mark", "never", expires=0.001, ends="expired")
    case("bad call", "parent", "too many", ends="failed", error="TypeError")
    case("own strategy", ends="untracked")
    if pool not in GREEN:
        case("asynchronous", ends="succeeded")
    if pool != "solo":
        case("exits", ends="interrupted")
    if pool in ("prefork", "gevent"):
        case("hard limit", "hangs", time_limit=0.5, ends="failed", error="Time")
    if pool == "prefork":
        case("soft limit", "hangs", soft_time_limit=0.5, ends="failed", error="SoftTimeLimit")
        case("dies once", ends="succeeded")
    assert_endings(sender, expected)

    app.control.revoke(case("revoked", "mark", "never", countdown=1.5, ends="revoked"))
    if pool in ("prefork", "gevent"):
        task_id = case("terminated", "hangs", ends="revoked", error="Terminated")
        project.wait_for_notes("hangs", entry="terminated")
        assert sender.states("terminated") == ["running"]
        app.control.revoke(task_id, terminate=True)
    if pool == "prefork":
        case("killed", "hangs", ends="interrupted", error="WorkerLostError")
        os.kill(project.wait_for_notes("hangs", entry="killed")[0]["pid"], signal.SIGKILL)
    # However its run ended, an entry is free for the next.
    for name in ("plain", "fail", "rejected", "own strategy", "exits"):
        sender.send(name, "mark", f"next {name}", run=1, overlap="skip")
        expected[name] = "succeeded", ""
    assert_endings(sender, expected)

    once = ["child", "errback", "heir", "link", "part 1", "part 2", "plain"]
    once += ["step 1", "step 2", "step 3"]
    assert [label for label in labels(project) if "next" not in label] == once
    assert len(project.notes("fail")) == len(project.notes("before_start")) == 3
    assert len(project.notes("rejects")) == 3
    assert len(project.notes("dies once")) == 2 * (pool == "prefork")
    assert worker.log.count("Dropped a copy") == 4
    assert project.notes("mark", label="part 2")[0]["entry"] == "replaced"
    assert not any("entry" in project.notes("mark", label=n)[0] for n in ("child", "heir"))
    for what in ("coroutine", "thread") if pool not in GREEN else ():
        assert project.notes(what, entry="asynchronous")
    # Every attempt sees the planned times, however late it is.
    attempts = [(note["previous"], note["scheduled"]) for note in project.notes("flaky")]
    assert attempts == [("2026-01-05T06:00:00+00:00", "2026-01-05T08:00:00+00:00")] * 3
    assert project.notes("mark", label="next plain")[0]["last"] == "2026-01-05T08:00:00+00:00"
    assert project.notes("mark", label="next fail")[0]["last"] is None
    for name in expected.keys() - {"own strategy", "expired", "revoked", "unknown", "unreadable"}:
        run = sender.runs(name)[0]
        assert run.started_at <= run.finished_at and run.worker.startswith("worker"), name
    run, [note] = sender.runs("plain")[0], project.notes("mark", label="plain")
    assert run.started_at <= note["at"] * 1e6 <= run.finished_at
    assert "Unexpected error" not in worker.log


def test_a_run_that_ends_during_a_warm_shutdown_is_recorded(project, redis_url):
    source = """
    @app.task(name="slow")
    def slow():
        note("slow")
        time.sleep(1)
    """
    project.write(source, broker=redis_url, backend=redis_url)
    worker, sender = project.worker(pool="prefork", concurrency=1), Sender(project)
    sender.send("first", "slow", overlap="skip")
    project.wait_for_notes("slow")
    sender.send("prefetched", "slow")
    wait_for(lambda: sender.states("prefetched"))
    worker.terminate()
    assert worker.wait(30) == 0
    state = "succeeded" if project.notes("slow", entry="prefetched") else "queued"
    assert sender.states("first") + sender.states("prefetched") == ["succeeded", state]


def test_protocol_1_on_a_transport_without_an_event_loop(project):
    project.write(TASKS, task_protocol=1)
    sender = Sender(project)
    worker = project.worker()
    sender.send("old", "mark", "old", copies=2)
    worker.wait_for_log("Dropped a copy")
    wait_for(lambda: sender.states("old") == ["succeeded"])
    [note] = project.notes("mark")
    assert note["planned"] * 1e6 == EIGHT_O_CLOCK


@pytest.mark.parametrize("backend", ["redis", "sqlite"])
def test_each_step_of_a_canvas_executes_once(project, redis_url, backend):
    project.write(TASKS, broker=redis_url, backend=redis_url if backend == "redis" else None)
    sender = Sender(project)
    worker, app = project.worker(), sender.app

    def mark(label):
        return app.signature("mark", (label,))

    canvases = {
        "chain": mark("a1") | mark("a2") | mark("a3"),
        "group": group(mark("b1"), mark("b2") | mark("b3"), app=app),
        "chord": chord([mark("c1"), mark("c2")], mark("c3"), app=app),
        "mixed": mark("d1") | group(mark("d2"), mark("d3"), app=app) | mark("d4") | mark("d5"),
    }
    ids = {name: sender.send(name, canvas=canvas, copies=2) for name, canvas in canvases.items()}
    sender.send("broken", canvas=chord([app.signature("fail")], mark("never"), app=app))
    sender.send("by a group", "replaced", group(mark("e1"), mark("e2"), app=app))
    late = mark("f1").set(countdown=1)
    sender.send("by a bad group", "replaced", group(app.signature("fail"), late, app=app))
    endings = dict.fromkeys([*canvases, "by a group"], ("succeeded", ""))
    assert_endings(sender, endings | dict.fromkeys(["broken", "by a bad group"], ("failed", "Val")))
    for name, last in {"chain": "a3", "chord": "c3", "mixed": "d5"}.items():
        assert app.backend.get_result(ids[name]) == last
    copies = 6 if backend == "redis" else 7  # Without Redis, each copy of a chord sends its body.
    wait_for(lambda: worker.log.count("Dropped a copy") == copies)
    sizes = {"a": 3, "b": 3, "c": 3, "d": 5, "e": 2, "f": 1}
    assert labels(project) == [f"{x}{n + 1}" for x, size in sizes.items() for n in range(size)]
    assert sender.runs("mixed")[0].counts == Counter(succeeded=5)


@pytest.mark.skipif(not find_spec("celery_batches"), reason="celery-batches is not installed")
def test_a_celery_batches_task_does_not_block_its_entry(project, redis_url):
    source = """
    from celery_batches import Batches

    @app.task(name="batch", base=Batches, flush_every=1, flush_interval=1)
    def batch(requests):
        note("batch", size=len(requests))
    """
    project.write(source, broker=redis_url, backend=redis_url)
    sender = Sender(project)
    project.worker(pool="prefork", concurrency=1)
    for run in (0, 1):
        sender.send("batch", run=run, copies=2, overlap="skip")
        wait_for(lambda run=run: sender.states("batch") == ["untracked"] * (run + 1))
    assert [note["size"] for note in project.wait_for_notes("batch", 2)] == [1, 1]


def test_a_failure_that_is_not_acknowledged_runs_again_if_the_broker_brings_it_back(
    project, redis_url
):
    project.write(TASKS, broker=redis_url, backend=redis_url)
    sender = Sender(project)
    sender.send("fails once")
    with closing(Redis.from_url(redis_url)) as broker:
        message = broker.lindex("celery", 0)
        project.worker()
        assert_endings(sender, {"fails once": ("failed", "AssertionError")})
        broker.lpush("celery", message)
    assert_endings(sender, {"fails once": ("succeeded", "")})


def test_a_chain_goes_on_after_a_step_that_celery_knows_to_have_succeeded(project, redis_url):
    settings = {"task_acks_late": True, "worker_deduplicate_successful_tasks": True}
    project.write(TASKS, broker=redis_url, backend=redis_url, **settings)
    sender = Sender(project)
    first, second = (sender.app.signature("mark", (label,)) for label in ("first", "second"))
    sender.send("chain", canvas=first | second.set(queue="elsewhere"))
    with closing(Redis.from_url(redis_url)) as broker:
        # A worker has sent the second step, stored its result, and died before it acknowledged.
        message = json.loads(broker.lpop("celery"))
        task_id = message["headers"]["id"]
        result = {"status": "SUCCESS", "result": 1, "children": [[["second", None], None]]}
        sender.app.backend.set(sender.app.backend.get_key_for_task(task_id), json.dumps(result))
        message["properties"]["delivery_info"]["redelivered"] = True
        broker.lpush("celery", json.dumps(message))
    project.worker()
    wait_for(lambda: [run for run in sender.runs("chain") if run.counts.get("succeeded")])
    assert (sender.states("chain"), labels(project)) == (["running"], [])

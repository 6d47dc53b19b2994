"""Real workers are killed, or cut off from the store, while they hold a run."""

import pytest

from tests.project import wait_for
from tests.servers import Proxy
from tests.worker.rig import IMPATIENT, runs

TASKS = """
from celery import chain

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.02)

@app.task(name="safe", bind=True, acks_late=True, default_retry_delay=0)
def safe(self, *_, retries=0):
    if self.request.retries < retries:
        raise self.retry()
    note("start")
    wait_for_file("go")

@app.task(name="unsafe")
def unsafe():
    note("start")
    wait_for_file("go")

@app.task(name="quick")
def quick(*_):
    note("quick")

@app.task(name="poison", acks_late=True, reject_on_worker_lost=True)
def poison():
    note("poison")
    os.kill(os.getpid(), 9)

@app.task(name="retries later", bind=True)
def retries_later(self):
    note("attempt")
    if not os.path.exists("go"):
        raise self.retry(exc=KeyError("not yet"), countdown=3000)

def declare(name, task, period="1000 days"):
    schedule = every(period, immediately=True, overlap="skip")
    app.conf.beat_schedule[name] = {"task": task, "schedule": schedule}

app.conf.anchorbeat_store_url = os.environ.get("STORE") or app.conf.result_backend
"""


def states(project, *names):
    return [[run.state for run in runs(project, name)] for name in names]


@pytest.mark.parametrize("broker", ["redis_url", "rabbitmq_url"])
def test_what_is_safe_to_repeat_starts_again_only_once_its_worker_is_dead(
    project, request, redis_server, redis_url, broker
):
    entries = """
declare("plain", safe.s())
declare("retry", safe.s(retries=1))
declare("step", chain(quick.s(), safe.s(), quick.s()))
declare("unsafe", unsafe.s())
"""
    source, safe = IMPATIENT + TASKS + entries, ("plain", "retry", "step")
    url = request.getfixturevalue(broker)
    project.write(source, broker=url, backend=redis_url, task_track_started=True)
    with Proxy(redis_server) as proxy:
        first = project.worker("-nsame@host", concurrency=5, STORE=proxy.through(redis_url))
        project.beat()
        project.wait_for_notes("start", 4)
        proxy.refuse()
        # Beat has judged it by now, and has found that it answers remote control.
        wait_for(lambda: states(project, "unsafe") == [["interrupted"]])
        assert states(project, *safe) == [["running"]] * 3
        first.kill()

    (project.folder / "go").touch()
    # The broker's own redelivery would take an hour on Redis.
    project.worker("-nsame@host", concurrency=5)
    wait_for(lambda: states(project, *safe) == [["succeeded"]] * 3)
    starts = [len(project.notes("start", entry=name)) for name in (*safe, "unsafe")]
    assert (starts, len(project.notes("quick"))) == ([2, 2, 2, 1], 2)


def test_a_task_that_kills_its_process_is_given_up_after_three_deaths(project, redis_url):
    project.write(TASKS + 'declare("poison", poison.s())', broker=redis_url, backend=redis_url)
    worker = project.worker(pool="prefork", concurrency=1)
    project.beat()
    worker.wait_for_log("Dropped a copy")
    assert (len(project.notes("poison")), states(project, "poison")) == (3, [["interrupted"]])


@pytest.mark.parametrize("mishap", ["the worker is killed", "the broker loses its data"])
def test_an_entry_whose_waiting_retry_has_gone_is_free_again(
    project, redis_server, redis_url, mishap
):
    broker_url = redis_server.url_of(0)
    with Proxy(redis_server) as proxy, redis_server.client(0) as broker:
        broker.flushdb()
        source = IMPATIENT + TASKS + 'declare("job", retries_later.s(), 1)'
        project.write(source, broker=proxy.through(broker_url), backend=redis_url)
        worker = project.worker()
        project.beat()
        wait_for(lambda: worker.log.count("] received") == 2 and runs(project, "job"))
        wait_for(lambda: runs(project, "job")[0].error == "KeyError: 'not yet'")
        assert states(project, "job") == [["retrying"]]
        (project.folder / "go").touch()
        if mishap == "the worker is killed":
            worker.kill()
            project.worker()
        else:
            broker.flushdb()
            proxy.cut()
        wait_for(lambda: states(project, "job")[0][:2] == ["lost", "succeeded"])

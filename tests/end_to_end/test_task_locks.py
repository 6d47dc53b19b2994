"""celery-singleton and celery-once under a real beat and a real worker."""

import pytest
from celery_once.helpers import queue_once_key
from celery_singleton.util import generate_lock
from redis import Redis

from anchorbeat import Schedule
from anchorbeat.model.run import run_id
from anchorbeat.triggers.instants import HOUR
from tests.integration.worker.rig import EIGHT_O_CLOCK, send
from tests.project import wait_for
from tests.servers import Proxy

TASKS = """
from celery_once import QueueOnce
from celery_singleton import Singleton

app.conf.singleton_backend_url = url = app.conf.result_backend
app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": url}}
app.conf.broker_write_url = os.getenv("WRITE_URL")

def work(label=None):
    note("ran")
    while os.path.exists("busy"):
        time.sleep(0.02)

app.task(work, name="singleton", base=Singleton)
app.task(work, name="once", base=QueueOnce)
app.conf.beat_schedule = {name: {"task": name, "schedule": 1} for name in ("singleton", "once")}
"""
NAMES = ("singleton", "once")


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_runs_go_on_after_an_outage_and_refusals_are_skipped(project, request, redis_url, broker):
    server, url = (request.getfixturevalue(f"{broker}_{part}") for part in ("server", "url"))
    project.write(TASKS, broker=url, backend=redis_url)
    project.worker().wait_for_log("ready")
    schedule, busy = Schedule(project.app()), project.folder / "busy"

    def planned(name, kind):
        spans = [each for each in schedule.history(name) if each.kind == kind]
        return {span.first.timestamp() + n for span in spans for n in range(span.runs)}

    def each_runs_again():
        for name in NAMES:
            project.wait_for_notes("ran", len(project.notes("ran", entry=name)) + 1, entry=name)

    with Proxy(server) as proxy:
        beat = project.beat(WRITE_URL=proxy.through(url))
        each_runs_again()
        proxy.refuse()
        beat.wait_for_log("ERROR")
        proxy.restore()
        each_runs_again()

        busy.touch()
        before = {name: planned(name, "declined") for name in NAMES}
        wait_for(lambda: all(len(planned(name, "declined") - before[name]) > 1 for name in NAMES))
        busy.unlink()
        each_runs_again()
        beat.terminate(), beat.wait()

    for name in NAMES:

        def executed(name=name):
            return {note["planned"] for note in project.notes("ran", entry=name)}

        wait_for(lambda name=name: planned(name, "sent") <= executed())
        assert planned(name, "sent") and not planned(name, "error")
        assert not planned(name, "declined") & executed()


def test_a_run_that_a_worker_skips_leaves_no_lock(project, redis_url):
    project.write(TASKS, broker=redis_url, backend=redis_url)
    (project.folder / "busy").touch()
    project.worker()
    app = project.app()
    for name in NAMES:
        send(app, name, "first", overlap="skip")
    project.wait_for_notes("ran", 2)

    with Redis.from_url(redis_url) as client:
        # This app has no tasks, so the locks of the second runs are taken here.
        locks = {
            "singleton": generate_lock("singleton", ["second"], {}),
            "once": queue_once_key("once", {"label": "second"}),
        }
        for name, lock in locks.items():
            client.set(lock, run_id("proj", name, EIGHT_O_CLOCK + 2 * HOUR))
            send(app, name, "second", run=1, overlap="skip")
        wait_for(lambda: not client.exists(*locks.values()))
    assert len(project.notes("ran")) == 2

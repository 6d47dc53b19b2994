"""celery-singleton and celery-once under a real beat and a real worker."""

from functools import partial

import pytest
from celery_once.helpers import queue_once_key
from celery_singleton.util import generate_lock
from redis import Redis

from anchorbeat.model.record import RunKey, RunRecord
from anchorbeat.model.run import run_id
from anchorbeat.store import Transaction
from anchorbeat.store.tables import RUNS
from anchorbeat.triggers.instants import HOUR
from tests.project import wait_for
from tests.servers import Proxy
from tests.worker.rig import EIGHT_O_CLOCK, IMPATIENT, Sender, history, runs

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
    busy = project.folder / "busy"

    def planned(name, kind):
        found = history(project, name)
        spans = [each for each in found.sent + found.others if each.kind == kind]
        return {span.first / 1e6 + n for span in spans for n in range(span.runs)}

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


def test_a_run_that_a_worker_drops_leaves_no_lock(project, redis_url):
    project.write(TASKS, broker=redis_url, backend=redis_url)
    (project.folder / "busy").touch()
    sender = Sender(project)
    project.worker()
    for name in NAMES:
        sender.send(name, name, "first", overlap="skip")
    project.wait_for_notes("ran", 2)

    with Redis.from_url(redis_url) as client:
        for run, why in enumerate(["overlap", "expired", "cancelled"], 1):
            planned = EIGHT_O_CLOCK + 2 * run * HOUR
            # This app has no tasks, so the locks are taken here.
            locks = {
                "singleton": generate_lock("singleton", [why], {}),
                "once": queue_once_key("once", {"label": why}),
            }
            for name, lock in locks.items():
                client.set(lock, run_id("proj", name, planned))
                if why == "cancelled":
                    record = RunRecord(planned)
                    record.cancel(planned, "Cancelled")
                    put = partial(
                        Transaction.put, codec=RUNS, key=RunKey(name, planned), value=record
                    )
                    sender.repository.transact(put)
                options = {"overlap": "skip"} if why == "overlap" else {}
                sender.send(
                    name, name, why, run=run, expires=0.001 if why == "expired" else None, **options
                )
            wait_for(lambda locks=locks: not client.exists(*locks.values()))
    assert len(project.notes("ran")) == 2


def test_a_run_whose_message_is_lost_leaves_no_lock(project, redis_url):
    daily = """
for name in ("singleton", "once"):
    schedule = every("1 day", immediately=True, args=["daily"])
    app.conf.beat_schedule[f"daily {name}"] = {"task": name, "schedule": schedule}
"""
    project.write(
        IMPATIENT + TASKS + daily,
        broker=redis_url,
        backend=redis_url,
        anchorbeat_history_length=1000,
    )
    project.beat()
    names = [*NAMES, *(f"daily {name}" for name in NAMES)]
    wait_for(lambda: all(runs(project, name) for name in names))
    assert project.app().control.purge() == 4
    project.worker()
    for name in names:
        project.wait_for_notes("ran", entry=name)
    assert [runs(project, name)[0].state for name in NAMES] == ["lost"] * 2

"""Scheduled runs in a Flower that knows nothing of anchorbeat."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from redis import Redis

from anchorbeat import Schedule, every
from anchorbeat.app.stores import open_repository
from anchorbeat.store.tables import LATEST
from tests.flower.rig import LOGIN, Flower
from tests.project import wait_for

SOURCE = """
@app.task(name="shop.report")
def report(**kwargs):
    note("ran")
    return time.time()

@app.task(name="shop.slow")
def slow():
    while not os.path.exists("finish"):
        time.sleep(0.05)
"""


@pytest.mark.parametrize("sent_events", [False, True])
def test_runs_copies_and_skips(project, redis_url, sent_events):
    project.write(SOURCE, broker=redis_url, backend=redis_url, task_send_sent_event=sent_events)
    flower, app = Flower(project, "flower", login=LOGIN), project.app()
    schedule = Schedule(app)
    assert flower.get("/schedule").status == 404

    def rows(**query):
        return flower.json("/api/tasks", **query)

    def row(task_id, state):
        return wait_for(lambda: rows(state=state).get(task_id))

    with app.events.default_dispatcher() as events:
        wait_for(lambda: events.send("task-sent", uuid="listening") or rows())

    # Two runs reach the queue, as when the first is no longer known to be there.
    schedule.add("single", "shop.slow", every("1 year", overlap="skip"))
    first = schedule.run_now("single").task_id
    open_repository(app).transact(lambda tx: tx.put(LATEST, ("single", ""), None))
    second = schedule.run_now("single").task_id
    with Redis.from_url(redis_url) as client:
        queued = client.lrange("celery", 0, -1)
    # Before 5.7, Celery loses the events that a pool's thread sends during a flush.
    worker = project.worker("--task-events", pool="prefork")
    project.beat()
    # The worker takes both at once, so either may be the one that runs.
    [skipped] = wait_for(lambda: rows(state="SKIPPED"))
    [started] = {first, second} - {skipped}
    row(started, "STARTED")
    assert "{}  # 'single' at " in row(skipped, "SKIPPED")["kwargs"]

    # Runs that beat skips are never messages.
    schedule.add("single", "shop.slow", every("1 second", overlap="skip"))
    planned = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=4)
    schedule.add("sales", "shop.report", every("1 day", start=planned, kwargs={"full": True}))
    [task_id] = wait_for(lambda: rows(taskname="shop.report", state="SUCCESS"))
    wait_for(lambda: [o for o in schedule.history("single") if o.is_skip and not o.task_id])
    schedule.pause("single")
    real = row(task_id, "SUCCESS")
    assert real["kwargs"] == f"{{'full': True}}  # 'sales' at {planned.isoformat()}"
    assert bool(real["sent"]) == sent_events
    assert list(rows(search="sales")) == list(rows(search="kwargs:full=True")) == [task_id]

    (project.folder / "finish").touch()
    real = row(started, "SUCCESS")

    # A copy of that run, and then a task whose events come after any that the copy caused.
    with Redis.from_url(redis_url) as client:
        client.lpush("celery", *(message for message in queued if started.encode() in message))
    worker.wait_for_log("Dropped a copy")
    schedule.add("last", "shop.report", every("1 year"))
    row(schedule.run_now("last").task_id, "SUCCESS")
    kept = ("state", "result", "worker", "received", "started", "succeeded", "kwargs")
    assert [rows()[started][key] for key in kept] == [real[key] for key in kept]

    states = {key: each["state"] for key, each in rows(taskname="shop.slow").items()}
    assert states == {started: "SUCCESS", skipped: "SKIPPED"}

    metrics = flower.get("/metrics").text
    assert set(re.findall(r'task="([^"]+)"', metrics)) == {"shop.report", "shop.slow"}
    assert re.findall(r'flower_worker_online{worker="([^"]+)"', metrics) == [real["worker"]]
    workers = flower.json("/workers", json=1)["data"]
    assert [each["hostname"] for each in workers] == [real["worker"]]

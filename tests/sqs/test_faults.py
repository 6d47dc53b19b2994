"""Real beats and workers on SQS, through kills and outages, while tasks log each start.

The suite has a short form. `make kill-test` runs the full one, with the real timings.
"""

import os
import time
from collections import Counter

import boto3
import pytest

from tests.project import wait_for
from tests.servers import Proxy
from tests.worker.rig import IMPATIENT, runs

pytestmark = pytest.mark.xdist_group("sqs")

IS_FULL = bool(os.getenv("ANCHORBEAT_FULL_KILL_TEST"))
VISIBILITY, STORE_OUTAGE = (5, 20) if IS_FULL else (2, 4)
# SQS does not deliver a message of "patient" again while the test lasts.
QUEUES = ["plain", "ordered.fifo", "patient"]

SOURCE = f"""
import signal
from kombu import Queue
from anchorbeat.publish.publisher import CeleryPublisher

publish = CeleryPublisher.publish

def publish_or_die(self, messages, *rest):
    results = publish(self, messages, *rest)
    if messages and os.path.exists(f"die-{{os.getpid()}}"):
        os.kill(os.getpid(), signal.SIGKILL)  # They have left, and that is not on record.
    if any(getattr(result, "kind", None) == "outage" for result in results):
        note("outage")
    return results

CeleryPublisher.publish = publish_or_die

@app.task(name="work", ignore_result=True, bind=True)
def work(task):
    note("start", group=task.request.properties.get("MessageGroupId"))

app.conf.task_queues = [Queue(name, routing_key=name) for name in {QUEUES}]
for queue in {QUEUES}:
    # The countdown keeps messages in the worker, unstarted, for the kill to take with it.
    options = {{"queue": queue, "countdown": 2 if queue == "patient" else None}}
    if queue.endswith(".fifo"):
        options["MessageGroupId"] = "ours"
    app.conf.beat_schedule[queue] = {{"task": "work", "schedule": every(1, options=options)}}
"""


def test_each_run_starts_once_through_kills_and_outages(
    project, sqs_server, options, redis_server, redis_url
):
    name = options["queue_name_prefix"] + "patient"
    boto3.client("sqs").create_queue(QueueName=name, Attributes={"VisibilityTimeout": "1800"})
    with Proxy(sqs_server) as broker, Proxy(redis_server) as store:
        project.write(
            SOURCE if IS_FULL else IMPATIENT + SOURCE,
            broker=sqs_server.url,
            backend="disabled",
            broker_transport_options={**options, "visibility_timeout": VISIBILITY},
            task_default_queue="plain",
            anchorbeat_store_url=store.through(redis_url),
            anchorbeat_history_length=1000,
        )
        worker, beat = project.worker(), project.beat()
        project.wait_for_notes("start", entry="patient")

        (project.folder / f"die-{beat.pid}").touch()
        assert beat.wait(60) == -9
        worker.kill()
        sent_before = len(runs(project, "plain"))
        project.beat(CELERY_BROKER_URL=broker.url)
        wait_for(lambda: len(runs(project, "plain")) > sent_before + 1)

        # A worker gets runs that it cannot start, for longer than SQS keeps them from others.
        store.refuse()
        worker = project.worker().wait_for_log("Giving scheduled tasks back")
        time.sleep(STORE_OUTAGE)
        store.restore()

        if IS_FULL:
            broker.black_hole()
        else:
            broker.refuse()
        project.wait_for_notes("outage")
        broker.restore()
        end = int(time.time())

        def ended_runs():
            found = [runs(project, name) for name in QUEUES]
            before = [run for sent in found for run in sent if run.first <= end * 1e6]
            is_past = all(sent[-1].first > end * 1e6 for sent in found)
            return is_past and all(run.is_finished for run in before) and before

        recorded = {(run.name, run.first / 1e6): run.state for run in wait_for(ended_runs, 120)}

    starts = Counter((note["entry"], note["planned"]) for note in project.notes("start"))
    assert set(starts.values()) == {1}
    first = int(min(planned for _, planned in recorded))
    assert recorded.keys() == {(name, at) for name in QUEUES for at in range(first, end + 1)}
    # The kill may fall between a run's start and its record, or the other way round.
    assert set(recorded.values()) <= {"succeeded", "interrupted"}
    assert all(starts[run] for run, state in recorded.items() if state == "succeeded")
    assert {note["group"] for note in project.notes("start", entry="ordered.fifo")} == {"ours"}
    assert "Dropped a copy" in worker.log

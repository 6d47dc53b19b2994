"""Beats and workers are killed and the queue is purged, while tasks log what they really do.

The suite has a short form. `make kill-test` runs the full one, with the real timings.
"""

import os
import random
import time
from collections import Counter

import pytest

from tests.project import wait_for
from tests.worker.rig import IMPATIENT, runs

IS_FULL = bool(os.getenv("ANCHORBEAT_FULL_KILL_TEST"))
KILLS, PURGES = (20, 2) if IS_FULL else (3, 1)
ENTRIES = [f"{overlap} {n}" for overlap in ("allow", "skip", "wait") for n in range(4)]

SOURCE = f"""
import random, signal
from anchorbeat.publish.publisher import CeleryPublisher

publish = CeleryPublisher.publish

def publish_or_die(self, messages, *rest):
    # The worst moment to die: after some messages have left, and before that is on record.
    if os.path.exists(f"die-{{os.getpid()}}") and messages:
        number = random.Random(os.environ["SEED"]).randint(1, len(messages))
        publish(self, messages[:number], *rest)
        os.kill(os.getpid(), signal.SIGKILL)
    return publish(self, messages, *rest)

CeleryPublisher.publish = publish_or_die

@app.task(name="work", ignore_result=True)
def work(seconds, fails):
    note("start")
    time.sleep(seconds)
    note("failed" if fails else "succeeded")
    assert not fails

for n, name in enumerate({ENTRIES}):
    schedule = every(1, overlap=name.split()[0], args=(n % 3 * 0.15, n % 4 == 0))
    app.conf.beat_schedule[name] = {{"task": "work", "schedule": schedule}}
"""


@pytest.mark.parametrize(
    ("broker", "store"), [("redis_url", "redis_url"), ("rabbitmq_url", "postgres_url")]
)
def test_no_run_starts_twice_and_each_is_recorded_as_it_went(project, request, broker, store):
    broker, store = request.getfixturevalue(broker), request.getfixturevalue(store)
    settings = {"anchorbeat_store_url": store, "anchorbeat_history_length": 1000}
    source = SOURCE if IS_FULL else IMPATIENT + SOURCE
    project.write(source, broker=broker, backend="disabled", **settings)
    chance, pools = random.Random(1), ["prefork", "threads"]
    workers = [project.worker(pool=pool, concurrency=2) for pool in pools]
    beat = project.beat(SEED="0")
    project.wait_for_notes("start")
    purged = 0
    for kill in range(KILLS):
        (project.folder / f"die-{beat.pid}").touch()
        assert beat.wait(60) == -9
        # Each beat first gets some runs on record, or the next would simply send them all again.
        beat = project.beat(SEED=str(kill + 1)).wait_for_log("Sent due task")
        workers[kill % 2].wait_for_log("ready.")
        time.sleep(chance.uniform(0, 0.3))
        workers[kill % 2].kill()
        if kill % (KILLS // PURGES) == 1:
            workers[1 - kill % 2].kill()
            with project.app() as app:
                purged += wait_for(app.control.purge)
        for number, pool in enumerate(pools):
            if workers[number].poll() is not None:
                workers[number] = project.worker(pool=pool, concurrency=2)
    end = time.time() * 1e6

    def ended_runs():
        """Return the runs up to the end of the kills, once each entry has got past them."""
        found = {name: runs(project, name) for name in ENTRIES}
        before = [run for sent in found.values() for run in sent if run.first <= end]
        is_past = all(sent and sent[-1].first > end for sent in found.values())
        return is_past and all(run.is_finished for run in before) and before

    recorded = {
        (run.name, run.first / 1e6): run for run in wait_for(ended_runs, 300 if IS_FULL else 60)
    }
    starts, succeeded, failed = (
        Counter((note["entry"], note["planned"]) for note in project.notes(what))
        for what in ("start", "succeeded", "failed")
    )
    assert set(starts.values()) == {1}
    assert {key for key in starts if key[1] * 1e6 <= end} <= recorded.keys()
    for key, run in recorded.items():
        # A worker may die between the task's own last line and the record, or the other way round.
        if run.state == "interrupted":
            assert run.started_at and run.worker
        else:
            logged = "succeeded" if succeeded[key] else "failed" if failed[key] else "lost"
            assert (run.state, starts[key]) == (logged, logged != "lost"), run
    for name in ENTRIES:
        planned = [at for entry, at in recorded if entry == name]
        if not name.startswith("skip"):
            assert planned == list(range(int(planned[0]), int(end / 1e6) + 1)), name
    states = Counter(run.state for run in recorded.values())
    unstarted = [
        key for key, run in recorded.items() if run.state == "interrupted" and not starts[key]
    ]
    print(f"{dict(states)}; purged: {purged}; interrupted before their start: {len(unstarted)}")
    assert states["succeeded"] and states["failed"]
    assert any("Dropped a copy" in process.log for process in project.processes)

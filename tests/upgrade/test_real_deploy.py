"""A real deploy from the first release, by the steps in the changelog."""

import io
import os
import subprocess
import tarfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import redis

from anchorbeat import Schedule, at
from tests.project import wait_for
from tests.servers import MissingServer
from tests.store.places import as_backend

FIRST_RELEASE = "c63a1a8"
PLAIN = [f"plain-{number}" for number in range(20)]

SOURCE = f"""
import anchorbeat

@app.task
def work(seconds=0):
    began = time.time()
    time.sleep(seconds)
    note("ran", began=began, is_old="released" in anchorbeat.__file__)

def shops(run):
    return [(shop, ()) for shop in "ab"]

schedules = dict.fromkeys({PLAIN}, every(1))
schedules |= dict(jittered=every(1, jitter=0.9), fan_out=every(1, for_each=shops))
app.conf.beat_schedule = {{
    **{{name: dict(task="proj.work", schedule=each) for name, each in schedules.items()}},
    "in_turn": dict(task="proj.work", schedule=every(1, overlap="wait"), args=[0.3]),
}}
"""
CLIENT = """
from anchorbeat import Schedule, at, every
from proj import app

schedule = Schedule(app)
schedule.add("stored", "proj.work", every(1))
schedule.add("once", "proj.work", at("{yesterday}"))
schedule.add("paused", "proj.work", every("1 hour"))
schedule.pause("paused", note="for the audit")
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The variables under which a process runs the first release."""
    command = ["git", "archive", FIRST_RELEASE, "src"]
    try:
        archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    except (OSError, subprocess.CalledProcessError):
        raise MissingServer(f"Git cannot find the first release, {FIRST_RELEASE}") from None
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder / "src")}


@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_each_run_executes_once(project, old, store, redis_url, request):
    backend = as_backend(request.getfixturevalue(f"{store}_url"))
    project.write(SOURCE, broker=redis_url, backend=backend, task_ignore_result=True)
    yesterday = time.strftime("%Y-%m-%d %H:%M", time.gmtime(time.time() - 86400))
    old_worker, old_beat = project.worker(**old), project.beat(**old)
    client = [old_beat.args[0], "-c", CLIENT.format(yesterday=yesterday)]
    subprocess.run(client, cwd=project.folder, env=os.environ | old, check=True)

    def wait_for_runs(**facts):
        """Until runs that are planned from now on have been executed."""
        start = time.time()
        for name in ("stored", "in_turn"):
            wait_for(
                lambda name=name: any(
                    note["planned"] > start for note in project.notes("ran", entry=name, **facts)
                )
            )

    wait_for_runs()
    old_beat.terminate()
    old_beat.wait()
    wait_for(lambda: not redis.Redis.from_url(redis_url).exists("celery", "unacked"))
    old_worker.terminate()
    old_worker.wait()
    time.sleep(2)  # Runs are owed.
    project.beat().wait_for_log("Leading schedule")
    project.worker()
    project.beat(**old).wait_for_log("has format")  # One that comes back can only refuse.

    schedule = Schedule(project.app())
    assert schedule.get("paused").pause.note == "for the audit"
    schedule.add("once", "proj.work", at(yesterday))
    end = int(time.time())
    recurring = [(name, None) for name in (*PLAIN, "stored", "jittered", "in_turn")]
    recurring += [("fan_out", "a"), ("fan_out", "b")]

    def executed(name, key):
        notes = project.notes("ran", entry=name, key=key)
        return Counter(round(note["planned"]) for note in notes)

    wait_for(lambda: all(max(executed(*each)) > end + 2 for each in recurring))
    for each in recurring:
        runs = executed(*each)
        assert [(t, runs[t]) for t in range(min(runs), end + 1) if runs[t] != 1] == [], each
    assert len(project.notes("ran", entry="once")) == 1
    turns = sorted((note["began"], note["at"]) for note in project.notes("ran", entry="in_turn"))
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(turns))
    assert {"untracked", "succeeded"} <= {each.state for each in schedule.history("stored")}

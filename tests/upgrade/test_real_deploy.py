"""Real deploys: from 0.1.0 by the steps in the changelog, and from 0.2.0 in any order."""

import compileall
import io
import json
import os
import subprocess
import tarfile
import time
from collections import Counter
from datetime import datetime
from itertools import pairwise, product
from pathlib import Path

import pytest
import redis

from anchorbeat import Schedule, at, every
from tests.project import wait_for
from tests.servers import MissingServer
from tests.store.places import as_backend

pytestmark = pytest.mark.skipif(redis.VERSION < (5,), reason="the old releases need redis-py 5")

RELEASES = {"0.1.0": "c63a1a8", "0.2.0": "ac9676c"}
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


def released(version, folder):
    """Return the variables under which a process runs an earlier release."""
    command = ["git", "archive", RELEASES[version], "src"]
    try:
        archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    except (OSError, subprocess.CalledProcessError):
        raise MissingServer(f"Git cannot find release {version}") from None
    folder /= "released"
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder, quiet=2)  # Under PYTHONDONTWRITEBYTECODE each process would.
    return {"PYTHONPATH": str(folder / "src")}


@pytest.mark.parametrize("store", ["redis", "postgres"])
def test_each_run_executes_once(project, store, redis_url, request):
    old = released("0.1.0", project.folder)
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


FLAKY = """
import anchorbeat

@app.task
def work():
    run = current_run()
    since = run.last_success_at and run.last_success_at.timestamp()
    note("ran", since=since, is_old="released" in anchorbeat.__file__)
    if run.name == "flaky" and run.scheduled_at.second % 3 == 0:
        raise ValueError("no")

schedules = dict(steady=every(1), flaky=every(1), in_turn=every(1, overlap="wait"))
schedules["fan_out"] = every(1, for_each=lambda run: [("a", ()), ("b", ())])
app.conf.beat_schedule = {n: dict(task="proj.work", schedule=s) for n, s in schedules.items()}
"""


@pytest.mark.parametrize(
    ("store", "order"),
    [
        ("redis", "beat worker client"),
        ("redis", "client beat worker"),
        ("postgres", "worker client beat"),
    ],
)
def test_a_deploy_from_0_2_0_loses_nothing_and_invents_no_gap(
    project, store, order, redis_url, request
):
    old = released("0.2.0", project.folder)
    backend = as_backend(request.getfixturevalue(f"{store}_url"))
    project.write(FLAKY, broker=redis_url, backend=backend, task_ignore_result=True)
    old_worker, old_beat = project.worker(**old), project.beat(**old)

    def wait_for_runs(**facts):
        start = time.time() + 2
        wait_for(
            lambda: any(
                n["planned"] > start for n in project.notes("ran", entry="in_turn", **facts)
            )
        )

    wait_for_runs()
    for step in order.split():
        if step == "beat":  # The old one is left running, and can only refuse.
            project.beat().wait_for_log("Leading schedule")
            wait_for_runs()
        elif step == "worker":
            project.worker().wait_for_log("ready.")
            old_worker.terminate()
            old_worker.wait()
            wait_for_runs(is_old=False)
        else:
            Schedule(project.app()).add("added", "proj.work", every("1 hour"))
    old_beat.wait_for_log("has format 3")
    assert "Traceback" not in old_beat.log and "garbled" not in old_beat.log + old_worker.log
    assert "has format 3" in project.run("schedule", "pause", "steady", **old).stderr

    end = time.time()
    wait_for_runs()
    schedule = Schedule(project.app())
    schedule.hold()
    wait_for(lambda: not (s := schedule.status()).queued + s.running)
    for name, key in [
        ("steady", None),
        ("flaky", None),
        ("in_turn", None),
        *product(["fan_out"], "ab"),
    ]:
        runs = sorted(round(n["planned"]) for n in project.notes("ran", entry=name, key=key))
        assert runs == list(range(runs[0], runs[-1] + 1)) and runs[-1] >= int(end), name
        answer = json.loads(project.run("schedule", "gaps", name, "--json").stdout)
        listed = [datetime.fromisoformat(gap["first"]).timestamp() for gap in answer["stretches"]]
        since = datetime.fromisoformat(answer["complete_since"]).timestamp()
        failed = [run for run in runs if name == "flaky" and run % 3 == 0]
        assert set(listed) <= set(failed) and since < end
        assert {run for run in failed if since <= run <= end} <= set(listed)
    # No run after the first starts from nothing.
    assert all(note["since"] for note in project.notes("ran", entry="in_turn")[1:])

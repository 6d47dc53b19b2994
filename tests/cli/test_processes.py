"""The real `celery` command."""

import json
import os
import resource
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from functools import partial
from subprocess import PIPE

import pytest

from anchorbeat import Schedule, at, every
from tests.project import wait_for

TASKS = """
@app.task
def work(n):
    note("work", n=n)
"""


def test_other_commands_do_not_load_the_command_line():
    script = "import sys, celery.bin.celery; print(*sorted(sys.modules))"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [m for m in modules if "anchorbeat" in m] == ["anchorbeat", "anchorbeat.plugin"]


def test_ticks_on_many_hosts_send_each_run_once(project, redis_server, redis_url):
    project.write(TASKS, broker=redis_url, backend=redis_url)
    schedule, past = Schedule(project.app()), datetime.now(UTC) - timedelta(minutes=5)
    schedule.add_many((f"n{n}", "proj.work", at(past, args=[n])) for n in range(200))
    ticks = [project.start("schedule", "tick") for _ in range(4)]
    assert [tick.wait(60) for tick in ticks] == [0] * 4
    with redis_server.client(int(redis_url.rpartition("/")[2])) as client:
        queued = [json.loads(message) for message in client.lrange("celery", 0, -1)]
    assert len(queued) == len({message["headers"]["id"] for message in queued}) == 200
    assert any("Sent 200 due tasks" in tick.log for tick in ticks)
    [default] = schedule.status().schedules
    assert (default.leader, default.standbys) == (None, ())


def test_a_tick_that_is_terminated_gives_the_lease_back(project):
    project.write("""
        def stuck(run):
            if os.environ.get("STUCK"):  # A run may fall due during the first tick too.
                note("asked")
                time.sleep(60)

        @every(0.2, when=stuck)
        @app.task
        def work(): ...
    """)
    schedule = Schedule(project.app())
    assert project.run("schedule", "tick").returncode == 0
    tick = project.start("schedule", "tick", STUCK="1")
    project.wait_for_notes("asked")
    assert schedule.status().schedules[0].leader
    tick.terminate()
    assert tick.wait(30) == 143
    assert schedule.status().schedules[0].leader is None


def test_a_worker_executes_a_repeated_backfill_once(project):
    project.write(TASKS)
    project.worker(concurrency=1)
    schedule = Schedule(project.app())
    assert (
        project.run("schedule", "add", "a", "proj.work", "--every=1d", "--args=[7]").returncode == 0
    )
    for _ in range(2):
        schedule.backfill("a", "2020-01-01", "2020-01-03")
    task_id = json.loads(project.run("schedule", "run", "a", "--json").stdout)["task_id"]
    wait_for(lambda: schedule.explain("a").history[0].task_state == "SUCCESS")
    assert schedule.history("a")[0].task_id == task_id
    planned = [note["planned"] for note in project.notes("work", n=7, entry="a")]
    assert len(planned) == len(set(planned)) == 4


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_cannot_be_written_fails_without_a_traceback(project, unbuffered):
    project.write(TASKS)
    Schedule(project.app()).add_many(
        (f"報{n}", "proj.work", every(60, args=[n])) for n in range(3000)
    )

    def start(command, **options):
        environment = os.environ | {"PYTHONUNBUFFERED": unbuffered, "PYTHONIOENCODING": "latin-1"}
        words = [sys.executable, "-m", "celery", "-A", "proj", "schedule", command]
        return subprocess.Popen(words, cwd=project.folder, env=environment, stderr=PIPE, **options)

    with start("list", stdout=PIPE) as listing:
        assert rb"\u58310 " in listing.stdout.read(1000)
        listing.stdout.close()
        assert listing.stderr.read() == b""

    little_room = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    with (
        (project.folder / "export.json").open("w") as file,
        start("export", stdout=file, preexec_fn=little_room) as export,
    ):
        printed = export.stderr.read()
    assert printed.startswith(b"Error: Cannot write the output")
    assert export.returncode != 0

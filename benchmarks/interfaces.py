"""What people wait for: `Schedule`, the command line, the web pages and the test kit."""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, build_opener

from celery import Celery

from anchorbeat import Schedule, cron, every
from anchorbeat.app.stores import open_repository
from anchorbeat.model.stdlib import batches
from anchorbeat.store.tables import INBOX
from anchorbeat.testing import Timeline
from benchmarks.running import mixed_entries
from benchmarks.stage import Stage, timed
from tests.project import wait_for
from tests.servers import free_port

COMMANDS = [
    "list",
    "list --prefix entry-99",
    "show entry-4",
    "next",
    "status",
    "history",
    "pause entry-4",
    "resume entry-4",
    "run entry-4",
    "add new noop --every 1h",
    "remove new",
    "backfill entry-4 --from 2025-01-01 --until 2026-01-01 --yes",
    "check",
    "export saved.json",
    "import saved.json",
]


def filled(stage, number):
    stage.write()
    schedule = Schedule(stage.app)
    schedule.add_many(mixed_entries(number))
    stage.beat()
    stage.ready()
    stage.wait_for_inbox()  # Otherwise beat is still taking the entries in.
    return schedule


def calls(number, setup=lambda stage: None):
    with Stage() as stage:
        setup(stage)
        schedule = filled(stage, number)
        actions = {
            "add": lambda i: schedule.add(f"new-{i}", "noop", cron("#daily")),
            "pause": lambda i: schedule.pause(f"entry-{i}"),
            "show": lambda i: schedule.explain(f"entry-{i}"),
        }
        return {
            f"{name} ms": median(timed(action, i) for i in range(50)) * 1e3
            for name, action in actions.items()
        }


def commands(number):
    with Stage() as stage:
        filled(stage, number)

        def run(command):
            done = stage.project.run("schedule", *command.split())
            assert done.returncode == 0, done.stderr

        figures = {f"{' '.join(each.split()[:2])} s": timed(run, each) for each in COMMANDS}
        # The store had every entry of that import. Under other names they all have to be written.
        saved = stage.project.folder / "saved.json"
        saved.write_text(saved.read_text().replace('"entry-', '"other-'))
        return figures | {"import of new entries s": timed(run, "import saved.json")}


def flower_of(stage):
    """Start Flower, and return a function that gives the milliseconds that a page takes."""
    port, opener = free_port(), build_opener(ProxyHandler({}))
    process = stage.project.start("schedule", "flower", "--address=127.0.0.1", f"--port={port}")
    process.wait_for_log("Visit me")
    time.sleep(3)

    def fetch(path):
        with opener.open(f"http://127.0.0.1:{port}/{path}") as page:
            page.read()

    return lambda path: timed(fetch, path) * 1e3


def overview(number):
    """The target is 200 ms with 1,000,000 entries, once beat has taken them in."""
    with Stage() as stage:
        stage.write()
        schedule, repository = Schedule(stage.app), open_repository(stage.app)
        for some in batches(mixed_entries(number), 50_000):
            schedule.add_many(some)
        for i in range(100):
            schedule.pause(f"entry-{i}")
        stage.beat()
        stage.ready()
        wait_for(lambda: not repository.indexes(INBOX), seconds=1800)
        fetch = flower_of(stage)
        times = [fetch("schedule") for _ in range(20)]
        others = {"paused": "?state=paused", "next runs": "/next", "forecast": "/forecast"}
        others["search"] = "?search=y-9999"
        return {
            "median ms": median(times),
            "slowest ms": max(times),
            **{f"{name} ms": fetch(f"schedule{path}") for name, path in others.items()},
        }


def admin(number, setup=lambda stage: None):
    with Stage() as stage:
        setup(stage)
        filled(stage, number)
        script = Path(__file__).with_name("django_admin.py")
        return json.loads(subprocess.check_output([sys.executable, script, stage.project.folder]))


def test_kit():
    app = Celery("kit", set_as_current=False)
    recurrences = [
        every("10 minutes"),
        every("hour", jitter=300),
        cron("0 9 * * 1-5"),
        cron("30 2 * * *", overlap="skip"),
        cron("0 18 LW * *", overlap="wait"),
    ]
    app.conf.timezone = "Europe/Paris"
    app.conf.beat_schedule = {str(each): {"task": "t", "schedule": each} for each in recurrences}
    beat = Timeline(app, "2026-01-01")
    return {"s": timed(beat.run_for, "1 year"), "runs": len(beat.runs())}


def plug_in():
    script = (
        "import celery.bin.base, time; began = time.perf_counter(); import anchorbeat.plugin; "
        "print(time.perf_counter() - began)"
    )
    return {"ms": float(subprocess.check_output([sys.executable, "-c", script])) * 1e3}


MEASURES = {
    "calls": {
        f"{store}, {number:,}": partial(calls, number, *setup)
        for store, setup in (("Redis", ()), ("PostgreSQL", (Stage.use_postgresql,)))
        for number in (100, 100_000)
    },
    "commands": {f"{number:,}": partial(commands, number) for number in (100, 100_000)},
    "admin": {
        f"{store}, {number:,}": partial(admin, number, *setup)
        for store, setup in (("Redis", ()), ("PostgreSQL", (Stage.use_postgresql,)))
        for number in (100, 100_000)
    },
    "overview": {f"{number:,}": partial(overview, number) for number in (100_000, 1_000_000)},
    "test-kit": {"a year": test_kit},
    "plug-in": {"import": plug_in},
}

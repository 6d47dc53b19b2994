"""What people wait for: `Schedule`, the command line, the web pages and the test kit."""

import subprocess
import sys
import time
from functools import partial
from statistics import median
from urllib.parse import urlencode
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from celery import Celery

from anchorbeat import Schedule, cron, every
from anchorbeat.testing import Timeline
from benchmarks.large_store import STORES, shared
from benchmarks.running import mixed_entries
from benchmarks.stage import Stage, timed
from tests.servers import free_port

# Those that read or write many entries. `features` times the others.
COMMANDS = [
    "list",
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


def start_flower(stage):
    """Return a function that gets a page, or sends it a form and follows the redirect."""
    port, opener = free_port(), build_opener(ProxyHandler({}), HTTPCookieProcessor())
    options = "--address=127.0.0.1", f"--port={port}"
    process = stage.project.start("schedule", "flower", *options, FLOWER_UNAUTHENTICATED_API="1")
    process.wait_for_log("Visit me")
    time.sleep(3)

    def fetch(path, form=None):
        body = form and urlencode(form).encode()
        with opener.open(f"http://127.0.0.1:{port}/{path}", body) as page:
            text = page.read().decode()
        assert "It failed" not in text
        return text

    fetch.process = process
    return fetch


def overview(store):
    """The target is 200 ms with 1,000,000 entries."""
    stage = shared(store)
    with stage.leader():
        fetch = start_flower(stage)
        times = [timed(fetch, "schedule") * 1e3 for _ in range(20)]
        others = {"next runs": "/next", "forecast": "/forecast", "search": "?search=y-9999"}
        figures = {f"{k} ms": timed(fetch, f"schedule{path}") * 1e3 for k, path in others.items()}
        fetch.process.kill()
    return {"median ms": median(times), "slowest ms": max(times), **figures}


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
    "commands": {f"{number:,}": partial(commands, number) for number in (100, 100_000)},
    "overview": {store: partial(overview, store) for store in STORES},
    "test-kit": {"a year": test_kit},
    "plug-in": {"import": plug_in},
}

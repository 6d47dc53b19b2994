"""The recipes that need real processes. The others carry their own tests (see test_pages)."""

import json
import sqlite3
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import celery
import pytest

from anchorbeat import Schedule, every
from anchorbeat.app.stores import open_repository
from anchorbeat.store.tables import CHECKPOINTS
from anchorbeat.triggers.instants import HOUR
from tests.docs.manual import ROOT, commands_of, looks_like, python_of, transcripts_of
from tests.project import START_METHOD, sqlite_broker, wait_for
from tests.worker.rig import IMPATIENT

RECIPES = ROOT / "docs/recipes"
SHOP = """
@every("1 second", name="bill")
@app.task
def bill():
    note("billed")

@app.task(name="digest")
def digest():
    note("digest")
"""


def use(project, recipe, redis_url="", more=""):
    source = python_of(RECIPES / recipe).replace("redis://localhost", redis_url)
    (project.folder / "proj.py").write_text(source + more)


def succeed(project, command, **variables):
    result = project.run(*command, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_killed_export_starts_again(project, redis_url):
    use(project, "deploys.md", redis_url, IMPATIENT)
    doomed = project.worker()
    project.beat()
    [draft] = wait_for(lambda: [*project.folder.glob("*.part")])
    doomed.kill()
    assert not draft.with_suffix(".csv").exists()
    project.worker()
    wait_for(draft.with_suffix(".csv").exists)


@pytest.fixture
def chat():
    """A web server that refuses the first alert. It keeps the titles of the others, and pings."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if server.has_refused:
                server.received.append(alert["title"])
            self.send_response(200 if server.has_refused else 500)
            self.end_headers()
            server.has_refused = True

        def do_GET(self):
            server.pings += 1
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.pings, server.has_refused = [], 0, False
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_one_alert_when_it_breaks_and_one_when_it_recovers(project, redis_url, chat):
    flaky = """
@every("0.5 seconds", name="sync")
@app.task
def sync():
    assert os.path.exists("mended")
"""
    use(project, "alerts.md", redis_url, flaky)
    address = f"127.0.0.1:{chat.server_port}"
    project.worker(HEARTBEAT_URL=f"http://{address}/ping").wait_for_log("ready.")
    project.beat(ALERT_URLS=f"json://{address}")
    wait_for(lambda: chat.received)
    (project.folder / "mended").touch()
    wait_for(lambda: len(chat.received) > 1 and chat.pings)
    assert chat.received == ["sync is failing", "sync is ok"]


def test_staging_sends_nothing_from_a_dump_until_it_is_cleaned(project):
    def site(name):
        (project.folder / name).mkdir()
        store = f"db+sqlite:///{project.folder}/{name}/results.db"
        project.write(SHOP, broker=sqlite_broker(project.folder / name), backend=store)

    tick, page = ("schedule", "tick", "--loglevel=INFO"), RECIPES / "staging.md"
    site("production")
    with closing(Schedule(project.app())) as schedule:
        schedule.add("digest:42", "digest", every("1 second"))
    succeed(project, tick)
    site("staging")
    with closing(sqlite3.connect(project.folder / "production/results.db")) as production:
        production.execute("VACUUM INTO ?", [str(project.folder / "staging/results.db")])
    with closing(open_repository(project.app())) as copy:  # The dump is an hour old.
        made = copy.get(CHECKPOINTS, "default")
        aged = made._replace(reached=made.reached - HOUR)
        copy.transact(lambda tx: tx.put(CHECKPOINTS, "default", aged))

    assert "Sent due task" not in project.run(*tick).stderr
    [(_, shown)] = transcripts_of(page)
    status = project.run("schedule", "status")
    assert status.returncode == 1 and looks_like(status.stdout, shown), status.stdout
    for command in commands_of(page):
        succeed(project, command)
    with closing(Schedule(project.app())) as schedule:
        schedule.add("harmless", "digest", every("0.5 seconds"))
    sent = [line for line in project.run(*tick).stderr.splitlines() if "Sent due task" in line]
    assert sent and all("harmless" in line for line in sent)


def test_the_laptop_needs_one_command(project):
    use(project, "laptop.md")
    start, run, history = commands_of(RECIPES / "laptop.md")
    method = "spawn" if celery.VERSION >= (5, 7) else "fork"  # The page's limit for macOS.
    worker = project.start(*start, "-c1", "-lINFO", **{START_METHOD: method})
    worker.wait_for_log("ready.")
    succeed(project, run)
    worker.wait_for_log("Refreshing for")
    wait_for(lambda: "succeeded" in succeed(project, history))


def test_moving_the_broker_and_then_the_store(project, redis_url):
    hold, status, release, export, import_, backfill = commands_of(RECIPES / "moving.md")
    project.write(SHOP)
    with closing(Schedule(project.app())) as schedule:
        schedule.add("digest:42", "digest", every("1 day"))
    old = [project.worker().wait_for_log("ready."), project.beat()]
    project.wait_for_notes("billed")
    succeed(project, hold)
    wait_for(lambda: json.loads(project.run(*status, "--json").stdout)["queued"] == 0)
    for process in old:
        process.terminate()
        process.wait()
    before = len(project.notes("billed"))

    project.write(SHOP, broker=redis_url)
    _, beat = project.worker(), project.beat()
    succeed(project, release)
    project.wait_for_notes("billed", before + 5)
    beat.terminate()
    beat.wait()

    def is_each_second_billed_once():
        planned = sorted(note["planned"] for note in project.notes("billed"))
        return planned == [planned[0] + n for n in range(len(planned))]

    wait_for(is_each_second_billed_once)

    succeed(project, export)
    project.write(SHOP, broker=redis_url, backend=redis_url)
    succeed(project, import_)
    assert "digest:42" in succeed(project, ["schedule", "list"])
    ranged = [*backfill, "--until", "2026-03-02 01:55:02"]
    assert "Sent 3 runs" in succeed(project, ranged)

"""Set-ups that look as if they work, with real processes."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import date, timedelta

import pytest
from celery import Celery

from anchorbeat.app.stores import open_repository
from anchorbeat.store.tables import CHECKPOINTS
from anchorbeat.triggers.instants import HOUR
from tests.project import environment, wait_for

ADD = "from proj import app; import anchorbeat as a; a.Schedule(app).add('a', 't', a.every(60))"
OWN_APP = "from celery import Celery; app = Celery('shop', backend='db+sqlite:///state.db')"


def python(folder, *arguments, **variables):
    folder.mkdir(exist_ok=True)
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment(variables),
        capture_output=True,
        text=True,
    )


def importable(folder):
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def test_two_brokers_on_one_schedule_are_reported_until_one_has_moved(project, redis_url):
    source = """
        app.conf.broker_transport_options = {"global_keyprefix": os.environ.get("SITE")}
        app.conf.beat_schedule = {"a": {"task": "work", "schedule": 1}}

        @app.task(name="work")
        def work():
            note("work")
    """
    project.write(source, broker=redis_url)
    staging = project.beat(SITE="staging").wait_for_log("Leading schedule")
    production = project.beat(SITE="production")
    project.worker(SITE="production")
    for beat in (production, staging):
        beat.wait_for_log("ERROR/MainProcess] The leader of schedule 'default' sends to")
    status = project.run("schedule", "status", SITE="staging")
    assert status.returncode == 1
    assert status.stdout.count("global_keyprefix=production") == 1

    staging.terminate()
    project.wait_for_notes("work")
    wait_for(lambda: project.run("schedule", "status", SITE="production").returncode == 0)
    assert "but this app has the broker" in project.run("schedule", "status", SITE="staging").stdout


def test_a_restored_copy_sends_nothing_until_it_is_released(invoke, tmp_path):
    def app(site):
        app = Celery("shop", broker="memory://", set_as_current=False)
        app.conf.anchorbeat_store_url = f"sqlite:///{tmp_path}/{site}.db"
        app.conf.broker_transport_options = {"global_keyprefix": site}
        return app

    invoke(app("production"), "tick")
    yesterday = str(date.today() - timedelta(days=1))
    invoke(app("production"), "add", "mail", "t", "--remote", "--at", yesterday)
    with closing(sqlite3.connect(tmp_path / "production.db")) as production:
        production.execute("VACUUM INTO ?", [str(tmp_path / "staging.db")])
    with closing(open_repository(app("staging"))) as copy:  # It was made an hour ago.
        made = copy.get(CHECKPOINTS, "default")
        aged = made._replace(reached=made.reached - HOUR)
        copy.transact(lambda tx: tx.put(CHECKPOINTS, "default", aged))
    for _ in range(2):
        log = invoke(app("staging"), "tick").output
        assert "seems to be a copy" in log and "Sent due task 'mail'" not in log
    assert "schedule release" in invoke(app("staging"), "status", "--lag-only", code=1).output
    invoke(app("staging"), "release")
    assert "Sent due task 'mail'" in invoke(app("staging"), "tick").output
    invoke(app("staging"), "status", "--lag-only")


def test_a_tick_fails_once_two_brokers_take_turns(invoke, tmp_path):
    def app(site):
        app = Celery("shop", broker="memory://", set_as_current=False)
        app.conf.anchorbeat_store_url = f"sqlite:///{tmp_path}/state.db"
        app.conf.broker_transport_options = {"global_keyprefix": site}
        return app

    invoke(app("staging"), "tick")
    assert "is now sent to" in invoke(app("production"), "tick").output
    invoke(app("production"), "tick")
    assert "take turns" in invoke(app("staging"), "tick", code=1).output
    assert "take turns" in invoke(app("staging"), "status", code=1).output


def test_adding_says_when_no_scheduler_has_ever_run(invoke, tmp_path):
    app = Celery("shop", broker="memory://", set_as_current=False)
    app.conf.anchorbeat_store_url = f"sqlite:///{tmp_path}/state.db"
    add = "add", "a", "t", "--every=1 day", "--remote"
    assert 'beat_scheduler = "anchorbeat.Scheduler"' in invoke(app, *add).stderr
    exported = invoke(app, "export").stdout
    assert "beat_scheduler" in invoke(app, "import", "-", input=exported).stderr
    invoke(app, "tick")
    assert invoke(app, *add).stderr == ""


@pytest.mark.parametrize(
    "settings",
    [
        {"anchorbeat_store_url": "sqlite:///state.db"},
        {"backend": "db+sqlite:///file:state.db?uri=true"},
        {"backend": "file://."},
    ],
)
def test_a_relative_path_is_one_store_from_any_folder(project, settings):
    project.write("", **settings)
    web = project.folder / "web"
    added = python(web, "-c", ADD, **importable(project.folder))
    assert added.returncode == 0, added.stderr
    listed = json.loads(project.run("schedule", "list", "--json", "--prefix=a").stdout)
    assert [entry["name"] for entry in listed] == ["a"]
    assert not list(web.iterdir())


def test_a_schedule_in_the_working_directory_is_never_passed_over(project):
    web = project.folder / "web"
    project.write("", anchorbeat_store_url=f"sqlite:///{web}/state.db")
    assert python(web, "-c", ADD, **importable(project.folder)).returncode == 0
    project.write("", anchorbeat_store_url="sqlite:///state.db")
    error = python(web, "-c", ADD, **importable(project.folder)).stderr.splitlines()[-1]
    assert f"{project.folder}/state.db" in error
    assert f"{web}/state.db" in error


def test_a_package_with_another_name_is_found_by_its_app(tmp_path):
    (tmp_path / "proj").mkdir()
    (tmp_path / "proj/__init__.py").write_text("from proj.celery import app")
    source = "from celery import Celery; app = Celery('shop', backend='db+sqlite:///state.db')"
    (tmp_path / "proj/celery.py").write_text(source)
    (tmp_path / "web").mkdir()
    (tmp_path / "web/views.py").write_text(ADD)
    beside = python(
        tmp_path, "-m", "celery", "-A", "proj", "schedule", "tick", CELERY_BROKER_URL="memory://"
    )
    assert beside.returncode == 0, beside.stderr
    assert python(tmp_path / "web", "views.py", **importable(tmp_path)).returncode == 0
    assert list(tmp_path.rglob("state.db")) == [tmp_path / "state.db"]


@pytest.mark.parametrize("source", ["import pkg; app = pkg.make()", OWN_APP])
def test_a_second_app_object_gets_no_store_of_its_own(tmp_path, source):
    (tmp_path / "pkg.py").write_text(OWN_APP.replace("; app =", "\ndef make(): return"))
    web = tmp_path / "web"
    web.mkdir()
    (web / "wsgi.py").write_text(ADD.replace("from proj import app", source))
    error = python(web, "wsgi.py", **importable(tmp_path)).stderr.splitlines()[-1]
    assert f"means {web}/state.db here, which has no schedule" in error
    assert not list(tmp_path.rglob("state.db"))


def test_a_relative_path_needs_a_project_folder(tmp_path):
    source = "from celery import Celery; app = Celery('shop', backend='db+sqlite:///state.db')"
    result = python(tmp_path, "-c", ADD.replace("from proj import app", source))
    assert f"absolute path, such as {tmp_path}/state.db" in result.stderr


def test_a_missing_app_is_named_as_the_cause(tmp_path):
    def schedule(*arguments):
        return python(tmp_path, "-m", "celery", "schedule", *arguments)

    refused = schedule("list")
    assert refused.returncode == 2
    assert "celery -A proj schedule list" in refused.stderr
    assert schedule("next", "0 9 * * *").returncode == 0
    (tmp_path / "celeryconfig.py").write_text("anchorbeat_store_url = 'memory://'")
    assert schedule("list").returncode == 0

"""Projects written for Celery's own beat, under ours with only the flag changed."""

import os
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import celery
import ephem
import pytest

from tests.project import wait_for

WORK = """
from datetime import UTC, datetime, timedelta
from celery import schedules, signals
from celery.beat import BeatLazyFunc
from celery.schedules import crontab, solar

if days := os.getenv("DAYS_AGO"):
    time.time_ns = lambda real=time.time_ns: real() - int(days) * 86_400 * 10**9
    # Beat goes by the store's clock, so that has to be in the past too.
    from anchorbeat.store import Repository
    Repository.now = lambda self: time.time_ns() // 1000

@app.task(name="work", bind=True)
def work(self, *args, **kwargs):
    request = self.request
    sent = {key: request.get(key) for key in ("eta", "expires", "headers", "delivery_info")}
    note("work", args=args, kwargs=kwargs, **sent)
    return "result"

class Moody(schedules.schedule):
    def is_due(self, last_run_at):
        return schedules.schedstate(self.now() - last_run_at > timedelta(seconds=1), 0.2)

def item(schedule, **more):
    return {"task": "work", "schedule": schedule, **more}
"""

EVERY_KIND = """
@app.task(name="after")
def after(result):
    note("linked", result=result)

if os.getenv("IS_WORKER"):
    @app.task(name="elsewhere")
    def elsewhere():
        note("work")

options = {"expires": 600, "countdown": 0.5, "priority": 6, "queue": "slow"}
app.conf.beat_schedule = {
    "number": item(3600.0, args=(16, 16), kwargs={"unit": "kg"}),
    "timedelta": item(timedelta(hours=6)),
    "relative": item(timedelta(days=1, hours=5), relative=True),
    "crontab": item(crontab(hour=7, minute=30)),
    "solar": item(solar("sunset", -37.81753, 144.96715)),
    "subclass": item(Moody(1)),
    "lazy": item(3600, args=[BeatLazyFunc(os.getpid)], kwargs={"sum": BeatLazyFunc(sum, [1, 2])}),
    "by-name": {"task": "elsewhere", "schedule": 3600},
    "options": item(3600, options={**options, "headers": {"team": "ops"}, "link": after.s()}),
}

@app.on_after_configure.connect
def configured(sender, **_):
    sender.add_periodic_task(3600, sender.signature("work", ["early"]), name="configured")

@app.on_after_finalize.connect
def finalized(sender, **_):
    sender.add_periodic_task(crontab(minute=0), work.s("late"), expires=600)

@signals.beat_init.connect
def started(sender, **_):
    note("beat_init", max_interval=sender.scheduler.max_interval)
    sender.scheduler.add(name="beat_init", **item(3600))
"""


def leave_a_checkpoint_in_the_past(project, **variables):
    """The next beat then owes every entry a run, however rare its runs are."""
    earlier = project.beat(DAYS_AGO="3", **variables).wait_for_log("Sent due task")
    earlier.terminate()
    assert earlier.wait(30) == 0


def local_time(run, zone):
    return f"{datetime.fromtimestamp(run['planned'], ZoneInfo(zone)):%H:%M:%S}"


def test_every_kind_of_entry_runs(project, redis_url):
    settings = {"timezone": "Asia/Kolkata", "beat_max_loop_interval": 300}
    project.write(WORK + EVERY_KIND, broker=redis_url, backend=redis_url, **settings)
    # As in a project with a settings module, nothing is configured before the handlers connect.
    module = project.folder / "proj.py"
    text = module.read_text().replace("app.conf.update(", "settings = dict(")
    text = text.replace("app.conf.beat_schedule =", "settings['beat_schedule'] =")
    module.write_text(text + "app.config_from_object(settings)\n")
    project.worker("-Qcelery,slow", IS_WORKER="1")
    leave_a_checkpoint_in_the_past(project)
    beat = project.beat()

    def run_of(entry):
        return project.wait_for_notes("work", entry=entry)[0]

    number = run_of("number")
    assert (number["args"], number["kwargs"]) == ([16, 16], {"unit": "kg"})
    assert number["headers"]["celery_beat_task"] is True
    assert local_time(run_of("timedelta"), "Asia/Kolkata") in {
        f"{hour:02}:00:00" for hour in (0, 6, 12, 18)
    }
    assert local_time(run_of("relative"), "Asia/Kolkata") == "00:00:00"
    assert local_time(run_of("crontab"), "Asia/Kolkata") == "07:30:00"
    melbourne = ephem.Observer()
    melbourne.lat, melbourne.lon = "-37.81753", "144.96715"
    sunset = datetime.fromtimestamp(run_of("solar")["planned"], UTC).replace(tzinfo=None)
    melbourne.date, melbourne.pressure = sunset, 0
    assert -1.5 < ephem.Sun(melbourne).alt / ephem.degree < 0
    project.wait_for_notes("work", 2, entry="subclass")
    assert (run_of("lazy")["args"], run_of("lazy")["kwargs"]) == ([beat.pid], {"sum": 3})
    assert run_of("by-name")["planned"] == number["planned"]
    assert run_of("configured")["args"] == ["early"]
    assert run_of("work('late')")["expires"]
    assert run_of("beat_init")["planned"] == number["planned"]
    assert {note["max_interval"] for note in project.notes("beat_init")} == {300}

    run = run_of("options")
    eta, expires = (datetime.fromisoformat(run[key]).timestamp() for key in ("eta", "expires"))
    assert eta <= run["at"]
    assert expires - eta == pytest.approx(599.5, abs=0.01)
    assert (run["delivery_info"]["routing_key"], run["delivery_info"]["priority"]) == ("slow", 6)
    assert run["headers"]["team"] == "ops"
    assert project.wait_for_notes("linked")[0]["result"] == "result"


@pytest.mark.parametrize(("enable_utc", "zone"), [(True, "UTC"), (False, "America/New_York")])
def test_with_no_timezone_enable_utc_chooses_utc_or_the_hosts_zone(project, enable_utc, zone):
    source = WORK + "app.conf.beat_schedule = {'daily': item(crontab(30, 7)), 'n': item(Moody(1))}"
    project.write(source, enable_utc=enable_utc).worker(TZ="America/New_York")
    leave_a_checkpoint_in_the_past(project, TZ="America/New_York")
    project.beat(TZ="America/New_York")
    assert local_time(project.wait_for_notes("work", entry="daily")[0], zone) == "07:30:00"


def test_beat_detaches_and_keeps_a_pidfile(project):
    project.write(WORK + "app.add_periodic_task(0.25, work.s())")
    pidfile, log = project.folder / "beat.pid", project.folder / "detached.log"
    assert project.beat("--detach", f"--pidfile={pidfile}", f"--logfile={log}").wait(60) == 0
    pid = int(wait_for(lambda: pidfile.exists() and pidfile.read_text()))
    try:
        wait_for(lambda: log.exists() and "Sent due task" in log.read_text())
        os.kill(pid, signal.SIGTERM)
        wait_for(lambda: not pidfile.exists())
        assert "Gave up the lease" in log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.mark.skipif(celery.VERSION < (5, 7), reason="Beat has remote control from Celery 5.7")
def test_leader_and_standby_answer_ping(project, redis_url):
    project.write(WORK + "app.add_periodic_task(60, work.s())", broker=redis_url, backend=redis_url)
    names = ["leader@here", "standby@here"]
    for name, state in zip(names, ["Leading", "Standing by"], strict=True):
        project.beat("--enable-remote-control", "-n", name).wait_for_log(state)
    with project.app() as app:
        wait_for(lambda: app.control.inspect(names).ping() == {n: {"ok": "pong"} for n in names})


def test_switching_from_stock_beat_and_back_fires_no_stray_run(project, redis_url):
    # `last_run_at` makes stock beat send both at once, as if their time had just come.
    source = """
past = {"last_run_at": datetime.now(UTC) - timedelta(days=2)} if os.getenv("OVERDUE") else {}
app.conf.beat_schedule = {
    "pulse": item(0.25, args=["pulse", BeatLazyFunc(os.getpid)]),
    "crontab": item(crontab(), args=["crontab", BeatLazyFunc(os.getpid)], **past),
    "interval": item(60, args=["interval", BeatLazyFunc(os.getpid)], **past),
}
app.conf.anchorbeat_namespace = os.getenv("NAMESPACE")
"""
    project.write(WORK + source, broker=redis_url, backend=redis_url).worker()

    def shift(start, *arguments, **variables):
        """Run a beat for some pulses. Return when it began, and its runs."""
        began, beat = time.time(), start(*arguments, **variables)
        project.wait_for_notes("work", 4, args=["pulse", beat.pid])
        beat.terminate()
        beat.wait(30)
        runs = [run for run in project.notes("work") if run["args"][1] == beat.pid]
        return began, runs

    def rare(runs):
        return {run["args"][0] for run in runs} - {"pulse"}

    _, runs = shift(project.start, "beat", OVERDUE="1")
    assert rare(runs) == {"crontab", "interval"}

    # Both were last planned under a minute ago, and so are within the grace.
    began, runs = shift(project.beat, OVERDUE="1")
    assert min(run["planned"] for run in runs) > began

    for file in project.folder.glob("celerybeat-schedule*"):
        file.unlink()
    began, runs = shift(project.start, "beat")
    assert rare(runs) <= ({"crontab"} if time.time() // 60 > began // 60 else set())

    # Under its old namespace, it would catch up on what stock beat has sent meanwhile.
    began, runs = shift(project.beat, NAMESPACE="again")
    assert min(run["planned"] for run in runs) > began

"""`schedule import --from django-celery-beat`, on what that package itself has written."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from anchorbeat import Schedule
from anchorbeat.declare import declared_entries
from anchorbeat.errors import InvalidSetting

NOW = datetime.now(UTC).replace(microsecond=0)
DAY = timedelta(days=1)
DJANGO = {"DJANGO_SETTINGS_MODULE": "settings"}

SOURCE = """
app.conf.beat_schedule = {n: {"task": "work", "schedule": 10**7} for n in ("static", "static-off")}

@app.task(name="work", bind=True)
def work(self, what=None):
    note("work", given=what, header=self.request.periodic_task_name, expires=self.request.expires)
"""

SETTINGS = """
INSTALLED_APPS = ["django_celery_beat"]
MIGRATION_MODULES = {{"django_celery_beat": None}}
DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": "django.db"}}}}
USE_TZ = DJANGO_CELERY_BEAT_TZ_AWARE = {aware}
TIME_ZONE = "UTC"
"""

WRITER = f"""
from datetime import datetime, timedelta
import django
from django.conf import settings
from django.core.management import call_command
from proj import app

django.setup()
call_command("migrate", run_syncdb=True)
from django_celery_beat.models import *
from django_celery_beat.schedulers import DatabaseScheduler

now, day = datetime.fromisoformat("{NOW.isoformat()}"), timedelta(days=1)
now = now if settings.USE_TZ else now.replace(tzinfo=None)
DatabaseScheduler(app)
PeriodicTask.objects.filter(name="static-off").update(enabled=False)

def task(name, **fields):
    PeriodicTask.objects.create(name=name, task="work", **fields)

def once(name, moment, **fields):
    task(name, clocked=ClockedSchedule.objects.create(clocked_time=moment), one_off=True, **fields)

days = IntervalSchedule.objects.create(every=3, period="days")
nine = CrontabSchedule.objects.create(minute="0", hour="9", timezone="Asia/Kolkata")
task("interval", interval=days, last_run_at=now - day, description="Why", expire_seconds=60,
     queue="slow", routing_key="k", priority=0, headers='{{"team": "ops"}}', kwargs='{{"what": 1}}')
task("bounded", crontab=nine, start_time=now + 10 * day, expires=now + 13 * day)
task("disabled", crontab=nine, enabled=False)
task("first-nine", crontab=nine, one_off=True, start_time=now + 5 * day)
task("at-start", interval=days, one_off=True, start_time=now + 5 * day)
once("coming", now + day)
once("held", now + day, enabled=False)
once("overdue", now - day, args="[7]", expires=now + day)
once("just-ran", now - day, total_run_count=1)
once("long-done", now - day, enabled=False)
task("expired", interval=days, expires=now - day)
task("garbled", interval=days, args="[")
task("sunrise", solar=SolarSchedule.objects.create(event="sunrise", latitude=48, longitude=2))
"""


def written(project, *, aware, more=""):
    project.write(SOURCE, timezone="Asia/Tokyo")
    (project.folder / "settings.py").write_text(SETTINGS.format(aware=aware))
    subprocess.run(
        [sys.executable, "-c", WRITER + more], cwd=project.folder, env=DJANGO, check=True
    )
    return Schedule(project.app())


def coming(schedule, name):
    return [run.planned.astimezone(UTC) for run in schedule.upcoming(4, prefix=name)]


def first_after(moment, **time):
    same_day = moment.replace(second=0, **time)
    return same_day if same_day >= moment else same_day + DAY


def test_entries_move_in_and_the_tables_stay_as_they_were(project, schedule_json):
    ours = written(project, aware=True)
    before = (project.folder / "django.db").read_bytes()

    tried = schedule_json("import", "--from", "django-celery-beat", "--dry-run", **DJANGO)
    assert not ours.export().entries
    assert schedule_json("import", "--from", "django-celery-beat", **DJANGO) == tried
    assert (project.folder / "django.db").read_bytes() == before
    assert (tried["added"], tried["paused"]) == (9, 3)
    left_out = {text.split("'")[1]: text for text in tried["warnings"] if "is left out" in text}
    reasons = {
        "expired": "expired at",
        "garbled": "args is not JSON",
        "just-ran": "no run left",
        "long-done": "no run left",
    }
    assert left_out.keys() == reasons.keys()
    assert all(reason in left_out[name] for name, reason in reasons.items())
    assert "'celery.backend_cleanup', 'static', 'static-off'" in tried["warnings"][-1]

    document = ours.export()
    assert {pause["name"] for pause in document.pauses} == {"disabled", "held", "static-off"}
    [row] = [row for row in document.entries if row["name"] == "interval"]
    headers = {"team": "ops", "periodic_task_name": "interval"}
    options = {"queue": "slow", "routing_key": "k", "priority": 0, "expires": 60}
    assert (row["kwargs"], row["options"]) == ({"what": 1}, {**options, "headers": headers})
    assert row["description"] == "Why"
    assert len(coming(ours, "sunrise")) == 4
    assert coming(ours, "interval") == [NOW + n * DAY for n in (2, 5, 8, 11)]
    nine_in_kolkata = first_after(NOW, hour=3, minute=30)
    assert coming(ours, "bounded") == [nine_in_kolkata + n * DAY for n in (10, 11, 12)]
    assert coming(ours, "first-nine") == [nine_in_kolkata + 5 * DAY]
    assert coming(ours, "at-start") == [NOW + 5 * DAY]
    assert coming(ours, "coming") == [NOW + DAY]

    project.worker()
    project.beat()
    [run] = project.wait_for_notes("work", entry="overdue")
    assert (run["given"], run["header"]) == (7, "overdue")
    assert datetime.fromisoformat(run["expires"]) == NOW + DAY


def test_without_zones_times_are_in_utc_and_crontabs_in_the_apps_zone(project, schedule_json):
    ours = written(project, aware=False)
    assert schedule_json("import", "--from", "django-celery-beat", **DJANGO)["added"] == 9
    assert coming(ours, "coming") == [NOW + DAY]
    assert coming(ours, "first-nine") == [first_after(NOW, hour=0, minute=0) + 5 * DAY]


def test_its_spelling_of_expires_is_honoured_in_code(project):
    item = {"task": "work", "schedule": 60, "options": {"expire_seconds": 30}}
    app = project.write("", beat_schedule={"short-lived": item}).app()
    assert declared_entries(app)["short-lived"].options == {"expires": 30}


def test_an_app_without_it_is_told_what_to_set(project):
    with pytest.raises(InvalidSetting, match="INSTALLED_APPS"):
        Schedule(project.write("").app()).export_from("django-celery-beat")


OVERDUE = """
PeriodicTask.objects.exclude(name="overdue").delete()
month = IntervalSchedule.objects.create(every=30, period="days")
task("monthly", interval=month, last_run_at=now - 30 * day - timedelta(minutes=2))
task("daily", crontab=nine, last_run_at=now - 3 * day)
task("never-ran", interval=month, start_time=now - day)
task("not-due", interval=month, last_run_at=now - 29 * day)
task("off", interval=month, last_run_at=now - 31 * day, enabled=False)
"""


def test_overdue_runs_are_owed_and_a_second_import_resends_none(project, schedule_json):
    ours = written(project, aware=True, more=OVERDUE)

    def import_and_tick():
        result = schedule_json("import", "--from", "django-celery-beat", **DJANGO)
        assert project.run("schedule", "tick").returncode == 0
        sent = [each for each in ours.history() if each.kind == "sent"]
        return result, sorted((each.name, each.runs) for each in sent)

    first, sent = import_and_tick()
    assert first["warnings"][0].endswith("at once: 'daily', 'monthly', 'never-ran'")
    assert sent == [(name, 1) for name in ("daily", "monthly", "never-ran", "overdue")]
    assert ours.history("monthly")[0].first == NOW - timedelta(minutes=2)

    second, sent_in_all = import_and_tick()
    assert (second["added"], second["updated"], sent_in_all) == (0, 0, sent)
    [warning] = second["warnings"]
    assert "'overdue' is left out: it was imported before" in warning

"""From django-celery-beat, by the steps in the manual, with real processes."""

import time
from itertools import pairwise

from tests.project import wait_for

PERIOD = 6

WRITE = f"""
from datetime import timedelta
from django.core.management import call_command
from django.utils import timezone
from django_celery_beat.models import ClockedSchedule, IntervalSchedule, PeriodicTask

call_command("migrate", run_syncdb=True)

def task(name, **fields):
    PeriodicTask.objects.create(name=name, task="work", args=f'["{{name}}"]', **fields)

interval = IntervalSchedule.objects.create(every={PERIOD}, period="seconds")
task("interval", interval=interval, last_run_at=timezone.now() - timedelta(days=1))
task("disabled", interval=interval, enabled=False)
for name, seconds in (("before", 0), ("between", {PERIOD})):
    moment = timezone.now() + timedelta(seconds=seconds)
    task(name, clocked=ClockedSchedule.objects.create(clocked_time=moment), one_off=True)
"""


def test_no_run_is_lost_or_repeated(site, project, redis_url):
    common = {"CELERY_BROKER_URL": redis_url, "CELERY_BEAT_SCHEDULE": {}}
    common["MIGRATION_MODULES"] = {"django_celery_beat": None}
    site.configure(INSTALLED_APPS=["django_celery_beat", "anchorbeat.contrib.django"], **common)
    site.worker()
    site.manage("shell", "-c", f"exec({WRITE!r}, {{}})")
    old = site.celery("beat", "-S", "django")
    [first] = project.wait_for_notes("work", label="interval")[:1]
    project.wait_for_notes("work", label="before")
    old.terminate()
    old.wait()

    site.python(
        *[
            "-m",
            "celery",
            "-A",
            "mysite.celery",
            "schedule",
            "import",
            "--from",
            "django-celery-beat",
        ]
    )
    wait_for(lambda: time.time() > first["at"] + PERIOD)  # So a run falls between the two beats.
    site.configure(**common).celery("beat")
    times = [note["at"] for note in project.wait_for_notes("work", 3, label="interval")]

    # Each period, counted from the first run, has exactly one run.
    periods = [(moment - first["at"] + 1) // PERIOD for moment in times]
    assert [later - earlier for earlier, later in pairwise(periods)] == [1] * (len(times) - 1)
    others = [note["label"] for note in project.notes("work") if note["label"] != "interval"]
    assert sorted(others) == ["before", "between"]

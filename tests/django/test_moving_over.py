"""From django-celery-beat, by the steps in the manual, with real processes."""

from tests.project import wait_for

SET_UP = """
import django
django.setup()
from datetime import timedelta
from django.core.management import call_command
from django.utils import timezone
from django_celery_beat.models import ClockedSchedule, IntervalSchedule, PeriodicTask

def task(name, **fields):
    PeriodicTask.objects.create(name=name, task="work", args=f'["{name}"]', **fields)

def due_now(when):
    hour = IntervalSchedule.objects.create(every=1, period="hours")
    task(f"hourly {when}", interval=hour, last_run_at=timezone.now() - timedelta(hours=1))
    task(f"off {when}", interval=hour, enabled=False)
    now = ClockedSchedule.objects.create(clocked_time=timezone.now())
    task(f"once {when}", clocked=now, one_off=True)
"""
BEFORE = """
call_command("migrate", run_syncdb=True)
due_now("before")
task("often", interval=IntervalSchedule.objects.create(every=1, period="seconds"))
"""


def test_no_run_is_lost_or_repeated(site, project, redis_url):
    def labels():
        return sorted(note["label"] for note in project.notes("work") if note["label"] != "often")

    common = {"CELERY_BROKER_URL": redis_url, "MIGRATION_MODULES": {"django_celery_beat": None}}
    site.configure(INSTALLED_APPS=["django_celery_beat", "anchorbeat.contrib.django"], **common)
    site.python("-c", SET_UP + BEFORE)
    site.worker()
    old = site.celery("beat", "-S", "django")
    wait_for(lambda: labels() == ["hourly before", "once before"])
    old.terminate()
    old.wait()
    site.python("-c", SET_UP + "due_now('between')")

    command = "-m celery -A mysite.celery schedule import --from django-celery-beat"
    site.python(*command.split())
    site.configure(**common).celery("beat")
    wait_for(lambda: len(labels()) >= 4)
    project.wait_for_notes("work", len(project.notes("work", label="often")) + 2, label="often")
    assert labels() == ["hourly before", "hourly between", "once before", "once between"]

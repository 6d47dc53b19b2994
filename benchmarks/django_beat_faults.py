"""What django-celery-beat's scheduler delivers of an hourly task when something goes wrong.

It has its defaults, SQLite and a Redis broker. These are counts, so a busy machine will do.
"""

import subprocess
import sys
import time

from benchmarks.stage import Stage

SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"
OUTAGE_SECONDS = 10
# The sentinel's messages to wait for, a second apart. The scheduler looks for work every 5 seconds.
SETTLING_MESSAGES = 12

SITE = """
import django
from django.conf import settings

app.conf.result_backend = None
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "django.db", "OPTIONS": {"timeout": 60}}
settings.configure(
    DATABASES={"default": database},
    INSTALLED_APPS=["django_celery_beat"],
    MIGRATION_MODULES={"django_celery_beat": None},
    TIME_ZONE="UTC",
    USE_TZ=True,
)
django.setup()
"""

MIGRATE = """
from django.core.management import call_command
call_command("migrate", run_syncdb=True, verbosity=0)
"""

ADD = """
from datetime import UTC, datetime, timedelta
from django_celery_beat.models import IntervalSchedule, PeriodicTask

hourly = IntervalSchedule.objects.create(every=1, period="hours")
last = datetime.now(UTC) - timedelta(hours={runs})
PeriodicTask.objects.create(name="report", task="noop", interval=hourly, last_run_at=last)
"""


class Site(Stage):
    def __init__(self):
        super().__init__()
        self.write(SITE)

    def execute(self, source):
        command = [sys.executable, "-c", f"import proj\n{source}"]
        subprocess.run(command, cwd=self.project.folder, check=True)

    def start(self):
        return self.beat(SCHEDULER, "-lINFO").process.wait_for_log("due task sentinel")

    def delivered(self, due, beats=1):
        """Count the task's messages, once the sentinel shows that beat has gone on sending."""
        enough = self.length("sentinel") + SETTLING_MESSAGES * beats
        self.fills(enough, queue="sentinel")
        assert self.length("sentinel") >= enough, "Beat has stopped sending"
        return {"runs due": due, "messages in the queue": self.length()}


def running(beats=1, purge=False):
    with Site() as site:
        site.execute(MIGRATE)
        for _ in range(beats):
            site.start()
        site.execute(ADD.format(runs=1))
        site.fills(1)
        if purge:
            assert site.drain() == 1
        return site.delivered(1, beats)


def broker_down():
    with Site() as site:
        site.execute(MIGRATE)
        beat = site.start()
        site.ready()
        site.redis.kill()
        site.execute(ADD.format(runs=1))
        beat.wait_for_log("due task report")
        time.sleep(OUTAGE_SECONDS)
        site.redis.start()
        site.client.connection_pool.disconnect()
        return site.delivered(1)


def downtime(runs=5):
    """The scheduler starts on a task whose last run was some hours ago."""
    with Site() as site:
        site.execute(MIGRATE + ADD.format(runs=runs))
        site.start()
        return site.delivered(runs)


MEASURES = {
    "django-celery-beat-faults": {
        "no fault": running,
        "broker down": broker_down,
        "downtime": downtime,
        "two beats": lambda: running(beats=2),
        "queue purged": lambda: running(purge=True),
    }
}

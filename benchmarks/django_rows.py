"""`DatabaseScheduler` beside django-celery-beat's scheduler, on the same rows in PostgreSQL.

The broker is Redis. `--entries` sets the size of the large table, up to 100,000 rows, and a tenth
as many are due together in the burst.
"""

import json
import subprocess
import sys
import time
from functools import partial
from statistics import median

from benchmarks.large_store import SIZE
from benchmarks.stage import Stage, Watched, sleep_until
from tests.servers import PostgreSQL
from tests.store.places import django_database

SCHEDULERS = {
    "anchorbeat": "anchorbeat.contrib.django.DatabaseScheduler",
    "django-celery-beat": "django_celery_beat.schedulers:DatabaseScheduler",
}
EDITS_A_SECOND = 10
# One whole sweep of the table.
WATCHED_SECONDS = 53

SITE = """
import django
from django.conf import settings

app.conf.update(result_backend=None, result_expires=None, beat_scheduler={scheduler!r})
settings.configure(
    DATABASES={{"default": {database!r}}},
    INSTALLED_APPS=["django_celery_beat", "anchorbeat.contrib.django"],
    MIGRATION_MODULES={{"django_celery_beat": None}},
    TIME_ZONE="UTC",
    USE_TZ=True,
)
django.setup()
"""

# Every row runs once a day, and row n at `first + n * apart`.
FILL = """
from django.core.management import call_command
from django.db import connection

call_command("migrate", run_syncdb=True, verbosity=0)
daily = IntervalSchedule.objects.create(every=1, period="days")
ran = lambda n: datetime.fromtimestamp({first} + n * {apart} - 86_400, UTC)
rows = (
    PeriodicTask(name=f"row-{{n}}", task="noop", args=[n], interval=daily, last_run_at=ran(n))
    for n in range({number})
)
PeriodicTask.objects.bulk_create(rows, batch_size=2000)
connection.cursor().execute("ANALYZE")
"""

# These are rows whose runs are hours away. Of five edits, one is of each kind.
EDIT = """
import time

daily = IntervalSchedule.objects.get(period="days")
for n in range({edits}):
    time.sleep(max({began} + n / {rate} - time.time(), 0))
    row = PeriodicTask.objects.get(name=f"row-{{{number} - 1 - n * ({number} // 2 // {edits})}}")
    row.description, row.enabled = "edited", n % 5 != 1
    [
        row.save,
        row.save,
        lambda: row.save(update_fields=["description"]),
        row.delete,
        lambda: PeriodicTask.objects.create(name=f"new-{{n}}", task="noop", interval=daily),
    ][n % 5]()
"""
IMPORTS = "import proj\nfrom datetime import *\nfrom django_celery_beat.models import *\n"


class Site(Stage):
    def __init__(self, scheduler):
        super().__init__()
        self.scheduler = SCHEDULERS[scheduler]
        database = django_database(self.enter_context(PostgreSQL(durable=True)).url)
        self.write(SITE.format(scheduler=self.scheduler, database=database))

    def execute(self, source):
        command = [sys.executable, "-c", IMPORTS + source]
        return self.enter_context(subprocess.Popen(command, cwd=self.project.folder))

    def started(self, number, first, apart):
        """Fill the table, and return a beat that has read it before the first row is due."""
        assert self.execute(FILL.format(number=number, first=first, apart=apart)).wait() == 0
        beat = Watched(self.project.start("beat"))
        self.ready()
        assert time.time() < first - 0.5, "Beat had not started by the time that the rows were due"
        return beat


def table_size():
    return min(SIZE.entries, 100_000)


def burst(scheduler, patience=20):
    """If patience runs out, the rate is that of the messages that have left by then."""
    number = table_size() // 10
    with Site(scheduler) as site:
        due = round(time.time() + 20 + number / 500)
        beat = site.started(number, due, 0)
        sleep_until(due - 0.1)
        cpu = beat.cpu()
        last = site.fills(number, patience)
        cpu, sent = beat.cpu() - cpu, site.length()
        return {
            "ms": (last - due) * 1e3,
            "messages a second": sent / (last - due),
            "CPU µs a message": cpu / sent * 1e6,
            "missing": number - sent,
        }


def under_edits(scheduler):
    """The rows' runs are spread over the day. Beat's CPU includes sending those that are due."""
    number = table_size()
    with Site(scheduler) as site:
        first, apart = round(time.time() + 20 + number / 800), 86_400 / 100_000
        beat = site.started(number, first, apart)
        start_up, edits = time.time() - beat.started, EDITS_A_SECOND * WATCHED_SECONDS
        sleep_until(first - 3)
        editor = site.execute(
            EDIT.format(edits=edits, began=first, rate=EDITS_A_SECOND, number=number)
        )
        sleep_until(first)
        cpu, end, lateness = beat.cpu(), first + WATCHED_SECONDS, {}
        while time.time() < end:
            if popped := site.client.brpop(["celery"], timeout=0.2):
                name = json.loads(popped[1])["headers"]["periodic_task_name"]
                lateness[name] = time.time() - first - int(name.removeprefix("row-")) * apart
        cpu = beat.cpu() - cpu
        assert editor.wait() == 0
        # A run that has not come by the end counts as being as late as it is by then.
        due = range(int((WATCHED_SECONDS - 1) / apart))
        late = [lateness.get(f"row-{n}", WATCHED_SECONDS - n * apart) for n in due]
        return {
            "latest run, ms": max(late) * 1e3,
            "median run, ms": median(late) * 1e3,
            "% of a core": cpu / WATCHED_SECONDS * 100,
            "first start, s": start_up,
            "MB": beat.megabytes(),
        }


MEASURES = {
    "django-rows-burst": {name: partial(burst, name) for name in SCHEDULERS},
    "django-rows-edits": {name: partial(under_edits, name) for name in SCHEDULERS},
}

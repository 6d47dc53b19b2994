"""10,000 runs that are due together, under other schedulers. Each label says where its clock stops.

A peer is given a store that it supports, and its defaults unless a comment says otherwise.
"""

import math
import sys
import time

from benchmarks.bursts import NUMBER, burst, watch
from benchmarks.stage import Stage, sleep_until
from tests.project import Process, wait_for
from tests.servers import PostgreSQL

PATIENCE_SECONDS = 60

APSCHEDULER = """
from itertools import count
from apscheduler.executors.debug import DebugExecutor
from apscheduler.jobstores.redis import RedisJobStore
from apscheduler.schedulers.background import BackgroundScheduler
from redis import ConnectionPool

def noop(number, calls=count(1)):
    if next(calls) == N:
        print("Done at", time.time())

# Jobs run in the scheduler's own thread, which is its quickest way. None is dropped for being late.
scheduler = BackgroundScheduler(
    jobstores={"default": RedisJobStore(connection_pool=ConnectionPool.from_url(URL))},
    executors={"default": DebugExecutor()},
    job_defaults={"misfire_grace_time": None},
)
scheduler.start()
for i in range(N):
    scheduler.add_job(noop, "interval", [i], hours=1, start_date=DUE)
"""

DBOS = """
from dbos import DBOS

DBOS(config={"name": "bench", "system_database_url": URL, "scheduler_polling_interval_sec": 5})

@DBOS.workflow()
def noop(scheduled_at, number):
    pass

DBOS.listen_queues([])  # It only queues the runs, as a beat does.
DBOS.launch()
DBOS.register_queue("runs")
cron = f"{DUE.second} {DUE.minute} * * * *"
each = {"workflow_fn": noop, "schedule": cron, "queue_name": "runs"}
DBOS.apply_schedules([{**each, "schedule_name": f"entry-{i}", "context": i} for i in range(N)])
"""

DJANGO_CELERY_BEAT = """
from datetime import timedelta
import django
from django.conf import settings
from django.core.management import call_command
from sqlalchemy import make_url

url = make_url(URL)
server = {"HOST": url.host, "PORT": url.port, "USER": url.username, "PASSWORD": url.password}
database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.database, **server}
settings.configure(
    DATABASES={"default": database}, INSTALLED_APPS=["django_celery_beat"], TIME_ZONE="UTC"
)
django.setup()
call_command("migrate")

from django_celery_beat.models import IntervalSchedule, PeriodicTask

hourly = IntervalSchedule.objects.create(every=1, period="hours")
each = {"task": "noop", "interval": hourly, "last_run_at": DUE - timedelta(hours=1)}
tasks = (PeriodicTask(name=f"entry-{i}", args=f"[{i}]", **each) for i in range(N))
PeriodicTask.objects.bulk_create(tasks)
"""


def given(url, due):
    imports = "import time\nfrom datetime import UTC, datetime"
    return f"{imports}\nN, URL, DUE = {NUMBER}, {url!r}, datetime.fromtimestamp({due}, UTC)\n"


def start(stage, source, url, seconds):
    """Run a program whose runs are due after some seconds, and return it and that time."""
    due, folder = math.ceil(time.time() + seconds), stage.project.folder
    (folder / "peer.py").write_text(f"{given(url, due)}{source}\nprint('Ready')\ntime.sleep(600)")
    process = Process([sys.executable, "-u", "peer.py"], folder / "peer.log", cwd=folder)
    stage.project.processes.append(process)
    process.wait_for_log("Ready")
    assert time.time() < due - 0.5, "It had not started by the time that the runs were due"
    return process, due


def apscheduler():
    with Stage() as stage:
        process, due = start(stage, APSCHEDULER, stage.backend, seconds=12)
        last = float(process.wait_for_log("Done at").log.split()[-1])
        return {"ms": (last - due) * 1e3, "missing": 0}


def dbos():
    with Stage() as stage:
        database = stage.enter_context(PostgreSQL(durable=True))
        _, due = start(stage, DBOS, database.url, seconds=45)

        def queued():
            return database.execute("SELECT count(*) FROM dbos.workflow_status")[0][0]

        sleep_until(due)
        wait_for(lambda: queued() >= NUMBER or time.time() > due + PATIENCE_SECONDS, math.inf)
        return {"ms": (time.time() - due) * 1e3, "missing": NUMBER - queued()}


def django_celery_beat():
    with Stage() as stage:
        database, due = stage.enter_context(PostgreSQL(durable=True)), math.ceil(time.time() + 30)
        stage.write(given(database.url, due) + DJANGO_CELERY_BEAT)
        beat = stage.beat("django_celery_beat.schedulers:DatabaseScheduler")
        return watch(stage, beat, due, NUMBER, PATIENCE_SECONDS)


MEASURES = {
    "peers": {
        "anchorbeat, Redis: the last message queued": burst,
        "APScheduler, Redis: the last no-op called, with no queue": apscheduler,
        "DBOS, PostgreSQL: the last run queued": dbos,
        "django-celery-beat, PostgreSQL: the last message queued, or a minute": django_celery_beat,
    }
}

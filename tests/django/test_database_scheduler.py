"""`DatabaseScheduler`, beside django-celery-beat's own scheduler and in its place."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from tests.project import wait_for

MANUAL = Path(__file__).parents[2] / "docs/django-celery-beat.md"
OURS = "anchorbeat.contrib.django.DatabaseScheduler"
THEIRS = "django_celery_beat.schedulers:DatabaseScheduler"


def configure(site, scheduler, url=None, **settings):
    return site.configure(
        url,
        INSTALLED_APPS=["mysite", "mybilling", "django_celery_beat", "anchorbeat.contrib.django"],
        MIGRATION_MODULES={"django_celery_beat": None},
        CELERY_BEAT_SCHEDULER=scheduler,
        **{"CELERY_ANCHORBEAT_STORE_URL": None, **settings},
    )


@pytest.fixture
def beside(site):
    """Run functions of `mysite.beside_dcb`, on a database in memory."""
    configure(site, OURS, database={"NAME": ":memory:"})
    return lambda *names: site.python("-m", "mysite.beside_dcb", *names)


def test_generated_rows_and_edits_give_the_same_runs_also_across_switches(beside):
    beside("generated=3")


def test_the_manual_lists_each_difference(beside):
    phrases = re.findall(r"^Differs: (.*)", beside("differences"), re.M)
    manual = " ".join(MANUAL.read_text().split())
    assert phrases and [phrase for phrase in phrases if phrase not in manual] == []


def test_mirrored_entries(beside):
    beside(
        *("through_anchorbeat", "bad_rows", "copies_of_the_code", "killed_leader"),
        *("edit_before_write_back", "swapped_names", "name_taken_by_the_code", "large_table"),
        *("enabled_while_away", "mended_row", "disabled_while_bad", "unreadable_table"),
        "bad_row_under_a_used_name",
    )


def test_a_value_that_the_driver_cannot_decode_spoils_only_its_row(site, postgres_url):
    site.needs("psycopg")  # psycopg2 reads it as the last day that Python has.
    configure(site, OURS, postgres_url)
    site.python("-m", "mysite.beside_dcb", "undecodable_values=infinity")


def test_a_date_that_does_not_exist_spoils_only_its_row_in_sqlite(beside):
    beside("undecodable_values=2030-02-31 00:00:00")


SET_UP = """
import django, json
django.setup()
from datetime import timedelta
from django.core.management import call_command
from django.utils import timezone
from django_celery_beat.models import ClockedSchedule, IntervalSchedule, PeriodicTask
from mybilling.models import Subscription

def subscribe(name, **fields):
    row = PeriodicTask.objects.create(name=name, task="work", args=f'["{name}"]', **fields)
    Subscription.objects.create(invoicing=row)

def one_offs(wave, number, apart=0):
    for n in range(number):
        moment = timezone.now() + timedelta(seconds=n * apart)
        clocked = ClockedSchedule.objects.create(clocked_time=moment)
        subscribe(f"once {wave} {n}", clocked=clocked, one_off=True)
"""
BEFORE = """
call_command("migrate", run_syncdb=True)
one_offs("before", 5)
often = IntervalSchedule.objects.create(every=2, period="seconds")
hour = IntervalSchedule.objects.create(every=1, period="hours")
for n in range(10):
    subscribe(f"often {n}", interval=often)
subscribe("hourly", interval=hour, last_run_at=timezone.now() - timedelta(hours=1))
subscribe("off", interval=often, enabled=False)
"""
TABLE = """
rows = PeriodicTask.objects.filter(subscription__isnull=False)
print(json.dumps({row.name: [row.enabled, row.total_run_count] for row in rows}))
"""


def test_switching_over_and_back_under_load_with_a_beat_killed(
    site, project, postgres_url, redis_url
):
    def executed(prefix=""):
        labels = (note["label"] for note in project.notes("work"))
        return Counter(label for label in labels if label.startswith(prefix))

    def use(scheduler):
        return configure(site, scheduler, postgres_url, CELERY_BROKER_URL=redis_url)

    def stop_theirs(beat):
        """It loses a run if it is stopped while sending one, so this picks a moment just after."""
        runs = executed()["often 0"]
        wait_for(lambda: min(executed("often").values()) > runs)
        beat.terminate()
        beat.wait()

    use(THEIRS).python("-c", SET_UP + BEFORE)
    use(OURS).worker()
    theirs = use(THEIRS).celery("beat", "--max-interval=1")
    wait_for(lambda: len(executed("once")) == 5 and len(executed("often")) == 10)
    stop_theirs(theirs)
    site.python("-c", SET_UP + "one_offs('between', 5)")

    leader = use(OURS).celery("beat").wait_for_log("Following")
    standby = site.celery("beat").wait_for_log("Standing by")
    site.python("-c", SET_UP + "one_offs('during', 60, apart=0.15)")
    wait_for(lambda: len(executed("once during")) >= 5)
    leader.kill()
    standby.wait_for_log("Following")
    wait_for(lambda: len(executed("once during")) >= 50)
    standby.terminate()
    assert standby.wait() == 0
    sent_by_now = executed("once")
    site.python("-c", SET_UP + "one_offs('after', 5)")

    theirs = use(THEIRS).celery("beat", "--max-interval=1")
    wait_for(lambda: len(executed("once")) == 75)
    stop_theirs(theirs)
    table = json.loads(site.python("-c", SET_UP + TABLE))
    counted = {name: count for name, (_, count) in table.items() if name.startswith("often")}
    wait_for(lambda: executed("often").total() >= sum(counted.values()))
    assert executed("often") == counted
    assert set(executed("once").values()) == {1}
    assert (executed("hourly"), executed("off")) == ({"hourly": 1}, {})
    # Their scheduler disables a one-off only later, so its last ones are left out.
    assert [name for name in sent_by_now if table[name] != [False, 0]] == []


def test_check_tick_and_the_log_under_each_setting(site, project):
    def schedule(*arguments):
        command = site.start("celery", "-A", "mysite.celery", "schedule", *arguments)
        return command.wait(), command.log

    in_django = {"CELERY_ANCHORBEAT_STORE_URL": "django://"}
    configure(site, THEIRS, **in_django)
    site.python("-c", SET_UP + "call_command('migrate', run_syncdb=True)\none_offs('a', 1)")
    code, output = schedule("check")
    assert code == 0, output
    site.celery("beat", "-S", OURS).wait_for_log("The command line is not enough")

    configure(site, "anchorbeat.Scheduler", **in_django)
    code, output = schedule("check")
    assert code == 1 and "does not read them: 'once a 0'" in output
    beat = site.celery("beat").wait_for_log("does not read them: 'once a 0'")
    beat.terminate()
    beat.wait()

    configure(site, OURS)
    for left_over in [site.celery("beat", "-S", name) for name in ("django", "anchorbeat")]:
        assert left_over.wait_for_log("Take -S or --scheduler out").wait() == 1
        assert "due task" not in left_over.log
    code, output = schedule("tick")
    assert code == 0 and "Sent due task 'once a 0'" in output, output
    assert json.loads(site.python("-c", SET_UP + TABLE)) == {"once a 0": [False, 0]}

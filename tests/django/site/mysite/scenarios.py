"""Run as `python -m mysite.scenarios NAME...`. A scenario fails by raising."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import django
import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.utils import timezone

from anchorbeat import InvalidSchedule, Schedule, at, every
from anchorbeat.errors import StaleEdit
from mysite.celery import app

schedule = Schedule(app)


@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def elsewhere(call, *args):
    """Call on another thread, and so outside this one's transaction."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *args).result()


def stored():
    return {each.name: each.state for each in schedule.list() if each.source == "stored"}


def wait_until(condition):
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.05)


def migrate():
    call_command("migrate", run_syncdb=True, verbosity=0)
    has_state = settings.CELERY_ANCHORBEAT_STORE_URL == "django://"
    assert ("anchorbeat_rows" in connection.introspection.table_names()) == has_state


def commit_and_rollback():
    with rolled_back():
        assert schedule.add("never", "work", 60) == "added"
        assert schedule.pause("never")
        assert stored() == {"never": "paused"}
    assert stored() == {}

    with transaction.atomic():
        schedule.add_many([(name, "work", 60) for name in ("a", "t:1", "t:2")])
        with rolled_back():
            assert schedule.remove("a")
            schedule.add("inner", "work", 60)
        with pytest.raises(InvalidSchedule, match="declared in code"):
            schedule.add("in code", "work", 60)
        with pytest.raises(StaleEdit):
            schedule.update("a", args=[1], version="old")
        schedule.update("a", args=[2])
        assert schedule.count(search="T:") == 2
        assert schedule.remove_many("t:") == 2
        assert schedule.count(search="T:") == 0
        assert (stored(), elsewhere(stored)) == ({"a": "active"}, {})
    assert (elsewhere(stored), schedule.get("a").args) == ({"a": "active"}, (2,))

    with rolled_back():
        schedule.hold()
        schedule.remove("a")
        assert [each.name for each in schedule.page(task="work").entries] == ["in code"]
    assert stored() == {"a": "active"}
    schedule.remove("a")


def run_now_outlives_a_rollback():
    with rolled_back():
        sent = schedule.run_now("in code")
    assert [each.task_id for each in schedule.history("in code")] == [sent.task_id]


def removal_cancels_on_commit():
    schedule.add("leaving", "work", every("1 day"))
    schedule.run_now("leaving")
    queued = schedule.status().queued
    with rolled_back():
        schedule.remove("leaving")
    with transaction.atomic():
        schedule.remove("leaving")
        assert schedule.status().queued == queued
    assert schedule.status().queued == queued - 1


def open_transaction():
    """Beat is running. It goes on sending even the entry that the transaction has changed."""

    def sent(name):
        return sum(each.runs for each in elsewhere(schedule.history, name) if each.kind == "sent")

    schedule.add("busy", "work", every("0.2 seconds"))
    wait_until(lambda: sent("busy"))
    with rolled_back():
        schedule.add("never", "work", every("0.2 seconds"))
        schedule.pause("busy")
        schedule.run_now("busy")
        before = sent("busy")
        assert elsewhere(schedule.add, "other", "work", every("0.2 seconds")) == "added"
        wait_until(lambda: sent("other") and sent("busy") >= before + 3)
    assert not schedule.history("never")


def naive_times():
    soon = timezone.now() + timedelta(hours=1)
    schedule.add("a", "work", 60)
    for call in (
        lambda: at(soon),
        lambda: every(60, start=soon),
        lambda: schedule.add("b", "work", soon),
        lambda: schedule.update("a", until=soon),
        lambda: schedule.pause("a", until=soon),
    ):
        with pytest.raises(InvalidSchedule, match=r"Django's \(UTC\) or in Celery's.*make_aware"):
            call()
    schedule.add("b", "work", at(timezone.make_aware(soon)))
    assert schedule.get("b").next_run == timezone.make_aware(soon)
    settings.CELERY_TIMEZONE = "UTC"
    assert at(soon).next_after(schedule.now()) == timezone.make_aware(soon)


def tenants():
    """Beat is running, and shares PgBouncer's connections with requests that set a path."""
    from django_tenants.utils import schema_context
    from mytenants.models import Client

    for name in ("one", "two"):
        with transaction.atomic():  # This migrates.
            Client(schema_name=name).save(verbosity=0)
        with schema_context(name), transaction.atomic():
            schedule.add(name, "work", every("0.2 seconds"))
    with schema_context("two"):
        wait_until(lambda: all(len(schedule.history(name)) > 2 for name in ("one", "two")))
        assert schedule.status().healthy
        with connection.cursor() as cursor:
            cursor.execute("SELECT schemaname FROM pg_tables WHERE tablename = 'anchorbeat_rows'")
            assert cursor.fetchall() == [("public",)]


if __name__ == "__main__":
    django.setup()
    for scenario in sys.argv[1:]:
        globals()[scenario]()

"""`aadd`, `aget` and the rest."""

import asyncio
import inspect
import subprocess
import sys
from importlib import import_module
from threading import Event

import pytest

from anchorbeat import InvalidSchedule, Schedule, every
from anchorbeat.store.drivers.memory import MemoryStore
from tests.store.places import new_app

HOURLY = every("1 hour")


def test_each_call_that_may_wait_has_a_form_to_await():
    methods = {n: m for n, m in vars(Schedule.__base__).items() if n[0] != "_"}
    methods |= {n: m for n, m in vars(Schedule).items() if n[0] != "_"}
    twins = {m.__wrapped__.__name__: n for n, m in methods.items() if hasattr(m, "__wrapped__")}
    assert methods.keys() - twins.keys() - {*twins.values()} == {"using", "now", "unknown"}
    for name, twin in twins.items():
        assert twin.rstrip("_") == f"a{name}".rstrip("_")
        assert inspect.signature(methods[twin]) == inspect.signature(methods[name])


def test_results_errors_and_iterators_come_through():
    schedule = Schedule(new_app(), store=MemoryStore())
    names = [f"e{number:03}" for number in range(600)]

    async def view():
        assert await schedule.aadd_many((name, "work", HOURLY) for name in names) == {"added": 600}
        assert await schedule.apause("e001", note="why")
        assert (await schedule.aget("e001")).state == "paused"
        assert [entry.name async for entry in schedule.ascan(prefix="e")] == names
        with pytest.raises(InvalidSchedule):
            await schedule.aadd("bad", "work", "now and then")

    asyncio.run(view())


@pytest.mark.parametrize("has_django", [False, True])
def test_the_loop_goes_on_while_the_store_is_slow(monkeypatch, has_django):
    import_module("django.conf")
    if not has_django:
        monkeypatch.delitem(sys.modules, "django.conf")
    asked, may_answer = Event(), Event()

    class Slow(MemoryStore):
        def apply(self, *arguments):
            asked.set()
            assert may_answer.wait(20), "The event loop is blocked"
            return super().apply(*arguments)

    async def view():
        adding = asyncio.create_task(Schedule(new_app(), store=Slow()).aadd("a", "work", HOURLY))
        while not (asked.is_set() or adding.done()):
            await asyncio.sleep(0.001)
        may_answer.set()
        return await adding

    assert asyncio.run(view()) == "added"


UNDER_DJANGO = """
import sys, django
from asgiref.sync import async_to_sync
from celery import Celery
from django.conf import settings
from django.db import transaction
from anchorbeat import Schedule

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}
settings.configure(DATABASES={"default": database})
django.setup()
app = Celery("shop")
app.conf.anchorbeat_store_url = "django://"
schedule = Schedule(app)

async def view(name):
    await schedule.aadd(name, "work", 60)
    assert await schedule.aget(name)

for name in ("kept", "rolled back"):
    with transaction.atomic():
        async_to_sync(view)(name)
        transaction.set_rollback(name != "kept")
assert schedule.get("kept") and not schedule.get("rolled back")
"""


def test_under_django_an_awaited_call_is_part_of_the_callers_transaction(tmp_path):
    subprocess.run([sys.executable, "-c", UNDER_DJANGO, tmp_path / "shop.db"], check=True)

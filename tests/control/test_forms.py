"""The form behind Django's admin and Flower's page."""

from datetime import date

import pytest
from celery import chain
from celery.schedules import crontab

from anchorbeat import InvalidSchedule, cron, every
from anchorbeat.console.forms import EntryForm, allowed_tasks
from anchorbeat.errors import StaleEdit

NEW = {"name": "a", "task": "shop.report", "trigger": "day at 9am"}


def edited(world, name="a", **changes):
    return EntryForm.open(
        world.schedule, name, EntryForm.open(world.schedule, name).values | changes
    )


def test_it_previews_and_writes_only_when_saved(world):
    data = NEW | {"zone": "Asia/Tokyo", "args": "[1]", "queue": "slow", "jitter": "2 minutes"}
    form = EntryForm.open(world.schedule, data=data)
    assert (form.errors, world.schedule.get("a")) == ({}, None)
    assert "09:00" in form.description
    assert [f"{run:%H:%M %Z}" for run in form.next_runs] == ["09:00 JST"] * 5
    assert form.save() == "added"
    shown = EntryForm.open(world.schedule, "a").values
    assert shown == shown | data | {"trigger": "every day at 9am"}


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("name", " "),
        ("task", "celery.chain"),
        ("task", "os.system"),
        ("trigger", "sometimes"),
        ("trigger", "2001-01-01 09:00"),
        ("zone", "Mars/Olympus"),
        ("args", "['a']"),
        ("args", "{}"),
        ("kwargs", '{"a": {"__type__": "decimal", "__value__": "x"}}'),
        ("overlap", "never"),
        ("jitter", "soon"),
    ],
)
def test_a_mistake_is_blamed_on_its_field(world, field, text):
    form = EntryForm.open(world.schedule, data=NEW | {field: text})
    assert list(form.errors) == [field]
    with pytest.raises(InvalidSchedule):
        form.save()


def test_arguments_must_fit_the_task(world):
    form = EntryForm.open(world.schedule, data=NEW | {"task": "shop.ping", "args": "[1]"})
    assert "do not fit shop.ping" in form.errors[""]


def test_saving_keeps_a_crontab_and_what_has_no_field(world):
    signature = world.report.s(date(2030, 1, 1), "redis://:secret@host").set(priority=3)
    world.schedule.add("a", signature, crontab(0, 9, day_of_month=13, day_of_week=5))
    world.schedule.update("a", catch_up_limit=7)
    assert "secret" not in str(EntryForm.open(world.schedule, "a").values)
    assert edited(world).save() == "unchanged"
    text = EntryForm.open(world.schedule, "a").values["trigger"]
    form = edited(world, trigger=text.replace("0 9", "30 9"))
    assert {f"{run:%a %d %H:%M}" for run in form.next_runs} == {"Fri 13 09:30"}
    form.save()
    entry = world.schedule.get("a")
    assert (entry.args, entry.options) == (signature.args, {"priority": 3})
    assert entry.keywords == {"catch_up": "latest", "catch_up_limit": 7}
    masked = EntryForm.open(world.schedule, "a").values["args"]
    assert "type it again" in edited(world, args=masked.replace("2030", "2031")).errors["args"]


def test_a_stale_edit_and_a_taken_name_are_refused(world):
    world.schedule.add("a", world.report, every("1 hour"))
    opened, checked = EntryForm.open(world.schedule, "a").values, edited(world, args="[1]")
    world.schedule.add("a", world.report, every("2 hours"))
    assert "has been changed" in EntryForm.open(world.schedule, "a", opened).errors[""]
    with pytest.raises(StaleEdit):
        checked.save()
    version = EntryForm.open(world.schedule, "a").values["version"]
    assert list(EntryForm.open(world.schedule, data=NEW | {"version": version}).errors) == ["name"]


def test_an_entry_in_code_has_no_form(world):
    world.declare("a", cron("0 9 * * *"))
    with pytest.raises(InvalidSchedule, match="declared in code"):
        EntryForm.open(world.schedule, "a")


def test_a_setting_narrows_the_tasks(world):
    world.schedule.add(
        "a", chain(world.report.si(), world.app.signature("billing.close_month")), 60
    )
    assert edited(world, trigger="2 minutes").save() == "updated"
    world.app.conf.anchorbeat_allowed_tasks = ["shop.p*", "shop.report"]
    assert allowed_tasks(world.schedule) == ["shop.ping", "shop.report"]
    assert list(edited(world, trigger="3 minutes").errors) == ["task"]
    data = NEW | {"name": "b", "task": "billing.close_month"}
    assert list(EntryForm.open(world.schedule, data=data).errors) == ["task"]


def test_another_apps_task_can_only_be_retimed(world):
    world.schedule.add("a", "other.task", 60)
    assert list(edited(world, args="[1]").errors) == ["args"]
    assert edited(world, trigger="2 minutes").save() == "updated"

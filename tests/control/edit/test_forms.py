"""The form behind Django's admin and Flower's page."""

import re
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
    for form in (EntryForm.open(world.schedule, "a", opened), checked):
        with pytest.raises(StaleEdit, match="has been changed"):
            form.save()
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


@pytest.mark.parametrize(
    "changes",
    [
        *({"trigger": text} for text in ("sometimes", "biweekly", "0 9 * *", "0 0 9 * * *")),
        *({"trigger": text} for text in ("* * * * * * *", "FREQ=DAILY;COUNT=3", "01/02/2030")),
        {"trigger": "day at 9am, from 2031-01-01", "start": "2032-01-01"},
        {"trigger": "2030-01-01 09:00", "until": "2031-01-01"},
        {"start": "2031-01-01", "until": "2030-01-01"},
        {"start": "10:00"},
        {"task": "shop.ping", "args": "[1]"},
        *({key: "soon"} for key in ("start", "until", "priority", "expires", "pause_after")),
        *({key: "-5"} for key in ("jitter", "deadline")),
    ],
    ids=str,
)
def test_an_error_has_no_python_in_it(world, changes):
    [error] = EntryForm.open(world.schedule, data=NEW | changes).errors.values()
    assert not re.search(r"timedelta|None|next_after|\b[a-z_]+=|\w\(", error), error


def test_the_zones_that_an_error_advises_are_accepted(world):
    error = EntryForm.open(world.schedule, data=NEW | {"trigger": "day at 9am EST"}).errors[
        "trigger"
    ]
    _, *advised = re.findall("'(.*?)'", error)
    assert len(advised) == 2
    for zone in advised:
        for changes in ({"zone": zone}, {"trigger": f"day at 9am {zone}", "zone": "Asia/Tokyo"}):
            form = EntryForm.open(world.schedule, data=NEW | changes)
            assert form.errors == {}
            assert form.next_runs[0].utcoffset().total_seconds() in (-4 * 3600, -5 * 3600)


def test_bounds_and_sending_options_come_back_as_they_were_typed(world):
    typed = {
        "start": "2030-01-10 08:00",
        "until": "2030-06-30",
        "priority": "0",
        "expires": "1 hour",
    }
    EntryForm.open(world.schedule, data=NEW | typed | {"paused": "yes"}).save()
    assert EntryForm.open(world.schedule, "a").values.items() >= typed.items()
    edited(world, until="", priority="").save()
    entry = world.schedule.get("a")
    assert (entry.state, entry.options) == ("paused", {"expires": 3600})
    assert entry.recurrence.rule == every("day at 9am", start="2030-01-10 08:00").rule

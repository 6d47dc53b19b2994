"""An edit in a form reaches only the tasks on offer and the queue that it names."""

import json

import pytest
from celery import chain, chord, group, signature

from anchorbeat.console.forms import EntryForm
from tests.control.edit.test_forms import edited

REPORT, CLOSE = signature("shop.report"), signature("billing.close_month")


@pytest.mark.parametrize(
    ("canvas", "kwargs"),
    [
        (chain(REPORT, REPORT), {"tasks": [CLOSE]}),
        (group(REPORT, REPORT), {"tasks": [CLOSE]}),
        (chord([REPORT], REPORT), {"body": CLOSE}),
    ],
    ids=["chain", "group", "chord"],
)
def test_keyword_arguments_cannot_replace_the_steps(world, canvas, kwargs):
    world.app.conf.anchorbeat_allowed_tasks = ["shop.*"]
    world.schedule.add("a", canvas, 60)
    assert list(edited(world, kwargs=json.dumps(kwargs)).errors) == ["kwargs"]
    assert edited(world, args="[1]").save() == "updated"
    assert world.schedule.get("a").steps == ("shop.report", "shop.report")


@pytest.mark.parametrize(
    "target",
    [
        REPORT.clone().set(link=CLOSE),
        REPORT.clone().set(link_error=[CLOSE]),
        REPORT.clone().set(link=chain(REPORT, CLOSE)),
        chain(REPORT, REPORT).set(link=CLOSE),
        chain(REPORT.clone().set(link=CLOSE), REPORT),
    ],
    ids=["link", "link_error", "linked chain", "chain's link", "step's link"],
)
def test_a_linked_task_must_be_allowed_too(world, target):
    world.schedule.add("a", target, 60)
    assert edited(world, args="[1]").errors == {}
    world.app.conf.anchorbeat_allowed_tasks = ["shop.*"]
    assert "'billing.close_month' may not" in edited(world, args="[1]").errors["task"]


def test_another_task_does_not_inherit_a_link_that_is_not_on_offer(world):
    world.schedule.add("a", REPORT.clone().set(link=signature("other.task")), 60)
    assert list(edited(world, task="shop.ping").errors) == ["task"]
    assert edited(world, trigger="2 minutes").save() == "updated"


def test_unprintable_arguments_are_shown_as_escapes_and_kept(world):
    odd = "é \u202e \ud800 \u2028"
    world.schedule.add("a", world.report.s(odd), 60)
    text = EntryForm.open(world.schedule, "a").values["args"]
    assert text == r'["é \u202e \ud800 \u2028"]'
    edited(world, args=text.replace("]", ", 1]")).save()
    assert world.schedule.get("a").args == (odd, 1)


def test_a_new_queue_replaces_the_whole_route(world):
    route = {"queue": "slow", "exchange": "slow", "routing_key": "slow", "priority": 3}
    world.schedule.add("a", REPORT.clone().set(**route), 60)
    edited(world, args="[1]").save()
    assert world.schedule.get("a").options == route
    edited(world, queue="fast").save()
    assert world.schedule.get("a").options == {"queue": "fast", "priority": 3}

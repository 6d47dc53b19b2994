import pytest
from celery import chain, chord
from celery.beat import BeatLazyFunc

from anchorbeat import at, every


def test_a_sound_app_has_no_problems(world):
    ping, close = world.app.tasks["shop.ping"], world.app.tasks["billing.close_month"]
    world.declare("lazy", every(60), "billing.close_month", args=[BeatLazyFunc(int)])
    world.declare("remote", every(60), "crm.sync")
    world.declare("chain", every(60), chain(ping.s(), close.s(), ping.si()))
    world.declare("chord", every(60), chord([ping.s(), close.s(1)], close.s()))
    assert world.schedule.check(remote=["crm.*"]) == []


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"task": "shop.ping", "args": [1]}, "the arguments do not fit shop.ping"),
        ({"task": "billing.close_month", "kwargs": {"acount": 1}}, "'acount'"),
        ({"args": [{1, 2}]}, "do not fit the json serializer"),
        ({"options": {"serializer": "nope"}}, "do not fit the nope serializer"),
        ({"options": {"queue": "nowhere"}}, "cannot be routed"),
        ({"options": {"countdown": "soon"}}, "countdown='soon' is not valid"),
        ({"trigger": at("2020-01-01")}, "will never run again"),
        ({"trigger": every(60, until="2020-01-01")}, "will never run again"),
        ({"trigger": -5}, "-5"),
    ],
)
def test_a_mistake_is_named(world, item, cause):
    world.app.conf.task_create_missing_queues = False
    world.declare("a", **{"trigger": every(60), **item})
    [problem] = world.schedule.check()
    assert problem.startswith("Entry 'a': ")
    assert cause in problem


def test_the_steps_of_a_canvas_are_checked(world):
    ping = world.app.tasks["shop.ping"]
    world.declare("a", every(60), chain(ping.s(), ping.s(), world.app.signature("shop.reprot")))
    unknown, unfit = world.schedule.check()
    assert "Did you mean 'shop.report'" in unknown
    assert "use .si()" in unfit


def test_duplicates_and_settings_are_reported_together(world):
    world.app.conf.anchorbeat_namspace = "shop"
    world.declare("shop.report", every(60))
    every(5)(world.report)
    setting, duplicate = world.schedule.check()
    assert "Did you mean anchorbeat_namespace" in setting
    assert "Two entries are named 'shop.report'" in duplicate

"""Routers are asked what stock beat asks them, and their answers have the same effect."""

from copy import deepcopy
from itertools import cycle

import pytest
from celery import beat

from tests.project import wait_for
from tests.publish.rig import errors

QUEUES = ("celery", "other")


def by_beat_header(name, args, kwargs, options, task=None):
    return {"queue": "other"} if options.get("headers", {}).get("celery_beat_task") else None


def masking_some(name, args, kwargs, options, task=None):
    return {"kwargsrepr": "{hidden}"} if args[0] % 2 else None


def adding_an_argument(name, args, kwargs, options, task=None):
    kwargs["second"] = args[0]


def adding_a_header(name, args, kwargs, options, task=None):
    options.setdefault("headers", {}).setdefault("team", args[0])


def taking_turns():
    queues = cycle(QUEUES)
    return [lambda *_, **__: {"queue": next(queues), "argsrepr": "(hidden)"}]


ROUTES = {
    "reads the beat header": lambda: [by_beat_header],
    "table masks": lambda: {"work": {"argsrepr": "(hidden)", "kwargsrepr": "{}"}},
    "table has headers": lambda: {"work": {"headers": {"team": "ops"}}},
    "function masks some": lambda: [masking_some],
    "changes the arguments": lambda: [adding_an_argument],
    "changes the headers": lambda: [adding_a_header],
    "takes turns": taking_turns,
}


def outcome(rig, routes, send):
    """Return what the routers were asked, and what reached each queue."""
    asked, found = [], {}

    def listening(name, args, kwargs, options, task=None):
        asked.append((name, list(args), deepcopy(kwargs), deepcopy(options), task.name))

    rig.app.conf.task_routes = [listening, *routes] if isinstance(routes, list) else routes
    rig.task()
    for number in range(4):
        send(rig, (number,), {"flag": True})

    def all_arrived():
        for queue in QUEUES:
            for message in rig.drain(queue):
                headers, (args, kwargs, _) = message.headers, message.decode()
                shown = headers["argsrepr"] == "(hidden)", headers["kwargsrepr"]
                found[args[0]] = queue, kwargs, shown, headers.get("team"), headers["expires"] > ""
        return len(found) == 4

    wait_for(all_arrived)
    return asked, found


@pytest.mark.parametrize("case", ROUTES)
@pytest.mark.parametrize("always_apply_async", [False, True])
def test_routing_is_as_under_stock_beat(rig, redis_url, case, always_apply_async):
    def ours(rig, args, kwargs):
        assert errors(rig.publish(rig.entry(args=args, kwargs=kwargs, expires=600))) == [None]

    def stock(rig, args, kwargs):
        options = {"expires": 600}
        entry = beat.ScheduleEntry("e", "work", None, None, 60, args, kwargs, options, app=rig.app)
        beat.Scheduler(rig.app, lazy=True).apply_async(entry, advance=False)

    settings = {"anchorbeat_always_apply_async": always_apply_async}
    expected = outcome(rig(redis_url), ROUTES[case](), stock)
    assert outcome(rig(redis_url, **settings), ROUTES[case](), ours) == expected

"""A chain or a group gives the same messages on a fast path as through Celery's own canvas."""

import pytest
from celery import chain, group, signature
from celery.canvas import _chain

from anchorbeat.model.header import HEADER
from anchorbeat.publish.publisher import CeleryPublisher
from tests.publish.rig import errors
from tests.publish.test_same_as_apply_async import by_arguments, comparable, exact

ROUTED = {"task_routes": {"work": {"priority": 0, "headers": {"from": "the route"}}}}
FAST = {
    "plain": {},
    "arguments": {"entry": {"args": ("100%",), "kwargs": {"flag": 1}}},
    "immutable": {"entry": {"args": (9,), "kwargs": {"flag": 1}}, "step": {"immutable": True}},
    "options": {"entry": {"countdown": 600, "expires": 900, "headers": {"a": 1, "b": 1}}},
    "options of all three": {
        "entry": {"headers": {"a": 1, "b": 1}, "time_limit": 9},
        "whole": {"time_limit": 8, "soft_time_limit": 7},
        "step": {"headers": {"b": 2}, "soft_time_limit": 6, "link_error": signature("oops")},
    },
    "known only by name": {"name": "elsewhere.work"},
    "route table": {"settings": ROUTED},
    "pickle": {"settings": {"task_serializer": "pickle", "task_compression": "gzip"}},
    "sent event": {"settings": {"task_send_sent_event": True}},
}
SLOW = {
    "route function": {"settings": {"task_routes": (by_arguments,)}, "queue": "other"},
    "headers of the whole": {"whole": {"headers": {"c": 3}}},
    "stamps": {"step": {"stamped_headers": ["batch"], "batch": "b1"}},
}


def with_our_header(message):
    """Return all that is compared. The token differs between sendings, also in a chain's body."""
    ours = message.headers.get(HEADER, {})
    everything = comparable(message)
    later = everything[2][2]["chain"] or []
    for fields in (ours, *(step["options"]["headers"][HEADER] for step in later)):
        fields.pop("token", None)
    return message.properties["correlation_id"], ours, everything


@pytest.mark.parametrize("kind", [chain, group])
@pytest.mark.parametrize(
    ("broker", "name"),
    [*(("redis_url", name) for name in FAST | SLOW), ("rabbitmq_url", "options")],
)
def test_messages_are_equal(rig, request, broker, monkeypatch, kind, name):
    case = FAST.get(name) or SLOW.get(name, {})
    rig = rig(request.getfixturevalue(broker), **case.get("settings", {}))
    rig.task()

    def entry(number):
        steps = [rig.app.signature(case.get("name", "work"), [n]) for n in range(number)]
        whole = kind(*(step.set(**case.get("step", {})) for step in steps))
        return rig.entry(canvas=whole.set(**case.get("whole", {})), **case.get("entry", {}))

    def messages():
        for run in range(2):
            assert not any(errors(rig.publish(*entries, run=run)))
        return list(map(with_our_header, rig.drain(case.get("queue", "celery"))))

    entries = [entry(2), entry(3)]
    with monkeypatch.context() as patch:
        for canvas in (_chain, group) if name in FAST else ():
            patch.setattr(canvas, "apply_async", None)
        ours = messages()
    rig.publisher.close()
    rig.app.conf.anchorbeat_always_apply_async = True
    rig.publisher = CeleryPublisher(rig.app, "rig", rig.repository)
    assert len(ours) == (10 if kind is group else 4)
    assert exact(ours) == messages()

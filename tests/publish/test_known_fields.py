"""The fast paths copy no field that they do not know, such as one that a later release adds."""

from itertools import count

import pytest
from celery.app import amqp
from kombu import Producer

from anchorbeat.publish.template import Call
from tests.publish.rig import errors


def three_messages(rig, **options):
    rig.task()
    entry = rig.entry(**options)
    assert not any(errors(rig.publish(entry, run=run)[0] for run in range(3)))
    return rig.drain()


@pytest.mark.parametrize("part", ["headers", "properties"])
def test_a_field_that_celery_sets_for_each_message(rig, broker, monkeypatch, part):
    numbers, build = count(), amqp.task_message

    def numbered(**parts):
        parts[part]["message_id"] = str(next(numbers))
        return build(**parts)

    monkeypatch.setattr(amqp, "task_message", numbered)
    messages = three_messages(rig(broker[1]))
    assert len({getattr(message, part)["message_id"] for message in messages}) == 3


@pytest.mark.parametrize("part", ["headers", "properties"])
def test_a_field_that_kombu_sets_for_each_message(rig, broker, monkeypatch, part):
    numbers, publish = count(), Producer._publish

    def numbered(self, body, priority, kind, encoding, headers, properties, *rest):
        (headers if part == "headers" else properties)["message_id"] = str(next(numbers))
        return publish(self, body, priority, kind, encoding, headers, properties, *rest)

    monkeypatch.setattr(Producer, "_publish", numbered)
    messages = three_messages(rig(broker[1]))
    assert len({getattr(message, part)["message_id"] for message in messages}) == 3


@pytest.mark.parametrize(
    ("settings", "options", "copies"),
    [
        ({}, {"priority": 0, "expires": 60}, True),
        ({"task_routes": [lambda *_, **__: {"queue": "celery"}]}, {}, True),
        ({}, {"option_of_a_later_celery": 1}, False),
        ({"anchorbeat_always_apply_async": True}, {}, False),
    ],
)
def test_what_takes_a_fast_path(rig, redis_url, monkeypatch, settings, options, copies):
    copied, message = [], Call.message
    monkeypatch.setattr(Call, "message", lambda *call: copied.append(1) or message(*call))
    assert len(three_messages(rig(redis_url, **settings), **options)) == 3
    assert bool(copied) == copies

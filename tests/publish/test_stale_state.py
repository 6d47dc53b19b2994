"""What changes behind a publisher's back: its connection goes stale, or its queue goes."""

import pytest
from kombu import Exchange, Queue

from anchorbeat.errors import BrokerUnavailable
from anchorbeat.publish import publisher
from tests.publish.rig import errors
from tests.servers import Proxy

BY_TOPIC = {
    "task_queues": [Queue("jobs", Exchange("topics", "topic"), "jobs.all")],
    "task_default_queue": "jobs",
}


def test_a_connection_that_was_dropped_while_idle_is_no_outage(rig, broker, monkeypatch):
    monkeypatch.setattr(publisher, "_IDLE_SECONDS", 0)
    with Proxy(broker[0]) as proxy:
        rig = rig(proxy.through(broker[1]))
        rig.task()
        for _ in range(3):
            assert errors(rig.publish(rig.entry())) == [None]
            proxy.cut()
        assert len(rig.drain()) == 3

        proxy.refuse()
        with pytest.raises(BrokerUnavailable):
            rig.publisher.connect()


def test_a_queue_that_was_deleted_behind_a_rabbitmq_exchange_loses_nothing(rig, rabbitmq_url):
    rig = rig(rabbitmq_url, **BY_TOPIC)
    rig.task()
    entry = rig.entry()
    rig.publish(entry)
    with rig.app.connection_for_write() as connection:
        connection.default_channel.queue_delete("jobs")
    assert errors(rig.publish(entry, run=1)) == ["refused"]
    assert errors(rig.publish(entry, run=1)) == [None]
    assert len(rig.drain("jobs")) == 1


def test_a_redis_that_has_forgotten_its_bindings_loses_nothing(rig, redis_url):
    rig = rig(redis_url, **BY_TOPIC)
    rig.task()
    entry = rig.entry()
    rig.publish(entry)
    with rig.app.connection_for_write() as connection:
        connection.default_channel.client.flushdb()
    assert errors(rig.publish(entry, run=1)) == ["refused"]
    assert errors(rig.publish(entry, run=1)) == [None]
    assert len(rig.drain("jobs")) == 1

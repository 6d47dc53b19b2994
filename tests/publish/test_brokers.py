"""What the publisher reports when a real broker, or one of its queues, lets it down."""

import pytest
from celery.beat import BeatLazyFunc
from kombu import Exchange, Queue

from anchorbeat.errors import BrokerUnavailable
from anchorbeat.publish import amqp_connection, connect
from tests.publish.rig import errors
from tests.servers import Proxy, Redis


@pytest.fixture(autouse=True)
def short_patience(monkeypatch, request):
    if "hang" in request.node.name or "blocked" in request.node.name:
        monkeypatch.setattr(amqp_connection, "TIMEOUT", 1.0)
        monkeypatch.setattr(connect, "TIMEOUT", 1.0)


def test_a_bad_message_hurts_only_itself(rig, broker):
    rig = rig(broker[1], task_create_missing_queues=False)
    rig.task()

    def unreachable():
        raise ConnectionError("The user's own database at db://user:secret@host is away")

    messages = rig.publish(
        rig.entry(args=(1,)),
        rig.entry(args=(object(),)),
        rig.entry(args=(1, 2, 3)),
        rig.entry(queue="unknown"),
        rig.entry(headers={"odd": object()}),
        rig.entry(serializer="unknown"),
        rig.entry(args=(BeatLazyFunc(unreachable),)),
        rig.entry(args=(2,)),
    )
    assert errors(messages) == [None, *["invalid"] * 5, "failed", None]
    assert "secret" not in messages[6].error.detail
    assert [message.decode()[0] for message in rig.drain()] == [[1], [2]]


@pytest.mark.parametrize("fault", ["refuse", "hang"])
def test_an_outage_leaves_every_message_owed(rig, broker, fault):
    with Proxy(broker[0]) as proxy:
        rig = rig(proxy.through(broker[1]))
        rig.task()
        entries = [rig.entry(), rig.entry(), rig.entry(countdown=1)]
        assert errors(rig.publish(*entries)) == [None] * 3

        proxy.refuse() if fault == "refuse" else proxy.black_hole()
        messages = rig.publish(*entries, run=1)
        assert errors(messages) == ["outage"] * 3
        with pytest.raises(BrokerUnavailable) as raised:
            rig.publisher.connect()
        assert "guest@" not in str(raised.value) + messages[0].error.detail

        proxy.restore()
        assert errors(rig.publish(*entries, run=1)) == [None] * 3
        assert len({message.headers["id"] for message in rig.drain()}) == 6


def test_a_redis_key_of_the_wrong_type_refuses_only_its_own_messages(rig, redis_url):
    rig = rig(redis_url)
    rig.task()
    with rig.app.connection_for_write() as connection:
        connection.default_channel.client.set("taken", "text")
    entries = [rig.entry(queue=queue) for queue in ("celery", "taken", "celery", "taken")]
    assert errors(rig.publish(*entries)) == [None, "refused"] * 2
    assert len(rig.drain()) == 2


@pytest.mark.parametrize("setting", [("maxmemory", 1), ("min-replicas-to-write", 1)])
def test_a_redis_that_takes_no_writes_is_an_outage(rig, setting):
    with Redis() as server, server.client() as client:
        rig = rig(server.url)
        rig.task()
        assert errors(rig.publish(rig.entry())) == [None]
        client.config_set(*setting)
        for _ in range(2):
            assert errors(rig.publish(rig.entry(), rig.entry())) == ["outage"] * 2
        client.config_set(setting[0], 0)
        assert errors(rig.publish(rig.entry())) == [None]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_rabbitmq_confirms_each_message_or_refuses_it(rig, rabbitmq_url, kind):
    limits = {"x-queue-type": kind, "x-max-length": 2, "x-overflow": "reject-publish"}
    queues = [
        Queue("small", queue_arguments=limits),
        Queue("large", queue_arguments={"x-queue-type": kind}),
    ]
    rig = rig(rabbitmq_url, task_queues=queues, task_default_queue="large")
    rig.task()
    messages = []
    for _ in range(3):  # A quorum queue enforces its limit a little late.
        messages += rig.publish(*(rig.entry(queue=name) for name in ["small", "large"] * 10))
    small, large = messages[::2], messages[1::2]
    assert not any(errors(large))
    assert len(rig.drain("large")) == 30
    assert set(errors(small)) == {None, "refused"}
    confirmed = {outgoing.task_id("rig") for outgoing in small if not outgoing.error}
    assert confirmed <= {message.headers["id"] for message in rig.drain("small")}


def test_rabbitmq_closing_the_channel_over_one_message_spares_the_rest(rig, rabbitmq_url):
    rig = rig(rabbitmq_url)
    rig.task()
    with rig.app.connection_for_write() as connection:
        Queue("clash", queue_arguments={"x-max-length": 5})(connection.default_channel).declare()
    missing = {"exchange": Exchange("missing", "topic"), "routing_key": "a"}
    faulty = [rig.entry(queue="clash"), rig.entry(**missing), rig.entry(**missing)]
    entries = [entry for bad in faulty for entry in (rig.entry(), bad)] + [rig.entry()]
    for run in range(2):
        assert errors(rig.publish(*entries, run=run)) == [None, "refused"] * 3 + [None]
    assert len(rig.drain()) == 8


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("options", [{"expires": 10**9}, {"user_id": "someone else"}])
def test_a_message_that_rabbitmq_never_accepts_does_not_keep_others_back(
    rig, rabbitmq_url, options, place
):
    rig = rig(rabbitmq_url)
    rig.task()
    entries = [rig.entry() for _ in range(3)]
    entries.insert(place, bad := rig.entry(**options))
    rig.publish(*entries)
    for run in range(2):
        refused = [outgoing.entry for outgoing in rig.publish(*entries, run=run) if outgoing.error]
        assert refused == [bad]


def test_headers_too_large_for_rabbitmq_do_not_cost_the_connection(rig, rabbitmq_url):
    rig = rig(rabbitmq_url)
    rig.task()
    large = "x" * 200_000
    messages = rig.publish(
        rig.entry(), rig.entry(headers={"large": large}), rig.entry(args=(large,))
    )
    assert errors(messages) == [None, "invalid", None]
    assert len(rig.drain()) == 2


def test_a_rabbitmq_queue_that_was_deleted_is_declared_again(rig, rabbitmq_url):
    rig = rig(rabbitmq_url)
    rig.task()
    entry = rig.entry()
    rig.publish(entry)
    with rig.app.connection_for_write() as connection:
        connection.default_channel.queue_delete("celery")
    assert errors(rig.publish(entry, run=1)) == ["refused"]
    assert errors(rig.publish(entry, run=1)) == [None]
    assert len(rig.drain()) == 1


def test_a_blocked_rabbitmq_connection_confirms_nothing(rig, rabbitmq_server, rabbitmq_url):
    rig = rig(rabbitmq_url)
    rig.task()
    entries = [rig.entry() for _ in range(3)]
    rig.publisher.connect()
    rabbitmq_server.ctl("set_vm_memory_high_watermark", "0")
    try:
        assert errors(rig.publish(*entries)) == ["outage"] * 3
    finally:
        rabbitmq_server.ctl("set_vm_memory_high_watermark", "0.4")
    while any(errors(rig.publish(*entries))):
        pass
    assert len({message.headers["id"] for message in rig.drain()}) == 3

import pytest

from anchorbeat.model.coordination import broker_addresses, brokers_differ


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("amqp://a;amqp://b", ["amqp://b", "amqp://a"]),
        ("amqp://a;amqp://b", "amqp://b; amqp://c;"),
        ("amqp://u:old@mq//", "pyamqp://v:new@MQ:5672/%2F"),
        ("amqp://mq", "amqps://mq:5671/?heartbeat=5"),
        (None, "amqp://guest@127.0.0.1//"),
        ("redis://", "rediss://:secret@localhost:6379/0"),
        ("redis+socket:///run/r.sock", "redis+socket:///run/r.sock?virtual_host=0"),
    ],
)
def test_spellings_of_one_broker(one, other):
    assert set(broker_addresses(one, {})) & set(broker_addresses(other, {}))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("amqp://a;amqp://b", "amqp://c"),
        ("amqp://mq/staging", "amqp://mq/production"),
        ("amqp://mq", "amqp://mq:5673"),
        ("redis://r/0", "redis://r/1"),
        ("redis://r", "amqp://r"),
        ("redis+socket:///run/r.sock", "redis+socket:///run/r.sock?virtual_host=1"),
        ("sqla+sqlite:///a.db", "sqla+sqlite:///b.db"),
    ],
)
def test_different_brokers(one, other):
    assert brokers_differ(broker_addresses(one, {}), broker_addresses(other, {}))


@pytest.mark.parametrize(
    ("url", "option"),
    [
        ("redis://r", "global_keyprefix"),
        ("sentinel://s", "master_name"),
        ("sqs://", "queue_name_prefix"),
        ("filesystem://", "data_folder_out"),
    ],
)
def test_options_that_lead_to_other_queues(url, option):
    assert brokers_differ(
        broker_addresses(url, {option: "a"}), broker_addresses(url, {option: "b"})
    )


def test_a_replica_of_an_older_release_differs_from_none():
    assert not brokers_differ((), broker_addresses("redis://r", {}))


@pytest.mark.parametrize("password", ["hunter2", "1/hunter2", "a@hunter2", "1;hunter2", "#hunter2"])
def test_no_password_is_kept(password):
    assert "hunter2" not in str(broker_addresses(f"redis://u:{password}@r/0?password=hunter2", {}))

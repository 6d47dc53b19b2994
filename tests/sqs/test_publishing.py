"""What reaches SQS, and what the publisher says of it."""

import base64
import json
from contextlib import closing

import boto3
import pytest

from anchorbeat.model.header import HEADER
from anchorbeat.publish import connect
from tests.publish.rig import Rig, errors
from tests.servers import Proxy

pytestmark = pytest.mark.xdist_group("sqs")


@pytest.fixture
def sqs(options):
    return boto3.client("sqs")


@pytest.fixture
def proxy(sqs_server):
    with Proxy(sqs_server) as proxy:
        yield proxy


@pytest.fixture
def rig(proxy, options):
    with closing(Rig(proxy.url, broker_transport_options=options)) as rig:
        rig.task()
        yield rig


@pytest.fixture
def url_of(sqs, options):
    return lambda name: sqs.get_queue_url(QueueName=options["queue_name_prefix"] + name)["QueueUrl"]


def drain(sqs, url):
    """Return the names of the entries whose messages are in a queue."""
    names = []
    while some := sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10).get("Messages"):
        handles = [{"Id": m["MessageId"], "ReceiptHandle": m["ReceiptHandle"]} for m in some]
        sqs.delete_message_batch(QueueUrl=url, Entries=handles)
        bodies = (json.loads(base64.b64decode(message["Body"])) for message in some)
        names += [body["headers"][HEADER]["entry"] for body in bodies]
    return names


def client_of(rig):
    rig.publisher.connect()
    return rig.publisher._broker.channel.sqs()


def requests_of(rig):
    made = []
    client_of(rig).meta.events.register(
        "before-send.sqs.*", lambda event_name, **_: made.append(event_name.split(".")[-1])
    )
    return made


@pytest.mark.parametrize("queue", ["plain", "ordered.fifo"])
def test_ten_messages_share_a_request_and_keep_their_order(rig, sqs, url_of, queue):
    made, names = requests_of(rig), [f"e{number}" for number in range(25)]
    assert errors(rig.publish(*(rig.entry(name, queue=queue) for name in names))) == [None] * 25
    assert [request for request in made if "Send" in request] == ["SendMessageBatch"] * 3
    assert drain(sqs, url_of(queue)) == names


def test_a_message_that_sqs_refuses_takes_no_other_with_it(rig, sqs, url_of):
    sizes = {"a": 1, "huge": 1_100_000, "b": 90_000, "c": 90_000}
    entries = [rig.entry(name, args=("x" * size,)) for name, size in sizes.items()]
    entries += [rig.entry("odd", message_attributes={"no type": 1}), rig.entry("d")]
    assert errors(rig.publish(*entries)) == [None, "refused", None, None, "refused", None]
    assert drain(sqs, url_of("celery")) == ["a", "b", "c", "d"]


def test_a_deleted_queue_is_made_again(rig, sqs, url_of):
    rig.publish(rig.entry("a"))
    sqs.delete_queue(QueueUrl=url_of("celery"))
    assert errors(rig.publish(rig.entry("b"))) == ["refused"]
    assert errors(rig.publish(rig.entry("b"))) == [None]
    assert drain(sqs, url_of("celery")) == ["b"]


def test_a_lost_reply_is_an_outage_and_is_not_repeated(rig, sqs, url_of, proxy, options):
    # What the app asks for suits its long polls, and must stay as it is.
    options["client-config"] = theirs = {"read_timeout": 600, "retries": {"max_attempts": 5}}
    rig.publish(rig.entry("first"))
    assert client_of(rig).meta.config.read_timeout == connect.TIMEOUT
    assert theirs == {"read_timeout": 600, "retries": {"max_attempts": 5}}
    made = requests_of(rig)
    proxy.delay(connect.TIMEOUT + 1)
    assert errors(rig.publish(rig.entry("a"), rig.entry("b"))) == ["outage"] * 2
    assert made == ["SendMessageBatch"]
    proxy.restore()
    assert errors(rig.publish(rig.entry("last"))) == [None]
    assert drain(sqs, url_of("celery")) == ["first", "a", "b", "last"]


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        (500, "InternalError", "outage"),
        (400, "RequestThrottled", "outage"),
        (403, "AccessDenied", "refused"),
    ],
)
def test_only_the_senders_fault_counts_as_a_refusal(rig, status, code, kind):
    client = client_of(rig)

    def fail(**_):
        response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
        raise client.exceptions.ClientError(response, "SendMessageBatch")

    client.meta.events.register("before-call.sqs.SendMessageBatch", fail)
    assert errors(rig.publish(*(rig.entry() for _ in range(12)))) == [kind] * 12


def test_predefined_queues_get_clients_apart_from_the_apps(rig, sqs, options):
    name = options.pop("queue_name_prefix") + "given"
    url = sqs.create_queue(QueueName=name)["QueueUrl"]
    options["predefined_queues"] = {name: {"url": url}}
    with rig.app.connection_for_write() as theirs:
        assert theirs.default_channel.sqs(name).meta.config.read_timeout == 60
        sent = rig.publish(rig.entry("a", queue=name), rig.entry("b", queue="undefined"))
    assert errors(sent) == [None, "refused"]
    assert rig.publisher._broker.channel.sqs(name).meta.config.read_timeout == connect.TIMEOUT
    assert drain(sqs, url) == ["a"]

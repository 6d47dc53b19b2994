"""On every path, the message is the one that `apply_async` sends, but for ids and our header."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID, uuid4, uuid5

import pytest
from celery import Task, signals, signature
from celery.beat import BeatLazyFunc
from kombu import Exchange, Queue, serialization

from anchorbeat.model.header import HEADER, run_of
from anchorbeat.model.message import Item, OutgoingMessage
from anchorbeat.model.run import Run, derived_id, run_id
from anchorbeat.publish.envelope import Envelope
from tests.publish.rig import PLANNED, errors

FAR, DAY = datetime(2090, 1, 1, tzinfo=UTC), timedelta(days=1)
CALLS = [
    ((), {}),
    ((1,), {}),
    (('100% "naïve"\n🙂 %s', [1, {"a": None}]), {"flag": True}),
    (("x" * 3000,), {"flag": {"deep": [[[[1]]]]}}),
]


class Tagging(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        options["headers"] = {**(options.get("headers") or {}), "tenant": len(args)}
        return super().apply_async(args, kwargs, **options)


class Shadowing(Task):
    def shadow_name(self, args, kwargs, options):
        return f"work with {len(args)}"


def by_arguments(name, args, kwargs, options, task=None):
    return {"queue": "other", "priority": 3 * (len(args) % 2)}


CASES = {
    "defaults": {},
    "queue": {"options": {"queue": "other"}, "queue": "other"},
    "priority": {"options": {"priority": 6}},
    "headers": {"options": {"headers": {"tenant": "100%", "nested": {"a": [1]}}}},
    "link": {"options": {"link": signature("after", (1,)), "link_error": signature("oops")}},
    "limits": {"options": {"time_limit": 30, "soft_time_limit": 20, "shadow": "alias"}},
    "expires in": {"options": {"expires": 600}, "settings": {"timezone": "Asia/Tokyo"}},
    "expires at": {"options": {"expires": datetime.now(UTC) + timedelta(days=30)}},
    "countdown": {"options": {"countdown": 600}},
    "eta": {"options": {"eta": FAR}},
    "naive eta": {"options": {"eta": FAR.replace(tzinfo=None), "countdown": 0}},
    "countdown over eta": {
        "options": {"countdown": 900.5, "eta": FAR, "expires": 2000},
        "settings": {"timezone": "Asia/Tokyo", "task_send_sent_event": True},
    },
    "countdown, routed": {
        "options": {"countdown": 600},
        "settings": {"task_routes": (by_arguments,), "enable_utc": False},
        "queue": "other",
    },
    "countdown below zero": {"options": {"countdown": -600}},
    "argsrepr": {"options": {"argsrepr": "(hidden)"}},
    "stamps": {"options": {"stamped_headers": ["batch"], "batch": "b1"}},
    "transient": {"options": {"delivery_mode": 1}},
    "task options": {
        "task": {"queue": "other", "ignore_result": True, "expires": 90, "time_limit": 9},
        "queue": "other",
    },
    "known only by name": {"name": "elsewhere.work"},
    "apply_async override": {"task": {"base": Tagging}},
    "shadow_name override": {"task": {"base": Shadowing}},
    "route table": {"settings": {"task_routes": {"wo*": {"queue": "other"}}}, "queue": "other"},
    "route function": {"settings": {"task_routes": (by_arguments,)}, "queue": "other"},
    "topic exchange": {
        "settings": {"task_queues": [Queue("other", Exchange("t", "topic"), routing_key="a.#")]},
        "options": {"queue": "other", "routing_key": "a.b"},
        "queue": "other",
    },
    "pickle": {"settings": {"task_serializer": "pickle"}},
    "msgpack": {"task": {"serializer": "msgpack"}},
    "compression": {"settings": {"task_compression": "gzip"}},
    "protocol 1": {"settings": {"task_protocol": 1}},
    "sent event": {"settings": {"task_send_sent_event": True}},
    "key prefix": {"settings": {"broker_transport_options": {"global_keyprefix": "p:"}}},
}


def comparable(message):
    """Return everything in a message, with ids masked and times to within a few minutes."""
    accept = serialization.prepare_accept_content(["json", "pickle", "msgpack"])
    body = serialization.loads(message.body, message.content_type, message.content_encoding, accept)
    headers, properties = dict(message.headers), dict(message.properties)
    task_id = properties["correlation_id"]
    for unwanted in (HEADER, "application_headers", "delivery_tag"):
        headers.pop(unwanted, None), properties.pop(unwanted, None)
    fields = [headers, properties, body if isinstance(body, dict) else {}]
    for part in fields:
        for name, value in part.items():
            if value == task_id:
                part[name] = "the id"
            elif name in ("eta", "expires") and value:
                moment = datetime.fromisoformat(value)
                part[name] = (pytest.approx(moment.timestamp(), abs=120), moment.utcoffset())
            elif name == "expiration":
                part[name] = pytest.approx(int(value), abs=120_000)
    address = [message.delivery_info[key] for key in ("exchange", "routing_key")]
    return headers, properties, body, message.content_type, message.content_encoding, address


def exact(value):
    """Unwrap the approximations on one side, so that the other side can be compared with it."""
    if isinstance(value, dict):
        return {name: exact(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(exact, value))
    return getattr(value, "expected", value)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("broker", ["redis_url", "rabbitmq_url"])
def test_messages_are_equal(rig, request, broker, case):
    case = CASES[case]
    rig = rig(request.getfixturevalue(broker), **case.get("settings", {}))
    task, name = rig.task(**case.get("task", {})), case.get("name", "work")
    options, queue = case.get("options", {}), case.get("queue", "celery")
    entries = [rig.entry(None, name, args, kwargs, **options) for args, kwargs in CALLS]

    for run in range(2):
        assert not any(errors(rig.publish(*entries, run=run)))
    ours = rig.drain(queue)
    for args, kwargs in CALLS * 2:
        stock = {**options, "headers": {**options.get("headers", {}), "celery_beat_task": True}}
        if name == task.name:
            task.apply_async(args, kwargs, **stock)
        else:
            rig.app.send_task(name, args, kwargs, **stock)
    theirs = []
    while len(theirs) < len(CALLS) * 2:  # Celery does not wait for RabbitMQ.
        theirs += rig.drain(queue)

    assert [exact(comparable(message)) for message in ours] == list(map(comparable, theirs))
    assert len({message.headers[HEADER]["token"] for message in ours}) == len(ours)


@pytest.mark.parametrize(
    "options", [lambda n: {}, lambda n: {"countdown": n + 1}, lambda n: {"eta": FAR + n * DAY}]
)
def test_usual_messages_take_the_envelope_path(rig, redis_url, monkeypatch, options):
    filled, fill = [], Envelope.fill
    monkeypatch.setattr(Envelope, "fill", lambda *call: filled.append(1) or fill(*call))
    rig = rig(redis_url)
    rig.task()
    rig.publish(*(rig.entry(args=(n,), **options(n)) for n in range(10)))
    assert len(filled) == 10  # The first is the check that the envelope is right.
    assert [message.decode()[0] for message in rig.drain()] == [[n] for n in range(10)]


@pytest.mark.parametrize("broker", ["redis_url", "rabbitmq_url"])
def test_the_header_and_the_id_name_the_run(rig, request, broker):
    rig = rig(request.getfixturevalue(broker))
    rig.task()
    entry = rig.entry('the "naïve" 100%s', args=(Decimal("1.5"),))
    items = [None, None, Item('key "1"', (2,), {"flag": 3})]
    rig.publisher.publish(
        [OutgoingMessage(entry, PLANNED, PLANNED, item=item) for item in items], "store", PLANNED
    )

    first, copy, item = rig.drain()
    run = Run.of(entry.name, entry.trigger, PLANNED)
    assert run_of(first.headers[HEADER]) == run_of(copy.headers[HEADER]) == run
    assert first.headers["id"] == copy.headers["id"] == run_id("rig", entry.name, PLANNED)
    assert [each.headers[HEADER]["id"] for each in (first, item)] == [
        first.headers["id"],
        item.headers["id"],
    ]
    assert run_of(item.headers[HEADER]).key == 'key "1"'
    assert item.headers["id"] != first.headers["id"]
    assert item.decode()[:2] == [[Decimal("1.5"), 2], {"flag": 3}]


def test_a_countdown_on_a_quorum_queue_is_left_to_the_broker(rig, rabbitmq_url):
    quorum = {"x-queue-type": "quorum"}
    queue = Queue("celery", Exchange("t", "topic"), routing_key="celery", queue_arguments=quorum)
    rig, exchanges = rig(rabbitmq_url, task_queues=[queue]), []
    task = rig.task()

    def before_publish(exchange, **_):
        exchanges.append(getattr(exchange, "name", exchange))

    signals.before_task_publish.connect(before_publish, weak=False)
    try:
        rig.publish(rig.entry(countdown=60))
        rig.publish(rig.entry(canvas=task.s() | task.s(), countdown=60))
    finally:
        signals.before_task_publish.disconnect(before_publish)
    assert exchanges == ["celery_delayed_27"] * 2


def test_ids_are_uuid5():
    space = UUID("6f1d7c0e-3b52-4c8a-9a47-5e2b8d90c1f3")
    for text in [str(uuid4()) for _ in range(100)] + ["é🙂"]:
        assert derived_id(text) == str(uuid5(space, text))


def test_lazy_arguments_are_called_once_for_each_message_as_it_is_sent(rig, redis_url):
    rig = rig(redis_url)
    rig.task()
    tick = BeatLazyFunc(iter(range(100)).__next__)
    entry = rig.entry(args=(tick,), kwargs={"flag": tick})
    rig.publisher.prepare(entry)
    for run in range(3):
        rig.publish(entry, run=run)
    calls = [message.decode()[:2] for message in rig.drain()]
    assert calls == [[[n], {"flag": n + 1}] for n in (0, 2, 4)]


def test_receivers_connected_late_see_and_may_change_each_message(rig, redis_url):
    rig = rig(redis_url)
    rig.task()
    entry, after = rig.entry(), []
    rig.publish(entry, rig.entry())
    rig.drain()

    def before_publish(headers, body, **_):
        assert "trace" not in headers
        headers["trace"] = headers["id"]
        body[1]["flag"] = body[1].get("flag", 0) + 1

    def after_publish(headers, **_):
        after.append(headers["id"])

    signals.before_task_publish.connect(before_publish)
    signals.after_task_publish.connect(after_publish)
    try:
        rig.publish(entry, run=1), rig.publish(entry, run=2)
    finally:
        signals.before_task_publish.disconnect(before_publish)
        signals.after_task_publish.disconnect(after_publish)
    messages = rig.drain()
    assert [m.headers["trace"] for m in messages] == [m.headers["id"] for m in messages] == after
    assert [m.decode()[1] for m in messages] == [{"flag": 1}] * 2


@pytest.mark.parametrize("base", [Task, Tagging])
def test_nothing_runs_in_the_scheduler_under_task_always_eager(rig, redis_url, base):
    rig = rig(redis_url, task_always_eager=True)
    task = rig.task(base=base)
    assert errors(rig.publish(rig.entry(), rig.entry(canvas=task.s() | task.s()))) == [None] * 2
    assert len(rig.drain()) == 2
    assert rig.app.conf.task_always_eager


@pytest.mark.parametrize("base", [Task, Tagging])
def test_no_result_is_subscribed_to(rig, redis_server, redis_url, base):
    rig = rig(redis_url, result_backend=redis_url)
    rig.task(base=base)
    with redis_server.client() as client:
        before = client.info("commandstats").get("cmdstat_subscribe")
        assert errors(rig.publish(rig.entry())) == [None]
        assert client.info("commandstats").get("cmdstat_subscribe") == before


@pytest.mark.parametrize("is_routed", [False, True])
def test_entries_with_their_name_in_a_header_share_a_template(rig, redis_url, is_routed):
    routed = []

    def router(name, args, kwargs, options, **_):
        routed.append(options["headers"]["periodic_task_name"])

    rig = rig(redis_url, task_routes=[router] * is_routed)
    rig.task()
    names = {"a": "a", "b": "b", "c": "a", "d": "d"}
    rig.publish(*(rig.entry(n, headers={"periodic_task_name": v}) for n, v in names.items()))
    assert [each.headers["periodic_task_name"] for each in rig.drain()] == list("abad")
    if is_routed:
        assert routed == list("abad")
    else:
        assert len(rig.publisher._calls._templates) == 2

"""Tools that wrap Celery's and kombu's methods see each message, and have their usual effect."""

from functools import partial, wraps
from itertools import count

import pytest
import sentry_sdk
from billiard.pool import Worker
from celery import VERSION, Celery, Task, beat, signals
from celery.app import trace
from kombu import Producer, Queue
from redbeat import RedBeatScheduler
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

from anchorbeat.model.header import HEADER
from tests.publish.rig import errors
from tests.publish.test_same_as_apply_async import (
    CALLS,
    CASES,
    comparable,
    exact,
)

METHODS = {"apply_async": Task, "send_task": Celery, "publish": Producer}
ON_RABBITMQ = ("defaults", "headers", "countdown", "topic exchange", "compression")


@pytest.fixture
def sentry(monkeypatch):
    """Start the real SDK, and afterwards undo its patches. Yield the spans that it has sent."""
    patched = {**METHODS, "apply_entry": beat.Scheduler, "build_tracer": trace, "workloop": Worker}
    for name, owner in [*patched.items(), ("apply_async", RedBeatScheduler)]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    unpatched, spans = Task.apply_async, []

    class InMemory(Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                spans.extend(item.payload.json["items"] if item.type == "span" else ())

    client = sentry_sdk.Client(
        transport=InMemory(),
        release="1",
        traces_sample_rate=1.0,
        default_integrations=False,
        integrations=[CeleryIntegration()],
    )
    if Task.apply_async is unpatched:  # The SDK does this only once in a process.
        CeleryIntegration.setup_once()
    with sentry_sdk.isolation_scope() as scope:
        scope.set_client(client)
        yield spans
    client.close()


def wrap(monkeypatch, name, change):
    """`change` is given the positional arguments as a list, and the options."""
    original = getattr(METHODS[name], name)

    @wraps(original)
    def wrapper(self, *call, **options):
        change(call := list(call), options)
        return original(self, *call, **options)

    monkeypatch.setattr(METHODS[name], name, wrapper)


class Stock(beat.Scheduler):
    def apply_async(self, entry, **_):
        """As stock beat's, which would also turn the arguments into a list."""
        headers = {**entry.options.get("headers", {}), "celery_beat_task": True}
        task = self.app.tasks.get(entry.task)
        send = task.apply_async if task else partial(self.app.send_task, entry.task)
        send(entry.args, dict(entry.kwargs), **{**entry.options, "headers": headers})


def send_as_stock(rig, entries):
    scheduler = Stock(rig.app, lazy=True)
    for each in entries:
        call = (each.args, each.kwargs, dict(each.options))
        scheduler.apply_entry(beat.ScheduleEntry("e", each.task, None, 0, 60, *call, app=rig.app))


def arrived(rig, number, *queues):
    messages = []
    while len(messages) < number:  # Celery does not wait for RabbitMQ.
        messages += [message for queue in queues for message in rig.drain(queue)]
    return messages


def without_trace(message):
    """Mask what Sentry makes anew for each message, having checked that it is this one's."""
    trace_id = message.headers["sentry-trace"].split("-")[0]
    for part in (message.headers, message.headers["headers"]):
        assert part.pop("sentry-trace").startswith(trace_id)
        assert isinstance(part.pop("sentry-task-enqueued-time"), float)
        part["baggage"] = part["baggage"].replace(trace_id, "the trace")
        part.pop(HEADER, None)
    if VERSION < (5, 7):  # There, we add this after the wrappers have run.
        message.headers["headers"].pop("celery_beat_task", None)
    return comparable(message)


@pytest.mark.parametrize(
    ("broker", "case"),
    [*(("redis_url", case) for case in CASES), *(("rabbitmq_url", case) for case in ON_RABBITMQ)],
)
def test_messages_are_equal_under_sentry(rig, request, sentry, broker, case):
    case = CASES[case]
    rig = rig(request.getfixturevalue(broker), **case.get("settings", {}))
    rig.task(**case.get("task", {}))
    name, options, queue = case.get("name", "work"), case.get("options", {}), case.get("queue")
    entries = [rig.entry(None, name, args, kwargs, **options) for args, kwargs in CALLS]

    for run in range(2):
        assert not any(errors(rig.publish(*entries, run=run)))
    ours = rig.drain(queue or "celery")
    send_as_stock(rig, entries * 2)
    theirs = arrived(rig, len(entries) * 2, queue or "celery")

    assert len({message.headers["sentry-trace"][:32] for message in ours}) == len(theirs)
    assert len({message.headers[HEADER]["token"] for message in ours}) == len(theirs)
    assert [exact(without_trace(each)) for each in ours] == list(map(without_trace, theirs))


@pytest.mark.parametrize("name", ["work", "elsewhere.work"])
@pytest.mark.parametrize("broker", ["redis_url", "rabbitmq_url"])
def test_sentry_has_a_span_for_each_message(rig, request, sentry, broker, name):
    rig = rig(request.getfixturevalue(broker))
    rig.task()
    with sentry_sdk.start_span(name="outer"):
        rig.publish(*(rig.entry(task=name, args=(n,), countdown=n + 1) for n in range(5)))
    sentry_sdk.flush()

    attributes = [span["attributes"] for span in sentry if span["name"] == name]
    ids = [each["messaging.message.id"]["value"] for each in attributes]
    assert ids == [message.headers["id"] for message in rig.drain()]
    assert {each["messaging.destination.name"]["value"] for each in attributes} == {"celery"}


def set_header(call, options):
    options["headers"]["shadow"] = "alias"


def set_argument(call, options):
    kwargs = call[0][1] if "routing_key" in options and len(call) == 1 else call[-1]
    kwargs["second"] = 2


CHANGES = {
    "adds a header": lambda call, options: options["headers"].update(extra={"a": [1.5]}),
    "removes a header": lambda call, options: options["headers"].pop("tenant"),
    "sets one of Celery's headers": set_header,
    "changes an argument": set_argument,
    "changes the priority": lambda call, options: options.update(priority=6),
    "changes the serializer": lambda call, options: options.update(serializer="pickle"),
    "sets a time limit": lambda call, options: options.update(time_limit=5),
    "sets a countdown": lambda call, options: options.update(countdown=600),
}


@pytest.mark.parametrize("changed", [{0, 3}, {2, 4}])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("method", METHODS)
def test_a_wrapper_may_change_some_messages(rig, redis_url, monkeypatch, method, change, changed):
    rig, numbers = rig(redis_url), count()
    rig.task()

    def sometimes(call, options):
        if next(numbers) % 6 in changed:
            CHANGES[change](call, options)

    wrap(monkeypatch, method, sometimes)
    entries = [rig.entry(args=(n,), kwargs={"flag": 1}, headers={"tenant": 1}) for n in range(6)]
    assert not any(errors(rig.publish(*entries)))
    ours = rig.drain()
    assert next(numbers) == 6
    numbers = count()
    send_as_stock(rig, entries)
    assert [exact(comparable(each)) for each in ours] == list(map(comparable, rig.drain()))


@pytest.mark.parametrize("method", METHODS)
def test_a_wrapper_may_change_an_argument_in_place(rig, redis_url, monkeypatch, method):
    rig, numbers = rig(redis_url), count()
    rig.task()

    def stamp(call, options):
        if number := next(numbers):
            (call[0][1] if method == "publish" else call[-1])["flag"]["trace"] = number

    wrap(monkeypatch, method, stamp)
    entry = rig.entry(kwargs={"flag": {}})
    for run in range(3):
        rig.publish(entry, run=run)
    assert [each.decode()[1]["flag"] for each in rig.drain()] == [{}, {"trace": 1}, {"trace": 2}]


def test_a_wrapper_may_supply_what_the_task_needs(rig, redis_url, monkeypatch):
    rig = rig(redis_url)

    @rig.app.task(name="work", shared=False)
    def work(tenant):
        pass

    wrap(monkeypatch, "apply_async", lambda call, _: call[1].update(tenant=7))
    assert errors(rig.publish(rig.entry(), rig.entry(args=(1,)))) == [None, "invalid"]
    assert [message.decode()[1] for message in rig.drain()] == [{"tenant": 7}]


def test_a_wrapper_has_the_app_the_result_and_the_refusal(rig, rabbitmq_url, monkeypatch):
    full = Queue("full", routing_key="full", exchange="x", queue_arguments={"x-max-length": "?"})
    rig, seen, original = rig(rabbitmq_url, task_queues=[full]), [], Celery.send_task
    rig.task()

    @wraps(original)
    def swallowing(app, *call, **options):
        assert isinstance(app, Celery)
        assert (app.main, app.conf["broker_url"]) == ("rig", rabbitmq_url)
        try:
            seen.append(original(app, *call, **options).task_id)
        except Exception as error:
            seen.append(type(error).__name__)

    monkeypatch.setattr(Celery, "send_task", swallowing)
    assert errors(rig.publish(rig.entry(), rig.entry(queue="full"))) == [None, "refused"]
    assert seen == [rig.drain()[0].headers["id"], "Refused"]


def test_a_wrapper_may_send_messages_of_its_own(rig, redis_url, monkeypatch):
    rig, original = rig(redis_url), Producer.publish
    rig.task()

    def auditing(producer, body, **options):
        if options["routing_key"] == "celery":
            producer.publish(options["correlation_id"], routing_key="audit")
        return original(producer, body, **options)

    monkeypatch.setattr(Producer, "publish", auditing)
    assert errors(rig.publish(rig.entry(), rig.entry(), rig.entry())) == [None] * 3
    ids = [message.headers["id"] for message in rig.drain()]
    assert (len(ids), [message.decode() for message in rig.drain("audit")]) == (3, ids)


def test_the_app_is_left_as_it_was(rig, redis_url, sentry):
    rig, sent = rig(redis_url), []
    task = rig.task()

    def send_another(sender, **_):
        if sender == "work":
            sent.append(rig.app.send_task("another", queue="other"))

    signals.before_task_publish.connect(send_another)
    try:
        rig.publish(rig.entry(), rig.entry())
    finally:
        signals.before_task_publish.disconnect(send_another)
    others = rig.drain("other")
    assert [type(result) for result in sent] == [rig.app.AsyncResult] * 2
    assert [HEADER in message.headers for message in others] == [False] * 2

    rig.app.conf.task_always_eager = True
    assert task.delay().failed()

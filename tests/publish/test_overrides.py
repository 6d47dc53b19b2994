"""Tasks with an `apply_async` of their own, such as those of celery-singleton and celery-once."""

import celery_once.backends.redis
import celery_singleton.backends
import pytest
from celery import Task, group, signals
from celery_once import QueueOnce
from celery_singleton import Singleton
from kombu import Queue
from kombu.exceptions import OperationalError
from redis import Redis

from anchorbeat.app.stores import open_repository
from anchorbeat.model.clock import Clock
from anchorbeat.model.header import HEADER, Header
from anchorbeat.model.run import run_id
from anchorbeat.runs.gate import Gate
from anchorbeat.runs.rules import Delivery, Ending
from anchorbeat.store.tables import META, Meta
from tests.publish.rig import PLANNED, STORE, errors
from tests.servers import Proxy

each_package = pytest.mark.parametrize("base", [Singleton, QueueOnce])


@pytest.fixture
def locking(rig, redis_url, monkeypatch):
    # Each package keeps its first connection for the life of the process.
    monkeypatch.setattr(celery_singleton.backends, "_backend", None)
    monkeypatch.setattr(celery_once.backends.redis, "redis", None)

    def make(broker, lock_url=redis_url, **settings):
        once = {"backend": "celery_once.backends.Redis", "settings": {"url": lock_url}}
        settings = {"anchorbeat_store_url": redis_url, **settings}
        return rig(broker, singleton_backend_url=lock_url, ONCE=once, **settings)

    return make


@pytest.fixture
def locks(redis_url):
    with Redis.from_url(redis_url) as client:
        yield lambda: len(client.keys("SINGLETONLOCK_*") + client.keys("qo_*"))


def execute(rig, message):
    """Do what a worker does: record the run, and call the hooks that free a lock."""
    task, task_id = rig.app.tasks["work"], message.headers["id"]
    repository = open_repository(rig.app)
    repository.transact(lambda tx: tx.put(META, "store", Meta(STORE)))
    gate = Gate(repository, "worker", Clock())
    delivery = Delivery(Header.read(message.headers[HEADER]), "work", task_id)
    assert gate.exchange(wanted=[(delivery, True)]) == ["start"]
    gate.exchange([(delivery, Ending("succeeded", PLANNED))])
    repository.close()
    args, kwargs, _ = message.decode()
    task.on_success(None, task_id, args, kwargs)
    task.after_return("SUCCESS", None, task_id, args, kwargs, None)


@each_package
def test_a_send_that_fails_leaves_no_lock(locking, locks, broker, base):
    with Proxy(broker[0]) as proxy:
        rig = locking(proxy.through(broker[1]))
        rig.task(base=base)
        entry = rig.entry(args=(1,))
        rig.publish(entry)
        execute(rig, *rig.drain())

        proxy.refuse()
        assert errors(rig.publish(entry, run=1)) == ["outage"]
        assert locks() == 0
        proxy.restore()
        assert errors(rig.publish(entry, run=1)) == [None]
        assert (len(rig.drain()), locks()) == (1, 1)


@each_package
def test_a_lock_that_could_not_be_freed_in_an_outage_is_freed_after_it(
    locking, locks, redis_server, redis_url, base
):
    with Proxy(redis_server) as proxy:
        rig = locking(proxy.through(redis_url), proxy.through(redis_url))
        rig.task(base=base)
        entry = rig.entry()

        def go_away(**_):
            proxy.refuse()

        signals.before_task_publish.connect(go_away, weak=False)
        try:
            assert (errors(rig.publish(entry)), locks()) == (["outage"], 1)
        finally:
            signals.before_task_publish.disconnect(go_away)
        proxy.restore()
        assert errors(rig.publish(entry, run=1)) == [None]
        assert len(rig.drain()) == 1


@each_package
def test_a_message_that_is_refused_or_cannot_be_built_leaves_no_lock(
    locking, locks, rabbitmq_url, base
):
    full = Queue("full", queue_arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    rig = locking(
        rabbitmq_url,
        task_queues=[full],
        task_default_queue="full",
        task_create_missing_queues=False,
    )
    rig.task(base=base)
    entries = [rig.entry(args=(queue,), queue=queue) for queue in ("full", "unknown")]
    entries.append(rig.entry(queue="full", serializer="unknown"))
    assert errors(rig.publish(*entries)) == ["refused", "invalid", "invalid"]
    assert locks() == 0


@pytest.mark.parametrize(
    "options",
    [
        {"base": Singleton},
        {"base": Singleton, "raise_on_duplicate": True},
        {"base": QueueOnce},
        {"base": QueueOnce, "once": {"graceful": True}},
    ],
)
def test_a_run_that_meets_the_lock_of_another_is_declined(locking, locks, broker, options):
    rig = locking(broker[1])
    rig.task(**options)
    entry = rig.entry()
    assert errors(rig.publish(entry) + rig.publish(entry, run=1)) == [None, "declined"]
    assert locks() == 1
    execute(rig, *rig.drain())
    assert errors(rig.publish(entry, run=2)) == [None]


@each_package
@pytest.mark.parametrize("in_group", [False, True])
def test_a_copy_of_a_finished_run_takes_no_lock(locking, locks, broker, base, in_group):
    rig = locking(broker[1])
    task = rig.task(base=base)
    entry = rig.entry(canvas=group(task.s(1), task.s(2)) if in_group else None)
    rig.publish(entry)
    first, *lost = rig.drain()
    execute(rig, first)
    for message in lost:
        task.after_return("FAILURE", None, None, *message.decode()[:2], None)

    assert errors(rig.publish(entry)) == [None]
    assert [copy.headers["id"] for copy in rig.drain()] == [each.headers["id"] for each in lost]
    assert locks() == len(lost)


@each_package
def test_a_run_that_finishes_while_its_copy_is_being_sent_leaves_no_lock(
    locking, locks, redis_url, base
):
    queued = []

    class Slow(base):
        def apply_async(self, *args, **options):
            for message in queued:
                execute(rig, message)
            return super().apply_async(*args, **options)

    rig = locking(redis_url)
    rig.task(base=Slow)
    entry = rig.entry()
    rig.publish(entry)
    queued += rig.drain()
    assert errors(rig.publish(entry)) == [None]
    assert (rig.drain(), locks()) == ([], 0)


def test_a_sender_that_died_holding_the_lock_does_not_stop_the_run(locking, locks, broker):
    rig = locking(broker[1])
    task, entry = rig.task(base=Singleton), rig.entry("e")
    task.aquire_lock(task.generate_lock("work"), run_id("rig", "e", PLANNED))
    assert errors(rig.publish(entry)) == [None]
    execute(rig, *rig.drain())
    assert locks() == 0


def test_any_override_sees_a_failed_send_and_never_a_copy(locking, broker):
    seen = []

    class Watching(Task):
        def apply_async(self, *args, **options):
            try:
                super().apply_async(*args, **options)
                seen.append("sent")
            except OperationalError:
                seen.append("failed")

    with Proxy(broker[0]) as proxy:
        rig = locking(proxy.through(broker[1]))
        rig.task(base=Watching)
        entry = rig.entry()
        rig.publish(entry)
        execute(rig, *rig.drain())
        assert errors(rig.publish(entry)) == [None]
        proxy.refuse()
        assert errors(rig.publish(entry, run=1)) == ["outage"]
    assert seen == ["sent", "failed"]


def test_a_run_stays_owed_while_the_store_cannot_say_whether_it_is_a_copy(
    locking, locks, redis_server, redis_url
):
    with Proxy(redis_server) as proxy:
        rig = locking(redis_url, anchorbeat_store_url=proxy.through(redis_url))
        rig.task(base=Singleton)
        proxy.refuse()
        messages = rig.publish(rig.entry(), rig.entry(task="plain"), rig.entry(args=(1,)))
    assert (errors(messages), locks()) == (["refused", None, "refused"], 0)

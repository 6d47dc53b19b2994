"""A run that is recorded as lost leaves no task lock in the way of its entry's later runs."""

import pytest
from celery import chain, group

from anchorbeat.app.stores import open_repository
from anchorbeat.beat.chores.settler import settle
from anchorbeat.beat.context import Context
from anchorbeat.model.clock import Clock
from anchorbeat.model.header import HEADER, Header
from anchorbeat.model.message import Item, OutgoingMessage
from anchorbeat.model.record import Latest, Step
from anchorbeat.publish.publisher import CeleryPublisher
from anchorbeat.runs.gate import Gate
from anchorbeat.runs.rules import Delivery
from anchorbeat.store import Writes
from anchorbeat.store.tables import LATEST, META, RUNS, Meta
from anchorbeat.triggers.instants import MINUTE
from tests.beat.rig import HandClock, HeardSignals
from tests.publish.rig import PLANNED, STORE
from tests.publish.test_overrides import each_package, locking  # noqa: F401


class Sender:
    """Sends an entry's runs, and records them as beat and the workers would."""

    def __init__(self, rig, base):
        self.rig, self.repository = rig, open_repository(rig.app)
        self.task = rig.task(base=base, once={"graceful": True})
        self.entry, self.items, self.history_length = rig.entry("e"), [None], 30

    def send(self, *runs):
        """Return the first argument of each message that reaches the broker."""
        times, writes = [PLANNED + run * MINUTE for run in runs], Writes()
        messages = [OutgoingMessage(self.entry, t, t, item=i) for t in times for i in self.items]
        results = self.rig.publisher.publish(messages, STORE, times[-1])
        for message, result in zip(messages, results, strict=True):
            if isinstance(result, str):
                writes.put(RUNS, message.key, message.record(times[-1]))
        self.repository.commit(writes)
        self.arrived = self.rig.drain()
        return [message.decode()[0][0] for message in self.arrived]

    def backfill(self, run):
        """Like all that is sent by hand, it has its record first."""
        planned, [item], writes = PLANNED + run * MINUTE, self.items, Writes()
        message = OutgoingMessage(
            self.entry, planned, planned + 1, None, item, None, "r", "backfill"
        )
        record = message.record(planned + 1)
        record.task_id, record.item = message.task_id("rig"), message.item_key
        writes.put(RUNS, message.key, record)
        self.repository.commit(writes)
        self.rig.publisher.publish([message], STORE, planned + 1)
        return [message.decode()[0][0] for message in self.rig.drain()]

    def start(self, message):
        self.repository.transact(lambda tx: tx.put(META, "store", Meta(STORE)))
        delivery = Delivery(Header.read(message.headers[HEADER]), "work", message.headers["id"])
        assert Gate(self.repository, "w", Clock()).exchange(wanted=[(delivery, True)]) == ["start"]

    def end(self, run, state, item=None, freeing=()):
        """`freeing` has the arguments of the tasks that did get to their end."""
        planned, writes = PLANNED + run * MINUTE, Writes()
        key = OutgoingMessage(self.entry, planned, planned, item=item).key
        record = self.repository.get(RUNS, key)
        record.steps |= {number: Step(each) for number, each in enumerate(state.split())}
        record.conclude(planned)
        writes.put(RUNS, key, record)
        if state == "succeeded":
            writes.put(LATEST, (key.name, key.part), Latest([planned]))
        self.repository.commit(writes)
        for argument in freeing:
            self.task.on_success(None, None, [argument], {})
            self.task.after_return("SUCCESS", None, None, [argument], {}, None)
        declared = {self.entry.name: self.entry}
        context = Context("rig", self.repository, None, declared, None, signals=HeardSignals())
        context.history_length, context.clock = self.history_length, HandClock(planned + MINUTE)
        settle(context, "default")


X, Y = (Item(key, (key,), {}) for key in "xy")


@pytest.fixture
def sender(locking, redis_url, base):  # noqa: F811
    sender = Sender(locking(redis_url), base)
    yield sender
    sender.repository.close()


@each_package
@pytest.mark.parametrize("state", ["lost", "interrupted"])
def test_the_first_step_of_a_chain(sender, state):
    sender.entry = sender.rig.entry("e", canvas=chain(sender.task.si("x"), sender.task.si("y")))
    assert sender.send(0) == ["x"]
    sender.end(0, f"{state} skipped")
    assert sender.send(1) == ["x"]
    assert sender.send(2) == []


@each_package
def test_a_member_of_a_group_whose_other_member_has_failed(sender):
    sender.entry = sender.rig.entry("e", canvas=group(sender.task.si("x"), sender.task.si("y")))
    sender.send(0)
    sender.end(0, "lost failed", freeing="y")
    assert sender.send(1) == ["x", "y"]
    assert sender.send(2) == []


@each_package
@pytest.mark.parametrize("history_length", [1, 30])
def test_an_item_that_is_given_up_after_later_runs_have_gone_without_it(sender, history_length):
    sender.items, sender.history_length = [X, Y], history_length
    assert sender.send(0) == ["x", "y"]
    sender.end(0, "succeeded", Y, freeing="y")
    assert sender.send(1) == ["y"]
    sender.end(1, "succeeded", Y, freeing="y")
    sender.end(0, "lost", X)
    assert sender.send(2) == ["x", "y"]
    assert sender.send(3) == []


@each_package
def test_the_lock_of_a_call_from_elsewhere_is_left_alone(sender):
    sender.items = [X]
    sender.send(0)
    sender.end(0, "lost", X)
    assert sender.send(1) == ["x"]
    sender.end(1, "succeeded", X, freeing="x")
    sender.task.delay("x")
    assert len(sender.rig.drain()) == 1
    assert sender.send(2) == []


@pytest.fixture(params=["task", "item", "chain"])
def sender_of_x(request, sender):
    if request.param == "task":
        sender.entry = sender.rig.entry("e", args=("x",))
    elif request.param == "item":
        sender.items = [X]
    else:
        sender.entry = sender.rig.entry("e", canvas=chain(sender.task.si("x"), sender.task.si("y")))
    assert sender.send(0) == ["x"]
    return sender


@each_package
def test_a_lost_run_that_has_turned_up_keeps_its_lock(sender_of_x):
    sender = sender_of_x
    sender.end(0, "lost", *sender.items)
    sender.start(*sender.arrived)
    assert sender.send(1) == []


@each_package
def test_a_run_on_a_worker_that_does_not_report_keeps_its_lock(sender_of_x):
    sender = sender_of_x
    sender.end(0, "untracked", *sender.items)
    assert sender.send(1) == []


@each_package
def test_only_the_first_run_of_a_batch_frees_the_lock(sender_of_x):
    sender = sender_of_x
    sender.end(0, "lost", *sender.items)
    assert sender.send(1, 2, 3) == ["x"]


@each_package
def test_a_backfill_of_a_lost_run_takes_its_lock_and_keeps_it(sender_of_x):
    sender = sender_of_x
    sender.end(0, "lost", *sender.items)
    assert sender.backfill(0) == ["x"]
    sender.rig.publisher.close()
    # Beat is another process.
    sender.rig.publisher = CeleryPublisher(sender.rig.app, "rig", sender.repository)
    assert sender.send(1) == []


@each_package
def test_a_lost_item_frees_no_lock_after_a_later_one_has_failed(sender):
    sender.items = [X]
    sender.send(0)
    sender.end(0, "lost", X)
    assert sender.send(1) == ["x"]
    sender.end(1, "failed", X, freeing="x")
    sender.task.delay("x")
    assert len(sender.rig.drain()) == 1
    assert sender.send(2) == []

"""The tracker's decisions on an injected clock, and the channel that the pool reaches it by."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from anchorbeat import every
from anchorbeat.model.header import Header
from anchorbeat.runs.gate import Gate
from anchorbeat.runs.rules import Delivery, Ending
from anchorbeat.triggers.instants import SECOND
from anchorbeat.worker import channel
from anchorbeat.worker.tracker import Ticket, Tracker
from tests.beat.rig import Rig


class Worker:
    """Holds one admitted run, and notes what its tracker tells it."""

    def __init__(self):
        self.rig, self.told = Rig("09:59"), []
        rig = self.rig
        rig.worker.is_away = True
        rig.start({"job": every("hour")})
        rig.run_until("10:00")
        message = rig.broker.queue.pop()
        self.id = (
            delivery := Delivery(Header.read(dict(message.header)), "task", message.task_id)
        ).id
        self.tracker = Tracker(Gate(rig.repository, "worker", rig.clock), self, rig.clock)
        self.tracker.add(Ticket(delivery))
        assert (self.state_after(0), self.told) == ("queued", ["hand over"])

    def act(self, ticket, action):
        self.told.append(action)

    def describe(self):
        return {"queues": ["celery"]}

    def start(self):
        self.tracker.ask(self.id)
        assert (self.state_after(0), self.told[-1]) == ("running", "start")

    def state_after(self, seconds):
        self.rig.clock.advance(seconds * SECOND)
        self.tracker.step()
        return self.rig.history("job")[0].state

    def ending(self, state):
        return Ending(state, self.rig.clock.now())


@pytest.fixture
def worker():
    return Worker()


def test_a_run_that_had_permission_and_left_no_word_is_untracked(worker):
    worker.start()
    worker.tracker.report(worker.id, worker.ending("untracked"))
    assert [worker.state_after(0), worker.state_after(1)] == ["running", "untracked"]


def test_the_tasks_report_may_come_after_the_pool_has_let_go(worker):
    worker.start()
    worker.tracker.report(worker.id, worker.ending("untracked"))
    worker.state_after(0)
    worker.tracker.report(worker.id, worker.ending("succeeded"))
    assert worker.state_after(1) == "succeeded"


def test_a_run_returns_to_the_queue_on_the_pools_word_that_it_did_not_begin(worker):
    worker.start()
    worker.tracker.report(worker.id, worker.ending("queued"))
    assert worker.state_after(0) == "queued"


def test_a_lost_connection_leaves_a_running_task_alone(worker):
    worker.start()
    worker.tracker.disconnect()
    assert worker.state_after(1) == "running"


def test_a_message_that_was_given_up_with_its_connection_gets_no_permission(worker):
    worker.tracker.disconnect()
    assert worker.tracker.ask(worker.id) is None
    assert (worker.state_after(0), worker.tracker.tickets) == ("queued", {})


def test_a_task_that_is_told_to_stop_is_running_until_it_has(worker):
    worker.start()
    worker.tracker.explain(worker.id, worker.ending("revoked"))
    assert worker.state_after(5) == "running"
    worker.tracker.report(worker.id, worker.ending("interrupted"))
    assert worker.state_after(1) == "revoked"


def received(listener):
    """The first turn accepts the connection, and the next reads from it."""
    return [each for _ in range(3) for each in listener.receive(0.02)]


@pytest.mark.parametrize("is_abstract", {False, channel._HAS_ABSTRACT_SOCKETS})
def test_the_channel_needs_its_key_and_never_passes_on_a_late_reply(monkeypatch, is_abstract):
    monkeypatch.setattr(channel, "_HAS_ABSTRACT_SOCKETS", is_abstract)
    listener = channel.Listener()
    channel.send((listener.address[0], b"x" * 32), "with another key", 1)
    assert received(listener) == []
    assert channel.send(listener.address, "first", 0.01, has_reply=True) is None
    [(connection, message)] = received(listener)
    channel.reply(connection, "start")
    assert message == "first"
    assert channel.send(listener.address, "second", 0.01, has_reply=True) is None


def test_a_task_does_not_outwait_its_patience_for_a_free_connection():
    listener = channel.Listener()
    with ThreadPoolExecutor() as pool, ExitStack() as other_tasks:
        for connection in channel._connections(listener.address):
            other_tasks.enter_context(connection.lock)
        asking = pool.submit(channel.send, listener.address, "may I?", 0.01, has_reply=True)
        assert asking.result(10) is None


def test_the_waits_for_a_free_connection_and_for_the_reply_share_its_patience(monkeypatch):
    busy = Mock(**{"lock.locked.return_value": True})
    monkeypatch.setattr(channel, "_connections", lambda address: [busy])
    channel.send(("", b""), "may I?", 10, has_reply=True)
    assert busy.lock.acquire.call_args.kwargs["timeout"] + busy.exchange.call_args.args[1] == 10


def test_over_tcp_a_request_to_start_does_not_wait_behind_the_last_ending(monkeypatch):
    monkeypatch.setattr(channel, "_HAS_ABSTRACT_SOCKETS", False)
    listener = channel.Listener()
    channel.send(listener.address, "an ending", 1)
    with channel._connections(listener.address)[0]._socket as connection:
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

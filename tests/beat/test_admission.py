"""Which deliveries a worker starts: copies, redeliveries, retries and the steps of a canvas."""

import json
from dataclasses import replace

import pytest

from anchorbeat import every
from anchorbeat.runs.gate import Gate
from anchorbeat.runs.rules import Ending
from anchorbeat.store import Repository
from anchorbeat.triggers.instants import HOUR, MINUTE
from tests.beat.rig import Rig, instant
from tests.beat.worker import delivery_of


class Run:
    """A run that was sent at 10:00, and two workers that the test speaks for."""

    def __init__(self):
        self.rig = rig = Rig("09:59")
        rig.worker.is_away = True
        rig.start({"job": every("hour")})
        rig.run_until("10:00")
        self.first, self.second = (Gate(rig.repository, name, rig.clock) for name in "ab")

    def delivery(self, retries=0, acks_late=False, **header):
        usual = delivery_of(self.rig.broker.sent[0])
        header = replace(usual.header, **header)
        return replace(usual, header=header, retries=retries, acks_late=acks_late)

    def chain(self, **keywords):
        return [
            self.delivery(step=n, steps=3, later=tuple(range(n + 1, 3)), **keywords)
            for n in range(3)
        ]

    def take(self, gate, delivery, starts=True):
        return gate.exchange(wanted=[(delivery, starts)])[0]

    def end(self, gate, delivery, state="succeeded"):
        now = self.rig.clock.now()
        gate.exchange([(delivery, Ending(state, now, started_at=now))])

    def execute(self, gate, delivery, state="succeeded"):
        assert self.take(gate, delivery) == "start"
        self.end(gate, delivery, state)

    def let_workers_die(self):
        self.rig.run_until("10:01")

    @property
    def outcome(self):
        self.rig.clock.advance(MINUTE // 30)
        self.rig.settle()
        return self.rig.history("job")[0]


@pytest.fixture
def run():
    return Run()


@pytest.mark.parametrize("starts", [False, True])
def test_of_two_sendings_only_the_first_to_arrive_starts(run, starts):
    delivery = run.delivery()
    assert run.take(run.first, delivery, starts) == "start"
    assert run.take(run.second, run.delivery(token="other")) == "copy"
    assert run.take(run.first, delivery) == "start"


@pytest.mark.parametrize("state", ["succeeded", "failed", "revoked", "expired"])
def test_a_redelivery_of_a_run_that_has_ended_is_a_copy(run, state):
    run.execute(run.first, run.delivery(), state)
    assert run.take(run.second, run.delivery(acks_late=True)) == "copy"
    assert run.outcome.state == state
    assert run.take(run.second, run.delivery(acks_late=True)) == "copy"


def test_a_prefetched_message_that_the_broker_moves_starts_in_one_place(run):
    delivery = run.delivery()
    run.take(run.first, delivery, starts=False)
    assert run.take(run.second, run.delivery()) == "start"
    assert run.take(run.first, delivery) == "wait"
    run.end(run.first, delivery, "queued")
    assert (run.outcome.state, run.outcome.worker) == ("running", "b")


def test_a_message_that_is_given_back_starts_elsewhere(run):
    run.execute(run.first, run.delivery(), "queued")
    assert run.take(run.second, run.delivery()) == "start"


@pytest.mark.parametrize(("acks_late", "verdict"), [(False, "copy"), (True, "start")])
def test_an_interrupted_run_starts_again_only_under_acks_late(run, acks_late, verdict):
    run.rig.inspector.has_remote_control = False  # So beat leaves it to the broker.
    run.take(run.first, run.delivery(acks_late=acks_late))
    again = run.delivery(acks_late=acks_late)
    assert run.take(run.second, again) == "wait"
    run.let_workers_die()
    assert run.outcome.state == "interrupted"
    assert run.take(run.second, run.delivery(acks_late=acks_late, token="other")) == "copy"
    assert run.take(run.second, again) == verdict


def test_a_worker_that_was_taken_for_dead_still_records_its_result(run):
    chain = run.chain()
    run.take(run.first, chain[0])
    run.let_workers_die()
    run.end(run.first, chain[0])
    assert run.outcome.state == "running"
    for step in chain[1:]:
        run.execute(run.first, step)
    assert run.outcome.state == "succeeded" and "given_up" not in run.rig.rows()


def test_each_retry_starts_once(run):
    run.execute(run.first, run.delivery(), "retrying")
    assert run.outcome.state == "retrying"
    assert run.take(run.second, run.delivery()) == "copy"
    run.execute(run.second, run.delivery(retries=1))
    assert run.take(run.first, run.delivery(retries=1)) == "copy"
    assert run.outcome.state == "succeeded"


def test_an_attempt_does_not_start_again_when_its_retry_is_lost(run):
    run.execute(run.first, run.delivery(), "retrying")
    run.rig.broker.queue.clear()
    run.rig.worker.is_away = False
    run.rig.run_until("10:15")
    assert run.outcome.state == "lost"
    assert run.take(run.second, run.delivery()) == "copy"
    assert run.take(run.second, run.delivery(token="other")) == "copy"
    assert run.take(run.second, run.delivery(retries=1)) == "start"


def test_a_retry_may_overtake_the_report_of_the_attempt_before(run):
    delivery, retry = run.delivery(), run.delivery(retries=1)
    run.take(run.first, delivery)
    assert run.take(run.second, retry) == "start"
    run.end(run.first, delivery, "retrying")
    assert run.outcome.state == "running"


def test_a_chain_runs_until_its_last_step_has_ended(run):
    for step in run.chain()[:2]:
        run.execute(run.first, step)
        assert run.outcome.state == "running"
    assert run.take(run.second, run.chain(token="other")[0]) == "copy"
    run.execute(run.second, run.chain()[2])
    assert (run.outcome.state, run.outcome.counts) == ("succeeded", {"succeeded": 3})
    next_run = run.delivery(planned=instant("11:00"))
    assert run.second.last_success(next_run) == instant("10:00")


def test_a_step_that_fails_ends_its_chain(run):
    run.execute(run.first, run.chain()[0], "failed")
    assert (run.outcome.state, run.outcome.counts) == ("failed", {"failed": 1, "skipped": 2})


def test_a_chain_goes_on_after_acks_late_repeats_an_interrupted_step(run):
    run.take(run.first, run.chain(acks_late=True)[0])
    run.let_workers_die()
    for step in run.chain(acks_late=True):
        assert run.outcome.state != "succeeded"
        run.execute(run.second, step)
    assert run.outcome.counts == {"succeeded": 3}


def test_the_rest_of_a_group_runs_although_members_have_failed_or_been_interrupted(run):
    members = [run.delivery(step=n, steps=3) for n in range(3)]
    run.execute(run.first, members[0], "failed")
    run.take(run.first, members[1])
    run.let_workers_die()
    run.execute(run.second, members[2])
    assert run.outcome.counts == {"failed": 1, "interrupted": 1, "succeeded": 1}


def test_a_cancelled_chain_starts_no_further_step(run):
    chain = run.chain()
    run.take(run.first, chain[0])
    run.rig.operator.cancel("job")
    assert run.first.cancelled(chain[:1]) == chain[:1]
    run.end(run.first, chain[0])
    assert run.take(run.first, chain[1]) == "copy" and run.outcome.state == "revoked"


def test_a_message_from_another_store_starts_untracked(run):
    assert run.take(run.first, run.delivery(store="other")) == "untracked"


def test_what_a_worker_holds_when_it_leaves_is_taken_back_at_once(run):
    run.take(run.first, run.delivery(), starts=False)
    run.first.leave()
    run.rig.run_until("10:00:05")
    assert len(run.rig.broker.sent) == 2


@pytest.mark.parametrize("case", ["first retry", "later retry", "later step"])
def test_a_run_goes_on_long_after_a_worker_that_does_not_report_has_had_a_part_of_it(run, case):
    rig, steps = run.rig, run.chain()
    rig.operator.hold()
    rig.broker.queue.clear()
    rig.inspector.strangers.add("other@host")
    rig.worker.is_away = False
    if case == "later retry":
        run.execute(run.first, run.delivery(), "retrying")
    elif case == "later step":
        run.execute(run.first, steps[0])
    rig.run_until("10:15")
    assert rig.states("job") == ["untracked"]
    for _ in range(5):
        rig.clock.advance(HOUR)
        rig.settle()
    last = steps[2] if case == "later step" else run.delivery(retries=2)
    run.execute(run.first, last)
    assert run.take(run.second, last) == "copy"


@pytest.mark.parametrize("wait", [0, 4 * HOUR])
def test_a_failure_that_is_left_to_the_broker_starts_again_when_it_comes_back(run, wait):
    rig, first = run.rig, run.delivery(acks_late=True)
    rig.operator.hold()
    run.take(run.first, first)
    run.first.exchange([(first, Ending("failed", rig.clock.now(), may_return=True))])
    if wait:
        assert run.outcome.state == "failed"
        rig.clock.advance(wait)
        rig.settle()
    assert run.take(run.second, run.delivery(acks_late=True, token="other")) == "copy"
    run.execute(run.second, run.delivery(acks_late=True))
    assert run.outcome.state == "succeeded" and "given_up" not in rig.rows()
    assert run.take(run.first, run.delivery(acks_late=True)) == "copy"


def test_a_run_takes_its_turn_with_one_read_and_one_commit(monkeypatch):
    rig = Rig("09:59")
    rig.worker.is_away = True
    rig.start({"job": every("minute", overlap="skip")})
    gate, store, trips = Gate(rig.repository, "a", rig.clock), rig.repository.store, []
    apply = store.apply
    monkeypatch.setattr(store, "apply", lambda *call: trips.append(1) or apply(*call))
    for time in ("10:00", "10:01"):
        rig.run_until(time)
        delivery = delivery_of(rig.broker.queue.pop())
        trips.clear()
        assert gate.exchange(wanted=[(delivery, True)]) == ["start"]
        taken = len(trips)
        gate.exchange([(delivery, Ending("succeeded", rig.clock.now()))])
    assert taken == 2


@pytest.mark.parametrize("keywords", [{}, {"immediately": True}, {"schedule": "reports"}])
def test_a_worker_takes_a_new_message_in_one_call_to_the_store(keywords):
    """It guesses the record from the header, which has been through JSON as on a real broker."""
    rig = Rig("09:59")
    rig.worker.is_behind = True
    rig.start({"job": every("hour", **keywords)})
    rig.run_until("11:00")
    gate = Gate(Repository(rig.worker_connection), "another@host", rig.clock)
    gate.heartbeat()
    assert len(rig.broker.sent) >= 2
    for message in rig.broker.sent:
        delivery = delivery_of(message._replace(header=json.loads(json.dumps(message.header))))
        rig.worker_connection.calls.clear()
        assert gate.exchange(wanted=[(delivery, False)]) == ["start"]
        assert rig.worker_connection.calls == {"apply": 1}

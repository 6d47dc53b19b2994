"""What becomes of the runs that a dead worker held: those under acks_late, and waiting retries."""

from dataclasses import replace

import pytest

from anchorbeat import every
from anchorbeat.runs.gate import Gate
from anchorbeat.runs.rules import Ending
from anchorbeat.triggers.instants import HOUR, SECOND
from tests.beat.rig import Rig, clock_times
from tests.beat.worker import delivery_of


def running(acks_late=True, **keywords):
    """Return a rig at 10:00:10, whose worker is in the middle of the 10:00 run."""
    rig = Rig("09:59")
    rig.worker.acks_late, rig.worker.duration = acks_late, lambda _: 5 * HOUR
    rig.start({"job": every("day", start="10:00", **keywords)})
    rig.run_until("10:00:10")
    return rig


@pytest.mark.parametrize("overlap", ["allow", "skip", "wait"])
def test_an_acks_late_run_starts_again_within_a_minute_and_the_redelivery_is_a_copy(overlap):
    rig = running(overlap=overlap)
    rig.signals.is_on = True
    [first] = rig.broker.sent
    rig.inspector.results.add(first.task_id)  # As task_track_started leaves it.
    rig.worker.kill()  # The new process has the same name, and answers remote control.
    rig.worker.duration = lambda _: 20 * SECOND
    rig.run_until("10:00:50")
    assert [message.task_id for message in rig.worker.executed] == [first.task_id] * 2
    for time in ("10:00:55", "11:00"):
        rig.broker.queue.append(first)
        rig.run_until(time)
    assert len(rig.worker.executed) == 2
    assert [told["state"] for told in rig.signals.of("run_finished")] == ["succeeded"]


def test_after_three_deaths_the_run_stays_interrupted():
    rig = running()
    for time in ("10:01", "10:02", "10:03"):
        rig.worker.kill()
        rig.run_until(time)
    rig.broker.queue += rig.broker.sent
    rig.run_until("10:20")
    assert (len(rig.worker.executed), rig.states("job")) == (3, ["interrupted"])


def test_a_worker_that_has_only_lost_the_store_gets_no_rival():
    rig = running()
    rival = Gate(rig.repository, "other@host", rig.clock)
    redelivery = replace(delivery_of(rig.broker.sent[0]), acks_late=True)
    rig.worker_connection.is_down = True
    for time in ("10:01", "10:02", "10:10"):
        rig.run_until(time)
        assert rival.exchange(wanted=[(redelivery, True)]) == ["wait"]
    assert (len(rig.broker.sent), rig.states("job")) == (1, ["running"])
    rig.worker.kill()
    rig.worker_connection.is_down = False
    rig.run_until("10:11")
    assert len(rig.worker.executed) == 2


def test_a_worker_that_never_regains_the_store_does_not_keep_its_entry_busy_for_ever():
    rig = running()
    rig.worker_connection.is_down, rig.stride = True, 60 * SECOND
    rig.run_until("11:05")
    assert (len(rig.broker.sent), rig.states("job")) == (1, ["interrupted"])


def test_one_missed_answer_is_no_death():
    rig, survey = running(), None
    rig.worker_connection.is_down = True
    rig.run_until("10:01")
    survey, rig.inspector.survey = rig.inspector.survey, lambda q: survey(q)._replace(answers=[])
    rig.run_until("10:01:05")
    rig.inspector.survey = survey
    rig.run_until("10:02")
    assert (len(rig.broker.sent), rig.states("job")) == (1, ["running"])


def test_nobody_is_taken_for_dead_while_the_broker_cannot_be_asked():
    rig = running()
    rig.worker_connection.is_down = rig.broker.is_down = True
    rig.run_until("10:02")
    rig.broker.is_down = False
    rig.run_until("10:03")
    assert (len(rig.broker.sent), rig.states("job")) == (1, ["running"])


def test_without_remote_control_the_brokers_redelivery_is_waited_for():
    rig = running()
    rig.inspector.has_remote_control = False
    rig.worker.kill()
    rig.run_until("10:05")
    assert (len(rig.broker.sent), rig.states("job")) == (1, ["interrupted"])
    rig.broker.queue += rig.broker.sent
    rig.run_until("10:06")
    assert rig.states("job") == ["running"]


def test_a_cancelled_run_does_not_start_again():
    rig = running()
    rig.worker.kill()
    rig.operator.cancel("job")
    rig.run_until("10:05")
    assert (len(rig.broker.sent), rig.states("job")) == (1, ["interrupted"])


class Doomed:
    """A worker that the test speaks for. It writes no heartbeat, and so dies at 10:00."""

    def __init__(self, acks_late):
        self.rig = rig = Rig("09:59:50")
        rig.worker.is_behind = True
        rig.start({"job": every("minute", overlap="skip")})
        rig.run_until("10:00")
        self._first = replace(delivery_of(rig.broker.queue.pop()), acks_late=acks_late)
        self.gate, rig.worker.is_behind = Gate(rig.repository, "doomed@host", rig.clock), False

    def take(self, tag, starts=True, retries=0, gate=None, **header):
        header = replace(self._first.header, **header)
        delivery = replace(self._first, header=header, retries=retries, tag=tag, id=tag)
        assert (gate or self.gate).exchange(wanted=[(delivery, starts)]) == ["start"]
        return delivery

    def end(self, delivery, state, error="", gate=None):
        now = self.rig.clock.now()
        (gate or self.gate).exchange([(delivery, Ending(state, now, error, now))])


@pytest.mark.parametrize("starts", [False, True])
def test_an_acks_late_retry_is_brought_back_by_the_broker_since_beat_cannot_build_it(starts):
    doomed = Doomed(acks_late=True)
    doomed.end(doomed.take("first"), "retrying")
    doomed.take("retry", starts, retries=1)
    rig = doomed.rig
    rig.run_until("10:00:40")
    assert (rig.inspector.redelivered, len(rig.broker.sent)) == (["retry"], 1)
    other = Gate(rig.repository, "other@host", rig.clock)
    doomed.end(doomed.take("again", retries=1, gate=other), "succeeded", gate=other)
    assert rig.states("job") == ["succeeded"]


@pytest.mark.parametrize("name", ["a@host", "z@host"])
def test_a_member_of_a_group_is_brought_back_while_another_worker_runs_its_sibling(name):
    doomed = Doomed(acks_late=True)
    rig = doomed.rig
    other = Gate(rig.repository, name, rig.clock)
    doomed.take("sibling", gate=other, step=0, steps=2)
    doomed.take("member", step=1, steps=2)
    for second in range(5, 45, 5):
        other.heartbeat()
        rig.run_until(f"10:00:{second:02}")
    assert (rig.inspector.redelivered, rig.states("job")) == (["member"], ["running"])


@pytest.mark.parametrize("mishap", ["the worker dies", "the broker loses its data"])
def test_an_entry_whose_waiting_retry_has_gone_is_free_within_a_minute(mishap):
    doomed = Doomed(acks_late=False)
    rig, first = doomed.rig, doomed.take("first")
    retry = doomed.take("retry", starts=False, retries=1)
    doomed.end(first, "retrying", "KeyError: 1")  # The retry has overtaken this report.
    assert rig.states("job") == ["retrying"]
    if mishap == "the broker loses its data":
        doomed.end(retry, "queued")
    rig.run_until("10:01:01")
    assert rig.states("job") == ["lost", "succeeded"]
    assert clock_times(rig.executed("job")) == ["10:01"]
    doomed.take("it turns up", retries=1)


@pytest.mark.parametrize("state", ["queued", "interrupted"])
def test_what_a_worker_has_left_to_the_broker_is_asked_for_before_it_is_sent_again(state):
    doomed = Doomed(acks_late=True)
    rig, delivery = doomed.rig, doomed.take("let go", starts=state == "interrupted")
    doomed.gate.exchange([(delivery, Ending(state, rig.clock.now(), may_return=True))])
    rig.run_until("10:00:22")
    assert (rig.inspector.redelivered, rig.states("job")) == (["let go"], ["queued"])
    rig.run_until("10:00:40")
    assert rig.states("job") == ["succeeded"]


def test_a_dead_workers_retry_is_not_called_lost_if_a_worker_that_does_not_report_may_have_it():
    doomed = Doomed(acks_late=False)
    doomed.end(doomed.take("first"), "retrying")
    doomed.take("retry", starts=False, retries=1)
    doomed.rig.inspector.strangers.add("other@host")
    doomed.rig.run_until("10:00:50")
    assert doomed.rig.states("job") == ["untracked"]

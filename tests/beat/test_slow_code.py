"""A trigger, an `is_due` or a lazy argument that is slow delays only its own entry."""

from asyncio import CancelledError
from datetime import timedelta
from threading import Event, current_thread, main_thread
from time import sleep

import pytest
from celery import Celery
from celery.beat import BeatLazyFunc
from celery.schedules import BaseSchedule

from anchorbeat import every
from anchorbeat.beat.chores import settler
from anchorbeat.beat.threads import Threads
from anchorbeat.declare import read_schedule
from anchorbeat.model.message import SendError
from anchorbeat.triggers.instants import SECOND, to_datetime
from tests.beat.rig import Rig, clock_times, instants, leads

PATIENCE = 30


class Gate:
    """User code that waits to be let through, and that must never run in the loop."""

    def __init__(self):
        self.entered, self.opened, self.in_loop = Event(), Event(), False

    def __call__(self):
        self.in_loop |= current_thread() is main_thread()
        self.entered.set()
        return self.in_loop or self.opened.wait(PATIENCE)


class Hourly:
    def __init__(self, gate):
        self.gate = gate

    def next_after(self, instant):
        self.gate()
        return instant.replace(minute=0, second=0, microsecond=0) + timedelta(hours=1)


class Says(BaseSchedule):
    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def is_due(self, last_run_at):
        return self.answer()


def polled(rig, answer):
    app = Celery(set_as_current=False)
    app.now = lambda: to_datetime(rig.clock.now())
    return read_schedule(Says(answer), app)


SLOW = {
    "next_after": lambda rig, gate: every(Hourly(gate)),
    "next_after with jitter": lambda rig, gate: every(Hourly(gate), jitter=1),
    "is_due": lambda rig, gate: polled(rig, lambda: (gate(), 3600)),
    "lazy args": lambda rig, gate: every("hour", args=[BeatLazyFunc(gate)]),
    "lazy kwargs": lambda rig, gate: every("hour", kwargs={"n": BeatLazyFunc(gate)}),
}


def tick_until(rig, condition):
    """User code runs in real threads, so each step of the clock also gives them a moment."""
    for _ in range(1000):
        if condition():
            break
        sleep(0.005)
        rig.clock.advance(SECOND // 10)
        rig.settle()


@pytest.mark.parametrize("kind", SLOW)
def test_other_entries_are_on_time_and_the_slow_one_follows(kind):
    rig, gate = Rig("09:59:59"), Gate()
    rig.signals.is_on = True
    code = {"slow": SLOW[kind](rig, gate), "fine": every(10)}
    replica = rig.start(code, offload=Threads().offload)
    rig.run_until("10:01:10")
    assert gate.entered.wait(PATIENCE) and leads(replica)
    assert [message.sent_at - message.planned for message in rig.broker.sent] == [0] * 8
    [silence] = rig.history("slow")
    assert "has not answered" in silence.detail
    assert [each["run"].name for each in rig.signals.of("send_failed")] == ["slow"]

    gate.opened.set()
    tick_until(rig, lambda: rig.sent("slow"))
    assert len(rig.sent("slow")) == 1 and not gate.in_loop


RAISING = {
    **SLOW,
    "when": lambda rig, code: every("hour", when=lambda run: code()),
    "for_each": lambda rig, code: every("hour", for_each=lambda run: code()),
}


@pytest.mark.parametrize("error", [SystemExit, CancelledError])
@pytest.mark.parametrize("kind", RAISING)
def test_an_exit_in_user_code_is_reported_like_any_error(kind, error):
    def code():
        raise error("no settings")

    rig = Rig("09:59:59")
    replica = rig.start({"job": RAISING[kind](rig, code)}, offload=Threads().offload)
    tick_until(rig, lambda: rig.history("job"))
    assert f"{error.__name__}: no settings" in rig.history("job")[0].detail and leads(replica)


@pytest.mark.parametrize("error", [SystemExit, CancelledError])
def test_a_trigger_that_has_exited_once_is_asked_again_by_the_settler(error):
    errors = [error("no settings")]

    def code():
        if errors:
            raise errors.pop()

    rig = Rig("10:30")
    context = rig.spawn({"job": every(Hourly(code))}, offload=Threads().offload).context
    trigger = settler._with_timeout(context, context.declared["job"]).trigger
    with pytest.raises(RuntimeError, match=f"{error.__name__}: no settings"):
        trigger.after(rig.clock.now())
    assert [trigger.after(rig.clock.now())] == instants("11:00")


def test_the_publisher_gets_a_fresh_plain_value_for_each_message():
    rig, lazy = Rig("09:59"), BeatLazyFunc(iter(range(9)).__next__)
    rig.start({"job": every("hour", args=[lazy], for_each=lambda run: [("a", ()), ("b", ())])})
    rig.run_until("11:00")
    assert [message.args for message in rig.broker.sent] == [(0,), (1,), (2,), (3,)]


def test_an_own_trigger_is_caught_up_and_follows_a_step_of_the_clock():
    rig, code = Rig("09:30"), {"job": every(Hourly(lambda: None))}
    rig.start(code)
    rig.restart(code, at="12:10")
    rig.clock.wall += 3000 * SECOND
    rig.settle()
    assert rig.sent("job") == instants("10:00", "11:00", "12:00", "13:00")


def test_is_due_is_not_asked_again_before_the_time_that_it_named():
    rig = Rig("10:00")
    rig.start({"job": polled(rig, lambda: (True, 3600))})
    rig.run_until("13:30")
    assert clock_times(rig.sent("job")) == ["10:00", "11:00", "12:00", "13:00"]


def test_a_yes_from_is_due_outlasts_a_refusal_by_the_broker():
    rig, answers = Rig("10:00"), iter([(True, 3600)])
    rig.broker.setbacks["job"] = SendError("refused", "full")
    rig.start({"job": polled(rig, lambda: next(answers, (False, 3600)))})
    rig.run_until("10:02")
    rig.broker.setbacks.clear()
    rig.run_until("12:00")
    assert clock_times(rig.sent("job")) == ["10:02"]

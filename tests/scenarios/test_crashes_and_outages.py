"""Faults that people have met in other schedulers when a process or a server fails."""

import logging

import pytest

from anchorbeat import cron, every
from anchorbeat.store.tables import DECLARED, HEARTBEATS, PROGRESS
from anchorbeat.triggers.instants import DAY, HOUR, SECOND
from tests.beat.rig import Crash, Rig, clock_times, events, instant, instants, leads


def test_dying_between_two_entries_due_together_executes_each_once():
    rig, code = Rig("00:59"), {"a": cron("0 1 * * *"), "b": cron("0 1 * * *")}
    rig.start(code)

    def die(message):
        rig.broker.after_each = lambda message: None
        raise Crash

    rig.broker.after_each = die
    rig.run_until("01:00")
    assert [message.name for message in rig.broker.sent] == ["a"]
    rig.start(code)
    rig.run_until("01:00:06")
    assert rig.executed("a") == rig.executed("b") == instants("01:00")


def test_a_run_due_during_a_broker_outage_is_sent_when_the_broker_is_back():
    rig = Rig("09:59")
    rig.start({"job": cron("0 10 * * *")})
    rig.run_until("09:59:53")
    rig.broker.is_down = True
    rig.run_until("10:00:05")
    rig.broker.is_down = False
    rig.run_until("10:00:08")
    assert rig.sent("job") == instants("10:00")


def test_a_leader_that_wakes_after_being_replaced_changes_nothing_and_stands_by():
    rig, code = Rig("09:59:50"), {"job": every("10 seconds")}
    first, second = rig.start(code), rig.start(code)
    rig.replicas.remove(first)
    rows = []

    def stall(message):
        rig.broker.after_each = lambda message: None
        rig.run_until("10:00:25")
        rows.append(rig.rows())

    rig.broker.after_each = stall
    rig.skip_to("10:00")
    first.tick()
    assert [rig.rows()] == rows
    assert leads(second) and not leads(first)

    rig.stop(second)
    rig.replicas.append(first)
    rig.run_until("10:00:30")
    assert rig.executed("job") == instants("10:00", "10:00:10", "10:00:20", "10:00:30")


@pytest.mark.parametrize("text", [None, "\x00{garbled"])
@pytest.mark.parametrize("codec", [DECLARED, PROGRESS])
def test_an_entry_whose_state_is_damaged_goes_on_and_says_so(codec, text, caplog):
    rig, code = Rig("08:30"), {"job": every("hour"), "other": every("hour")}
    rig.start(code)
    rig.run_until("09:40")
    rig.write(codec, "job", text)
    rig.restart(code, at="10:20")
    rig.run_until("10:20:01")
    assert rig.sent("job") == rig.sent("other") == instants("09:00", "10:00")
    line = events(caplog, "damage")[0]
    assert line.levelno == logging.ERROR and "'job'" in line.getMessage()


def test_a_clock_that_steps_back_repeats_nothing_and_says_why_it_is_quiet():
    rig = Rig("09:45")
    rig.start({"job": every("10 minutes")})
    rig.run_until("10:05")
    rig.clock.wall -= HOUR
    rig.run_until("09:30")
    [alert] = rig.repository.get(HEARTBEATS, "default").alerts
    assert "has already reached 2026-03-02 10:05:00" in alert
    rig.restart({"job": every("10 minutes")})
    rig.run_until("10:10")
    assert clock_times(rig.sent("job")) == ["09:50", "10:00", "10:10"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_clock_that_jumps_a_year_ahead_and_is_put_right_does_not_silence_the_schedule(restarts):
    rig, code = Rig("09:45"), {"job": every("10 minutes", catch_up="latest")}
    rig.start(code)
    rig.clock.wall += 365 * DAY
    rig.clock.advance(10 * SECOND)
    rig.settle()
    if restarts:  # The new entry is first seen a year from now.
        rig.restart(code := {**code, "new": every("10 minutes")})
    rig.clock.wall -= 365 * DAY
    rig.run_until("10:05")
    for name in code:
        assert rig.executed(name)[-2:] == instants("09:50", "10:00")
    assert rig.history("job")[0].at < instant("10:05")

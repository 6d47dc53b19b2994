"""What an operator's pause, hold and cancel do to the runs that are owed."""

import pytest

from anchorbeat import at, every
from anchorbeat.model.message import SendError
from anchorbeat.triggers.instants import HOUR
from tests.beat.rig import Rig, clock_times, instant, instants

HOURLY = {"job": every("hour")}


def test_a_one_off_that_falls_due_in_a_pause_is_sent_on_resume():
    rig = Rig("09:00")
    rig.start({})
    rig.operator.add("once", at("2026-03-02 10:00"))
    rig.operator.pause("once")
    rig.run_until("11:00")
    assert not rig.broker.sent
    rig.operator.resume("once")
    rig.run_until("12:00")
    assert rig.executed("once") == instants("10:00")


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_pause_skips_only_the_runs_planned_inside_it(is_timed):
    rig = Rig("09:30")
    rig.stop(rig.start(HOURLY))
    rig.skip_to("10:30")
    rig.operator.pause("job", until=instant("12:30") if is_timed else None)
    rig.start(HOURLY)
    rig.run_until("12:30")
    if not is_timed:
        assert not rig.broker.sent
        rig.operator.resume("job")
    rig.run_until("13:00")
    assert [(m.planned, m.sent_at) for m in rig.broker.sent] == [
        tuple(instants("10:00", "12:30")),
        tuple(instants("13:00", "13:00")),
    ]
    assert rig.skips("job") == [("paused", *instants("11:00", "12:00"), 2)]


@pytest.mark.parametrize("beat_stays_up", [False, True])
def test_the_pause_of_a_deleted_entry_does_not_stop_a_later_one_of_its_name(beat_stays_up):
    rig = Rig("09:30")
    rig.start(HOURLY)
    rig.operator.pause("job")
    rig.restart({})
    if beat_stays_up:
        rig.run_until("12:00")
    rig.restart(HOURLY, at="2026-05-01 09:30")
    rig.run_until("2026-05-01 10:00")
    assert rig.executed("job") == instants("2026-05-01 10:00")


@pytest.mark.parametrize("is_timed", [False, True])
def test_held_runs_stay_owed_and_follow_catch_up_on_release(is_timed):
    rig, code = Rig("09:30"), {"t1/all": every("hour"), "t2/all": every("hour")}
    code["t1/latest"] = every("hour", catch_up="latest")
    rig.start(code)
    rig.operator.hold("t1/", until=instant("11:30") if is_timed else None)
    rig.run_until("10:30")
    rig.restart(code)
    rig.run_until("11:29")
    assert {message.name for message in rig.broker.sent} == {"t2/all"}
    if not is_timed:
        rig.operator.release("t1/")
    rig.run_until("11:30:20")
    assert clock_times(rig.executed("t1/all")) == ["10:00", "11:00"]
    assert clock_times(rig.executed("t1/latest")) == ["11:00"]
    assert "holds" not in rig.rows()


def test_cancel_ends_the_running_the_queued_and_the_owed_and_the_entry_goes_on():
    rig = Rig("09:59")
    rig.stride, rig.worker.concurrency, rig.worker.duration = HOUR, 1, lambda _: HOUR
    rig.start({"job": every("minute")})
    rig.run_until("10:01:30")
    rig.broker.setbacks["job"] = SendError("refused")
    rig.run_until("10:03:30")
    rig.operator.cancel("job")
    rig.broker.setbacks.clear()
    rig.run_until("10:04")
    assert rig.states("job") == ["revoked", "revoked", "running"]
    assert clock_times(rig.executed("job")) == ["10:00", "10:04"]
    assert rig.skips("job") == [("cancelled", *instants("10:02", "10:03"), 2)]


def test_a_cancelled_one_off_is_never_sent():
    rig = Rig("09:00")
    rig.start({})
    rig.operator.add("once", at("2026-03-02 10:00"))
    rig.operator.hold()
    rig.run_until("10:30")
    rig.operator.cancel("once")
    rig.operator.release()
    rig.run_until("11:00")
    assert not rig.broker.sent and [skip[0] for skip in rig.skips("once")] == ["cancelled"]


def test_a_cancel_does_not_cut_a_timed_pause_short():
    rig = Rig("09:30")
    rig.start(HOURLY)
    rig.operator.pause("job", until=instant("11:30"))
    rig.operator.cancel("job")
    rig.run_until("12:00")
    assert rig.sent("job") == instants("12:00")

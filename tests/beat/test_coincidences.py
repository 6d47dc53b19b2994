"""Two ordinary things that happen together, as the simulation has them do."""

from anchorbeat import at, every
from anchorbeat.model.message import SendError
from tests.beat.rig import Rig, clock_times


def test_a_pause_with_no_run_in_it_leaves_catch_up_in_force():
    code = {"job": every("hour", catch_up="none")}
    rig = Rig("09:30")
    rig.stop(rig.start(code))
    rig.skip_to("09:40")
    rig.operator.pause("job")
    rig.skip_to("09:50")
    rig.operator.resume("job")
    rig.restart(code, at="11:30")
    assert [(kind, runs) for kind, _, _, runs in rig.skips("job")] == [("missed", 2)]
    assert not rig.sent("job")


def test_the_next_leader_sends_at_once_what_the_broker_turned_down():
    rig = Rig("09:59")
    rig.start({})
    rig.operator.add("once", at("2026-03-02 10:00"))
    rig.broker.setbacks["once"] = SendError("refused")
    rig.run_until("10:00")
    rig.broker.setbacks.clear()
    rig.restart({}, at="10:01")
    assert clock_times(rig.executed("once")) == ["10:00"]


def test_an_entry_that_is_paused_while_the_code_lacks_it_keeps_its_owed_runs():
    code = {"job": every("10 minutes")}
    rig = Rig("09:55")
    rig.start(code)
    rig.restart({}, at="10:05")
    rig.operator.pause("job")
    rig.run_until("10:06")
    rig.operator.resume("job")
    rig.restart(code, at="10:07")
    assert clock_times(rig.executed("job")) == ["10:00"]

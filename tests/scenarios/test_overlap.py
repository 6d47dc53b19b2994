"""Runs that last longer than their interval, and workers that die or are away."""

import pytest

from anchorbeat import every
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND
from tests.beat.rig import Crash, Rig, clock_times, events, instant, instants, with_policy


def slow_first_run(overlap, minutes=12, **keywords):
    rig = Rig("09:58")
    rig.worker.duration = lambda message: minutes * MINUTE * (message.planned == instant("10:00"))
    rig.start({"job": every("5 minutes", overlap=overlap, **keywords)})
    return rig


def test_skip_records_the_runs_that_a_long_one_is_in_the_way_of():
    rig = slow_first_run("skip")
    rig.run_until("10:16")
    assert clock_times(rig.sent("job")) == ["10:00", "10:15"]
    skipped = [(kind, first) for kind, first, _, _ in rig.skips("job")]
    assert skipped[0] == ("overlap", instant("10:05"))
    assert sum(runs for *_, runs in rig.skips("job")) == 2


def test_a_killed_worker_blocks_its_entry_for_thirty_seconds_only():
    rig = slow_first_run("skip")
    rig.run_until("10:04:29")
    rig.worker.kill()
    rig.run_until("10:05")
    assert clock_times(rig.executed("job")) == ["10:00", "10:05"]


def test_skip_leaves_no_pile_for_a_worker_that_returns():
    rig = Rig("09:59:30")
    rig.worker.is_away, rig.worker.duration = True, lambda _: 10 * SECOND
    rig.start({"job": every("minute", overlap="skip")})
    rig.stride = 30 * SECOND
    rig.run_until("10:59:30")
    assert len(rig.broker.queue) == 1
    rig.worker.is_away, rig.stride = False, 5 * SECOND
    rig.run_until("10:59:59")
    assert len(rig.executed("job")) == 1
    rig.run_until("11:00")
    assert rig.executed("job")[1:] == instants("11:00")


def test_skip_sends_only_the_newest_of_the_runs_due_together():
    rig, code = Rig("09:58"), {"job": every("5 minutes", overlap="skip")}
    rig.start(code)
    rig.restart(code, at="10:17")
    assert rig.sent("job") == instants("10:15")
    assert rig.skips("job") == [("overlap", *instants("10:00", "10:10"), 3)]


def test_wait_sends_each_run_when_the_one_before_has_ended():
    rig = slow_first_run("wait", minutes=6)
    rig.run_until("10:10")
    assert clock_times(rig.executed("job")) == ["10:00", "10:05", "10:10"]
    assert clock_times(m.sent_at for m in rig.broker.sent) == ["10:00", "10:06", "10:10"]


def test_catch_up_applies_to_runs_that_have_waited_past_their_grace():
    rig = slow_first_run("wait", minutes=2 + 5, catch_up="none")
    rig.run_until("10:10")
    assert clock_times(rig.executed("job")) == ["10:00", "10:10"]
    assert rig.skips("job") == [("missed", *instants("10:05", "10:05"), 1)]


def purged(code):
    rig = Rig("09:59")
    rig.worker.is_away = True
    rig.start(code)
    rig.run_until("10:01")
    rig.broker.queue.clear()
    rig.worker.is_away = False
    return rig


def test_wait_sends_a_run_again_if_no_worker_ever_received_it(caplog):
    rig = purged({"job": every("hour", overlap="wait", for_each=lambda run: [("k", [7])])})
    rig.run_until("11:00:01")
    executed = [(m.planned, m.args) for m in rig.worker.executed]
    assert executed == [(instant("10:00"), (7,)), (instant("11:00"), (7,))]
    [warning] = events(caplog, "resent")
    assert "'job'" in warning.getMessage()


def test_a_run_to_be_sent_again_outlives_a_refusal():
    rig = purged({"job": every("hour", overlap="wait")})
    publish = rig.broker.publish

    def fail_once(*arguments):
        rig.broker.is_down, rig.broker.publish = True, publish
        results = publish(*arguments)
        rig.broker.is_down = False
        return results

    rig.broker.publish = fail_once
    rig.run_until("11:00:05")
    assert clock_times(rig.executed("job")) == ["10:00", "11:00"]


def test_overlap_is_per_key_in_a_fan_out():
    rig = Rig("09:58")
    rig.worker.duration = lambda message: 7 * MINUTE * (message.key == "slow")
    items = [("slow", ()), ("quick", ())]
    rig.start({"job": every("5 minutes", overlap="skip", for_each=lambda run: items)})
    rig.run_until("10:10")
    assert [m.key for m in rig.worker.executed] == ["slow", "quick", "quick", "slow", "quick"]
    assert [o.detail for o in rig.history("job") if o.kind == "overlap"] == ["1 of its messages"]


def replacing(**worker):
    rig = Rig("09:58")
    vars(rig.worker).update(duration=lambda _: 7 * MINUTE, **worker)
    rig.start({"job": with_policy(every("5 minutes"), overlap="replace")})
    rig.worker.on_start = lambda _: not rig.worker.running or pytest.fail("Two runs at once")
    return rig


def test_replace_terminates_the_run_before():
    rig = replacing()
    rig.run_until("10:05:05")
    assert rig.states("job") == ["revoked", "running"]


def test_replace_drops_a_run_that_has_not_started():
    rig = replacing(is_away=True)
    rig.run_until("10:05:05")
    rig.worker.is_away = False
    rig.run_until("10:05:10")
    assert rig.executed("job") == instants("10:05") and rig.states("job") == ["revoked", "running"]


def test_replace_waits_on_a_pool_that_cannot_terminate():
    rig = replacing(can_terminate=False)
    rig.run_until("10:07:05")
    assert rig.states("job") == ["succeeded", "running"]
    assert rig.history("job")[1].started_at == instant("10:07")


def test_a_fan_out_that_has_begun_is_finished_although_the_next_run_is_due():
    def die_halfway(message):
        if len(rig.broker.sent) == 7:
            raise Crash

    rig, items = Rig("09:59"), [(n, ()) for n in range(20)]
    code = {"job": every("hour", overlap="skip", for_each=lambda run: items)}
    rig.broker.after_each = die_halfway
    rig.start(code)
    rig.run_until("10:00:10")
    rig.clock.advance(HOUR)
    rig.start(code)
    rig.run_until("11:01")
    assert rig.executed("job").count(instant("10:00")) == 20
    assert rig.history("job")[0].counts == {"succeeded": 20}

"""Leading and standing by, outages, signals, the one-shot tick, and what a tick costs."""

import cProfile
from contextlib import nullcontext

import pytest

from anchorbeat import every
from anchorbeat.errors import BrokerUnavailable, StoreUnavailable
from anchorbeat.model.message import SendError
from anchorbeat.store.tables import CHECKPOINTS
from anchorbeat.triggers.instants import HOUR, SECOND
from tests.beat.rig import Broker, HandClock, Rig, clock_times, events, instant, instants, leads

CODE = {"job": every("minute")}


def test_a_standby_leads_once_a_dead_leaders_lease_has_run_out():
    rig = Rig("10:00")
    first, second = rig.start(CODE), rig.start(CODE)
    rig.replicas.remove(first)
    rig.run_until("10:00:04")
    assert not leads(second)
    rig.run_until("10:00:05")
    assert leads(second)


def test_a_step_back_of_the_stores_clock_does_not_prolong_a_dead_leaders_lease():
    rig = Rig("10:00")
    first, second = rig.start(CODE), rig.start(CODE)
    rig.replicas.remove(first)
    rig.clock.wall -= HOUR
    rig.run_until("09:00:05")
    assert leads(second)


def test_closing_hands_over_at_once():
    rig = Rig("10:00")
    first, second = rig.start(CODE), rig.start(CODE)
    rig.stop(first)
    rig.settle()
    assert leads(second)


def test_the_keeper_renews_for_a_busy_loop_but_not_for_a_wedged_one():
    rig = Rig("10:00")
    first, second = rig.start(CODE), rig.start(CODE)
    for seconds in range(1, 71):
        rig.clock.advance(SECOND)
        first.keep_leases()
        second.tick()
        assert seconds > 60 or not leads(second)
    assert leads(second)


@pytest.mark.parametrize("server", ["broker", "connection"])
def test_an_outage_is_logged_once_and_caught_up(server, caplog):
    rig = Rig("09:59:30")
    rig.start(CODE)
    getattr(rig, server).is_down = True
    rig.run_until("10:02:30")
    getattr(rig, server).is_down = False
    rig.run_until("10:03")
    assert clock_times(rig.sent("job")) == ["10:00", "10:01", "10:02", "10:03"]
    assert len(events(caplog, "trouble")) == len(events(caplog, "recovered")) == 1


def test_an_idle_schedule_does_not_end_the_outage_that_another_one_meets(caplog):
    rig = Rig("09:59:59")
    rig.broker.setbacks["job"] = SendError("outage", "It accepts connections, but is full")
    rig.start({"job": every("hour", schedule="reports")})
    rig.run_until("10:00:15")
    assert len(events(caplog, "trouble")) == 1 and not events(caplog, "recovered")
    assert rig.broker.attempts["job"] < 15
    rig.broker.setbacks.clear()
    rig.run_until("10:00:19")
    assert rig.sent("job") == instants("10:00") and len(events(caplog, "recovered")) == 1


def test_a_batch_is_not_sent_again_while_its_checkpoint_cannot_be_written():
    rig = Rig("09:59:59")
    rig.start(CODE)
    rig.broker.after_each = lambda _: setattr(rig.connection, "is_down", True)
    rig.run_until("10:00:20")
    rig.connection.is_down = False
    rig.run_until("10:00:30")
    assert rig.sent("job") == [outcome.last for outcome in rig.history("job")] == instants("10:00")


def test_a_leader_cut_off_from_the_broker_makes_way_and_notices_when_it_is_back():
    rig = Rig("09:59:50")
    first, second = rig.start(CODE), rig.start(CODE)
    first.context.publisher = cut_off = Broker(rig.clock)
    cut_off.is_down = True
    rig.run_until("10:00:20")
    assert leads(second) and rig.sent("job") == instants("10:00")
    cut_off.is_down = False
    rig.run_until("10:00:25")
    assert not first.context.alerts.current


def test_signals_tell_of_each_event():
    rig = Rig("09:59:30")
    rig.signals.is_on, heard = True, rig.signals.calls
    rig.broker.setbacks["bad"] = SendError("invalid", "not JSON")
    replica = rig.start({**CODE, "bad": every("minute")})
    rig.run_until("10:00:05")
    rig.stop(replica)
    assert [call[:2] for call in heard] == [
        ("leadership_gained", "default"),
        ("run_sent", "job"),
        ("send_failed", "bad"),
        ("run_skipped", "bad"),
        ("health_changed", "bad"),
        ("run_finished", "job"),
        ("leadership_lost", "default"),
    ]
    sent, skipped = heard[1][2], heard[3][2]
    assert sent["task_id"] == rig.broker.sent[0].task_id
    assert f"{sent['run'].scheduled_at:%H:%M}" == "10:00"
    assert (skipped["reason"], skipped["detail"], skipped["count"]) == ("error", "not JSON", 1)


def run_once(rig, code=CODE):
    replica = rig.spawn(code)
    try:
        return replica.run_once(lambda seconds: rig.clock.advance(round(seconds * SECOND)))
    finally:
        replica.close()


def test_each_one_shot_tick_sends_what_has_come_due_since_the_last():
    rig, code = Rig("09:59:30"), {**CODE, "fan": every("hour", for_each=lambda run: [(1, ())])}
    assert run_once(rig, code) and not rig.broker.sent
    rig.skip_to("10:02:30")
    assert run_once(rig, code) and run_once(rig, code)
    assert clock_times(rig.sent("job")) == ["10:00", "10:01", "10:02"]
    assert rig.sent("fan") == instants("10:00")


def test_a_one_shot_tick_leaves_a_led_schedule_alone():
    rig = Rig("10:00")
    leader = rig.start(CODE)
    assert not run_once(rig)
    rig.run_until("10:01")
    assert leads(leader) and rig.sent("job") == instants("10:01")


def test_a_one_shot_tick_does_not_wait_for_a_refusing_queue():
    rig = Rig("09:59:30")
    run_once(rig)
    rig.skip_to("10:00:30")
    rig.broker.setbacks["job"] = SendError("refused")
    assert run_once(rig) and rig.clock.now() < instant("10:00:31")
    rig.broker.setbacks.clear()
    assert run_once(rig) and rig.sent("job") == instants("10:00")


def test_a_one_shot_tick_gives_up_a_run_whose_user_code_keeps_raising():
    rig, code = Rig("09:59:30"), {"job": every("minute", when=lambda r: 1 / r.scheduled_at.minute)}
    for time in ("09:59:30", "10:00:30", "10:01:30"):
        rig.skip_to(time)
        run_once(rig, code)
    assert rig.skips("job") == [("error", *instants("10:00", "10:00"), 1)]
    assert rig.sent("job") == instants("10:01")


def test_a_one_shot_tick_that_waits_for_user_code_goes_on_sending_other_entries():
    rig, code = Rig("09:59:30"), {**CODE, "slow": every("hour", when=bool)}

    def slowly(values, kind):
        while rig.clock.now() < instant("10:02:40"):
            yield None
        yield from values

    run_once(rig, code)
    rig.skip_to("10:00:01")
    rig.spawn(code, offload=slowly).run_once(lambda seconds: rig.clock.advance(SECOND))
    assert clock_times(rig.sent("job")) == ["10:00", "10:01", "10:02"]
    assert rig.sent("slow") == instants("10:00")


def test_a_one_shot_tick_raises_for_an_outage():
    rig = Rig("10:00")
    rig.broker.is_down = True
    with pytest.raises(BrokerUnavailable):
        run_once(rig)
    rig.connection.is_down = True
    with pytest.raises(StoreUnavailable):
        run_once(rig)


def test_the_cost_of_a_tick_does_not_depend_on_idle_entries():
    def cost(idle):
        rig = Rig("10:00")
        rig.start({"job": every(1), **dict.fromkeys(map(str, range(idle)), every("1 day"))})
        rig.connection.calls.clear()
        with cProfile.Profile() as profile:
            rig.run_until("10:01")
        assert len(rig.broker.sent) == 60
        return rig.connection.calls, sum(line.callcount for line in profile.getstats())

    cost(1)  # Fills the caches. The audit reads a fixed number of entries, if there are as many.
    (few_trips, few_calls), (many_trips, many_calls) = cost(1500), cost(3000)
    assert many_trips == few_trips
    assert many_calls <= few_calls * 1.01


def test_runs_that_come_due_during_a_batch_are_gathered_into_the_next():
    rig = Rig("10:00")
    replica = rig.start({"dense": every("1 ms")})
    rig.broker.after_each = lambda message: rig.clock.advance(2000)
    rig.clock.advance(1000)
    assert replica.tick() > 0
    assert len(rig.sent("dense")) == 1


def test_an_idle_leader_settles_each_time_that_it_wakes_up():
    def in_another_thread(values, kind):
        """The job has not ended when the loop first asks, but has long before it next wakes."""
        done = list(values)
        yield None
        yield from done

    rig = Rig("10:00")
    replica = rig.start({"job": every(1)}, offload=in_another_thread)
    for _ in range(8):
        rig.clock.advance(SECOND)
        replica.tick()
        assert replica.context.tally["default", "finished:succeeded"] == len(rig.executed("job"))
        rig.worker.work()
    assert len(rig.executed("job")) == 8


def test_a_one_shot_tick_follows_a_step_of_the_clock_that_it_finds_as_it_takes_the_lease():
    def put_the_stores_clock_right():
        rig.clock.wall = machine.wall
        return nullcontext()

    rig = Rig("09:59:30")
    run_once(rig)
    rig.skip_to("10:00:30")
    machine = HandClock(rig.clock.now())
    rig.clock.wall += HOUR
    tick = rig.spawn(CODE, clock=machine, loading=put_the_stores_clock_right)
    assert tick.run_once(lambda seconds: machine.advance(round(seconds * SECOND)))
    assert clock_times(rig.sent("job")) == ["10:00"]


def test_a_lost_checkpoint_is_dated_by_the_clock_as_it_is_when_the_lease_is_taken():
    rig, machine = Rig("10:00"), HandClock(instant("10:00"))
    leader = rig.start(CODE)
    rig.clock.wall += HOUR
    standby = rig.spawn(CODE, clock=machine)
    standby.context.clock.sync()
    rig.clock.wall -= HOUR
    rig.stop(leader)
    rig.write(CHECKPOINTS, "default", None)
    standby.tick()
    assert rig.repository.get(CHECKPOINTS, "default").reached == instant("10:00")

import pytest

from anchorbeat import InvalidSchedule, at, every
from anchorbeat.errors import BrokerUnavailable, NotSent
from anchorbeat.model.message import SendError
from anchorbeat.runs.rules import Ending
from tests.beat.rig import clock_times
from tests.beat.worker import delivery_of
from tests.control.world import moment


def ids(world):
    return [outgoing.task_id("shop") for outgoing in world.publisher.messages]


def test_run_now_works_while_paused_and_ignores_when(world):
    world.declare("a", every("1 hour", when=lambda run: False))
    world.schedule.pause("a")
    outcomes = [world.schedule.run_now("a") for _ in range(2)]
    assert [outcome.task_id for outcome in outcomes] == ids(world)
    assert len(set(ids(world))) == 2
    assert {outcome.task_id for outcome in world.schedule.history("a")} == set(ids(world))


def test_run_now_fans_out(world):
    world.declare("a", every("1 hour", for_each=lambda run: [(n, [n]) for n in range(3)]))
    assert world.schedule.run_now("a").detail == "3 messages"
    assert len(set(ids(world))) == 3


def test_run_now_says_what_user_code_raised(world):
    world.declare("a", every("1 hour", for_each=lambda run: 1 / 0))
    with pytest.raises(NotSent, match="ZeroDivisionError"):
        world.schedule.run_now("a")


def test_run_now_respects_overlap(world):
    world.declare("skip", every("1 hour", overlap="skip"))
    world.declare("wait", every("1 hour", overlap="wait"))
    for name in ("skip", "wait", "wait"):
        world.schedule.run_now(name)
    with pytest.raises(NotSent, match="still queued or running"):
        world.schedule.run_now("skip")
    world.worker.work()
    world.schedule.run_now("skip")
    assert len(world.sent("skip")) == len(world.sent("wait")) == 2


def test_a_run_that_the_broker_did_not_take_is_an_error_and_blocks_nothing(world):
    world.declare("a", every("1 hour", overlap="skip"))
    world.publisher.error = SendError("outage", "refused")
    with pytest.raises(BrokerUnavailable, match="was not sent: refused"):
        world.schedule.run_now("a")
    assert world.schedule.history("a") == []
    world.publisher.error = None
    assert world.schedule.run_now("a").kind == "manual"


def executed(world):
    world.worker.work()
    return clock_times(message.planned for message in world.worker.executed)


def test_a_backfill_leaves_out_what_has_been_sent_unless_again(world):
    world.declare("a", every("1 hour"))
    world.start()
    world.until("12:30")
    result = world.schedule.backfill("a", "2026-03-02 09:00", "2026-03-02 12:00")
    assert (result.runs, result.sent, result.already_sent) == (4, 2, 2)
    assert executed(world) == ["11:00", "12:00", "09:00", "10:00"]
    assert world.schedule.backfill("a", moment("08:00")).sent == 1
    assert world.schedule.backfill("a", moment("10:00"), again=True).sent == 3
    assert len(executed(world)) == len(set(ids(world))) == 8
    world.until("12:40")
    history = [(o.runs, o.state) for o in world.schedule.history("a") if o.kind == "backfill"]
    assert history == [(1, "succeeded")] * 6


def test_a_backfill_knows_what_was_sent_long_after_it_has_left_the_history(world):
    world.app.conf.anchorbeat_history_length = 2
    world.declare("a", every("1 hour"))
    world.start()
    world.schedule.backfill("a", moment("08:00"), moment("09:00"))
    for hour in range(11, 20):
        if hour == 13:
            world.schedule.pause("a", until=moment("13:30"))
        world.until(f"{hour}:05", step=300)
        world.worker.work()
    world.until("19:30")
    assert world.schedule.backfill("a", moment("07:00")).sent == 3
    assert sorted(executed(world)) == [f"{hour:02}:00" for hour in range(7, 20)]


@pytest.mark.parametrize("overlap", ["allow", "wait"])
def test_a_run_that_is_still_owed_starts_once_though_backfill_and_beat_send_it(world, overlap):
    world.schedule.add("a", "t", every("1 hour", overlap=overlap))
    world.until("12:30")
    for expected in (3, 0):
        sent = world.schedule.backfill("a", moment("10:00"), sleep=lambda _: executed(world)).sent
        assert sent == expected
    executed(world)
    world.start()
    world.until("12:40")
    assert executed(world) == ["10:00", "11:00", "12:00"]


def test_a_message_that_left_although_the_broker_did_not_say_so_never_starts(world, monkeypatch):
    def in_doubt(messages, store, now):
        monkeypatch.undo()
        return [SendError("outage", "reset") for _ in world.publisher.publish(messages, store, now)]

    world.declare("a", every("1 hour"))
    monkeypatch.setattr(world.publisher, "publish", in_doubt)
    with pytest.raises(BrokerUnavailable):
        world.schedule.backfill("a", moment("09:00"))
    assert world.schedule.backfill("a", moment("09:00")).sent == 2
    assert executed(world) == ["09:00", "10:00"]


def test_run_now_replaces_the_run_before(world):
    world.declare("a", every("1 hour", overlap="replace"))
    _, second = (world.schedule.run_now("a") for _ in range(2))
    world.worker.work()
    assert [message.task_id for message in world.worker.executed] == [second.task_id]


@pytest.mark.parametrize("is_caught_up", [True, False])
def test_rerun_takes_only_a_run_that_has_failed(world, is_caught_up):
    world.declare("a", every("1 hour"))
    world.start()
    world.until("11:05")
    with pytest.raises(NotSent, match="recorded as queued"):
        world.schedule.rerun("a", "2026-03-02 11:00")
    world.worker.error = lambda message: "Boom"
    world.worker.work()
    world.until("11:10" if is_caught_up else "11:05")
    with pytest.raises(NotSent, match="latest failed run is for 2026-03-02 11:00"):
        world.schedule.rerun("a", "2026-03-02 10:00")
    world.worker.error = lambda message: None
    assert world.schedule.rerun("a", "2026-03-02 11:00").kind == "rerun"
    assert executed(world) == ["11:00", "11:00"]
    with pytest.raises(NotSent, match="recorded as succeeded"):
        world.schedule.rerun("a", "2026-03-02 11:00")
    world.until("11:15")
    entry = world.schedule.get("a")
    assert (entry.health, entry.last_success_at) == ("ok", moment("11:00"))


@pytest.mark.parametrize("by_backfill", [False, True])
def test_rerun_of_a_fan_out_sends_only_its_failed_items(world, by_backfill):
    world.declare("a", every("1 hour", for_each=lambda run: [(key, []) for key in "xyz"]))
    world.until("11:01" if by_backfill else "10:30")
    world.start()
    world.schedule.backfill("a", moment("10:30"))
    world.until("11:05")
    for minute, failing in ((10, "yz"), (15, "z")):
        world.worker.error = lambda message, keys=failing: "Boom" * (message.key in keys)
        world.worker.work()
        world.until(f"11:{minute}")
        assert world.schedule.rerun("a", moment("11:00")).detail == f"{len(failing)} messages"
    world.worker.work()
    assert "".join(message.key for message in world.worker.executed) == "xyzyzz"


def test_rerun_of_a_fan_out_also_takes_the_keys_that_expired(world):
    world.declare("a", every("1 hour", for_each=lambda run: [(key, []) for key in "xyz"]))
    world.start()
    world.until("11:00")
    delivery, gate = delivery_of(world.publisher.queue.pop()), world.worker._gate
    gate.exchange(wanted=[(delivery, True)])
    gate.exchange([(delivery, Ending("expired", world.clock.now()))])
    world.worker.error = lambda message: "Boom" * (message.key == "y")
    world.worker.work()
    world.until("11:02")
    gaps = {gap.key: gap.reason for gap in world.schedule.gaps("a")}
    assert sorted(gaps.values()) == ["expired", "failed"]
    world.worker.error = lambda message: None
    world.schedule.rerun("a", moment("11:00"))
    world.worker.work()
    world.until("11:03")
    assert "".join(message.key for message in world.worker.executed) == "xyyz"
    assert not world.schedule.gaps("a")


def test_a_rerun_that_the_broker_refused_can_be_asked_for_again(world):
    world.declare("a", every("1 hour", for_each=lambda run: [(key, []) for key in "xy"]))
    world.start()
    world.worker.error = lambda message: "Boom" * (message.key == "y")
    world.until("11:05")
    world.worker.work()
    world.until("11:10")
    world.publisher.error = SendError("refused", "full")
    with pytest.raises(NotSent, match="full"):
        world.schedule.rerun("a", moment("11:00"))
    world.publisher.error = None
    assert world.schedule.rerun("a", moment("11:00")).detail == "1 messages"


def test_a_one_off_that_failed_can_be_rerun_and_is_then_deleted(world):
    world.schedule.add("a", "t", at(moment("09:00")))
    world.start()
    world.worker.error = lambda message: "Boom" * (len(world.worker.executed) == 1)
    world.worker.work()
    world.until("10:05")
    world.schedule.rerun("a", moment("09:00"))
    assert executed(world) == ["09:00", "09:00"]
    world.until("10:10")
    assert world.schedule.counts().stored == 0


def test_a_dry_run_counts_without_sending(world):
    world.declare("a", every("1 second"))
    assert world.schedule.backfill("a", "2025-01-01", "2025-12-31", dry_run=True).runs == 31_536_000
    assert world.publisher.messages == []


def test_a_date_as_the_end_of_a_range_is_its_whole_day(world):
    world.declare("a", every("1 hour"))
    schedule = world.schedule
    assert schedule.backfill("a", "2026-03-01", "2026-03-01").sent == 24
    assert schedule.backfill("a", "2026-03-02", "2026-03-02").last <= schedule.now()
    assert len(schedule.upcoming(99, at="2026-03-04 20:30", until="2026-03-04")) == 3
    with pytest.raises(InvalidSchedule, match="in the future"):
        schedule.backfill("a", "2026-03-02", "2026-03-03")


def test_a_backfill_honours_when_and_for_each(world):
    def is_even(run):
        return run.scheduled_at.hour % 2 == 0

    world.declare("a", every("1 hour", when=is_even, for_each=lambda run: [("x", 1), ("y", 2)]))
    steps = []
    result = world.schedule.backfill("a", moment("07:00"), progress=steps.append)
    assert (result.sent, result.vetoed, sum(steps)) == (2, 2, 4)
    assert world.sent("a") == ["08:00", "08:00", "10:00", "10:00"]


@pytest.mark.parametrize("policy", ["skip", "wait"])
def test_a_backfill_sends_each_run_when_the_one_before_has_finished(world, policy):
    world.declare("a", every("1 hour", overlap=policy))
    sent_at_each_wait = []

    def sleep(seconds):
        sent_at_each_wait.append(len(world.publisher.messages))
        world.worker.work()

    world.schedule.backfill("a", moment("08:00"), sleep=sleep)
    assert sent_at_each_wait == [1, 2]
    assert world.sent("a") == ["08:00", "09:00", "10:00"]


def test_a_backfill_that_is_cut_short_records_how_far_it_got(world):
    def break_the_broker(runs):
        world.publisher.error = SendError("outage", "gone")

    world.declare("a", every("1 minute"))
    with pytest.raises(BrokerUnavailable, match="for 2026-03-01 08:20"):
        world.schedule.backfill("a", "2026-03-01", progress=break_the_broker)
    assert world.schedule.history("a")[0].last == moment("2026-03-01 08:19")
    assert world.schedule.backfill("a", "2026-03-01", dry_run=True).already_sent == 500


@pytest.mark.parametrize(
    ("start", "until", "cause"),
    [
        ("2026-03-01", "2026-03-03", "in the future"),
        ("2026-03-03", None, "in the future"),
        ("2026-03-02", "2026-03-01", "before it starts"),
        ("03/01/2026", None, "03/01/2026"),
    ],
)
def test_a_range_that_makes_no_sense_is_refused(world, start, until, cause):
    world.declare("a", every("1 hour"))
    with pytest.raises(InvalidSchedule, match=cause):
        world.schedule.backfill("a", start, until)

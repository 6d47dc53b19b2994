import pytest

from anchorbeat import InvalidSchedule, every
from anchorbeat.errors import BrokerUnavailable, NotSent
from anchorbeat.model.message import SendError
from anchorbeat.repository import overlap
from tests.control.world import moment
from tests.engine.rig import repository_of


def ids(world):
    return [outgoing.task_id("shop") for outgoing in world.publisher.messages]


def finish(world, name):
    """Do what a worker does when the entry's task ends."""
    key = overlap.flight_key(name, None)
    overlap.update(
        repository_of(world.store), [key], lambda _, flight, now: flight.closed([0], now)
    )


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
    finish(world, "skip")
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


def test_a_backfill_has_the_ids_of_the_planned_runs_unless_again(world):
    world.declare("a", every("1 hour"))
    world.start()
    world.until("12:30")
    result = world.schedule.backfill("a", "2026-03-02 10:00", "2026-03-02 12:00")
    assert (result.runs, result.sent, result.first) == (3, 3, moment("10:00"))
    assert ids(world)[3:] == ids(world)[:2]
    world.schedule.backfill("a", moment("10:00"), again=True)
    assert len(set(ids(world))) == 6
    assert [(o.kind, o.runs) for o in world.schedule.history("a")[:2]] == [("backfill", 3)] * 2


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
        finish(world, "a")

    world.schedule.backfill("a", moment("08:00"), sleep=sleep)
    assert sent_at_each_wait == [1, 2]
    assert world.sent("a") == ["08:00", "09:00", "10:00"]


def test_a_backfill_that_is_cut_short_records_how_far_it_got(world):
    def break_the_broker(runs):
        world.publisher.error = SendError("outage", "gone")

    world.declare("a", every("1 minute"))
    with pytest.raises(BrokerUnavailable, match="for 2026-03-01 08:20"):
        world.schedule.backfill("a", "2026-03-01", progress=break_the_broker)
    [outcome] = world.schedule.history("a")
    assert (outcome.runs, outcome.last) == (500, moment("2026-03-01 08:19"))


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

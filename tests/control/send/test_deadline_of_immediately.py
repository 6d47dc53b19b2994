"""The extra run of `immediately` is held to its entry's deadline, like any other."""

import pytest

from anchorbeat import cron, every
from anchorbeat.triggers.instants import MINUTE, to_instant
from tests.beat.rig import Rig, clock_times, with_policy

PLAIN, WATCHED = cron("0 0 * * *"), cron("0 0 * * *", deadline="10 minutes")
IMMEDIATE = cron("0 0 * * *", immediately=True)
BOTH = cron("0 0 * * *", deadline="10 minutes", immediately=True)


@pytest.fixture(params=["in code", "stored"])
def deploy(request, world):
    def deploy(recurrence):
        if request.param == "stored":
            world.schedule.add("a", world.report, recurrence)
        else:
            world.declare("a", recurrence)
        world.start()

    return deploy


def health_at(world, time):
    world.until(time)
    return world.schedule.get("a").health


@pytest.mark.parametrize("fate", ["never starts", "fails"])
def test_it_is_overdue_until_a_later_run_succeeds(world, deploy, fate):
    deploy(BOTH)
    if fate == "fails":
        world.worker.error = lambda message: "Error"
        world.worker.work()
    assert health_at(world, "10:10") != "overdue"
    world.start()
    assert health_at(world, "10:11") == "overdue"
    world.publisher.queue.clear()
    world.worker.error = lambda message: None
    world.until("2026-03-03 00:00:10", step=3600)
    world.worker.work()
    assert health_at(world, "2026-03-03 00:01") == "ok"


def test_it_is_still_waited_for_when_later_runs_have_been_sent(world, deploy):
    deploy(cron("*/4 * * * *", deadline="10 minutes", immediately=True))
    assert health_at(world, "10:10") != "overdue"
    assert health_at(world, "10:11") == "overdue" and len(world.sent("a")) == 3


def test_it_is_not_overdue_once_it_has_succeeded(world, deploy):
    deploy(BOTH)
    world.worker.work()
    assert health_at(world, "10:30") == "ok"


def test_it_is_overdue_while_no_beat_runs_and_after_one_has_sent_it(world):
    world.schedule.add("a", world.report, BOTH)
    assert health_at(world, "10:10") == "unknown"
    assert health_at(world, "10:11") == "overdue"
    world.start()
    assert (health_at(world, "10:12"), world.sent("a")) == ("overdue", ["10:00"])


@pytest.mark.parametrize("before", [PLAIN, WATCHED])
def test_an_edit_that_adds_immediately_adds_no_run_to_wait_for(world, deploy, before):
    deploy(before)
    world.until("10:02")
    deploy(BOTH)
    assert (health_at(world, "10:30"), world.sent("a")) == ("unknown", [])


def test_it_is_not_held_to_a_deadline_that_a_later_deploy_brings(world):
    for recurrence in IMMEDIATE, BOTH:
        world.declare("a", recurrence)
        world.start()
        assert health_at(world, "10:30" if recurrence is IMMEDIATE else "11:00") == "unknown"


@pytest.mark.parametrize("is_seen_by_a_standby", [False, True])
def test_it_is_signalled_once_and_the_next_run_after_it(is_seen_by_a_standby):
    rig = Rig("09:29")
    rig.worker.error = lambda message: "Error"
    rig.signals.is_on, rig.stride = True, MINUTE
    leader = rig.start({"other": every("day")})
    rig.run_until("09:30")
    if not is_seen_by_a_standby:
        rig.stop(leader)
    rig.start({"job": with_policy(every("hour"), immediately=True, deadline=10 * MINUTE)})
    rig.run_until("09:32")
    if is_seen_by_a_standby:
        rig.stop(leader)
    rig.run_until("10:30")
    runs = (each["run"] for each in rig.signals.of("run_overdue"))
    assert clock_times(to_instant(run.scheduled_at) for run in runs) == ["09:30", "10:00"]

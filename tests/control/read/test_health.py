import pytest

from anchorbeat import every
from anchorbeat.beat.replica import Replica
from anchorbeat.control.read import health
from anchorbeat.model.message import SendError
from anchorbeat.runs.gate import Gate
from anchorbeat.service.runtime import engine_context
from anchorbeat.triggers.instants import HOUR
from tests.control.world import moment


def test_a_leader_and_a_standby_until_they_fall_silent(world):
    assert "No scheduler leads schedule 'default'" in world.schedule.status().problems[0]
    world.start()
    standby = world.replica()
    status = world.schedule.status()
    [default] = status.schedules
    assert status.healthy
    assert (default.leader.name, default.lag) == (world.beat.name, 0)
    assert [replica.name for replica in default.standbys] == [standby.name]
    world.sleep(6)
    [default] = world.schedule.status().schedules
    assert (default.leader, default.standbys, default.lag) == (None, (), 6)


def test_lag_alone_serves_a_one_shot_tick(world):
    assert not world.schedule.status(needs_leader=False).healthy
    world.start()
    world.stop()
    world.until("10:02:30")
    assert world.schedule.status(needs_leader=False, max_lag=120).healthy
    [problem] = world.schedule.status(needs_leader=False, max_lag=119).problems
    assert "is 120 s behind" in problem


def test_a_backlog_is_lag_unless_it_is_paused(world):
    world.declare("a", every("10 minutes"))
    world.start()
    world.publisher.error = SendError("refused", "queue is full")
    world.until("10:25")
    [default] = world.schedule.status().schedules
    assert (default.entries_behind, default.runs_owed, default.lag) == (1, 2, 900)
    world.schedule.pause("a")
    assert world.schedule.status().healthy


def test_waiting_for_a_long_task_is_backlog_but_not_lag(world):
    world.declare("a", every("1 minute", overlap="wait"))
    world.start()
    world.until("10:05:30")
    status = world.schedule.status()
    assert status.healthy
    assert status.schedules[0].runs_owed == 4


def test_it_says_why_it_is_quiet_after_the_clock_stepped_back(world):
    world.start()
    world.until("11:00")
    world.clock.wall -= HOUR
    for _ in range(3):
        world.sleep(1)
        world.beat.tick()
    [trouble] = world.schedule.status().schedules[0].leader.troubles
    assert "The clock is behind" in trouble


def test_a_named_schedule_needs_a_leader_only_while_it_has_entries(world):
    world.start()
    world.schedule.add("a", "t", every(60, schedule="reports"))
    [problem] = world.schedule.status().problems
    assert "No scheduler leads schedule 'reports'" in problem
    world.until("10:01")
    assert world.schedule.status().healthy
    world.worker.work()
    world.schedule.remove("a")
    world.until("10:04")
    assert [each.name for each in world.schedule.status().schedules] == ["default"]


def test_a_huge_backlog_is_counted_exactly(world):
    world.schedule.add_many((f"e{n}", world.report, every("10 minutes")) for n in range(1200))
    world.start()
    world.publisher.error = SendError("refused", "full")
    world.until("10:25", step=600)
    [default] = world.schedule.status().schedules
    assert (default.entries_behind, default.runs_owed) == (1200, 2400)


def troubled(schedule, health):
    """Return the entries by the list, having checked that the counts and the status agree."""
    names, status = [entry.name for entry in schedule.list(health=health)], schedule.status()
    assert getattr(schedule.counts(), health) == getattr(status, health) == len(names)
    assert list(getattr(status, f"{health}_names")) == names
    return names


@pytest.mark.parametrize("overlap", ["allow", "wait"])
def test_an_entry_is_not_ok_while_no_beat_sends_what_it_owes(world, overlap):
    for name in ("owes", "paused", "held"):
        world.schedule.add(name, "t", every("1 hour", overlap=overlap))
    world.start()
    world.until("11:00")
    world.worker.work()
    world.schedule.pause("paused")
    world.schedule.hold("held")
    world.stop()
    world.until("12:04")
    assert world.schedule.get("owes").health == "ok"
    world.until("12:06")
    assert [each.name for each in world.schedule.list(health="unknown")] == ["owes"]
    assert [each.name for each in world.schedule.list(health="ok")] == ["held", "paused"]
    world.start()
    world.worker.work()
    assert world.schedule.get("owes").health == "ok"


def test_an_entry_whose_runs_wait_for_a_long_one_stays_ok(world):
    world.schedule.add("job", "t", every("1 hour", overlap="wait"))
    world.start()
    world.until("11:00")
    world.worker.work()
    world.worker.is_behind = True
    world.until("13:10", step=600)
    assert world.sent("job") == ["11:00", "12:00"] and world.schedule.get("job").health == "ok"


@pytest.mark.parametrize("is_caught_up", [True, False])
def test_failing_follows_the_latest_run_whether_or_not_beat_has_seen_it_end(world, is_caught_up):
    def run(time, fails):
        world.worker.error = lambda message: "Oops" if message.name == fails else None
        world.until(time)
        world.worker.work()
        if is_caught_up:
            world.beat.run_once(world.sleep)

    world.declare("a", every("1 hour"))
    world.schedule.add("b", "t", every("1 hour"))
    world.start()
    assert world.schedule.get("a").health == "unknown"
    run("11:00", fails="a")
    assert troubled(world.schedule, "failing") == ["a"]
    run("12:00", fails="b")
    assert troubled(world.schedule, "failing") == ["b"]
    [ok] = world.schedule.list(health="ok")
    assert (ok.name, ok.last_success_at) == ("a", moment("12:00"))
    assert [each.state for each in ok.recent] == ["succeeded", "failed"]
    assert world.schedule.status().healthy


@pytest.mark.parametrize("beat", ["running", "stopped", "never started"])
def test_an_overdue_entry_fails_the_status_until_a_run_succeeds(world, beat):
    world.schedule.add("a", "t", every("1 hour", deadline="10 minutes"))
    if beat != "never started":
        world.start()
    if beat == "stopped":
        world.stop()
    world.until("11:09:59")
    assert troubled(world.schedule, "overdue") == []
    world.until("11:10")
    assert troubled(world.schedule, "overdue") == ["a"]
    assert "1 entry is overdue: 'a'." in world.schedule.status().problems
    world.start()
    world.worker.work()
    assert troubled(world.schedule, "overdue") == []


def test_more_entries_in_trouble_than_are_checked_are_all_counted(world, monkeypatch):
    monkeypatch.setattr(health, "_MOST_CHECKED", 5)
    world.schedule.add_many((f"e{n}", "t", every("1 hour", deadline=60)) for n in range(12))
    world.worker.error = lambda message: "Oops"
    world.start()
    world.until("11:00")
    world.worker.work()
    for _ in range(2):
        assert world.schedule.counts().failing == 12
        world.until("11:02")
    assert world.schedule.counts().overdue == 12
    assert "and 7 more" in world.schedule.status().problems[0]


def test_a_pause_whose_entry_has_left_the_code_is_named_and_not_counted(world):
    world.declare("a", every("1 hour"))
    world.start()
    world.schedule.pause("a", "why")
    world.app.conf.beat_schedule = {}
    world.start()
    assert world.schedule.status().pauses_without_entry["a"].note == "why"
    assert world.schedule.counts().paused == 0


def test_workers_that_cannot_reach_the_store_are_named(world):
    world.start()
    Gate(world.repository, "well@host", world.clock).heartbeat(["celery"], ["lost@host"])
    assert world.schedule.status().cut_off_workers == ("lost@host",)
    world.sleep(60)
    assert world.schedule.status().cut_off_workers == ()


def test_another_broker_than_the_leaders_or_the_last_leaders_fails(world):
    context = engine_context(world.app, world.repository, world.publisher, clock=world.clock)
    context.broker = ("redis://staging",)
    world.beat = Replica(context)
    world.beat.run_once(world.sleep)
    world.app.conf.broker_url = "redis://:secret@live:6379/0"
    for _ in range(2):
        [problem] = world.schedule.status(needs_leader=False).problems
        assert "to redis://staging, but this app has the broker redis://live," in problem
        world.stop()
    world.app.conf.broker_url = "redis://staging:6379"
    assert world.schedule.status(needs_leader=False).healthy

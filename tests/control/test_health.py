from anchorbeat import every
from anchorbeat.model.message import SendError
from anchorbeat.triggers.instants import HOUR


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
    world.schedule.remove("a")
    world.start()
    assert [each.name for each in world.schedule.status().schedules] == ["default"]


def test_a_huge_backlog_is_sampled(world):
    world.schedule.add_many((f"e{n}", world.report, every("10 minutes")) for n in range(1200))
    world.start()
    world.publisher.error = SendError("refused", "full")
    world.until("10:25", step=600)
    [default] = world.schedule.status().schedules
    assert (default.entries_behind, default.runs_owed, default.is_sampled) == (1200, 2200, True)

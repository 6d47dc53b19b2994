"""A deploy that changes an entry loses no owed run, and leaves no hole between periods."""

from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from anchorbeat import Schedule, cron, every
from anchorbeat.beat.working_set import PAGE
from anchorbeat.declare.stored import load_entry
from anchorbeat.model.pause import in_force
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND
from tests.beat.rig import Crash, Rig, clock_times, events, instant, instants, with_policy
from tests.control.world import new_app

TOKYO, LOS_ANGELES = (cron("0 0 1 * *", tz=tz) for tz in ("Asia/Tokyo", "America/Los_Angeles"))
NIGHTLY = cron("0 2 * * *")
RENAMED = {"new": with_policy(NIGHTLY, renamed_from="old")}


def periods(rig):
    return [(message.previous, message.planned) for message in rig.worker.executed]


@pytest.mark.parametrize(
    ("first", "second", "at", "runs"),
    [
        (cron("0 0 15 * *"), cron("0 0 1 * *"), "02-20", ["02-15", "03-01", "04-01"]),
        (TOKYO, LOS_ANGELES, "03-01", ["02-28 15:00", "03-01 08:00", "04-01 07:00"]),
        (LOS_ANGELES, TOKYO, "03-01", ["03-31 15:00"]),
    ],
)
def test_billing_periods_tile_through_an_edit(first, second, at, runs):
    rig = Rig("2026-02-10")
    rig.start({"bill": first})
    for code, time in ({"bill": first}, at), ({"bill": second}, at), ({"bill": second}, "04-02"):
        rig.restart(code, at=f"2026-{time}")
    assert rig.executed("bill") == [instant(f"2026-{run}") for run in runs]
    assert all(earlier[1] == later[0] for earlier, later in pairwise(periods(rig)))


def test_an_edit_keeps_the_owed_runs_that_both_triggers_plan_and_covers_the_rest():
    rig = Rig("09:55")
    rig.start({"job": every("10 minutes")})
    rig.run_until("10:01")
    rig.restart({"job": every("20 minutes")}, at="10:35")
    rig.run_until("10:40")
    assert periods(rig)[1:] == list(pairwise(instants("10:00", "10:20", "10:40")))
    assert rig.skips("job") == [("edited", *instants("10:10", "10:30"), 2)]


def test_an_edit_does_not_drop_a_run_that_left_just_before_its_leader_died():
    def die(message):
        rig.broker.after_each = lambda message: None
        raise Crash

    rig = Rig("09:55")
    rig.start({"job": cron("0 * * * *")})
    rig.broker.after_each = die
    rig.run_until("10:01")
    rig.start({"job": cron("20 * * * *")})
    rig.run_until("10:20")
    assert periods(rig) == list(pairwise(instants("09:00", "10:00", "10:20")))
    assert not rig.skips("job")


def test_the_first_period_reaches_back_over_a_run_that_an_edit_dropped():
    rig = Rig("09:30")
    rig.start({"job": cron("0 * * * *")})
    rig.restart({"job": cron("20 * * * *")}, at="10:30")
    rig.run_until("11:20")
    assert periods(rig) == [tuple(instants("09:00", "11:20"))]


def test_a_run_that_is_sent_again_after_an_edit_keeps_its_period():
    rig = Rig("09:55")
    rig.start({"job": cron("0 * * * *")})
    rig.run_until("10:10")
    rig.restart({"job": cron("20 * * * *")})
    rig.worker.is_away = True
    rig.run_until("10:20:01")
    rig.broker.queue.clear()
    rig.worker.is_away = False
    rig.run_until("10:22")
    assert periods(rig)[1:] == [tuple(instants("10:00", "10:20"))]


def test_a_deploy_that_changes_only_the_jitter_keeps_the_run():
    rig = Rig("01:59")
    rig.start({"job": NIGHTLY})
    rig.restart({"job": cron("0 2 * * *", jitter=30)}, at="02:02")
    assert rig.executed("job") == instants("02:00")


def test_a_renamed_entry_keeps_its_owed_run_its_history_and_its_last_success():
    rig = Rig("2026-03-01 01:59")
    rig.start({"old": NIGHTLY})
    rig.run_until("01:59")
    rig.restart(RENAMED, at="02:02")
    rig.restart(RENAMED, at="02:03")
    first, second = rig.worker.executed
    assert (second.name, second.planned) == ("new", instant("02:00"))
    assert second.previous == rig.worker.last_success[second] == first.planned
    assert [run.state for run in rig.history("new")] == ["succeeded"] * 2
    assert rig.history("new")[0].task_id == first.task_id


def test_a_renamed_entry_keeps_its_pause():
    rig = Rig("01:59")
    rig.start({"old": NIGHTLY})
    rig.operator.pause("old")
    rig.restart(RENAMED, at="02:02")
    assert in_force(rig.operator.pauses("new"), rig.clock.now()) and not rig.broker.sent


def test_a_rename_that_is_rolled_back_and_deployed_again_loses_and_repeats_nothing():
    rig, hourly = Rig("09:30"), every("hour")
    old, new = {"old": hourly}, {"new": with_policy(hourly, renamed_from="old")}
    rig.start(old)
    for code, time in (new, "10:30"), (old, "11:30"), (old, "12:30"), (new, "13:30"):
        rig.restart(code, at=time)
        rig.run_until(f"{time}:10")
    assert [m.name for m in rig.worker.executed] == ["new", "old", "old", "new"]
    assert periods(rig) == list(pairwise(instants("09:00", "10:00", "11:00", "12:00", "13:00")))
    assert [outcome.kind for outcome in rig.history("new")] == ["sent"] * 4


def test_a_rename_leaves_the_turn_with_a_run_that_came_late_and_still_runs():
    rig, hourly = Rig("09:30"), every("hour", overlap="wait")
    old, new = {"old": hourly}, {"new": with_policy(hourly, renamed_from="old")}
    rig.start(old)
    rig.run_until("09:59:59")
    rig.worker.is_behind = True
    rig.run_until("10:00:01")
    late, rig.worker.is_behind = rig.broker.queue.pop(), False
    rig.inspector.strangers.add("other@host")  # So it is given up, and not sent again.
    rig.stride = rig.least_retry_wait = 10 * SECOND
    rig.restart(new, at="11:00")
    rig.run_until("11:15")
    rig.restart(old)
    rig.worker.duration = lambda message: 2 * HOUR
    rig.broker.queue.append(late)
    rig.run_until("11:16")
    rig.restart(new)
    rig.run_until("12:30")
    assert list(rig.worker.running) == [late]


def test_the_row_of_an_earlier_name_expires_although_a_change_has_named_it_since():
    rig = Rig("09:59")
    rig.start({"old": every("1 day")})
    rig.restart({"new": with_policy(every("1 day"), renamed_from="old")})
    rig.operator.pause("old")
    rig.run_until("2026-03-11 00:00")
    assert rig.rows()["progress"].keys() == {"new"}


def test_a_rename_that_is_not_declared_is_pointed_out(caplog):
    rig = Rig("01:59")
    rig.start({"old": NIGHTLY})
    rig.restart({"new": NIGHTLY}, at="02:02")
    [line] = events(caplog, "renamed")
    assert "'old'" in line.getMessage() and "'new'" in line.getMessage()


def test_immediately_gives_one_extra_run_and_none_on_a_restart_or_an_edit():
    rig, code = Rig("09:30"), {"job": with_policy(every("hour"), immediately=True)}
    rig.start(code)
    rig.restart(code, at="09:40")
    rig.run_until("10:10")
    rig.restart({"job": with_policy(every("30 minutes"), immediately=True)})
    rig.run_until("10:30")
    assert clock_times(rig.executed("job")) == ["09:30", "10:00", "10:30"]


def test_a_new_zone_for_the_app_moves_the_runs_of_stored_entries():
    def start_in(zone):
        def read(name, text):
            return load_entry(name, text, ZoneInfo(zone))

        return rig.start({}, zones=zone, read_entry=read)

    rig = Rig("01:00")
    rig.operator.add("local", cron("0 9 * * *"))
    rig.operator.add("fixed", cron("0 9 * * *", tz="UTC"))
    rig.stop(start_in("UTC"))
    start_in("Europe/Paris")
    rig.run_until("10:00")
    sent = [(message.name, message.sent_at) for message in rig.broker.sent]
    assert sent == [("local", instant("08:00")), ("fixed", instant("09:00"))]


def test_a_flood_of_edits_does_not_keep_the_leader_from_sending():
    rig = Rig("10:00")
    replica = rig.start({"job": every(1)})
    for number in range(PAGE):
        rig.operator.add(str(number), every("1 day"))
    for _ in range(5):
        rig.clock.advance(SECOND)
        replica.tick()
    assert [m.sent_at - m.planned for m in rig.broker.sent] == [0] * 5 and rig.rows()["inbox"]
    rig.clock.advance(MINUTE)
    rig.settle()
    assert "inbox" not in rig.rows()
    assert list(replica.electors["default"].dispatcher.entries.loaded) == ["job"]


def test_cancelling_a_renamed_entry_reaches_a_run_that_was_sent_under_its_earlier_name():
    rig = Rig("01:59")
    rig.worker.is_behind = True
    rig.start({"old": NIGHTLY})
    rig.run_until("02:01")
    rig.restart(RENAMED)
    rig.run_until("02:05")
    assert Schedule(new_app(), store=rig.store, clock=rig.clock).cancel("new").sent == 1
    rig.worker.is_behind = False
    rig.run_until("02:06")
    assert not rig.worker.executed and rig.states("new") == ["revoked"]


def test_a_run_that_is_sent_again_from_behind_a_backlog_keeps_its_period_after_an_edit():
    rig = Rig("09:59:30")
    rig.start({"job": every("minute")})
    rig.run_until("10:01:30")
    rig.worker.concurrency, rig.stride = 0, 10 * SECOND
    rig.run_until("11:10:30")
    rig.restart({"job": every("2 minutes")})
    rig.worker.kill()
    rig.worker.concurrency = 100
    rig.run_until("11:11:30")
    assert tuple(instants("10:01", "10:02")) in periods(rig)

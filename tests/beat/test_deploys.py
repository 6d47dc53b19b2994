"""Replicas whose code differs: rolling deploys, named schedules, and two apps by mistake."""

import logging

import pytest

from anchorbeat import cron, every
from anchorbeat.model.message import SendError
from anchorbeat.store.tables import PROGRESS
from tests.beat.rig import Rig, clock_times, events, instants, leads

OFTEN = every("5 minutes")
OLD = {"kept": OFTEN}
NEW = {"kept": OFTEN, "added": OFTEN}


def test_an_entry_that_only_a_standby_has_is_caught_up_when_that_one_leads(caplog):
    rig = Rig("09:58")
    old = rig.start(OLD)
    rig.run_until("10:02")
    new = rig.start(NEW)
    rig.run_until("10:11")
    line = events(caplog, "trouble")[0]
    assert line.levelno == logging.WARNING and "'added'" in line.getMessage()
    rig.stop(old)
    rig.run_until("10:15")
    assert clock_times(rig.sent("added")) == ["10:05", "10:10", "10:15"]
    assert clock_times(rig.sent("kept")) == ["10:00", "10:05", "10:10", "10:15"]
    assert not new.context.alerts.current


def test_an_entry_is_caught_up_after_an_older_version_has_led_for_a_while():
    rig = Rig("09:58")
    rig.broker.setbacks["added"] = SendError("refused")
    rig.start(NEW)
    rig.run_until("10:02")
    rig.restart(OLD)
    rig.broker.setbacks.clear()
    rig.run_until("10:07")
    rig.restart(OLD)
    rig.restart(NEW, at="10:12")
    assert clock_times(rig.sent("added")) == ["10:00", "10:05", "10:10"]


def test_an_entry_that_returns_after_over_an_hour_skips_what_it_missed():
    rig = Rig("09:58")
    rig.start(NEW)
    rig.restart(OLD)
    rig.restart(NEW, at="11:02")
    rig.run_until("11:05")
    assert rig.sent("added") == instants("11:05")
    assert rig.skips("added") == [("absent", *instants("10:00", "11:00"), 13)]
    assert rig.broker.sent[-1].previous == instants("11:00")[0]


def test_an_entry_that_stays_away_for_35_days_leaves_nothing_behind():
    rig = Rig("09:58")
    rig.broker.setbacks["added"] = SendError("refused")
    rig.start(NEW)
    rig.run_until("10:01")
    rig.restart(OLD)
    rig.restart({}, at="2026-04-06 10:00")
    rig.run_until("2026-04-06 10:00:30")
    assert rig.history("added")
    rig.restart({}, at="2026-04-06 10:02")
    rig.run_until("2026-04-06 10:03")
    assert not [key for rows in rig.rows().values() for key in rows if "added" in key]


def test_runs_that_only_the_old_trigger_planned_are_dropped_on_the_record():
    rig = Rig("09:58")
    rig.start({"job": OFTEN})
    rig.restart({"job": cron("1-4,31 * * * *")}, at="10:30:30")
    rig.run_until("10:31")
    assert [outcome.kind for outcome in rig.history("job")] == ["edited", "sent"]
    assert rig.sent("job") == instants("10:31")


def test_new_arguments_are_no_reason_to_drop_a_run():
    rig = Rig("09:58")
    rig.start({"job": every("hour", args=[1])})
    rig.restart({"job": every("hour", args=[2])}, at="10:30")
    assert [message.args for message in rig.broker.sent] == [(2,)]


def test_named_schedules_are_led_apart():
    rig, code = Rig("09:58"), {"a": OFTEN, "b": every("5 minutes", schedule="reports")}
    first, second = rig.start(code, ["default"]), rig.start(code, ["reports"])
    rig.run_until("10:01")
    assert leads(first) and leads(second)
    rig.stop(second)
    rig.run_until("10:11")
    assert rig.sent("b") == instants("10:00")
    rig.start(code, ["reports"])
    assert rig.sent("a") == rig.sent("b") == instants("10:00", "10:05", "10:10")


@pytest.mark.parametrize("route", [("default", "reports"), ("reports", "default")])
def test_an_entry_that_moves_takes_what_it_is_owed_with_it(route):
    def code(schedule):
        stays = {name: every("5 minutes", schedule=name) for name in route}
        return {**stays, "job": every("5 minutes", schedule=schedule)}

    rig = Rig("09:58")
    rig.start(code(route[0]))
    rig.run_until("10:01")
    rig.broker.setbacks["job"] = SendError("refused")
    rig.run_until("10:06")
    rig.broker.setbacks.clear()
    rig.restart(code(route[1]), at="10:12")
    rig.restart(code(route[0]), at="10:17")
    rig.run_until("10:20")
    assert clock_times(rig.sent("job")) == ["10:00", "10:05", "10:10", "10:15", "10:20"]


def test_an_entry_that_two_leaders_declare_in_the_middle_of_a_move_executes_once():
    rig = Rig("09:58")
    rig.start({"job": OFTEN}, ["default"])
    rig.start({"job": every("5 minutes", schedule="reports")}, ["reports"])
    rig.run_until("10:01")
    assert rig.executed("job") == instants("10:00")


@pytest.mark.parametrize("owes_a_run", [False, True])
def test_the_checkpoints_of_an_old_leader_do_not_move_an_entry_back(owes_a_run):
    """In a rolling deploy, the leader of the old schedule goes on with code that has the entry."""
    rig, on_reports = Rig("09:58"), every("5 minutes", schedule="reports")
    rig.broker.setbacks["job"] = SendError("refused") if owes_a_run else None
    old = rig.start({"job": on_reports, "stays": on_reports}, ["reports"])
    rig.run_until("10:01")
    rig.start({"job": OFTEN, "stays": on_reports}, ["default"])
    rig.broker.setbacks.clear()
    for time in ("10:02", "10:05", "10:10"):
        rig.run_until(time)
        assert leads(old) and rig.repository.get(PROGRESS, "job").schedule == "default"
    assert rig.sent("stays") == instants("10:00", "10:05", "10:10")
    rig.stop(old)
    rig.run_until("10:15")
    assert clock_times(rig.executed("job")) == ["10:00", "10:05", "10:10", "10:15"]


def test_a_leader_sends_nothing_of_an_entry_that_has_moved_away_a_moment_before():
    rig = Rig("09:58")
    rig.start({"job": every("5 minutes", schedule="reports")}, ["reports"])
    rig.run_until("09:59:59.900")
    rig.start({"job": every("1 hour", start="00:30")}, ["default"])
    rig.run_until("10:00:10")
    assert rig.sent("job") == []


def test_a_leader_that_wakes_from_a_stall_sends_nothing_of_an_entry_that_has_moved_away():
    rig = Rig("09:58")
    old = rig.start({"job": every("5 minutes", schedule="reports")}, ["reports"])
    rig.run_until("09:59:50")
    rig.replicas.remove(old)  # It stalls. No other replica wants its lease.
    rig.start({"job": every("1 hour", start="00:30")}, ["default"])
    rig.run_until("10:00:10")
    old.tick()
    assert rig.sent("job") == []

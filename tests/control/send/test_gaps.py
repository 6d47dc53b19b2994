"""What was done is remembered: gaps, repair, and what a backfill leaves out."""

import asyncio
from datetime import UTC, datetime

import pytest

from anchorbeat import InvalidSchedule, at, cron, every
from anchorbeat.errors import BrokerUnavailable, NotSent, UnknownEntry
from anchorbeat.model import ledger
from anchorbeat.model.message import SendError
from anchorbeat.model.record import RunKey
from anchorbeat.store.tables import LEDGERS, RUNS
from anchorbeat.testing import Timeline
from anchorbeat.triggers.instants import DAY, MINUTE
from tests.beat.rig import clock_times, instant, instants
from tests.control.world import moment, new_app


def app_with(**entries):
    items = {name: {"task": "shop.report", "schedule": each} for name, each in entries.items()}
    return new_app(beat_schedule=items)


def started(trigger, start="2026-03-01 00:00", **options):
    timeline = Timeline(app_with(job=trigger), start, **options)
    return timeline, timeline.schedule


def on_days(*days):
    return lambda run: run.scheduled_at.day in days


def gaps(schedule, name="job", form="%d", **which):
    return [
        (f"{gap.first:{form}}", f"{gap.last:{form}}", gap.runs, gap.reason)
        + (gap.key,) * bool(gap.key)
        for gap in schedule.gaps(name, **which)
    ]


def sent_by(timeline, call, form="%d"):
    """Return what a call sends, once that has been executed."""
    before = len(timeline.runs())
    call()
    runs = timeline.runs()[before:]
    timeline.run_for("1 second")
    return [f"{run.scheduled_at:{form}}" + (run.key or "") for run in runs]


def tenants(run):
    return [(key, ()) for key in "abc"]


def test_an_entry_that_never_fails_has_no_gaps_and_one_range():
    timeline, schedule = started(every("5 minutes"))
    assert schedule.gaps("job").complete_since is None
    timeline.run_for("10 days")
    found = schedule.gaps("job")
    assert not found and found.complete_since == moment("2026-03-01 00:05")
    assert len(timeline._repository.get(LEDGERS, ("job", "")).done) == 1


def test_a_failure_and_each_pause_are_known_months_later():
    timeline, schedule = started(cron("0 2 * * *"), "2026-07-01")
    timeline.fail("job", when=on_days(9), times=1, error=ValueError("no such file"))
    for start, who in (("2026-07-20", "ann"), ("2026-08-03", "bob")):
        timeline.run_until(start)
        schedule.pause("job", f"{who}'s audit", by=who)
        timeline.run_for("3 days")
        schedule.resume("job")
    timeline.run_until("2026-10-15")
    assert "failed" not in {each.state for each in schedule.history("job")}
    failed, first, second = found = schedule.gaps("job")
    assert (failed.first, failed.detail) == (moment("2026-07-09 02:00"), "ValueError: no such file")
    assert (first.reason, first.runs, first.note, first.by) == ("paused", 3, "ann's audit", "ann")
    assert (second.first, second.by) == (moment("2026-08-04 02:00"), "bob")
    assert (found.runs, found.repairable) == (7, 1)
    assert gaps(schedule, start="2026-07-22", until="2026-08-04") == [
        ("22", "23", 2, "paused"),
        ("04", "04", 1, "paused"),
    ]
    assert asyncio.run(schedule.agaps("job")).to_json() == found.to_json()


def test_repair_sends_each_run_once_with_its_own_period():
    timeline, schedule = started(cron("0 2 * * *"))
    timeline.fail("job", when=on_days(2, 3, 4, 7))
    timeline.run_until("2026-03-08")
    schedule.pause("job")
    timeline.run_until("2026-03-10")
    assert gaps(schedule) == [
        ("02", "04", 3, "failed"),
        ("07", "07", 1, "failed"),
        ("09", "10", 2, "paused"),
    ]
    plan = asyncio.run(schedule.arepair("job", dry_run=True))
    assert (plan.runs, plan.sent, plan.first.day, plan.last.day) == (4, 4, 2, 7)

    timeline.fail("job", when=on_days(3))
    assert schedule.repair("job", until="2026-03-04").sent == 3
    timeline.run_for("1 second")
    repaired = timeline.runs()[-3:]
    assert [run.previous_at.day for run in repaired] == [1, 2, 3]
    assert [run.last_success_at.day for run in repaired] == [1, 2, 2]
    timeline.fail("job", times=0)
    assert sent_by(timeline, lambda: schedule.repair("job")) == ["03", "07"]
    assert gaps(schedule) == [("09", "10", 2, "paused")]
    assert sent_by(timeline, lambda: schedule.backfill("job", "2026-03-01")) == ["09", "10"]
    assert not schedule.gaps("job")


def test_gaps_outlive_an_edit_of_the_trigger():
    timeline, schedule = started(cron("0 2 * * 1-5"), "2026-03-04")
    timeline.fail("job", when=on_days(5, 6, 9, 10, 11))
    timeline.run_until("2026-03-10")
    timeline.restart(app_with(job=cron("30 7 * * *")))
    timeline.run_until("2026-03-12")
    assert gaps(schedule) == [("05", "10", 4, "failed"), ("11", "11", 1, "failed")]
    timeline.fail("job", times=0)
    schedule = timeline.schedule
    assert sent_by(timeline, lambda: schedule.repair("job"), "%d %H") == [
        *("05 02", "06 02", "09 02", "10 02", "11 07")
    ]
    assert timeline.runs()[-1].previous_at == moment("2026-03-10 02:00")
    assert not schedule.gaps("job")


def test_the_last_success_is_exact_for_a_run_however_old():
    timeline, schedule = started(every("5 minutes"), "2026-03-02 09:00")
    timeline.fail("job", when=lambda run: f"{run.scheduled_at:%H:%M}" == "10:00", times=1)
    timeline.run_until("2026-03-02 18:45")
    schedule.rerun("job", "2026-03-02 10:00")
    schedule.backfill("job", "2026-03-02 09:30", "2026-03-02 09:30", again=True)
    timeline.run_for("1 second")
    assert [f"{run.last_success_at:%H:%M}" for run in timeline.runs()[-2:]] == ["09:55", "09:25"]


def test_a_run_that_is_queued_during_a_rename_sees_the_last_success(world):
    world.declare("old", every("1 hour"))
    world.start()
    world.until("11:00")
    world.worker.work()
    world.until("12:00")
    world.app.conf.beat_schedule = {}
    world.declare("new", every("1 hour", renamed_from="old"))
    world.start()
    world.worker.work()
    world.until("13:00")
    world.worker.work()
    assert list(world.worker.last_success.values()) == [None, *instants("11:00", "12:00")]
    assert not world.schedule.gaps("new")
    assert world.schedule.backfill("new", moment("11:00")).sent == 0


@pytest.mark.parametrize("mend", ["repair", "backfill"])
def test_an_entry_that_misses_a_deploy_keeps_its_past_and_gets_a_gap(mend):
    timeline, _ = started(cron("0 2 * * *"))
    timeline.run_until("2026-03-10 01:30")
    timeline.restart(app_with())
    timeline.run_until("2026-03-10 04:30")
    assert timeline.restart(app_with(job=cron("0 2 * * *"))) == []
    schedule = timeline.schedule
    assert gaps(schedule) == [("10", "10", 1, "absent")]
    assert (schedule.get("job").health, schedule.get("job").failure.reason) == ("failing", "absent")
    assert sent_by(timeline, lambda: getattr(schedule, mend)("job", "2026-03-01")) == ["10"]
    [next_run] = timeline.run_until("2026-03-11")
    assert next_run.previous_at.day == next_run.last_success_at.day == 10
    assert not schedule.gaps("job") and schedule.get("job").health == "ok"


@pytest.mark.parametrize("beat_is_up", [True, False])
def test_an_entry_that_takes_the_name_of_a_removed_one_starts_clean(beat_is_up):
    timeline = Timeline(app_with(), "2026-03-02 09:30", durations={"sync": "10 minutes"})
    schedule, trigger = timeline.schedule, every("1 hour", pause_after=1)
    schedule.add("sync", "shop.report", trigger)
    timeline.run_until("2026-03-02 10:30")
    timeline.fail("sync", times=1)
    timeline.run_until("2026-03-02 11:05")
    schedule.remove("sync")
    if beat_is_up:
        timeline.run_for("1 minute")
    else:
        timeline.down_for("1 minute")
    schedule.add("sync", "shop.ping", trigger)
    entry = schedule.get("sync")
    assert (entry.last_success_at, entry.recent, entry.health) == (None, (), "unknown")
    schedule.run_now("sync")
    timeline.down_for("1 minute")
    assert timeline.runs()[-1].last_success_at is None
    timeline.run_until("2026-03-02 11:30")
    schedule.update("sync", trigger=every("30 minutes"))
    timeline.run_until("2026-03-02 12:20")
    entry = schedule.get("sync")
    assert (entry.state, entry.health, entry.failures) == ("active", "ok", 0)
    assert "failed" not in {each.state for each in schedule.history("sync")}
    assert not schedule.gaps("sync")


def test_each_run_of_a_backfill_has_its_own_signal_and_line(heard):
    timeline, schedule = started(cron("0 2 * * *"), "2026-03-10")
    timeline.run_until("2026-03-12")
    timeline.fail("job", when=on_days(2, 4))
    finished = heard("run_finished")
    assert len(sent_by(timeline, lambda: schedule.backfill("job", "2026-03-01", "2026-03-05"))) == 5
    states = ["succeeded", "failed", "succeeded", "failed", "succeeded"]
    assert [(each["run"].scheduled_at.day, each["state"]) for each in finished] == [
        *enumerate(states, 1)
    ]
    assert [each.last.day for each in schedule.history("job") if each.state == "failed"] == [4, 2]
    plan = schedule.backfill("job", "2026-03-01", dry_run=True)
    assert (plan.runs, plan.sent, plan.already_sent) == (12, 4, 8)
    assert len(sent_by(timeline, lambda: schedule.backfill("job", "2026-03-01"))) == 4


def test_a_long_backfill_pushes_no_other_run_out_of_the_history():
    timeline, schedule = started(cron("0 2 * * *"), "2026-03-10")
    timeline.run_until("2026-03-12")
    sent_by(timeline, lambda: schedule.backfill("job", "2025-01-01"))
    kinds = [each.kind for each in schedule.history("job", limit=100)]
    assert (kinds.count("sent"), kinds.count("backfill")) == (3, 30)


def test_two_repairs_at_once_send_no_run_twice():
    timeline, schedule = started(cron("0 2 * * *", when=lambda run: True))
    timeline.fail("job", times=6)
    timeline.run_until("2026-03-06")
    others = [lambda: schedule.repair("job", "2026-03-03", "2026-03-04")]
    schedule.repair("job", progress=lambda _: others and others.pop()())
    assert [run.scheduled_at.day for run in timeline.runs()[6:]] == [1, 3, 4, 2, 5, 6]


@pytest.mark.parametrize("name", ["job", "renamed"])
def test_a_lost_run_that_turns_up_after_its_repair_does_not_start(world, name):
    world.declare("job", every("1 hour"))
    world.start()
    world.until("11:00")
    [message] = world.publisher.queue
    world.publisher.queue.clear()
    world.give_up("job", "lost")
    assert gaps(world.schedule, form="%H") == [("11", "11", 1, "lost")]
    world.until("11:01")
    if name != "job":
        world.app.conf.beat_schedule = {}
        world.declare(name, every("1 hour", renamed_from="job"))
        world.start()
    assert [world.schedule.repair(name).sent for _ in range(2)] == [1, 0]
    world.publisher.queue.append(message)
    world.worker.work()
    assert len(world.worker.executed) == 1 and not world.schedule.gaps(name)


def test_an_untracked_run_is_listed_and_never_repaired(world):
    world.declare("job", every("1 hour"))
    world.start()
    world.until("11:00")
    world.give_up("job", "untracked")
    [gap] = world.schedule.gaps("job")
    assert (gap.reason, gap.repairable, world.schedule.repair("job").sent) == (
        "untracked",
        False,
        0,
    )


def test_repair_asks_when_only_of_runs_that_were_never_sent():
    allowed = {1, 2, 5}
    timeline, schedule = started(
        cron("0 2 * * *", when=lambda run: run.scheduled_at.day in allowed, catch_up="none")
    )
    timeline.fail("job", when=on_days(2), times=1)
    timeline.run_until("2026-03-03")
    timeline.down_until("2026-03-05")
    timeline.run_for("1 second")
    allowed.remove(2)
    assert sent_by(timeline, lambda: schedule.repair("job")) == ["02", "05"]
    assert gaps(schedule) == [("03", "04", 2, "veto")]


def test_each_key_has_its_own_gaps_and_only_those_are_repaired():
    keys = list("abc")
    trigger = cron("0 2 * * *", for_each=lambda run: [(k, ()) for k in keys], catch_up="none")
    timeline, schedule = started(trigger)
    failing = {("a", 2), ("a", 3), ("b", 3)}
    timeline.fail("job", when=lambda run: (run.key, run.scheduled_at.day) in failing)
    timeline.run_until("2026-03-04")
    timeline.down_until("2026-03-05")
    keys.append("d")
    timeline.run_until("2026-03-06")
    assert gaps(schedule) == [
        ("02", "03", 2, "failed", "a"),
        ("03", "03", 1, "failed", "b"),
        ("05", "05", 1, "missed"),
    ]
    assert gaps(schedule, key="c") == [("05", "05", 1, "missed")]
    assert schedule.repair("job", dry_run=True).sent == 3
    failing = {("b", 5)}
    assert sent_by(timeline, lambda: schedule.repair("job")) == [
        *("02a", "03a", "03b", "05a", "05b", "05c", "05d")
    ]
    assert gaps(schedule) == [("05", "05", 1, "failed", "b")]
    failing = set()
    assert sent_by(timeline, lambda: schedule.rerun("job", "2026-03-05 02:00")) == ["05b"]
    assert not schedule.gaps("job")
    assert schedule.backfill("job", "2026-03-01").sent == 0


def test_a_fan_out_that_broke_off_is_finished_by_repair():
    is_broken = True

    def some_tenants(run):
        yield "a", ()
        if is_broken and run.scheduled_at.day == 2:
            raise OSError("the database has gone")
        yield "b", ()

    timeline, schedule = started(cron("0 2 * * *", for_each=some_tenants))
    timeline.run_until("2026-03-03")
    assert gaps(schedule) == gaps(schedule, key="b") == [("02", "02", 1, "error")]
    assert gaps(schedule, key="a") == []
    is_broken = False
    assert sent_by(timeline, lambda: schedule.repair("job")) == ["02b"]
    assert not schedule.gaps("job")


def test_a_repair_that_finds_every_key_done_closes_the_gap_and_counts_no_run():
    is_broken = True

    def one_tenant(run):
        yield "a", ()
        if is_broken:
            raise OSError("the database has gone")

    timeline, schedule = started(cron("0 2 * * *", for_each=one_tenant))
    timeline.run_until("2026-03-01")
    is_broken = False
    done = schedule.repair("job")
    timeline.run_for("1 second")
    assert (done.sent, done.already_sent, gaps(schedule)) == (0, 1, [])


def test_a_backfill_of_a_fan_out_that_is_cut_short_goes_on_from_there(world, monkeypatch):
    monkeypatch.setattr("anchorbeat.control.send.by_hand.AT_ONCE", 2)
    world.declare("job", every("1 hour", for_each=tenants))
    world.start()
    world.publisher.after_each = lambda _: setattr(world.publisher, "error", SendError("outage"))
    with pytest.raises(BrokerUnavailable):
        world.schedule.backfill("job", moment("09:00"), moment("09:00"))
    world.publisher.after_each, world.publisher.error = lambda _: None, None
    world.worker.work()
    world.until("10:02")
    assert gaps(world.schedule, form="%H") == [("09", "09", 1, "error")]
    world.schedule.backfill("job", moment("09:00"), moment("09:00"))
    world.worker.work()
    assert [message.key for message in world.worker.executed] == list("abc")
    assert not world.schedule.gaps("job")


def test_a_one_off_that_failed_is_repaired_and_then_goes():
    timeline = Timeline(app_with(), "2026-03-01")
    schedule = timeline.schedule
    schedule.add("job", "shop.report", at("2026-03-02 09:00"))
    timeline.fail("job", times=1)
    timeline.run_until("2026-03-03")
    assert sent_by(timeline, lambda: schedule.repair("job")) == ["02"]
    assert schedule.get("job") is None


def test_past_the_bound_the_oldest_gaps_are_given_up_and_the_answer_says_so(monkeypatch):
    monkeypatch.setattr(ledger, "MOST_GAPS", 5)
    timeline, schedule = started(cron("0 2 * * *"))
    timeline.fail("job", when=lambda run: run.scheduled_at.day % 2 == 0)
    timeline.run_until("2026-03-21")
    assert [gap.first.day for gap in schedule.gaps("job")] == [12, 14, 16, 18, 20]
    assert schedule.gaps("job").complete_since == datetime(2026, 3, 12, 2, tzinfo=UTC)
    assert schedule.backfill("job", "2026-03-01").sent == 0


def test_a_lost_ledger_is_rebuilt_from_history():
    timeline, schedule = started(cron("0 2 * * *"))
    timeline.fail("job", when=on_days(3))
    timeline.run_until("2026-03-05")
    timeline._repository.transact(lambda tx: tx.put(LEDGERS, ("job", ""), None))
    assert gaps(schedule) == [("03", "03", 1, "failed")]
    assert schedule.get("job").last_success_at.day == 5


def test_mistakes_are_refused_with_their_cause():
    timeline, schedule = started(cron("0 2 * * *"), "2026-03-10")
    with pytest.raises(UnknownEntry, match="Did you mean 'job'"):
        schedule.gaps("jobs")
    with pytest.raises(InvalidSchedule, match="before it starts"):
        schedule.gaps("job", start="2026-03-05", until="2026-03-04")
    with pytest.raises(InvalidSchedule, match="in the future"):
        schedule.repair("job", "2026-04-01")
    timeline.run_until("2026-03-11")
    with pytest.raises(NotSent, match="recorded as succeeded"):
        schedule.rerun("job", "2026-03-10 02:00")


def test_repair_adds_no_run_between_those_that_an_edit_kept():
    timeline, _ = started(cron("0 2 * * *", catch_up="none"))
    timeline.run_until("2026-03-01")
    timeline.down_until("2026-03-04")
    timeline.restart(app_with(job=cron("0 2,14 * * *", catch_up="none")))
    schedule = timeline.schedule
    assert sent_by(timeline, lambda: schedule.repair("job"), "%d %H") == ["02 02", "03 02", "04 02"]
    assert [run.previous_at.day for run in timeline.runs()[-3:]] == [1, 2, 3]


def test_a_backfill_leaves_out_the_period_of_a_first_run_that_an_earlier_trigger_planned():
    timeline, _ = started(cron("0 2 * * *"))
    timeline.fail("job", times=1)
    timeline.run_until("2026-03-01 03:00")
    timeline.restart(app_with(job=cron("0 2,14 * * *")))
    schedule = timeline.schedule
    schedule.backfill("job", "2026-02-28", "2026-03-01")
    schedule.repair("job")
    periods = [f"{run.previous_at:%d %H} to {run.scheduled_at:%d %H}" for run in timeline.runs()]
    assert periods[1:] == ["27 14 to 28 02", "28 02 to 01 02"]


def test_a_key_that_fails_in_a_backfill_is_repaired_with_the_same_period():
    timeline, _ = started(cron("0 2 * * *", for_each=tenants, catch_up="none"))
    timeline.run_until("2026-03-01")
    timeline.down_until("2026-03-02")
    timeline.restart()
    timeline.restart(app_with(job=cron("0 2,14 * * *", for_each=tenants)))
    schedule = timeline.schedule
    timeline.fail("job", when=lambda run: run.key == "b", times=1)
    sent_by(timeline, lambda: schedule.backfill("job", "2026-03-01", "2026-03-02"))
    assert sent_by(timeline, lambda: schedule.repair("job")) == ["02b"]
    assert {run.previous_at for run in timeline.runs()[3:]} == {moment("2026-03-01 02:00")}


@pytest.mark.parametrize("ending", ["failed", "lost"])
def test_a_repair_has_the_runs_own_period_although_earlier_runs_have_not_ended(world, ending):
    """The run at 11:00 was planned by the old trigger, and is still going during the repair."""
    world.start()
    world.schedule.add("job", "t", every("1 hour"))
    world.worker.duration = lambda message: DAY * (message.planned == instant("11:00"))
    world.worker.error = lambda message: "Boom"
    world.until("11:05")
    world.worker.work()
    world.schedule.update("job", trigger=cron("0 12 * * *"))
    world.stop()  # So that beat does not take the worker for dead while the clock jumps.
    world.until("12:00")
    world.worker.work()
    world.start()
    if ending == "failed":
        world.worker.work()
    else:
        key = RunKey("job", instant("12:00"))
        record = world.repository.get(RUNS, key)
        record.give_up("lost", world.clock.now())
        world.repository.put_many(RUNS, {key: record})
    world.until("12:00:02", step=1)  # Beat settles it.
    assert world.schedule.repair("job").sent == 1
    _, original, repaired = world.publisher.sent
    assert original.previous == repaired.previous == instant("11:00")


def test_a_backfill_stays_out_of_the_first_period_although_an_edit_dropped_the_first_run(world):
    world.schedule.add("job", "t", every("1 hour"))
    world.until("11:05")
    world.schedule.update("job", trigger=cron("15 10,12 * * *"))
    world.schedule.pause("job")
    world.start()
    world.until("12:20")
    world.schedule.resume("job")
    world.until("12:21")
    world.schedule.backfill("job", "2026-03-02 10:00", "2026-03-02 12:15")
    periods = [(each.previous, each.planned) for each in world.publisher.sent]
    assert periods == [tuple(instants("10:00", "12:15"))]


def test_a_backfills_run_waits_for_one_that_took_the_turn_while_it_was_queued(world):
    world.declare("job", every("1 hour", overlap="skip"))
    world.start()
    world.until("11:00")
    [late] = world.publisher.queue
    world.give_up("job", "lost")
    assert world.schedule.backfill("job", "2026-03-02 09:00", "2026-03-02 09:00").sent == 1
    world.worker.duration = lambda message: MINUTE * (message is late)
    world.worker.work()
    world.clock.advance(MINUTE)
    world.worker.work()
    assert clock_times(each.planned for each in world.worker.executed) == ["11:00", "09:00"]


def test_keys_are_remembered_through_a_long_pause_and_forgotten_once_they_have_left():
    keys = ["a", "b"]
    timeline, schedule = started(cron("0 2 * * *", for_each=lambda run: [(k, ()) for k in keys]))
    timeline.fail("job", when=lambda run: run.key == "b", times=1)
    timeline.run_until("2026-03-02")
    schedule.pause("job")
    timeline.run_until("2026-05-01")
    assert gaps(schedule)[0] == ("01", "01", 1, "failed", "b")
    keys.pop()
    schedule.resume("job")
    [run] = timeline.run_until("2026-05-02")
    assert run.last_success_at == moment("2026-03-02 02:00")
    keys.append("b")
    schedule.repair("job")
    keys.pop()
    timeline.run_until("2026-07-15")
    keys.append("b")
    assert [run.last_success_at is None for run in timeline.run_for("1 day")] == [False, True]


def test_the_failure_of_a_key_that_has_left_stays_on_record():
    keys = ["a", "b"]
    timeline, schedule = started(cron("0 2 * * *", for_each=lambda run: [(k, ()) for k in keys]))
    timeline.fail("job", when=lambda run: run.key == "b", times=1)
    timeline.run_until("2026-03-01")
    keys.pop()
    timeline.run_until("2026-06-15")
    assert gaps(schedule) == [("01", "01", 1, "failed", "b")]
    repaired = schedule.repair("job")
    assert (repaired.sent, repaired.already_sent, repaired.not_yielded) == (0, 0, 1)
    keys.append("b")
    assert schedule.repair("job").sent == 1 and not schedule.gaps("job")


def test_a_lost_run_that_succeeds_during_a_long_repair_is_not_sent_again(world):
    world.declare("job", every("1 hour", when=lambda run: True))
    world.start()
    world.until("12:00")
    _, late = world.publisher.queue
    world.publisher.queue.clear()
    world.give_up("job", "lost")
    world.until("12:01")
    turning_up = [late]

    def meanwhile(_):
        world.publisher.queue += turning_up
        turning_up.clear()
        world.worker.work()

    assert world.schedule.repair("job", progress=meanwhile).sent == 1
    assert len(world.worker.executed) == 2 and not world.schedule.gaps("job")


def test_a_repair_notices_another_that_began_in_the_middle_of_a_fan_out(world, monkeypatch):
    monkeypatch.setattr("anchorbeat.control.send.by_hand.AT_ONCE", 2)
    world.declare("job", every("1 hour", for_each=tenants))
    world.start()
    world.until("12:00")
    world.give_up("job", "lost")
    world.publisher.messages.clear()
    publish, others = world.publisher.publish, [lambda: world.schedule.repair("job")]

    def publish_beside_another(*arguments):
        while others:
            others.pop()()
        return publish(*arguments)

    monkeypatch.setattr(world.publisher, "publish", publish_beside_another)
    world.schedule.repair("job")
    assert sorted(world.sent("job")) == ["11:00"] * 3 + ["12:00"] * 3


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize("call", ["repair", "rerun"])
def test_two_calls_at_once_share_out_the_keys_of_a_large_fan_out(
    world, monkeypatch, call, has_ended
):
    """A repair begins when the call's first batch has ended, so the run does not look busy."""
    monkeypatch.setattr("anchorbeat.control.send.by_hand.AT_ONCE", 2)
    world.declare("job", every("1 hour", for_each=lambda run: [(key, ()) for key in "abcde"]))
    world.start()
    world.until("11:00")
    world.worker.error = lambda message: "Boom"
    world.worker.work()
    world.until("11:01")
    world.worker.error = lambda message: None
    world.publisher.messages.clear()
    publish = world.publisher.publish

    def publish_and_let_another_begin(*arguments):
        monkeypatch.setattr(world.publisher, "publish", publish)
        results = publish(*arguments)
        world.worker.work()
        world.until("11:02")
        world.schedule.repair("job")
        if has_ended:
            world.worker.work()
            world.until("11:03")
        return results

    monkeypatch.setattr(world.publisher, "publish", publish_and_let_another_begin)
    getattr(world.schedule, call)("job", moment("11:00"))
    world.worker.work()
    world.until("11:05")
    assert sorted(message.item_key for message in world.publisher.messages) == list("abcde")
    assert not world.schedule.gaps("job") and world.schedule.get("job").health == "ok"


def test_the_gap_of_a_key_is_not_sent_as_a_whole_run_once_for_each_has_gone():
    timeline, _ = started(cron("0 2 * * *", for_each=tenants))
    timeline.fail("job", times=1)
    timeline.run_until("2026-03-02")
    timeline.restart(app_with(job=cron("0 2 * * *")))
    [gap] = timeline.schedule.gaps("job")
    assert not gap.repairable and timeline.schedule.repair("job").sent == 0


def test_nothing_is_done_again_under_a_name_that_lacks_the_entrys_past(world):
    def deploy(name, **keywords):
        world.app.conf.beat_schedule = {}
        world.declare(name, every("1 hour", incremental=True, **keywords))

    def is_refused(name, why):
        for call in (world.schedule.run_now, lambda n: world.schedule.backfill(n, moment("11:00"))):
            with pytest.raises(NotSent, match=why):
                call(name)

    deploy("old")
    world.start()
    world.until("12:00")
    world.worker.work()
    deploy("new", renamed_from="old")
    is_refused("new", "yet to rename")
    world.start()
    assert world.schedule.backfill("new", moment("11:00")).already_sent == 2
    deploy("old")
    is_refused("old", "renamed to 'new'")


@pytest.mark.parametrize("in_code", [False, True])
def test_owed_runs_are_not_backfilled_under_a_trigger_that_beat_has_not_seen(world, in_code):
    def put(trigger):
        world.declare("job", trigger) if in_code else world.schedule.add("job", "t", trigger)

    put(cron("0 * * * *", catch_up="all"))
    world.start()
    world.stop()
    world.until("12:10")
    put(cron("30 * * * *", catch_up="all"))
    world.until("12:40")
    with pytest.raises(NotSent, match="new trigger"):
        world.schedule.backfill("job", moment("12:20"))
    world.start()
    assert not {"11:00", "12:00"} & set(world.sent("job"))


def test_a_one_off_whose_ending_is_not_known_stays_with_its_gap(world):
    world.schedule.add("once", "t", at("2026-03-02 11:00"))
    world.start()
    world.until("11:00")
    world.publisher.queue.clear()
    world.give_up("once", "untracked")
    world.until("11:01")
    assert world.schedule.get("once").health == "unknown"
    assert [gap.reason for gap in world.schedule.gaps("once")] == ["untracked"]

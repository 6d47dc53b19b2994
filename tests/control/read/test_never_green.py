"""An entry is never "ok" while its work is not being done, unless that is somebody's choice."""

import logging
from typing import get_args

import pytest

from anchorbeat import cron, every, signals
from anchorbeat.errors import NotSent
from anchorbeat.model.message import SendError
from anchorbeat.model.outcome import Reason
from anchorbeat.model.record import UNFINISHED, RunState
from anchorbeat.runs.rules import Ending
from anchorbeat.store.tables import ENTRIES, FAILING, LEDGERS
from anchorbeat.testing import Timeline
from anchorbeat.triggers.instants import DAY, HOUR
from tests.beat.rig import events
from tests.beat.worker import delivery_of
from tests.control.send.test_gaps import app_with, gaps, on_days, sent_by, started, tenants
from tests.control.world import World, moment


def ends_as(state):
    def happen(world):
        world.until("12:00", step=3600)
        delivery, gate = delivery_of(world.publisher.queue.pop()), world.worker._gate
        gate.exchange(wanted=[(delivery, True)])
        gate.exchange([(delivery, Ending(state, world.clock.now()))])

    return happen


def is_given_up_as(state):
    return lambda world: (world.until("12:00", step=3600), world.give_up("job", state))


def is_not_sent(kind):
    def happen(world):
        world.publisher.setbacks["job"] = SendError(kind, "no")
        world.until("11:59:50", step=3600)
        world.until("12:03", step=10)

    return happen


def down_until(time):
    return lambda world: (world.stop(), world.until(time), world.start())


def hangs(world):
    world.worker.duration = lambda message: 100 * DAY
    while world.clock.now() < moment("2026-03-03 15:00").timestamp() * 1e6:
        world.clock.advance(HOUR // 2)
        world.worker.work()
        world.beat.run_once(world.sleep)


def keeps_declining(world):
    world.publisher.setbacks["job"] = SendError("declined")
    world.until("2026-03-03 13:00", step=1800)


def is_absent(world):
    entries, world.app.conf.beat_schedule = world.app.conf.beat_schedule, {}
    world.start()
    world.until("12:30")
    world.app.conf.beat_schedule = entries
    world.start()


def is_edited(world):
    world.stop()
    world.until("12:30")
    world.declare("job", cron("45 * * * *"))
    world.start()


def is_cancelled_while_owed(world):
    world.stop()
    world.until("12:30")
    world.schedule.cancel("job")
    world.start()


def is_covered(world):
    world.stop()
    world.until("12:30")
    world.schedule.run_now("job")
    world.worker.work()
    world.start()
    world.worker.work()


def raises(run):
    if run.scheduled_at.hour > 11:
        raise OSError("no database")
    return [("a", ())]


# The run of 11:00 succeeds, and then one of these happens to the runs from 12:00 on. Each has the
# reason that history gives, the entry's keywords, and its health afterwards. Where that is "ok",
# the comment says whose choice it was.
WAYS = {
    "the task raises": ("failed", {}, ends_as("failed"), "failing"),
    "its process dies": ("interrupted", {}, ends_as("interrupted"), "failing"),
    "it expires in the queue": ("expired", {}, ends_as("expired"), "failing"),
    "no worker gets it": ("lost", {}, is_given_up_as("lost"), "failing"),
    "its worker does not report": ("untracked", {}, is_given_up_as("untracked"), "unknown"),
    "it cannot be serialized": ("error", {}, is_not_sent("invalid"), "failing"),
    "its queue refuses it": ("delayed", {}, is_not_sent("refused"), "failing"),
    "when raises": ("delayed", {"when": raises}, is_not_sent("failed"), "failing"),
    "for_each raises": ("delayed", {"for_each": raises}, is_not_sent("failed"), "failing"),
    "a deploy lacks the entry": ("absent", {}, is_absent, "failing"),
    "catch_up_limit drops it": ("limit", {"catch_up_limit": 1}, down_until("13:30"), "failing"),
    "a hanging run has the rest skipped": ("overlap", {"overlap": "skip"}, hangs, "failing"),
    "a hanging run has the rest wait": ("delayed", {"overlap": "wait"}, hangs, "failing"),
    "every run hangs": ("error", {}, hangs, "failing"),
    "each run replaces the last": ("revoked", {"overlap": "replace"}, hangs, "failing"),
    "a lock is never freed": ("declined", {}, keeps_declining, "failing"),
    # A person's.
    "it is revoked": ("revoked", {}, ends_as("revoked"), "ok"),
    "it is paused": ("paused", {}, lambda w: (w.schedule.pause("job"), w.until("12:30")), "ok"),
    "it is cancelled": ("cancelled", {}, is_cancelled_while_owed, "ok"),
    "its trigger is edited": ("edited", {}, is_edited, "ok"),
    # That of whoever wrote the keyword.
    "when says no": (
        "veto",
        {"when": lambda run: run.scheduled_at.hour < 12},
        lambda world: world.until("12:30"),
        "ok",
    ),
    "catch_up drops it": ("missed", {"catch_up": "none"}, down_until("12:30"), "ok"),
    # Nobody's, but the work has been done.
    "another run covers it": ("covered", {"incremental": True}, is_covered, "ok"),
}


def test_every_state_and_skip_is_among_the_ways():
    endings = set(get_args(RunState)) - UNFINISHED - {"succeeded"}
    assert {reason for reason, *_ in WAYS.values()} == {*endings, *get_args(Reason), "delayed"}


@pytest.mark.parametrize("way", WAYS)
def test_work_that_is_not_done_is_a_choice_or_shows(way):
    (reason, keywords, happen, health), world = WAYS[way], World()
    world.declare("job", every("1 hour", **keywords))
    world.start()
    world.until("11:00", step=3600)
    world.worker.work()
    world.until("11:01")
    assert world.schedule.get("job").health == "ok"
    happen(world)
    world.sleep(2)
    world.beat.run_once(world.sleep)
    entry = world.schedule.get("job")
    assert reason in {each.state or each.kind for each in world.schedule.history("job")}
    assert entry.health == health
    assert world.schedule.status().failing == len(world.schedule.list(health="failing"))
    assert world.schedule.status().failing == bool(entry.failure) == (health == "failing")
    if reason not in ("delayed", "covered") and way != "every run hangs":
        assert reason in {gap.reason for gap in world.schedule.gaps("job")}
    if health == "failing":
        assert "fail" in " ".join(world.schedule.explain("job").findings)


def test_runs_beyond_the_catch_up_limit_make_an_entry_failing_until_a_new_run_succeeds(heard):
    changes = heard("health_changed")
    timeline, schedule = started(every("minute"))
    timeline.run_for("90 seconds")
    timeline.down_for("18 hours")
    assert len(timeline.run_for("10 seconds")) == 1001
    failure = schedule.get("job").failure
    assert (failure.reason, failure.error) == ("limit", "catch_up_limit=1000")
    assert schedule.status().failing == 1
    timeline.run_for("1 minute")
    assert [each["new"] for each in changes] == ["failing", "ok"]
    assert [(gap.reason, gap.runs) for gap in schedule.gaps("job")] == [("limit", 79)]


@pytest.mark.parametrize(
    ("recurrence", "takes", "still_ok", "reason"),
    [
        (every("hour", overlap="wait"), "2 hours", "46 hours", "delayed"),
        (every("10 seconds", overlap="wait", catch_up_limit=10), "20 seconds", "4 min", "limit"),
    ],
)
def test_a_backlog_that_keeps_growing_is_failing_although_each_run_succeeds(
    heard, recurrence, takes, still_ok, reason
):
    changes = heard("health_changed")
    timeline, schedule = started(recurrence, durations={"job": takes})
    timeline.run_for(still_ok)
    assert schedule.get("job").health == "ok"
    timeline.run_for(still_ok)
    timeline.restart()
    timeline.run_for(still_ok)
    assert (schedule.get("job").failure.reason, schedule.status().failing) == (reason, 1)
    assert [each["new"] for each in changes] == ["failing"]
    ledger = schedule._context.repository.get(LEDGERS, ("job", ""))
    assert [gap.reason for gap in ledger.gaps if not gap.runs] == [reason]


def test_an_entry_that_was_a_day_behind_is_ok_as_soon_as_it_has_caught_up():
    timeline, schedule = started(cron("0 2 * * *", overlap="wait"), durations={"job": "1 hour"})
    timeline.down_until("2026-03-04 12:00")
    for time, health in (("12:02", "failing"), ("15:30", "failing"), ("16:30", "ok")):
        timeline.run_until(f"2026-03-04 {time}")
        assert schedule.get("job").health == health


def test_rerunning_an_old_failure_does_not_clear_a_newer_one():
    timeline, schedule = started(cron("0 2 * * *"))
    timeline.fail("job", when=on_days(2, 3, 4), times=3)
    timeline.run_until("2026-03-04")
    sent_by(timeline, lambda: schedule.rerun("job", "2026-03-02 02:00"))
    entry = schedule.get("job")
    assert (entry.health, entry.failures, entry.failure.since.day) == ("failing", 2, 3)
    sent_by(timeline, lambda: schedule.rerun("job", "2026-03-04 02:00"))
    assert schedule.get("job").health == "ok" and gaps(schedule) == [("03", "03", 1, "failed")]


@pytest.mark.parametrize("has_run", [True, False])
def test_a_failing_backfill_of_last_year_neither_fails_nor_pauses_the_entry(has_run):
    timeline, schedule = started(cron("0 2 * * *", pause_after=1))
    timeline.run_for("1 day" if has_run else "1 hour")
    timeline.fail("job")
    sent_by(timeline, lambda: schedule.backfill("job", "2025-03-01", "2025-03-03"))
    entry = schedule.get("job")
    assert (entry.state, entry.health) == ("active", "ok" if has_run else "unknown")
    assert gaps(schedule) == [("01", "03", 3, "failed")]


def test_an_extra_run_counts_for_health_and_is_no_gap():
    timeline, schedule = started(cron("0 2 * * *"))
    timeline.run_for("12 hours")
    timeline.fail("job", times=1)
    sent_by(timeline, lambda: schedule.run_now("job"))
    assert schedule.get("job").failures == 1 and not schedule.gaps("job")
    sent_by(timeline, lambda: schedule.rerun("job", "2026-03-01 12:00"))
    assert schedule.get("job").health == "ok"


@pytest.mark.parametrize("keyword", ["when", "for_each"])
def test_code_that_always_raises_makes_the_entry_failing_with_its_error(keyword):
    timeline, schedule = started(cron("0 12 * * *", **{keyword: raises}))
    for time, reason in (("2026-03-01 12:02", "delayed"), ("2026-03-01 14:00", "error")):
        timeline.run_until(time)
        failure = schedule.get("job").failure
        assert failure.reason == reason and "OSError: no database" in failure.error
        assert schedule.status().failing_names == ("job",)


def test_code_that_raises_once_changes_nothing(heard):
    errors, changes = [OSError()], heard("health_changed")

    def flaky(run):
        if errors and run.scheduled_at.day == 2:
            raise errors.pop()
        return True

    timeline, schedule = started(cron("0 12 * * *", when=flaky))
    timeline.run_until("2026-03-03")
    assert not (errors or changes or schedule.gaps("job"))


@pytest.mark.parametrize("act", ["cancel", "pause", "repair"])
def test_a_pause_after_failures_stays_overdue_until_a_person_acts(act, caplog):
    timeline, schedule = started(cron("0 2 * * *", deadline="1 hour", pause_after=2))
    timeline.fail("job", times=2)
    timeline.run_until("2026-03-05")
    [warning] = events(caplog, "paused")
    assert warning.levelno == logging.WARNING and "2 failed run(s)" in warning.getMessage()
    entry = schedule.get("job")
    assert (entry.state, entry.health, entry.pause.by) == ("paused", "overdue", "pause_after")
    assert not schedule.status().healthy
    assert len(events(caplog, "overdue")) == 5
    sent = sent_by(timeline, lambda: getattr(schedule, act)("job"))
    assert sent == (["01", "02", "03", "04", "05"] if act == "repair" else [])
    assert schedule.get("job").health == ("ok" if act == "repair" else "failing")
    assert schedule.status().healthy


def test_pause_after_stops_a_catch_up_at_once():
    timeline, schedule = started(cron("0 2 * * *", overlap="wait", pause_after=1))
    timeline.fail("job", when=on_days(2))
    timeline.down_until("2026-03-08")
    assert len(timeline.run_for("1 hour")) == 2 and schedule.get("job").state == "paused"


def test_a_catch_up_goes_on_after_a_failure_that_causes_no_pause():
    timeline, _ = started(cron("0 2 * * *", overlap="wait", pause_after=2))
    timeline.fail("job", when=on_days(2))
    timeline.down_until("2026-03-08")
    assert len(timeline.run_for("1 minute")) == 8


def test_pause_after_stops_a_backfill_and_leaves_the_entry_running():
    trigger = cron("0 2 * * *", overlap="wait", pause_after=1)
    timeline, schedule = started(trigger, "2026-03-09 03:00")
    timeline.fail("job", when=on_days(2), error=ValueError("no"))
    with pytest.raises(NotSent, match=r"2026-03-02 02:00:00\+00:00 ended with: ValueError: no"):
        schedule.backfill("job", "2026-03-01", "2026-03-08", sleep=timeline.run_for)
    assert len(timeline.runs()) == 2 and schedule.get("job").state == "active"


def with_slow_keys(world, minutes, **keywords):
    world.declare("job", every("10 minutes", for_each=tenants, overlap="skip", **keywords))
    world.worker.duration = lambda message: minutes(message) * HOUR // 60
    world.start()


def run_with_worker(world, hours):
    for _ in range(hours * 12):
        world.sleep(300)
        world.beat.run_once(world.sleep)
        world.worker.work()
        world.beat.run_once(world.sleep)
        yield world.schedule.get("job")


def test_one_key_that_hangs_makes_its_fan_out_overdue_and_is_named(world):
    with_slow_keys(world, lambda message: 3000 * (message.key == "b"), deadline="1 hour")
    *_, entry = run_with_worker(world, 2)
    assert (entry.health, entry.overdue_key) == ("overdue", "b")
    assert gaps(world.schedule, form="%H:%M") == [("10:20", "12:00", 11, "overlap", "b")]
    assert "It is waiting for the key 'b'." in world.schedule.explain("job").findings


def test_a_backfill_sends_the_keys_that_a_fan_out_skipped(world):
    with_slow_keys(world, lambda m: 15 * (m.key == "b" and not world.schedule.gaps("job")))
    list(run_with_worker(world, 1))
    assert gaps(world.schedule, form="%H:%M") == [("10:20", "10:20", 1, "overlap", "b")]
    for sent in (1, 0):
        assert world.schedule.backfill("job", "2026-03-02 10:10", "2026-03-02 10:50").sent == sent
        assert [message.key for message in world.publisher.queue] == ["b"] * sent
        world.worker.work()
    assert not world.schedule.gaps("job")


def test_keys_that_are_slow_in_turn_do_not_make_a_fan_out_overdue(world):
    def minutes(message):
        return 15 * ("abc"[message.planned // (HOUR // 6) % 3] == message.key)

    with_slow_keys(world, minutes, deadline="1 hour")
    assert "overdue" not in {entry.health for entry in run_with_worker(world, 4)}
    assert world.schedule.gaps("job").runs > 20


def test_a_failing_fan_out_names_the_key_and_recovers_when_that_key_goes():
    keys = list("ab")
    timeline, schedule = started(every("hour", for_each=lambda run: [(k, ()) for k in keys]))
    timeline.fail("job", when=lambda run: run.key == "b", error=KeyError("b"))
    timeline.run_for("2 hours")
    entry = schedule.get("job")
    assert (entry.failures, entry.failure.key, entry.failure.error) == (2, "b", "KeyError: 'b'")
    keys.pop()
    timeline.run_for("1 hour")
    assert schedule.get("job").health == "ok"


def test_health_changed_tells_of_a_failure_once_and_of_its_end(heard):
    changes, timeline = heard("health_changed"), Timeline(app_with(job=every(300)), "2026-03-01")
    timeline.run_for("1 hour")
    timeline.fail("job", times=96, error=OSError("no"))
    timeline.run_for("10 hours")
    assert [(c["old"], c["new"], f"{c['since']:%H:%M}", c["error"]) for c in changes] == [
        ("ok", "failing", "01:05", "OSError: no"),
        ("failing", "ok", "09:05", ""),
    ]


def test_a_change_is_told_again_in_order_if_a_receiver_raises():
    told, is_down = [], True

    def webhook(sender, new, since, **_):
        if is_down:
            raise OSError("500")
        told.append((sender, new, f"{since:%H:%M}"))

    timeline, _ = started(every("5 minutes"))
    signals.health_changed.connect(webhook)
    try:
        timeline.fail("job", times=1)
        timeline.run_for("12 minutes")
        timeline.restart()
        is_down = False
        timeline.run_for("1 hour")
    finally:
        signals.health_changed.disconnect(webhook)
    assert told == [("job", "failing", "00:05"), ("job", "ok", "00:10")]


def test_successes_from_a_wrong_clock_do_no_lasting_harm(world):
    world.declare("job", every("1 hour", incremental=True, catch_up="latest"))
    world.start()
    world.until("11:00")
    world.worker.work()
    for step in (365 * DAY, -365 * DAY):  # The store's clock is wrong too.
        world.clock.wall += step
        for _ in range(3):
            world.sleep(20)
            world.start()
            world.worker.work()
    world.worker.error = lambda message: "ValueError: no"
    world.until("12:00")
    world.worker.work()
    world.until("12:01")
    assert len(world.worker.executed) == 3 and world.schedule.get("job").health == "failing"


def test_a_task_that_takes_days_is_not_hanging_before_its_next_run_is_due(world):
    world.declare("job", cron("0 11 * * 1"))
    world.start()
    hangs(world)
    assert world.worker.running and world.schedule.get("job").failure is None


def test_the_skipped_keys_of_a_large_fan_out_are_settled_in_parts(world, monkeypatch):
    monkeypatch.setattr("anchorbeat.beat.chores.settler._SKIPPED_AT_ONCE", 1)
    with_slow_keys(world, lambda message: 15 * (message.key != "c"))
    list(run_with_worker(world, 1))
    assert [gap[::4] for gap in gaps(world.schedule, form="%M")][:2] == [("20", "a"), ("20", "b")]
    assert [each.runs for each in world.schedule.history("job") if each.is_skip][-1] == 1


def test_an_entry_that_pause_after_still_holds_is_failing_again_after_a_repair():
    timeline, schedule = started(cron("0 2 * * *", pause_after=2))
    timeline.fail("job", times=2)
    timeline.run_until("2026-03-04")
    schedule.repair("job")
    timeline.run_until("2026-03-05")
    assert schedule.get("job").health == "failing" and schedule.status().failing == 1
    schedule.resume("job")
    timeline.run_until("2026-03-06")
    assert schedule.get("job").health == "ok"


@pytest.mark.parametrize("for_each", [None, tenants])
def test_a_repair_that_is_cancelled_leaves_the_runs_failed_and_to_be_repaired(for_each):
    timeline, schedule = started(cron("0 2 * * *", for_each=for_each), durations={"job": 600})
    timeline.fail("job")
    timeline.run_until("2026-03-03")
    before = gaps(schedule)
    schedule.repair("job")
    schedule.cancel("job")
    timeline.run_for("1 hour")
    assert schedule.get("job").health == "failing" and gaps(schedule) == before
    assert schedule.repair("job").sent == 3


def test_an_entry_that_beat_cannot_read_is_counted_as_failing_until_it_is_mended(world):
    world.schedule.add("job", world.report, every("1 hour"))
    world.start()
    world.repository.put_many(ENTRIES, {"job": "["})
    world.until("11:01")
    assert world.schedule.status().failing_names == ("job",)
    assert [entry.name for entry in world.schedule.list(health="failing")] == ["job"]
    world.schedule.add("job", world.report, every("1 hour"))
    assert (world.schedule.counts().failing, world.schedule.list(health="failing")) == (0, [])


@pytest.mark.parametrize("is_removed", [False, True])
def test_beats_own_count_of_failing_entries_drops_a_garbled_one_that_is_dealt_with(
    world, is_removed
):
    """The metric is the size of this index, and must not wait for the entry's next run."""
    world.schedule.add("job", world.report, every("1 hour"))
    world.start()
    world.repository.put_many(ENTRIES, {"job": "["})
    world.until("11:01")
    assert world.repository.count(FAILING) == 1
    if is_removed:
        world.schedule.remove("job")
    else:
        world.schedule.add("job", world.report, every("1 hour"))
    world.until("11:03")
    assert world.repository.count(FAILING) == 0

"""Edits that must lose nothing and repeat nothing, through `Schedule` and a real replica."""

import json
from functools import partial
from itertools import pairwise

import pytest
from celery import chain
from celery.schedules import schedule as celery_schedule

from anchorbeat import InvalidSchedule, at, cron, every
from anchorbeat.beat.replica import Replica
from anchorbeat.errors import StaleEdit, UnknownEntry
from anchorbeat.service.runtime import engine_context
from anchorbeat.store.tables import ENTRIES, PAUSES
from anchorbeat.triggers.instants import MINUTE
from tests.control.world import moment

HALF_A_DAY = 43200


def finish(world, time):
    world.worker.work()
    world.until(time)


@pytest.mark.parametrize(
    ("edited_at", "before", "after"),
    [
        ("2026-04-20 00:00", cron("0 0 15 * *"), cron("0 0 1 * *")),
        (
            "2026-04-01 00:00",
            cron("0 0 1 * *", tz="Asia/Tokyo"),
            cron("0 0 1 * *", tz="US/Pacific"),
        ),
        (
            "2026-04-01 00:00",
            cron("0 0 1 * *", tz="US/Pacific"),
            cron("0 0 1 * *", tz="Asia/Tokyo"),
        ),
    ],
)
def test_periods_tile_through_an_edit(world, edited_at, before, after):
    world.schedule.add("bill", "t", cron("0 0 3 * *"))
    world.start()
    world.until("2026-03-04 00:00", step=HALF_A_DAY)
    world.schedule.add("bill", "t", before)
    world.until(edited_at, step=HALF_A_DAY)
    world.schedule.update("bill", trigger=after)
    world.until("2026-06-02 00:00", step=HALF_A_DAY)
    assert len(world.publisher.sent) >= 3
    assert all(b.previous == a.planned for a, b in pairwise(world.publisher.sent))


def test_a_change_of_jitter_keeps_the_run_that_is_owed(world):
    world.schedule.add("a", "t", cron("0 11 * * *"))
    world.until("11:02")
    assert world.schedule.update("a", jitter=30) == "updated"
    world.start()
    assert world.sent("a") == ["11:00"]


def test_several_edits_while_beat_is_down_keep_what_the_last_trigger_plans(world):
    for trigger, until in (("0 * * * *", "12:10"), ("45 * * * *", "12:20"), ("0 * * * *", "13:10")):
        world.schedule.add("a", "t", cron(trigger))
        world.until(until)
    world.schedule.add("a", "t", cron("0,30 * * * *"))
    world.start()
    world.until("13:40")
    assert world.sent("a") == ["11:00", "12:00", "13:00", "13:30"]


def test_a_one_off_that_has_run_is_never_repeated_by_the_same_add(world):
    def add():
        return world.schedule.add("a", world.report.s(b=(1, 2), a=2), at(moment("10:05")))

    world.start()
    assert add() == "added"
    world.until("10:06")
    assert add() == "unchanged"
    finish(world, "10:10")
    assert (world.schedule.counts().stored, add()) == (0, "unchanged")
    world.until("2026-03-10 12:00", step=HALF_A_DAY)
    assert add() == "expired"
    world.until("2026-03-10 12:05")
    assert world.sent("a") == ["10:05"]


@pytest.mark.parametrize("has_finished", [True, False])
def test_another_task_under_the_name_and_time_of_a_sent_one_off_runs(world, has_finished):
    world.start()
    world.schedule.add("a", "first", at(moment("10:05")))
    world.until("10:06")
    if has_finished:
        finish(world, "10:10")
    world.schedule.add("a", "second", at(moment("10:05")))
    world.until("10:15")
    world.worker.work()
    assert [each.entry.task for each in world.publisher.messages] == ["first", "second"]
    assert len({each.task_id for each in world.worker.executed}) == 2


def test_a_one_off_that_falls_due_in_a_pause_is_sent_on_resume(world):
    world.start()
    world.schedule.add("a", "t", at(moment("10:05")), paused=True)
    world.until("10:30")
    assert world.sent("a") == []
    assert world.schedule.resume("a")
    world.until("10:31")
    assert world.sent("a") == ["10:05"]


@pytest.mark.parametrize("beat_runs", [True, False])
def test_the_pause_of_a_deleted_entry_does_not_stop_a_new_one(world, beat_runs):
    world.declare("a", every("1 hour"))
    world.start()
    world.schedule.pause("a")
    world.app.conf.beat_schedule = {}
    world.start()
    if not beat_runs:
        world.stop()
    world.until("2026-05-01 10:30", step=5 * 86400)
    world.schedule.add("a", "t", every("1 hour"))
    world.start()
    world.until("2026-05-01 11:05")
    assert world.sent("a") == ["11:00"]


def test_a_second_pause_keeps_the_first_note(world):
    world.schedule.add("a", "t", every(60))
    assert [world.schedule.pause("a", note) for note in ("first", "second")] == [True, False]
    assert world.schedule.get("a").pause.note == "first"


def test_a_pause_can_end_by_itself(world):
    world.schedule.add("a", "t", every("1 hour"))
    world.start()
    with pytest.raises(InvalidSchedule, match="has passed"):
        world.schedule.pause("a", until="2026-03-01")
    world.schedule.pause("a", until="2026-03-02 11:30")
    world.until("12:05")
    assert world.sent("a") == ["12:00"]


def test_a_hold_keeps_runs_owed_under_its_prefix_on_every_schedule(world):
    world.schedule.add("t1:a", "t", every("1 hour", schedule="mail"))
    world.schedule.add("t10:a", "t", every("1 hour"))
    world.start()
    assert [world.schedule.hold("t1:") for _ in range(2)] == [True, False]
    world.until("12:30")
    assert (world.sent("t1:a"), len(world.sent("t10:a"))) == ([], 2)
    assert [world.schedule.release(prefix) for prefix in ("", "t1:")] == [False, True]
    world.until("12:31")
    assert world.sent("t1:a") == ["11:00", "12:00"]


def test_cancel_drops_sent_and_owed_runs_and_the_entry_goes_on(world):
    world.schedule.add("a", "t", every("1 hour", overlap="wait"))
    world.start()
    world.until("12:30")
    assert world.schedule.cancel("a").queued == 1
    finish(world, "13:05")
    world.worker.work()
    assert world.sent("a") == ["11:00", "13:00"]
    assert len(world.worker.executed) == 1


def test_a_rename_carries_over_what_is_owed_and_can_be_undone(world):
    world.schedule.add("old", "t", every("1 hour"))
    world.start()
    world.until("11:05")
    finish(world, "11:10")
    world.stop()
    world.until("12:30")
    assert world.schedule.add("new", "t", every("1 hour", renamed_from="old")) == "updated"
    assert world.schedule.add("new", "t", every("1 hour", renamed_from="old")) == "unchanged"
    world.start()
    world.until("13:05")
    finish(world, "13:10")
    world.schedule.pause("new", "why", until=moment("13:30"))
    world.schedule.add("old", "t", every("1 hour", renamed_from="new"))
    assert [(each.name, each.pause.note) for each in world.schedule.list()] == [("old", "why")]
    world.until("14:05")
    assert (world.sent("old"), world.sent("new")) == (["11:00", "14:00"], ["12:00", "13:00"])
    assert len(world.schedule.history("old")) == 4


def test_immediately_gives_one_extra_run_and_none_on_an_edit_or_a_restart(world):
    world.start()
    world.schedule.add("a", "t", every("1 hour", immediately=True))
    world.until("10:05")
    world.schedule.update("a", trigger=cron("30 * * * *"))
    world.start()
    world.until("10:35")
    assert world.sent("a") == ["10:00", "10:30"]


def test_a_pause_that_has_ended_covers_the_trigger_of_a_deploy_under_way(world):
    world.declare("a", cron("0 3 * * *"))
    world.start()
    world.stop()
    world.declare("a", cron("5,25 10 * * *"))
    world.beat = Replica(
        engine_context(world.app, world.repository, world.publisher, clock=world.clock), None
    )
    for until in ("10:10", "10:20"):
        world.schedule.pause("a", until=moment(until))
        world.clock.advance(11 * MINUTE)
    world.until("10:30")
    assert world.sent("a") == ["10:25"]


def test_pauses_with_no_run_in_them_do_not_pile_up(world):
    world.declare("a", cron("0 3 * * *"))
    world.schedule.add("b", "t", cron("0 3 * * *"))
    world.start()
    for name in "ab" * 40:
        world.schedule.pause(name)
        world.schedule.resume(name)
        world.clock.advance(MINUTE)
        world.beat.run_once(world.sleep)
    assert [len(world.repository.get(PAUSES, name)) for name in "ab"] == [1, 1]


class OwnSchedule(celery_schedule):
    def is_due(self, last_run_at):
        return False, 5


@pytest.mark.parametrize(
    ("trigger", "keywords", "cause"),
    [
        (at("2030-01-01"), {"immediately": True}, "run twice"),
        (OwnSchedule(60), {"immediately": True}, "is_due"),
        (60, {"immediately": "no"}, "True or False"),
        (60, {"pause_after": 0}, "from 1 up"),
        (60, {"deadline": "soon"}, "soon"),
        (60, {"deadline": 5, "jitter": 10}, "after its deadline"),
        (60, {"renamed_from": "a"}, "its own name"),
        (60, {"renamed_from": "b"}, "still declared"),
    ],
)
def test_a_keyword_that_cannot_work_is_refused(world, trigger, keywords, cause):
    world.declare("a", trigger, **keywords)
    world.declare("b", 60)
    [problem] = world.schedule.check()
    assert cause in problem


def test_update_keeps_what_it_is_not_given(world):
    schedule, step = world.schedule, world.report.si()
    schedule.add("a", world.report.s(1), cron("0 9 * * *", tz="Asia/Tokyo", deadline=60))
    schedule.update("a", trigger=cron("0 8 * * *", jitter=5), kwargs={"b": 2})
    same = cron("0 8 * * *", tz="Asia/Tokyo", deadline=60, jitter=5)
    assert schedule.add("a", world.report.s(1, b=2), same) == "unchanged"
    schedule.update("a", task=chain(step, step), tz=None, deadline=None)
    assert schedule.update("a", jitter=5) == "unchanged"
    assert schedule.add("a", chain(step, step), cron("0 8 * * *", jitter=5)) == "unchanged"
    with pytest.raises(InvalidSchedule, match="did you mean 'jitter'"):
        schedule.update("a", jiter=1)
    with pytest.raises(UnknownEntry):
        schedule.update("b", jitter=1)


def test_an_edit_from_a_stale_page_is_refused(world):
    schedule = world.schedule
    schedule.add("a", "t", every(60), version="")
    version = schedule.get("a").version
    schedule.update("a", args=[1], version=version)
    for edit in (schedule.update, schedule.remove, partial(schedule.add, task="t", trigger=5)):
        with pytest.raises(StaleEdit):
            edit("a", version=version)
    assert schedule.remove("a", version=schedule.get("a").version)


@pytest.mark.parametrize("entries", [[("t1:a", "t")], ["abc"], {"t1:a": ("t", 60)}])
def test_what_is_no_triple_is_refused_with_the_form_to_use(world, entries):
    for change in (world.schedule.add_many, lambda given: world.schedule.sync("t1:", given)):
        with pytest.raises(InvalidSchedule, match=r"give \(name, task, trigger\)"):
            change(entries)


def test_sync_and_remove_many_keep_to_their_prefix(world):
    schedule = world.schedule
    schedule.add_many((name, "t", every(60)) for name in ("t1:a", "t1:b", "t1:c", "t10:a"))
    wanted = [("t1:a", "t", every(60)), ("t1:b", "t", every(5)), ("t1:d", "t", every(5))]
    with pytest.raises(InvalidSchedule, match="does not start with"):
        schedule.sync("t1:", [*wanted, ("t2:a", "t", every(5))])
    for dry_run in (True, False):
        effects = schedule.sync("t1:", wanted, dry_run=dry_run)
        assert effects == {"unchanged": 1, "updated": 1, "added": 1, "removed": 1}
    for without_prefix in (schedule.remove_many, partial(schedule.sync, entries=[])):
        with pytest.raises(InvalidSchedule, match="everything=True"):
            without_prefix("")
    assert schedule.remove_many("t1:") == 3
    assert [each.name for each in schedule.list()] == ["t10:a"]


def test_a_row_of_format_1_is_unchanged_by_the_same_add(world):
    trigger = {"cron": "0 9 * * *", "tz": "Asia/Tokyo"}
    row = {"since": 1, "args": [1], "policy": {"jitter": 5000000}, "task": "t", "trigger": trigger}
    world.repository.transact(lambda tx: tx.put(ENTRIES, "a", json.dumps(row)))
    same = cron("0 9 * * *", tz="Asia/Tokyo", jitter=5, args=[1])
    assert world.schedule.add("a", "t", same) == "unchanged"


def test_edits_take_two_round_trips_and_lock_no_row_that_beat_writes(world, monkeypatch):
    schedule, apply, calls = world.schedule, world.store.apply, []
    schedule.add("a", "t", every(60))
    world.start()
    world.until("10:05")
    monkeypatch.setattr(world.store, "apply", lambda *args: calls.append(args[0]) or apply(*args))
    schedule.add("b", "t", every(60))
    schedule.update("a", trigger=every(5))
    schedule.add("c", "t", every(5, renamed_from="a"))
    schedule.pause("c")
    schedule.resume("c")
    assert len(calls) == 10
    schedule.remove("c")
    locked = {t.name for changes in calls for each in changes for t in (*each.expect, *each.put)}
    assert locked == {"entries", "paused", "inbox"}


def test_a_name_in_beats_code_stops_a_bulk_however_late_it_comes(world):
    world.declare("n1500", every(60))
    world.start()
    world.app.conf.beat_schedule = {}
    for names in (range(1499, 1502), range(1501)):
        with pytest.raises(InvalidSchedule, match="declared in code"):
            world.schedule.add_many((f"n{n}", "t", every(60)) for n in names)
    assert world.schedule.counts().stored == 0


def test_a_typical_row_is_short(world):
    trigger = cron("30 9 * * 1-5", tz="America/Los_Angeles", args=[1234567])
    world.schedule.add("a", "shop.tasks.send_digest", trigger)
    assert len(world.repository.get(ENTRIES, "a")) <= 110


def test_adding_pauses_and_resumes_with_or_without_another_change(world):
    def add(paused, **triggers):
        entries = [(name, "t", every(trigger)) for name, trigger in triggers.items()]
        return world.schedule.add_many(entries, paused=paused)

    world.start()
    assert add(True, a="1 minute") == {"added": 1}
    assert add(True, a="1 minute", b="1 minute") == {"unchanged": 1, "added": 1}
    assert add(None, a="1 minute", b="2 minutes") == {"unchanged": 1, "updated": 1}
    world.until("10:02:30")
    assert not world.sent("a") and not world.sent("b")
    assert add(False, a="1 minute", b="4 minutes") == {"updated": 2}
    assert add(False, a="1 minute") == {"unchanged": 1}
    world.until("10:04")
    assert (world.sent("a"), world.sent("b")) == (["10:03", "10:04"], ["10:04"])


def test_an_entry_that_is_added_paused_owes_nothing_from_the_time_that_adding_took(
    world, monkeypatch
):
    def ticking():
        world.clock.advance(1)
        return now()

    now = world.clock.now
    world.start()
    with monkeypatch.context() as patch:
        patch.setattr(world.clock, "now", ticking)
        world.schedule.add("a", "t", every("1 hour", immediately=True), paused=True)
    world.until("10:01")
    world.schedule.resume("a")
    world.until("10:02")
    assert not world.sent("a")

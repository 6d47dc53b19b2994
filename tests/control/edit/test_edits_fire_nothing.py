"""An edit changes what was given, drops nothing owed and fires nothing. A removal cancels."""

from dataclasses import replace
from decimal import Decimal

import pytest
from celery import chain
from celery.schedules import crontab

from anchorbeat import InvalidSchedule, at, cron, every
from anchorbeat.beat.replica import Replica
from anchorbeat.service.runtime import engine_context
from anchorbeat.store import Repository
from anchorbeat.store.tables import PROGRESS
from anchorbeat.triggers.instants import HOUR, MINUTE
from tests.control.world import World, moment


def executed(world):
    world.worker.work()
    return [(message.name, *message.args) for message in world.worker.executed]


@pytest.mark.parametrize("change", [{"args": [2]}, {"task": "shop.other"}, None])
def test_a_one_off_that_has_been_held_for_eight_days_stays_owed(world, change):
    world.schedule.add("once", world.report.s(1), at("2026-03-02 11:00"))
    world.schedule.hold()
    world.start()
    world.until("2026-03-10 12:00", step=43200)
    if change:
        assert world.schedule.update("once", **change) == "updated"
    else:
        document, world = world.schedule.export().dumps(), World()
        world.until("2026-03-10 13:00")
        assert world.schedule.import_(document).added == 1
        world.start()
    world.schedule.release()
    world.until("2026-03-10 13:01", step=3600)
    assert world.sent("once") == ["11:00"]
    if change is None:  # The file cannot send it again once its run has been forgotten.
        world.worker.work()
        world.until("2026-03-19 00:00", step=43200)
        assert world.schedule.import_(document).expired == 1


@pytest.mark.parametrize("state", ["queued", "running", "failed", "succeeded"])
def test_new_arguments_do_not_send_a_one_off_again(world, state):
    when = at("2026-03-02 10:01")
    world.worker.duration = lambda _: HOUR * (state == "running")
    world.worker.error = lambda _: "Oops" if state == "failed" else None
    world.schedule.add("once", world.report.s(1), when)
    world.start()
    world.until("10:02")
    if state != "queued":
        world.worker.work()
    world.until("10:03")
    world.schedule.add("once", world.report.s(2), when)
    world.until("10:05")
    assert world.sent("once") == ["10:01"]
    assert not world.schedule.export().entries
    if state == "failed":
        world.schedule.rerun("once", "2026-03-02 10:01")
        assert executed(world) == [("once", 1), ("once", 2)]


@pytest.mark.parametrize("has_started", [False, True])
@pytest.mark.parametrize("cancel", ["at once", "after the commit", "by the leader", "not yet"])
def test_a_one_off_that_is_removed_and_added_again_runs_once(
    world, has_started, cancel, monkeypatch
):
    when, after_commit = at("2026-03-02 10:01"), []
    world.worker.duration = lambda _: MINUTE
    world.schedule.add("once", world.report.s(1), when)
    world.start()
    world.until("10:02")
    if has_started:
        world.worker.work()
    if cancel != "at once":
        monkeypatch.setattr(Repository, "after_commit", lambda _, job: after_commit.append(job))
    world.schedule.remove("once")
    if cancel == "by the leader":
        world.until("10:02:10")
    effect = world.schedule.add("once", world.report.s(2), when)
    if cancel == "after the commit":
        after_commit.pop()()
    for minute in range(3, 8):
        world.until(f"10:0{minute}")
        world.worker.work()
    assert effect == ("unchanged" if has_started else "added")
    assert len(world.worker.executed) == 1
    assert not world.schedule.list()
    assert world.schedule.add("once", world.report.s(2), when) == "unchanged"


def test_another_step_in_a_one_off_canvas_is_another_run(world):
    ping, when = world.app.tasks["shop.ping"].si(), at("2026-03-02 10:00")
    world.start()
    for minute, first in enumerate([world.report.s(1), world.report.s(2), ping], 1):
        world.schedule.add("once", chain(first, ping), when)
        world.until(f"10:0{minute}")
    assert len(world.sent("once")) == 2


def test_a_one_off_that_format_2_has_sent_is_recognised(world):
    arguments = world.report.s({"name": "Ana", "age": 3}, b=1, a=2)
    world.start()
    world.schedule.add("once", arguments, at("2026-03-02 10:00"))
    world.until("10:01")
    world.schedule.remove("once")
    world.until("10:02")
    as_released = replace(world.repository.get(PROGRESS, "once"), call="03cf7f521e8af569")
    world.repository.transact(lambda tx: tx.put(PROGRESS, "once", as_released))
    assert world.schedule.add("once", arguments, at("2026-03-02 10:00")) == "unchanged"


def test_a_one_off_that_failed_under_format_2_is_still_known_once_it_is_repaired(world):
    when, wrong = at("2026-03-02 10:00"), world.report.s(1)
    world.worker.error = lambda message: "Oops" if message.args != (2,) else None
    world.start()
    world.schedule.add("once", wrong, when)
    world.until("10:01")
    world.worker.work()
    world.until("10:02")
    as_released = replace(world.repository.get(PROGRESS, "once"), call="with-arguments")
    world.repository.transact(lambda tx: tx.put(PROGRESS, "once", as_released))
    world.schedule.update("once", task=world.report.s(2))
    world.schedule.rerun("once", "2026-03-02 10:00")
    world.worker.work()
    world.until("10:04")
    assert not world.schedule.list()
    assert world.schedule.add("once", world.report.s(2), when) == "unchanged"


@pytest.mark.parametrize(
    ("change", "keywords", "args"),
    [
        ({"trigger": crontab(minute=5)}, {}, (1,)),
        ({"trigger": 60}, {}, (1,)),
        ({"trigger": every(60, overlap="allow", args=[])}, {"overlap": None}, ()),
        ({"trigger": every(60, deadline=None)}, {"deadline": None}, (1,)),
        ({"schedule": None, "overlap": None}, {"schedule": None, "overlap": None}, (1,)),
    ],
)
def test_what_is_given_applies_and_the_rest_stays(world, change, keywords, args):
    before = {"catch_up": "all", "overlap": "skip", "schedule": "mail", "deadline": 600}
    world.schedule.add("a", world.report.s(1), every("1 day", **before))
    world.schedule.update("a", **change)
    entry = world.schedule.get("a")
    assert entry.keywords == {key: value for key, value in (before | keywords).items() if value}
    assert entry.args == args


@pytest.mark.parametrize("trigger", [cron("0 9 * * *"), every("day at 9am")])
def test_a_new_trigger_keeps_the_bounds(world, trigger):
    bounds = {"start": "2026-04-01", "until": "2026-04-03", "exclude": ["2026-04-02"]}
    world.schedule.add("a", "t", every("1 day", **bounds))
    world.schedule.update("a", trigger=trigger)
    planned = [run.planned for run in world.schedule.upcoming()]
    assert planned == [moment("2026-04-01 09:00"), moment("2026-04-03 09:00")]


def test_the_keys_of_arguments_keep_their_order(world):
    row = {"name": "Ana", "email": "a@example.com", "age": 3}
    world.schedule.add("a", world.report.s(row, **row), every("1 minute"))
    document, world = world.schedule.export().dumps(), World()
    world.schedule.import_(document)
    world.schedule.update("a", jitter=1)
    world.start()
    world.until("10:01:30")
    [message] = world.publisher.messages
    assert list(message.entry.args[0]) == list(message.entry.kwargs) == list(row)


def test_input_that_would_do_harm_in_silence_is_refused_or_reported(world):
    world.schedule.add("t1:a", world.report, every("1 day", options={"expires": "2020-01-01"}))
    with pytest.raises(InvalidSchedule, match='has no "entries"'):
        world.schedule.import_('{"anchorbeat": 2, "pauses": []}', sync="t1:")
    [problem] = world.schedule.check(stored=True)
    assert "expires=2020-01-01 00:00:00 has passed" in problem
    with pytest.raises(InvalidSchedule, match="sNaN"):
        world.schedule.add("b", world.report.s(Decimal("sNaN")), every("1 day"))
    assert world.schedule.import_('{"anchorbeat": 2, "entries": []}', sync="t1:").removed == 1


@pytest.mark.parametrize(
    "remove",
    [lambda s: s.remove("t1:a"), lambda s: s.remove_many("t1:"), lambda s: s.sync("t1:", [])],
)
@pytest.mark.parametrize("canceller", ["client", "leader"])
def test_removal_cancels_what_has_not_started(world, remove, canceller, monkeypatch):
    world.worker.concurrency, world.worker.duration = 1, lambda _: HOUR
    world.schedule.add("t1:a", world.report.s("old"), every("1 minute"))
    world.start()
    world.until("10:02:10")
    world.worker.work()  # One runs, and one is prefetched.
    world.until("10:03:10")
    world.stop()
    if canceller == "leader":  # As when the client is in an SQLAlchemy session.
        monkeypatch.setattr(type(world.repository), "after_commit", lambda *_: None)
    remove(world.schedule)
    world.sleep(1)
    world.schedule.add("t1:a", world.report.s("new"), every("1 day"))
    world.sleep(1)
    world.schedule.run_now("t1:a")
    if canceller == "leader":
        world.start()
    world.worker.concurrency = 10
    assert executed(world) == [("t1:a", "old"), ("t1:a", "new")]
    assert len(world.worker.running) == 2


@pytest.mark.parametrize("in_code", [False, True])
def test_a_hold_on_a_name_follows_a_rename_and_ends_with_the_entry(world, in_code):
    def put(name, **keywords):
        if not in_code:
            return world.schedule.add(name, "t", every("1 minute", **keywords))
        world.app.conf.beat_schedule = {}
        world.declare(name, every("1 minute", **keywords))
        return world.start()

    world.start()
    put("old")
    world.schedule.hold(name="old")
    put("new", renamed_from="old")
    world.until("10:03")
    assert not world.publisher.messages
    assert [hold.name for hold in world.schedule.holds()] == ["new"]
    if not in_code:
        world.schedule.remove("new")
        assert not world.schedule.holds()


@pytest.mark.parametrize(
    ("setting", "sent"), [(None, [3, 3, 1, 3]), ("latest", [1, 1, 1, 3]), ("none", [0, 0, 0, 3])]
)
def test_the_setting_is_the_catch_up_of_entries_that_name_none(world, setting, sent):
    world.declare("code", every("1 hour"))
    world.declare("stock", crontab(minute=0))
    world.schedule.add("stored", "t", every("1 hour"))
    world.schedule.add("named", "t", every("1 hour", catch_up="all"))
    world.start()
    world.stop()
    world.app.conf.anchorbeat_catch_up = setting
    world.until("13:30")
    world.start()
    assert [len(world.sent(name)) for name in ("code", "stored", "stock", "named")] == sent


def test_any_number_of_pauses_is_kept_for_a_trigger_that_no_leader_has_seen(world):
    world.declare("a", every("1 day"))
    world.start()
    world.stop()
    world.declare("a", every("1 minute"))
    context = engine_context(world.app, world.repository, world.publisher, clock=world.clock)
    waiting = Replica(context)
    for _ in range(30):
        world.schedule.pause("a")
        world.sleep(59)
        world.schedule.resume("a")
        world.sleep(1)
    waiting.run_once(world.sleep)
    assert world.sent("a") == []

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from types import MappingProxyType
from uuid import UUID

import pytest
from celery import Celery, chain, chord, group
from celery.beat import BeatLazyFunc
from celery.schedules import crontab

from anchorbeat import InvalidSchedule, Schedule, at, cron, every
from anchorbeat.errors import NewerFormat, UnknownEntry
from anchorbeat.store.tables import ENTRIES, FORMATS
from tests.control.world import moment


def write(world, codec, key, text):
    world.repository.transact(lambda tx: tx.put(codec, key, text))


def test_making_a_schedule_neither_configures_nor_finalizes_the_app():
    app = Celery(set_as_current=False)
    Schedule(app)
    assert not app.configured
    assert not app.finalized


def test_adding_imports_no_task_module(world):
    world.app.conf.imports = ["a_module_that_does_not_exist"]
    assert world.schedule.add("a", "elsewhere.task", every(60)) == "added"
    assert world.schedule.pause("a")
    assert world.schedule.remove("a")


def test_an_entry_is_owed_from_when_it_was_added_with_no_beat_running(world):
    world.schedule.add("a", world.report.s(), every("1 hour"))
    world.until("12:30")
    world.start()
    assert world.sent("a") == ["11:00", "12:00"]


def test_adding_the_same_again_writes_nothing(world):
    def add():
        return world.schedule.add("a", world.report.s((1, 2), b=1, a=2), cron("0 9 * * *"))

    add()
    before = world.rows()
    world.until("12:00")
    assert add() == "unchanged"
    assert world.rows() == before


def test_new_arguments_keep_what_is_owed(world):
    world.schedule.add("a", world.report.s(1), every("1 hour"))
    world.until("11:30")
    assert world.schedule.add("a", world.report.s(2), every("1 hour")) == "updated"
    world.start()
    assert world.sent("a") == ["11:00"]
    assert world.publisher.messages[0].entry.args == (2,)


def test_a_new_trigger_fires_nothing_from_before_the_edit(world):
    world.start()
    world.schedule.add("a", world.report, cron("0 23 * * *"))
    world.until("11:30")
    world.schedule.add("a", world.report, cron("25 * * * *"))
    world.until("12:30")
    assert world.sent("a") == ["12:25"]
    assert [outcome.kind for outcome in world.schedule.history("a")] == ["sent", "edited"]


@pytest.mark.parametrize("beat_is_down", [False, True])
@pytest.mark.parametrize(
    ("first_until", "expected"),
    [("11:30", ["11:00", "14:00"]), ("13:45", ["11:00", "12:00", "13:00", "14:00"])],
)
def test_a_later_until_neither_repeats_nor_loses_nor_invents_runs(
    world, beat_is_down, first_until, expected
):
    world.start()
    world.schedule.add("a", world.report, every("1 hour", until=moment(first_until)))
    world.until("11:10", step=600)
    if beat_is_down:
        world.stop()
    world.until("13:30", step=600)
    world.schedule.add("a", world.report, every("1 hour", until=moment("14:30")))
    if beat_is_down:
        world.start()
    world.until("15:30", step=600)
    assert world.sent("a") == expected


def test_a_one_off_runs_once_and_leaves_nothing(world):
    world.start()
    for name in ("kept", "moved", "cancelled"):
        world.schedule.add(name, world.report.s(name), at("2026-04-01 10:00"))
    world.until("2026-03-15 00:00", step=86400)
    world.start()
    world.schedule.add("moved", world.report.s("moved"), at("2026-04-03 10:00"))
    assert world.schedule.remove("cancelled")
    world.stop()
    world.until("2026-04-02 00:00")
    for day in ("03", "04", "05"):
        world.start()
        world.until(f"2026-04-{day} 00:00", step=3600)
    assert world.sent("kept", "%d %H:%M") == ["01 10:00"]
    assert world.sent("moved", "%d %H:%M") == ["03 10:00"]
    assert world.sent("cancelled") == []
    world.worker.work()
    world.until("2026-04-13 00:00", step=43200)
    assert not world.rows().keys() & {"entries", "paused", "outcomes", "progress", "runs"}


def test_a_one_off_in_the_past_is_sent_unless_it_says_otherwise(world):
    world.start()
    world.schedule.add("late", world.report, at(moment("08:00")))
    world.schedule.add("void", world.report, at(moment("08:00"), catch_up="none"))
    assert world.schedule.get("late").next_run == moment("08:00")
    world.until("10:05")
    world.worker.work()
    world.until("10:10")
    assert (world.sent("late"), world.sent("void")) == (["08:00"], [])
    assert [outcome.kind for outcome in world.schedule.history("void")] == ["missed"]
    assert world.schedule.list() == []


def test_runs_of_a_pause_are_not_caught_up_though_beat_was_down_throughout(world):
    world.schedule.add("a", world.report, every("1 hour"))
    assert world.schedule.pause("a", "incident")
    assert not world.schedule.pause("a")
    assert world.schedule.get("a").pause.note == "incident"
    world.until("12:30")
    assert world.schedule.resume("a")
    assert not world.schedule.resume("a")
    world.until("13:30")
    world.start()
    assert world.sent("a") == ["13:00"]


def test_removing_takes_the_pause_along(world):
    world.schedule.add("a", world.report, every(60))
    world.schedule.pause("a")
    assert world.schedule.remove("a")
    assert not world.schedule.remove("a")
    world.schedule.add("a", world.report, every(60))
    assert world.schedule.get("a").state == "active"


@pytest.mark.parametrize("where", ["beat_schedule", "decorator", "only in beat's code"])
def test_code_entries_can_be_paused_but_not_overwritten_or_removed(world, where):
    if where == "decorator":
        every(60, name="a")(world.report)
    else:
        world.declare("a", every(60))
    if where == "only in beat's code":
        world.start()
        world.app.conf.beat_schedule = {}
    with pytest.raises(InvalidSchedule, match="declared in code, so it cannot be overwritten"):
        world.schedule.add("a", world.report, every(5))
    with pytest.raises(InvalidSchedule, match="declared in code, so it cannot be removed"):
        world.schedule.remove("a")
    assert world.schedule.pause("a")


def test_a_stored_row_that_the_code_has_taken_over_can_be_removed(world):
    world.schedule.add("a", world.report, every(5))
    world.schedule.pause("a")
    world.declare("a", every(60))
    assert "is ignored" in world.schedule.check(stored=True)[0]
    assert world.schedule.remove("a")
    assert world.schedule.get("a").state == "paused"


@pytest.mark.parametrize("typed", ["digest:42", "Digest:421", "digets:421", " digest:421 "])
def test_a_mistyped_name_gets_a_suggestion(world, typed):
    world.schedule.add("digest:421", world.report, every(60))
    for operation in (world.schedule.pause, world.schedule.resume, world.schedule.run_now):
        with pytest.raises(UnknownEntry, match="Did you mean 'digest:421'"):
            operation(typed)


def test_a_garbled_row_is_listed_replaced_and_removed(world):
    write(world, ENTRIES, "a", "{")
    write(world, ENTRIES, "b", '{"task": 1}')
    assert [entry.state for entry in world.schedule.list()] == ["broken", "broken"]
    assert "garbled" in world.schedule.explain("a").findings[0]
    assert len(world.schedule.export().left_out) == 2
    assert world.schedule.add("a", world.report, every(60)) == "updated"
    assert world.schedule.remove("b")
    assert [entry.state for entry in world.schedule.list()] == ["active"]


def test_a_newer_format_is_left_alone(world):
    world.schedule.add("a", world.report, every(60))
    write(world, FORMATS, "format", "99")
    schedule, before = world.schedule, world.rows()
    for operation in (schedule.pause, schedule.resume, schedule.remove, schedule.run_now):
        with pytest.raises(NewerFormat):
            operation("a")
    with pytest.raises(NewerFormat):
        schedule.add("b", world.report, every(60))
    assert world.rows() == before


def test_a_write_that_loses_a_race_is_planned_again(world, monkeypatch):
    apply = world.store.apply

    def after_a_rival(changes, read):
        if any(ENTRIES.table in change.put for change in changes):
            monkeypatch.undo()
            world.schedule.add("a", world.report.s(1), every(60))
        return apply(changes, read)

    monkeypatch.setattr(world.store, "apply", after_a_rival)
    assert world.schedule.add("a", world.report.s(2), every(60)) == "updated"
    assert world.schedule.get("a").args == (2,)


def test_threads_share_one_schedule(world):
    schedule = world.schedule
    with ThreadPoolExecutor(8) as pool:
        effects = list(pool.map(lambda n: schedule.add(f"n{n % 20}", "t", every(60)), range(200)))
    assert effects.count("added") == schedule.counts().stored == 20


def circular():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({1: "a"}, "the key 1 in args is not text"),
        ({1: "a", "b": 2}, "the key 1 in args is not text"),
        ({1, 2}, "cannot be stored as JSON"),
        (float("nan"), "nan in args"),
        ([object()], "cannot be stored as JSON"),
        ([MappingProxyType({"a": 1})], "cannot be stored as JSON"),
        ([10**5000], "4300 digits"),
        ({"__type__": "uuid", "__value__": 1}, "Celery reserves"),
        (BeatLazyFunc(int), "BeatLazyFunc"),
        ("x" * 300_000, "the limit is 262,144"),
        (circular(), "nested more than 50"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_arguments_that_would_not_come_back_are_refused(world, value, cause):
    with pytest.raises(InvalidSchedule, match=f"Entry 'a': .*{cause}"):
        world.schedule.add("a", world.report.s(value), every(60))


@pytest.mark.parametrize(
    ("name", "trigger", "cause"),
    [
        ("a", every(60, when=bool), "when= is a function"),
        ("a", every(60, for_each=list), "for_each= is a function"),
        ("a", every(0.05), "at least 0.1 s"),
        ("a", every(60, name="b"), "keep one name"),
        ("a", every(60, args=[1, 2]), "do not fit billing.close_month"),
        ("a" * 501, every(60), "at most 500"),
        (" ", every(60), "not blank"),
        ("good", every(60), "Two entries are named 'good'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_one_refusal_stops_a_whole_bulk(world, name, trigger, cause):
    bulk = [("good", "shop.ping", every(60)), (name, "billing.close_month", trigger)]
    with pytest.raises(InvalidSchedule, match=cause):
        world.schedule.add_many(bulk)
    assert world.rows() == {}


def test_what_celery_can_send_as_json_comes_back_equal(world):
    args = (
        datetime(2030, 1, 1, tzinfo=UTC),
        date(2030, 1, 2),
        Decimal("1.10"),
        UUID(int=7),
        b"\xff",
    )
    world.schedule.add("a", world.report.s(*args).set(queue="mail"), crontab(minute=5))
    entry = world.schedule.get("a")
    assert (entry.args, entry.options) == (args, {"queue": "mail"})
    assert entry.next_run == moment("10:05")


def test_a_canvas_is_stored_as_data(world):
    step = world.report.s

    def canvases():
        return chain(step(1), step()), group(step(n) for n in (1, 2)), chord([step(1)], step())

    for expected in ("added", "unchanged"):
        for number, canvas in enumerate(canvases()):
            assert world.schedule.add(f"c{number}", canvas, every(60)) == expected
    assert [entry.steps for entry in world.schedule.list()] == [("shop.report",) * 2] * 3

"""What Celery lets pass, and input as people first type it."""

import asyncio
import logging
from contextlib import closing
from datetime import date

import pytest
from celery import Task, beat, chain

from anchorbeat import InvalidSchedule, Scheduler, at, cron, every
from anchorbeat.errors import InvalidSetting
from anchorbeat.service.runtime import Runtime
from tests.control.world import moment


class DryRun(Scheduler):
    def apply_entry(self, entry, producer=None): ...


@pytest.mark.parametrize(
    ("option", "remedy"),
    [
        ("queu", "did you mean 'queue'"),
        ("Queue", "did you mean 'queue'"),
        ("expiry", "did you mean 'expires'"),
        ("count_down", "did you mean 'countdown'"),
        ("overlpa", "did you mean 'overlap'"),
        ("kwargs", "beside options"),
    ],
)
def test_a_mistyped_option_is_reported_or_refused(world, option, remedy):
    world.declare("a", 60, options={option: "x"})
    [problem] = world.schedule.check()
    assert problem.startswith(f"Entry 'a': Celery has no option '{option}'")
    assert remedy in problem
    with pytest.raises(InvalidSchedule, match=remedy):
        world.schedule.add("b", "shop.report", every(60, options={option: "x"}))


def test_our_keyword_on_a_signature_is_refused(world):
    with pytest.raises(InvalidSchedule, match=r"every\(\.\.\., overlap="):
        world.schedule.add("a", world.report.s().set(overlap="skip"), 60)


def test_beat_warns_of_mistakes_and_starts(world, caplog):
    world.app.conf.beat_schedule = {}
    world.app.add_periodic_task(60, world.report.s(), name="nested", options={"queue": "x"})
    world.declare("step", 60, chain(world.report.s(), world.report.s().set(queu="x")))
    with caplog.at_level(logging.WARNING), closing(Runtime(world.app)):
        nested, step = (r.message for r in caplog.records if r.event == "mistake")
    assert "add_periodic_task(..., queue=" in nested
    assert "did you mean 'queue'" in step
    assert world.schedule.check() == [nested, step]


def test_custom_and_rare_options_pass(world):
    names = ["tenant", "once", "shard", "queue_hint", "expiration", "retries", "exchange_type"]
    world.declare("a", 60, options=dict.fromkeys(names, "1"))
    assert world.schedule.check() == []


def test_an_option_that_the_users_code_reads_is_no_slip(world):
    def route(name, args, kwargs, options, **_):
        return {"queue": options.get("queues", ["celery"])[0]}

    class Own(Task):
        def apply_async(self, *args, expiry=None, **options): ...

    world.app.conf.task_routes = [route]

    @world.app.task(name="own", base=Own, shared=False)
    def own(): ...

    world.declare("a", 60, "own", options={"queues": ["x"], "expiry": 1, "queu": "x"})
    [problem] = world.schedule.check()
    assert "no option 'queu'" in problem


@pytest.mark.parametrize("options", [{}, {"bind": True}, {"autoretry_for": [OSError]}])
def test_an_async_task_is_reported_unless_something_awaits_it(world, options):
    class Awaiting(Task):
        def __call__(self):
            return asyncio.run(self.run())

    async def fetch(*_): ...

    for name, base in [("bare", Task), ("awaited", Awaiting)]:
        world.app.task(name=name, base=base, shared=False, **options)(fetch)
        world.declare(name, 60, name)
    [problem] = world.schedule.check()
    assert problem.startswith("Entry 'bare': bare is an async def")
    world.app.conf.worker_pool = "some_package:AsyncPool"
    assert world.schedule.check() == []


def test_a_task_that_yields_is_reported(world):
    @world.app.task(name="rows", shared=False)
    def rows():
        yield 1

    world.declare("a", 60, "rows")
    [problem] = world.schedule.check()
    assert "rows has a yield" in problem


@pytest.mark.parametrize("hook", ["apply_entry", "apply_async", "send_task", "is_due", "sync"])
def test_an_override_that_would_never_be_called_is_refused(world, hook):
    mixin = type("Mixin", (), {hook: lambda *_: None})
    with pytest.raises(InvalidSetting, match=f"Mixin overrides {hook}"):
        type("Own", (mixin, Scheduler), {})(world.app)


@pytest.mark.parametrize(
    ("scheduler", "cause"), [(DryRun, "overrides apply_entry"), ("anchorbeat.Schedular", "import")]
)
def test_check_looks_at_the_scheduler_setting(world, scheduler, cause):
    world.app.conf.beat_scheduler = scheduler
    [problem] = world.schedule.check()
    assert cause in problem


def test_a_subclass_may_add_entries(world, caplog):
    class Own(Scheduler):
        def setup_schedule(self):
            super().setup_schedule()
            self.add(name="own", task="shop.report", schedule=every(60))

    world.app.conf.beat_schedule = {}
    with closing(Own(world.app)) as scheduler:
        scheduler.tick()
    assert world.schedule.get("own").name == "own"


def test_another_scheduler_is_told_that_it_cannot_run_a_recurrence(world):
    world.declare("a", every(60))
    with pytest.raises(InvalidSchedule, match="Set beat_scheduler = "):
        beat.Scheduler(world.app)


def test_units_as_keywords_mean_what_the_words_mean():
    assert every(minutes=5) == every("5 minutes")
    assert every(hours=1.5, seconds=0, overlap="skip") == every("90 minutes", overlap="skip")
    assert every(days=1) == every("1 day") != every("24 hours")


@pytest.mark.parametrize(
    ("write", "remedy"),
    [
        (lambda: every(), "say when"),
        (lambda: cron(), "say when"),
        (lambda: at(), "say when"),
        (lambda: every(minutes=0), "zero"),
        (lambda: every(hours=1, minutes=-5), "minutes=-5"),
        (lambda: every(minutes="five"), "minutes='five'"),
        (lambda: every(5, minutes=5), "keep one"),
        (lambda: every(minuts=5), "did you mean 'minutes'"),
        (lambda: every(hour=3), r"cron\("),
        (lambda: cron(minute=0, hour=3), "five fields"),
        (lambda: at(hour=3), r"cron\("),
        (lambda: every(moment("11:00")), r"at\("),
    ],
)
def test_another_librarys_habit_gets_the_remedy(write, remedy):
    with pytest.raises(InvalidSchedule, match=remedy):
        write()


def test_a_datetime_means_once(world):
    world.declare("in code", moment("10:04"))
    world.start()
    world.schedule.add("stored", "shop.report", moment("10:05"))
    world.until("10:10")
    assert (world.sent("in code"), world.sent("stored")) == (["10:04"], ["10:05"])
    world.schedule.add("day", "shop.report", date(2090, 1, 1))
    assert world.schedule.add("day", "shop.report", at(date(2090, 1, 1))) == "unchanged"
    with pytest.raises(InvalidSchedule, match=r"write at\('2090-01-01 09:00'\)"):
        world.schedule.add("text", "shop.report", "2090-01-01 09:00")


@pytest.mark.parametrize("method", ["hold", "release", "remove_many"])
def test_a_prefix_that_is_no_text_is_refused(world, method):
    with pytest.raises(InvalidSchedule, match="None cannot be part of a name"):
        getattr(world.schedule, method)(None)


def test_the_text_false_does_not_pause_an_entry(world):
    with pytest.raises(InvalidSchedule, match="paused='false' is not valid"):
        world.schedule.add("job", "work", every("hour"), paused="false")

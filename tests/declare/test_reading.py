import json
from datetime import UTC, timedelta

import pytest
from celery import chain, chord, group
from celery.beat import BeatLazyFunc, ScheduleEntry
from celery.schedules import BaseSchedule, crontab

from anchorbeat import InvalidSchedule, every
from anchorbeat.declare import declaration_problems, declared_entries, make_entry
from anchorbeat.model import canvas
from anchorbeat.model.entry import Policy


def only(app):
    (entry,) = declared_entries(app).values()
    return entry


def test_task_modules_are_imported(new_app, tmp_path, monkeypatch):
    (tmp_path / "declaring_tasks.py").write_text(
        "import anchorbeat, celery\n@anchorbeat.every(5)\n@celery.shared_task\ndef job(): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert only(new_app(imports=["declaring_tasks"])).name == "declaring_tasks.job"


@pytest.mark.parametrize("extra", [{}, {"last_run_at": None, "total_run_count": 3}])
@pytest.mark.parametrize("schedule", [30, 30.0, timedelta(seconds=30), crontab(minute=[1, 2])])
def test_a_stock_item(app, schedule, extra):
    lazy = BeatLazyFunc(int)
    item = {"args": [1, lazy], "kwargs": None, "options": {"queue": "q"}}
    app.conf.beat_schedule = {"n": {"task": "elsewhere", "schedule": schedule, **item, **extra}}
    entry = only(app)
    assert (entry.name, entry.task, entry.args, entry.since) == ("n", "elsewhere", (1, lazy), 0)
    assert (entry.kwargs, entry.options) == ({}, {"queue": "q"})
    assert entry.policy == Policy(catch_up="latest")
    assert only(app) is not entry


def test_a_schedule_entry_object(app):
    app.conf.beat_schedule = {"n": ScheduleEntry(task="t", schedule=9, args=None, app=app)}
    assert only(app).trigger.after(0) % 1_000_000 == 0
    assert only(app).args == ()


def test_equal_schedules_share_their_trigger_and_policy(app):
    app.conf.beat_schedule = {n: {"task": "t", "schedule": crontab(minute=5)} for n in "ab"}
    first, second = declared_entries(app).values()
    assert first.trigger is second.trigger
    assert first.policy is second.policy


def test_an_item_may_carry_our_keywords(app):
    ours = {"catch_up": "all", "jitter": 2, "schedule_name": "mail"}
    app.conf.beat_schedule = {"n": {"task": "t", "schedule": crontab(), **ours}}
    assert only(app).policy == Policy("all", jitter=2_000_000, schedule="mail")


def test_a_stock_items_task_id_is_dropped(app):
    app.conf.beat_schedule = {"n": {"task": "t", "schedule": 5, "options": {"task_id": "x"}}}
    assert only(app).options == {}


@pytest.mark.parametrize("signal", ["on_after_configure", "on_after_finalize"])
def test_add_periodic_task_in_a_handler(app, signal):
    @getattr(app, signal).connect
    def declare(sender, **_):
        sender.add_periodic_task(10, sender.signature("t", [1]), overlap="skip", expires=5)

    entry = only(app)
    assert (entry.name, entry.options, entry.policy.overlap) == ("t(1)", {"expires": 5}, "skip")


@pytest.mark.parametrize("signal", ["on_after_configure", "on_after_finalize"])
def test_a_refusal_that_celery_swallows_in_a_handler_still_stops_start_up(app, signal):
    @getattr(app, signal).connect
    def declare(sender, **_):
        sender.add_periodic_task(every(5, overlap="never"), sender.signature("t"))

    with pytest.raises(InvalidSchedule, match=r"declare: overlap='never'"):
        declared_entries(app)


def test_add_periodic_task_takes_the_recurrences_name_and_arguments(app):
    recurrence = every(5, name="n", args=[1], kwargs={"a": 1}, options={"queue": "q"})
    app.add_periodic_task(recurrence, app.signature("t", [2], {"a": 0, "b": 2}, priority=3))
    entry = only(app)
    assert (entry.name, entry.args, entry.kwargs) == ("n", (1, 2), {"a": 1, "b": 2})
    assert entry.options == {"queue": "q", "priority": 3}


@pytest.mark.parametrize("schedule", [5, every(5)])
def test_generated_names_are_short_and_free_of_addresses(app, schedule):
    for argument in ("x" * 600 + "a", "x" * 600 + "b", BeatLazyFunc(int)):
        app.add_periodic_task(schedule, app.signature("t", [argument]))
    first, second, lazy = declared_entries(app)
    assert first != second
    assert len(first) == 120
    assert lazy == "t(<celery.beat.BeatLazyFunc object>)"


@pytest.mark.parametrize("way", ["item", "add_periodic_task", "make_entry"])
@pytest.mark.parametrize(
    ("kind", "build"),
    [
        ("chain", lambda a, b, c: chain(a, b, c)),
        ("chain", lambda a, b, c: chain(a, group(each for each in (b, c)))),
        ("group", lambda a, b, c: group(each for each in (a, b, c))),
        ("chord", lambda a, b, c: chord([a, b], c)),
    ],
)
def test_a_canvas(app, way, kind, build):
    target = build(*(app.signature(name) for name in "abc")).set(priority=3)
    if way == "item":
        app.conf.beat_schedule = {"n": {"task": target, "schedule": 5}}
    elif way == "add_periodic_task":
        app.add_periodic_task(5, target)
    entry = make_entry("n", target, every(5), UTC) if way == "make_entry" else only(app)
    assert (entry.task, entry.kwargs, entry.options) == (f"celery.{kind}", {}, {"priority": 3})
    stored = json.loads(json.dumps(entry.canvas))
    assert [step["task"] for step in canvas.tasks(stored)] == ["a", "b", "c"]
    assert app.signature(stored).subtask_type == kind


def test_make_entry_takes_a_task_or_its_name(app):
    @app.task(name="t")
    def task(): ...

    assert [make_entry("n", target, every(5), UTC).task for target in (task, "t")] == ["t", "t"]


def test_make_entry_refuses_what_it_would_lose(app):
    for target, remedy in [
        (app.signature("t", immutable=True), "immutable"),
        (app.signature("t", task_id="x"), "task_id"),
        (group(), "empty"),
        (chord([app.signature("t")]), "no body"),
        (print, "not a task"),
    ]:
        with pytest.raises(InvalidSchedule, match=remedy):
            make_entry("n", target, every(5, args=[1]), UTC)


@pytest.mark.parametrize(
    ("backend", "expires", "expected"),
    [
        ("db+postgresql://nobody@127.0.0.1:1/none", 60, True),
        ("db+sqlite://", None, False),
        ("redis://127.0.0.1:1", 60, False),
        ("rpc://", 60, False),
        (None, 60, True),
    ],
)
def test_backend_cleanup_is_added_when_stock_beat_adds_it(new_app, backend, expires, expected):
    app = new_app(result_backend=backend, result_expires=expires)
    found = [(e.task, e.options, e.trigger.after(0)) for e in declared_entries(app).values()]
    assert found == [("celery.backend_cleanup", {"expires": 43200}, 4 * 3600 * 10**6)] * expected
    assert app._backend is None


def test_a_users_own_backend_cleanup_wins(new_app):
    own = {"celery.backend_cleanup": {"task": "mine", "schedule": 5}}
    assert only(new_app(result_expires=60, beat_schedule=own)).task == "mine"


@pytest.mark.parametrize(
    ("item", "remedy"),
    [
        (5, "5 is not a dict"),
        ({"task": "t"}, "no 'schedule'"),
        ({"schedule": 5}, "no 'task'"),
        ({"task": "", "schedule": 5}, "not a task"),
        ({"task": "t", "schedule": 0}, "0"),
        ({"task": "t", "schedule": True}, "True"),
        ({"task": "t", "schedule": crontab}, "an instance"),
        ({"task": "t", "schedule": BaseSchedule()}, "is_due"),
        ({"task": "t", "schedule": 5, "kwarg": {}}, "did you mean 'kwargs'"),
        ({"task": "t", "schedule": 5, "expires": 5}, "put it in options"),
        ({"task": "t", "schedule": 5, "tz": "UTC"}, r"every\(\.\.\., tz="),
        ({"task": "t", "schedule": 5, "args": "ab"}, "not a list"),
        ({"task": "t", "schedule": 5, "overlap": "no"}, "'skip'"),
        ({"task": "t", "schedule": every(5, name="other")}, "keep one"),
        ({"task": "t", "schedule": every(5), "options": {"task_id": "x"}}, "task_id"),
    ],
)
def test_a_bad_item_is_refused_by_name(app, item, remedy):
    app.conf.beat_schedule = {"good": {"task": "t", "schedule": 1}, "bad": item}
    with pytest.raises(InvalidSchedule, match=f"^Entry 'bad': .*{remedy}"):
        declared_entries(app)


def test_every_problem_is_listed(app):
    app.conf.beat_schedule = {"a": {}, "good": {"task": "t", "schedule": 1}, "b": {}}
    assert [problem[:9] for problem in declaration_problems(app)] == ["Entry 'a'", "Entry 'b'"]


@pytest.mark.parametrize("setting", ["timezone", "beat_schedule", "beat_cron_starting_deadline"])
def test_a_bad_setting_is_named(app, setting):
    app.conf.beat_schedule = {"n": {"task": "t", "schedule": crontab()}}
    app.conf[setting] = "Mars/Base"
    (problem,) = declaration_problems(app)
    assert setting in problem
    assert "Mars/Base" in problem

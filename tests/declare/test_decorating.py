import functools

import pytest
from celery import Task, shared_task

from anchorbeat import InvalidSchedule, cron, every
from anchorbeat.declare import declaration_problems, declared_entries


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def decorated(*decorators):
    def job(*args):
        return "done"

    return functools.reduce(lambda inner, decorator: decorator(inner), decorators[::-1], job)


def tasks_by_entry(app):
    return {name: entry.task for name, entry in declared_entries(app).items()}


@pytest.mark.parametrize("finalized", [False, True])
@pytest.mark.parametrize("above", [False, True])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"bind": True, "name": "named"}, {"autoretry_for": [OSError]}, {"shared": False}],
)
def test_either_order_with_either_task_decorator(app, finalized, above, shared, options):
    if finalized:
        app.finalize()
    as_task = (shared_task if shared else app.task)(**options)
    task = decorated(*([every(60), as_task, logged] if above else [as_task, logged, every(60)]))
    assert app.finalized == finalized
    assert finalized or not app.configured
    assert tasks_by_entry(app) == {task.name: task.name}
    assert task() == "done"


def test_pydantic_tasks(new_app):
    first, second = new_app(), new_app()
    first.finalize()
    decorated(first.task(name="t", pydantic=True, autoretry_for=[OSError]), every(60))
    assert (tasks_by_entry(first), tasks_by_entry(second)) == ({"t": "t"}, {})


def test_it_returns_what_it_was_given(app):
    for target in (decorated(app.task), decorated(shared_task)):
        assert every(60)(target) is target


def test_decorators_stack_on_both_sides(app):
    decorated(every(1, name="a"), app.task(name="t"), cron("@daily", name="b"), logged, every(3))
    assert tasks_by_entry(app) == {"a": "t", "b": "t", "t": "t"}


def test_a_wrapper_above_the_task(app):
    decorated(every(60), logged, app.task(name="t"))
    assert tasks_by_entry(app) == {"t": "t"}


def test_two_entries_with_one_name_ask_for_a_name(app):
    decorated(every(1), every(2), app.task(name="t"))
    with pytest.raises(InvalidSchedule, match=r"Two entries are named 't'.*name="):
        declared_entries(app)


def test_one_function_as_two_shared_tasks(app):
    function = decorated()
    shared_task(name="plain")(function)
    every(60)(shared_task(name="timed")(function))
    assert tasks_by_entry(app) == {"timed": "timed"}


def test_class_based_tasks(app):
    @every(60)
    class OnClass(Task):
        name = "class"

    class Heir(OnClass):
        name = "heir"

    class OnMethod(Task):
        name = "method"

        @every(60)
        def run(self): ...

    class OnInstance(Task):
        name = "instance"

    for kind in (OnClass, Heir, OnMethod):
        app.register_task(kind)
    every(60)(app.register_task(OnInstance()))
    assert set(declared_entries(app)) == {"class", "method", "instance"}


@pytest.mark.parametrize("finalized", [False, True])
@pytest.mark.parametrize("above", [False, True])
def test_a_copy_in_another_app_is_not_scheduled_but_a_shared_task_is(new_app, finalized, above):
    first, second = new_app(), new_app()
    if finalized:
        first.finalize()
    for decorators in ([every(60), first.task(name="own")], [every(60), shared_task(name="all")]):
        decorated(*(decorators if above else decorators[::-1]))
    assert set(declared_entries(second)) == {"all"}
    assert "own" in second.tasks
    assert set(declared_entries(first)) == {"all", "own"}


@pytest.mark.parametrize("above", [False, True])
@pytest.mark.parametrize("owner_first", [False, True])
def test_a_task_that_is_not_lazy_is_scheduled_by_its_own_app_only(new_app, above, owner_first):
    owner, other = new_app(), new_app()
    names = {f"t{number}" for number in range(20)}  # Celery copies tasks in no order.
    for name in names:
        decorators = [every(60), owner.task(name=name, lazy=False)]
        decorated(*(decorators if above else decorators[::-1]))
    (owner if owner_first else other).finalize()
    assert (set(declared_entries(owner)), set(declared_entries(other))) == (names, set())


@pytest.mark.filterwarnings("ignore")
def test_apps_that_use_the_same_task_name_keep_their_own_schedules(new_app):
    for number in range(6):
        app = new_app()
        decorated(app.task(name="t"), every(60, args=[number]))
        assert declared_entries(app)["t"].args == (number,)


def test_a_function_that_never_becomes_a_task_is_reported_while_it_lives(app):
    forgotten = decorated(every(60))
    (problem,) = declaration_problems(app)
    assert "decorated.<locals>.job has a schedule but is not a task" in problem
    del forgotten
    assert declaration_problems(app) == []


def test_a_decorator_that_hides_the_function_is_reported(app):
    def opaque(function):
        def wrapper():
            return function()

        return wrapper

    decorated(app.task(name="t", shared=False), opaque, every(60))
    (problem,) = declaration_problems(app)
    assert "functools.wraps" in problem


def test_what_cannot_be_decorated(app):
    with pytest.raises(InvalidSchedule, match="add_periodic_task"):
        every(60)(app.signature("a") | app.signature("b"))
    with pytest.raises(InvalidSchedule, match="decorate a task"):
        every(60)("proj.add")
    with pytest.raises(InvalidSchedule, match="args="):
        every(60)(functools.partial(decorated(app.task), 1))


@pytest.mark.parametrize("word", ["tz", "start", "until", "exclude"])
def test_a_time_keyword_is_not_taken_for_an_option(app, word):
    app.add_periodic_task(60, app.signature("t"), **{word: "2030-01-01"})
    with pytest.raises(InvalidSchedule, match=f"'{word}' is part of the schedule"):
        declared_entries(app)

import copy
import pickle
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from anchorbeat import InvalidSchedule, at, cron, every
from anchorbeat.declare.keywords import Callback
from anchorbeat.model.entry import Policy

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)


def always(run):
    return True


def yielding(run):
    yield False


def test_next_after_answers_in_the_zone_it_was_asked_in():
    tokyo = ZoneInfo("Asia/Tokyo")
    following = cron("0 18 * * *", tz="Europe/Paris").next_after(NOON.astimezone(tokyo))
    assert following.isoformat() == "2026-03-03T02:00:00+09:00"


def test_next_after_is_strict_and_ends():
    assert at(NOON).next_after(NOON - timedelta(microseconds=1)) == NOON
    assert at(NOON).next_after(NOON) is None


def test_next_after_refuses_a_naive_datetime():
    with pytest.raises(InvalidSchedule, match="with a zone"):
        every(60).next_after(datetime(2026, 1, 1))


def test_the_default_zone_is_read_when_asked_and_asking_does_not_fix_the_apps(app):
    nine = cron("0 9 * * *")
    assert nine.next_after(NOON).hour == 9
    app.conf.timezone = "Asia/Tokyo"
    assert nine.next_after(NOON).hour == 0
    assert app.timezone.key == "Asia/Tokyo"


def test_hashed_fields_follow_the_name():
    assert len({cron("#hourly", name=str(n)).next_after(NOON) for n in range(20)}) > 10
    assert cron("#hourly").next_after(NOON) == cron("#hourly").next_after(NOON)


def test_keywords_become_a_policy_as_people_type_them():
    recurrence = every(
        600,
        catch_up=" Latest",
        catch_up_limit=5,
        grace="2 minutes",
        jitter=timedelta(seconds=30),
        overlap="WAIT\n",
        when=always,
        schedule=" mail ",
    )
    assert recurrence.policy == Policy(
        "latest", 5, 120_000_000, 30_000_000, "wait", Callback("when", always), None, "mail"
    )
    assert every(600, jitter=0).policy == every(600, jitter=None).policy == Policy()


@pytest.mark.parametrize(
    "make",
    [
        lambda: every(
            "1 day", tz="Europe/Paris", args=[[1]], kwargs={"a": [2]}, when=Callback("when", always)
        ),
        lambda: cron("H 9 * * *", name="n", options={"queue": "q"}, exclude=[NOON.date()]),
        lambda: at(NOON),
    ],
)
def test_it_is_a_value(make):
    value = make()
    copies = [make(), copy.deepcopy(value), pickle.loads(pickle.dumps(value))]
    assert {value, *copies} == {value}
    assert value != every(7)


def test_it_cannot_be_changed():
    kwargs = {"a": 1}
    value = every(60, kwargs=kwargs)
    kwargs["a"] = 2
    assert value.kwargs == {"a": 1}
    with pytest.raises(TypeError):
        value.kwargs["a"] = 3
    with pytest.raises(AttributeError):
        value.name = "other"


def test_it_describes_itself():
    value = every("10 minutes", name="purge", jitter=30, overlap="skip")
    assert "every 10 minutes" in str(value)
    assert repr(value) == f"<Recurrence: {value}; name='purge'; jitter=30s; overlap='skip'>"


@pytest.mark.parametrize(
    ("keywords", "remedy"),
    [
        ({"catchup": "all"}, "did you mean 'catch_up'"),
        ({"timezone": "UTC"}, "did you mean 'tz'"),
        ({"queue": "mail"}, "put it in options"),
        ({"zzz": 1}, "use one of args, "),
        ({"catch_up": True}, "True .* 'all', 'latest', 'none'"),
        ({"overlap": "queue"}, "'queue' .* 'allow', 'skip', 'wait'"),
        ({"catch_up_limit": 0}, "from 1 up"),
        ({"catch_up_limit": True}, "whole number"),
        ({"jitter": -1}, "jitter"),
        ({"grace": "soon"}, "soon"),
        ({"when": True}, "function of the run"),
        ({"when": lambda: True}, "one parameter"),
        ({"when": yielding}, "always true"),
        ({"for_each": [1]}, "function of the run"),
        ({"name": " "}, "not blank"),
        ({"name": 7}, "7 cannot be a name"),
        ({"name": "x" * 501}, "at most 500"),
        ({"name": "\ud800"}, "surrogates"),
        ({"schedule": "x" * 41}, "1 to 40"),
        ({"schedule": "a\nb"}, "printable"),
        ({"args": "abc"}, r"write \['abc'\]"),
        ({"args": 0}, r"write \[0\]"),
        ({"kwargs": {1: 2}}, "text keys"),
        ({"options": {"task_id": "x"}}, "'task_id' .* remove it"),
        ({"options": {"producer": object()}}, "'producer' .* remove it"),
    ],
)
def test_bad_keywords_are_refused_with_the_remedy(keywords, remedy):
    with pytest.raises(InvalidSchedule, match=remedy):
        every(60, **keywords)


@pytest.mark.parametrize("decorator", [every, cron, at])
def test_a_decorator_without_a_time_is_refused(decorator):
    with pytest.raises(InvalidSchedule, match=f"as in @{decorator.__name__}"):
        decorator(always)

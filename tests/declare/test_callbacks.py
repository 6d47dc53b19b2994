import asyncio
import pickle
from functools import partial

import pytest

from anchorbeat import InvalidSchedule, every
from anchorbeat.declare import make_entry
from anchorbeat.model.message import user_functions


async def answer(value, run=None):
    await asyncio.sleep(0)
    return value


async def never(run):
    return await answer(False)


async def tenants(run):
    for tenant in "ab":
        yield await answer(tenant), [id(asyncio.get_running_loop())]


@pytest.mark.parametrize(
    ("when", "expected"),
    [
        (lambda run: answer(False), False),
        (lambda run: answer(True), True),
        (lambda run: answer(answer(False)), False),
        (never, False),
        (partial(answer, False), False),
        (lambda run: 0, 0),
    ],
)
def test_when_is_awaited(when, expected):
    assert every(5, when=when).policy.when(None) is expected


@pytest.mark.parametrize("when", [lambda run: never, lambda run: (False for _ in "a")])
def test_an_answer_that_is_always_true_is_an_error(when):
    with pytest.raises(InvalidSchedule, match="always true"):
        every(5, when=when).policy.when(None)


def test_for_each_may_be_a_coroutine():
    policy = every(5, for_each=lambda run: answer([(1, 2)])).policy
    assert list(policy.for_each(None)) == [(1, 2)]


def test_an_async_generator_keeps_one_event_loop():
    (first, loop), (second, later_loop) = every(5, for_each=tenants).policy.for_each(None)
    assert (first, second, later_loop) == ("a", "b", loop)


def test_entries_share_threads_only_if_they_share_code(app):
    def code(when):
        return user_functions(make_entry("n", "t", every(5, when=when), app.timezone))

    assert code(partial(answer, 1)) == code(partial(answer, 2))
    assert code(partial(answer, 1)) != code(partial(never))


def test_it_is_still_a_value():
    assert pickle.loads(pickle.dumps(every(5, when=never))) == every(5, when=never)

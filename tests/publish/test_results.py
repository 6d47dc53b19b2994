import weakref

import pytest
from celery import chain

from anchorbeat.model.header import HEADER, VERSION


@pytest.mark.parametrize(
    "settings",
    [{}, {"anchorbeat_always_apply_async": True}, {"task_routes": [lambda *_, **__: None]}],
)
def test_publishing_returns_each_queue(rig, redis_url, settings):
    rig = rig(redis_url, **settings)
    task = rig.task()
    entries = [rig.entry(), rig.entry(queue="mail"), rig.entry(queue="mail")]
    entries.append(rig.entry(task="celery.chain", canvas=chain(task.si(), task.si())))
    assert [message.result for message in rig.publish(*entries)] == ["celery", "mail", "mail", ""]
    assert [message.headers[HEADER]["version"] for message in rig.drain("mail")] == [VERSION] * 2


def test_nothing_is_kept_of_an_entry_that_beat_has_let_go(rig, redis_url):
    class Argument(dict):
        """A plain dict cannot have a weak reference."""

    rig = rig(redis_url)
    rig.task()
    entries = [rig.entry(args=(Argument(),)) for _ in range(2)]
    assert [message.result for message in rig.publish(*entries)] == ["celery"] * 2
    # The first message's arguments stay with the template that was learnt from it.
    argument = weakref.ref(entries[1].args[0])
    entries.clear()
    assert argument() is None

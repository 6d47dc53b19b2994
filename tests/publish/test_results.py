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

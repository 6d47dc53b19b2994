"""A task's own `apply_async` may choose not to publish, as those of lock libraries do."""

import logging

import pytest

from anchorbeat import every
from anchorbeat.model.message import SendError
from tests.beat.rig import Rig, events, instants


@pytest.mark.parametrize("overlap", ["allow", "skip", "wait"])
def test_a_declined_run_is_recorded_and_never_tried_again(overlap, caplog):
    caplog.set_level(logging.INFO, "anchorbeat")
    rig = Rig("09:59")
    rig.start({"job": every("hour", overlap=overlap)})
    rig.broker.setbacks["job"] = SendError("declined", "AlreadyQueued")
    rig.run_until("10:00")
    rig.broker.setbacks.clear()
    rig.run_until("11:30")
    assert rig.sent("job") == instants("11:00") and rig.broker.attempts["job"] == 2
    assert [(o.kind, o.detail) for o in rig.history("job")] == [
        ("declined", "AlreadyQueued"),
        ("sent", ""),
    ]
    assert [line.levelname for line in events(caplog, "declined")] == ["INFO"]

"""Bursts under `when` and overlap control."""

from collections import Counter
from threading import Event

import pytest

from anchorbeat import every
from anchorbeat.beat.backlog import Backlog
from anchorbeat.beat.threads import Threads
from tests.beat.rig import Rig, instants

NAMES = [f"{number:03}" for number in range(120)]


@pytest.fixture
def backlogged(monkeypatch):
    names, add = [], Backlog.add
    monkeypatch.setattr(
        Backlog, "add", lambda *call: names.append(call[1].entry.name) or add(*call)
    )
    return names


def test_each_run_is_asked_about_once_and_its_veto_is_on_record():
    rig, asked = Rig("09:59"), Counter()

    def when(run):
        asked[run.name] += 1
        return int(run.name) % 2 or run.scheduled_at.hour == 11

    rig.start(dict.fromkeys(NAMES, every("hour", when=when)))
    rig.run_until("10:01")
    rig.run_until("11:01")
    assert asked == dict.fromkeys(NAMES, 2)
    for name in NAMES[::2]:
        assert rig.sent(name) == instants("11:00")
        assert rig.skips(name) == [("veto", *instants("10:00", "10:00"), 1)]
    assert all(rig.sent(name) == instants("10:00", "11:00") for name in NAMES[1::2])


def test_a_when_that_raises_costs_no_other_run():
    rig = Rig("09:59")
    rig.start(dict.fromkeys(NAMES, every("hour", when=lambda run: 1 / (int(run.name) - 100))))
    rig.run_until("10:01")
    assert [name for name in NAMES if rig.sent(name) != instants("10:00")] == ["100"]
    assert [outcome.kind for outcome in rig.history("100")] == ["delayed"]


def test_a_when_that_hangs_holds_up_no_other_run():
    rig, released = Rig("09:59"), Event()
    code = dict.fromkeys(
        NAMES, every("hour", when=lambda run: run.name != "100" or released.wait())
    )
    replica = rig.start(code)
    rig.run_until("09:59:59")
    replica.context.offload = Threads().offload
    rig.run_until("10:05")
    assert [name for name in NAMES if rig.sent(name) != instants("10:00")] == ["100"]
    released.set()


def test_overlap_control_alone_needs_no_backlog(backlogged):
    rig = Rig("09:59")
    rig.start(dict.fromkeys(NAMES, every("hour", overlap="skip")))
    rig.run_until("10:01")
    assert all(rig.sent(name) == instants("10:00") for name in NAMES)
    assert not backlogged

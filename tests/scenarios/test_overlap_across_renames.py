"""Runs that were sent under an entry's earlier name take turns with those of its new name."""

from itertools import pairwise

import pytest

from anchorbeat import every
from anchorbeat.beat import handover
from anchorbeat.model.ledger import Ledger
from anchorbeat.model.record import part_of
from anchorbeat.store.tables import LEDGERS
from anchorbeat.triggers.instants import MINUTE
from tests.beat.rig import Crash, Rig, clock_times, instants, with_policy


def code(name, renamed_from=None, **keywords):
    hourly = every("hour", **{"overlap": "wait", **keywords})
    return {name: with_policy(hourly, renamed_from=renamed_from)}


def with_a_stray_message(**keywords):
    """Return a rig whose run of 09:00 was given up and overtaken, and that run's message."""
    rig = Rig("08:59")
    rig.start(code("old", **keywords))
    rig.inspector.strangers.add("other@host")
    rig.broker.after_each = lambda message: rig.broker.queue.clear()
    rig.run_until("09:05")
    rig.broker.after_each, rig.worker.duration = lambda message: None, lambda _: MINUTE
    rig.run_until("10:05")
    return rig, rig.broker.sent[0]


def running(rig):
    return clock_times(message.planned for message in rig.worker.running)


@pytest.mark.parametrize("keywords", [{}, {"for_each": lambda run: [("key", ())]}])
@pytest.mark.parametrize("names", [["old", "new"], ["old", "new", "newer"]])
def test_a_run_of_an_earlier_name_waits_for_one_of_the_present_name(names, keywords):
    rig, stray = with_a_stray_message(**keywords)
    for earlier, name in pairwise(names):
        rig.restart(code(name, earlier, **keywords))
    rig.run_until("11:00:05")
    rig.broker.queue.append(stray)
    rig.run_until("11:00:55")
    assert running(rig) == ["11:00"]
    rig.run_until("11:01:05")
    assert running(rig) == ["09:00"]


def test_a_keys_first_run_under_the_earlier_name_is_told_of_a_success_under_the_new_one():
    rig, keys = Rig("08:59"), {"overlap": "allow", "for_each": lambda run: [("key", ())]}
    rig.worker.is_behind = True
    rig.start(code("old", **keys))
    rig.run_until("09:00:05")
    rig.restart(code("new", "old", **keys))
    backfilled = Ledger(done=[tuple(instants("07:00", "08:00"))])
    rig.repository.put_many(LEDGERS, {("new", part_of("key")): backfilled})
    rig.worker.is_behind = False
    rig.run_until("09:01")
    assert list(rig.worker.last_success.values()) == instants("08:00")


@pytest.mark.parametrize("overlap", ["wait", "skip", "replace"])
def test_a_run_of_the_new_name_does_not_start_beside_one_of_the_earlier_name(overlap):
    rig, stray = with_a_stray_message(overlap=overlap)
    rig.worker.can_terminate = False
    rig.restart(code("new", "old", overlap=overlap), at="10:59:30")
    rig.broker.queue.append(stray)
    rig.run_until("11:00:20")
    assert running(rig) == ["09:00"]
    rig.run_until("11:00:50")
    assert running(rig) == ([] if overlap == "skip" else ["11:00"])


def test_a_run_that_arrives_in_the_middle_of_a_rename_takes_its_turn(monkeypatch):
    rig, stray = with_a_stray_message()
    rename = handover.rename

    def with_an_arrival(*arguments):
        progress = rename(*arguments)
        rig.broker.queue.append(stray)
        rig.worker.work()
        return progress

    monkeypatch.setattr(handover, "rename", with_an_arrival)
    rig.restart(code("new", "old"), at="10:59:30")
    rig.run_until("11:00:20")
    assert running(rig) == ["09:00"]


@pytest.mark.parametrize("next_code", [code("old"), {}])
def test_a_rename_that_is_cut_short_keeps_no_run_waiting(monkeypatch, next_code):
    rig, stray = with_a_stray_message()
    rename = handover.rename

    def fatal(*arguments):
        rename(*arguments)
        raise Crash

    monkeypatch.setattr(handover, "rename", fatal)
    rig.restart(code("new", "old"))
    rig.restart(next_code | {"other": every("day")}, at="10:06")
    rig.broker.queue.append(stray)
    rig.run_until("10:06:30")
    assert running(rig) == ["09:00"]

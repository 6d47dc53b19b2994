"""Something happens between two steps of the scheduler, or of a user's transaction."""

from unittest.mock import patch

import pytest

from anchorbeat import Schedule, at, every
from anchorbeat.beat import dispatcher
from anchorbeat.beat.checkpointer import Checkpointer
from anchorbeat.model.message import SendError
from anchorbeat.store import runs
from anchorbeat.store.tables import ENTRIES, INBOX, Changed
from anchorbeat.triggers.instants import SECOND
from tests.beat.rig import Crash, Rig, clock_times, instants, with_policy
from tests.control.world import new_app

OLD = {"old": every("hour")}
NEW = {"new": with_policy(every("hour"), renamed_from="old")}


def crash(*_):
    raise Crash


def sent_but_not_checkpointed():
    rig = Rig("09:59")
    rig.start(OLD)
    rig.worker.is_behind, rig.broker.after_each = True, crash
    rig.run_until("10:00:10")
    rig.broker.after_each = lambda message: None
    return rig


@pytest.mark.parametrize("then", [None, OLD, NEW], ids=["goes on", "rolled back", "restarted"])
def test_a_run_that_a_worker_gets_in_the_middle_of_a_rename_starts_once(then, monkeypatch):
    def save_after_the_worker(checkpointer):
        monkeypatch.undo()
        rig.worker.is_behind = False
        rig.worker.work()
        crash() if then else checkpointer.save()

    rig = sent_but_not_checkpointed()
    monkeypatch.setattr(Checkpointer, "save", save_after_the_worker)
    rig.start(NEW)
    if then:
        rig.start(then)
    rig.run_until("10:00:20")
    assert clock_times(message.planned for message in rig.worker.executed) == ["10:00"]
    assert rig.states("old" if then is OLD else "new") == ["succeeded"]


@pytest.mark.parametrize("time", ["09:00", "10:01:30"])
@pytest.mark.parametrize("trouble", [None, "refusal", "purge"])
def test_an_edit_into_a_one_off_that_is_committed_after_later_runs_is_sent_once(time, trouble):
    def hold_back(changes, read):
        if not any(ENTRIES.table in change.put for change in changes):
            return apply(changes, read)
        uncommitted.extend(changes)
        return apply([], read)._replace(committed=[True] * len(changes))

    rig, uncommitted = Rig("10:00:30"), []
    schedule, apply = Schedule(new_app(), store=rig.store, clock=rig.clock), rig.store.apply
    schedule.add("job", "shop.report", every("minute"))
    rig.start({})
    with patch.object(rig.store, "apply", hold_back):
        schedule.add("job", "shop.report", at(f"2026-03-02 {time}"))
    rig.run_until("10:02")
    earlier, rig.worker.is_behind = rig.broker.sent.copy(), trouble == "purge"
    if trouble == "refusal":  # The earlier runs are settled before the one-off can be sent.
        rig.broker.setbacks["job"] = SendError("refused")
    assert all(apply(uncommitted, {}).committed)
    rig.run_until("10:02:10")
    rig.broker.setbacks.clear()
    rig.broker.queue[:], rig.worker.is_behind = earlier, False
    rig.restart({})
    rig.run_until("10:05")
    assert rig.executed("job") == instants("10:01", "10:02", time)
    assert schedule.get("job") is None


def test_an_end_that_is_reported_while_its_run_is_being_signalled_is_signalled_too():
    def report_meanwhile(signal, sender, state=None, **_):
        told.extend([state] if state else [])
        if state == "interrupted":
            rig.worker_connection.is_down = False
            rig.worker.work()
        elif told.count(state) == 1:
            raise Crash

    rig, told = Rig("09:59"), []
    rig.signals.is_on, rig.signals.send = True, report_meanwhile
    rig.worker.duration = lambda _: 10 * SECOND
    rig.start(OLD)
    rig.run_until("10:00:01")
    rig.worker_connection.is_down = True
    rig.run_until("10:01")
    rig.start(OLD)
    rig.run_until("10:02")
    assert told == ["interrupted", "succeeded", "succeeded"]


def test_a_leader_that_is_replaced_while_it_reads_the_inbox_sends_nothing_that_is_held():
    def stall(codec, *args, **kwargs):
        if codec is INBOX:
            rig.replicas.remove(leader)
            rig.skip_to("10:00:10")
            rig.start(OLD)
        return due(codec, *args, **kwargs)

    rig = Rig("09:59:50")
    leader = rig.start(OLD)
    rig.skip_to("10:00")
    rig.operator.hold()
    due, leader.context.repository.due = leader.context.repository.due, stall
    leader.tick()
    assert not rig.broker.sent


def test_the_rest_of_a_fan_out_is_sent_if_the_leader_dies_as_it_is_resumed():
    def refuse_the_rest(message):
        rig.broker.setbacks["job"] = SendError("refused")

    rig, code = Rig("09:59"), {"job": every("hour", for_each=lambda run: [("a", ()), ("b", ())])}
    rig.start(code)
    rig.broker.after_each = refuse_the_rest
    rig.run_until("10:00")
    rig.operator.pause("job")
    rig.run_until("10:01")
    rig.broker.setbacks.clear()
    rig.operator.resume("job")
    with patch.object(Checkpointer, "confirm_lease", crash):
        rig.settle()
    rig.broker.after_each = lambda message: None
    rig.start(code)
    rig.run_until("10:02")
    assert [message.key for message in rig.worker.executed] == ["a", "b"]


def test_a_run_that_turns_up_after_a_rename_waits_for_the_one_that_is_running():
    rig, hourly = Rig("09:59"), every("hour", overlap="wait")
    rig.start({"old": hourly})
    rig.inspector.strangers.add("other@host")
    rig.broker.after_each = lambda message: rig.broker.queue.clear()
    rig.run_until("10:05")  # It is given up.
    rig.broker.after_each, rig.worker.duration = lambda message: None, lambda _: 60 * SECOND
    rig.run_until("11:00:05")
    rig.restart({"new": with_policy(hourly, renamed_from="old")})
    rig.broker.queue.append(rig.broker.sent[0])
    rig.run_until("11:00:55")
    assert rig.executed("old") == instants("11:00")
    rig.run_until("11:01:05")
    assert rig.executed("old") == instants("11:00", "10:00")


def test_a_leader_that_froze_over_a_removal_spares_the_next_entry_of_that_name(monkeypatch):
    def freeze(*arguments):
        monkeypatch.undo()
        rig.replicas.remove(frozen)
        rig.start({})
        rig.run_until("10:01:20")
        rig.operator.add("job", every("minute"))
        rig.worker.is_behind = False
        rig.run_until("10:02:10")
        rig.worker.is_behind = True
        rig.run_until("10:03:01")
        runs.cancel_unstarted(*arguments)

    rig = Rig("09:59:30")
    frozen = rig.start({})
    rig.operator.add("job", every("minute"))
    rig.worker.is_behind = True
    rig.run_until("10:00:01")
    rig.operator.remove("job")
    removal = Changed(["job"], "default", is_removal=True)
    rig.repository.transact(lambda tx: tx.put(INBOX, "removal", removal))
    monkeypatch.setattr(runs, "cancel_unstarted", freeze)
    frozen.tick()
    rig.worker.is_behind = False
    rig.run_until("10:03:10")
    assert rig.executed("job") == instants("10:02", "10:03")
    assert rig.states("job")[-2:] == ["succeeded", "succeeded"]


def test_a_run_with_a_condition_that_fills_a_batch_is_passed_at_once(monkeypatch):
    monkeypatch.setattr(dispatcher, "BATCH", 1)
    rig = Rig("09:59")
    leader = rig.start({"job": every("hour", when=lambda run: True)})
    rig.skip_to("10:00")
    while not rig.broker.sent:
        leader.tick()
    rig.signals.is_on = True
    rig.restart({})
    rig.run_until("10:00:10")
    assert [each["state"] for each in rig.signals.of("run_finished")] == ["succeeded"]


def test_a_replaced_leader_does_not_give_up_a_run_of_an_entry_that_its_code_lacks():
    rig = Rig("09:59")
    replaced = rig.start({})
    rig.worker.concurrency = 0
    rig.restart(OLD)
    rig.run_until("10:00:01")
    rig.operator.hold(until=rig.clock.now() + 60 * SECOND)
    rig.worker.kill()
    rig.worker.concurrency = 1
    rig.run_until("10:00:50")
    rig.skip_to("10:01:20")
    replaced.chores.recovery.resender.resend(["default"], "", set)
    rig.run_until("10:02")
    assert rig.states("old") == ["succeeded"]


def test_a_run_that_starts_while_its_entry_has_another_name_keeps_its_turn_after_a_rollback():
    rig, minutely = Rig("09:59:50"), every("minute", overlap="replace")
    rig.worker.is_behind, rig.worker.can_terminate = True, False
    rig.worker.duration = lambda _: 90 * SECOND
    rig.start({"old": minutely})
    rig.run_until("10:00:01")
    rig.restart({"new": with_policy(minutely, renamed_from="old")})
    rig.worker.is_behind = False
    rig.run_until("10:00:10")
    rig.restart({"old": minutely})
    rig.run_until("10:01:10")
    assert rig.executed("old") == instants("10:00")

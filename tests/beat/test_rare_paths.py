"""A late commit, fan-outs that end oddly, a hung trigger, and a tick's other broker."""

from threading import Event
from time import sleep

from anchorbeat import at, every
from anchorbeat.beat.chores import settler
from anchorbeat.beat.threads import Threads
from anchorbeat.model.history import History
from anchorbeat.model.record import RunKey, RunRecord, Step
from anchorbeat.store import runs
from anchorbeat.store.tables import HISTORY, RUNS
from anchorbeat.triggers.instants import HOUR, SECOND
from tests.beat.operator import Operator
from tests.beat.rig import HandClock, Rig, instant, instants
from tests.beat.test_slow_code import PATIENCE, Hourly


def test_a_one_off_that_is_committed_after_its_names_removal_was_seen_is_sent():
    rig = Rig("10:00")
    rig.start({})
    rig.operator.add("job", at("2026-03-02 12:00"))
    rig.run_until("10:01")
    rig.operator.remove("job")
    rig.skip_to("10:01:05")
    rig.run_until("10:02")
    Operator(rig.repository, HandClock(instant("10:01:01"))).add("job", at("2026-03-02 09:00"))
    rig.run_until("10:03")
    rig.restart({}, at="10:04")
    assert rig.sent("job") == rig.executed("job") == instants("09:00")
    assert rig.states("job") == ["succeeded"]


def test_a_fan_out_whose_items_were_all_skipped_is_a_skip():
    history, planned = History("job"), instant("10:00")
    for part in "ab":
        record = RunRecord(planned)
        record.steps, record.finished_at = {0: Step("skipped")}, planned + SECOND
        history.add_record(RunKey("job", planned, "", part), record)
    history.sum_up(planned, "", is_complete=True)
    assert [(each.kind, each.last, each.runs) for each in history.outcomes] == [
        ("overlap", planned, 1)
    ]


def fan_out_whose_items_are_lost():
    """Return a rig whose beat has not yet settled that, and the two messages."""
    rig = Rig("09:59:50")
    rig.signals.is_on = rig.worker.is_away = True
    replica = rig.start({"job": every("hour", for_each=lambda run: [("a", ()), ("b", ())])})
    rig.run_until("10:00:05")
    for key, record in runs.records_of(rig.repository, "job"):
        record.give_up("lost", rig.clock.now())
        rig.repository.put_many(RUNS, {key: record})
    messages, rig.broker.queue[:] = rig.broker.queue.copy(), []
    rig.worker.is_away = False
    return rig, replica, messages


def test_a_fan_out_has_not_succeeded_while_an_item_that_turned_up_during_settling_runs():
    rig, replica, messages = fan_out_whose_items_are_lost()
    rig.worker.duration = lambda message: HOUR * (message.key == "b")
    send = rig.signals.send

    def turn_up(signal, sender, **arguments):  # Signals are sent just before the commit.
        rig.broker.queue += [messages.pop() for _ in range(len(messages))]
        rig.worker.work()
        return send(signal, sender, **arguments)

    rig.signals.send = turn_up
    settler.settle(replica.context, "default")
    assert len(rig.worker.executed) == 2
    assert [each.state for each in rig.repository.get(HISTORY, "job").sent] == ["running"]


def test_one_item_that_turns_up_after_its_run_has_left_the_history_is_no_success_of_the_run():
    rig, replica, [first, _] = fan_out_whose_items_are_lost()
    replica.context.history_length = 1
    rig.run_until("11:01")
    rig.broker.queue.append(first)
    rig.run_until("11:02")
    assert rig.worker.executed[-1] is first
    assert [each["state"] for each in rig.signals.of("run_finished")] == ["lost", "succeeded"]


def test_a_trigger_that_hangs_does_not_keep_other_runs_from_history(monkeypatch):
    monkeypatch.setattr("anchorbeat.beat.chores.settler._TRIGGER_TIMEOUT_SECONDS", 0.05)
    rig, opened = Rig("09:59:50"), Event()
    rig.signals.is_on = True
    slow = every(Hourly(lambda: opened.wait(PATIENCE) or 1 / 0), deadline=60)
    replica = rig.spawn({"slow": slow, "fine": every(10)})
    replica.context.offload = Threads().offload
    try:
        for _ in range(5):
            replica.serve(rig.clock.now())
            rig.clock.advance(3 * SECOND)
            replica.keep_leases()
        replica.serve(rig.clock.now())
        rig.worker.work()
        settler.settle(replica.context, "default")
        assert [each.state for each in rig.repository.get(HISTORY, "fine").sent] == ["succeeded"]
        assert [answer.done() for answer, _ in replica.context.asked.values()] == [False]
    finally:
        opened.set()


def test_a_leader_hears_of_a_tick_with_another_broker():
    rig = Rig("10:00")
    leader = rig.start({}, broker=("redis://staging",))
    tick = rig.spawn({}, broker=("redis://production",))
    assert not tick.run_once(sleep)
    assert tick.electors["default"].broker_conflict
    tick.close()
    rig.clock.advance(16 * SECOND)  # A leader looks at its standbys every 15 seconds.
    rig.settle()
    assert "redis://production" in "".join(leader.context.alerts.current.values())

"""A late commit, a fan-out that workers skip whole, a hung trigger, and a tick's other broker."""

from threading import Event
from time import sleep

from anchorbeat import at, every
from anchorbeat.beat.chores import settler
from anchorbeat.beat.threads import Threads
from anchorbeat.model.history import History
from anchorbeat.model.record import RunKey, RunRecord, Step
from anchorbeat.store.tables import HISTORY
from anchorbeat.triggers.instants import SECOND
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

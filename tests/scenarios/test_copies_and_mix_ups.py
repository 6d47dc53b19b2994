"""A store that is copied into another environment, and two apps that share one by mistake."""

import logging

import pytest

from anchorbeat import Schedule, every
from anchorbeat.store.tables import LEASES
from tests.beat.rig import Rig, instants
from tests.control.world import new_app

CODE = {"job": every("10 minutes"), "other": every("10 minutes", schedule="reports")}
OLD, NEW = ("amqp://production",), ("amqp://staging",)


def problems(rig, word):
    status = Schedule(new_app(), store=rig.store, clock=rig.clock, declared={}).status()
    return [problem for problem in status.problems if word in problem]


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize(
    ("store", "broker", "back_at", "is_copy"),
    [
        ("memory://staging", NEW, "10:05", True),
        ("memory://staging", NEW, "10:00:50", False),
        ("memory://staging", OLD, "10:05", False),
        ("memory://", NEW, "10:05", False),
    ],
)
def test_only_a_new_store_and_broker_after_a_pause_are_taken_for_a_copy(
    store, broker, back_at, is_copy, is_killed, caplog
):
    rig = Rig("09:55")
    leader = rig.start(CODE, broker=OLD)
    rig.run_until("09:59")
    rig.replicas.remove(leader) if is_killed else rig.stop(leader)
    rig.store.location = store
    rig.skip_to(back_at)
    rig.start(CODE, broker=broker)
    assert bool(rig.broker.sent) != is_copy
    assert bool(problems(rig, "schedule release")) == is_copy
    assert ("seems to be a copy" in caplog.text) == is_copy
    rig.operator.release()
    rig.stop(rig.replicas[0])
    rig.skip_to("10:15")
    rig.start(CODE, broker=broker)
    assert rig.sent("job") == rig.sent("other") == instants("10:00", "10:10")


def test_a_copy_from_before_leaders_recorded_their_store_is_held_too():
    rig = Rig("09:55")
    rig.stop(rig.start({"job": every("hour")}, broker=OLD))
    old = rig.repository.get(LEASES, "default")._replace(store="")
    rig.repository.transact(lambda tx: tx.put(LEASES, "default", old))
    rig.skip_to("11:00")
    rig.start({"job": every("hour")}, broker=NEW)
    assert not rig.broker.sent


def test_a_schedule_that_has_long_had_no_leader_does_not_stop_the_others():
    rig = Rig("09:55")
    rig.stop(rig.start(CODE, broker=OLD))
    rig.store.location = "memory://moved"
    rig.start(CODE, served=["default"], broker=NEW)
    rig.run_until("10:10")
    rig.start(CODE, served=["reports"], broker=NEW)
    assert rig.sent("other") == instants("10:00", "10:10")


@pytest.mark.parametrize(("name", "queue"), [("theirs", "celery"), ("job", "theirs")])
def test_a_standby_whose_work_is_not_done_for_five_minutes_is_an_error(name, queue, caplog):
    def errors():
        return [each.getMessage() for each in caplog.records if each.levelno == logging.ERROR]

    rig = Rig("10:00")
    leader = rig.start({"job": every("minute")}, default_queue="celery")
    rig.start({name: every("minute")}, default_queue=queue)
    rig.run_until("10:04:50")
    assert not errors() and not problems(rig, "theirs")
    rig.run_until("10:05:30")
    assert len(errors()) == 1 and problems(rig, "theirs") == errors()
    rig.stop(leader)
    rig.run_until("10:06")
    assert not problems(rig, "theirs")


@pytest.mark.parametrize("broker", [OLD, NEW])
def test_a_killed_standby_is_listed_no_longer_for_having_had_a_problem(broker):
    def standbys():
        status = Schedule(new_app(), store=rig.store, clock=rig.clock, declared={}).status()
        return status.schedules[0].standbys

    rig = Rig("10:00")
    rig.start(CODE, broker=OLD)
    rig.replicas.remove(rig.start(CODE, broker=broker))
    assert standbys() and bool(problems(rig, "staging")) == (broker == NEW)
    rig.run_until("10:00:05")
    assert not standbys() and not problems(rig, "staging")

"""Stored state that is garbled, deleted, or from a later release."""

import pytest

from anchorbeat import every
from anchorbeat.errors import NewerFormat
from anchorbeat.model.record import RunKey
from anchorbeat.store import tables
from anchorbeat.triggers.instants import MINUTE
from tests.beat.rig import Rig, clock_times, events, instant, instants
from tests.fast import sampled

CODE = {"job": every("10 minutes"), "other": every("10 minutes", overlap="wait")}
ALL_RUNS = ["10:00", "10:10", "10:20", "10:30"]
RUBBISH = [
    "",
    "\ufffd{",
    "null",
    "[]",
    '{"a":1}',
    '[1,[2],[["x"]],[[]]]',
    '[1,["x",2],[]]',
    "9" * 30,
]
ROWS = {
    "format": (tables.FORMATS, "format"),
    "identity": (tables.META, "store"),
    "lease": (tables.LEASES, "default"),
    "heartbeat": (tables.HEARTBEATS, "default"),
    "checkpoint": (tables.CHECKPOINTS, "default"),
    "handover": (tables.HANDOVERS, "default"),
    "standby": (tables.STANDBYS, "default:gone"),
    "declared": (tables.DECLARED, "job"),
    "departed": (tables.DECLARED, "gone"),
    "pauses": (tables.PAUSES, "job"),
    "history": (tables.HISTORY, "job"),
    "progress": (tables.PROGRESS, "job"),
    "entry": (tables.ENTRIES, "stored"),
    "latest": (tables.LATEST, ("other", "")),
    "record": (tables.RUNS, RunKey("other", instant("10:10"))),
}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("row", ROWS)
def test_a_damaged_row_costs_no_later_run_and_repeats_none(row, restarts):
    """Each row gets each text once: half of them with a restart, and half without."""
    texts = RUBBISH[: -1 if row == "format" else None]
    for text in sampled([*texts[restarts::2], None]):
        rig = Rig("10:05")
        rig.stride = 10 * MINUTE
        rig.start(CODE)
        rig.run_until("10:15")
        rig.write(*ROWS[row], text)
        if restarts:
            rig.restart(CODE)
        rig.run_until("10:30")
        for name in CODE:
            assert clock_times(rig.executed(name)) == ALL_RUNS[1:]
        assert [outcome.last for outcome in rig.history("job")][-2:] == instants("10:20", "10:30")


@pytest.mark.parametrize("text", RUBBISH)
@pytest.mark.parametrize("codec", [tables.INBOX, tables.NOTES, tables.RUNS])
def test_a_garbled_row_that_waits_for_the_leader_is_passed_over(codec, text):
    rig = Rig("09:55")
    rig.start({**CODE, "vetoed": every("10 minutes", when=lambda run: False)})
    rig.skip_to("10:00")
    rig.replicas[0].serve(rig.clock.now())
    rig.worker.work()
    rig.operator.pause("nothing")
    for key in rig.rows()[codec.table.name]:
        rig.write(codec, codec.key_of(key), text)
    rig.run_until("10:10:30")
    assert clock_times(rig.executed("job")) == clock_times(rig.executed("other")) == ALL_RUNS[:2]
    assert codec.table.name not in rig.rows()


def test_a_wiped_store_is_rebuilt_from_what_the_replica_remembers(caplog):
    rig = Rig("09:55")
    rig.start(CODE)
    rig.run_until("10:15")
    rig.restore({})
    rig.skip_to("10:25")
    rig.run_until("10:25:01")
    assert clock_times(rig.sent("job")) == clock_times(rig.executed("job")) == ALL_RUNS[:3]
    assert "gone back in time" in events(caplog, "damage")[0].getMessage()


@pytest.mark.parametrize("is_wiped", [False, True])
def test_a_store_that_loses_writes_repeats_no_run_and_drops_none_that_is_queued(is_wiped):
    rig = Rig("09:55")
    rig.start(CODE)
    rig.run_until("10:05")
    snapshot = {} if is_wiped else rig.rows()
    rig.run_until("10:15")
    rig.worker.is_away = True
    rig.run_until("10:21")
    rig.restore(snapshot)
    rig.run_until("10:22")
    rig.worker.is_away = False
    rig.run_until("10:35")
    assert clock_times(rig.executed("job")) == clock_times(rig.executed("other")) == ALL_RUNS


@pytest.mark.parametrize("state", ["queued", "running"])
def test_a_run_whose_end_the_store_has_lost_is_not_repeated_and_blocks_nothing(state):
    rig = Rig("09:59")
    rig.worker.is_behind, rig.worker.duration = state == "queued", lambda _: MINUTE
    rig.start(CODE)
    rig.run_until("10:00:05")
    snapshot, rig.worker.is_behind = rig.rows(), False
    rig.run_until("10:05")
    rig.restore(snapshot)
    rig.run_until("10:11:05")
    for name in CODE:
        assert clock_times(rig.executed(name)) == ALL_RUNS[:2]
        assert rig.states(name) == ["untracked", "succeeded"]


def test_after_a_rollback_what_is_listed_is_what_runs(caplog):
    rig = Rig("09:55")
    rig.start({})
    snapshot = rig.rows()
    rig.operator.add("gone", every("minute"))
    rig.run_until("09:56:30")
    rig.restore(snapshot)
    rig.operator.add("first", every("minute"))
    rig.operator.add("second", every("minute"))
    rig.run_until("09:57:30")
    assert [message.name for message in rig.worker.executed] == ["gone", "first", "second"]
    [line] = events(caplog, "damage")
    assert line.levelname == "ERROR"


def test_a_run_whose_record_a_rollback_has_lost_still_starts_after_a_second_rollback():
    rig = Rig("09:59")
    rig.worker.is_behind = True
    rig.start({"job": every("hour")})
    for lost_at, noticed_by in (("10:00:05", "10:01"), ("10:02", "10:03")):
        snapshot = rig.rows()
        rig.run_until(lost_at)
        rig.restore(snapshot)
        rig.run_until(noticed_by)
    rig.worker.is_behind = False
    rig.run_until("10:05")
    assert rig.executed("job") == instants("10:00")


def test_a_garbled_stored_entry_is_reported_and_the_others_run(caplog):
    rig = Rig("09:55")
    for name in ("bad", "good"):
        rig.operator.add(name, every("10 minutes"))
    rig.write(tables.ENTRIES, "bad", '{"task": "t"}')
    rig.start({})
    rig.run_until("10:00")
    assert rig.sent("good") == instants("10:00")
    assert "'bad'" in events(caplog, "damage")[0].getMessage()


def test_a_stored_entry_of_which_the_leader_was_never_told_is_found():
    rig = Rig("09:55")
    rig.start({})
    rig.operator.add("late", every("10 minutes"))
    rig.write(tables.INBOX, *rig.rows()["inbox"], None)
    rig.write(tables.PROGRESS, "late", None)
    rig.run_until("09:56")
    rig.run_until("10:00")
    assert rig.sent("late") == instants("10:00")


def test_a_newer_format_is_refused_and_left_alone():
    rig = Rig("09:55")
    rig.write(tables.FORMATS, "format", str(tables.FORMAT + 1))
    before = rig.rows()
    replica = rig.start(CODE)
    rig.run_until("09:55:05")
    assert f"format {tables.FORMAT + 1}" in replica.context.alerts.current["the store"]
    with pytest.raises(NewerFormat):
        replica.run_once(sleep=lambda seconds: None)
    replica.close()
    assert rig.rows() == before

"""Stored state that is garbled, deleted, or from a later release."""

import json
from datetime import UTC

import pytest

from anchorbeat import every
from anchorbeat.errors import NewerFormat
from anchorbeat.integration.declare import make_entry
from anchorbeat.integration.declare.stored import dump_entry, stamped
from anchorbeat.model import records
from anchorbeat.model.records import CHANGES, ENTRIES, JOURNAL, META, SCHEDULES, Notice
from anchorbeat.repository import overlap
from anchorbeat.stores.base import Change, Swap
from anchorbeat.stores.memory import MemoryStore
from tests.engine.rig import Rig, clock_times, events, instants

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
ROWS = [
    (META, "format"),
    (META, "schedule:default"),
    (META, "folded"),
    (SCHEDULES, "lease:default"),
    (SCHEDULES, "pulse:default"),
    (SCHEDULES, "checkpoint:default"),
    (records.STANDBYS, "default:gone"),
    (records.ROSTER, "job"),
    (records.ROSTER, "gone"),
    (records.PAUSES, "job"),
    (records.HISTORY, "job"),
    (records.gaps_table("default"), "job"),
    (ENTRIES, "stored"),
]


def outlives(damage, *, restarts):
    rig = Rig("09:55")
    rig.start(CODE)
    rig.run_until("10:15")
    damage(rig.store)
    if restarts:
        rig.restart(CODE)
    rig.run_until("10:35")
    assert clock_times(rig.executed("job")) == clock_times(rig.executed("other")) == ALL_RUNS
    assert [outcome.last for outcome in rig.history("job")][-2:] == instants("10:20", "10:30")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("table", "key"), ROWS)
def test_a_damaged_row_costs_no_later_run_and_repeats_none(table, key, restarts):
    for text in [None, *RUBBISH[: -1 if key == "format" else None]]:
        change = Change(put={table: {key: text}})
        outlives(lambda store, change=change: store.commit(change), restarts=restarts)


@pytest.mark.parametrize("log", [CHANGES, JOURNAL])
def test_a_garbled_log_record_is_passed_over(log):
    outlives(lambda store: store.commit(Change(append={log: RUBBISH})), restarts=False)


@pytest.mark.parametrize("text", RUBBISH)
def test_a_garbled_flight_blocks_nothing(text):
    key = overlap.flight_key("other", None)
    outlives(lambda store: store.swap([Swap(key, *store.peek([key]), text, 999)]), restarts=False)


def test_a_wiped_store_is_rebuilt_from_what_the_replica_remembers(caplog):
    rig = Rig("09:55")
    rig.start(CODE)
    rig.run_until("10:15")
    rig.connection.store = MemoryStore(rig.clock.now)
    rig.skip_to("10:25")
    rig.run_until("10:25:01")
    assert clock_times(rig.sent("job")) == ALL_RUNS[:3]
    assert "checkpoint" in events(caplog, "damage")[0].getMessage()


def store_entry(rig, name, notices=()):
    recurrence = every("10 minutes")
    entry = make_entry(name, "task", recurrence, UTC).owed_from(rig.clock.now())
    row = {name: stamped(dump_entry(entry, recurrence.rule), entry.since)}
    rig.store.commit(Change(put={ENTRIES: row}, append={CHANGES: list(notices)}))


def test_a_garbled_stored_entry_is_reported_and_the_others_run(caplog):
    rig = Rig("09:55")
    rig.store.commit(Change(put={ENTRIES: {"bad": '{"task": "t"}'}}))
    store_entry(rig, "good")
    rig.start({})
    rig.run_until("10:00")
    assert rig.sent("good") == instants("10:00")
    assert "'bad'" in events(caplog, "damage")[0].getMessage()


def test_a_leader_that_has_missed_notices_reads_everything_again():
    rig = Rig("09:55")
    rig.start({})
    store_entry(rig, "late", [Notice(["late"], [], []).dump(), Notice([], [], []).dump()])
    rig.store.commit(Change(keep={CHANGES: 1}))
    rig.run_until("10:00")
    assert rig.sent("late") == instants("10:00")


@pytest.mark.parametrize(
    "put",
    [{META: {"format": "2"}}, {SCHEDULES: {"checkpoint:default": json.dumps({"format": 2})}}],
)
def test_a_newer_format_is_refused_and_left_alone(put):
    rig = Rig("09:55")
    rig.store.commit(Change(put=put))
    replica = rig.start(CODE)
    rig.run_until("09:55:05")
    assert "format 2" in replica.context.alerts.current["the store"]
    with pytest.raises(NewerFormat):
        replica.run_once(sleep=lambda seconds: None)
    replica.close()
    assert not rig.connection.calls["commit"]

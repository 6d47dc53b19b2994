"""What an older leader had reached, owed, paused and recorded all carries over."""

from datetime import UTC

import pytest

from anchorbeat import every
from anchorbeat.declare import make_entry
from anchorbeat.errors import StoreUnavailable
from anchorbeat.store import Repository, upgrade
from anchorbeat.store.tables import FORMAT, HISTORY, LEDGERS, PAUSES, PROGRESS
from anchorbeat.store.upgrade import paging
from anchorbeat.triggers.instants import HOUR, MINUTE
from tests.beat.rig import Crash, Rig, clock_times, events, instant, instants
from tests.fast import sampled
from tests.upgrade.old_store import OldRig

TEN = every("10 minutes")
EVERY_TEN = {"every": "10 minutes"}
OLD_TABLES = ["schedules", "standbys", "roster", "pauses", "history", "gaps:default"]


def test_a_burst_goes_on_from_the_name_that_the_cursor_had_reached():
    rig, code = OldRig("10:00", cursor_name="b"), dict.fromkeys("abc", TEN)
    rig.enrol(code, "09:00")
    rig.restart(code, at="10:10")
    assert [clock_times(rig.sent(name)) for name in "abc"] == [
        ["10:10"],
        ["10:10"],
        ["10:00", "10:10"],
    ]


def test_a_gap_is_owed_but_not_from_before_the_entry_was():
    rig = OldRig("10:00")
    rig.enrol({"behind": TEN}, "09:00")
    rig.store_entry("edited", EVERY_TEN, instant("09:55"))
    for name in ("behind", "edited"):
        rig.put("gaps:default", name, instant("09:40"))
    rig.start({"behind": TEN})
    assert clock_times(rig.sent("behind")) == ["09:50", "10:00"]
    assert clock_times(rig.sent("edited")) == ["10:00"]


def test_an_entry_that_the_leader_had_not_heard_of_is_owed_from_when_it_was_added():
    rig = OldRig("10:00")
    for name in ("heard", "unheard"):
        rig.store_entry(name, EVERY_TEN, instant("09:59"))
    rig.store_entry("never led", EVERY_TEN, instant("09:45"), schedule="reports")
    rig.store_entry("overdue", {"at": "2026-03-02T09:30:00"}, instant("09:30") - 1)
    rig.append("changes", {"started": ["unheard"], "changed": ["heard"], "pauses": []})
    rig.start({})
    assert {m.name: clock_times(rig.sent(m.name)) for m in rig.broker.sent} == {
        "unheard": ["10:00"],
        "never led": ["09:50", "10:00"],
        "overdue": ["09:30"],
    }


def test_jitter_loses_no_run_that_was_not_yet_due_and_repeats_none_that_was():
    code = {f"n{n}": every("10 minutes", jitter="8 minutes") for n in range(20)}
    rig, planned, sent = OldRig("10:04"), instant("10:00"), set()
    rig.enrol(code, "09:00")
    for name, recurrence in code.items():
        rig.record_sent(name, instant("09:50"))
        if make_entry(name, "task", recurrence, UTC).due(planned) <= instant("10:04"):
            rig.record_sent(name, planned)
            sent.add(name)
    rig.start(code)
    rig.run_until("10:09")
    assert 0 < len(sent) < len(code)
    assert sorted((m.name, m.planned) for m in rig.broker.sent) == sorted(
        (name, planned) for name in code.keys() - sent
    )


def test_an_entry_that_left_the_code_in_a_rolling_deploy_is_caught_up_when_it_returns():
    rig = OldRig("10:00")
    rig.enrol({"back": TEN}, "09:00", [instant("09:45"), None], instant("09:45"))
    rig.start({})
    assert rig.broker.sent == []
    rig.restart({"back": TEN})
    assert clock_times(rig.sent("back")) == ["09:50", "10:00"]


def test_pauses_skip_what_they_did():
    rig, code = OldRig("10:00"), {"lifted": TEN, "lasting": TEN}
    rig.enrol(code, "09:00")
    rig.put("pauses", "lifted", {"at": instant("09:55"), "note": "", "until": instant("10:15")})
    rig.put("pauses", "lasting", {"at": instant("09:55"), "note": "audit", "until": None})
    rig.restart(code, at="10:20")
    assert [(m.name, m.planned) for m in rig.broker.sent] == [("lifted", instant("10:20"))]
    assert rig.history("lasting")[-1].detail == "audit"


def test_history_has_each_outcome_once_and_none_of_an_earlier_entry_of_that_name():
    rig, (a, b, c) = OldRig("10:00"), instants("09:30", "09:40", "09:50")
    for name in ("kept", "reused"):
        rig.store_entry(name, EVERY_TEN, instant("09:00"))
        rig.put("history", name, [2, [a, a], []])
        rig.record_sent(name, a)
    backfill = ["kept", "backfill", a - HOUR, a - 10 * MINUTE, 6, b, "", None]
    rig.append("journal", [b, [[b, ["once"]]], [backfill], ["reused", "once"]])
    rig.append("journal", [c, [], [["kept", "sent", c, c, 1, c, "3 messages", None]], []])
    rig.record_sent("reused", c)
    rig.start({})

    def told(name):
        return [(o.kind, o.last, o.state, o.counts) for o in rig.history(name)]

    assert told("kept") == [
        ("sent", a, "untracked", None),
        ("backfill", a - 10 * MINUTE, "untracked", {"untracked": 6}),
        ("sent", c, "untracked", {"untracked": 3}),
    ]
    [backfilled, *_] = rig.repository.get(LEDGERS, ("kept", "")).gaps
    assert (backfilled.first, backfilled.last) == (a - HOUR, a - 10 * MINUTE)
    assert told("reused") == [("sent", c, "untracked", None)]
    assert told("once") == [("sent", b, "untracked", None)]


def test_a_garbled_row_costs_only_what_it_describes(caplog):
    rig = OldRig("10:00")
    rig.enrol({"tick": TEN}, "09:00")
    for table in ("history", "pauses", "gaps:default"):
        rig.put(table, "tick", "[1,")
    rig.put("roster", "other", "null")
    rig.append("journal", {"no": "record"})
    rig.restart({"tick": TEN}, at="10:10")
    assert clock_times(rig.sent("tick")) == ["10:10"]
    assert len(events(caplog, "damage")) == 5


def busy_rig():
    rig = OldRig("10:00")
    rig.enrol(dict.fromkeys("abc", TEN), "09:00")
    for name in "def":
        rig.store_entry(name, EVERY_TEN, instant("09:00"))
    for name in "abcdef":
        rig.put("gaps:default", name, instant("09:50"))
        rig.put("pauses", name, {"at": 1, "note": name, "until": 2})
        rig.record_sent(name, instant("09:50"))
    rig.put("standbys", "default:other", {})
    return rig


def converted(rig):
    assert [table for table in OLD_TABLES if rig.rows(table)] == []
    assert (set(rig.rows("meta")), rig.logs["journal"]) == ({"format", "store"}, [])
    return rig.repository.get_from([PROGRESS, PAUSES, HISTORY], list("abcdef"))


class Interrupted:
    """A way to the store on which something happens just before one of its calls."""

    def __init__(self, store, calls, event):
        self._store, self.calls_left, self._event = store, calls, event

    def __getattr__(self, name):
        self.calls_left -= 1
        if self.calls_left == 0:
            self._event()
        return getattr(self._store, name)


class Killed(Interrupted):
    """Only writes are counted, since a kill between two of them always leaves the same store."""

    def __getattr__(self, name):
        if name == "drop_format1":
            return super().__getattr__(name)
        return getattr(self._store, name)

    def apply(self, changes, read):
        apply = super().__getattr__("apply") if changes else self._store.apply
        return apply(changes, read)


@pytest.mark.parametrize("event", ["killed", "overtaken"])
def test_the_result_is_the_same_wherever_the_upgrade_is(event, monkeypatch):
    monkeypatch.setattr(paging, "ROWS_AT_ONCE", 2)
    undisturbed = busy_rig()
    undisturbed.restart(dict.fromkeys("abc", TEN)).chores.do_all()
    expected = converted(undisturbed)
    for calls in sampled(range(1, 1000)):
        rig = busy_rig()

        def killed():
            raise Crash

        def overtaken(rig=rig):
            rig.start(dict.fromkeys("abc", TEN))

        way, happening = (Killed, killed) if event == "killed" else (Interrupted, overtaken)
        store = way(rig.store, calls, happening)
        try:
            upgrade.ensure_current(Repository(store))
        except Crash:
            assert rig.broker.sent == []
        rig.restart(dict.fromkeys("abc", TEN)).chores.do_all()
        assert converted(rig) == expected
        assert sorted((m.name, m.planned) for m in rig.broker.sent) == [
            (name, instant("10:00")) for name in "abcdef"
        ]
        if store.calls_left > 0:
            break
    assert 20 < calls < 990


def test_the_older_leader_is_stopped_by_the_first_commit():
    rig, seen = busy_rig(), []
    apply = rig.store.apply

    def watched(changes, read):
        applied = apply(changes, read)
        seen.append((rig.rows("meta")["format"], "lease:default" in rig.rows("schedules")))
        return applied

    rig.store.apply = watched
    upgrade.ensure_current(rig.repository)
    assert set(seen) == {("1", True), (str(FORMAT), False)}


def test_a_reader_leaves_the_older_beat_running():
    rig = busy_rig()
    before = rig.rows("meta"), rig.rows("schedules")
    with pytest.raises(StoreUnavailable, match="Upgrade beat first"):
        upgrade.ensure_current(rig.repository, may_upgrade=False)
    assert (rig.rows("meta"), rig.rows("schedules")) == before


def test_a_store_that_never_had_format_1_is_never_asked_for_any_of_it():
    rig = Rig("10:00")
    rig.start({"tick": every("10 minutes", overlap="wait")})
    rig.worker.is_away = True
    rig.run_until("10:12")
    rig.worker.is_away = False
    rig.run_until("10:30")
    assert clock_times(rig.executed("tick")) == ["10:10", "10:20", "10:30"]
    assert [name for name in rig.connection.calls if "format1" in name] == []

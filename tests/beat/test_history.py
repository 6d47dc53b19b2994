"""What is kept of an entry's runs, and that nothing else is."""

import pytest

from anchorbeat import at, every
from anchorbeat.model.history import DEFAULT_LENGTH, History
from anchorbeat.model.outcome import Outcome
from anchorbeat.store.tables import HISTORY, RUNS
from anchorbeat.triggers.instants import DAY, SECOND
from tests.beat.rig import Crash, Rig, instant, instants


def test_history_is_bounded_and_sent_runs_do_not_push_out_a_skip():
    rig = Rig("00:00")
    rig.start({"job": every("minute", when=lambda run: run.scheduled_at.timestamp() % 86400 != 60)})
    rig.run_until("01:00:05")
    for outcomes in rig.history("job"), rig.repository.get(HISTORY, "job").outcomes[::-1]:
        assert [outcome.kind for outcome in outcomes] == ["veto"] + ["sent"] * DEFAULT_LENGTH
        assert outcomes[-1].last == instant("01:00")


def test_an_unbroken_stretch_of_skips_is_joined():
    rig = Rig("07:30")
    rig.start({"job": every("hour", when=lambda run: False)})
    rig.operator.pause("job", until=instant("09:30"))
    rig.run_until("10:00")
    before = rig.skips("job")
    rig.run_until("10:01")
    expected = [("paused", *instants("08:00", "09:00"), 2), ("veto", *instants("10:00") * 2, 1)]
    assert rig.skips("job") == before == expected


def test_a_sent_run_breaks_the_stretch():
    rig = Rig("09:30")
    rig.start({"job": every("hour", when=lambda run: run.scheduled_at.hour == 11)})
    rig.run_until("12:00")
    assert [outcome.kind for outcome in rig.history("job")] == ["veto", "sent", "veto"]


def test_a_run_is_on_record_from_its_queue_to_its_end():
    rig = Rig("09:59")
    rig.worker.is_away, rig.worker.duration = True, lambda _: 7 * SECOND
    rig.worker.error = lambda _: "KeyError: 'x'"
    rig.start({"job": every("hour")})
    rig.run_until("10:00:03")
    assert rig.states("job") == ["queued"]
    rig.worker.is_away = False
    rig.run_until("10:00:05")
    assert rig.states("job") == ["running"]
    rig.run_until("10:01")
    [run] = rig.history("job")
    assert (run.state, run.worker, run.error) == ("failed", "worker@host", "KeyError: 'x'")
    assert [run.at, run.started_at, run.finished_at] == instants("10:00", "10:00:03", "10:00:10")


def test_a_crash_while_settling_repeats_the_signal_and_counts_nothing_twice():
    rig, code = Rig("09:59"), {"job": every("hour")}
    rig.worker.error, rig.signals.is_on, send = lambda _: "Error", True, rig.signals.send

    def die_once(signal, sender, **arguments):
        send(signal, sender, **arguments)
        if signal == "run_finished" and len(rig.signals.of(signal)) == 1:
            raise Crash

    rig.signals.send = die_once
    rig.start(code)
    rig.run_until("10:00:20")
    rig.start(code)
    rig.run_until("10:01")
    assert len(rig.signals.of("run_finished")) == 2
    assert rig.states("job") == ["failed"] and rig.failures("job") == 1


def test_settling_goes_on_after_a_clock_that_was_far_ahead_is_put_right():
    rig = Rig("09:59")
    rig.start({"job": every("hour", catch_up="latest")})
    for step in (365 * DAY, -365 * DAY):
        rig.clock.wall += step
        rig.settle()
    rig.run_until("10:00:10")
    assert (
        instant("10:00") in rig.executed("job")
        and not rig.repository.count_due(RUNS, "ended/default", 0, instant("11:00"))[0]
    )


def test_a_leader_that_never_has_time_to_spare_still_settles(monkeypatch):
    monkeypatch.setattr("anchorbeat.beat.dispatcher.BATCH", 1)  # A full one is always waiting.
    rig = Rig("10:00")
    rig.broker.after_each = lambda message: rig.clock.advance(SECOND)
    replica = rig.spawn({"job": every(1), "other": every(1)})
    replica.tick()
    rig.clock.advance(SECOND)
    for _ in range(100):
        assert replica.tick() == 0
        rig.worker.work()
    assert len(rig.rows()["runs"]) < 20 < len(rig.broker.sent)


@pytest.mark.parametrize("error", [None, "Error"])
@pytest.mark.parametrize(
    "keywords", [{}, {"overlap": "wait"}, {"for_each": lambda run: [("a", ()), ("b", ())]}]
)
def test_nothing_is_left_for_each_finished_run(keywords, error):
    def size():
        rows = rig.rows().values()
        return sum(map(len, rows)), sum(len(row[0]) for table in rows for row in table.values())

    rig = Rig("10:00")
    rig.worker.error = lambda _: error
    rig.start({"job": every("minute", **keywords)}, history_length=3)
    rig.run_until("10:10:30")
    rows, characters = size()
    rig.run_until("10:30:30")
    assert size() == (rows, pytest.approx(characters, abs=10))


def test_a_one_off_leaves_nothing_once_it_is_forgotten():
    rig = Rig("09:00")
    rig.start({})
    rig.run_until("09:01")
    tables = rig.rows().keys()
    rig.operator.add("once", at("2026-03-02 10:00"))
    rig.run_until("10:01")
    assert rig.states("once") == ["succeeded"] and "entries" not in rig.rows()
    rig.skip_to("2026-03-09 10:01")
    rig.run_until("2026-03-09 10:02")
    assert rig.rows().keys() == tables and len(rig.executed("once")) == 1


def test_named_schedules_that_come_and_go_leave_nothing():
    rig = Rig("09:59")
    replica = rig.start({})
    rig.run_until("09:59:30")
    before = {name: len(rows) for name, rows in rig.rows().items()}
    for name in "abcde":
        rig.operator.add(name, every("hour", schedule=name))
    rig.run_until("10:00:30")
    assert len(rig.worker.executed) == 5
    for name in "abcde":
        rig.operator.remove(name, schedule=name)
    rig.run_until("10:01")
    for time in ("10:02", "10:03", "2026-03-09 10:02", "2026-03-09 10:03"):
        rig.skip_to(time)
        rig.settle()
    assert {name: len(rows) for name, rows in rig.rows().items()} == before | {"meta": 3}
    assert list(replica.electors) == ["default"]


def test_an_edit_that_drops_a_run_is_not_joined_to_one_that_dropped_none():
    history, last = History("job"), instant("10:00")
    history.add(Outcome.of("job", "edited", last, last, follows=last))
    history.add(Outcome.of("job", "edited", instant("10:07"), last + 1, follows=last, runs=1))
    assert [(each.first, each.runs) for each in history.others] == [
        (last, 0),
        (instant("10:07"), 1),
    ]

"""What follows from how runs end: the last success, failures, deadlines and their signals."""

from datetime import timedelta

import pytest

from anchorbeat import at, every
from anchorbeat.model.message import SendError
from anchorbeat.store.tables import DEADLINES, FAILING
from anchorbeat.triggers.instants import MINUTE, to_instant
from tests.beat.rig import Rig, clock_times, instant, instants, with_policy

WITH_DEADLINE = {"job": with_policy(every("hour"), deadline=10 * MINUTE)}


def failing_at(*times, start="09:30"):
    rig = Rig(start)
    rig.worker.error = lambda message: "Error" if message.planned in instants(*times) else None
    rig.signals.is_on, rig.stride = True, MINUTE
    return rig


def overdue(rig):
    runs = (each["run"] for each in rig.signals.of("run_overdue"))
    return clock_times(to_instant(run.scheduled_at) for run in runs)


def test_the_last_success_reaches_back_over_failed_and_skipped_runs():
    rig = failing_at("11:00")
    rig.start({"job": every("hour", when=lambda run: run.scheduled_at.hour != 12)})
    rig.run_until("14:00")
    assert list(rig.worker.last_success.values()) == [None, *instants("10:00", "10:00", "13:00")]


def test_the_last_success_is_read_when_a_run_starts_and_not_when_it_is_sent():
    rig, code = Rig("09:30"), {"job": every("hour")}
    rig.start(code)
    rig.restart(code, at="12:30")
    assert list(rig.worker.last_success.values()) == [None, *instants("10:00", "11:00")]


def test_each_key_of_a_fan_out_has_its_own_last_success():
    rig = Rig("09:30")
    rig.worker.error = lambda m: "Error" if (m.key, m.planned) == ("b", instant("11:00")) else None
    rig.start({"job": every("hour", for_each=lambda run: [("a", ()), ("b", ())])})
    rig.run_until("12:00:10")
    assert list(rig.worker.last_success.values())[-2:] == instants("11:00", "10:00")
    run = rig.history("job")[1]
    assert (run.state, run.counts, run.first_error) == (
        "failed",
        {"succeeded": 1, "failed": 1},
        "Error",
    )


def test_an_entry_is_failing_until_a_run_succeeds():
    rig = failing_at("10:00", "11:00")
    rig.start({"job": every("hour")})
    rig.run_until("11:30")
    assert rig.failures("job") == 2 and rig.repository.count(FAILING) == 1
    rig.run_until("12:30")
    assert rig.failures("job") == rig.repository.count(FAILING) == 0


def test_pause_after_counts_failures_in_a_row():
    rig = failing_at("10:00", "12:00", "13:00")
    rig.start({"job": with_policy(every("hour"), pause_after=2)})
    rig.run_until("15:30")
    assert clock_times(rig.sent("job")) == ["10:00", "11:00", "12:00", "13:00"]
    assert "pause_after=2" in rig.operator.pauses("job")[0].note
    rig.operator.resume("job")
    rig.run_until("16:30")
    assert rig.states("job")[-1] == "succeeded"


def test_run_finished_tells_of_each_run_once():
    rig = failing_at("11:00")
    rig.start({"job": every("hour")})
    rig.run_until("11:30")
    heard = [(s["state"], s["error"], s["task_id"]) for s in rig.signals.of("run_finished")]
    first, second = (message.task_id for message in rig.broker.sent)
    assert heard == [("succeeded", "", first), ("failed", "Error", second)]


def test_a_run_is_told_once_although_its_receiver_makes_the_settling_start_again():
    rig = failing_at("10:00")
    rig.start({"job": with_policy(every("hour"), pause_after=1)})
    send = rig.signals.send

    def pausing(signal, sender, **arguments):
        if signal == "run_finished":
            rig.operator.pause("job")
        return send(signal, sender, **arguments)

    rig.signals.send = pausing
    rig.run_until("10:30")
    assert len(rig.signals.of("run_finished")) == 1 and rig.states("job") == ["failed"]
    assert [pause.by for pause in rig.operator.pauses("job")] == [""]


@pytest.mark.parametrize("cause", ["fails", "is slow", "no worker", "never sent", "broker down"])
def test_a_run_is_overdue_at_its_deadline_whatever_the_cause(cause):
    rig = failing_at(*["10:00"] * (cause == "fails"), start="09:59")
    rig.start(WITH_DEADLINE)
    rig.worker.duration = lambda _: 20 * MINUTE * (cause == "is slow")
    rig.worker.is_away, rig.broker.is_down = cause == "no worker", cause == "broker down"
    if cause == "never sent":
        rig.broker.setbacks["job"] = SendError("refused")
    rig.run_until("10:09:59")
    assert not overdue(rig)
    rig.run_until("10:11")
    rig.restart(WITH_DEADLINE)
    assert overdue(rig) == ["10:00"]
    assert rig.repository.get(DEADLINES, "job").overdue == instant("10:00")


def test_a_later_success_ends_being_overdue():
    rig = failing_at("10:00", "11:00")
    rig.start(WITH_DEADLINE)
    rig.run_until("13:30")
    assert overdue(rig) == ["10:00", "11:00"]
    assert rig.repository.get(DEADLINES, "job").overdue is None


def test_runs_that_were_skipped_on_purpose_or_never_owed_are_not_overdue():
    rig, vetoed = failing_at(start="09:00"), every("hour", when=lambda run: False)
    rig.start({**WITH_DEADLINE, "vetoed": with_policy(vetoed, deadline=MINUTE)})
    rig.run_until("09:30")
    rig.operator.pause("job", until=instant("11:30"))
    rig.run_until("12:30")
    assert not overdue(rig)


def test_a_one_off_in_the_code_has_its_deadline_too():
    rig = failing_at("10:00")
    rig.start({"job": with_policy(at("2026-03-02 10:00"), deadline=MINUTE)})
    rig.run_until("10:30")
    assert overdue(rig) == ["10:00"]


class BreaksAtEleven:
    def next_after(self, moment):
        if moment.hour >= 11:
            raise RuntimeError
        return moment.replace(minute=0, second=0, microsecond=0) + timedelta(hours=1)


def test_a_trigger_that_raises_keeps_no_other_entry_from_its_deadline():
    rig = failing_at("11:00", start="10:59")
    rig.worker.error = lambda message: "Error" if message.name == "job" else None
    rig.start({**WITH_DEADLINE, "bad": with_policy(every(BreaksAtEleven()), deadline=MINUTE)})
    rig.run_until("11:11")
    assert overdue(rig) == ["11:00"] and "runs" not in rig.rows()

"""What becomes of runs in a timeline, and when."""

from contextlib import contextmanager

import pytest
from celery import Celery

from anchorbeat import at, current_run, every, signals
from anchorbeat.errors import UnknownEntry
from anchorbeat.testing import Timeline, call_task


def timeline(recurrence, takes=None):
    app = Celery(set_as_current=False)
    app.conf.update(timezone="UTC", result_expires=None)
    app.conf.beat_schedule = {"job": {"task": "work", "schedule": recurrence}}
    return Timeline(app, "2026-03-02 08:30", durations={"job": takes} if takes else None)


def until(beat, time):
    return beat.run_until(f"2026-03-02 {time}")


def clock(moment):
    return moment and f"{moment:%H:%M}"


def sent(runs):
    return [(clock(run.scheduled_at), clock(run.sent_at)) for run in runs]


def states(beat):
    return [outcome.state for outcome in beat.schedule.history("job")[::-1] if outcome.state]


@contextmanager
def listening(signal, beat):
    heard = []

    def receive(run, state=None, **_):
        heard.append((clock(run.scheduled_at), state, clock(beat.now)))

    signal.connect(receive)
    try:
        yield heard
    finally:
        signal.disconnect(receive)


def test_the_last_success_reaches_back_over_failures():
    beat = timeline(every("1 hour"))
    until(beat, "10:00")
    beat.fail("job", times=2, error=TimeoutError("no answer"))
    until(beat, "12:00")
    entry = beat.schedule.get("job")
    assert (entry.health, entry.failures, clock(entry.last_success_at)) == ("failing", 2, "10:00")
    assert beat.schedule.history("job")[0].error == "TimeoutError: no answer"
    until(beat, "14:00")
    seen = [clock(run.last_success_at) for run in beat.runs()]
    assert seen == [None, "09:00", "10:00", "10:00", "10:00", "13:00"]
    assert beat.schedule.get("job").health == "ok"

    @Celery(set_as_current=False).task(shared=False)
    def task():
        return current_run()

    assert clock(call_task(task, beat.runs()[4]).last_success_at) == "10:00"


def test_a_long_stride_leaves_the_record_that_stopping_at_each_run_does():
    def record(beat):
        runs = until(beat, "12:00") + until(beat, "12:07")
        history = beat.schedule.history("job")
        return [run.last_success_at for run in runs], history, beat.schedule.get("job")

    stopping = timeline(every("3 minutes", jitter=60))
    stopping.fail("job", when=lambda run: False)
    assert record(timeline(every("3 minutes", jitter=60))) == record(stopping)
    assert states(stopping) == ["succeeded"] * 30


def test_each_key_has_its_own_last_success():
    beat = timeline(every("1 hour", for_each=lambda run: [("a", []), ("b", [])]))
    beat.fail("job", when=lambda run: (run.key, run.scheduled_at.hour) == ("b", 10))
    *_, a, b = until(beat, "11:00")
    assert (clock(a.last_success_at), clock(b.last_success_at)) == ("10:00", "09:00")
    assert states(beat) == ["succeeded", "failed", "succeeded"]


def test_the_signals_come_when_a_run_ends_and_when_its_deadline_passes():
    beat = timeline(every("1 hour", deadline="25 minutes"), takes="10 minutes")
    beat.fail("job", when=lambda run: run.scheduled_at.hour == 10)
    with (
        listening(signals.run_finished, beat) as ended,
        listening(signals.run_overdue, beat) as overdue,
    ):
        until(beat, "11:30")
    assert ended == [
        ("09:00", "succeeded", "09:10"),
        ("10:00", "failed", "10:10"),
        ("11:00", "succeeded", "11:10"),
    ]
    assert overdue == [("10:00", None, "10:25")]


def test_a_receiver_hears_of_every_run_of_an_ordinary_entry():
    beat = timeline(every("1 hour"))
    with listening(signals.run_finished, beat) as ended:
        until(beat, "10:30")
    assert ended == [("09:00", "succeeded", "09:00"), ("10:00", "succeeded", "10:00")]


def test_an_entry_is_paused_at_the_failure_that_is_one_too_many():
    beat = timeline(every("1 hour", pause_after=2))
    beat.fail("job")
    assert len(until(beat, "14:30")) == 2
    assert sum(skip.count for skip in beat.skips("job")) == 4
    beat.fail("job", times=0)
    beat.schedule.resume("job")
    until(beat, "15:00")
    assert states(beat) == ["failed", "failed", "succeeded"]


def test_a_new_run_replaces_one_that_is_too_slow():
    beat = timeline(every("1 hour", overlap="replace"), takes="90 minutes")
    assert sent(until(beat, "10:30")) == [("09:00", "09:00"), ("10:00", "10:00")]
    new, old = beat.schedule.history("job")
    assert (old.state, clock(old.finished_at)) == ("revoked", "10:00")
    assert (new.state, clock(new.started_at)) == ("running", "10:00")


def test_held_runs_leave_when_the_hold_ends():
    beat = timeline(every("1 hour"))
    beat.schedule.hold(until="2026-03-02 10:20")
    assert sent(until(beat, "11:00")) == [
        ("09:00", "10:20"),
        ("10:00", "10:20"),
        ("11:00", "11:00"),
    ]


def test_a_pause_with_an_end_skips_its_runs_and_keeps_a_one_off_back():
    beat = timeline(every("1 hour", catch_up="none"))
    beat.schedule.add("once", "work", at("2026-03-02 09:15"))
    for name in ("job", "once"):
        beat.schedule.pause(name, until="2026-03-02 10:20")
    assert sent(until(beat, "12:30")) == [
        ("09:15", "10:20"),
        ("11:00", "11:00"),
        ("12:00", "12:00"),
    ]
    assert {skip.reason for skip in beat.skips()} == {"paused"}


def test_cancel_stops_the_running_task_and_drops_the_owed_runs():
    beat = timeline(every("1 hour", overlap="wait"), takes="3 hours")
    until(beat, "11:30")
    beat.schedule.cancel("job")
    assert sent(until(beat, "12:00")) == [("12:00", "12:00")]
    assert states(beat) == ["revoked", "running"]
    assert [(skip.reason, skip.count) for skip in beat.skips()] == [("cancelled", 2)]


def test_a_failed_run_is_run_again():
    beat = timeline(every("1 hour"))
    beat.fail("job", times=1)
    [run] = until(beat, "09:30")
    beat.schedule.rerun("job", run.scheduled_at)
    until(beat, "09:31")
    assert sent(beat.runs()) == [("09:00", "09:00"), ("09:00", "09:30")]
    assert beat.schedule.get("job").health == "ok"


def test_a_task_ends_while_beat_is_down():
    beat = timeline(every("1 day", start="2026-03-02 09:00"), takes="10 minutes")
    until(beat, "09:05")
    beat.down_for("1 hour")
    [outcome] = beat.schedule.history("job")
    assert (outcome.state, clock(outcome.finished_at)) == ("succeeded", "09:10")


def test_fail_refuses_what_could_never_apply():
    beat = timeline(every("1 hour"))
    with pytest.raises(UnknownEntry, match="Did you mean 'job'"):
        beat.fail("jobb")
    with pytest.raises(ValueError, match="times is -1"):
        beat.fail("job", times=-1)

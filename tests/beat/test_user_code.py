"""`when`, `for_each` and Celery schedules that can only be asked."""

from collections import Counter
from contextlib import contextmanager
from datetime import UTC
from itertools import repeat
from threading import Event

import pytest

from anchorbeat import every
from anchorbeat.beat.dispatcher import BATCH
from anchorbeat.beat.threads import Threads
from anchorbeat.model.entry import Polled
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND
from tests.beat.rig import Crash, Rig, clock_times, events, instant, instants, leads

PATIENCE = 30


def test_when_vetoes_a_run_on_the_record():
    rig = Rig("09:30")
    rig.start({"job": every("hour", when=lambda run: run.scheduled_at.hour != 11)})
    rig.run_until("12:00")
    assert clock_times(rig.sent("job")) == ["10:00", "12:00"]
    assert rig.skips("job") == [("veto", *instants("11:00", "11:00"), 1)]


def test_user_code_that_raises_for_a_while_only_delays_its_run():
    rig = Rig("09:59")

    def when(run):
        if rig.clock.now() < instant("10:00:20"):
            raise ConnectionError("the database is away")
        return True

    rig.start({"job": every("hour", when=when)})
    rig.run_until("10:01")
    assert rig.sent("job") == instants("10:00")
    assert [outcome.kind for outcome in rig.history("job")] == ["delayed", "sent"]


@pytest.mark.parametrize("keyword", ["when", "for_each"])
def test_user_code_that_keeps_raising_costs_its_own_runs_only(keyword, caplog):
    rig = Rig("09:59:30")
    rig.start({"bad": every("minute", **{keyword: lambda run: 1 / 0}), "fine": every("minute")})
    rig.run_until("10:03:30")
    assert all(message.sent_at == message.planned for message in rig.broker.sent)
    assert len(rig.sent("fine")) == 4
    assert sum(runs for *_, runs in rig.skips("bad")) == 3
    [line] = events(caplog, "delayed") + events(caplog, "error")
    assert "ZeroDivisionError" in line.getMessage()


def test_an_error_that_returns_after_a_good_fan_out_is_logged_again(caplog):
    rig = Rig("09:59")

    def tenants(run):
        if run.scheduled_at.hour != 11 and rig.clock.now() % HOUR < SECOND:
            raise ConnectionError
        yield "a", ()

    rig.start({"job": every("hour", for_each=tenants)})
    rig.run_until("12:01")
    assert len(rig.sent("job")) == 3 and len(events(caplog, "delayed")) == 2


def test_items_before_an_error_are_executed_once_and_the_rest_follow():
    rig, attempts = Rig("09:59"), []

    def tenants(run):
        attempts.append(run)
        yield "a", [1]
        if len(attempts) < 3:
            raise ConnectionError
        yield "b", 2

    rig.start({"job": every("hour", for_each=tenants, args=[0])})
    rig.run_until("10:01")
    assert [(m.key, m.args) for m in rig.worker.executed] == [("a", (0, 1)), ("b", (0, 2))]


def test_a_for_each_that_keeps_raising_sends_each_item_once_and_is_recorded_as_partly_sent():
    def tenants(run):
        yield from ((n, ()) for n in range(50))
        raise ConnectionError

    rig = Rig("09:59")
    rig.start({"job": every("2 minutes", for_each=tenants)})
    rig.run_until("10:02:50")
    assert rig.sent("job").count(instant("10:00")) == 50
    run = next(outcome for outcome in rig.history("job") if outcome.kind == "sent")
    assert (run.state, run.detail) == ("failed", "partly sent: 50 messages")


@pytest.mark.parametrize("item", ["ab", (1, 2, 3), (object(), ()), ("k" * 1001, ())])
def test_an_unusable_item_is_reported_with_the_remedy(item):
    rig = Rig("09:59:59")
    rig.start({"job": every("hour", for_each=lambda run: [item])})
    rig.run_until("10:00")
    [outcome] = rig.history("job")
    assert not rig.broker.sent and "for_each of 'job' yielded" in outcome.detail


def test_a_fan_out_of_several_batches_that_crashes_executes_each_item_once(monkeypatch):
    monkeypatch.setattr("anchorbeat.beat.dispatcher.BATCH", 100)
    rig = Rig("09:59")
    code = {"job": every("hour", for_each=lambda run: ((n, ()) for n in range(150)))}

    def die_halfway(message):
        if len(rig.broker.sent) == 110:
            raise Crash

    rig.broker.after_each = die_halfway
    rig.start(code)
    rig.run_until("10:00:10")
    rig.start(code)
    executions = Counter(message.key for message in rig.worker.executed)
    assert len(executions) == executions.total() == 150
    assert rig.broker.largest_batch == 100
    assert [(o.kind, o.detail) for o in rig.history("job")] == [("sent", "150 messages")]


def test_slow_user_code_holds_up_neither_other_entries_nor_the_lease():
    rig, entered, released, done = Rig("09:59:59"), Event(), Event(), Event()

    def slow(run):
        entered.set()
        return released.wait(PATIENCE)

    @contextmanager
    def around_job():
        yield
        if released.is_set():
            done.set()

    offload = Threads(around_job).offload
    replica = rig.start({"slow": every("hour", when=slow), "fine": every(1)}, offload=offload)
    rig.run_until("10:00:09")
    assert entered.wait(PATIENCE)
    assert len(rig.sent("fine")) == 10 and not rig.sent("slow") and leads(replica)
    released.set()
    while not rig.sent("slow"):
        assert done.wait(PATIENCE)
        rig.clock.advance(SECOND // 10)
        rig.settle()
    assert rig.sent("slow") == instants("10:00")


def test_user_code_that_hangs_is_reported(caplog):
    rig = Rig("09:59:59")
    rig.start({"job": every("hour", when=bool)}, offload=lambda *_: repeat(None))
    rig.run_until("10:00:55")
    assert not rig.history("job")
    rig.run_until("10:03")
    [outcome], [line] = rig.history("job"), events(caplog, "delayed")
    assert outcome.kind == "delayed" and "has not answered" in line.getMessage()


def test_a_thread_stops_reading_items_that_nobody_wants():
    closed, produced = Event(), []

    def endless():
        try:
            while True:
                produced.append(1)
                yield 1
        finally:
            closed.set()

    values = Threads().offload(endless())
    assert next(filter(None, values)) == 1
    values.close()
    assert closed.wait(PATIENCE) and len(produced) <= BATCH + 2


def test_sys_exit_in_a_thread_is_an_ordinary_error():
    def exiting():
        yield 1
        raise SystemExit

    with pytest.raises(RuntimeError):
        for _ in Threads().offload(exiting()):
            pass


class TenMinutesAfterTheLast(Polled):
    zone, fingerprint = UTC, "polled"

    def __init__(self, clock):
        self._clock = clock

    def is_due(self, last_run):
        remaining = last_run + 10 * MINUTE - self._clock.now()
        return remaining <= 0, (remaining if remaining > 0 else 10 * MINUTE) / SECOND

    def describe(self):
        return "ten minutes after the last run"


def start_polled(rig):
    replica = rig.spawn({"job": every(1)})
    replica.context.declared["job"].trigger = TenMinutesAfterTheLast(rig.clock)
    rig.replicas.append(replica)
    return replica


def test_a_polled_schedule_remembers_its_last_run_through_a_restart():
    rig = Rig("10:03")
    first = start_polled(rig)
    rig.run_until("10:18")
    rig.stop(first)
    start_polled(rig)
    rig.run_until("10:35")
    assert clock_times(rig.sent("job")) == ["10:13", "10:23", "10:33"]


def test_a_polled_run_that_is_sent_again_after_a_crash_is_a_copy():
    rig = Rig("10:03")

    def die(message):
        rig.broker.after_each = lambda message: None
        raise Crash

    rig.broker.after_each = die
    start_polled(rig)
    rig.run_until("10:14")
    start_polled(rig)
    rig.run_until("10:25")
    assert clock_times(rig.sent("job")) == ["10:13", "10:14", "10:24"]
    assert clock_times(rig.executed("job")) == ["10:13", "10:24"]

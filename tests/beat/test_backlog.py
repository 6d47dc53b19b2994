"""Entries that are behind, or cannot be sent, and what that costs the others."""

import tracemalloc
from dataclasses import replace
from datetime import timedelta

import pytest

from anchorbeat import every
from anchorbeat.beat import dispatcher, working_set
from anchorbeat.model.message import SendError
from anchorbeat.triggers.instants import MINUTE, SECOND
from tests.beat.rig import Crash, Rig, clock_times, events, instant, instants

BATCH = 100


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(dispatcher, "BATCH", BATCH)
    monkeypatch.setattr(working_set, "PAGE", BATCH)


def a_year_behind():
    code = {"behind": every(1, catch_up_limit=10**9), "punctual": every(1, catch_up="none")}
    rig = Rig("2025-03-02")
    rig.stop(rig.start(code))
    rig.skip_to("10:00")
    return rig, rig.spawn(code)


def test_a_long_catch_up_does_not_delay_another_entry(small_batches):
    rig, replica = a_year_behind()
    for _ in range(10):
        replica.tick()
        rig.clock.advance(SECOND)
    punctual = [
        m for m in rig.broker.sent if m.name == "punctual" and m.planned > instant("10:00:02")
    ]
    assert len(punctual) == 7 and all(m.sent_at == m.planned for m in punctual)
    behind, first = rig.sent("behind"), instant("2025-03-02 00:00:01")
    assert len(behind) > 5 * BATCH
    assert behind == list(range(first, first + len(behind) * SECOND, SECOND))


def without_records(apply):
    """The store is in this process too, and its memory is not the scheduler's."""

    def apply_the_rest(changes, read):
        return apply([replace(change, add={}) for change in changes], read)

    return apply_the_rest


def test_a_long_catch_up_takes_bounded_memory():
    rig, replica = a_year_behind()
    rig.broker.publish = lambda messages, store, now: ["celery"] * len(messages)
    rig.store.apply = without_records(rig.store.apply)
    tracemalloc.start()
    for _ in range(10):
        replica.tick()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert replica.context.tally["default", "sent"] > 8 * dispatcher.BATCH
    assert peak < 5_000_000


def test_a_new_leader_goes_on_where_a_catch_up_stopped(small_batches):
    rig, code = Rig("09:58"), {"job": every(1, catch_up_limit=10**6)}
    rig.stop(rig.start(code))
    rig.skip_to("10:00")
    first = rig.spawn(code)
    while not rig.broker.sent:
        first.tick()
    assert len(rig.broker.sent) == BATCH
    first.close()
    rig.start(code)
    assert rig.sent("job") == list(range(instant("09:58:01"), instant("10:00") + 1, SECOND))
    assert not rig.replicas[0].electors["default"].dispatcher.entries.backlog.entries


def test_a_refusing_queue_is_tried_with_backoff_and_loses_nothing(caplog):
    rig, code = Rig("09:59:30"), {"full": every("minute"), "fine": every("minute")}
    rig.broker.setbacks["full"] = SendError("refused", "queue is full")
    rig.start(code)
    rig.run_until("10:00:59")
    assert 5 < rig.broker.attempts["full"] < 15
    assert rig.sent("fine") == instants("10:00")
    assert len(events(caplog, "delayed")) == 1
    assert [(o.kind, o.detail) for o in rig.history("full")] == [("delayed", "queue is full")]

    rig.restart(code)
    rig.run_until("10:02:30")
    del rig.broker.setbacks["full"]
    rig.run_until("10:03")
    assert clock_times(rig.sent("full")) == ["10:00", "10:01", "10:02", "10:03"]


def test_a_message_that_cannot_be_built_is_skipped_and_logged_once(caplog):
    rig = Rig("09:59:30")
    rig.broker.setbacks["bad"] = SendError("invalid", "not JSON")
    rig.start({"bad": every("minute"), "fine": every("minute")})
    rig.run_until("10:02:30")
    assert rig.broker.attempts["bad"] == len(rig.sent("fine")) == 3
    assert sum(runs for kind, *_, runs in rig.skips("bad") if kind == "error") == 3
    assert len(events(caplog, "error")) == 1


def test_runs_of_one_entry_in_one_batch_stay_in_order_when_one_is_refused():
    rig = Rig("10:00")
    rig.start({"job": every(1)})
    rig.broker.after_each = lambda _: rig.broker.setbacks.update(job=SendError("refused"))
    rig.skip_to("10:00:03")
    rig.settle()
    assert len(rig.sent("job")) == 1
    rig.broker.after_each = lambda _: None
    rig.broker.setbacks.clear()
    rig.run_until("10:00:04")
    assert rig.sent("job") == instants("10:00:01", "10:00:02", "10:00:03", "10:00:04")


def test_a_burst_larger_than_a_batch_survives_a_crash_between_batches(small_batches):
    rig, code = Rig("09:59"), dict.fromkeys(map(str, range(BATCH + 50)), every("hour"))
    rig.start(code)

    def die_in_the_second_batch(message):
        if len(rig.broker.sent) == BATCH + 10:
            raise Crash

    rig.broker.after_each = die_in_the_second_batch
    rig.run_until("10:00:10")
    rig.start(code)
    assert sorted(message.name for message in rig.worker.executed) == sorted(code)
    assert len(rig.broker.sent) == len(code) + 10


class StuckAtTen:
    def next_after(self, moment):
        following = moment.replace(minute=0, second=0, microsecond=0) + timedelta(hours=1)
        return following if moment.hour < 10 else moment


def test_a_trigger_that_does_not_advance_hurts_only_its_entry(caplog):
    rig = Rig("08:30")
    rig.start({"stuck": every(StuckAtTen()), "fine": every("hour")})
    rig.run_until("10:01")
    rig.clock.advance(59 * MINUTE)
    rig.settle()
    assert clock_times(rig.sent("stuck")) == ["09:00", "10:00"]
    assert clock_times(rig.sent("fine")) == ["09:00", "10:00", "11:00"]
    [line] = events(caplog, "delayed")
    assert "'stuck'" in line.getMessage()

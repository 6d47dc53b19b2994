"""Messages that a dead worker had prefetched or that the broker has lost, and late copies."""

from itertools import repeat

import pytest

from anchorbeat import Schedule, at, every
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND
from tests.beat.rig import Rig, clock_times, events, instant, instants, with_policy
from tests.control.world import new_app

HOURLY = {"job": every("hour")}


def queued(code, until="10:00:01", **context):
    """Return a rig whose worker has been away since just before 10:00."""
    rig = Rig("09:59:30")
    rig.start(code, **context)
    rig.run_until("09:59:40")
    rig.worker.is_away = True
    rig.run_until(until)
    return rig


def purge(rig):
    rig.broker.queue.clear()
    rig.worker.is_away = False


@pytest.mark.parametrize("overlap", ["allow", "skip", "wait"])
def test_what_a_dead_worker_had_prefetched_starts_elsewhere_within_a_minute(overlap):
    rig = Rig("09:59:55")
    rig.worker.concurrency = 0
    rig.start({"job": every("10 seconds" if overlap == "wait" else "hour", overlap=overlap)})
    rig.run_until("10:00:02")
    rig.worker.kill()
    rig.worker.concurrency = 1
    rig.run_until("10:00:40")
    executed = rig.executed("job")
    assert executed[0] == instant("10:00") and executed == sorted(set(executed))


def test_a_run_that_had_started_is_recorded_as_interrupted_and_not_repeated():
    rig = Rig("09:59")
    rig.worker.duration = lambda _: HOUR
    rig.start(HOURLY)
    rig.run_until("10:00:10")
    rig.worker.kill()
    rig.run_until("10:00:45")
    assert rig.states("job") == ["interrupted"]
    rig.broker.queue += rig.broker.sent
    rig.run_until("10:05")
    assert len(rig.broker.sent) == len(rig.worker.executed) == 1


@pytest.mark.parametrize("beat_notices", [False, True])
@pytest.mark.parametrize("start", range(0, 10, 2))
def test_a_store_that_freezes_starts_no_run_beside_one_whose_worker_lives(start, beat_notices):
    def run_for(seconds):
        for _ in range(seconds):
            rig.clock.advance(SECOND)
            rig.settle()

    rig = Rig("09:59:59")
    rig.worker.duration = lambda _: 15 * MINUTE
    rig.start({"job": every("10 seconds", overlap="skip")})
    run_for(5 + start)
    rig.worker_connection.is_down = rig.connection.is_down = True
    run_for(38) if beat_notices else rig.clock.advance(38 * SECOND)
    rig.connection.is_down = False
    run_for(7)  # The worker takes longer than beat to get through again.
    rig.worker_connection.is_down = False
    run_for(30)
    assert len(rig.worker.executed) == 1 and rig.states("job") == ["running"]


@pytest.mark.parametrize("overlap", ["allow", "skip", "wait", "replace"])
def test_a_purged_run_is_sent_again_within_two_minutes(overlap):
    rig = queued({"job": with_policy(every("hour"), overlap=overlap)})
    purge(rig)
    rig.run_until("10:02")
    assert rig.states("job") == ["succeeded"] and len(rig.worker.executed) == 1
    assert len({message.task_id for message in rig.broker.sent}) == 1


def test_a_purged_one_off_is_sent_again():
    rig = queued({}, until="09:59:50")
    rig.operator.add("once", at("2026-03-02 10:00"))
    rig.run_until("10:00:01")
    purge(rig)
    rig.run_until("10:02")
    assert rig.executed("once") == instants("10:00")


def test_a_purge_clears_a_flood():
    rig = queued({"job": every("5 minutes")}, until="10:15:01")
    purge(rig)
    rig.run_until("10:17")
    assert rig.states("job") == ["lost"] * 3 + ["succeeded"]


def test_a_run_that_was_given_up_as_lost_starts_if_it_turns_up():
    rig = queued({"job": every("5 minutes")}, until="10:05:01")
    purge(rig)
    rig.run_until("10:07")
    rig.broker.queue += rig.broker.sent
    rig.run_until("10:08")
    assert clock_times(rig.executed("job")) == ["10:05", "10:00"]
    assert rig.states("job") == ["succeeded"] * 2 and "given_up" not in rig.rows()


def test_a_run_that_was_given_up_does_not_start_if_it_turns_up_after_a_cancel():
    rig = queued({"job": every("5 minutes")}, until="10:05:01")
    purge(rig)
    rig.run_until("10:07")
    assert Schedule(new_app(), store=rig.store, clock=rig.clock).cancel("job").sent == 0
    rig.broker.queue += rig.broker.sent
    rig.run_until("10:08")
    assert rig.states("job") == ["revoked", "succeeded"]


@pytest.mark.parametrize("has_stranger", [False, True])
def test_an_older_run_is_given_up_although_its_queue_is_never_empty(has_stranger):
    rig = queued({"job": every("10 minutes")}, until="10:10:01")
    survey = rig.inspector.survey
    rig.inspector.survey = lambda queues: survey(queues)._replace(empty=frozenset())
    rig.inspector.strangers = {"other@host"} if has_stranger else set()
    del rig.broker.queue[0]
    rig.worker.is_away, rig.stride = False, 10 * SECOND
    rig.run_until("10:55")
    assert rig.states("job")[0] == "queued"  # Priorities may be keeping it back.
    rig.run_until("11:25")
    assert rig.states("job")[0] == ("untracked" if has_stranger else "lost")


def test_a_long_queue_piles_up_no_copies():
    rig = queued(HOURLY)
    rig.worker.is_away, rig.worker.is_behind = False, True
    rig.run_until("10:30")
    assert len(rig.broker.queue) == 1 and rig.states("job") == ["queued"]


@pytest.mark.parametrize("is_purged", [False, True])
def test_a_weekend_without_workers_piles_up_no_copies(is_purged):
    rig = queued({"job": every("day")}, until="09:59:50")
    rig.stride = HOUR
    rig.run_until("2026-03-05 01:00")
    if is_purged:
        rig.broker.queue.clear()
    rig.run_until("2026-03-05 08:00")
    assert len(rig.broker.sent) == 3
    rig.stride, rig.worker.is_away = 5 * SECOND, False
    rig.run_until("2026-03-05 08:02")
    assert rig.states("job") == ["lost" if is_purged else "succeeded"] * 2 + ["succeeded"]


@pytest.mark.parametrize("trace", ["answers", "has left a result"])
def test_a_run_that_a_worker_that_does_not_report_may_have_had_is_not_sent_again(trace):
    rig = queued(HOURLY)
    if trace == "answers":
        rig.inspector.strangers.add("other@host")
    else:
        rig.inspector.results.add(rig.broker.sent[0].task_id)
    purge(rig)
    rig.run_until("10:15")
    assert len(rig.broker.sent) == 1 and rig.states("job") == ["untracked"]


def test_a_queue_that_loses_every_message_is_given_up():
    rig = Rig("09:59")
    rig.broker.after_each = lambda message: rig.broker.queue.clear()
    rig.start(HOURLY)
    rig.run_until("10:10")
    assert len(rig.broker.sent) == 4 and rig.states("job") == ["lost"]


def test_a_lost_run_waits_for_a_hold_to_end():
    rig = queued(HOURLY)
    rig.operator.hold(until=instant("10:03"))
    purge(rig)
    rig.run_until("10:02:59")
    assert not rig.worker.executed
    rig.run_until("10:04")
    assert rig.executed("job") == instants("10:00")


def test_a_for_each_that_hangs_in_a_resend_holds_up_no_other_recovery(caplog):
    def offload(values, kind):
        return repeat(None) if type(kind) is tuple and kind[0] == "resend" else values

    fan_out = every("hour", for_each=lambda run: [("a", ())])
    rig = queued({"hangs": fan_out, **HOURLY}, offload=offload)
    purge(rig)
    rig.run_until("10:00:50")
    assert [message.name for message in rig.worker.executed] == ["job"]
    rig.run_until("10:02")
    assert rig.states("hangs") == ["lost"] and "has not answered" in caplog.text


def test_only_the_lost_items_of_a_fan_out_are_sent_again(caplog):
    rig = queued({"job": every("hour", for_each=lambda run: [("a", ()), ("b", ())])})
    del rig.broker.queue[0]
    rig.worker.is_away = False
    rig.run_until("10:02")
    assert [message.key for message in rig.broker.sent] == ["a", "b", "a"]
    assert rig.history("job")[0].counts == {"succeeded": 2} and len(events(caplog, "resent")) == 1


@pytest.mark.parametrize("code", [HOURLY, {}])
@pytest.mark.parametrize("time", ["10:00:10", "12:00", "2026-03-20", "2027-03-02"])
def test_a_copy_never_runs_however_late_it_comes_even_after_its_entry_has_gone(time, code):
    rig = Rig("09:59")
    rig.start(HOURLY)
    rig.run_until("10:00:05")
    rig.operator.hold()
    rig.restart(code)
    rig.skip_to(time)
    rig.settle()
    [message] = rig.broker.sent
    rig.broker.queue += [message, message._replace(header=(*message.header, ("token", "other")))]
    rig.settle()
    assert rig.worker.executed == [message] and not rig.broker.queue


def test_without_remote_control_a_purged_run_is_recorded_and_frees_its_entry_in_two_minutes():
    rig = queued({"job": every("minute", overlap="skip")})
    rig.inspector.has_remote_control = False
    purge(rig)
    rig.run_until("10:02:01")
    assert rig.states("job") == ["lost", "succeeded"]
    assert clock_times(rig.sent("job")) == ["10:00", "10:02"]

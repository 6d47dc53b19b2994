"""Pauses, holds and cancelling, as the client offers them."""

import celery.schedules
import pytest

from anchorbeat import InvalidSchedule, at, every
from anchorbeat.errors import UnknownEntry
from anchorbeat.model.message import SendError
from anchorbeat.runs.rules import Ending
from anchorbeat.store.tables import WORKERS
from anchorbeat.triggers.instants import HOUR
from tests.beat.worker import delivery_of
from tests.control.world import moment


@pytest.fixture(params=["pause", "hold"])
def stop(request, world):
    """Stop the entry "a" in one of the two ways. Return the answer, and what is then in force."""
    world.schedule.add("a", "t", every("1 day"))

    def stop(**how):
        changed = getattr(world.schedule, request.param)(name="a", **how)
        return changed, getattr(world.schedule.get("a"), request.param)

    return stop


def test_the_later_end_wins_with_both_notes_and_names(stop):
    assert stop(note="CRM is down", until="2026-03-04 12:00", by="ana")[0]
    changed, view = stop(note="sooner", until="2026-03-03 12:00", by="cy")
    assert (changed, view.note, view.by) == (False, "CRM is down", "ana")
    changed, view = stop(note="CRM is down", until="2026-03-05 12:00", by="ana")
    assert (changed, view.until, view.note) == (True, moment("2026-03-05 12:00"), "CRM is down")
    changed, view = stop(note="unsubscribed", by="bo")
    assert (changed, view.until, view.at) == (True, None, moment("10:00:30"))
    assert (view.note, view.by) == ("CRM is down; unsubscribed", "ana; bo")
    assert stop(note="again") == (False, view)


@pytest.mark.parametrize("day", ["2026-03-02", "2026-03-03"])
def test_a_date_as_the_end_is_its_whole_day(stop, day):
    assert stop(until=day)[1].until == moment(f"{day} 23:59:59.999999")


def test_the_next_run_is_known_during_a_timed_pause(world):
    world.schedule.add("a", "t", every("1 day"))
    world.schedule.add("once", "t", at("2026-03-03 09:00"))
    world.start()
    for name in ("a", "once"):
        world.schedule.pause(name, until="2026-03-03")
    assert world.schedule.get("a").next_run == moment("2026-03-04 00:00")
    assert world.schedule.get("once").next_run == moment("2026-03-03 09:00")
    world.until("2026-03-04 00:01", step=3600)
    assert world.sent("a", "%d %H:%M") == ["04 00:00"]
    world.schedule.pause("a")
    assert world.schedule.get("a").next_run is None


def test_a_hold_on_a_name_leaves_longer_names_alone(world):
    schedule = world.schedule
    schedule.add_many((name, "t", every("1 hour")) for name in ("digest:42", "digest:420"))
    world.start()
    assert schedule.hold(name="digest:42")
    world.until("11:10")
    assert (world.sent("digest:42"), world.sent("digest:420")) == ([], ["11:00"])
    assert [each.name for each in schedule.list(state="held")] == ["digest:42"]
    assert schedule.counts().held == 1
    assert [hold.name for hold in schedule.holds()] == ["digest:42"]
    assert not schedule.release("digest:42") and schedule.release(name="digest:42")
    world.until("11:11")
    assert world.sent("digest:42") == ["11:00"]
    with pytest.raises(UnknownEntry, match="Did you mean"):
        schedule.hold(name="digest:4")
    with pytest.raises(InvalidSchedule, match="give only one"):
        schedule.hold("digest:", name="digest:42")


@pytest.mark.parametrize("can_terminate", [True, False])
def test_cancel_says_what_it_would_do_and_then_what_it_did(world, can_terminate):
    schedule, worker = world.schedule, world.worker
    schedule.add("a", "t", every("1 minute"))
    assert "nothing to cancel" in schedule.cancel("a").summary
    worker.concurrency, worker.duration = 1, lambda _: HOUR
    world.start()
    world.until("10:03:30")
    world.publisher.error = SendError("refused")
    world.until("10:06:30")
    worker.work()
    [(key, heartbeat)] = world.repository.scan(WORKERS)
    pool = heartbeat._replace(can_terminate=can_terminate)
    world.repository.transact(lambda tx: tx.put(WORKERS, key, pool))
    before = world.rows()
    assert "2 queued runs would not start" in schedule.cancel("a", dry_run=True).summary
    assert world.rows() == before
    done = schedule.cancel("a")
    assert (done.owed, done.queued) == (3, 2)
    assert (done.running, done.unstoppable) == (can_terminate, not can_terminate)
    assert ("will be terminated" if can_terminate else "will go on") in done.summary
    again = schedule.cancel("a")
    assert (again.owed, again.queued) == (0, 0)


@pytest.mark.parametrize("is_prefetched", [False, True])
def test_removal_cancels_a_run_that_waits_for_a_retry(world, is_prefetched):
    world.schedule.add("job", world.report.s(), every("1 hour"))
    world.start()
    world.until("11:00")
    message, gate = world.publisher.queue.pop(), world.worker._gate
    first, retry, now = delivery_of(message), delivery_of(message), world.clock.now()
    retry.retries = 1
    gate.exchange(wanted=[(first, True)])
    gate.exchange([(first, Ending("retrying", now, "OSError", now))])
    gate.exchange(wanted=[(retry, False)] * is_prefetched)
    world.schedule.remove("job")
    assert gate.exchange(wanted=[(retry, True)]) == ["copy"]


def test_a_new_leader_sends_no_held_entry_that_has_its_own_is_due(world):
    answers = [False]

    class Own(celery.schedules.schedule):
        def is_due(self, last_run_at):
            return answers.pop() if answers else False, 20

    world.declare("a", Own(60))
    world.start()
    world.stop()
    world.schedule.hold()
    answers.append(True)
    world.start()
    for _ in range(10):
        world.beat.tick()
        world.sleep(0.5)
    assert world.sent("a") == []
    world.schedule.release()
    world.until("10:02", step=10)
    assert len(world.sent("a")) == 1

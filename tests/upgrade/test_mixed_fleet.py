"""Workers and messages of both releases together: each run executes once, and none overlap."""

from datetime import UTC

import pytest

from anchorbeat import at, every
from anchorbeat.declare import make_entry
from anchorbeat.runs import Ending, Gate
from anchorbeat.store import upgrade
from anchorbeat.store.tables import PROGRESS
from anchorbeat.triggers.instants import DAY, MINUTE, SECOND
from tests.beat.rig import clock_times, instant
from tests.beat.worker import delivery_of
from tests.upgrade.old_store import OldRig, old_message


def upgraded(**policy):
    rig, code = OldRig("09:59"), {"tick": every("1 minute", **policy)}
    rig.enrol(code, "09:00")
    rig.start(code)
    return rig


def taken_by_old_worker(rig, time):
    rig.worker.is_away = True
    rig.run_until(time)
    rig.worker.is_away, message = False, rig.broker.queue.pop()
    assert rig.claim(message)
    return message


def states(rig):
    return [outcome.state or outcome.kind for outcome in rig.history("tick")]


def test_before_the_upgrade_a_new_worker_drops_copies_and_lets_a_redelivery_pass():
    rig = OldRig("10:00")
    first, _, again = (rig.queue_old_message("tick", "10:00", token) for token in "aba")
    rig.worker.work()
    assert rig.worker.executed == [first, again]
    assert rig.rows("meta")["format"] == "1"


def test_before_the_upgrade_a_new_worker_keeps_the_flight_for_as_long_as_it_has_the_task():
    rig = OldRig("10:00")
    rig.worker.duration = lambda message: 2 * MINUTE
    message = rig.queue_old_message("tick", "10:00", overlap="wait")
    rig.set_flight(message, "10:10", {"0": ""}, started=False)
    for _ in range(12):
        rig.worker.work()
        rig.clock.advance(10 * SECOND)
        assert rig.flight("tick")["open"]
        assert 0 < rig.flight("tick")["until"] - rig.clock.now() <= 30 * SECOND
    rig.worker.work()
    assert rig.flight("tick")["open"] == {}


@pytest.mark.parametrize("first", ["old worker", "old message", "new message"])
def test_a_run_that_the_old_leader_published_and_never_checkpointed_executes_once(first):
    rig = upgraded()
    rig.worker.is_away = True
    rig.run_until("10:00")
    old = rig.queue_old_message("tick", "10:00")
    if first != "new message":
        rig.broker.queue.reverse()
    if first == "old worker":
        assert rig.claim(rig.broker.queue.pop(0))
    rig.worker.is_away = False
    rig.run_until("10:00:05")
    expected = {"old worker": [], "old message": [old], "new message": rig.broker.sent}[first]
    assert rig.worker.executed == expected
    assert states(rig) == ["succeeded" if first == "new message" else "untracked"]


def test_an_old_worker_drops_a_copy_of_what_a_new_one_has_run():
    rig = upgraded()
    rig.run_until("10:00")
    assert not rig.claim(rig.worker.executed[0]._replace(token="another sending"))


def test_a_run_that_an_old_worker_took_is_not_taken_for_lost():
    rig = upgraded()
    taken_by_old_worker(rig, "10:00")
    rig.run_until("10:00:55")
    assert (clock_times(rig.sent("tick")), states(rig)) == (["10:00"], ["untracked"])


def test_a_run_that_a_dead_worker_had_prefetched_is_still_sent_again():
    rig = upgraded()
    rig.worker.concurrency = 0
    rig.run_until("10:00")
    rig.worker.kill()
    rig.worker.concurrency = 1
    rig.run_until("10:00:59")
    assert clock_times(rig.executed("tick")) == ["10:00"]


def test_a_retry_from_an_old_worker_runs_hours_later():
    rig = OldRig("09:59")
    rig.enrol(code := {"tick": every("1 day", start="10:00")}, "09:00")
    rig.start(code)
    message = taken_by_old_worker(rig, "10:00")
    rig.run_until("13:00")
    rig.broker.queue.append(message._replace(header=(*message.header, ("attempt", 1))))
    rig.run_until("13:01")
    assert (clock_times(rig.executed("tick")), states(rig)) == (["10:00"], ["succeeded"])


@pytest.mark.parametrize("overlap", ["wait", "skip"])
def test_a_run_that_was_in_flight_at_the_upgrade_is_not_overlapped(overlap):
    rig = upgraded(overlap=overlap)
    running = old_message("tick", "09:59")
    rig.set_flight(running, "10:00:30", {"0": "an old worker"})
    rig.run_until("10:00:10")
    assert rig.worker.executed == []
    rig.set_flight(running, "10:00:10", {})
    rig.run_until("10:01")
    assert states(rig) == ["succeeded" if overlap == "wait" else "overlap", "succeeded"]


def test_overlap_control_goes_on_as_soon_as_an_old_worker_has_finished():
    rig, code = OldRig("09:59:59"), {"tick": every("2 seconds", overlap="wait")}
    rig.enrol(code, "09:00")
    rig.start(code)
    message = taken_by_old_worker(rig, "10:00")
    rig.set_flight(message, "10:00:30", {"0": "an old worker"})
    rig.run_until("10:00:03")
    assert len(rig.sent("tick")) == 1
    rig.set_flight(message, "10:00:03", {})
    rig.run_until("10:00:05")
    assert states(rig) == ["untracked", "succeeded", "succeeded"]


def test_old_workers_can_see_a_run_that_a_new_one_has_started():
    rig = upgraded(overlap="wait")
    rig.worker.duration = lambda message: MINUTE
    rig.run_until("10:00:50")
    flight = rig.flight("tick")
    assert (flight["run"], flight["started"]) == (rig.broker.sent[0].task_id, True)
    assert flight["open"]
    assert flight["until"] > rig.clock.now()


def test_claims_are_no_longer_taken_a_week_after_the_upgrade():
    rig = upgraded(catch_up="latest")
    rig.clock.advance(7 * DAY)
    rig.settle()
    assert rig.claim(rig.worker.executed[0]._replace(token="another sending"))


def test_a_one_off_from_before_the_upgrade_keeps_the_task_id_that_its_claim_has():
    rig = OldRig("10:00")
    rig.append("journal", [instant("09:30"), [[instant("09:30"), ["mail"]]], [], ["mail"]])
    meta, now = upgrade.ensure_current(rig.repository), instant("11:00")

    def since(time, now=now):
        entry = make_entry("mail", "task", at(f"2026-03-02 {time}"), UTC)
        return upgrade.one_off_since(meta, entry, rig.repository.get(PROGRESS, "mail"), now)

    assert since("09:30") == instant("09:30") - 1
    assert (since("10:30"), since("09:30", now + 7 * DAY)) == (now, now + 7 * DAY)


def test_a_fan_out_item_that_an_old_worker_took_is_not_called_lost():
    rig = upgraded(for_each=lambda run: [("a", ())])
    taken_by_old_worker(rig, "10:00")
    rig.run_until("10:03")
    assert clock_times(rig.executed("tick")) == ["10:01", "10:02", "10:03"]
    assert states(rig)[0] == "untracked"


def test_a_retry_that_went_to_an_old_worker_is_not_called_lost():
    rig = upgraded()
    rig.worker.is_away = True
    rig.run_until("10:00")
    gate, delivery = Gate(rig.repository, "new", rig.clock), delivery_of(rig.broker.queue.pop())
    gate.exchange(wanted=[(delivery, True)])
    gate.exchange([(delivery, Ending("retrying", rig.clock.now()))])
    rig.worker.is_away = False
    rig.run_until("10:15")
    assert states(rig)[0] == "untracked"

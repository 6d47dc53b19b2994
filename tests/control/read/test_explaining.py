import pytest

from anchorbeat import at, cron, every
from anchorbeat.errors import UnknownEntry
from anchorbeat.model.message import SendError
from anchorbeat.store.tables import RUNS
from tests.control.world import moment


def findings(world, name="a"):
    return " ".join(world.schedule.explain(name).findings)


def test_before_any_scheduler(world):
    world.declare("a", every("1 hour"))
    assert "No scheduler has seen it" in findings(world)
    assert "No scheduler has ever run" in findings(world)
    assert world.schedule.explain("a", runs=2).next_runs == (moment("11:00"), moment("12:00"))


def test_a_run_from_before_the_entry(world):
    world.declare("a", cron("0 3 * * *"))
    world.start()
    assert "03:00:00 UTC, does not count" in findings(world)


def test_while_the_scheduler_is_down_and_after(world):
    world.declare("a", every("1 hour", catch_up="none"))
    world.start()
    world.stop()
    world.until("12:30")
    assert "2 runs are still owed, from 2026-03-02 11:00" in findings(world)
    assert "The last one got as far as 2026-03-02 10:00:30" in findings(world)
    world.start()
    assert findings(world) == (
        "The latest run, planned for 2026-03-02 12:00:00 UTC, was skipped: "
        'no scheduler could send it in time (catch_up="none").'
    )


def test_a_queue_that_refuses(world):
    world.declare("a", every("1 hour"))
    world.start()
    world.publisher.error = SendError("refused", "queue is full")
    world.until("11:05")
    assert "held back, and still owed (queue is full)" in findings(world)
    assert "1 run is still owed" in findings(world)


def test_a_one_off_that_is_gone(world):
    world.start()
    world.schedule.add("a", "t", at(moment("10:02")))
    world.until("10:03")
    world.worker.work()
    world.until("10:05")
    explanation = world.schedule.explain("a")
    assert explanation.entry is None
    assert [outcome.kind for outcome in explanation.history] == ["sent"]
    with pytest.raises(UnknownEntry):
        world.schedule.explain("b")


def test_failures_and_a_deadline_with_no_result_backend(world):
    world.declare("a", every("1 hour", deadline="5 minutes", pause_after=3))
    world.start()
    world.until("11:01")
    assert "was sent. No worker has started it yet." in findings(world)
    world.worker.work()
    world.worker.error = lambda message: "KeyError: 'iban'"
    world.until("12:06")
    world.worker.work()
    for words in (
        "overdue: the run planned for 2026-03-02 12:00:00 UTC had to succeed within 5 min",
        "It is paused after every 3 in a row",
        "Its last success was the run for 2026-03-02 11:00",
        "was sent. Its task failed with KeyError: 'iban'",
    ):
        assert words in findings(world)


def test_a_hold(world):
    world.declare("a", every("1 hour"))
    world.start()
    world.schedule.hold(note="database upgrade")
    world.until("12:30")
    assert "All entries have been held since 2026-03-02 10:00:30 UTC: database" in findings(world)
    assert "2 runs are still owed" in findings(world)
    assert world.schedule.status().healthy


def test_a_run_by_hand_counts(world):
    world.declare("a", cron("0 3 * * *"))
    world.start()
    world.schedule.run_now("a")
    world.worker.work()
    assert findings(world) == (
        "A run was sent by hand at 2026-03-02 10:00:30 UTC. Its task succeeded."
    )


@pytest.fixture
def untracked(world):
    world.declare("a", every("1 hour"))
    world.start()
    world.until("11:01")
    [(key, record)] = world.repository.scan(RUNS)
    record.give_up("untracked", world.clock.now())
    world.repository.transact(lambda tx: tx.put(RUNS, key, record))
    return world.publisher.messages[0].task_id("shop")


def test_an_untracked_run_is_shown_with_its_task_id(world, untracked):
    assert "Its workers do not report what became of it." in findings(world)
    [outcome] = world.schedule.explain("a").history
    assert (outcome.state, outcome.task_id) == ("untracked", untracked)

"""A lost run whose queue has a worker that is alive by its heartbeat, but does not answer."""

from anchorbeat import every
from anchorbeat.model.coordination import Survey
from tests.beat.rig import Rig, instants

DAILY = {"job": every("day", start="10:00")}


def with_a_lost_run():
    rig = Rig("09:59:30")
    rig.start(DAILY)
    rig.broker.after_each = lambda message: rig.broker.queue.clear()
    rig.worker.is_away = True
    rig.run_until("10:00:05")
    rig.broker.after_each = lambda message: None
    return rig


def test_a_worker_that_has_just_died_does_not_cost_the_newest_run():
    rig = with_a_lost_run()
    rig.stop(rig.replicas[0])
    rig.skip_to("10:15")
    rig.worker.is_away = False
    rig.worker.work()
    rig.worker.is_away = True
    rig.start(DAILY)
    rig.run_until("10:16")
    assert rig.states("job") == ["queued"]
    rig.worker.is_away = False
    rig.run_until("10:18")
    assert rig.executed("job") == instants("10:00")


def test_the_run_is_given_up_if_the_worker_lives_on_and_never_answers():
    rig = with_a_lost_run()
    rig.inspector.survey = lambda queues: Survey(frozenset(queues), [])
    rig.worker.is_away = False
    rig.run_until("10:11")
    assert (rig.states("job"), rig.sent("job")) == (["lost"], instants("10:00"))

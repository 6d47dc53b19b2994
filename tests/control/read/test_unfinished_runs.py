"""What `status` and the metrics say of runs that have been sent and have not ended."""

from anchorbeat import every
from anchorbeat.beat.context import Inspector
from anchorbeat.control.views import QueueView
from anchorbeat.model.coordination import Survey
from anchorbeat.service.metrics import ReplicaCollector
from anchorbeat.store import runs
from anchorbeat.triggers.instants import HOUR


def test_status_fails_once_runs_have_waited_five_minutes_for_a_worker(world, monkeypatch):
    monkeypatch.setattr(runs, "_READ_AT_EACH_END", 3)
    world.schedule.add_many((name, "t", every("1 minute")) for name in "abc")
    world.start()
    world.until("10:01")
    world.until("10:05")
    status = world.schedule.status()
    assert (status.healthy, status.queued, status.oldest_queued_seconds) == (True, 15, 240)
    assert status.unserved_queues == (QueueView("celery", 15, 240),)
    world.until("10:06")
    [problem] = world.schedule.status().problems
    assert "No worker serves queue 'celery', and 18 runs have waited" in problem

    collector = ReplicaCollector(world.beat)
    collector.count()
    samples = (sample for metric in collector.collect() for sample in metric.samples)
    found = {(s.name.removeprefix("anchorbeat_"), *s.labels.values()): s.value for s in samples}
    assert found["unfinished_runs", "queued"] == 18
    assert found["unserved_queue_seconds", "celery"] == found["oldest_queued_seconds",] == 300

    world.worker.concurrency, world.worker.duration = 2, lambda _: HOUR
    world.worker.work()
    status = world.schedule.status()
    assert (status.healthy, status.queued, status.running) == (True, 16, 2)
    assert status.unserved_queues == ()
    world.until("10:06:05")
    assert world.schedule.status().oldest_running_seconds == 5


def test_a_queue_is_served_also_by_a_worker_that_does_not_report(world):
    class Surveyor(Inspector):
        answers = (("other-app@host", ["celery"]),)

        def survey(self, queues):
            return Survey(frozenset(), self.answers)

    world.schedule.add("a", "t", every("1 minute"))
    world.start()
    world.beat.context.inspector = inspector = Surveyor()
    world.until("10:08")
    assert world.schedule.status().healthy
    inspector.answers = ()
    world.until("10:10")
    assert not world.schedule.status().healthy

from anchorbeat import every
from anchorbeat.model.message import SendError
from anchorbeat.service.metrics import ReplicaCollector
from anchorbeat.triggers.instants import SECOND
from tests.control.world import World


def test_the_series_follow_the_runs_and_a_scrape_does_not_use_the_store():
    world = World()
    world.declare("bad", every("1 hour", deadline=60))
    world.schedule.add("good", "t", every("1 hour"))
    world.schedule.add("named", "t", every("1 year", schedule="reports"))
    world.worker.error = lambda message: "Oops" if message.name == "bad" else None
    world.worker.duration = lambda message: 3 * SECOND
    world.start()
    collector = ReplicaCollector(world.beat)
    for time in ("11:00", "11:00:03"):
        world.until(time)
        world.worker.work()
    world.publisher.error = SendError("refused", "full")
    world.until("12:02")
    collector.count()
    world.repository.store = None
    samples = (sample for metric in collector.collect() for sample in metric.samples)
    found = {(s.name.removeprefix("anchorbeat_"), *s.labels.values()): s.value for s in samples}
    expected = {
        ("finished_runs_total", "default", "failed"): 1,
        ("finished_runs_total", "default", "succeeded"): 1,
        ("runs_total", "default", "sent"): 2,
        ("run_duration_seconds_sum", "default"): 6,
        ("failing_entries",): 2,  # The broker has refused "good" for two minutes.
        ("overdue_entries", "default"): 1,
        ("entries", "default"): 2,
        ("entries", "reports"): 1,
        ("backlog_entries", "default"): 2,
        ("lag_seconds", "default"): 120,
    }
    assert {key: found[key] for key in expected} == expected

"""What an operator sees and stops, with a real beat, worker and Redis."""

import json

from anchorbeat import Schedule, at, every
from anchorbeat.model.clock import Clock
from anchorbeat.triggers.instants import HOUR
from tests.project import wait_for

TASKS = """
@app.task(name="work")
def work(seconds=0):
    note("began")
    time.sleep(seconds)
"""


class TwoHoursBehind(Clock):
    def now(self):
        return super().now() - 2 * HOUR


def test_queued_runs_are_counted_and_go_with_their_entry(project, redis_url):
    project.write(TASKS, broker=redis_url, backend=redis_url).beat()
    schedule = Schedule(project.app(), clock=TwoHoursBehind())
    schedule.add("gone", "work", every(1))
    wait_for(lambda: schedule.status().queued >= 2)
    status = json.loads(project.run("schedule", "status", "--json").stdout)
    [queue] = status["unserved_queues"]
    assert queue["name"] == "celery"
    assert 2 <= queue["runs"] <= status["queued"] < 1000  # Two hours of runs would be 7,200.
    assert 0 < status["oldest_queued_seconds"] < 1000

    removal = project.run("schedule", "remove", "gone", SUDO_USER="maria")
    assert "maria: remove 'gone', through the command line" in removal.stderr
    wait_for(lambda: not schedule.status().queued)
    schedule.add("long", "work", at(schedule.now(), args=[600]))
    project.worker(pool="threads", concurrency=1)
    assert [note["entry"] for note in project.wait_for_notes("began")] == ["long"]
    status = schedule.status()
    assert (status.running, status.unserved_queues) == (1, ())
    assert "will go on, as the pool cannot" in project.run("schedule", "cancel", "long").stdout
    schedule.close()

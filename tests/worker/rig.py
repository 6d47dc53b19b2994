"""Sending chosen runs to a real worker, copies included, and reading what is on record."""

from contextlib import closing
from datetime import UTC

from anchorbeat.app.stores import open_repository
from anchorbeat.model.clock import Clock
from anchorbeat.model.entry import Entry, Policy
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.publish.publisher import CeleryPublisher
from anchorbeat.store.runs import history_of
from anchorbeat.store.tables import META, Meta
from anchorbeat.triggers import every_rule
from anchorbeat.triggers.instants import HOUR

EIGHT_O_CLOCK = 491_000 * HOUR  # 2026-01-05 08:00 UTC

# For a project's source. A dead worker or a lost message is noticed in seconds, not half a minute.
IMPATIENT = """
from anchorbeat.runs import gate
from anchorbeat.beat import lease
from anchorbeat.beat.chores import recovery, runner
from anchorbeat.service import inspector
from anchorbeat.worker.guard import Guard
from anchorbeat.model import coordination

Guard.timings = Guard.timings._replace(heartbeat=300_000, look_for_cancels=200_000)
gate.WORKER_SILENCE = recovery.WORKER_SILENCE = recovery._PATIENCE = 1_500_000
coordination.TIME_TO_REPORT = recovery.TIME_TO_REPORT = 1_500_000
runner._RECOVERY_PERIOD, lease.DURATION, inspector._REPLY_SECONDS = 300_000, 2_000_000, 0.5
"""


class Sender:
    """Stands in for a beat that dies before it records what it has sent."""

    def __init__(self, project):
        self.app = project.app()
        self.repository = open_repository(self.app)
        self.repository.transact(lambda tx: tx.put(META, "store", Meta("ours")))

    def send(self, name, task=None, *args, copies=1, run=0, canvas=None, overlap="allow", **more):
        """Return the task id."""
        trigger, planned = every_rule("2 hours").bind("", UTC), EIGHT_O_CLOCK + 2 * run * HOUR
        kwargs, policy = more.pop("kwargs", {}), Policy(overlap=overlap)
        entry = Entry(name, trigger, task or name, args, kwargs, more, policy, canvas)
        messages = [OutgoingMessage(entry, planned, planned) for _ in range(copies)]
        with closing(CeleryPublisher(self.app, "proj", self.repository)) as publisher:
            results = publisher.publish(messages, "ours", Clock().now())
        assert not any(isinstance(result, SendError) for result in results)
        return messages[0].task_id("proj")

    def runs(self, name):
        return sorted(history_of(self.repository, name, 10_000).sent, key=lambda run: run.first)

    def states(self, name):
        return [run.state for run in self.runs(name)]


def history(project, name):
    with closing(open_repository(project.app())) as repository:
        return history_of(repository, name, 10_000)


def runs(project, name):
    """Return the entry's sent runs, in the order of their planned times."""
    return sorted(history(project, name).sent, key=lambda run: run.first)

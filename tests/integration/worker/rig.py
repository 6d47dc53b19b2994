"""Sending chosen runs to a real worker, copies included, as a crashing scheduler would."""

from datetime import UTC

from anchorbeat.integration.publish import CeleryPublisher
from anchorbeat.model.entry import Entry, Policy
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.triggers import every_rule
from anchorbeat.triggers.instants import HOUR

EIGHT_O_CLOCK = 491_000 * HOUR  # 2026-01-05 08:00 UTC


def send(app, task, *args, copies=1, run=0, name=None, canvas=None, overlap="allow", **options):
    """Return the task id."""
    trigger = every_rule("2 hours").bind("", UTC)
    entry = Entry(name or task, trigger, task, args, {}, options, Policy(overlap=overlap), canvas)
    messages = [OutgoingMessage(entry, EIGHT_O_CLOCK + 2 * run * HOUR) for _ in range(copies)]
    publisher = CeleryPublisher(app, "proj")
    results = publisher.publish(messages)
    publisher.close()
    assert not any(isinstance(result, SendError) for result in results)
    return messages[0].task_id("proj")

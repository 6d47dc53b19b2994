"""Test an app's schedule in its own test suite: the real engine, with no server and no sleeping."""

from anchorbeat.testing.runs import SentRun, Skip, call_task
from anchorbeat.testing.timeline import Timeline

__all__ = ["SentRun", "Skip", "Timeline", "call_task"]

"""Celery-style signals. A receiver that raises is logged, and never stops the schedule."""

from celery.utils.dispatch import Signal

# The sender is the entry's name.
run_sent = Signal(name="run_sent", providing_args={"run", "task_id"})
# `run` is the last of `count` runs in a row that were skipped for one reason.
run_skipped = Signal(name="run_skipped", providing_args={"run", "reason", "detail", "count"})
send_failed = Signal(name="send_failed", providing_args={"run", "detail"})
# At least once for each run, soon after it has ended, or has missed its deadline.
run_finished = Signal(name="run_finished", providing_args={"run", "state", "task_id", "error"})
run_overdue = Signal(name="run_overdue", providing_args={"run"})
# Once for each change of an entry's health. If a receiver raises, the change is sent again later.
health_changed = Signal(name="health_changed", providing_args={"old", "new", "since", "error"})

# The sender is the schedule's name.
leadership_gained = Signal(name="leadership_gained")
leadership_lost = Signal(name="leadership_lost")

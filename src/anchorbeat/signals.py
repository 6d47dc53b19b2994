"""Celery-style signals. A receiver that raises is logged, and changes nothing."""

from celery.utils.dispatch import Signal

# The sender is the entry's name.
run_sent = Signal(name="run_sent", providing_args={"run", "task_id"})
# `run` is the last of `count` runs in a row that were skipped for one reason.
run_skipped = Signal(name="run_skipped", providing_args={"run", "reason", "detail", "count"})
send_failed = Signal(name="send_failed", providing_args={"run", "detail"})

# The sender is the schedule's name.
leadership_gained = Signal(name="leadership_gained")
leadership_lost = Signal(name="leadership_lost")

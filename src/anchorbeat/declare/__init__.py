"""What users write, read into entries: our own values, the decorators, and Celery's schedules."""

from anchorbeat.declare.entries import make_entry, read_schedule
from anchorbeat.declare.reading import declaration_problems, declared_entries
from anchorbeat.declare.recurrence import Recurrence, at, cron, every
from anchorbeat.declare.stock import as_recurrence

__all__ = [
    "Recurrence",
    "as_recurrence",
    "at",
    "cron",
    "declaration_problems",
    "declared_entries",
    "every",
    "make_entry",
    "read_schedule",
]

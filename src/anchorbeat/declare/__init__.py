"""What users write, read into entries. Start reading at `recurrence`.

- `recurrence` has `every()`, `cron()` and `at()`, and `keywords` the table of their keywords.
- `decorating` ties a decorator to its task, and `stock` reads Celery's own schedule types.
- `entries` makes one entry of a name, a task and a recurrence. `reading` makes all of an app's.
- `stored` turns an entry into the JSON that the store keeps, and back.
- `mistakes` and `handlers` find what Celery would let pass.
"""

from anchorbeat.declare.entries import make_entry
from anchorbeat.declare.reading import declaration_problems, declared_entries
from anchorbeat.declare.recurrence import Recurrence, at, cron, every
from anchorbeat.declare.stock import read_schedule

__all__ = [
    "Recurrence",
    "at",
    "cron",
    "declaration_problems",
    "declared_entries",
    "every",
    "make_entry",
    "read_schedule",
]

"""The worker's side. A scheduled message goes this way:

1. `guard` takes it from Celery's consumer as a `Received`, and gives the tracker a `Ticket` for it.
2. `tracker`, in a thread of its own, asks the store, by the rules in `anchorbeat.runs`. The
   guard then drops the message or hands it to Celery.
3. `execution` runs around the task's body in the pool. Through `mailboxes` it waits until the run
   is on record as started, and afterwards says how it ended.
4. `requests` learns from Celery's signals of the endings that a task cannot report itself.
"""

from anchorbeat.worker.execution import current_run

__all__ = ["current_run"]

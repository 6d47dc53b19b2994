"""The worker's side: dropping copies, keeping runs apart, and `current_run()`."""

from anchorbeat.integration.worker.current import current_run

__all__ = ["current_run"]

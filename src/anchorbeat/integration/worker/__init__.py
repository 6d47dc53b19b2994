"""The worker's side: the guard in its main process, and the hooks around a task."""

from anchorbeat.integration.worker.execution import current_run

__all__ = ["current_run"]

"""Learning, in a worker's main process, how a request ends: also by a kill or a time limit."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from celery.exceptions import Ignore

from anchorbeat.admission import Ending


def watch(request: Any, on_end: Callable[[Ending], None]) -> None:
    """Call `on_end` when the request is over. If it is called more than once, the first counts."""
    # Celery builds the class per connection, above any that a task could name.
    base: Any = type(request)
    request.__class__ = _watching(base)
    request.anchorbeat_on_end = on_end


@lru_cache(maxsize=1024)
def _watching(base: Any) -> Any:
    class Request(base):
        def on_success(self, result: tuple[Any, ...], **options: Any) -> Any:
            failed = result[0]  # Failures, too, come this way first.
            try:
                return super().on_success(result, **options)
            finally:
                self.anchorbeat_on_end("failure" if failed else "success")

        def on_failure(self, exc_info: Any, *args: Any, **options: Any) -> Any:
            error = getattr(exc_info.exception, "exc", None) or exc_info.exception
            if isinstance(error, Ignore) and "Replaced" in str(error):
                self.anchorbeat_on_end("again")
            try:
                return super().on_failure(exc_info, *args, **options)
            finally:
                self.anchorbeat_on_end("failure")

        def on_timeout(self, soft: bool, timeout: float) -> Any:
            try:
                return super().on_timeout(soft, timeout)
            finally:
                if not soft:
                    self.anchorbeat_on_end("failure")

        def on_retry(self, *args: Any) -> Any:
            self.anchorbeat_on_end("again")
            return super().on_retry(*args)

        def reject(self, requeue: bool = False) -> Any:
            if requeue:
                self.anchorbeat_on_end("again")
            return super().reject(requeue=requeue)

        def revoked(self) -> bool:
            is_revoked = bool(super().revoked())
            if is_revoked and not self.time_start:
                self.anchorbeat_on_end("failure")
            return is_revoked

    return Request

"""A call to the user's code, which may be slow, made away from the loop."""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from anchorbeat.beat.context import Context
from anchorbeat.triggers.instants import MINUTE

T = TypeVar("T")

_LONG_SILENCE = MINUTE


class Call(Generic[T]):
    def __init__(self, context: Context, values: Iterator[T], kind: Hashable) -> None:
        self._clock = context.clock
        self._values: Iterator[T | None] = context.offload(values, kind)
        # The uptime of its last answer, or None once its silence has been reported.
        self._heard_at: int | None = self._clock.uptime()

    def next(self) -> T | None:
        """Return its next value, or None if that is not ready. Raise what it raised."""
        if (value := next(self._values)) is not None:
            self._heard_at = self._clock.uptime()
        return value

    def has_just_gone_silent(self) -> bool:
        if self._heard_at is None or self._clock.uptime() - self._heard_at <= _LONG_SILENCE:
            return False
        self._heard_at = None
        return True

"""A user's own trigger: any object with `next_after`."""

from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Any, NoReturn

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers.base import Anchor, Pattern, Series
from anchorbeat.triggers.instants import to_datetime, to_instant

# Its runs can only be counted one by one, and beat must not spend minutes on that.
_MOST_COUNTED = 200_000


@dataclass(frozen=True, slots=True, eq=False)
class Foreign:
    """A user's object, equal only to itself. Its own equality may be missing, slow or changing."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Foreign) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@dataclass(frozen=True)
class OwnPattern(Pattern):
    source: Foreign

    def runs(self, anchor: Anchor) -> Series:
        return _Asked(self.source.value, anchor.clock.zone)

    def identity(self, anchor: Anchor) -> tuple[object, ...]:
        # Its attributes and its repr may differ in every process, so only its class counts.
        kind = type(self.source.value)
        return "own", kind.__module__, kind.__qualname__, str(anchor.clock.zone)

    def describe(self, anchor: Anchor) -> str:
        value = self.source.value
        if callable(getattr(value, "describe", None)):
            return str(value.describe())
        has_words = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
        return str(value) if has_words else f"when {type(value).__name__} says so"

    def to_json(self) -> NoReturn:
        raise InvalidSchedule(
            f"{type(self.source.value).__name__} is a trigger in code, which cannot be stored: "
            "declare the entry in code, or use an interval, cron(), a calendar rule or at()"
        )


@dataclass(frozen=True, slots=True)
class _Asked(Series):
    source: Any
    zone: tzinfo

    def after(self, instant: int) -> int | None:
        asked = to_datetime(instant, self.zone)
        try:
            answer = self.source.next_after(asked)
        except SystemExit as error:
            # Clients ask triggers too, and `schedule status` must not exit with the trigger's code.
            raise RuntimeError(f"SystemExit: {error}") from error
        if answer is None:
            return None
        is_aware = isinstance(answer, datetime) and answer.utcoffset() is not None
        if not is_aware or to_instant(answer) <= instant:
            raise InvalidSchedule(
                f"{type(self.source).__name__}.next_after({asked.isoformat()}) returned "
                f"{shown(answer)}: it must return a later datetime with a zone, or None"
            )
        return to_instant(answer)

    def count(self, after: int, until: int) -> int:
        for counted in range(_MOST_COUNTED):
            run = self.after(after) if after < until else None
            if run is None or run > until:
                return counted
            after = run
        raise InvalidSchedule(
            f"{type(self.source).__name__} has over {_MOST_COUNTED:,} runs to count: "
            "use every() or cron() for runs this frequent"
        )

"""The part of a series between two bounds, both included."""

from dataclasses import dataclass

from anchorbeat.triggers.base import Series


@dataclass(frozen=True, slots=True)
class Bounded(Series):
    series: Series
    first: int | None
    last: int | None

    def after(self, instant: int) -> int | None:
        if self.last is not None and instant >= self.last:
            return None
        return self._inside(self.series.after(self._from(instant)))

    def before(self, instant: int) -> int | None:
        if self.first is not None and instant <= self.first:
            return None
        return self._inside(self.series.before(self._up_to(instant - 1) + 1))

    def count(self, after: int, until: int) -> int:
        after, until = self._from(after), self._up_to(until)
        return self.series.count(after, until) if after < until else 0

    def _from(self, after: int) -> int:
        return after if self.first is None else max(after, self.first - 1)

    def _up_to(self, until: int) -> int:
        return until if self.last is None else min(until, self.last)

    def _inside(self, run: int | None) -> int | None:
        return run if run is not None and self._from(run - 1) < run <= self._up_to(run) else None

"""An entry as the model knows it. Times and durations are in microseconds."""

from dataclasses import dataclass, field

SECOND = 1_000_000
# No clock is further than this from the true time.
SKEW = 2 * SECOND
# A leader that has been replaced may believe in its lease for this long.
LEASE = 5 * SECOND
FOREVER = 2**62


class Broken(BaseException):
    """A promise was not kept. It is raised inside the product's calls, which must not catch it."""


def require(condition, problem, *what):
    if not condition:
        raise Broken(f"{problem}: {' '.join(map(repr, what))}")


@dataclass(frozen=True)
class Spec:
    """Runs at first + n * period, or only at `first`."""

    name: str = field(compare=False)
    first: int
    period: int | None
    catch_up: str = "all"
    limit: int = 1000
    grace: int = 10 * SECOND
    jitter: int = 0
    overlap: str = "allow"
    keys: tuple = (None,)
    vetoes: bool = False
    # "message": it cannot be built. "code": its `when` raises.
    poison: str = ""
    acks_late: bool = False
    schedule: str = field(default="default", compare=False)
    renamed_from: str | None = field(default=None, compare=False)

    @property
    def is_one_step(self):
        """Whether a run is sent and passed at once. With user code, that may take several ticks."""
        return self.keys == (None,) and not self.vetoes

    @property
    def incremental(self):
        return self.overlap in ("skip", "wait") and self.grace != 3 * SECOND

    def planned(self, after, until):
        if self.period is None:
            return [self.first] if after < self.first <= until else []
        passed = max((after - self.first) // self.period + 1, 0)
        return range(self.first + passed * self.period, until + 1, self.period)

    def plans(self, instant):
        return bool(self.planned(instant - 1, instant))

    def is_vetoed(self, planned):
        return self.vetoes and planned // SECOND % 7 < 2

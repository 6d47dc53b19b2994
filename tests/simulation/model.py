"""What must be true of a history. It imports nothing of anchorbeat, and reads the journal as JSON.

The model is told what users and deploys did, and what reached the broker, the journal and the
workers. A stretch in which a name keeps one trigger is a span.
"""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field

SECOND = 1_000_000
# No clock is further than this from the true time.
SKEW = 2 * SECOND
# An entry that is absent from the code for less than this must be caught up.
BRIEF_ABSENCE = 50 * 60 * SECOND
# A leader that has been replaced may believe in its lease for this long.
LEASE = 5 * SECOND
FOREVER = 2**62


class Broken(AssertionError):
    """A promise was not kept."""


@dataclass(frozen=True)
class Spec:
    """Runs at first + n * period, or only at `first`. Durations are in microseconds."""

    name: str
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
    schedule: str = field(default="default", compare=False)

    def planned(self, after, until):
        if self.period is None:
            return [self.first] if after < self.first <= until else []
        passed = max((after - self.first) // self.period + 1, 0)
        return range(self.first + passed * self.period, until + 1, self.period)

    def plans(self, instant):
        return bool(self.planned(instant - 1, instant))

    def is_vetoed(self, planned):
        return self.vetoes and planned // self.period % 3 == 0


@dataclass(eq=False)
class Span:
    spec: Spec
    stored: bool
    # Runs after the first instant may be sent, and runs after the second must be accounted for.
    may_from: int
    must_from: int
    ended: int = FOREVER
    # Whether the journal says, since it ended, that what was still owed is dropped.
    dropped: bool = False
    recorded: Counter = field(default_factory=Counter)


class Model:
    def __init__(self, movers=()):
        # Entries that move between named schedules. Two leaders may then both deal with them.
        self._movers = movers
        self._spans = defaultdict(list)
        self._pauses = defaultdict(list)
        self._first_started = {}
        self._published = defaultdict(dict)
        self._skipped = set()
        self._executed = set()

    def started(self, code, now):
        for spec in code.values():
            self._first_started.setdefault(spec, now)

    def led(self, schedule, code, now):
        """A leader with this code has written to the store."""
        for name, spans in self._spans.items():
            last = spans[-1]
            if not last.stored and last.spec.schedule == schedule and name not in code:
                last.ended = min(last.ended, now)
        for spec in code.values():
            if spec.schedule == schedule:
                self._declared(spec, now)

    def added(self, spec, now):
        self._end(spec.name, now)
        self._spans[spec.name].append(Span(spec, True, now, now))

    def removed(self, name, now):
        self._end(name, now)
        self.resumed(name, now)

    def paused(self, name, now):
        if not self._pauses[name] or self._pauses[name][-1][1] < FOREVER:
            self._pauses[name].append([now, FOREVER])

    def resumed(self, name, now):
        for pause in self._pauses[name]:
            pause[1] = min(pause[1], now)

    def published(self, name, planned, tick_began, now):
        """Promise 3, no stray run."""
        if planned in self._published[name]:
            return
        self._published[name][planned] = len(self._published[name])
        spans = [span for span in self._spans[name] if _allows(span, planned, tick_began)]
        _require(spans and planned <= now + SKEW, "stray run", name, planned)
        for began, ended in self._pauses[name]:
            is_paused = began < tick_began and planned <= ended
            _require(not is_paused, "stray run, while paused", name, planned)
        spec = spans[-1].spec
        _require(not spec.is_vetoed(planned), "stray run, vetoed", name, planned)
        if spec.catch_up == "none" and spec.keys == (None,) and not spec.vetoes:
            is_late = tick_began - SKEW > planned + spec.jitter + spec.grace
            _require(not is_late, "stray run, missed", name, planned)

    def executed(self, name, planned, key, beside):
        """Promise 2, no run starts twice; and none starts beside another that it must not."""
        _require((name, planned, key) not in self._executed, "started twice", name, planned)
        self._executed.add((name, planned, key))
        if self._span_of(name, planned).spec.overlap != "allow":
            _require((name, key) not in beside, "overlapping runs", name, planned)

    def skipped_by_worker(self, name, planned):
        _require(self._span_of(name, planned).spec.overlap == "skip", "unjust skip", name, planned)
        self._skipped.add((name, planned))

    def journalled(self, text, now):
        _, sent, others, _ = json.loads(text)
        settled = {(name, planned) for planned, names in sent for name in names}
        for name, kind, first, last, runs, *rest in others:
            if "by the worker" in rest:
                continue  # The leader has recorded it as sent. See `skipped_by_worker`.
            if kind in ("edited", "removed"):
                for span in self._spans[name]:
                    span.dropped |= span.ended < FOREVER
            elif kind == "sent":
                settled.add((name, last))
            elif kind != "delayed":
                spec = self._span_of(name, last).spec
                stretch = [(name, planned) for planned in spec.planned(first - 1, last)]
                _require(len(stretch) == runs, "miscounted skip", name, last)
                is_just = all(self._is_just(spec, kind, end, now) for end in (first, last))
                _require(is_just, f"unjust skip ({kind})", name, last)
                self._skipped.update(stretch)
                settled.update(stretch)
        for name, planned in settled:
            self._span_of(name, planned).recorded[planned] += 1

    def finished(self, until):
        """Promise 1, no run vanishes: which, with a poisoned entry about, is also promise 4."""
        for name, spans in self._spans.items():
            for span in spans:
                spec, last_recorded = span.spec, max(span.recorded, default=0)
                due = spec.planned(span.must_from, min(span.ended, until - spec.jitter))
                for planned in {*due, *span.recorded}:
                    is_accounted_for = (
                        (name, planned) in self._skipped
                        or all((name, planned, key) in self._executed for key in spec.keys)
                        or (span.dropped and planned > last_recorded)
                    )
                    _require(is_accounted_for, "vanished", name, planned)
                if name not in self._movers:
                    self._check_order(span)

    def _check_order(self, span):
        name, places = span.spec.name, self._published[span.spec.name]
        for planned, times in span.recorded.items():
            _require(times == 1, "recorded twice", name, planned)
        sent = sorted(planned for planned in span.recorded if (name, planned) not in self._skipped)
        _require(sent == sorted(sent, key=places.get), "out of order", name, 0)

    def _declared(self, spec, now):
        spans = self._spans[spec.name]
        if spans and spans[-1].spec == spec and now - spans[-1].ended < BRIEF_ABSENCE:
            spans[-1].ended, spans[-1].dropped = FOREVER, False
            return
        self._end(spec.name, now)
        earlier = (planned for span in spans for planned in span.recorded)
        may_from = max([self._first_started[spec] - SKEW, *earlier])
        spans.append(Span(spec, False, may_from, now + SKEW))

    def _end(self, name, now):
        for span in self._spans[name]:
            span.ended = min(span.ended, now)

    def _span_of(self, name, planned):
        spans = [span for span in self._spans[name] if span.spec.plans(planned)]
        _require(spans, "stray record", name, planned)
        return spans[-1]

    def _is_just(self, spec, kind, planned, now):
        now += SKEW
        is_missed = planned < now - spec.grace
        if kind == "paused":
            return any(planned <= ended for _, ended in self._pauses[spec.name])
        if kind == "missed" and spec.catch_up == "latest":
            return is_missed and bool(spec.planned(planned, now))
        if kind == "limit":
            newer = spec.planned(planned, now - spec.grace)
            return spec.catch_up == "all" and len(newer) >= spec.limit
        return {
            "missed": is_missed and spec.catch_up == "none",
            "overlap": spec.overlap == "skip",
            "veto": spec.is_vetoed(planned),
            "error": bool(spec.poison),
        }[kind]


def _allows(span, planned, tick_began):
    is_current = tick_began <= span.ended + (0 if span.stored else LEASE)
    return is_current and planned > span.may_from and span.spec.plans(planned)


def _require(condition, problem, name, planned):
    if not condition:
        raise Broken(f"{problem}: {name!r} at {planned}")

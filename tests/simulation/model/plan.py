"""One entry through all its edits: which runs it must have, may have, and may skip."""

from copy import deepcopy
from dataclasses import dataclass, field
from itertools import pairwise

from tests.simulation.model.spec import FOREVER, LEASE, SKEW, Spec, require

# A leader's clock may be ahead of the true time, and another's behind it.
_DOUBT = 2 * SKEW


@dataclass
class Edition:
    """The entry's trigger from some instant between `earliest` and `at`. None if it is absent."""

    spec: Spec | None
    earliest: int
    at: int
    until: int = FOREVER

    def may_govern(self, planned):
        return self.earliest < planned <= self.until + _DOUBT

    def plans(self, planned):
        return self.spec is not None and self.spec.plans(planned)


@dataclass
class Orders:
    """What users and deploys have said. The spans are lists of a beginning and an end."""

    editions: list = field(default_factory=lambda: [Edition(None, 0, 0)])
    pauses: list = field(default_factory=list)
    holds: list = field(default_factory=list)


class Plan:
    def __init__(self, name, spec, *, is_stored):
        # All editions of an entry have one policy.
        self.name, self.policy, self.is_stored = name, spec, is_stored
        self.orders, self.cancels = Orders(), []
        # The last removal before a rollback. The runs that it cancelled stay dropped.
        self.undone_removal = 0
        # Planned instants: in the order of publishing, and those that a checkpoint has as sent.
        self._published, self.sent = {}, {}
        # Stretches from a first run to a last.
        self._skipped, self._dropped = [], []
        # For each fan-out that has begun: when the tick began in which it did.
        self._begun = {}
        self._has_moved = False
        self._repeated = set()
        # Sent under one trigger and not checkpointed, so a leader with another cannot know of them.
        self._unordered = set()
        # When it was last known to be missing from a leader's code.
        self._returned_at = 0
        # Runs planned up to here are in doubt, since the store has gone back in time.
        self.blurred_until = 0

    @property
    def spec(self):
        return self.orders.editions[-1].spec

    def edited(self, spec, earliest, now):
        editions = self.orders.editions
        self._has_moved |= spec is not None and spec.schedule != self.policy.schedule
        if spec and not (self.is_stored or self.spec) and len(editions) > 1:
            editions.pop()  # An entry that the code lacked for a while is caught up.
            editions[-1].until, self._returned_at = FOREVER, now
        if spec == self.spec:
            editions[-1].spec = spec
            return
        editions[-1].until = now
        self._unordered |= self._published.keys() - self.sent.keys()
        editions.append(Edition(spec, earliest, now))

    def snapshot(self):
        return deepcopy(self.orders)

    def noticed_rollback(self, now):
        self.blurred_until = now + LEASE + SKEW

    def rolled_back(self, orders):
        removals = (old.until for old, new in pairwise(self.orders.editions) if new.spec is None)
        self.undone_removal = max([self.undone_removal, *removals]) if self.is_stored else 0
        self.orders, self.blurred_until = orders or Orders(), FOREVER

    def was_absent_since(self, instant):
        ends = [edition.until for edition in self.orders.editions if edition.spec is None]
        return max([self._returned_at, *ends[1:]]) + _DOUBT >= instant

    def began(self, planned, spec, tick_began):
        """A leader, whose code has `spec`, has written down that it is sending a fan-out."""
        if planned not in self._begun and min(planned, tick_began) > self.blurred_until:
            self._check_listed(planned, [spec] if spec else [])
        self._begun.setdefault(planned, tick_began)

    def _check_listed(self, planned, editions):
        is_listed = any(edition.plans(planned) for edition in editions)
        # What is owed from before a run that was sent and not checkpointed is too late to drop.
        is_listed |= any(planned < later for later in self._unordered)
        require(is_listed, "stray run, not listed", self.name, planned)

    def published(self, planned, tick_began, now):
        """Promise 3, no stray run."""
        what = self.name, planned
        is_first = planned not in self._published
        if not is_first:
            self._repeated.add(planned)
        self._published.setdefault(planned, len(self._published))
        if not is_first or min(planned, tick_began) <= self.blurred_until:
            return
        # A leader that froze as it was about to send may have missed an edit, and been replaced.
        if tick_began <= self.orders.editions[-1].at and planned not in self.sent:
            self._unordered.add(planned)
        # A fan-out is on record as begun before its first message leaves, and is then finished.
        if planned not in self._begun:
            lag = 0 if self.is_stored else LEASE
            current = [e for e in self.orders.editions if tick_began <= e.until + lag]
            self._check_listed(planned, current)
        require(self._may_have(planned) and planned <= now + SKEW, "stray run", *what)
        policy = self.policy
        for began, ended in self.orders.pauses:
            # A leader whose clock is ahead may begin a fan-out before the pause, and finishes it.
            has_begun = self._begun.get(planned, FOREVER) <= began
            is_inside = policy.period and began <= planned <= ended and not has_begun
            is_paused = began < tick_began and (is_inside or now < ended - SKEW)
            require(not is_paused, "stray run, while paused", *what)
        for began, ended in self.orders.holds:
            require(not (began < tick_began and now < ended - SKEW), "stray run, held", *what)
        is_cancelled = any(planned <= at < tick_began for at in self.cancels)
        require(not is_cancelled, "stray run, cancelled", *what)
        require(not policy.is_vetoed(planned), "stray run, vetoed", *what)
        if policy.catch_up == "none" and policy.is_one_step:
            is_late = tick_began - SKEW > planned + policy.jitter + policy.grace
            require(not is_late, "stray run, missed", *what)

    def checkpointed(self, planned, now):
        if self.policy.is_one_step and planned > self.blurred_until:
            is_new = planned not in self.sent and not self.is_skipped(planned)
            require(is_new, "recorded twice", self.name, planned)
        self.sent.setdefault(planned, now)

    def skipped(self, reason, first, last, runs, now):
        if reason == "edited":
            self._dropped.append((first, last))
            return
        if first > self.blurred_until:
            what = self.name, first, last
            stretch = self._candidates(first - 1, last)
            kept = [p for p in stretch if self._must_have(p) and not self.may_be_edited_away(p)]
            require(len(kept) <= runs <= len(stretch), "miscounted skip", *what)
            require(self._is_just(reason, first, last, now), f"unjust skip ({reason})", *what)
            if self.policy.is_one_step:
                is_new = not any(p in self.sent or self.is_skipped(p) for p in (first, last))
                require(is_new, "recorded twice", *what)
        self._skipped.append((first, last))

    def is_skipped(self, planned):
        return any(first <= planned <= last for first, last in self._skipped)

    def skips_before(self, planned):
        return sum(last < planned for _, last in self._skipped)

    def is_dropped(self, planned):
        """Promise 10: an edit drops only a run that the new trigger does not plan, and says so."""
        is_noted = any(first <= planned <= last for first, last in self._dropped)
        return is_noted and self.may_be_edited_away(planned)

    def has_dropped(self, first, last):
        return (first, last) in self._dropped

    def runs_of(self, first, last, runs):
        """Return the planned times of a stretch, or None if no one trigger plans just those."""
        found = ([*e.spec.planned(first - 1, last)] for e in self.orders.editions if e.spec)
        fitting = (
            times
            for times in found
            if len(times) == runs and times[0] == first and times[-1] == last
        )
        return sorted({first, last}) if runs <= 2 else next(fitting, None)

    def is_newest(self, planned):
        """Whether no later run has been sent or skipped."""
        return planned >= max([*self.sent, *(last for _, last in self._skipped)], default=0)

    def missing(self, until):
        """Yield the runs that are owed. For promises 1 and 4, there must come to be none."""
        recorded = [*self.sent, *(last for _, last in self._skipped)]
        for planned in self._candidates(self.blurred_until, until - self.policy.jitter):
            if planned in self.sent or self.is_skipped(planned) or not self._must_have(planned):
                continue
            # What an entry still owes goes with it.
            gone = [e.at for e in self.orders.editions if not e.spec and e.at > planned]
            is_gone = gone and not any(planned < later <= gone[0] for later in recorded)
            if not (is_gone or self.is_dropped(planned)):
                yield planned

    def check_order(self):
        sent = sorted(p for p in self.sent.keys() - self._unordered if p > self.blurred_until)
        in_order = sorted(sent, key=lambda planned: self._published.get(planned, -1))
        require(self._has_moved or sent == in_order, "out of order", self.name)

    def check_period(self, planned, previous):
        """Promise 9. What a leader sent or skipped and never checkpointed may count, or not."""
        passed = [*self.sent, *(last for _, last in self._skipped)]
        before = max((each for each in passed if each < planned), default=0)
        if before <= self.blurred_until or planned not in self.sent or self.was_removed(planned):
            return
        absences = (e for e in self.orders.editions if e.spec is None)
        if not any(e.earliest < planned and before <= e.until + _DOUBT for e in absences):
            is_unsaved = previous in self._published or planned in self._repeated
            is_in_doubt = is_unsaved and before < previous < planned
            # A leader with another trigger cannot recall it, and may put runs inside its period.
            is_in_doubt |= planned in self._unordered and previous < before
            require(previous == before or is_in_doubt, "periods do not tile", self.name, planned)

    def was_removed(self, planned):
        """Whether it is stored and has been removed since. Added again, it is a new entry."""
        return self.is_stored and self.was_absent_since(planned)

    def _candidates(self, after, until):
        editions = [edition for edition in self.orders.editions if edition.spec]
        if self.policy.period is None:
            return self.policy.planned(after, until) if editions else []
        spans = ((e.spec, max(after, e.earliest), min(until, e.until + _DOUBT)) for e in editions)
        return sorted({planned for spec, *span in spans for planned in spec.planned(*span)})

    def _may_have(self, planned):
        return bool(self._candidates(planned - 1, planned))

    def _must_have(self, planned):
        governing = (e for e in self.orders.editions if e.may_govern(planned))
        return self.policy.period is None or all(e.plans(planned) for e in governing)

    def may_be_edited_away(self, planned):
        return any(
            e.until + _DOUBT >= planned and not e.plans(planned) for e in self.orders.editions
        )

    def _is_just(self, reason, first, last, now):
        policy, now = self.policy, now + SKEW
        is_missed = last < now - policy.grace
        if reason == "paused":
            is_inside = any(began <= first and last <= ended for began, ended in self.orders.pauses)
            return is_inside and policy.period is not None
        if reason == "missed" and policy.catch_up == "latest":
            return is_missed and bool(self._candidates(last, now))
        if reason == "limit":
            newer = self._candidates(last, now - policy.grace)
            return policy.catch_up == "all" and len(newer) >= policy.limit
        return {
            "missed": is_missed and policy.catch_up == "none",
            "overlap": policy.overlap == "skip"
            or (policy.overlap == "replace" and bool(self._candidates(last, now))),
            "veto": policy.is_vetoed(last),
            "error": bool(policy.poison),
            "cancelled": any(last <= at for at in self.cancels),
        }[reason]

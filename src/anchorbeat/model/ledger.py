"""What was done: which planned runs of an entry, or of one fan-out key, have succeeded.

A ledger holds ranges of planned time, so its size follows the number of gaps and not the number of
runs. Each run's period starts where the one before ended. A success adds its period to `done`,
where it joins its neighbours, so an entry that has never failed has a single range. A run that
ended in any other way, or was skipped, is in a gap. A run that is in neither has not ended yet.

A worker adds each success in the commit that ends the run, because the next run needs it for
`last_success_at` even while no beat is up. Beat adds the gaps as it settles runs into history
(`history.take_in`).
"""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from functools import lru_cache
from hashlib import blake2b
from itertools import islice
from operator import attrgetter, itemgetter
from typing import get_args

from msgspec import Struct, field
from msgspec.structs import replace

from anchorbeat.model.coordination import CLOCK_CORRECTION
from anchorbeat.model.pause import AFTER_FAILURES
from anchorbeat.model.record import KEY_MEMORY, Instant, RunState
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.base import Trigger

# Beyond this many gaps, or ranges of successes, the oldest are given up.
MOST_GAPS = 1000
# An error takes more room than the rest of its gap, so only the newest gaps keep theirs.
_WITH_ERRORS = 30
# The reasons of gaps whose runs were handed to the broker. All other gaps were never sent.
SENT_REASONS = frozenset(get_args(RunState))
# Runs that a person, or the user's own code, chose not to have.
_CHOSEN = frozenset({"paused", "veto", "declined", "cancelled", "edited", "revoked"})
# The reason of a skip that an earlier release remembered only by its times.
UNKNOWN_SKIP = "skipped"

_after, _until, _last = itemgetter(0), itemgetter(1), attrgetter("last")


class Gap(Struct, array_like=True, omit_defaults=True, frozen=True):
    """Runs in a row, planned from `first` to `last`, that did not succeed for one reason."""

    first: Instant
    last: Instant
    # Zero for trouble that is no planned run's end: an extra run that failed, or a time for which
    # the entry was far behind. It counts for health, and `gaps` does not list it.
    runs: int
    # The state that the runs ended in, or the kind of their skip.
    reason: str
    # The planned time of the run before `first`, which is where its period starts.
    previous: Instant | None = None
    # Names the trigger that planned the runs, or is empty if that is not known.
    rule: str = ""
    # The newest run's error, a pause's note, or what else history says of the skip.
    detail: str = ""
    # Who paused the entry.
    by: str = ""
    # The task of the step that failed, in a canvas.
    step: str = ""
    # In the ledger of a fan-out as a whole: one key that spoiled the run. Such a gap serves only
    # the entry's health. Which keys lack the run is told by their own ledgers.
    key: str | None = None

    @property
    def is_chosen(self) -> bool:
        return self.reason in _CHOSEN and self.by != AFTER_FAILURES

    @property
    def is_repairable(self) -> bool:
        """An untracked run has most likely been executed, so sending it would do its work twice."""
        return not self.is_chosen and self.reason not in ("untracked", UNKNOWN_SKIP)

    @property
    def is_solid(self) -> bool:
        """Whether it holds every run between its ends. Such gaps never overlap each other.

        The runs that an edit dropped may have runs between them that the edit kept.
        """
        return self.runs > 0 and self.reason != "edited"


class Ledger(Struct, array_like=True, omit_defaults=True):
    # The periods that succeeded, as (after, until], in order and apart. Each ends at a success.
    done: list[tuple[Instant, Instant]] = field(default_factory=list)
    # The planned time of the first run that the scheduler sent or skipped.
    since: Instant | None = None
    # The fan-out key, and when the row is deleted unless that key runs again.
    key: str | None = None
    expires_at: Instant | None = None
    # In the order of their last runs.
    gaps: list[Gap] = field(default_factory=list)
    # The triggers that gaps name, as JSON. With them a gap's runs can be listed after any edit.
    rules: dict[str, str] = field(default_factory=dict)
    # Up to this planned time the ledger is incomplete: it has grown too long, or began with an
    # upgrade from a release that kept less.
    forgotten: Instant = 0
    # The entry's incarnation (see `Entry.born`).
    born: Instant = 0
    # Set on the ledger of an earlier name, for the runs that were sent under that name.
    renamed_to: str = ""

    @property
    def last_success(self) -> int | None:
        return self.done[-1][1] if self.done else None

    def of_incarnation(self, born: int) -> "Ledger":
        """Return this ledger, or an empty one if its name has since gone to another entry."""
        return Ledger(born=born) if born > self.born else self

    def is_before_birth(self, position: int) -> bool:
        """Whether a run belongs to an entry that had the name before this one."""
        return position < self.born

    def is_done(self, planned: int) -> bool:
        index = bisect_left(self.done, planned, key=_until)
        return index < len(self.done) and self.done[index][0] < planned

    def success_before(self, planned: int, previous: int | None) -> int | None:
        """Return a run's `last_success_at`. `previous` is the planned time of the run before it."""
        index = bisect_left(self.done, planned, key=_until)
        if index < len(self.done) and previous and self.done[index][0] < previous < planned:
            return previous
        return self.done[index - 1][1] if index else None

    def gap_at(self, planned: int) -> Gap | None:
        later = islice(self.gaps, bisect_left(self.gaps, planned, key=_last), None)
        gap = next((each for each in later if each.is_solid), None)
        return gap if gap and gap.first <= planned else None

    def gaps_between(self, after: int, until: int, trigger: Trigger | None) -> Iterator[Gap]:
        """Yield the gaps of planned runs, cut to (after, until]."""
        for gap in self.gaps:
            # An earlier release knew that these were sent or skipped, but not how they ended.
            is_unknown = gap.last <= self.forgotten and gap.reason in ("untracked", UNKNOWN_SKIP)
            if gap.runs and gap.key is None and not is_unknown:
                yield from self._part(gap, after, until, trigger)

    def runs_of(
        self, gap: Gap, trigger: Trigger, after: int = 0, until: int | None = None
    ) -> Iterator[tuple[int, int | None]]:
        """Yield the planned time of each of a gap's runs, with that of the run before it."""
        series = self._series(gap) or trigger
        for part in [gap] if until is None else self._part(gap, after, until, trigger):
            yield (planned := part.first), part.previous
            while planned < part.last:
                previous, planned = planned, min(series.after(planned) or part.last, part.last)
                yield planned, previous

    def succeed(self, planned: int, previous: int | None) -> None:
        """Add a run's period. The gaps in it are closed by the next `tidy`."""
        after = planned - 1 if previous is None else min(previous, planned - 1)
        start = bisect_left(self.done, after, key=_until)
        end = bisect_right(self.done, planned, key=_after)
        if start < end:
            after, planned = min(after, self.done[start][0]), max(planned, self.done[end - 1][1])
        self.done[start:end] = [(after, planned)]
        if len(self.done) > MOST_GAPS + 1:
            self._forget(self.done[1][1])

    def keep_key(self, key: str | None, now: int, period: int = 0) -> None:
        """Put off the time when a fan-out key is forgotten."""
        self.key = self.key if key is None else key
        self.expires_at = max(now + 3 * period + KEY_MEMORY, self.expires_at or 0)

    def is_ahead_of(self, now: int) -> bool:
        """Whether it has runs that are yet to come, which a clock that was far ahead has left."""
        newest = max(self.last_success or 0, self.gaps[-1].last if self.gaps else 0)
        return newest > now + CLOCK_CORRECTION

    def rewind(self, to: int) -> None:
        """Drop those runs, or no failure would count until the true time had caught up."""
        self.done = [(after, min(until, to)) for after, until in self.done if after < to]
        self.gaps = [gap for gap in self.gaps if gap.last <= to]

    def unsent(self, after: int, until: int, passed: int, trigger: Trigger) -> list[Gap]:
        """Return the runs in (after, until] that nobody has sent. `passed` is beat's position.

        Those are the skipped runs, the runs from before the entry was first seen, and the runs that
        are still owed. A run in between of which nothing is known counts as sent.
        """
        copy, since = replace(self, gaps=[*self.gaps]), self.since or until + 1
        # The first run covers its whole period, although a later trigger may plan runs inside it.
        # If an edit has dropped that run, the next one's period starts at the same point.
        first = next((g for g in self.gaps if g.runs and g.first <= since <= g.last), None)
        begins = first.previous if first and first.previous else since - 1
        for start, end in ((after, min(begins, until)), (max(passed, since, after), until)):
            if start < end and (gap := runs_between(trigger, start, end)):
                copy.add(gap, trigger, overwrites=False)
        # The skips that an earlier release remembered have bounds, but no counts.
        skipped = (
            runs_between(trigger, gap.first - 1, gap.last) if gap.reason == UNKNOWN_SKIP else gap
            for gap in copy.gaps
            if gap.is_solid and gap.reason not in SENT_REASONS and gap.key is None
        )
        parts = [part for gap in skipped if gap for part in self._part(gap, after, until, trigger)]
        return self.without(parts, trigger)

    def without(self, gaps: list[Gap], trigger: Trigger | None) -> list[Gap]:
        """Return what is left of some gaps once this ledger's successes are taken out of them."""
        left: list[Gap] = []
        for gap in gaps:
            if gap.is_solid or not self.is_done(gap.last):
                left.append(gap)
            start = bisect_left(self.done, gap.first, key=_until)
            end = bisect_left(self.done, gap.last, key=_after) if gap.is_solid else start
            for after, until in self.done[start:end]:
                left[-1:] = self._cut(left[-1], after, until, trigger)
        return left

    def add(self, gap: Gap, trigger: Trigger | None, *, overwrites: bool) -> None:
        """Add a gap. Where another has the same runs, `overwrites` says which of the two wins."""
        start, new, kept = bisect_left(self.gaps, gap.first, key=_last), [gap], list[Gap]()
        for old in self.gaps[start:]:
            if not (gap.is_solid and old.is_solid and old.first <= gap.last):
                kept += [] if _is_outdated(old, gap) else [old]
            elif overwrites:
                kept += self._cut(old, gap.first - 1, gap.last, trigger)
            else:
                kept.append(old)
                new[-1:] = self._cut(new[-1], old.first - 1, old.last, trigger) if new else []
        self.gaps[start:] = sorted(kept + new, key=_last)

    def rule_for(self, gap: Gap, trigger: Trigger | None) -> str:
        """Remember the entry's trigger, unless the gap is from before an edit of it."""
        if trigger is None:
            return ""
        name, rule = _rule_of(trigger)
        if not rule:  # A user's own trigger has no form as data, and is taken to stay the same.
            return name
        has_ends = all(trigger.after(end - 1) == end for end in {gap.first, gap.last})
        if not has_ends or (gap.runs > 1 and trigger.count(gap.first - 1, gap.last) != gap.runs):
            return ""
        self.rules[name] = rule
        return name

    def tidy(self, trigger: Trigger | None) -> None:
        """Close the gaps that successes cover, join those that touch, and keep to the bound."""
        gaps: list[Gap] = []
        for gap in sorted(self.without(self.gaps, trigger), key=_last):
            if gaps and self._continues(earlier := gaps[-1], gap):
                runs = earlier.runs + gap.runs
                gaps[-1] = replace(gap, first=earlier.first, previous=earlier.previous, runs=runs)
            else:
                gaps.append(gap)
        for index, gap in enumerate(gaps[:-_WITH_ERRORS]):
            if gap.detail and gap.reason != "paused":
                gaps[index] = replace(gap, detail="")
        self.gaps = gaps
        if len(gaps) > MOST_GAPS:
            self._forget(gaps[-MOST_GAPS - 1].last)
        self.rules = {g.rule: self.rules[g.rule] for g in self.gaps if g.rule in self.rules}

    def _forget(self, until: int) -> None:
        """Give up the detail up to an instant. The newest success in that time is kept."""
        self.forgotten = max(self.forgotten, until)
        del self.gaps[: bisect_right(self.gaps, until, key=_last)]
        if (count := bisect_right(self.done, until, key=_until)) > 1:
            self.done[:count] = [(self.done[0][0], self.done[count - 1][1])]

    def _continues(self, earlier: Gap, later: Gap) -> bool:
        return (
            later.previous == earlier.last
            and (earlier.is_solid and later.is_solid and later.rule != "")
            and (earlier.reason, earlier.rule, earlier.by, earlier.key)
            == (later.reason, later.rule, later.by, later.key)
            and (later.reason != "paused" or earlier.detail == later.detail)
            # Of the runs from before an edit, only those that both triggers plan are sent.
            and (not (series := self._series(later)) or series.after(earlier.last) == later.first)
            # An extra run may have succeeded between them, which ends the failures in a row.
            and (self.success_before(later.first, None) or 0) < earlier.last
        )

    def _cut(self, gap: Gap, after: int, until: int, trigger: Trigger | None) -> list[Gap]:
        """Return what is left of a gap without its runs in (after, until]."""
        if after < gap.first and gap.last <= until:
            return []
        with suppress(Exception):  # A user's own trigger. The gap is cut at a later `tidy`.
            if (trigger or self._series(gap)) and self._part(gap, after, until, trigger):
                earlier = self._part(gap, gap.first - 1, after, trigger)
                return earlier + self._part(gap, until, gap.last, trigger)
        return [gap]

    def _part(self, gap: Gap, after: int, until: int, trigger: Trigger | None) -> list[Gap]:
        """Return a gap's runs in (after, until] as one gap, or nothing if it has none there."""
        if gap.last <= after or until < gap.first:
            return []
        series = self._series(gap) or trigger
        if series is None or not gap.is_solid or after < gap.first <= gap.last <= until:
            return [gap]
        first, last, previous = gap.first, gap.last, gap.previous
        if first <= after:
            first = min(series.after(after) or last, last)
            previous = max(series.before(first) or gap.first, gap.first)
        if last > until:
            last = max(series.before(until + 1) or gap.first, gap.first)
        runs = 1 + (first < last and 1 + series.count(first, last - 1))
        part = replace(gap, first=first, last=last, runs=runs, previous=previous)
        return [part] if first <= last else []

    def _series(self, gap: Gap) -> Trigger | None:
        return trigger_of(self.rules[gap.rule]) if gap.rule in self.rules else None


def _is_outdated(old: Gap, new: Gap) -> bool:
    """Whether a new gap tells of the same runs, or says that the same trouble has gone on."""
    has_gone_on = new.runs == 0 and old.reason == new.reason and old.last < new.last
    return old.runs == new.runs and (old.last == new.last or has_gone_on)


def runs_between(trigger: Trigger, after: int, until: int) -> Gap | None:
    """Return all that a trigger plans in (after, until], in the form of a gap."""
    first, last = trigger.after(after), trigger.before(until + 1)
    if first is None or last is None or first > last:
        return None
    return Gap(
        first, last, trigger.count(after, until), UNKNOWN_SKIP, planned_before(trigger, first)
    )


def planned_before(trigger: Trigger | None, planned: int) -> int | None:
    with suppress(Exception):  # A user's own trigger.
        return trigger.before(planned) if trigger else None
    return None


@lru_cache(maxsize=1024)
def _rule_of(trigger: Trigger) -> tuple[str, str]:
    """Return a short name for a trigger, and its JSON if it has any."""
    rule = json.dumps(outline, sort_keys=True) if (outline := trigger.outline()) else ""
    return blake2b((rule or trigger.fingerprint).encode(), digest_size=4).hexdigest(), rule


@lru_cache(maxsize=1024)
def trigger_of(rule: str) -> Trigger:
    return rule_from_json(json.loads(rule)).bind("", UTC)

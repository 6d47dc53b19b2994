"""What an entry has done and has not, kept the plain way: one item for each run and key."""

from collections import defaultdict
from itertools import pairwise

from tests.simulation.model.spec import SKEW, require

# An entry is failing while a run that ended so is newer than its last success.
_TROUBLES = {"failed", "interrupted", "lost", "error", "limit"}
# The run was sent again after it had ended, so it may count as that ending or as unfinished.
_REOPENED = "reopened"


class Done:
    """It is told each skip and each ending as the store commits it. `Runs` checks their truth."""

    def __init__(self, plan):
        self._plan, self._policy = plan, plan.policy
        # By key: the planned times of the successes, and of the other endings with their reasons.
        self._successes, self._endings = defaultdict(set), defaultdict(dict)
        # The window that each run of an incremental entry was given when it last started.
        self._windows = defaultdict(dict)
        # Where each run's period starts. After a crash and an edit, it may hold other runs.
        self._previous = {}
        # Stretches whose runs the model cannot list, as they have runs of two triggers.
        self._mixed = []
        self.has_changed = False

    def skipped(self, reason, first, last, runs, keys):
        self.has_changed = True
        if reason == "edited":  # The next run's period covers these.
            return
        times = self._plan.runs_of(first, last, runs)
        if times is None:
            self._mixed.append((first, last))
        for key in keys or self._policy.keys:
            for planned in times or ():
                self._endings[key].setdefault(planned, reason)

    def recorded(self, planned, key, state):
        """`state` is false while the run has not ended."""
        if state == "succeeded":
            self._successes[key].add(planned)
        elif state == "covered":
            is_just = self._policy.incremental and planned <= max(self._successes[key], default=0)
            require(is_just or not self._is_sure(planned), "unjust skip (covered)", planned)
        elif state or planned in self._endings[key]:
            self._endings[key][planned] = state or _REOPENED
        self.has_changed |= bool(state)

    def last_success(self, planned, key):
        return max((p for p in self._successes[key] if p < planned and self._is_sure(p)), default=0)

    def started(self, planned, key, previous, told, at_least):
        """Promise 13: `last_success_at` is exact. `at_least` is from before the worker asked."""
        self._previous[planned] = previous
        if not self._is_sure(planned) or self._plan.blurred_until:
            return
        what = self._plan.name, planned, key, told
        is_true = told in self._successes[key] and told < planned
        is_true = is_true and not self._plan.was_removed(told + 4 * SKEW)
        problem = "windows do not tile" if self._policy.incremental else "wrong last success"
        require((told or 0) >= at_least and (is_true or not told), problem, *what)
        self._windows[key][planned] = told

    def check_windows(self, may_overlap):
        """An incremental entry's successes cover all time once, unless a worker seemed dead."""
        for key, windows in self._windows.items() if self._policy.incremental else ():
            done = sorted(p for p in self._successes[key] if self._is_sure(p))
            if self._plan.blurred_until:
                continue
            for before, planned in pairwise(done if self._plan.was_removed(0) else [None, *done]):
                # Either run's worker may be the one that seemed dead while the other started.
                tiles = windows.get(planned, before) == before or (
                    before and (may_overlap(before, key) or may_overlap(planned, key))
                )
                require(tiles, "windows do not tile", self._plan.name, planned, key)

    def check_gaps(self, gaps):
        """Promise 13. Each gap is a first and a last run, their number, a reason and a key."""
        listed = {}
        for first, last, runs, reason, key in gaps:
            if reason == "edited":
                require(self._plan.has_dropped(first, last), "invented gap", self._plan.name, first)
            elif (times := self._plan.runs_of(first, last, runs)) is None:
                require(self._is_mixed(first), "miscounted gap", self._plan.name, first, last)
            else:
                keys = self._policy.keys if key is None else [key]
                listed |= {
                    (p, each): reason
                    for p in times
                    for each in keys
                    if key or (p, each) not in listed
                }
        wanted = self._undone()
        for run in listed.keys() | wanted.keys():
            planned, key = run
            if self._plan.was_removed(planned + 4 * SKEW):
                require(run not in listed, "inherited gap", self._plan.name, planned)
            # A fan-out that was skipped as a whole is listed once, whatever some keys have done.
            elif key and self.is_done(*run) and self._plan.is_skipped(planned):
                continue
            elif self._is_sure(planned) and not self._is_mixed(planned):
                ours, theirs = wanted.get(run), listed.get(run)
                is_same = ours in (theirs, _REOPENED) or (key and ours and theirs)
                require(is_same, "gaps differ", self._plan.name, run, ours, theirs)

    def check_health(self, health, has_other_trouble):
        """Promise 12, and that repairing or failing an old run says nothing of the newest.

        Other trouble is that which ends no run, such as a queue that has long refused one.
        """
        if self._plan.blurred_until or self._mixed or self._plan.was_removed(0):
            return
        newest = min(max(self._successes[key], default=0) for key in self._policy.keys)
        after = {why for (planned, _), why in self._undone().items() if planned > newest}
        is_failing = any(
            why in _TROUBLES and planned > max(self._successes[key], default=0)
            for (planned, key), why in self._undone().items()
            # A fan-out is judged once all of it has been sent.
            if not key or planned in self._plan.sent
        )
        if len(self._policy.keys) == 1:
            is_right = (
                (health == "failing") == is_failing or _REOPENED in after or has_other_trouble
            )
            require(
                is_right, "green although failing" if is_failing else "red", self._plan.name, health
            )
        else:
            require(
                health == "failing" or not is_failing, "green although failing", self._plan.name
            )

    def certain_gaps(self):
        """Return the reason of each run and key that is in a gap beyond doubt."""
        gaps = self._undone().items()
        return {
            run: why for run, why in gaps if self._is_sure(run[0]) and not self._is_mixed(run[0])
        }

    def _undone(self):
        endings = ((p, key, why) for key, each in self._endings.items() for p, why in each.items())
        return {(p, key): why for p, key, why in endings if not self.is_done(p, key)}

    def is_done(self, planned, key):
        done = self._successes[key]
        if self._policy.incremental:
            return planned <= max(done, default=0)
        return planned in done or any((self._previous.get(p) or p) < planned < p for p in done)

    def _is_mixed(self, planned):
        return any(first <= planned <= last for first, last in self._mixed)

    def _is_sure(self, planned):
        """Whether a run is the present entry's, and the store has not gone back in time since."""
        return planned > self._plan.blurred_until and not self._plan.was_removed(planned)

"""How far the scheduler has got with one entry."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry, WrappedTrigger
from anchorbeat.model.outcome import Outcome
from anchorbeat.triggers.base import Trigger

# What an entry's `due` instant means, and so which index of its schedule lists it:
#   next     its next run is due then
#   waiting  that run was due then, and waits for the one before it to finish
#   held     that run was due then, and waits for a hold to be released
#   paused   a pause ends then, and runs from before it are owed
#   spent    the entry is gone or has no run left, and what remains of it is deleted then
Phase = Literal["next", "waiting", "held", "paused", "spent"]

# An edit looks at no more than this many of the newest owed runs. Older ones are dropped.
_MOST_COMPARED = 10_000


class Edit(NamedTuple):
    """A change of trigger, and the runs owed at that instant which both triggers plan."""

    at: int
    kept: tuple[int, ...]


@dataclass(slots=True)
class Progress:
    # Every run up to here has been sent or skipped, so one that has no record has ended.
    position: int
    # The planned time of the last of them, which is the next run's `previous_at`.
    last: int | None = None
    schedule: str = DEFAULT_SCHEDULE
    # Set while runs from before an edit are still owed.
    edit: Edit | None = None
    # The planned time of a fan-out that is partly sent. It is finished before all else.
    begun: int | None = None
    # The `Entry.call` of a one-off that has been sent.
    call: str = ""
    # The name under which the entry goes on.
    renamed_to: str = ""
    # Set while a leader works out which runs have started under this name. No other may meanwhile.
    is_being_renamed: bool = False
    # The entry's place in an index. These are written with the row, and not read back from it.
    phase: Phase = "next"
    due: int | None = None

    @classmethod
    def start(cls, entry: Entry, since: int) -> "Progress":
        """Return the progress of an entry that is first seen at an instant."""
        if entry.policy.immediately:  # Its extra run is owed like one that an edit has kept.
            return cls(since - 1, None, entry.policy.schedule, Edit(since, (since,)))
        return cls(since - (entry.stored and entry.trigger.once), None, entry.policy.schedule)

    def first_owed(self, entry: Entry) -> int | None:
        """Return the planned time of the first run that is owed."""
        return self.trigger(entry).after(self.owed_after(entry))

    def first_due(self, entry: Entry) -> int | None:
        """Return when that run is due."""
        planned = self.first_owed(entry)
        return None if planned is None else entry.due(planned)

    def trigger(self, entry: Entry) -> Trigger:
        """Return the trigger that plans the entry's runs from here on."""
        return _Edited(entry.trigger, self.edit) if self.edit else entry.trigger

    def owed_after(self, entry: Entry) -> int:
        """Return the instant after which planned runs are still to be dealt with."""
        if entry.since > self.position and entry.trigger.once:
            # A one-off is owed from when it was added, even if its time had passed by then.
            return min(self.position, (entry.trigger.before(entry.since + 1) or entry.since) - 1)
        return self.position

    def has_overtaken(self, entry: Entry) -> bool:
        """Whether what had the name before has moved the position past this one-off.

        That happens when the one-off is committed late, at the end of a long transaction.
        """
        if not (entry.stored and entry.trigger.once) or entry.since > self.position:
            return False
        if entry.trigger.after(self.position) is not None or entry.was_sent_as(self.call):
            return False
        return self.last != entry.trigger.before(self.position + 1)

    def move_past(self, entry: Entry, planned: int) -> None:
        self.position, self.last, self.begun = entry.position_of(planned), planned, None
        if self.edit and (not self.edit.kept or planned >= self.edit.kept[-1]):
            self.position, self.edit = max(planned, self.edit.at), None

    def split(self, entry: Entry, skip: Outcome) -> list[Outcome]:
        """Return a skip in parts that each have all the runs of one trigger between their ends.

        Only then can a gap list its runs. Between those that an edit kept, the new trigger may plan
        others, which were never owed.
        """
        trigger = entry.trigger
        if entry.has_own_trigger or not isinstance(trigger, _Edited):
            return [skip]
        kept = [run for run in trigger.edit.kept if skip.first <= run <= skip.last]
        is_planned = all(trigger.inner.after(run - 1) == run for run in kept)
        if is_planned and trigger.inner.count(skip.first - 1, skip.last) == skip.runs:
            return [skip]
        parts = [skip._replace(first=run, last=run, runs=1, rule=None) for run in kept]
        if rest := skip.runs - len(kept):
            first = trigger.after(kept[-1]) if kept else skip.first
            parts.append(skip._replace(first=first or skip.last, runs=rest))
        return parts

    def follow_edits(
        self, entry: Entry, now: int, last_sent: Callable[[], int] = lambda: 0
    ) -> list[Outcome]:
        """Take in the changes of trigger that a stored entry has had since it was last seen."""
        taken_in = max(self.position, self.edit.at) if self.edit else self.position
        # A one-off starts from just before its `since`.
        if entry.since - entry.trigger.once <= taken_in:
            return []
        if not entry.earlier:  # It is new, although a removed one may have had its name.
            start = Progress.start(entry, entry.since)
            self.position, self.edit = start.position, start.edit
            self.last, self.begun, self.call, self.renamed_to = None, None, "", ""
            return []
        if taken_in < entry.born:  # It is new too, and owes nothing of its name's earlier holder.
            self.position = max(self.position, min(entry.born, entry.earlier[0][1]))
            self.edit = self.last = self.begun = None
        return self.follow_edit(entry, entry.earlier, entry.since, now, last_sent)

    def follow_edit(
        self,
        entry: Entry,
        earlier: Sequence[tuple[Trigger | None, int]],
        at: int,
        now: int,
        last_sent: Callable[[], int] = lambda: 0,
    ) -> list[Outcome]:
        """Go on under the entry's trigger from `at`, and return the owed runs that are dropped.

        `earlier` has each trigger that it had before (None if unknown), and from when. `last_sent`
        looks up the newest run that a worker has had, which a leader may have sent just before it
        died. That is too late to drop.
        """
        taken_in = self.edit.at if self.edit else self.position
        # In a rolling deploy, an older process may lead after a newer one, and date its edit before
        # what the newer one has already sent or applied. The edit must not reach back that far.
        at = max(at, taken_in)
        owed: list[int] = (
            [run for run in self.edit.kept if run > self.position] if self.edit else []
        )
        total, ends = len(owed), [since for _, since in earlier[1:]] + [at]
        first = owed[0] if owed else None
        for (trigger, since), end in zip(earlier, ends, strict=True):
            start = max(since, taken_in)
            if trigger and end > start and (runs := trigger.count(start, end)):
                owed += _newest(trigger, start, end)
                total, first = total + runs, first or trigger.after(start)
                # If none has been sent yet, the first period starts where the old trigger had it.
                self.last = self.last or trigger.before(start + 1)
        new = entry.trigger
        kept = () if new.once else tuple(run for run in owed if new.after(run - 1) == run)
        if len(kept) < len(owed) and not new.once:
            sent_until = max(last_sent(), self.begun or 0)
            kept = tuple(sorted({*kept, *(run for run in owed if run <= sent_until)}))
        self.call = ""
        if kept:
            self.edit = Edit(at, kept)
        else:
            self.position, self.edit = max(self.position, at - (entry.stored and new.once)), None
        if self.begun not in kept:
            self.begun = None
        dropped = sorted(set(owed).difference(kept))
        outcome = Outcome.of(
            entry.name, "edited", at, now, "the trigger changed", follows=self.last
        )
        if first is not None and dropped:
            first = first if total > len(owed) else dropped[0]
            outcome = outcome._replace(first=first, last=dropped[-1], runs=total - len(kept))
        return [outcome]


def _newest(trigger: Trigger, after: int, until: int) -> list[int]:
    runs: list[int] = []
    run = trigger.before(until + 1)
    while run is not None and run > after and len(runs) < _MOST_COMPARED:
        runs.append(run)
        run = trigger.before(run)
    return runs[::-1]


@dataclass(frozen=True, slots=True)
class _Edited(WrappedTrigger):
    """The runs that an edit kept, and then those of the new trigger, which is `inner`."""

    edit: Edit

    def after(self, instant: int) -> int | None:
        at, kept = self.edit
        index = bisect_right(kept, instant)
        return kept[index] if index < len(kept) else self.inner.after(max(instant, at))

    def count(self, after: int, until: int) -> int:
        at, kept = self.edit
        earlier = max(bisect_right(kept, until) - bisect_right(kept, after), 0)
        return earlier + (self.inner.count(max(after, at), until) if until > at else 0)

"""An entry's recent outcomes, and what is remembered of the older ones."""

from dataclasses import dataclass, field

from anchorbeat.model.checkpoint import CLOCK_CORRECTION
from anchorbeat.model.entry import Entry
from anchorbeat.model.outcome import SENT, Outcome
from anchorbeat.model.record import FAILURES, RunKey, RunRecord

DEFAULT_LENGTH = 30
_MOST_GAPS = 100


@dataclass(slots=True)
class History:
    name: str
    # Oldest first. The two are bounded separately, so that sent runs cannot hide the skipped.
    sent: list[Outcome] = field(default_factory=list)
    others: list[Outcome] = field(default_factory=list)
    # The planned time of the newest run that succeeded.
    last_success: int | None = None
    # Failed runs in a row, up to the position of the newest run that succeeded or failed.
    failures: int = 0
    last_judged: int = 0
    # How many of those failures `pause_after` has answered with a pause.
    paused_for: int = 0
    # A run sent by hand has ended if it has no record and its position is not after this.
    last_by_hand: int = 0
    # Runs planned up to the first instant need not succeed, and those up to the second have been
    # reported as overdue. None until the entry has a deadline.
    excused: int | None = None
    reported: int = 0
    # With a deadline: the run that `immediately` added to the trigger's, or 0 if it added none.
    extra_run: int | None = None
    # The planned time of the first run that the scheduler sent, once that has left `sent`.
    first_sent: int | None = None
    # The planned times, from first to last, that backfills have sent.
    backfilled: list[tuple[int, int]] = field(default_factory=list)
    # Likewise the longest of the skips that have left `others`, so that a backfill can fill them.
    gaps: list[tuple[int, int]] = field(default_factory=list)
    # An unfinished run keeps the name that it was sent with.
    earlier_names: list[str] = field(default_factory=list)

    @property
    def outcomes(self) -> list[Outcome]:
        """Newest first."""
        return sorted(self.others + self.sent, key=lambda each: (each.at, each.last))[::-1]

    def find(self, position: int, request: str) -> Outcome | None:
        for outcome in reversed(self.sent):
            if outcome.position == position and outcome.request == request:
                return outcome
        return None

    def run_before(self, entry: Entry, planned: int) -> int | None:
        """Return `previous_at` for a past run, where the entry's trigger can no longer tell it."""
        edits = [each for each in self.others if each.kind == "edited"]
        runs = [each for each in self.outcomes if each.kind == "sent" or each.is_skip]
        earlier = (each.last for each in runs if each.last < planned and each not in edits)
        last = max(earlier, default=None)
        is_edited = last is not None and any(edit.at >= last for edit in edits)
        is_planned = entry.trigger.after(planned - 1) == planned and planned > entry.since
        # Another version of the code may have sent runs that this trigger does not plan.
        is_edited |= last is not None and last > (entry.trigger.before(planned) or 0)
        return None if is_planned and not is_edited else last

    def add_record(self, key: RunKey, record: RunRecord) -> None:
        """Take in a run, or an item. A whole of items has no true state until it is summed up."""
        if record.is_stand_in:
            return
        if key.request:
            self.last_by_hand = max(self.last_by_hand, key.position)
        if not key.part:
            self.add(Outcome.of_record(key, record))
            return
        whole = self.find(key.position, key.request)
        if whole is None:
            whole = Outcome.of(
                key.name, record.kind, record.planned or key.position, record.sent_at
            )
            whole = whole._replace(state="queued", position=key.position, request=key.request)
        self._replace(whole.with_item(key, record))

    def add(self, outcome: Outcome) -> None:
        if outcome.kind not in SENT:
            self._add_other(outcome)
        elif outcome.state is not None:
            self._judge(outcome, self._replace(outcome))
        elif whole := self.find(outcome.position, outcome.request):
            # What the sender says of a fan-out as a whole. Its items may have come first.
            said = {name: getattr(outcome, name) for name in ("runs", "detail", "error")}
            self._replace(whole._replace(**said))
        else:
            self._replace(outcome._replace(state="queued", counts={}))

    def sum_up(self, position: int, request: str, *, is_complete: bool) -> None:
        if (whole := self.find(position, request)) is None:
            return
        if is_complete and not whole.error and set(whole.counts or ()) == {"skipped"}:
            self.sent.remove(whole)
            at = whole.finished_at or whole.at
            skipped = Outcome.of(whole.name, "overlap", whole.last, at, "by the worker")
            self.add(skipped._replace(first=whole.first, runs=whole.runs))
        else:
            self.add(whole.summed_up(is_complete=is_complete))

    def trim(self, length: int) -> list[Outcome]:
        """Keep the newest outcomes, and return the sent ones that go. Unfinished ones stay."""
        if gaps := [(each.first, each.last) for each in self.others[:-length] if each.is_skip]:
            self.gaps = sorted(self.gaps + gaps, key=lambda gap: gap[1] - gap[0])[-_MOST_GAPS:]
        del self.others[:-length]
        gone = [outcome for outcome in self.sent[:-length] if outcome.is_finished]
        self.first_sent = self.first_sent or next((o.last for o in gone if o.kind == "sent"), None)
        self.sent[:-length] = [each for each in self.sent[:-length] if not each.is_finished]
        return gone

    def _replace(self, outcome: Outcome) -> Outcome | None:
        earlier = self.find(outcome.position, outcome.request)
        if earlier:
            self.sent[self.sent.index(earlier)] = outcome
            return earlier
        self.sent.append(outcome)
        if len(self.sent) > 1 and self.sent[-2].position > outcome.position:
            self.sent.sort(key=lambda each: each.position)
        return None

    def _judge(self, outcome: Outcome, earlier: Outcome | None) -> None:
        """Count a success or a failure. `earlier` is what was known of the same run before."""
        has_failed = outcome.state in FAILURES
        if outcome.state == "succeeded":
            self.last_success = max(outcome.last, self.last_success or outcome.last)
        elif not has_failed or (earlier and earlier.state in FAILURES):
            return
        # A position far ahead was judged under a wrong clock.
        if not outcome.position < self.last_judged <= outcome.at + CLOCK_CORRECTION:
            self.last_judged = outcome.position
            self.failures = self.failures + 1 if has_failed else 0
            self.paused_for = min(self.paused_for, self.failures)

    def _add_other(self, outcome: Outcome) -> None:
        if self.others and self._continues(earlier := self.others[-1], outcome):
            runs = earlier.runs + outcome.runs
            self.others[-1] = outcome._replace(first=earlier.first, runs=runs)
        else:
            self.others.append(outcome)

    def _continues(self, earlier: Outcome, later: Outcome) -> bool:
        """Whether two outcomes are one unbroken stretch of runs, skipped for one reason."""
        return (
            later.is_skip
            and (earlier.kind, earlier.detail) == (later.kind, later.detail)
            and later.follows == earlier.last
        )

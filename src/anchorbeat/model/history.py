"""An entry's recent outcomes, for people to read. What lasts is in its ledger (`ledger.py`)."""

from collections import Counter
from dataclasses import dataclass, field

from anchorbeat.model.entry import Entry
from anchorbeat.model.outcome import COVERED, SENT, Kind, Outcome, few
from anchorbeat.model.record import RunKey, RunRecord, part_of

DEFAULT_LENGTH = 30


@dataclass(slots=True)
class History:
    name: str
    # Oldest first. The two are bounded separately, so that sent runs cannot hide the skipped.
    sent: list[Outcome] = field(default_factory=list)
    others: list[Outcome] = field(default_factory=list)
    # How many of the failures in a row `pause_after` has answered with a pause.
    paused_for: int = 0
    # A run sent by hand has ended if it has no record and its position is not after this. It
    # moves with every sending by hand, so a sender can tell that another has been at work.
    last_by_hand: int = 0
    # Runs planned up to the first instant need not succeed, and those up to the second have been
    # reported as overdue. None until the entry has a deadline.
    excused: int | None = None
    reported: int = 0
    # With a deadline: the run that `immediately` added to the trigger's, or 0 if it added none.
    extra_run: int | None = None
    # The health that beat last noticed. It is empty while the entry is ok, or new.
    health: str = ""
    # An unfinished run keeps the name that it was sent with.
    earlier_names: list[str] = field(default_factory=list)
    # Not stored: what has been added since the row was read, for the ledgers to take in. First
    # whole runs, then the items of fan-outs, each with its key's part and the key if it is known.
    fresh: dict[object, Outcome] = field(default_factory=dict, compare=False)
    fresh_items: list[tuple[str, str | None, Outcome]] = field(default_factory=list, compare=False)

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
        runs = (
            each.last
            for each in (*self.sent, *self.others)
            if each.last < planned and each.kind != "edited"
            if (each.kind == "sent" or each.is_skip) and not each.request
        )
        last = max(runs, default=None)
        edits = (each.at for each in self.others if each.kind == "edited")
        is_edited = last is not None and any(at >= last for at in edits)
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
        self.fresh_items.append(
            (key.item_part(record), record.item, Outcome.of_record(key, record))
        )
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
            self._replace(outcome)
        elif whole := self.find(outcome.position, outcome.request):
            # What the sender says of a fan-out as a whole. Its items may have come first.
            said = {name: getattr(outcome, name) for name in ("runs", "detail", "error")}
            counts = Counter(whole.counts) + Counter(outcome.counts)
            parts = few([*outcome.parts, *whole.parts])
            self._replace(whole._replace(**said, counts=counts, parts=parts))
        else:
            self._replace(outcome._replace(state="queued", counts=outcome.counts or {}))

    def sum_up(self, position: int, request: str, *, is_complete: bool) -> None:
        if (whole := self.find(position, request)) is None:
            return
        states = set(whole.counts or ())
        if is_complete and not whole.error and states in ({"skipped"}, {COVERED}):
            self.sent.remove(whole)
            self.fresh.pop((position, request), None)
            kind: Kind = "covered" if COVERED in states else "overlap"
            at = whole.finished_at or whole.at
            skipped = Outcome.of(whole.name, kind, whole.last, at, "by the worker")
            self.add(skipped._replace(request=request, parts=whole.parts))
        else:
            self.add(whole.summed_up(is_complete=is_complete))

    def trim(self, length: int) -> None:
        """Keep the newest outcomes. Unfinished ones stay, and a backfill pushes out no others."""
        del self.others[:-length]
        counts, kept = Counter[bool](), []
        for outcome in reversed(self.sent):
            counts[is_backfill := outcome.kind == "backfill"] += 1
            if counts[is_backfill] <= length or not outcome.is_finished:
                kept.append(outcome)
        self.sent = kept[::-1]

    def _replace(self, outcome: Outcome) -> None:
        self.fresh[outcome.position, outcome.request] = outcome
        if earlier := self.find(outcome.position, outcome.request):
            self.sent[self.sent.index(earlier)] = outcome
            return
        self.sent.append(outcome)
        if len(self.sent) > 1 and _place(self.sent[-2]) > _place(outcome):
            self.sent.sort(key=_place)

    def _add_other(self, outcome: Outcome) -> None:
        if outcome.parts and outcome.detail != "by the worker":  # Those have records of their own.
            item = outcome._replace(parts=())
            self.fresh_items += [(part_of(p.label), p.label, item) for p in outcome.parts]
        outcome = outcome._replace(parts=few([*outcome.parts]))
        self.fresh[outcome.kind, outcome.last, outcome.request] = outcome
        outcome = outcome._replace(rule=None)
        if self.others and self._continues(earlier := self.others[-1], outcome):
            runs = earlier.runs + outcome.runs
            self.others[-1] = outcome._replace(
                first=earlier.first, runs=runs, follows=earlier.follows
            )
        else:
            self.others.append(outcome)

    def _continues(self, earlier: Outcome, later: Outcome) -> bool:
        """Whether two outcomes are one unbroken stretch of runs, skipped for one reason."""
        return (
            later.is_skip
            and (earlier.kind, earlier.detail) == (later.kind, later.detail)
            and later.follows == earlier.last
        )


def _place(outcome: Outcome) -> tuple[int, int]:
    """The runs of one backfill share a position."""
    return outcome.position, outcome.last

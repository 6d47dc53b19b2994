"""An entry's recent outcomes, for people to read, and how they pass into its lasting ledgers."""

import json
from bisect import insort
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from anchorbeat.model.coordination import CLOCK_CORRECTION
from anchorbeat.model.entry import Entry
from anchorbeat.model.ledger import Gap, Ledger, planned_before, trigger_of
from anchorbeat.model.outcome import BY_WORKER, COVERED, SENT, Kind, Outcome, few
from anchorbeat.model.record import UNFINISHED, RunKey, RunRecord, overall, part_of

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
        return next(
            (o for o in reversed(self.sent) if o.position == position and o.request == request),
            None,
        )

    def run_before(self, entry: Entry, planned: int) -> int | None:
        """Return `previous_at` for a run of format 2, where the trigger can no longer tell it."""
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
        """Add a run, or one item of a fan-out. A fan-out's state is right only after `sum_up`."""
        if record.is_stand_in:
            return
        if key.request:
            self.last_by_hand = max(self.last_by_hand, key.position)
        outcome = Outcome.of_record(key, record)
        if key.part:
            self.fresh_items.append((key.item_part(record), record.item, outcome))
            whole = self.find(key.position, key.request)
            # An item that was given up has turned up after its run has left the history. A new line
            # would have the state of this item alone, and so hide the others' failures.
            if whole is None and record.recorded_as:
                return
            whole = whole or Outcome.of(
                *(key.name, record.kind, outcome.last, record.sent_at),
                state="queued",
                position=key.position,
                request=key.request,
            )
            outcome = whole.with_item(outcome, record)
        self.add(outcome)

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

    def add_items(self, skip: Outcome) -> None:
        """Take in the items of a fan-out that their sender has skipped. They have no records."""
        item = skip._replace(parts=())
        self.fresh_items += [(part_of(part.label), part.label, item) for part in skip.parts]

    def sum_up(self, position: int, request: str, *, is_complete: bool) -> None:
        """Give a fan-out the state of its items. If workers skipped them all, it becomes a skip."""
        if (whole := self.find(position, request)) is None:
            return
        states = set(whole.counts or ())
        if whole.error:  # Its sending broke off.
            states.add("failed")
        at = whole.finished_at or whole.at
        if not is_complete:
            self._replace(whole._replace(state="running" if whole.started_at else "queued"))
        elif states in ({"skipped"}, {COVERED}):
            self.sent.remove(whole)
            self.fresh.pop((position, request), None)
            kind: Kind = "covered" if COVERED in states else "overlap"
            self.add(
                Outcome.of(
                    *(whole.name, kind, whole.last, at, BY_WORKER),
                    position=position,
                    request=request,
                    parts=whole.parts,
                    follows=whole.follows,
                )
            )
        else:
            self._replace(whole._replace(state=overall(states) or "succeeded", finished_at=at))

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
            self.sent.remove(earlier)
        # The runs of one backfill share a position, and are ordered by their planned times.
        kept = outcome._replace(follows=None) if outcome.is_finished else outcome
        insort(self.sent, kept, key=attrgetter("position", "last"))

    def _add_other(self, outcome: Outcome) -> None:
        if outcome.parts and outcome.detail != BY_WORKER:
            self.add_items(outcome)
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
            (earlier.is_skip and later.is_skip)
            and (earlier.kind, earlier.detail) == (later.kind, later.detail)
            and later.follows == earlier.last
        )


def take_in(ledgers: dict[str, Ledger], history: History, entry: Entry | None, now: int) -> None:
    """Bring an entry's ledger up to date, and those of the keys that have fresh items.

    `ledgers` has the entry's own under "", and the keys' under their parts. Missing ones are added.
    """
    trigger = entry.trigger if entry else None
    own = ledgers[""] = (ledgers.get("") or Ledger()).of_incarnation(entry.born if entry else 0)
    for outcomes in (history.sent, history.others) if own.born else ():
        outcomes[:] = [each for each in outcomes if not own.is_before_birth(each.position)]
    for ledger in ledgers.values():
        if ledger.is_ahead_of(now):
            ledger.rewind(planned_before(trigger, planned_before(trigger, now + 1) or now) or now)
    for part, key, outcome in history.fresh_items:
        ledger = ledgers.setdefault(part, Ledger())
        if part and not (outcome.state == "succeeded" and ledger.is_done(outcome.last)):
            ledger.keep_key(key, now)
        _note(ledger, own, outcome, history, entry)
    for outcome in sorted(history.fresh.values(), key=attrgetter("at")):
        _note(own, own, outcome, history, entry)
    # The ledger lacks the older outcomes after an upgrade, or if its row was lost, so any that it
    # does not know are added too. The upgrade gives it a success only as an instant, which is why
    # the time just before a success is looked up. A run's newest sending goes first, and so wins.
    for outcome in (*reversed(history.sent), *history.others):
        last = outcome.last
        is_known = own.is_done(last - (outcome.state == "succeeded")) or own.gap_at(last)
        if not is_known and last <= now + CLOCK_CORRECTION:
            _note(own, own, outcome, history, entry)
    for ledger in ledgers.values():
        ledger.tidy(trigger)


def _note(
    ledger: Ledger, own: Ledger, outcome: Outcome, history: History, entry: Entry | None
) -> None:
    """Add one outcome to a ledger, which is the entry's `own` or that of a fan-out key.

    For a key's ledger, the outcome is that of the key's message.
    """
    planned, trigger = outcome.last, entry.trigger if entry else None
    is_of_key = ledger.expires_at is not None
    gap = _gap_of(outcome, is_fan_out=not is_of_key and _is_fan_out(outcome, entry))
    if gap is None or ledger.is_before_birth(outcome.position):
        return
    if gap.runs and not outcome.request and not is_of_key:
        ledger.since = min(gap.first, ledger.since or gap.first)
    if gap.reason in ("succeeded", "covered"):
        is_incremental = entry and entry.policy.incremental and gap.reason == "succeeded"
        if not (ledger.is_done(planned - 1) and ledger.is_done(planned)):
            previous = _previous(ledger, own, outcome, history, entry) if gap.runs else None
            ledger.succeed(planned, 0 if is_incremental else previous)
        return
    old = ledger.gap_at(planned)
    # Cancelling a repair, or replacing it by a newer run, is no choice to do without the run.
    if outcome.request and gap.reason == "revoked" and old and bool(old.key) == bool(gap.key):
        return
    # An entry that is behind is failing until it has caught up, although its older runs succeed
    # meanwhile. So the trouble reaches as far as the present.
    if gap.reason == "limit":
        ledger.add(replace(gap, last=outcome.at, runs=0), trigger, overwrites=False)
    if gap.reason == "delayed":
        gap = replace(gap, last=max(planned, planned_before(trigger, outcome.at + 1) or 0))
    elif outcome.request and old is None and outcome.kind != "backfill":
        gap = replace(gap, runs=0)  # It is an extra run, or repeats one. No trigger planned it.
    elif gap.runs:
        previous = _previous(ledger, own, outcome, history, entry)
        planner = trigger_of(json.dumps(outcome.rule)) if outcome.rule else trigger
        rule = old.rule if old and outcome.request else ledger.rule_for(gap, planner)
        gap = replace(gap, previous=previous, rule=rule)
    # The scheduler may skip a run that a backfill has sent meanwhile. How that ended stands.
    ledger.add(gap, trigger, overwrites=bool(outcome.request) or not outcome.is_skip)


def _previous(
    ledger: Ledger, own: Ledger, outcome: Outcome, history: History, entry: Entry | None
) -> int | None:
    """Return the planned time of the run before an outcome's first."""
    # A run that is sent by hand may have another period than the gap that it was to close.
    if outcome.follows and not outcome.request:
        return outcome.follows
    planned, trigger = outcome.first, entry.trigger if entry else None
    # A fan-out that was skipped as a whole has its gap only in the entry's own ledger.
    knowing = ledger if ledger.gap_at(planned) else own
    with suppress(Exception):  # A user's own trigger.
        if trigger and (gap := knowing.gap_at(planned)):
            for _, previous in knowing.runs_of(gap, trigger, planned - 1, planned):
                return previous
        if entry and not outcome.request and (earlier := history.run_before(entry, planned)):
            return earlier
    return planned_before(trigger, planned)


def _is_fan_out(outcome: Outcome, entry: Entry | None) -> bool:
    """If the entry has left the code, only the sender's count of the messages shows a fan-out."""
    has_note = outcome.counts is not None and outcome.detail.endswith(" messages")
    return bool(entry and entry.policy.for_each) or has_note


def _gap_of(outcome: Outcome, *, is_fan_out: bool) -> Gap | None:
    """Return what an outcome says of its runs, where "succeeded" also counts as a reason."""
    first, last, kind, parts = outcome.first, outcome.last, outcome.kind, outcome.parts
    if (kind == "delayed" and outcome.error) or (kind in ("error", "paused") and not outcome.runs):
        return Gap(last, last, 0, kind, detail=outcome.detail)
    # A run that was sent by hand and met another says nothing new of its planned time.
    if outcome.is_skip and not (outcome.request and kind == "overlap"):
        # A note is a user's text, and may hold lone surrogates, which the row's encoder refuses.
        note, by = (each.encode(errors="replace").decode() for each in (outcome.detail, outcome.by))
        key = parts[0].label if parts else None
        return Gap(first, last, outcome.runs, kind, detail=note, by=by, key=key)
    # Format 2 wrote one line for all the runs of a backfill. And only the sender's closing note,
    # which gives the detail, says that no more items of a fan-out will follow.
    if outcome.state is None or first != last or (is_fan_out and not outcome.detail):
        return None
    runs = int(kind != "manual")
    # If `for_each` broke off, nobody knows which keys are missing.
    if is_fan_out and outcome.error:
        return Gap(last, last, runs, "error", detail=outcome.error)
    state: str | None = outcome.state if outcome.is_finished else None
    if is_fan_out:  # One item that has gone wrong decides it, although others are still running.
        ended = set(outcome.counts or ()) - UNFINISHED - {"succeeded"}
        state = overall(ended) or ("skipped" if "skipped" in ended else state)
    if state is None or (state == "skipped" and not runs):
        return None
    label = next((part.label for part in parts if part.state == state), "")
    gap = Gap(
        last, last, runs, "overlap" if state == "skipped" else state, detail=outcome.first_error
    )
    return replace(gap, key=label) if is_fan_out else replace(gap, step=label)

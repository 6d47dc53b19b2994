"""What became of each message of an entry, and whether the record tells the truth about it."""

from collections import defaultdict
from dataclasses import dataclass, field

from tests.simulation.model.spec import FOREVER, SKEW, require

# A run is sent again this often at most.
_MOST_RESENDS = 3
# Under acks_late, a run is not started again after so many of its workers have died.
_MOST_DEATHS = 3


@dataclass(eq=False)
class Execution:
    """One start of a task.

    Its `worker` says whether it `reports`, when it last died, froze or lost the store
    (`was_silent_at`), and when it last did not answer remote control either (`was_mute_at`).
    """

    message: object
    worker: object
    began: int
    state: str = "running"
    reported_at: int = FOREVER
    _seemed_dead: bool = False

    def reported(self, now):
        self._seemed_dead, self.reported_at = self.may_seem_dead, now

    @property
    def may_seem_dead(self):
        """What becomes of its worker after the report excuses nothing."""
        if self.reported_at != FOREVER:
            return self._seemed_dead
        return self.began <= self.worker.was_silent_at

    @property
    def may_be_restarted(self):
        """Promise 15: a worker that has only lost the store gets no rival."""
        return self.may_seem_dead and self.began <= self.worker.was_mute_at

    @property
    def is_tracked(self):
        return self.worker.reports


@dataclass
class Item:
    """A run, or one key of a fan-out."""

    executions: list = field(default_factory=list)
    # Each worker that has asked whether it may start it, and when.
    askers: list = field(default_factory=list)
    # Likewise for each that has asked to hold it or to start it.
    holders: list = field(default_factory=list)
    resends: int = 0
    # Whether the broker has lost one of its messages, or keeps one back for hours.
    was_lost: bool = False
    was_stranded: bool = False
    # The entry's name in each message that a leader has sent, and in each that a worker dropped.
    sent_as: set = field(default_factory=set)
    dropped_as: set = field(default_factory=set)
    is_skipped: bool = False
    # Whether its own record has had an end. A fan-out's state shows only that of its worst item.
    has_ended: bool = False
    # When the beat that gave it that end began to gather its evidence.
    judged_at: int = FOREVER

    @property
    def may_seem_interrupted(self):
        return any(at <= worker.was_silent_at for worker, at in self.askers)

    @property
    def possible_deaths(self):
        return len({worker for worker, at in self.askers if at <= worker.was_mute_at})

    @property
    def may_have_died_prefetched(self):
        return any(at <= worker.was_silent_at for worker, at in self.holders)

    def has(self, state):
        return any(execution.state == state for execution in self.executions)


class Runs:
    def __init__(self, plan):
        self._plan, self._policy = plan, plan.policy
        self._items = defaultdict(Item)
        self._states = defaultdict(set)
        self._running = []
        # Fan-outs that a rename has met half way. Each half is reported when it ends.
        self._split = set()
        # Planned times that a person has sent again. How those runs end is for `ByHand` to check.
        self.sent_by_hand = set()
        # Reports from this instant on are lost if the store has gone back in time.
        self._lost_from = FOREVER
        self._doubted_at = 0

    def of(self, message):
        return self._items[message.planned, message.key]

    def rolled_back(self, snapshot_at):
        self._lost_from = snapshot_at

    def split(self, planned):
        self._split.add(planned)

    def doubted(self, now):
        """No worker has ever reported, or one answers that does not or seems not to report."""
        self._doubted_at = now

    def resent(self, message, tick_began, copies_in_queue):
        """Promise 7: promise 2 comes first, and no copies pile up."""
        item, what = self.of(message), (self._plan.name, message.planned)
        item.resends += 1
        is_restart = self._policy.acks_late and item.possible_deaths
        if not (is_restart or self._is_blurred(message.planned)):
            unreported = [e for e in item.executions if not e.is_tracked and e.began < tick_began]
            require(not unreported, "sent again after a worker that does not report", *what)
        require(copies_in_queue <= _MOST_RESENDS, "copies pile up", *what)

    def asked(self, message, worker, now, *, starts):
        item = self.of(message)
        item.holders.append((worker, now))
        if starts:
            item.askers.append((worker, now))

    def recorded(self, planned, key, has_ended, looked_at):
        item = self._items[planned, key]
        if not item.has_ended:
            item.judged_at = looked_at
        item.has_ended = has_ended

    def started(self, message, worker, now):
        """Promises 2, 8 and 15: what may start again, and beside which other runs."""
        item, planned = self.of(message), message.planned
        new, what = Execution(message, worker, now), (self._plan.name, planned, message.key)
        repeated = [e for e in item.executions if e.message.retries == message.retries]
        repeated = [e for e in repeated if e.is_tracked and new.is_tracked]
        for earlier in repeated:
            last_news = max(earlier.reported_at, message.header.sent_at)
            is_forgotten = self._is_blurred(planned) and last_news >= self._lost_from
            is_restart = self._policy.acks_late and earlier.may_be_restarted
            require(is_restart or is_forgotten, "started twice", *what)
        is_too_often = len(repeated) >= _MOST_DEATHS and not self._is_blurred(planned)
        require(not is_too_often, "started again after three deaths", *what)
        self._running = [each for each in self._running if each.state == "running"]
        if self._policy.overlap != "allow" and new.is_tracked:
            for other in self._running:
                if other.is_tracked:
                    is_blurred = self._is_blurred(min(other.message.planned, planned))
                    is_new = self._plan.was_removed(other.message.planned)
                    is_apart = (
                        is_new
                        or other.message.key != message.key
                        or other.message.planned == planned
                    )
                    # A worker may also fall silent between getting its permission and using it.
                    seems_dead = other.may_seem_dead or item.askers[-1][1] < worker.was_silent_at
                    require(is_apart or seems_dead or is_blurred, "overlapping", *what)
        if new.is_tracked and not (
            item.askers[:-1] or self._states[planned] or self._is_blurred(planned)
        ):
            sent_at, asked_at = self._plan.sent.get(planned, FOREVER), item.askers[-1][1]
            is_cancelled = any(sent_at < at < asked_at for at in self._plan.cancels)
            require(message.key or not is_cancelled, "started although cancelled", *what)
        item.executions.append(new)
        self._running.append(new)
        return new

    def skipped_by_worker(self, planned, key, is_covered):
        require(
            self._policy.overlap == "skip" or is_covered, "unjust skip", self._plan.name, planned
        )
        self._items[planned, key].is_skipped = True

    def finished(self, planned, state):
        """Promise 6: the state is true. Promise 7: a run is not given up while it can be sent."""
        plan, items = self._plan, self._items_of(planned)
        self._states[planned].add(state)
        if self._is_blurred(planned) or planned in self._split | self.sent_by_hand:
            return
        is_true = {
            "succeeded": self._has_succeeded(planned),
            "failed": any(item.has("failed") for item in items)
            or (len(items) > 1 and plan.was_absent_since(planned)),
            "interrupted": any(self._may_stay_interrupted(planned, item) for item in items),
            "revoked": self._may_be_revoked(planned),
            "untracked": any(not e.is_tracked for item in items for e in item.executions)
            or planned <= self._doubted_at,
            "lost": any(self._may_be_lost(planned, item) for item in items),
        }[state]
        require(is_true, f"left behind or wrongly recorded ({state})", plan.name, planned)

    def waiting(self, sent_until, *, only_stranded=False):
        """Return the runs that were sent, and have yet to start, or to start again."""
        return [
            planned
            for planned, sent_at in self._plan.sent.items()
            if sent_at <= sent_until and not self._states[planned] and not self._is_blurred(planned)
            for key, item in zip(self._policy.keys, self._items_of(planned), strict=True)
            if not item.executions or self._awaits_restart(item)
            if not (item.is_skipped or self._plan.is_skipped(planned))
            # A fan-out has no end while one item waits for a retry, but its others must have.
            and not (key and item.has_ended)
            and not (only_stranded and item.was_lost)
            and not self._waits_for_a_retry(key, item, sent_until)
        ]

    def _awaits_restart(self, item):
        return self._policy.acks_late and item.executions[-1].state == "interrupted"

    def _may_stay_interrupted(self, planned, item):
        """Promise 15: under acks_late, only if there is a reason not to start it again."""
        plan = self._plan
        is_given_up = item.was_lost and (item.has("retrying") or not plan.is_newest(planned))
        # Only the broker can bring a retry back, and it forgets one whose task has ended.
        is_given_up |= any(
            each.message.retries and each.state != "interrupted" and each.reported_at == FOREVER
            for each in item.executions[-1:]
        )
        return item.may_seem_interrupted and (
            not self._policy.acks_late
            or item.possible_deaths >= _MOST_DEATHS
            or item.resends >= _MOST_RESENDS
            or is_given_up
            or self._may_be_revoked(planned)
            or planned <= self._doubted_at
        )

    def _waits_for_a_retry(self, key, item, since):
        """Whether a worker has it, and overlap control keeps it behind a retry that was lost.

        Such a run is not left behind: it starts once that retry has been given up.
        """
        is_with_worker = item.holders and item.holders[-1][1] >= since
        is_retrying = any(
            other.executions and other.executions[-1].state == "retrying" and not other.has_ended
            for (_, other_key), other in self._items.items()
            if other_key == key
        )
        return self._policy.overlap != "allow" and is_with_worker and is_retrying

    def check_complete(self):
        """Promise 6: every sent run has ended on record. Promise 9, for each that has started."""
        plan = self._plan
        for planned in plan.sent:
            if self._is_blurred(planned):
                continue
            items, states = self._items_of(planned), self._states[planned]
            is_skipped = plan.is_skipped(planned) or all(item.is_skipped for item in items)
            require(states or is_skipped, "never ended on record", plan.name, planned)
            if (truth := self.known_state(planned)) and not is_skipped:
                require(truth in states, f"not recorded as {truth}", plan.name, planned)
        for (planned, _), item in list(self._items.items()):
            for execution in item.executions:
                plan.check_period(planned, execution.message.previous)
            # If the run was sent under two names, the messages with one of them are copies.
            was_dropped = item.dropped_as and item.dropped_as >= item.sent_as
            if was_dropped and not (item.executions or item.is_skipped):
                require(self._may_go_unrun(planned, item), "dropped a real run", plan.name, planned)

    def may_have_had_a_rival(self, planned, key):
        return any(execution.may_seem_dead for execution in self._items[planned, key].executions)

    def known_state(self, planned):
        """Return the state of a run if its workers have reported all of it, and only once."""
        states = set()
        for item in self._items_of(planned):
            attempts = [execution.message.retries for execution in item.executions]
            if not attempts or len(set(attempts)) < len(attempts) or self._is_blurred(planned):
                return None
            if any(execution.reported_at == FOREVER for execution in item.executions):
                return None
            last = item.executions[-1]
            if self._policy.acks_late and last.may_be_restarted:
                return None  # Another message has taken the run over, and may have been cancelled.
            states.add(last.state)
        if states <= {"succeeded", "failed"}:
            return "failed" if "failed" in states else "succeeded"
        return None

    def _items_of(self, planned):
        return [self._items[planned, key] for key in self._policy.keys]

    def _is_blurred(self, planned):
        return planned <= self._plan.blurred_until

    def _has_succeeded(self, planned):
        items, plan = self._items_of(planned), self._plan
        done = [item.has("succeeded") or item.is_skipped for item in items]
        is_partly_sent = plan.is_skipped(planned) or plan.is_dropped(planned)
        is_partly_sent |= plan.was_absent_since(planned)
        return all(done) or (len(items) > 1 and is_partly_sent)

    def _may_be_revoked(self, planned):
        plan = self._plan
        is_cancelled = any(planned - SKEW <= at for at in plan.cancels)
        return is_cancelled or self._policy.overlap == "replace" or plan.was_absent_since(planned)

    def _may_be_lost(self, planned, item):
        plan = self._plan
        # Nothing can be sent again for an entry that has gone, nor its results be looked up.
        is_gone = plan.was_absent_since(planned)
        # A lost run may still turn up, also at a worker that does not report.
        unreported = [each for each in item.executions if not each.is_tracked]
        # The result backend cannot be asked about a retry, or about a fan-out's older items.
        is_unknown = item.has("retrying") or len(self._policy.keys) > 1 or is_gone
        if strangers := [each.worker for each in unreported if each.began < item.judged_at]:
            return is_unknown and not any(worker.answers for worker in strangers)
        # A beat may have stalled before it looked at the queue, which such a worker then emptied.
        if unreported and is_unknown and not any(each.worker.answers for each in unreported):
            return True
        if is_gone and item.may_have_died_prefetched:
            return True
        if item.has("retrying") or is_gone:  # Only the task itself can send its retry.
            return item.was_lost or item.was_stranded or item.may_have_died_prefetched
        if item.resends >= _MOST_RESENDS:
            return True
        return (item.was_lost or item.may_seem_interrupted) and not plan.is_newest(planned)

    def _may_go_unrun(self, planned, item):
        plan = self._plan
        return (
            plan.is_skipped(planned)
            or plan.may_be_edited_away(planned)
            or self._may_be_revoked(planned)
            or planned - SKEW <= plan.undone_removal
            or item.may_seem_interrupted
            # It was a copy while a worker held another message, and that worker then fell silent.
            or (item.may_have_died_prefetched and (item.has_ended or self._is_blurred(planned)))
        )

"""The runs of an entry that a person sends with `backfill` or `repair`."""

from collections import defaultdict

from tests.simulation.model.runs import Execution, Item
from tests.simulation.model.spec import require

# The reasons of the gaps that each call has to send, as the manual lists them.
_NOT_CHOSEN = {"missed", "limit", "overlap", "absent", "error"}
_TO_SEND = {
    "backfill": _NOT_CHOSEN | {"paused", "cancelled"},
    "repair": _NOT_CHOSEN | {"failed", "interrupted", "lost"},
}


class ByHand:
    """For such a run's messages, it takes the place of `Runs`."""

    def __init__(self, plan, runs, done):
        self._plan, self._runs, self._done = plan, runs, done
        # By request, which names one sending of one run, and key.
        self._items = defaultdict(Item)
        # The planned time and key of all that the broker has confirmed, and of the latest call's.
        self._sent, self._sent_in_call = set(), set()
        self._wanted = set()

    def of(self, message):
        return self._items[message.request, message.key]

    def wanted_by(self, call, until):
        """Return the planned time and key of each run that a call would have to send now."""
        return {
            (planned, key)
            for (planned, key), reason in self._done.certain_gaps().items()
            if reason in _TO_SEND[call] and planned <= until
            # A backfill goes by the present trigger, and a repair by the one that planned the run.
            if call == "repair" or self._plan.spec.plans(planned)
        }

    def call_began(self, call, until):
        self._sent_in_call, self._wanted = set(), self.wanted_by(call, until)

    def call_returned(self):
        """No gap that the call was for is left out, unless it has been closed in another way."""
        for run in self._wanted - self._sent_in_call:
            is_excused = self._plan.policy.is_vetoed(run[0]) or self._done.is_done(*run)
            require(is_excused, "gap left open", self._plan.name, *run)

    def published(self, message):
        run = message.planned, message.key
        require(run not in self._sent_in_call, "sent twice by hand", self._plan.name, *run)
        require(not self._done.is_done(*run), "doubled a success", self._plan.name, *run)
        self._plan.check_period(message.planned, message.previous)
        self._runs.sent_by_hand.add(message.planned)
        self._sent.add(run)
        self._sent_in_call.add(run)

    def noted(self, planned, kind):
        """A fan-out has been sent to the keys that lacked it, if any did, or `when` has said no."""
        self._runs.sent_by_hand.add(planned)
        if kind == "veto":
            require(self._plan.policy.is_vetoed(planned), "unjust skip (veto)", planned)
            for key in self._plan.policy.keys:
                self._done.recorded(planned, key, "veto")

    def asked(self, message, worker, now, *, starts):
        """No worker dies while runs are sent by hand, so it does not matter which one has it."""

    def started(self, message, worker, now):
        item, run = self.of(message), (message.planned, message.key)
        attempts = [each.message.retries for each in item.executions]
        require(message.retries not in attempts, "started twice", self._plan.name, *run)
        require(run in self._sent, "started although its sending failed", self._plan.name, *run)
        require(not self._done.is_done(*run), "doubled a success", self._plan.name, *run)
        item.executions.append(Execution(message, worker, now))
        return item.executions[-1]

    def check_turned_up(self, message):
        """Beat's message for a run may still turn up. It must not start beside the one by hand."""
        run = message.planned, message.key
        require(run not in self._sent, "started beside its repair", self._plan.name, *run)

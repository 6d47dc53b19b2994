"""A run whose messages come from user code: `when`, `for_each` or a lazy argument."""

from collections import Counter
from collections.abc import Iterator

from anchorbeat.beat.context import Context
from anchorbeat.beat.user_code import Call
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model import expansion
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.model.outcome import Outcome, Reason
from anchorbeat.store.tables import RUNS


class FanOut:
    def __init__(self, context: Context, run: OutgoingMessage, *, is_resumed: bool) -> None:
        self._repository, self.run = context.repository, run
        self._call = Call(context, expansion.messages(run), expansion.functions(run.entry))
        # An earlier attempt has sent some items, which have records until the run is over.
        self._is_resumed = is_resumed
        self._is_exhausted = self.has_progressed = False
        self._raised: Exception | None = None
        self._unchecked: list[OutgoingMessage] = []
        self._put_back: list[OutgoingMessage] = []
        self._sent = 0
        self._skipped: Counter[tuple[Reason, str]] = Counter()

    @property
    def is_complete(self) -> bool:
        return self._is_exhausted and not (self._put_back or self._unchecked)

    def has_just_gone_silent(self) -> bool:
        return not self._is_exhausted and self._call.has_just_gone_silent()

    def next_messages(self, room: int) -> list[OutgoingMessage]:
        """Return those that are ready. Once all have gone, raise what the user's code did."""
        try:
            while len(self._put_back) + len(self._unchecked) < room:
                if self._is_exhausted or self._raised or (message := self._call.next()) is None:
                    break
                self._unchecked.append(message)
                # A run's only message is checkpointed together with the position that passes it.
                self._is_exhausted = message.item is None
        except StopIteration:
            self._is_exhausted = True
        except Exception as error:
            self._raised = error
        if self._raised and not (self._put_back or self._unchecked):
            raise self._raised
        messages, self._put_back = self._put_back, []
        return messages + self._not_yet_sent()

    def put_back(self, messages: list[OutgoingMessage]) -> None:
        self._put_back += messages

    def note_result(
        self, message: OutgoingMessage, error: SendError | None, skip: Reason | None
    ) -> None:
        if error is None:
            self._sent += 1
        elif skip:
            self._skipped[skip, error.detail] += 1
        else:
            self._put_back.append(message)

    def outcomes(self, now: int, error: str) -> Iterator[Outcome]:
        """Yield what the records of its messages do not say. `error` has cut it short."""
        name, planned = self.run.entry.name, self.run.planned
        has_items = self.run.entry.policy.for_each is not None
        for (reason, detail), count in self._skipped.items():
            what = f"{count} of its messages" if has_items else ""
            yield Outcome.of(name, reason, planned, now, ": ".join(filter(None, [what, detail])))
        if error and not (self._sent or self._is_resumed):
            yield Outcome.of(name, "error", planned, now, error)
        elif has_items and (self._sent or error or not self._skipped):
            detail = f"{'partly sent: ' if error else ''}{self._sent} messages"
            whole = Outcome.of(name, "sent", planned, now, detail)
            yield whole._replace(error=error, position=self.run.position)

    def _not_yet_sent(self) -> list[OutgoingMessage]:
        messages, self.has_progressed = self._unchecked, False
        try:
            keys = [message.key for message in messages] if self._is_resumed else []
            recorded = self._repository.get_many(RUNS, keys)
        except StoreUnavailable:  # The loop reports it.
            return []
        self._unchecked, self.has_progressed = [], bool(recorded)
        self._sent += len(recorded)
        return [each for each in messages if each.key not in recorded] if recorded else messages

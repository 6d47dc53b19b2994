"""One message on its way out, and what may stop it.

`expand` turns a run into its messages, where that takes `when`, `for_each` or a lazy argument.
"""

import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from anchorbeat.model.entry import Entry
from anchorbeat.model.ledger import planned_before
from anchorbeat.model.masking import without_passwords
from anchorbeat.model.outcome import Kind, Outcome
from anchorbeat.model.record import RunKey, RunRecord, SentBy, part_of
from anchorbeat.model.run import Run, derived_id, run_id

LONGEST_KEY = 1000


class SendError(NamedTuple):
    """Why a message is not known to have reached the broker.

    outage    a server is away: try again as soon as it is back
    refused   the broker turned this message down: try again, with backoff
    busy      the run before it has not finished
    failed    user code raised: try again a few times
    invalid   it can never be built
    declined  the task's own `apply_async` chose not to publish it: never tried again
    """

    kind: Literal["outage", "refused", "busy", "failed", "invalid", "declined"]
    detail: str = ""


class Item(NamedTuple):
    """What `for_each` adds to the entry's own arguments."""

    key: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(slots=True, eq=False)
class OutgoingMessage:
    entry: Entry
    planned: int
    # As in the key of its record.
    position: int
    # The planned time of the run before. None leaves that to the trigger.
    previous: int | None = None
    item: Item | None = None
    # Set where the id cannot be derived from the rest, or has been derived ahead of time.
    fixed_id: str | None = None
    # For a run that is sent by hand.
    request: str = ""
    kind: SentBy = "sent"

    @property
    def item_key(self) -> str | None:
        return self.item.key if self.item else None

    @property
    def key(self) -> RunKey:
        return RunKey(self.entry.name, self.position, self.request, part_of(self.item_key))

    @property
    def run(self) -> Run:
        entry = self.entry
        return Run.of(entry.name, entry.trigger, self.planned, self.item_key, self.previous)

    def task_id(self, namespace: str) -> str:
        instant, item = self.planned if self.request else self.position, self.item
        return self.fixed_id or run_id(
            namespace, self.entry.name, instant, item.key if item else None
        )

    def outcome(self, kind: Kind, at: int, detail: str = "", **fields: Any) -> Outcome:
        """Return a line for history about its run as a whole. `fields` are any of the others."""
        line = Outcome.of(self.entry.name, kind, self.planned, at, detail, **fields)
        return line._replace(position=self.position, request=self.request)

    def record(self, sent_at: int) -> RunRecord:
        planned = None if self.planned == self.position else self.planned
        previous = self.previous or planned_before(self.entry.trigger, self.planned)
        return RunRecord.queued(sent_at, self.entry.policy.schedule, self.kind, planned, previous)


class Publisher(Protocol):
    def connect(self) -> object:
        """Be connected, or raise BrokerUnavailable."""

    def prepare(self, entry: Entry) -> None:
        """Work out ahead of time what is the same for every run of an entry."""

    def publish(
        self, messages: Sequence[OutgoingMessage], store: str, now: int
    ) -> list[str | SendError]:
        """Return for each message its error, or else its queue once the broker has it.

        That is its routing key where no queue is named, and "" for a canvas or if unknown.
        The headers give the store's identity, and `now` as the time of sending.
        """


def describe_error(error: BaseException) -> str:
    """Return one short line that is safe to log and to store."""
    text = without_passwords(" ".join(f"{type(error).__name__}: {error}".split()))[:300]
    return "".join(char if char.isprintable() else "?" for char in text)


class Vetoed(Exception):
    """`when` said no."""


def expand(message: OutgoingMessage) -> Iterator[OutgoingMessage]:
    """Yield the messages for a run. This calls user code, which may be slow or raise."""
    entry, fixed_id = message.entry, message.fixed_id
    if entry.policy.when and not entry.policy.when(message.run):
        raise Vetoed
    if entry.policy.for_each is None:
        yield replace(message, entry=entry.evaluated())
        return
    same = message.planned, message.position, message.previous
    for pair in entry.policy.for_each(message.run):
        item = _item(entry, pair)
        task_id = fixed_id and derived_id(f"{fixed_id}:{item.key}")
        yield OutgoingMessage(
            entry.evaluated(), *same, item, task_id, message.request, message.kind
        )


def user_functions(entry: Entry) -> Hashable:
    """Return what is the same for entries that call the same code, even through closures."""
    return tuple(map(_code, (entry.policy.when, entry.policy.for_each, *entry.lazy_arguments)))


def _code(function: Any) -> object:
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _item(entry: Entry, pair: Any) -> Item:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        what = f"a {type(pair).__name__}"  # Its value may be a secret argument.
        raise TypeError(f"for_each of {entry.name!r} yielded {what}: yield (key, args) pairs")
    # A file's name that is not UTF-8 has lone surrogates, which no message or store can carry.
    key, value = str(pair[0]).encode(errors="backslashreplace").decode(), pair[1]
    # A key that differs between processes would give the same item two ids, and two executions.
    if " at 0x" in key or len(key.encode()) > LONGEST_KEY:
        raise ValueError(
            f"for_each of {entry.name!r} yielded the key {key[:80]!r}: use a number or a text "
            f"of at most {LONGEST_KEY} bytes that is the same in every process"
        )
    if isinstance(value, Mapping):
        return Item(key, (), dict(value))
    return Item(key, tuple(value) if isinstance(value, tuple | list) else (value,), {})

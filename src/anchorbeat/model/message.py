"""One message on its way out, and what may stop it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from anchorbeat.model.entry import Entry
from anchorbeat.model.masking import without_passwords
from anchorbeat.model.run import run_id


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
    item: Item | None = None
    # Set only where the id does not derive from the planned instant.
    fixed_id: str | None = None

    @property
    def key(self) -> str | None:
        return self.item.key if self.item else None

    def task_id(self, namespace: str) -> str:
        return self.fixed_id or run_id(namespace, self.entry.name, self.planned, self.key)


class Publisher(Protocol):
    def connect(self) -> None:
        """Be connected, or raise BrokerUnavailable."""

    def prepare(self, entry: Entry) -> None:
        """Work out ahead of time what is the same for every run of an entry."""

    def publish(self, messages: Sequence[OutgoingMessage]) -> list[str | SendError]:
        """Return for each message its error, or else its queue once the broker has it.

        That is its routing key where no queue is named, and "" for a canvas or if unknown.
        """


def describe_error(error: BaseException) -> str:
    """Return one short line that is safe to log and to store."""
    text = without_passwords(" ".join(f"{type(error).__name__}: {error}".split()))[:300]
    return "".join(char if char.isprintable() else "?" for char in text)

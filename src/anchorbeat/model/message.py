"""One message on its way out, and what may stop it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Sequence

from anchorbeat.model.entry import Entry
from anchorbeat.model.record import *
from anchorbeat.model.run import Run, run_id

_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*@")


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
    position: int
    previous: int | None = None
    item: Item | None = None
    fixed_id: str | None = None
    request: str = ""
    kind: SentBy = "sent"

    @property
    def item_key(self) -> str | None:
        return self.item.key if self.item else None

    @property
    def key(self) -> RunKey:
        key = self.item.key if self.item else None
        if self.kind == "backfill":
            key = f"{self.planned}:{key}"
        return RunKey(self.entry.name, self.position, self.request, part_of(key))

    @property
    def run(self) -> Run:
        return Run.of(
            self.entry.name, self.entry.trigger, self.planned, self.item_key, self.previous
        )

    def task_id(self, namespace: str) -> str:
        instant = self.planned if self.request else self.position
        return self.fixed_id or run_id(namespace, self.entry.name, instant, self.item_key)

    def record(self, sent_at: int) -> RunRecord:
        planned = None if self.planned == self.position else self.planned
        return RunRecord(sent_at, self.entry.policy.schedule, self.kind, planned)


class Publisher(Protocol):
    def connect(self) -> None: ...
    def prepare(self, entry: Entry) -> None: ...
    def publish(
        self, messages: Sequence[OutgoingMessage], store: str, now: int
    ) -> list[str | SendError]: ...


def without_passwords(text: str) -> str:
    return _PASSWORD.sub(r"\1***@", text) if "@" in text else text


def describe_error(error: BaseException) -> str:
    """Return one short line that is safe to log and to store."""
    text = without_passwords(" ".join(f"{type(error).__name__}: {error}".split()))[:300]
    return "".join(char if char.isprintable() else "?" for char in text)

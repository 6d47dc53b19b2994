"""What kombu made of one message, with blanks for what differs in the next.

An envelope is learnt from a message that went the ordinary way, and is kept only if filling it in
gives that message back, and if the message has no field that might differ in the next one.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

from anchorbeat.publish.stand_ins import PublishCall

# django-celery-results has a column for the entry's name, and fills it from this header.
NAME_HEADER = "periodic_task_name"


class Blanks(NamedTuple):
    task_id: str
    token: str
    name: str
    key: str | None
    # Those of Celery's headers that are set for each message, such as `eta`.
    varying: dict[str, Any]
    # From `encode_fields`: the rest of our header, which many runs of a batch share.
    fields: Any
    # From `encode_call`: what all runs of an entry share.
    call: Any


class Envelope(ABC):
    # Set if tools wrap kombu's `publish`, so that it can be called again for them.
    publish_call: PublishCall | None = None

    @staticmethod
    @abstractmethod
    def encode_fields(fields: dict[str, Any]) -> Any: ...

    @staticmethod
    @abstractmethod
    def encode_call(argsrepr: str, kwargsrepr: str, body: bytes) -> Any: ...

    @classmethod
    @abstractmethod
    def learn(cls, recorded: Any, blanks: Blanks, headers: set[str]) -> Self | None:
        """Return the envelope of a recorded message, unless it has more than the known headers."""

    @abstractmethod
    def fill(self, blanks: Blanks) -> tuple[Any, ...]:
        """Return the arguments for the connection's `push`."""

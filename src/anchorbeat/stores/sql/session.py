"""What the store's statements need of a connection, and the names that they use."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from hashlib import blake2b
from typing import Any, Protocol, TypeVar

Item = TypeVar("Item")

# Roughly the most bytes in one statement, so that each ends within its deadline.
BATCH_BYTES = 2_000_000


class Conflict(Exception):
    """A row is not as expected. Raised in a transaction, this rolls it back."""


class UndoneConflict(Conflict):
    """A conflict after which the transaction has undone its own writes, and is to be committed.

    When InnoDB rolls an insert back, those who were waiting for that row deadlock with each other.
    """


class Session(Protocol):
    """Statements have %s for each parameter, and backticks around reserved words."""

    # Whether the connection is the app's, and whether the app has a transaction open on it.
    is_borrowed: bool
    in_app_transaction: bool

    def fetch(self, statement: str, *parameters: Any) -> Sequence[Any]:
        """Return the rows of a statement that is safe to repeat, or is in a transaction."""

    def fetch_once(self, statement: str, *parameters: Any) -> Sequence[Any]:
        """Return the rows of a statement that commits, and so must not be repeated."""

    def execute(self, statement: str, *parameters: Any) -> int:
        """Like `fetch`, but return the number of rows that changed."""

    def execute_many(self, statement: str, rows: list[tuple[Any, ...]]) -> None: ...

    def transaction(self, *, snapshot: bool = False) -> AbstractContextManager[None]:
        """Make statements atomic, or with `snapshot` let them all read one moment."""


@cache
def index_prefix(scope: bytes, table: str) -> bytes:
    """Return what comes before an index's name in the column `due_index`.

    A digest leaves room for the longest key in an index entry. And as a query needs no other
    column to find the table, no planner can prefer the primary key for it.
    """
    return blake2b(b"%b\xff%b" % (scope, table.encode()), digest_size=12).digest()


def batches(items: Sequence[Item], most: int, sizes: Iterable[int]) -> Iterator[Sequence[Item]]:
    first = total = 0
    for end, size in enumerate(sizes, 1):
        total += size
        if end - first == most or total >= BATCH_BYTES or end == len(items):
            yield items[first:end]
            first, total = end, 0


def marks(items: Sequence[Any]) -> str:
    return ", ".join(["%s"] * len(items))


def text(stored: Any) -> str:
    # SQLite lets a person type text into a column of bytes.
    return stored if type(stored) is str else str(stored, "utf-8", "replace")


def driver_error(error: BaseException) -> BaseException:
    """Return the driver's error, which SQLAlchemy and Django both wrap in one of their own."""
    return error.__cause__ or error

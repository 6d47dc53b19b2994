"""Our two tables, and what the store's statements need of a connection.

`anchorbeat_rows` has every row of every namespace ("scope") and table ("name"). A row that is in an
index has a `due_index` and a `due`, and a searchable one has `terms`. All text is kept as UTF-8
bytes, which no collation or character set can alter.

`anchorbeat_counts` has numbers whose sum is the size of a counted table. A writer adds to any one
of them that nobody else has locked, so that an app's open transaction holds up no other writer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from functools import cache
from hashlib import blake2b
from typing import Any, TypeVar

from anchorbeat.model.stdlib import sized_batches
from anchorbeat.store.drivers.base import TIMEOUT

Item = TypeVar("Item")

# Statements are put together before anything is connected, so a session fills the schema in.
SCHEMA = "<schema>"
ROWS, COUNTS = f"{SCHEMA}anchorbeat_rows", f"{SCHEMA}anchorbeat_counts"
# With a table's name and the longest key, this stays inside PostgreSQL's limit for an index entry.
LONGEST_SCOPE = 400
# Whole seconds for which the server lets a client stall inside a transaction.
STALL = int(TIMEOUT)
# Whole seconds for one statement: enough to outwait a stalled client's lock.
DEADLINE = STALL + 1
# Roughly the most bytes in one statement, so that each ends within its deadline.
BATCH_BYTES = 2_000_000


class Conflict(Exception):
    """A row is not as expected. Raised in a transaction, this rolls it back."""


class UndoneConflict(Conflict):
    """A conflict after which the transaction has undone its own writes, and is to be committed.

    When InnoDB rolls an insert back, those who were waiting for that row deadlock with each other.
    """


class Session(ABC):
    """Statements have %s for each parameter, and backticks around reserved words."""

    # Whether the connection is the app's, and whether the app has a transaction open on it.
    is_borrowed = in_app_transaction = False
    schema = ""

    def __init__(self, driver: Any, spell: Callable[[str, Any, str], tuple[str, Any]]) -> None:
        """`driver` is a connection in Python's DB-API, and `spell` is that of its `Dialect`."""
        self.driver, self._spell = driver, spell

    @abstractmethod
    def transaction(self, *, snapshot: bool = False) -> AbstractContextManager[None]:
        """Make statements atomic, or with `snapshot` let them all read one moment."""

    def fetch(self, statement: str, *parameters: Any) -> Sequence[Any]:
        """Return the rows, if any, of a statement that is safe to repeat or is in a transaction."""
        return self._send(*self._spell(statement, parameters, self.schema))

    def fetch_once(self, statement: str, *parameters: Any) -> Sequence[Any]:
        """Return the rows of a statement that commits, and so must not be repeated."""
        return self.fetch(statement, *parameters)

    def execute(self, statements: Iterable[str]) -> None:
        """Send statements exactly as they are written."""
        for statement in statements:
            self._send(statement, ())

    def _send(self, statement: str, parameters: Any) -> Sequence[Any]:
        return send(self.driver, statement, parameters)


def send(connection: Any, statement: str, parameters: Any) -> Sequence[Any]:
    """Return a statement's rows. `connection` is a driver's, or Django's."""
    with closing(connection.cursor()) as cursor:
        # Given any parameters, even none, most drivers would take a % in the text for a marker.
        cursor.execute(statement, *[parameters] if parameters else [])
        return cursor.fetchall() if cursor.description else []


@cache
def index_prefix(scope: bytes, table: str) -> bytes:
    """Return what comes before an index's name in the column `due_index`.

    A digest leaves room for the longest key in an index entry. And as a query needs no other
    column to find the table, no planner can prefer the primary key for it.
    """
    return blake2b(b"%b\xff%b" % (scope, table.encode()), digest_size=12).digest()


def statement_batches(
    items: Sequence[Item], most: int, sizes: Iterable[int]
) -> Iterator[Sequence[Item]]:
    """Split items so that no statement has too many of them, or too many bytes."""
    return sized_batches(zip(items, sizes, strict=True), most, BATCH_BYTES)


def text(stored: Any) -> str:
    # SQLite lets a person type text into a column of bytes.
    return stored if type(stored) is str else str(stored, "utf-8", "replace")


def driver_error(error: BaseException) -> BaseException:
    """Return the driver's error, which SQLAlchemy and Django both wrap in one of their own."""
    return error.__cause__ or error

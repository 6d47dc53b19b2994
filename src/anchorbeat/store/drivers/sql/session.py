"""What the store's statements need of a connection, and the names that they use."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypeVar

from anchorbeat.model.batches import sized_batches
from anchorbeat.store.drivers.sql.tables import UNKNOWN_SCHEMA

if TYPE_CHECKING:
    from anchorbeat.store.drivers.sql.dialects import Dialect

Item = TypeVar("Item")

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

    def __init__(self, connection: Any, dialect: "Dialect") -> None:
        self.connection, self._dialect, self.schema = connection, dialect, ""

    @abstractmethod
    def transaction(self, *, snapshot: bool = False) -> AbstractContextManager[None]:
        """Make statements atomic, or with `snapshot` let them all read one moment."""

    def fetch(self, statement: str, *parameters: Any) -> Sequence[Any]:
        """Return the rows of a statement that is safe to repeat, or is in a transaction."""
        return self._spell_and_send(statement, parameters)[0]

    def fetch_once(self, statement: str, *parameters: Any) -> Sequence[Any]:
        """Return the rows of a statement that commits, and so must not be repeated."""
        return self.fetch(statement, *parameters)

    def execute(self, statement: str, *parameters: Any) -> int:
        """Like `fetch`, but return the number of rows that changed."""
        return self._spell_and_send(statement, parameters)[1]

    def execute_many(self, statement: str, rows: list[tuple[Any, ...]]) -> None:
        self._spell_and_send(statement, rows)

    def execute_each(self, statements: Sequence[str]) -> None:
        for statement in statements:
            self._send(statement, None)

    def _spell_and_send(self, statement: str, parameters: Any) -> tuple[Sequence[Any], int]:
        statement = self._dialect.spell(statement)
        if self.schema:
            name = self.schema.replace('"', '""').replace("%", "%%" if parameters else "%")
            statement = statement.replace(f'"{UNKNOWN_SCHEMA}"', f'"{name}"')
        return self._send(statement, parameters or None)

    def _send(self, statement: str, parameters: Any) -> tuple[Sequence[Any], int]:
        """Return the rows and the number changed. A list of parameters repeats the statement."""
        options = {"no_parameters": parameters is None}
        with self.connection.exec_driver_sql(statement, parameters, options) as result:
            return (result.all(), 0) if result.returns_rows else ([], result.rowcount)


@cache
def index_prefix(scope: bytes, table: str) -> bytes:
    """Return what comes before an index's name in the column `due_index`.

    A digest leaves room for the longest key in an index entry. And as a query needs no other
    column to find the table, no planner can prefer the primary key for it.
    """
    return blake2b(b"%b\xff%b" % (scope, table.encode()), digest_size=12).digest()


def batches(items: Sequence[Item], most: int, sizes: Iterable[int]) -> Iterator[Sequence[Item]]:
    return sized_batches(zip(items, sizes, strict=True), most, BATCH_BYTES)


def text(stored: Any) -> str:
    # SQLite lets a person type text into a column of bytes.
    return stored if type(stored) is str else str(stored, "utf-8", "replace")


def driver_error(error: BaseException) -> BaseException:
    """Return the driver's error, which SQLAlchemy and Django both wrap in one of their own."""
    return error.__cause__ or error

"""Our two tables, and what the store's statements need of a server and of a connection to it.

`anchorbeat_rows` has every row of every namespace ("scope") and table ("name"). A row that is in an
index has a `due_index` and a `due`, and a searchable one has `terms`. All text is kept as UTF-8
bytes, which no collation or character set can alter.

`anchorbeat_counts` has numbers whose sum is the size of a counted table. A writer adds to any one
of them that nobody else has locked, so that an app's open transaction holds up no other writer.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from typing import Any

from anchorbeat.model.stdlib import T, sized_batches
from anchorbeat.store.drivers.base import TIMEOUT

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


@dataclass(kw_only=True, eq=False)
class Dialect:
    """What differs between the servers. dialects.py has one for each."""

    name: str
    # The drivers whose timeouts and errors we know, by SQLAlchemy's names for them.
    drivers: Sequence[str]
    # What the driver is given for a new connection of ours, and what is then done to it.
    connect_args: Mapping[str, Any]
    prepare: Callable[[Any], None] = lambda driver: None
    on_connect: Sequence[str] = ()
    # Whether the driver has no timeout of its own for a connection that is established.
    needs_watchdog: bool = False
    has_one_writer: bool = False

    # Returns a statement and its parameters as the driver takes them.
    bind: Callable[[str, Any], tuple[str, Any]] = lambda *given: given
    quote: str = '"'
    # Statements that create whatever is missing, while other processes do the same.
    creations: Sequence[str]
    # Returns the schema of our tables when the settings name none, or "" for the default.
    find_schema: Callable[..., str] = lambda session, follows_set_path: ""
    # A query that has a row if the table that is named in place of {} exists.
    has_table: str

    # Statements around a transaction. `begin_borrowed` leaves nothing set on an app's connection.
    begin: Sequence[str]
    begin_snapshot: Sequence[str]
    begin_borrowed: Sequence[str]
    after_transaction: Sequence[str] = ()

    # The database's clock, in microseconds. {local} stands for this machine's.
    now: str
    # Clauses that keep a planner on the index, whatever its statistics say.
    by_key: str = ""
    by_due: str = ""
    limit: str = "LIMIT %s"
    # Conditions for the rows that a search finds, and for those after a place in an index.
    terms_contain: str = "instr(terms, %s) > 0"
    past: str = "(due, `key`) > ({due:d}, %s)"
    # How an INSERT ends that is to spare an existing row, and one that is to overwrite it.
    keep: str = "ON CONFLICT DO NOTHING"
    replace: str = (
        "ON CONFLICT (scope, name, `key`) DO UPDATE SET value = excluded.value,"
        " due_index = excluded.due_index, due = excluded.due, terms = excluded.terms"
    )
    # How to delete from the table called `r`, and how to pass over rows that others have locked.
    delete: str = "DELETE"
    skip_locked: str = ""
    # The most rows in one INSERT. Older versions of SQLite take 999 parameters.
    rows_at_once: int = 128

    # Patterns for the codes of errors, as `_code` gives them.
    missing: str
    deadlock: str | None = None

    def spell(self, statement: str, parameters: Any, schema: str) -> tuple[str, Any]:
        """Return a statement of ours, and its parameters, as the driver takes them."""
        quote = self.quote
        statement, parameters = self.bind(statement.replace("`", quote), parameters)
        if "%s" in statement:  # The driver will take any % for the start of a marker.
            schema = schema.replace("%", "%%")
        qualifier = schema and f"{quote}{schema.replace(quote, 2 * quote)}{quote}."
        return statement.replace(SCHEMA, qualifier), parameters

    def is_missing(self, error: BaseException) -> bool:
        """Tell whether a statement needs something that `create` makes."""
        return bool(re.fullmatch(self.missing, _code(error)))

    def is_deadlock(self, error: BaseException) -> bool:
        """Tell whether the server rolled a transaction back for the sake of another."""
        return bool(self.deadlock and re.fullmatch(self.deadlock, _code(error)))

    def create(self, session: "Session") -> None:
        for statement in self.creations:
            try:
                session.fetch(statement)
            except Exception as error:
                # SQLite and MySQL cannot add a column "if not exists". These are their refusals.
                if not re.fullmatch("duplicate column.*|1060", _code(error)):
                    raise


@dataclass(repr=False, eq=False)
class Session(ABC):
    """Statements have %s for each parameter, and backticks around reserved words."""

    dialect: Dialect
    # A connection in Python's DB-API.
    driver: Any = None
    # Whether the connection is the app's, and the app has a transaction open on it.
    in_app_transaction: bool = False
    schema: str = ""

    @abstractmethod
    def transaction(self, *, snapshot: bool = False) -> AbstractContextManager[None]:
        """Make statements atomic, or with `snapshot` let them all read one moment."""

    def fetch(self, statement: str, *parameters: Any) -> Sequence[Any]:
        """Return the rows, if any, of a statement that is safe to repeat or is in a transaction."""
        return self._send(*self.dialect.spell(statement, parameters, self.schema))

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


def statement_batches(items: Sequence[T], most: int, sizes: Iterable[int]) -> Iterator[Sequence[T]]:
    """Split items so that no statement has too many of them, or too many bytes."""
    return sized_batches(zip(items, sizes, strict=True), most, BATCH_BYTES)


def text(stored: Any) -> str:
    # SQLite lets a person type text into a column of bytes.
    return stored if type(stored) is str else str(stored, "utf-8", "replace")


def driver_error(error: BaseException) -> BaseException:
    """Return the driver's error, which SQLAlchemy and Django both wrap in one of their own."""
    return error.__cause__ or error


def _code(error: BaseException) -> str:
    """Return PostgreSQL's SQLSTATE, MySQL's number, or SQLite's message."""
    cause: Any = driver_error(error)
    return str(cause.diag.sqlstate if hasattr(cause, "diag") else cause.args and cause.args[0])

"""What a host tells the console about a request, and how a form is made to act only once."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from secrets import token_hex
from typing import Any, NamedTuple

from celery.exceptions import ImproperlyConfigured

from anchorbeat.control import Schedule
from anchorbeat.control.formatting import log_change
from anchorbeat.control.views import EntryView
from anchorbeat.errors import (
    AnchorbeatError,
    BrokerUnavailable,
    InvalidSchedule,
    NotSent,
    StaleEdit,
    StoreUnavailable,
    UnknownEntry,
)
from anchorbeat.store import Transaction
from anchorbeat.store.tables import RECEIPTS

# The errors that a page explains to its visitor. Any other is a fault of ours, for the host's log.
EXPECTED = (AnchorbeatError, ImproperlyConfigured)
_STATUSES: dict[type[Exception], tuple[int, str]] = {
    StoreUnavailable: (503, "Cannot use the store"),
    BrokerUnavailable: (503, "Cannot use the broker"),
    UnknownEntry: (404, "No such entry"),
    NotSent: (409, "The run was not sent"),
    StaleEdit: (409, "The entry has changed"),
    InvalidSchedule: (400, "Refused"),
    Exception: (500, "Cannot read the schedule"),
}

# A form can be sent for this many seconds after it was shown. Its receipt is kept twice as long,
# so that a repeat is recognised also by a web server whose clock differs.
_TOKEN_LASTS = 86_400
# The time at which it was shown, and a random part.
_TOKEN = "[0-9]{10}[0-9a-f]{16}"
# For how many seconds the second press of a button waits to learn what the first one did.
_PATIENCE = 20


class Failure(NamedTuple):
    """Why a request cannot be answered: an HTTP status, and words for the visitor."""

    status: int
    headline: str
    detail: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        status, headline = next(v for kind, v in _STATUSES.items() if isinstance(error, kind))
        return cls(status, headline, str(error))


@dataclass
class Request(ABC):
    """One request to the console. Each host has a subclass, which knows its addresses."""

    # "Flower" or "the admin", as the log names it.
    host: str
    schedule: Schedule
    # The arguments in the address, and those in the body of a POST.
    query: Mapping[str, Sequence[str]]
    form: Mapping[str, Sequence[str]]
    is_post: bool
    # The login, or "" if the host has none.
    user: str
    # Any of "view" and the permissions in `operations.OPERATIONS`.
    permissions: Collection[str]
    # The hidden field, as HTML, with which the host tells its own forms from another site's.
    csrf_input: str
    # Set if the host allows no change at all, to say why.
    refusal: Failure | None = None
    # Whether an open page keeps itself current.
    refreshes: bool = True

    def text(self, key: str) -> str:
        return (self.form.get(key) or self.query.get(key) or [""])[-1]

    @abstractmethod
    def address(self, page: str, query: dict[str, Any]) -> str:
        """Return the address of a page or an operation, by its key in `pages.PAGES`."""

    @abstractmethod
    def task_page(self, task_id: str) -> str | None:
        """Return the address of the host's own page for a task, if it has one."""

    def source_page(self, entry: EntryView) -> str | None:
        """Return the address at which an entry that mirrors a database row is edited."""
        return None

    def log(self, operation: str, changes: Mapping[str, str]) -> None:
        """Log each entry that an operation has changed. `changes` says how, by the entry's name."""
        for subject in changes:
            log_change(self.user, self.host, operation, subject)


class Receipt(NamedTuple):
    """What became of a form. The page that follows shows it."""

    words: str
    # "good", "warn" or "bad", for its colour.
    tone: str = "good"
    # The entry whose page comes next. Without one it is the overview.
    name: str = ""
    # If the change was refused: the status, headline and detail of the Failure.
    failure: tuple[int, str, str] | None = None
    # If an operation on all matches is not finished: the last name that it reached.
    stopped_after: str = ""


_UNFINISHED = Receipt(
    "The change has begun, and its end is not on record. Look at the page before you repeat it.",
    "warn",
)


def new_token(schedule: Schedule) -> str:
    """Return a token for a form. It starts with the time, so that old receipts sort first."""
    return f"{schedule.now().timestamp():010.0f}{token_hex(8)}"


def act_once(request: Request, act: Callable[[], Receipt]) -> tuple[str, Receipt]:
    """Carry out a form unless it has been sent before. Return its receipt, with that one's key.

    A double click sends a form twice, perhaps to two web servers, so the store decides which of
    the two requests acts. The browser shows only the answer to the second, which therefore waits
    for the first one's receipt and answers with that.
    """
    repository, token = request.schedule._context.writable, request.text("token")
    now = request.schedule.now().timestamp()
    if not re.fullmatch(_TOKEN, token) or abs(now - int(token[:10])) > _TOKEN_LASTS:
        raise InvalidSchedule(
            "Nothing was changed, as the form was too old. Check it, and send it again."
        )
    # Someone who goes back to a form and alters it means another change, with the same token.
    content = json.dumps([request.query, request.form], sort_keys=True)
    key = token + sha256(content.encode()).hexdigest()[:16]
    too_old = f"{now - 2 * _TOKEN_LASTS:010.0f}"
    expired = [old for old, _ in islice(repository.scan(RECEIPTS, page=10), 10) if old < too_old]

    def claim(tx: Transaction) -> bool:
        if tx.get(RECEIPTS, key):
            return False
        tx.put_many(RECEIPTS, dict.fromkeys(expired) | {key: json.dumps(_UNFINISHED)})
        return True

    if not repository.transact(claim):
        deadline = time.monotonic() + _PATIENCE
        while (found := receipt_of(request, key)) == _UNFINISHED and time.monotonic() < deadline:
            time.sleep(0.1)
        return key, found or _UNFINISHED
    try:
        receipt = act()
    except EXPECTED as error:
        receipt = Receipt("", failure=Failure.of(error))
    # If the store fails just now, the change has still been made, and must not look refused.
    with suppress(StoreUnavailable):
        repository.transact(lambda tx: tx.put(RECEIPTS, key, json.dumps(receipt)))
    return key, receipt


def receipt_of(request: Request, key: str) -> Receipt | None:
    """The address holds only a receipt's key, so a link cannot put words of its own on a page."""
    is_key = re.fullmatch(_TOKEN + "[0-9a-f]{16}", key)
    body = request.schedule._context.repository.get(RECEIPTS, key) if is_key else None
    return Receipt(*json.loads(body)) if body else None

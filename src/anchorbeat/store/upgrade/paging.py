"""How a conversion is cut into steps that each commit by themselves."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from anchorbeat.store.codec import Codec, K, V
from anchorbeat.store.repository import Repository, Transaction

# Stages the step that follows a place, or the first step if that is None. It returns the place that
# it has reached, as JSON data, or None if the stage is over.
Stage = Callable[[Transaction, Any], Any]

ROWS_AT_ONCE = 1000


def by_pages(
    repository: Repository,
    codec: Codec[K, V],
    convert: Callable[[Transaction, dict[K, V]], None],
    tx: Transaction,
    after: str | None,
) -> str | None:
    """Given its first three arguments, this is a stage that converts a table page by page."""
    page = dict(islice(repository.scan(codec, after=after, page=ROWS_AT_ONCE), ROWS_AT_ONCE))
    convert(tx, page)
    return codec.key_text(next(reversed(page))) if page else None

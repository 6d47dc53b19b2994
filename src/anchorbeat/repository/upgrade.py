"""From format 1. Nothing else knows that format."""

from collections.abc import Sequence
from uuid import uuid4

from anchorbeat.model.header import Header
from anchorbeat.repository.repository import Repository
from anchorbeat.repository.tables import FORMAT, FORMATS, META, Meta, check_format
from anchorbeat.repository.transaction import Transaction


def ensure_current(repository: Repository) -> Meta:
    """Return the store's identity, having set the store up if it is new."""

    def set_up(tx: Transaction) -> Meta:
        tx.will_read(META, "store")
        stored = tx.peek(FORMATS, "format")
        check_format(stored)
        if stored == str(FORMAT) and (meta := tx.peek(META, "store")):
            return meta
        meta = tx.get(META, "store") or Meta(uuid4().hex[:12])
        tx.put(META, "store", meta)
        tx.put(FORMATS, "format", str(FORMAT))
        return meta

    return repository.transact(set_up)


def claim(
    repository: Repository, meta: Meta | None, messages: Sequence[tuple[str, Header]]
) -> list[bool]:
    return [False] * len(messages)


def end_flights(repository: Repository, headers: Sequence[Header]) -> None:
    pass


def claimed(repository: Repository, meta: Meta, task_ids: Sequence[str]) -> set[str]:
    return set()

"""The stored format, and the only caller of a store. Logs and cells are not seen outside it."""

from collections.abc import Iterator, Sequence
from typing import Any

from anchorbeat.model.records import META, check_format
from anchorbeat.stores import Change, Store


class Repository:
    def __init__(self, store: Store, json: Any) -> None:
        """`json` has the `dumps` and `loads` for a task's arguments, which may be dates."""
        self.store, self.json = store, json

    @property
    def location(self) -> str:
        return self.store.location

    def now(self) -> int:
        return self.store.now()

    def hazards(self) -> list[str]:
        return self.store.hazards()

    def close(self) -> None:
        self.store.close()

    def checked_format(self) -> str | None:
        stored = self.store.get(META, ["format"])[0]
        check_format(stored)
        return stored

    def get(self, table: str, keys: Sequence[str]) -> list[str | None]:
        return self.store.get(table, keys)

    def scan(self, table: str, *, prefix: str = "", limit: int) -> list[tuple[str, str]]:
        return self.store.scan(table, prefix=prefix, limit=limit)

    def rows(self, table: str, **bounds: Any) -> Iterator[tuple[str, str]]:
        return self.store.rows(table, **bounds)

    def count(self, table: str) -> int:
        return self.store.count(table)

    def commit(self, change: Change) -> bool:
        return self.store.commit(change)


__all__ = ["Change", "Repository"]

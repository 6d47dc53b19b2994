"""Working through many things a few at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def batches(iterable: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(iterable)
    return iter(lambda: list(islice(rest, size)), [])


def sized_batches(sized: Iterable[tuple[T, int]], most: int, room: int) -> Iterator[list[T]]:
    """Take items with their sizes. A batch also ends with the item that fills the room."""
    batch, total = list[T](), 0
    for item, size in sized:
        batch.append(item)
        total += size
        if len(batch) == most or total >= room:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch

"""Small additions to the standard library."""

import importlib
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

# For any generic function. Python 3.11 cannot yet declare one in place.
T = TypeVar("T")


def batches(iterable: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of at most `size` items, as `itertools.batched` does from Python 3.12 on."""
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


def unpatched(module: str, name: str) -> Any:
    """Return something from the standard library as it was before gevent or eventlet patched it."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if eventlet and eventlet.is_monkey_patched("thread"):
        return getattr(eventlet.original(module), name)
    if gevent:
        return gevent.get_original(module, name)
    return getattr(importlib.import_module(module), name)

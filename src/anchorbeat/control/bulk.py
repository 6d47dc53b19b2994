"""Building very many objects at once."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_SELDOM = 1_000_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Spare the passes that the cycle collector makes over a long list while it is being built."""
    before = gc.get_threshold()
    if not 0 < before[0] < _SELDOM:  # It is off, or another thread will put it back.
        yield
        return
    gc.set_threshold(_SELDOM)
    try:
        yield
    finally:
        gc.set_threshold(*before)

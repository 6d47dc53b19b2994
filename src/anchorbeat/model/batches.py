from itertools import islice
from typing import Any


def batches(items: Any, size: int) -> Any:
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])

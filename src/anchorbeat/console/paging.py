"""Turning back a page of entries. A store reads forwards only."""

from collections import deque
from itertools import takewhile

from anchorbeat.control.read.listing import Filter, matching_names
from anchorbeat.control.schedule import Schedule


def after_for_page_before(schedule: Schedule, chosen: Filter, name: str, limit: int) -> str | None:
    """Return the `after` of the page that ends just before a name. It reads the names up to it."""
    names = matching_names(schedule._context, chosen)
    last = deque(takewhile(lambda each: each < name, names), maxlen=limit + 1)
    return last[0] if len(last) > limit else None

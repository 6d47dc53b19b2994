"""Reading an index of `progress` a page at a time, with the other rows that its entries need."""

from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple

from anchorbeat.beat.aside import Aside
from anchorbeat.beat.context import Context
from anchorbeat.model.pause import Pauses
from anchorbeat.model.progress import Phase, Progress
from anchorbeat.store import END_OF_TIME
from anchorbeat.store.tables import ENTRIES, PAUSES, PROGRESS, index

_FEW_PAUSES = 100

Place = tuple[int, str]


class Page(NamedTuple):
    # Those that were wanted, and the number of all.
    rows: list[tuple[int, str, Progress | None]]
    size: int
    pauses: dict[str, Pauses]
    definitions: dict[str, str]
    end: Place


class Cursor:
    """A place in one index. Every row up to it has been loaded."""

    def __init__(self, context: Context, schedule: str, size: int, phase: Phase) -> None:
        self._context, self.phase, self._index = context, phase, index(phase, schedule)
        self._size = size
        self._after: Place | None = None
        # A page that is being read ahead: from where, up to when, and the read.
        self._ahead: tuple[Place, int, Aside[Page]] | None = None

    @property
    def instant(self) -> int:
        """Every row that is due before this has been loaded."""
        return self._after[0] if self._after else -(2**55)

    @property
    def is_at_end(self) -> bool:
        return self.instant > END_OF_TIME

    def page(self, until: int, is_unwanted: Callable[[str], object]) -> Page:
        """Return the next page. One that has been read ahead ends where it was told to then."""
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[0] == self._after:
            return ahead[2].result()
        return self._read(self._after, until, is_unwanted)

    def read_ahead(self, page: Page, until: int, unwanted: Container[str]) -> None:
        """Have the page after this one read away from the loop."""
        read = partial(self._read, page.end, until, unwanted.__contains__)
        self._ahead = page.end, until, Aside(self._context, read, Cursor).start()

    def forget_ahead(self, beyond: int = -END_OF_TIME) -> None:
        """Drop what has been read ahead, if that goes beyond an instant."""
        if self._ahead and self._ahead[1] > beyond:
            self._ahead = None

    def move_past(self, page: Page) -> None:
        self._after = page.end

    def rewind(self) -> None:
        self._after = self._ahead = None

    def _read(self, after: Place | None, until: int, is_unwanted: Callable[[str], object]) -> Page:
        repository, declared = self._context.repository, self._context.declared
        listed = repository.due(PROGRESS, self._index, after=after, until=until, limit=self._size)
        rows = [row for row in listed if not is_unwanted(row[1])]
        names = [name for _, name, _ in rows]
        pauses = self._pauses_of(names)
        definitions = repository.get_many(ENTRIES, [name for name in names if name not in declared])
        end = listed[-1][:2] if len(listed) == self._size else (until + 1, "")
        return Page(rows, len(listed), pauses, definitions, end)

    def _pauses_of(self, names: list[str]) -> dict[str, Pauses]:
        """Few entries are paused, so it is mostly quicker to read every pause among the names."""
        repository, found = self._context.repository, dict[str, Pauses]()
        if len(names) <= _FEW_PAUSES:
            return repository.get_many(PAUSES, names)
        before, last = min(names)[:-1], max(names)
        for name, pauses in repository.scan(PAUSES, after=before, page=_FEW_PAUSES):
            if name > last:
                break
            found[name] = pauses
            if len(found) == _FEW_PAUSES:
                return repository.get_many(PAUSES, names)
        return found

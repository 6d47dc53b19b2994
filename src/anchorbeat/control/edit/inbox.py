"""Telling leaders what has changed, in the commit that changes it."""

from collections import defaultdict

from anchorbeat.store import Writes
from anchorbeat.store.tables import INBOX, Changed, new_key


class Notices:
    """Gathers names, so that a commit has one item of each kind for each schedule."""

    def __init__(self, *, of_removals: bool = False) -> None:
        self._of_removals = of_removals
        self._changed: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._indexed: defaultdict[str, dict[str, int]] = defaultdict(dict)

    def changed(self, name: str, *schedules: str) -> None:
        for schedule in schedules:
            self._changed[schedule][name] = None

    def indexed(self, name: str, schedule: str, due: int) -> None:
        """Note a new entry, which a leader has no need to look at before it is due."""
        self._indexed[schedule][name] = due

    def post(self, writes: Writes, zones: str = "") -> None:
        for schedule, names in self._changed.items():
            writes.put(
                INBOX, new_key(), Changed(list(names), schedule, is_removal=self._of_removals)
            )
        for schedule, dues in self._indexed.items():
            writes.put(INBOX, new_key(), Changed(list(dues), schedule, min(dues.values()), zones))

"""From format 2 to format 3, which adds the ledgers and the search index.

Format 2 knew what was done only from short lists. What those have lost counts as not known, and
never as a gap. The recent outcomes stay in history, from where each ledger takes them in when it is
next read (`Ledger.update`), since only then is the entry's trigger at hand.

A worker of this release may be writing to the ledgers already, so they are added to, not replaced.
"""

import json
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

from anchorbeat.model.ledger import UNKNOWN_SKIP, Gap, Ledger
from anchorbeat.model.pause import AFTER_FAILURES, Pauses
from anchorbeat.model.record import Latest
from anchorbeat.store.codec import UNREADABLE, instant
from anchorbeat.store.drivers.base import END_OF_TIME
from anchorbeat.store.repository import Repository, Transaction
from anchorbeat.store.tables import (
    ALL,
    ENTRIES,
    HISTORY,
    INBOX,
    LATEST,
    LEDGERS,
    PAUSES,
    PROGRESS,
    Changed,
    new_key,
)
from anchorbeat.store.upgrade import paging
from anchorbeat.store.upgrade.paging import Stage, by_pages


def stages(repository: Repository) -> list[Stage]:
    return [
        partial(by_pages, repository, ENTRIES, _entries),
        partial(by_pages, repository, PAUSES, _pauses),
        partial(by_pages, repository, LATEST, _successes),
        partial(_histories, repository),
    ]


def _entries(tx: Transaction, page: dict[str, str]) -> None:
    """Write each entry again as it is, which makes the store index it for searching.

    Format 2 listed an entry with no run left in no index. Only a leader can tell which those are,
    so each is asked to look at all its entries again, when it has nothing to send.
    """
    tx.will_read_from([ENTRIES, PROGRESS], page)
    by_schedule = defaultdict[str, list[str]](list)
    for name in page:
        tx.put(ENTRIES, name, tx.get(ENTRIES, name))
        if progress := tx.peek(PROGRESS, name):
            by_schedule[progress.schedule].append(name)
    for schedule, names in by_schedule.items():
        tx.put(INBOX, new_key(), Changed(names, schedule, END_OF_TIME))


def _pauses(tx: Transaction, page: dict[str, Pauses]) -> None:
    """Format 2 told a pause by `pause_after` from a person's only by its note."""
    for name, pauses in page.items():
        marked = (
            each._replace(by=AFTER_FAILURES) if " in a row (pause_after=" in each.note else each
            for each in pauses
        )
        tx.put(PAUSES, name, tuple(marked))


def _successes(tx: Transaction, page: dict[tuple[str, str], Latest]) -> None:
    tx.will_read(LEDGERS, *page)
    for key, latest in page.items():
        if latest.successes:
            ledger = tx.get(LEDGERS, key) or Ledger(expires_at=latest.expires_at)
            for planned in latest.successes:
                ledger.succeed(planned, None)
            tx.put(LEDGERS, key, ledger)


def _histories(repository: Repository, tx: Transaction, after: Any) -> tuple[int, str] | None:
    """This table cannot be scanned by key, so it is read in the order of its index."""
    start, limit = after and tuple(after), paging.ROWS_AT_ONCE
    rows = repository.store.scan_due(HISTORY.table, ALL, after=start, limit=limit)
    tx.will_read(LEDGERS, *((name, "") for _, name, _ in rows))
    for _, name, body in rows:
        ledger = tx.get(LEDGERS, (name, "")) or Ledger()
        with suppress(*UNREADABLE):  # A garbled row is reported when it is next used.
            _take_lists(ledger, name, body)
            tx.put(LEDGERS, (name, ""), ledger)
    return rows[-1][:2] if rows else None


def _take_lists(ledger: Ledger, name: str, body: str) -> None:
    """Say from when the ledger is complete, and keep what a backfill must and must not send."""
    history, old = HISTORY.load(name, body), json.loads(body)
    scheduled = [each for each in history.sent if each.kind == "sent"]
    skips = [each for each in history.others if each.is_skip]
    backfills = [(each.first, each.last) for each in history.sent if each.kind == "backfill"]
    backfilled = [(instant(a), instant(b)) for a, b in old.get("backfilled", backfills)]
    old_skips = [(instant(a), instant(b)) for a, b in old.get("gaps", ())]
    firsts = [each.first for each in scheduled + skips] + [first for first, _ in old_skips]
    ledger.since = min(filter(None, [old.get("first_sent"), *firsts]), default=None)

    unknown = [last for _, last in backfilled + old_skips]
    if old.get("first_sent") and scheduled:  # Older runs have left the history.
        unknown.append(scheduled[0].last - 1)
    # Format 1 did not follow runs at all, and neither format kept all the failed keys of a fan-out.
    unknown += [
        each.last
        for each in scheduled
        if each.state == "untracked" or (not each.worker and set(each.counts or ()) - {"succeeded"})
    ]
    unknown += [each.last for each in skips if " of its messages" in each.detail]
    ledger.forgotten = max(unknown, default=0)

    for first, last in backfilled:
        pieces = [p for a, b in old_skips for p in ((a, min(b, first - 1)), (max(a, last + 1), b))]
        old_skips = [(a, b) for a, b in pieces if a <= b]
    gaps = [Gap(*span, 1, UNKNOWN_SKIP) for span in old_skips]
    gaps += [Gap(*span, 1, "untracked") for span in backfilled]
    ledger.gaps = sorted(gaps, key=lambda gap: gap.last)
    if old.get("last_success"):
        ledger.succeed(instant(old["last_success"]), None)

"""The latest outcomes of all entries together."""

from heapq import nlargest

from anchorbeat.control.read.snapshots import PAGE, histories
from anchorbeat.model.batches import batches
from anchorbeat.model.outcome import Outcome
from anchorbeat.store import Repository
from anchorbeat.store.tables import ALL, HISTORY, NOTES, RUNS

# The items of one fan-out have a record each, and must not crowd out the other entries.
_LEAST_UNSETTLED = 500


def recent_outcomes(repository: Repository, limit: int) -> list[Outcome]:
    """Return them newest first. They all belong to the entries that were active last."""
    if limit < 1:
        return []
    page, times = max(limit, _LEAST_UNSETTLED), list[tuple[int, str]]()
    # What is settled meanwhile is then found twice rather than never.
    for index in repository.indexes(RUNS):
        rows = repository.due(RUNS, index, limit=page, reverse=True)
        times += [(record.sent_at, key.name) for _, key, record in rows if record]
    for index in repository.indexes(NOTES):
        notes = repository.due(NOTES, index, limit=page, reverse=True)
        times += [(at, key.name) for at, key, _ in notes]
    times += [row[:2] for row in repository.due(HISTORY, ALL, limit=limit, reverse=True)]
    names = list(dict.fromkeys(name for _, name in sorted(times, reverse=True)))[:limit]
    found = (each for some in batches(names, PAGE) for each in histories(repository, some).values())
    outcomes = (outcome for history in found for outcome in history.outcomes)
    return nlargest(limit, outcomes, key=lambda each: (each.at, each.last, each.name))

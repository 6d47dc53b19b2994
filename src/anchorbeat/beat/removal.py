"""What a leader does for an entry that a client has removed, since the client must not lock it."""

from collections.abc import Sequence
from functools import partial

from anchorbeat.beat.context import Context
from anchorbeat.model.history import History
from anchorbeat.model.outcome import Outcome
from anchorbeat.store import Transaction, runs
from anchorbeat.store.tables import DEADLINES, ENTRIES, HISTORY


def forget(context: Context, names: Sequence[str], now: int) -> None:
    """Delete their history and health, which a new entry of the same name must not inherit."""
    if names := [name for name in names if name not in context.declared]:
        context.repository.transact(partial(_forget, names, now))


def _forget(names: Sequence[str], now: int, tx: Transaction) -> None:
    for codec in (HISTORY, ENTRIES, DEADLINES):
        tx.will_read(codec, *names)
    for name in names:
        history = tx.get(HISTORY, name)
        if history or tx.peek(DEADLINES, name):
            runs.forget_outcomes(tx, name)
        if history:
            is_back = tx.peek(ENTRIES, name) is not None
            others = [] if is_back else [Outcome.of(name, "removed", now, now)]
            # Copies of the runs that were sent by hand must stay closed.
            tx.put(HISTORY, name, History(name, others=others, last_by_hand=history.last_by_hand))

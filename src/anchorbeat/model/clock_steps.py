"""What to do when the wall clock and the cursor are far apart.

After a small step back the schedule is quiet until the clock returns to the cursor, and nothing is
repeated. A cursor that is further ahead than CLOCK_CORRECTION must have followed a wrong clock,
and waiting for it could take years, so it is rewound.
"""

from collections.abc import Callable

from anchorbeat.model.records import Checkpoint, Cursor
from anchorbeat.triggers.instants import HOUR

CLOCK_CORRECTION = 3 * HOUR


def corrected(checkpoint: Checkpoint, now: int, store_now: Callable[[], int]) -> Checkpoint | None:
    """Return the checkpoint to go on from, if the clock has made this one wrong."""
    reached, high = checkpoint.cursor.instant, checkpoint.high
    # One replica with a slow clock must not rewind the others, so the store has to agree.
    if reached - now > CLOCK_CORRECTION and reached - store_now() > CLOCK_CORRECTION:
        return checkpoint._replace(cursor=Cursor(now), high=max(reached, high or reached))
    # The clock has leapt back to where it was: it was the rewind that followed a wrong clock.
    if high is not None and now >= high > reached + CLOCK_CORRECTION:
        return checkpoint._replace(cursor=Cursor(high), high=None)
    return None

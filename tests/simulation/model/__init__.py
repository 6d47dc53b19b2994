"""What must be true of a history. This package imports nothing of anchorbeat.

`Plan` is told what users and deploys did to an entry and what its leaders sent and skipped, and
checks promises 1, 3, 4, 9 and 10. `Runs` is told what the broker and the workers did and what was
reported of that, and checks promises 2, 6, 7, 8 and 15. `Done` is told of each skip and ending, and
checks promises 12 and 13. `ByHand` is told what `backfill` and `repair` send, and checks that they
repeat no success and leave out no gap.

A store that goes back to a snapshot may break only this:

- What users and deploys did since the snapshot is undone, and what is then listed is what runs.
- A run that was sent or ended after the oldest checkpoint in the snapshot, and was planned before
  a leader noticed, may start again (2 and 8), beside another.
- A run that was planned before the leader could notice may be missing from the record or have a
  wrong state (1, 6, 7, 10, 12 and 13), and the period after it may be wrong (9).

All else is required, and no worker may drop the message of a run that has not been executed.
"""

from tests.simulation.model.by_hand import ByHand
from tests.simulation.model.done import Done
from tests.simulation.model.plan import Plan
from tests.simulation.model.runs import Runs
from tests.simulation.model.spec import FOREVER, LEASE, SECOND, SKEW, Broken, Spec, require

__all__ = [
    "FOREVER",
    "LEASE",
    "SECOND",
    "SKEW",
    "Broken",
    "ByHand",
    "Done",
    "Plan",
    "Runs",
    "Spec",
    "require",
]

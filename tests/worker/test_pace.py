"""Only a worker that races through short tasks gives their permission in advance."""

import pytest

from anchorbeat.runs import Ending
from anchorbeat.triggers.instants import SECOND
from anchorbeat.worker.pace import Pace
from anchorbeat.worker.timings import Timings

MS = SECOND // 1000


@pytest.mark.parametrize(
    ("apart", "lengths", "is_racing"),
    [
        (MS, [MS] * 100, True),
        (MS, [MS] * 10, False),
        (30 * MS, [MS] * 100, False),
        (MS, [100 * MS] * 100, False),  # A wide pool, as on gevent.
        (MS, [MS] * 100 + [SECOND], False),
    ],
)
def test_what_counts_as_racing(apart, lengths, is_racing):
    pace, uptime = Pace(Timings().short_task), 60 * SECOND
    for length in lengths:
        uptime += apart
        pace.note(Ending("succeeded", uptime, started_at=uptime - length), uptime)
    assert pace.is_racing(uptime) == is_racing
    assert not pace.is_racing(uptime + SECOND)


def test_the_rate_is_that_of_the_latest_tasks():
    pace = Pace(Timings().short_task)
    for uptime in [*range(0, SECOND, 10 * MS), *range(SECOND, 2 * SECOND, MS)]:
        pace.note(Ending("succeeded", uptime, started_at=uptime), uptime)
    assert pace.tasks_in(25 * MS, 2 * SECOND) == 25

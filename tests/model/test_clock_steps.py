from anchorbeat.model.coordination import Checkpoint
from anchorbeat.triggers.instants import DAY, HOUR

REACHED = 1000 * DAY
CHECKPOINT = Checkpoint(REACHED)


def test_the_schedule_is_rewound_only_if_the_clock_is_over_three_hours_behind():
    near, far = REACHED - 3 * HOUR, REACHED - 3 * HOUR - 1
    assert CHECKPOINT.corrected(near) is None
    assert CHECKPOINT.corrected(far).reached == far


def test_a_rewind_is_undone_when_it_was_the_slow_clock_that_was_wrong():
    rewound = CHECKPOINT.corrected(REACHED - DAY)
    assert rewound.corrected(REACHED - DAY + HOUR) is None
    assert rewound.corrected(REACHED + 1) == CHECKPOINT

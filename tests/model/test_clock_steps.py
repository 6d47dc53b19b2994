from anchorbeat.model.checkpoint import Checkpoint
from anchorbeat.triggers.instants import DAY, HOUR

REACHED = 1000 * DAY
CHECKPOINT = Checkpoint(REACHED)


def test_the_schedule_is_rewound_only_if_both_clocks_are_over_three_hours_behind():
    near, far = REACHED - 3 * HOUR, REACHED - 3 * HOUR - 1
    assert CHECKPOINT.corrected(near, lambda: far) is None
    assert CHECKPOINT.corrected(far, lambda: near) is None
    assert CHECKPOINT.corrected(far, lambda: far).reached == far


def test_a_rewind_is_undone_when_it_was_the_slow_clock_that_was_wrong():
    rewound = CHECKPOINT.corrected(REACHED - DAY, lambda: REACHED - DAY)
    assert rewound.corrected(REACHED - DAY + HOUR, lambda: REACHED) is None
    assert rewound.corrected(REACHED + 1, lambda: REACHED) == CHECKPOINT

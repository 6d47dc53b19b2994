from anchorbeat.model.clock_steps import corrected
from anchorbeat.model.records import Checkpoint, Cursor
from anchorbeat.triggers.instants import DAY, HOUR

REACHED = 1000 * DAY
CHECKPOINT = Checkpoint(Cursor(REACHED), 0)


def test_the_cursor_is_rewound_only_if_both_clocks_are_over_three_hours_behind():
    near, far = REACHED - 3 * HOUR, REACHED - 3 * HOUR - 1
    assert corrected(CHECKPOINT, near, lambda: far) is None
    assert corrected(CHECKPOINT, far, lambda: near) is None
    assert corrected(CHECKPOINT, far, lambda: far).cursor == Cursor(far)


def test_a_rewind_is_undone_when_it_was_the_slow_clock_that_was_wrong():
    rewound = corrected(CHECKPOINT, REACHED - DAY, lambda: REACHED - DAY)
    assert corrected(rewound, REACHED - DAY + HOUR, lambda: REACHED) is None
    assert corrected(rewound, REACHED + 1, lambda: REACHED) == CHECKPOINT

"""The table of a step's transitions."""

from typing import get_args

import pytest

from anchorbeat.model.record import TRANSITIONS, RunRecord, Step, StepState

STATES = {state for literal in get_args(StepState) for state in get_args(literal)}


def test_a_state_changes_only_by_a_move_that_the_table_lists():
    step = Step("running")
    with pytest.raises(AttributeError):
        step.state = "queued"
    with pytest.raises(ValueError, match="'give up' cannot move a step from 'running' to 'lost'"):
        step.move("give up", "lost")
    assert step.state == "running"


def test_every_state_is_reached_and_only_three_are_final():
    sources, targets = (set().union(*sets) for sets in zip(*TRANSITIONS.values(), strict=True))
    assert targets == STATES
    assert STATES - sources == {"succeeded", "revoked", "expired"}


def test_a_step_stays_skipped_while_any_step_that_it_needs_has_failed():
    steps = {0: Step("failed", later=(2,)), 1: Step("running", later=(2,)), 2: Step()}
    record = RunRecord(1, steps=steps)
    record.conclude(2)
    record.reopen(steps[1].later)
    steps[1].move("report", "succeeded")
    steps[1].later = ()
    record.conclude(3)
    assert (record.state, record.finished_at, steps[2].state) == ("failed", 3, "skipped")

"""How a stored entry's progress follows edits that the leader learns of afterwards."""

from dataclasses import replace

from anchorbeat import at, every
from anchorbeat.model.progress import Progress
from tests.beat.rig import entry_of, instant, instants

NOW = instant("12:00")


def edited(*versions):
    """Return a stored entry that has had each recurrence from its time on."""
    *earlier, (recurrence, time) = versions
    triggers = tuple((entry_of("job", old).trigger, instant(since)) for old, since in earlier)
    return replace(entry_of("job", recurrence), stored=True, since=instant(time), earlier=triggers)


def test_edits_in_a_row_keep_the_owed_runs_that_the_last_trigger_plans_too():
    entry = edited(
        (every("hour"), "07:30"), (every("20 minutes"), "10:10"), (every("2 hours"), "11:10")
    )
    progress = Progress(instant("08:00"), instant("08:00"))
    [dropped] = progress.follow_edits(entry, NOW)
    assert [dropped.first, dropped.last, dropped.runs] == [*instants("09:00", "11:00"), 4]
    assert progress.first_due(entry) == instant("10:00")
    assert not progress.follow_edits(entry, NOW)
    progress.move_past(entry, instant("10:00"))
    assert progress.edit is None and progress.first_due(entry) == instant("12:00")


def test_a_one_off_that_is_moved_into_the_past_is_owed_and_its_edit_is_recorded_once():
    entry = edited((at("2026-03-02 15:00"), "08:00"), (at("2026-03-02 09:00"), "10:00"))
    progress = Progress(instant("08:00") - 1)
    assert len(progress.follow_edits(entry, NOW)) == 1 and not progress.follow_edits(entry, NOW)
    assert progress.first_due(entry) == instant("09:00")
    progress.move_past(entry, instant("09:00"))
    assert progress.first_due(entry) is None

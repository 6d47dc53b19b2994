from anchorbeat.model.records import JOURNAL, META

from anchorbeat import every
from anchorbeat.engine import journal
from anchorbeat.model.outcome import KEPT_PER_ENTRY, Outcome
from anchorbeat.stores.base import Change
from anchorbeat.triggers.instants import DAY, MINUTE, SECOND
from tests.engine.rig import Rig, instant, instants


def fold(rig):
    rig.clock.advance(MINUTE)
    journal.fold(rig.store)


def record(rig, kind, planned):
    journal.append(rig.store, [Outcome.of("job", kind, instant(planned), rig.clock.now())])


def test_history_is_bounded_and_sent_runs_do_not_push_out_a_skip():
    rig = Rig("00:00")
    rig.start({"job": every("minute", when=lambda run: run.scheduled_at.timestamp() % 86400 != 60)})
    rig.run_until("10:00")
    kinds = [outcome.kind for outcome in rig.history("job")]
    assert kinds == ["veto"] + ["sent"] * KEPT_PER_ENTRY
    assert len(rig.store.tail(JOURNAL, 0, 10_000).records) == journal.KEPT_RECORDS
    assert next(journal.recent(rig.store)).last == instant("10:00")


def test_folding_joins_an_unbroken_stretch_of_skips():
    rig = Rig("12:00")
    for kind, planned in [("paused", "08:00"), ("paused", "09:00"), ("veto", "10:00")]:
        record(rig, kind, planned)
    before = rig.skips("job")
    fold(rig)
    expected = [("paused", *instants("08:00", "09:00"), 2), ("veto", *instants("10:00") * 2, 1)]
    assert rig.skips("job") == before == expected


def test_a_sent_run_breaks_the_stretch():
    rig = Rig("09:30")
    rig.start({"job": every("hour", when=lambda run: run.scheduled_at.hour == 11)})
    rig.run_until("12:00")
    assert [outcome.kind for outcome in rig.history("job")] == ["veto", "sent", "veto"]


def test_folding_again_after_a_crash_counts_nothing_twice():
    rig = Rig("12:00")
    record(rig, "manual", "08:00")
    fold(rig)
    rig.store.commit(Change(put={META: {"folded": "0"}}))
    record(rig, "manual", "09:00")
    fold(rig)
    assert [outcome.last for outcome in rig.history("job")] == instants("08:00", "09:00")


def test_folding_goes_on_after_a_clock_that_was_far_ahead_is_put_right():
    rig = Rig("12:00")
    for step in (365 * DAY, -365 * DAY):
        rig.clock.wall += step
        record(rig, "manual", "08:00")
        fold(rig)
    assert rig.store.get(META, ["folded"]) == ["2"]


def test_a_leader_that_never_has_time_to_spare_still_trims_the_journal(monkeypatch):
    monkeypatch.setattr("anchorbeat.engine.dispatcher.BATCH", 1)  # A full one is always waiting.
    rig = Rig("10:00")
    rig.broker.after_each = lambda message: rig.clock.advance(SECOND)
    replica = rig.spawn({"job": every(1), "other": every(1)})
    replica.tick()
    rig.clock.advance(SECOND)
    assert {replica.tick() for _ in range(2 * journal.KEPT_RECORDS)} == {0}
    head, records = rig.store.tail(JOURNAL, 0, 10_000)
    assert len(records) < journal.KEPT_RECORDS + 100 < head

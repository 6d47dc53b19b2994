"""More stored entries are due than fit in a page, so loading and sending take turns."""

from collections import Counter
from itertools import count
from threading import Event
from unittest.mock import Mock

import pytest

from anchorbeat import every
from anchorbeat.beat import dispatcher, threads, working_set
from anchorbeat.beat.loader import Loader
from anchorbeat.beat.threads import Threads
from anchorbeat.errors import StoreUnavailable
from anchorbeat.store.tables import PROGRESS, RUNS
from tests.beat.rig import Rig, instant, instants

PAGE = 4
NAMES = [f"e{number:02}" for number in range(10 * PAGE)]
PATIENCE = 20


@pytest.fixture
def rig_with(monkeypatch):
    monkeypatch.setattr(working_set, "PAGE", PAGE)
    monkeypatch.setattr(dispatcher, "BATCH", PAGE)

    def make(recurrence, start="09:30", back="10:00"):
        rig = Rig(start)
        for name in NAMES:
            rig.operator.add(name, recurrence)
        rig.stop(rig.start({}))
        rig.skip_to(back)
        return rig

    return make


def around_checkpoints(rig, around):
    """Pass each commit that has records of runs to a function, which is to make it."""
    apply = rig.store.apply

    def watched(changes, read):
        if any(RUNS.table in each.add and PROGRESS.table in each.put for each in changes):
            return around(lambda: apply(changes, read))
        return apply(changes, read)

    rig.store.apply = watched


@pytest.mark.parametrize("is_applied", [True, False])
def test_a_commit_without_an_answer_stops_the_sending_and_repeats_nothing(rig_with, is_applied):
    rig, sent_before = rig_with(every("hour")), []

    def fail_at_first(commit):
        sent_before.append(len(rig.broker.sent))
        if len(sent_before) > 3:
            return commit()
        if is_applied:
            commit()
        raise StoreUnavailable("Connection reset")

    around_checkpoints(rig, fail_at_first)
    rig.start({})
    rig.run_until("10:00:30")
    assert max(sent_before[:4]) == PAGE
    assert [message.name for message in rig.broker.sent] == NAMES
    assert rig.signals.of("leadership_lost") == [{}]  # That of the beat before.


def test_threads_that_failed_to_start_leave_room_for_one_that_does(monkeypatch):
    offload, done = Threads().offload, Event()
    with monkeypatch.context() as patch:
        patch.setattr(threads.Thread, "start", Mock(side_effect=RuntimeError))
        for _ in range(threads.MOST_THREADS):
            with pytest.raises(RuntimeError):
                next(offload(iter([1])))
    next(job := offload(done.set() for _ in "1"), None)
    assert done.wait(PATIENCE)
    job.close()


def test_a_pause_holds_an_entry_that_has_yet_to_be_loaded(rig_with):
    rig = rig_with(every("hour"), back="10:00:01")
    rig.broker.after_each = lambda message: message.name == "e05" and rig.operator.pause("e08")
    rig.start({})
    assert [message.name for message in rig.broker.sent] == [n for n in NAMES if n != "e08"]


def test_a_page_that_fails_to_load_is_read_again(rig_with, monkeypatch):
    rig, load, pages = rig_with(every("hour")), Loader.load, count()

    def fail_once(*arguments):
        if next(pages) == 2:
            raise StoreUnavailable("Connection reset")
        return load(*arguments)

    monkeypatch.setattr(Loader, "load", fail_once)
    rig.start({})
    rig.run_until("10:00:30")
    assert [message.name for message in rig.broker.sent] == NAMES


@pytest.mark.parametrize("paused", [["e00", "e03", "e39"], NAMES[1:]])
def test_pauses_are_found_whether_few_or_many(rig_with, paused):
    rig = rig_with(every("hour"), back="09:40")
    for name in paused:
        rig.operator.pause(name)
    rig.stop(rig.start({}))
    rig.skip_to("10:00:01")
    rig.start({})
    assert [message.name for message in rig.broker.sent] == [n for n in NAMES if n not in paused]


def test_no_entry_is_passed_whose_new_place_is_still_being_written(rig_with):
    rig = rig_with(every("hour"), start="09:59:01", back="09:59:02")
    rig.operator.add(last := NAMES[-1], every("2 minutes"))
    rig.stop(rig.start({}))
    rig.skip_to("10:00:01")
    replica = rig.spawn({})
    while not rig.sent(last):
        replica.serve(rig.clock.now())
    rig.skip_to("10:02:01")
    rig.replicas.append(replica)
    rig.settle()
    assert rig.sent(last) == instants("10:00", "10:02")


def test_a_run_under_overlap_control_is_on_record_before_the_next_is_judged(rig_with, monkeypatch):
    monkeypatch.setattr(dispatcher, "BATCH", len(NAMES))
    rig = rig_with(every("hour", overlap="wait"), back="12:30")
    replica = rig.spawn({})
    for _ in range(100):
        replica.serve(rig.clock.now())
    sent = Counter(message.planned for message in rig.broker.sent)
    assert sent == {instant("10:00"): len(NAMES)}


def test_a_batch_that_an_outage_left_unsaved_is_on_record_before_the_next_is_judged(
    rig_with, monkeypatch
):
    monkeypatch.setattr(dispatcher, "BATCH", 2 * PAGE)
    rig = rig_with(every("hour"), back="09:59:50")
    rig.operator.add("a", every(10, overlap="skip"))
    rig.stop(rig.start({}))
    rig.skip_to("10:00")
    replica = rig.spawn({})
    while not rig.sent("a"):
        replica.serve(rig.clock.now())
    rig.broker.is_down = True
    replica.serve(rig.clock.now())
    rig.broker.is_down = False
    rig.skip_to("10:00:10")
    while replica.serve(rig.clock.now()) == 0:
        pass
    assert rig.sent("a") == instants("10:00")


def test_pauses_that_end_together_are_waited_out_at_the_edge_of_a_page(rig_with):
    rig = rig_with(every("hour"), back="10:00:01")
    for name in NAMES:
        rig.operator.pause(name, until=instant("10:05"))
    rig.start({})
    rig.run_until("10:04:45")  # They are loaded while still paused.
    rig.run_until("10:05:01")
    assert sorted(message.name for message in rig.broker.sent) == NAMES

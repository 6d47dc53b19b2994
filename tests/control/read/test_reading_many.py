"""With more entries than are ever all read, answers come from the indexes."""

from collections import Counter
from datetime import timedelta
from itertools import count

import pytest

from anchorbeat import at, cron, every
from anchorbeat.control.context import ControlContext
from anchorbeat.control.read import upcoming
from anchorbeat.store.drivers.base import Change, Table
from anchorbeat.triggers.instants import to_instant
from tests.control.world import World, moment

ZONES = ["UTC", "Asia/Kolkata", "America/New_York", "Europe/Paris", "Asia/Tokyo"]


def trigger(n):
    zone = ZONES[n % len(ZONES)]
    if n % 100 == 0:
        return every("5 minutes")
    if n % 10 == 1:
        return cron("H * * * *")
    if n % 3 == 0:
        return at(moment("10:01") + timedelta(seconds=37 * n))
    return cron(f"{n % 4 * 15} {n % 7} * * *", tz=zone)


@pytest.fixture(scope="module")
def stored_rows():
    world = World()
    world.schedule.add_many((f"e{n:04}", "t", trigger(n)) for n in range(4000))
    return {Table(name): dict(table.rows) for name, table in world.store._tables.items()}


@pytest.fixture
def many(world, stored_rows):
    world.store.apply([Change(put=stored_rows)], {})
    world.declare("code", every("7 minutes"))
    return world


@pytest.fixture
def decoded(monkeypatch):
    names, load = [], ControlContext.load
    monkeypatch.setattr(ControlContext, "load", lambda *a: names.append(a[1]) or load(*a))
    return names


def by_reading_all(monkeypatch, question):
    with monkeypatch.context() as patch:
        patch.setattr(upcoming, "_FEW", 10**6)
        patch.setattr(upcoming, "_MOST_READ", 10**6)
        return question()


def test_upcoming_is_right_through_edits_and_downtime(many, monkeypatch):
    schedule = many.schedule
    steps = [
        lambda: None,
        lambda: schedule.update("e0002", trigger=every("1 minute")),
        lambda: schedule.pause("e0100"),
        lambda: schedule.remove("e0200"),
        many.start,
        lambda: many.until("10:06"),
        many.stop,
        lambda: many.until("10:40"),
    ]
    for step in steps:
        step()
        assert schedule.upcoming(120) == by_reading_all(monkeypatch, lambda: schedule.upcoming(120))


def test_answers_decode_few_entries(many, decoded):
    many.start()
    schedule = many.schedule
    for question in (
        schedule.upcoming,
        schedule.counts,
        schedule.status,
        schedule.history,
        lambda: schedule.list(health="failing"),
        lambda: schedule.list(state="paused"),
        lambda: schedule.list(search="e399"),
        lambda: next(schedule.scan(limit=50)),
    ):
        decoded.clear()
        question()
        assert len(decoded) <= 150


def test_the_forecast_is_a_close_estimate_and_says_so(many, monkeypatch, decoded):
    estimate = many.schedule.forecast()
    assert len(decoded) < 2000
    exact = by_reading_all(monkeypatch, many.schedule.forecast)
    assert (estimate.is_estimate, exact.is_estimate) == (True, False)
    for guessed, true in zip(estimate.slots[1:-1], exact.slots[1:-1], strict=True):
        assert guessed.runs == pytest.approx(true.runs, rel=0.15)
    assert estimate.runs == pytest.approx(exact.runs, rel=0.05)


def test_the_forecast_is_exact_when_few_of_many_are_due(world):
    schedule = world.schedule
    schedule.add_many((f"e{n}", "t", at("2027-01-01")) for n in range(2500))
    schedule.add_many((f"hourly{n}", "t", every("1 hour")) for n in range(100))
    schedule.pause("hourly0")
    assert (schedule.forecast().runs, schedule.forecast().is_estimate) == (99 * 24, False)


def test_a_slot_lists_its_entries_including_those_that_also_run_earlier(many):
    schedule = many.schedule
    start, end = moment("15:00"), moment("15:15")
    tick = timedelta(microseconds=1)
    runs = schedule.upcoming(10_000, at=start - tick, until=end - tick)
    whole, part = schedule.slot(start, end, limit=1000), schedule.slot(start, end, limit=5)
    assert {run.name: run.runs for run in whole.runs} == Counter(run.name for run in runs)
    assert (whole.is_complete, part.is_complete, len(part.runs)) == (True, False, 5)


def test_the_parts_of_a_slot_together_hold_all_its_entries(many, monkeypatch):
    start, end = moment("15:00"), moment("15:15")
    whole = {run.name for run in many.schedule.slot(start, end, limit=1000).runs}
    monkeypatch.setattr(upcoming, "MOST_TRIED", 100)
    window, found = (to_instant(start), to_instant(end)), set()
    for skip in count(0, 100):
        part = upcoming.entries_between(many.schedule._context, *window, 100, skip)
        found |= {run.name for run in part.runs}
        if part.is_complete:
            break
    assert (found, skip > 0) == (whole, True)

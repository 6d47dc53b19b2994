from dataclasses import replace

from anchorbeat.model.flight import HELD, QUEUED, Flight
from anchorbeat.triggers.instants import DAY

NOW = 1000 * DAY


def test_a_flight_is_busy_until_its_last_step_closes():
    flight = Flight.taken("run", NOW, [0, 1], NOW).held(0, "worker", NOW).closed([0], NOW)
    assert flight.is_busy(NOW + QUEUED - 1) and not flight.is_busy(NOW + QUEUED)
    flight = flight.held(1, "worker", NOW)
    assert flight.is_busy(NOW + HELD - 1) and not flight.is_busy(NOW + HELD)
    assert not flight.closed([1], NOW).is_busy(NOW)
    assert Flight.load(flight.dump()) == flight


def test_only_a_run_that_reached_the_broker_and_no_worker_is_stranded():
    taken = Flight.taken("run", NOW, [0], NOW)
    published = replace(taken, published=True)
    assert published.is_stranded(NOW + HELD)
    assert not published.is_stranded(NOW)
    assert not taken.is_stranded(NOW + DAY)
    assert not published.held(0, "worker", NOW).is_stranded(NOW + DAY)


def test_a_flight_stamped_by_a_clock_far_ahead_has_lapsed():
    assert not Flight.taken("run", NOW, [0], NOW + 365 * DAY).is_busy(NOW)


def test_a_worker_starts_no_run_beside_or_behind_another():
    running = Flight.taken("first", NOW, [0], NOW).held(0, "worker", NOW)
    assert running.verdict("first", NOW, NOW, may_skip=True) == "start"
    assert running.verdict("second", NOW, NOW, may_skip=True) == "overlap"
    assert running.verdict("second", NOW, NOW, may_skip=False) == "wait"
    ended = running.closed([0], NOW + 10)
    assert ended.verdict("second", NOW + 5, NOW + 20, may_skip=True) == "overlap"
    assert ended.verdict("second", NOW + 15, NOW + 20, may_skip=True) == "start"

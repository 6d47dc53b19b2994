from datetime import UTC, timedelta
from random import Random

import pytest

from anchorbeat import at, every
from anchorbeat.declare import make_entry
from anchorbeat.model import catch_up
from anchorbeat.model.entry import Entry, Policy
from anchorbeat.model.pause import Pause
from anchorbeat.triggers.instants import DAY, MINUTE, SECOND
from tests.beat.rig import instant, instants
from tests.fast import sampled

HOURLY = every("hour").rule.bind("job", UTC)


def skipped(now, pauses=(), **policy):
    entry = Entry("job", HOURLY, "task", (), {}, {}, Policy(**policy))
    found = catch_up.skips(entry, instant("08:00"), instant(now), pauses)
    return [(outcome.kind, outcome.first, outcome.last) for outcome in found]


@pytest.mark.parametrize(
    ("now", "policy", "expected"),
    [
        ("12:30", {}, None),
        ("12:30", {"catch_up_limit": 4}, None),
        ("12:30", {"catch_up_limit": 1}, ("limit", "11:00")),
        ("12:00:30", {"catch_up_limit": 1}, ("limit", "10:00")),
        ("12:30", {"catch_up": "latest"}, ("missed", "11:00")),
        ("12:00:30", {"catch_up": "latest"}, ("missed", "11:00")),
        ("12:30", {"catch_up": "latest", "starting_deadline": 10 * MINUTE}, ("missed", "12:00")),
        ("12:01:00", {"catch_up": "none"}, ("missed", "11:00")),
        ("12:01:00.000001", {"catch_up": "none"}, ("missed", "12:00")),
        ("12:30", {"catch_up": "none", "grace": DAY}, None),
        ("12:30", {"overlap": "skip"}, ("overlap", "11:00")),
    ],
)
def test_what_each_policy_skips(now, policy, expected):
    stretches = [(expected[0], *instants("09:00", expected[1]))] if expected else []
    assert skipped(now, **policy) == stretches


def test_a_pause_comes_before_the_policy():
    pause = Pause(instant("08:30"), until=instant("10:30"))
    assert skipped("12:30", (pause,), catch_up="latest") == [
        ("paused", *instants("09:00", "10:00")),
        ("missed", *instants("11:00", "11:00")),
    ]


def test_a_one_off_is_sent_however_late_unless_it_says_otherwise():
    for policy, skips in (("all", 0), ("latest", 0), ("none", 1)):
        entry = make_entry("job", "task", at("2026-03-02 09:00", catch_up=policy), UTC)
        assert len(catch_up.skips(entry, 0, instant("2030-01-01"))) == skips


def test_the_limit_agrees_with_listing_the_runs():
    rng = Random(1)
    for _ in sampled(range(200)):
        limit, period = rng.randint(1, 30), rng.randint(1, 90)
        recurrence = every(period, catch_up_limit=limit, jitter=rng.choice([0, 20, 500]))
        entry, after = make_entry("job", "task", recurrence, UTC), instant("08:00")
        now = after + rng.randint(0, 3000 * SECOND)
        missed, planned = [], entry.trigger.after(after)
        while entry.due(planned) < now - MINUTE:
            missed.append(planned)
            planned = entry.trigger.after(planned)
        excess = missed[:-limit]
        expected = [(excess[0], excess[-1], len(excess))] if excess else []
        assert [o[2:5] for o in catch_up.skips(entry, after, now)] == expected


def test_billions_of_missed_runs_are_counted_without_being_listed():
    entry, now = make_entry("job", "task", every(1), UTC), instant("2126-03-02")
    [outcome] = catch_up.skips(entry, instant("00:00"), now)
    assert outcome.last == now - 1061 * SECOND
    assert outcome.runs == (outcome.last - instant("00:00")) // SECOND


def test_the_limit_does_not_make_an_own_trigger_count_its_missed_runs_many_times():
    class Minutely:
        calls = 0

        def next_after(self, moment):
            self.calls += 1
            return moment.replace(second=0, microsecond=0) + timedelta(minutes=1)

    own, start = Minutely(), instant("08:00")
    entry = make_entry("job", "task", every(own, catch_up_limit=10), UTC)
    [skip] = catch_up.skips(entry, start, start + 2000 * MINUTE + 30 * SECOND)
    assert (skip.kind, skip.runs, skip.last) == ("limit", 1989, start + 1989 * MINUTE)
    assert own.calls < 4 * 2000

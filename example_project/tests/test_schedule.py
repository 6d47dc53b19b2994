"""The shop's schedule, tested with no server and no sleeping."""

from anchorbeat import Schedule
from anchorbeat.testing import Timeline, call_task
from shop import books, signup, tasks
from shop.celery import app


def timeline(start):
    beat = Timeline(app, start)
    beat.schedule.pause("import-payments")  # It would send 43,200 runs a day.
    return beat


def test_the_entries_have_no_mistakes():
    assert Schedule(app).check() == []


def test_months_that_end_while_beat_is_down_are_each_billed_for_their_own_period():
    beat = timeline("2026-01-15")
    beat.down_until("2026-03-05")
    beat.run_for("1 minute")
    bills = [run for run in beat.runs("close-month") if run.key == "bakery"]
    assert [f"{run.previous_at:%d %b} to {run.scheduled_at:%d %b}" for run in bills] == [
        "31 Dec to 30 Jan",
        "30 Jan to 27 Feb",
    ]
    assert call_task(tasks.bill, bills[1]) == books.ORDER_VALUE * 28 * 24 * 3


def test_each_tenant_gets_its_digest_at_nine_in_its_own_zone():
    beat = timeline("2026-03-07")
    for tenant, zone in books.TENANTS.items():
        signup.sign_up(beat.schedule, tenant, zone, beat.now)
    beat.run_for("2 days")
    assert [run.scheduled_at.isoformat() for run in beat.runs("digest:bookshop")] == [
        "2026-03-07T09:00:00-05:00",
        "2026-03-08T09:00:00-04:00",
    ]
    assert [run.scheduled_at.hour for run in beat.runs("digest:teahouse")] == [9, 9]


def test_only_a_tenant_who_has_not_subscribed_is_reminded_of_the_trial():
    beat = timeline("2026-03-01")
    for tenant in ("bakery", "bookshop"):
        signup.sign_up(beat.schedule, tenant, "Europe/Paris", beat.now)
    signup.subscribe(beat.schedule, "bakery")
    beat.down_for("31 days")
    reminders = [run for run in beat.run_for("1 day") if run.name.startswith("trial:")]
    assert [run.args for run in reminders] == [("bookshop",)]
    assert beat.schedule.get("trial:bookshop") is None

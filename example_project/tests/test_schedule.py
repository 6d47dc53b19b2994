"""The shop's schedule, tested with no server and no sleeping."""

from anchorbeat import Schedule
from anchorbeat.testing import Timeline, call_task
from shop import books, signup, tasks
from shop.celery import app


def timeline(start, *, paused=("remind-unpaid", "sync-orders")):
    """Frequent entries are paused, so that months pass quickly. One has 43,200 runs a day."""
    beat = Timeline(app, start)
    for name in ("import-payments", *paused):
        beat.schedule.pause(name)
    beat.fail("fetch-rates")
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


def test_every_order_is_synced_once_whatever_fails_or_is_missed():
    beat = timeline("2026-01-01 01:30", paused=())
    beat.fail("sync-orders", when=lambda run: run.scheduled_at.hour in (4, 5))
    beat.run_until("2026-01-01 08:30")
    beat.down_until("2026-01-01 12:30")
    beat.run_until("2026-01-01 13:00")
    done = [run for run in beat.runs("sync-orders") if run.scheduled_at.hour not in (4, 5)]
    assert [run.scheduled_at.hour for run in done] == [2, 3, 6, 7, 8, 12, 13]
    synced = sum(call_task(tasks.sync_orders, run) for run in done)
    assert synced == books.orders_between(books.OPENED, beat.now)


def test_a_sync_that_keeps_failing_calls_for_help_at_its_deadline(caplog):
    beat = timeline("2026-03-02 08:30", paused=())
    beat.fail("sync-orders", times=2)
    beat.run_until("2026-03-02 10:29")
    assert beat.schedule.get("sync-orders").health == "failing"
    beat.run_until("2026-03-02 10:30")
    assert beat.schedule.get("sync-orders").health == "overdue"
    assert "sync-orders has not succeeded for 2026-03-02 09:00" in caplog.text
    beat.run_until("2026-03-02 11:00")
    assert beat.schedule.get("sync-orders").health == "ok"


def test_an_entry_that_fails_three_times_is_paused():
    beat = timeline("2026-03-02")
    beat.run_for("1 hour")
    entry = beat.schedule.get("fetch-rates")
    assert (entry.state, entry.health, entry.failures) == ("paused", "failing", 3)
    assert len(beat.runs("fetch-rates")) == 3


def test_a_month_that_one_tenant_was_not_billed_for_is_found_and_repaired():
    beat = timeline("2026-01-30")
    beat.fail("close-month", when=lambda run: run.key == "teahouse", times=1)
    beat.run_until("2026-02-27")
    [gap] = beat.schedule.gaps("close-month")
    assert (gap.key, f"{gap.first:%d %b}", gap.reason) == ("teahouse", "30 Jan", "failed")
    beat.schedule.repair("close-month")
    assert [run.key for run in beat.runs("close-month")[6:]] == ["teahouse"]
    assert not beat.schedule.gaps("close-month")

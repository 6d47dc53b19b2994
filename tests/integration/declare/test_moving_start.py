from datetime import UTC, datetime, timedelta

import pytest

from anchorbeat import InvalidSchedule, cron, every
from anchorbeat.integration.declare import declaration_problems, declared_entries


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "America/New_York"])
@pytest.mark.parametrize("length", ["24 hours", "1 week"])
@pytest.mark.parametrize(
    "read_clock",
    [datetime.now, lambda: datetime.now(UTC), lambda: datetime.now(UTC) + timedelta(hours=1)],
)
def test_a_long_interval_that_starts_anew_in_each_process_is_refused(
    new_app, zone, length, read_clock
):
    app = new_app(timezone=zone)
    schedule = every(length, start=read_clock().replace(microsecond=999_999) - timedelta(seconds=1))
    app.conf.beat_schedule = {"report": {"task": "t", "schedule": schedule}}
    with pytest.raises(InvalidSchedule, match=r"'report'.*read from the clock"):
        declared_entries(app)
    assert len(declaration_problems(app)) == 1


def test_a_start_that_puts_nothing_off_is_accepted(new_app):
    schedules = {
        "typed": every("24 hours", start="2090-01-31 09:00"),
        "from a database": every("24 hours", start=datetime.now(UTC) - timedelta(days=1)),
        "short": every(10, start=datetime.now()),
        "only a bound": cron("0 9 * * *", start=datetime.now()),
    }
    items = {name: {"task": "t", "schedule": value} for name, value in schedules.items()}
    assert list(declared_entries(new_app(beat_schedule=items))) == list(schedules)

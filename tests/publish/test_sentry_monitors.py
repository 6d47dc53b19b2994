"""A Sentry monitor expects the runs that its entry has, or there is no monitor."""

from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from celery import Celery
from cronsim import CronSim
from sentry_sdk.integrations.celery.beat import _get_monitor_config

from anchorbeat.publish.stock_hook import _as_celerys
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.instants import to_instant

APP = Celery(set_as_current=False)
APP.conf.timezone = "America/New_York"
# Europe's clocks go forward a few days after the first, and back a day after the second.
STARTS = [datetime(2027, 3, 25, tzinfo=UTC), datetime(2027, 10, 30, tzinfo=UTC)]


def monitored(rule):
    trigger = rule_from_json({"tz": "Europe/Paris", **rule}).bind("job", APP.timezone)
    return trigger, _get_monitor_config(_as_celerys(trigger, APP), APP, "job")


@pytest.mark.parametrize(
    "rule",
    [
        {"every": "1 day"},
        {"every": "1 day", "start": "02:30"},
        {"every": "1 week", "start": "2026-01-04T09:15:00+09:00"},
        {"cron": "0 9 * * *", "tz": "+02:00"},
        {"cron": "0 9 * * *", "tz": "-11:00"},
        {"cron": "*/20 22-3 ? * FRI-MONDAY"},
        {"cron": "5/15 H * * *"},
        {"cron": "0 9 1-7 * SAT"},
        {"cron": "0 9 */2 * SAT"},
        {"cron": "0 9 1-31 * SAT"},
        {"cron": "0 9 15,L * *"},
        {"cron": "0 9 LW * *"},
        {"cron": "0 9 * * SAT#1,L5"},
        {"crontab": "0 9 * * 6"},
        {"crontab": "* 2 * * *"},
        {"crontab": "0,30 * * * *"},
    ],
    ids=str,
)
def test_a_cron_monitor_expects_the_same_runs(rule):
    trigger, config = monitored(rule)
    assert config["schedule"]["type"] == "crontab"
    for start in STARTS:
        instant, local = to_instant(start), start.astimezone(ZoneInfo(config["timezone"]))
        for expected in islice(CronSim(config["schedule"]["value"], local), 150):
            assert (instant := trigger.after(instant)) == to_instant(expected), expected


@pytest.mark.parametrize(
    ("rule", "length"),
    [
        ({"every": "24 hours"}, timedelta(days=1)),
        ({"every": "90 minutes"}, timedelta(minutes=90)),
        ({"every": "3 days", "tz": "+05:30"}, timedelta(days=3)),
    ],
)
def test_an_interval_monitor_counts_elapsed_time(rule, length):
    _, config = monitored(rule)
    schedule = config["schedule"]
    assert timedelta(**{f"{schedule['unit']}s": schedule["value"]}) == length
    assert config["timezone"] == "UTC"


@pytest.mark.parametrize(
    "rule",
    [
        {"crontab": "0 9 1-7 * 6"},
        {"cron": "0 9 * * *", "tz": "+05:30"},
        {"cron": "0 9 L-2 * *"},
        {"cron": "0 9 15W * *"},
        {"cron": "0 9 * * *", "until": "2030-01-01"},
        {"every": "3 days"},
        {"every": "1 month"},
        {"every": "weekday at 9am"},
    ],
    ids=str,
)
def test_there_is_no_monitor_for_what_sentry_cannot_express(rule):
    assert monitored(rule)[1] == {}

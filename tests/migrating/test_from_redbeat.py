"""`schedule import --from redbeat`, on what RedBeat itself has written."""

import json
from datetime import UTC, datetime, timedelta, timezone
from itertools import islice

import pytest
import redis
from celery.bin.base import CLIContext
from celery.schedules import crontab, schedule
from click.testing import CliRunner
from dateutil.rrule import FR, MO
from redbeat import RedBeatScheduler, RedBeatSchedulerEntry
from redbeat.schedules import rrule

from anchorbeat import Schedule, plugin
from anchorbeat.errors import AnchorbeatError
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.instants import to_datetime, to_instant
from tests.servers import Redis

SOURCE = """
@app.task(name="work", bind=True)
def work(self, what=None):
    note("work", given=what, queue=self.request.delivery_info["routing_key"])
"""
IN_CODE = {name: {"task": "work", "schedule": 10**7} for name in ("static", "static-off")}
NOW = datetime.now(UTC).replace(microsecond=0)
HOUR = timedelta(hours=1)


@pytest.fixture
def app(project, redis_url):
    settings = {"redbeat_redis_url": redis_url, "redbeat_key_prefix": "shop:"}
    settings["redbeat_redis_options"] = {}
    project.write(SOURCE, beat_schedule=IN_CODE, timezone="Asia/Tokyo", **settings)
    return project.app()


def save(app, name, when, **fields):
    return RedBeatSchedulerEntry(name, "work", when, app=app, **fields).save()


def contents(url):
    with redis.Redis.from_url(url) as client:
        return {key: client.dump(key) for key in client.scan_iter()}


def test_entries_move_in_and_redbeats_data_stays_as_it_was(project, app, redis_url, schedule_json):
    app.conf.beat_schedule = {**IN_CODE, "dropped": {"task": "work", "schedule": 60}}
    RedBeatScheduler(app)
    disabled = RedBeatSchedulerEntry.from_key("shop:static-off", app)
    disabled.enabled = False
    disabled.save()
    options = {"queue": "slow", "priority": 3, "expires": 60, "headers": {"team": "ops"}}
    save(app, "interval", schedule(7200), kwargs={"what": NOW}, options=options).reschedule(NOW)
    save(app, "crontab", crontab(0, 22, "sat", "1-7"), enabled=False)
    save(
        app,
        "overdue",
        rrule("DAILY", NOW - HOUR, count=1),
        args=[7],
        options={"queue": "slow"},
        last_run_at=NOW - 2 * HOUR,
    )
    next(save(app, "done", rrule("DAILY", NOW - HOUR, count=1), last_run_at=NOW - 2 * HOUR))
    save(app, "ended", rrule("DAILY", NOW - 50 * HOUR, until=NOW - HOUR))
    save(app, "easter", rrule("YEARLY", NOW, byeaster=0))
    save(app, "misfit", schedule(60), args=[1, 2, 3])
    app.redbeat_redis.hset(save(app, "garbled", schedule(60)).key, "definition", "{")
    before, ours = contents(redis_url), Schedule(project.app())

    tried = schedule_json("import", "--from", "redbeat", "--dry-run")
    assert not ours.export().entries
    assert not ours.export().pauses
    assert schedule_json("import", "--from", "redbeat") == tried
    assert (tried["added"], tried["paused"]) == (3, 2)
    left_out = {text.split("'")[1]: text for text in tried["warnings"] if "is left out" in text}
    reasons = {
        "done": "no run left",
        "dropped": "beat_schedule",
        "easter": "BYEASTER",
        "ended": "no run left",
        "garbled": "JSONDecodeError",
        "misfit": "arguments do not fit",
    }
    assert left_out.keys() == reasons.keys()
    assert all(reason in left_out[name] for name, reason in reasons.items())
    assert tried["warnings"][-2].endswith("sent at once: 'overdue'")
    assert "'static', 'static-off'" in tried["warnings"][-1]

    document = ours.export()
    rows = {row["name"]: row for row in document.entries}
    assert {pause["name"] for pause in document.pauses} == {"crontab", "static-off"}
    assert rows["crontab"]["trigger"] == {"crontab": "0 22 1-7 * 6"}
    assert rows["crontab"]["catch_up"] == rows["interval"]["catch_up"] == "latest"
    assert (rows["interval"]["options"], rows["interval"]["kwargs"]) == (options, {"what": NOW})
    assert ours.upcoming(1, prefix="interval")[0].planned == NOW + 2 * HOUR

    again = schedule_json("import", "--from", "redbeat")
    assert (again["added"], again["updated"], again["unchanged"]) == (0, 0, 3)

    project.worker("-Qslow,celery")
    project.beat()
    [run] = project.wait_for_notes("work")
    assert (run["entry"], run["given"], run["queue"]) == ("overdue", 7, "slow")
    assert contents(redis_url) == before


@pytest.mark.parametrize(
    ("frequency", "parts"),
    [
        ("WEEKLY", {"interval": 2, "byweekday": [MO, FR], "wkst": 6}),
        ("MONTHLY", {"byweekday": [0, 1, 2, 3, 4], "bysetpos": -1, "byhour": 18}),
        ("MONTHLY", {"count": 5}),
        ("HOURLY", {"interval": 5, "until": NOW + 60 * HOUR}),
        ("YEARLY", {"bymonth": [2, 8], "bymonthday": -1}),
    ],
)
def test_an_rrule_keeps_its_runs(app, frequency, parts):
    start = NOW.astimezone(timezone(timedelta(hours=5, minutes=30))) + HOUR
    key = save(app, "rule", rrule(frequency, start, **parts)).key
    theirs = list(islice(RedBeatSchedulerEntry.from_key(key, app).schedule.rrule, 30))
    [row] = Schedule(app).export_from("redbeat").entries
    trigger, instant, ours = rule_from_json(row["trigger"]).bind("", UTC), to_instant(NOW), []
    while len(ours) < 30 and (instant := trigger.after(instant)):
        ours.append(to_datetime(instant))
    assert ours == theirs


def test_a_url_names_another_server_and_its_password_is_never_shown(project, app):
    with Redis(password="s3cret") as server:
        elsewhere = project.app()
        elsewhere.conf.redbeat_redis_url = server.url
        [warning] = Schedule(app).export_from("redbeat", url=server.url).left_out
        assert "no entries" in warning
        assert "'shop:'" in warning
        assert "s3cret" not in warning
        save(elsewhere, "far", schedule(60))
        result = project.run("schedule", "import", "--from=redbeat", "--url", server.url, "--json")
        assert json.loads(result.stdout)["added"] == 1
        for url, remedy in [
            (server.url.replace("s3cret", "s3cret-not"), "Cannot read"),
            (server.url.replace("redis:", "amqp:"), "redbeat_redis_url"),
        ]:
            with pytest.raises(AnchorbeatError, match=remedy) as refusal:
                Schedule(app).export_from("redbeat", url=url)
            assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("arguments", [[], ["-", "--from=redbeat"], ["-", "--url=redis://"]])
def test_import_takes_one_source(app, arguments):
    context = CLIContext(app, no_color=True, workdir=None)
    result = CliRunner().invoke(plugin.schedule, ["import", *arguments], obj=context)
    assert result.exit_code == 2
    assert "either a FILE or --from" in result.output


def test_a_one_off_that_redbeat_has_sent_since_an_earlier_import_is_pointed_out(app):
    ours = Schedule(app)
    entry = save(app, "once", rrule("DAILY", NOW - HOUR, count=1), last_run_at=NOW - 2 * HOUR)
    assert ours.import_(ours.export_from("redbeat")).added == 1
    next(entry)
    [warning] = ours.export_from("redbeat").left_out
    assert warning.endswith("remove it, or it will still run")


def test_an_overdue_entry_is_owed_from_its_last_run(app):
    save(app, "daily", schedule(24 * HOUR), last_run_at=NOW - 25 * HOUR)
    document = Schedule(app).export_from("redbeat")
    assert datetime.fromisoformat(document.entries[0]["owed_after"]) == NOW - 25 * HOUR
    assert document.left_out[0].endswith("sent at once: 'daily'")

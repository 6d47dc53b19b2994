import json
from datetime import date
from decimal import Decimal

import pytest
from celery import chord
from celery.schedules import crontab

from anchorbeat import InvalidSchedule, Schedule, at, cron, every
from anchorbeat.model.records import CHANGES
from tests.control.world import World, moment, new_app

NAMES = [
    "Digest",
    "digest",
    "digest ",
    "é",
    "e\N{COMBINING ACUTE ACCENT}",
    "a\0b",
    "%_\\",
    "😀" * 500,
]


def fill(schedule, report):
    nine = cron("0 9 * * *", tz="Asia/Kolkata", jitter="90s", overlap="skip", schedule="mail")
    schedule.add_many((name, report.s(name), nine) for name in NAMES)
    schedule.add("typed", report.s(Decimal("1.5"), day=date(2030, 1, 1)), crontab(minute=5))
    schedule.add("canvas", chord([report.s(1)], report.s()).set(queue="q"), every("2 weeks"))
    schedule.add("once", report, at("2090-01-01", grace=0.5))
    schedule.pause("digest", "bounces")


@pytest.mark.parametrize(
    ("source", "target"), [("redis_url", "postgres_url"), ("mariadb_url", "sqlite")]
)
def test_any_name_crosses_between_real_stores(request, tmp_path, source, target):
    def open_schedule(kind):
        url = f"sqlite:///{tmp_path}/s.db" if kind == "sqlite" else request.getfixturevalue(kind)
        schedule = Schedule(new_app(anchorbeat_store_url=url))
        request.addfinalizer(schedule.close)
        return schedule

    old, new = open_schedule(source), open_schedule(target)
    fill(old, new_app().tasks["shop.report"])
    text = old.export().dumps()
    result = new.import_(text)
    assert (result.added, result.paused) == (len(NAMES) + 3, 1)
    assert new.export().dumps() == text
    assert new.list(at="2030-01-01") == old.list(at="2030-01-01")
    assert [entry.name for entry in new.list(prefix="dig")] == ["digest", "digest "]
    assert [new.get(name).args for name in NAMES] == [(name,) for name in NAMES]


def test_importing_ones_own_export_changes_nothing(world):
    fill(world.schedule, world.report)
    before = world.store.tail(CHANGES, 0, 0).head
    text = "\N{BYTE ORDER MARK}" + world.schedule.export().dumps().replace("\n", "\r\n")
    for source in (text, text.encode(), text[1:].encode("utf-16")):
        assert world.schedule.import_(source).unchanged == len(NAMES) + 3
    assert world.store.tail(CHANGES, 0, 0).head == before


def test_imported_entries_start_now_but_an_owed_one_off_stays_owed(world):
    world.declare("code", every("1 hour"))
    world.schedule.add("hourly", "shop.report", every("1 hour"))
    world.schedule.add("once", "shop.report", at(moment("11:00")))
    world.schedule.pause("code", "incident")
    other = World()
    other.declare("code", every("1 hour"))
    other.until("12:30")
    assert other.schedule.import_(world.schedule.export(), dry_run=True).added == 2
    assert other.schedule.counts().stored == other.schedule.counts().paused == 0
    assert other.schedule.import_(world.schedule.export()).warnings == ()
    other.start()
    other.until("13:30")
    assert [other.sent(name) for name in ("hourly", "once", "code")] == [["13:00"], ["11:00"], []]


def test_another_zone_and_a_pause_of_nothing_are_pointed_out(world):
    world.declare("code", every(60))
    world.schedule.pause("code")
    world.schedule.add("a", "shop.report", cron("0 9 * * *"))
    other = World()
    other.app.conf.timezone = "Asia/Tokyo"
    zone, pause = other.schedule.import_(world.schedule.export()).warnings
    assert "this one is in Asia/Tokyo" in zone
    assert "No entry is named 'code'" in pause


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"task": None}, 'it has no "task"'),
        ({"trigger": "hourly"}, ""),
        ({"trigger": {"what": 1}}, ""),
        ({"args": "42"}, "not a list"),
        ({"args": [float("inf")]}, "inf in args"),
        ({"args": [{"__type__": "decimal", "__value__": "x"}]}, "Celery reserves"),
        ({"canvas": "another.task"}, "use a dict"),
        ({"overlap": "maybe"}, "'maybe' is not valid"),
        ({"catchup": "all"}, "did you mean 'catch_up'"),
        ({"when": "os.system"}, "not valid"),
        ({"canvas": {"task": "celery.chain", "kwargs": {"tasks": [7]}}}, ""),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_imported(world, change, cause):
    world.schedule.add_many((name, "t", every(60)) for name in "ab")
    world.schedule.pause("a")
    data = json.loads(world.schedule.export().dumps())
    data["entries"][1] |= change
    other = World()
    with pytest.raises(InvalidSchedule, match=rf"""Row 2 of "entries" \('b'\): .*{cause}"""):
        other.schedule.import_(json.dumps(data))
    assert other.store.tail(CHANGES, 0, 0).head == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{\n"anchorbeat": 1,\n}', "line [23]"),
        (b"\x80\x04", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "not an export"),
        (b'{"anchorbeat": 1, "entries": {}}', "use a list"),
        (b'{"anchorbeat": 1, "entrys": []}', "did you mean 'entries'"),
        (b'{"anchorbeat": 1, "pauses": [], "pauses": []}', "'pauses' is given twice"),
        (b'{"anchorbeat": 1, "pauses": ["a"]}', 'Row 1 of "pauses"'),
        (b'{"anchorbeat": 1, "pauses": [{"name": "a"}, {"name": "a"}]}', "Row 2 .* row 1 has"),
        (b'{"anchorbeat": 2.0}', '"anchorbeat" is 2.0'),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused(world, text, cause):
    with pytest.raises(InvalidSchedule, match=cause):
        world.schedule.import_(text)

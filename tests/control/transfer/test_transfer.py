import json
import tracemalloc
from datetime import date
from decimal import Decimal

import pytest
from celery import chord
from celery.schedules import crontab

from anchorbeat import InvalidSchedule, Schedule, at, cron, every
from anchorbeat.control.transfer import document
from anchorbeat.control.transfer.document import Document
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
    before = world.rows()
    text = "\N{BYTE ORDER MARK}" + world.schedule.export().dumps().replace("\n", "\r\n")
    for source in (text, text.encode(), text[1:].encode("utf-16")):
        assert world.schedule.import_(source).unchanged == len(NAMES) + 3
    assert world.rows() == before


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
    assert other.rows() == {}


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


def test_deadline_keeps_its_meaning_in_a_released_export(world):
    row = {"name": "a", "task": "t", "trigger": {"every": "1 hour"}, "deadline": 30}
    for version, word in ((1, "starting_deadline"), (2, "deadline")):
        world.schedule.import_(json.dumps({"entries": [row], "anchorbeat": version}))
        [exported] = world.schedule.export().entries
        assert exported.keys() - {"name", "task", "trigger"} == {word}
        assert world.schedule.import_(world.schedule.export().dumps()).unchanged == 1


def test_the_new_keywords_and_the_end_of_a_pause_are_carried_over(world):
    trigger = every(60, deadline=90, pause_after=3, overlap="replace", renamed_from="x")
    world.schedule.add("a", "t", trigger)
    world.schedule.pause("a", until="2026-03-02 12:00")
    other = World()
    other.schedule.import_(world.schedule.export().dumps())
    assert other.schedule.add("a", "t", trigger) == "unchanged"
    assert other.schedule.get("a").pause.until == moment("12:00")


def test_a_one_off_that_has_been_sent_is_not_exported(world):
    world.schedule.add("a", "t", at(moment("10:00")))
    world.start()
    assert world.sent("a") and not world.schedule.export().entries


def test_a_large_file_is_never_held_and_its_last_row_can_stop_it(world, tmp_path, monkeypatch):
    monkeypatch.setattr("anchorbeat.control.edit.edits.BYTES_AT_ONCE", 100_000)
    row = {"task": "t", "trigger": {"every": "1 hour"}, "args": ["\N{EURO SIGN}" * 1000]}
    rows = [{"name": f"n{n}", **row} for n in range(1000)]
    file = tmp_path / "large.json"
    file.write_text(Document([*rows, rows[0]]).dumps())
    tracemalloc.start()
    try:
        with file.open("rb") as opened, pytest.raises(InvalidSchedule, match=r"Row 1001 .* row 1"):
            world.schedule.import_(opened)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < file.stat().st_size / 3
    assert world.rows() == {}


@pytest.mark.parametrize("chunk", [4, 7, 101])
def test_a_file_may_be_cut_into_parts_anywhere(world, monkeypatch, chunk):
    fill(world.schedule, world.report)
    monkeypatch.setattr(document, "_CHUNK", chunk)
    text, other = world.schedule.export().dumps(), World()
    other.schedule.import_(json.dumps(json.loads(text), ensure_ascii=False, indent=1))
    assert "\n".join(other.schedule.export_lines()) + "\n" == text


def test_text_that_is_not_valid_unicode_survives_an_export(world):
    world.schedule.add("a", "t", every(60, args=["\ud800", "caf\udce9"]))
    other = World()
    other.schedule.import_(world.schedule.export().dumps())
    assert other.schedule.get("a").args == ("\ud800", "caf\udce9")


def test_the_format_may_come_after_more_rows_than_one_value_may_hold(world, monkeypatch):
    monkeypatch.setattr(document, "_CHUNK", 100)
    monkeypatch.setattr(document, "_LARGEST_VALUE", 1000)
    rows = [{"name": f"n{n}", "task": "t", "trigger": {"every": "1 hour"}} for n in range(100)]
    assert world.schedule.import_(json.dumps({"entries": rows, "anchorbeat": 2})).added == 100


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_has_written_is_read(world, encoding):
    world.schedule.add("caf\N{LATIN SMALL LETTER E WITH ACUTE}", "t", every(60))
    text, other = world.schedule.export().dumps(), World()
    other.schedule.import_(json.dumps(json.loads(text), ensure_ascii=False).encode(encoding))
    assert other.schedule.export().dumps() == text

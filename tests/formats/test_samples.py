"""Today's code opens every format that has been released, and leaves a later one alone."""

import logging
from pathlib import Path

import pytest

from anchorbeat.errors import NewerFormat
from anchorbeat.integration.runtime import Runtime
from anchorbeat.model.records import FORMAT, META
from anchorbeat.repository.claims import claim
from anchorbeat.stores import Change
from tests.engine.rig import repository_of
from tests.formats.dumps import FILES, dump, load
from tests.formats.story import ODD_NAME, Shop, stored_entries

pytestmark = [
    pytest.mark.parametrize("kind", FILES),
    pytest.mark.parametrize("version", range(1, FORMAT + 1)),
]


@pytest.fixture
def url(kind, version, request, tmp_path):
    is_file = kind == "sqlite"
    url = f"sqlite:///{tmp_path}/state.db" if is_file else request.getfixturevalue(f"{kind}_url")
    load(kind, url, (Path(__file__).with_name(str(version)) / FILES[kind]).read_text("utf-8"))
    return url


@pytest.fixture
def shop(url):
    return Shop(url, "11:58")


def history(shop, name):
    return [(each.kind, f"{each.first:%H:%M}") for each in shop.schedule.history(name)][::-1]


def test_the_entries_pause_history_and_claim_are_all_there(shop):
    entries = stored_entries(shop.app)
    names = [each.name for each in shop.schedule.list()]
    assert names == sorted(["stuck", "tick", *(name for name, _, _ in entries)])
    assert shop.schedule.add_many(entries) == {"unchanged": len(entries)}
    assert shop.schedule.get("paused").pause.note == "for the audit"
    assert history(shop, "tick") == [("sent", f"10:{tens}0") for tens in "1234"]
    assert ("paused", "10:30") in history(shop, "paused")
    task_id = shop.schedule.history("tick")[0].task_id
    assert not claim(repository_of(shop.store), task_id, "a copy", 60)
    assert claim(repository_of(shop.store), task_id, "the first sending", 60)


def test_beat_goes_on_from_where_the_sample_ends(shop, caplog):
    shop.run_until("12:01")
    assert shop.sent() == {
        "tick": ["10:50", "11:00", "11:10", "11:20", "11:30", "11:40", "11:50", "12:00"],
        "stuck": ["10:40", "11:00", "11:20", "11:40", "12:00"],
        "elapsed": ["11:15"],
        "monthly": ["11:00"],
        "phrase": ["11:05"],
        "rrule": ["11:10"],
        "cron": ["11:15"],
        "hashed": ["11:33"],
        "crontab": ["11:20"],
        "once": ["11:25"],
        "policy": ["11:30", "12:00"],
        "canvas": ["11:35"],
        ODD_NAME: ["11:40"],
    }
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_a_newer_format_is_refused_and_left_untouched(shop, kind, url, request):
    server = None if kind == "sqlite" else request.getfixturevalue(f"{kind}_server")
    shop.store.commit(Change(put={META: {"format": str(FORMAT + 1)}}))
    before = dump(kind, url, server)
    for attempt in [
        lambda: Runtime(shop.app),
        lambda: shop.replica.run_once(lambda seconds: None),
        lambda: shop.schedule.add(*stored_entries(shop.app)[0]),
        lambda: shop.schedule.remove("once"),
        lambda: shop.schedule.resume("paused"),
        shop.schedule.list,
    ]:
        with pytest.raises(NewerFormat, match="Upgrade anchorbeat"):
            attempt()
    shop.replica.close()
    assert (shop.sent(), dump(kind, url, server)) == ({}, before)

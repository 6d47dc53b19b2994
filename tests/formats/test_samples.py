"""Today's code opens every format that has been released, and leaves a later one alone."""

import logging
from pathlib import Path

import pytest

from anchorbeat import at
from anchorbeat.errors import NewerFormat, StoreUnavailable
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.service.runtime import Runtime
from anchorbeat.store import upgrade
from anchorbeat.store.tables import FORMAT, FORMATS
from tests.beat.rig import Message, clock_times, instants
from tests.formats.dumps import FILES, dump, load
from tests.formats.story import ODD_NAME, Shop, stored_entries
from tests.upgrade.old_store import old_message

pytestmark = pytest.mark.parametrize("kind", FILES)
every_version = pytest.mark.parametrize("version", range(1, FORMAT + 1))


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


def states(shop, name):
    return [each.state for each in shop.schedule.history(name) if each.state][::-1]


@every_version
def test_the_entries_pause_and_history_are_all_there(shop, version):
    entries = stored_entries(shop.app)
    # Earlier formats sorted the keys of a canvas, which now keep their order.
    updated = [entry[0] for entry in entries if shop.schedule.add(*entry) != "unchanged"]
    assert updated == ["canvas"] * (version < 3)
    names = [each.name for each in shop.schedule.list() if not each.name.startswith("2/")]
    assert names == sorted(["stuck", "tick", *(name for name, _, _ in entries)])
    assert shop.schedule.get("paused").pause.note == "for the audit"
    assert history(shop, "tick") == [("sent", f"10:{tens}0") for tens in "1234"]
    assert ("paused", "10:30") in history(shop, "paused")
    assert history(shop, "done") == [("sent", "10:05")]
    expected = ["untracked"] * 4 if version == 1 else [*["succeeded"] * 3, "queued"]
    assert states(shop, "tick") == expected


@pytest.mark.parametrize("version", [1])
def test_a_message_of_format_1_still_runs_and_its_tables_are_gone(shop, kind, url, request):
    with pytest.raises(StoreUnavailable, match="Upgrade beat first"):
        shop.schedule.list()
    upgrade.ensure_current(shop.repository)
    shop.broker.queue.append(queued := old_message("tick", "10:40"))
    shop.worker.work()
    assert shop.worker.executed == [queued]
    text = dump(kind, url, None if kind == "sqlite" else request.getfixturevalue(f"{kind}_server"))
    text = text.replace("cell:journal-turn", "")  # Redis expires such a key by itself.
    for word in ("roster", "gaps:", "schedules", "pauses", "journal", "folded", "history"):
        assert word not in text
        assert word.encode().hex() not in text.lower()


@pytest.mark.parametrize("version", [1])
def test_a_one_off_that_has_run_does_not_run_again_if_it_is_added_again(shop):
    assert shop.schedule.add("done", "shop.report", at("2026-03-02 10:05")) == "unchanged"
    shop.run_until("11:59")
    assert "done" not in shop.sent()


@pytest.mark.parametrize("version", range(2, FORMAT + 1))
def test_records_of_runs_holds_and_edits_are_all_there(shop):
    upgrade.ensure_current(shop.repository)
    failing = shop.schedule.get("2/failing")
    assert (failing.health, failing.failures) == ("overdue", 3)
    assert shop.schedule.history("2/failing")[1].error == "ValueError: no"
    assert states(shop, "2/running") == ["running"]
    assert shop.schedule.add("done", "shop.report", at("2026-03-02 10:05")) == "unchanged"

    tick, store = shop.replica.context.declared["tick"], upgrade.ensure_current(shop.repository)
    for planned in instants("10:30", "10:40"):
        message = OutgoingMessage(tick, planned, planned)
        shop.broker.queue.append(Message.of(message, store.identity, planned))
    shop.worker.work()
    assert clock_times(each.planned for each in shop.worker.executed) == ["10:40"]

    shop.run_until("12:00")
    sent = shop.sent()
    assert sent["2/edited"] == ["11:00", "11:30", "12:00"]
    assert not sent.keys() & {"2/held", "2/running"}
    shop.schedule.release("2/held")
    shop.run_until("12:01")
    assert shop.sent()["2/held"] == ["10:40", "11:00", "11:20", "11:40", "12:00"]


@every_version
def test_beat_goes_on_from_where_the_sample_ends(shop, caplog):
    shop.run_until("12:01")
    assert {name: runs for name, runs in shop.sent().items() if name[:2] != "2/"} == {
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


@every_version
def test_a_newer_format_is_refused_and_left_untouched(shop, kind, url, request):
    server = None if kind == "sqlite" else request.getfixturevalue(f"{kind}_server")
    shop.repository.transact(lambda tx: tx.put(FORMATS, "format", str(FORMAT + 1)))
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

"""A client that meets format 1 converts it in order to write, and never just to read."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from anchorbeat import Schedule, every
from anchorbeat.app.stores import open_repository
from anchorbeat.errors import StoreUnavailable
from anchorbeat.store import upgrade
from anchorbeat.store.tables import FORMAT, FORMATS
from tests.formats.dumps import FILES, dump, load
from tests.formats.story import Shop

ENTRY = "new", "shop.report", every("1 hour")
WRITES = {
    "add": lambda schedule: schedule.add(*ENTRY),
    "add_many": lambda schedule: schedule.add_many([ENTRY]),
    "sync": lambda schedule: schedule.sync("n", [ENTRY]),
    "update": lambda schedule: schedule.update("cron", jitter=5),
    "remove": lambda schedule: schedule.remove("cron"),
    "remove_many": lambda schedule: schedule.remove_many("cron"),
    "pause": lambda schedule: schedule.pause("tick"),
    "resume": lambda schedule: schedule.resume("paused"),
    "hold": lambda schedule: schedule.hold("tick"),
    "cancel": lambda schedule: schedule.cancel("stuck").sent == 0,
    "run_now": lambda schedule: schedule.run_now("tick"),
    "backfill": lambda schedule: schedule.backfill("tick", "2026-03-02 09:00", "2026-03-02 09:30"),
}
READS = {
    "get": lambda schedule: schedule.get("tick"),
    "list": lambda schedule: schedule.list(),
    "history": lambda schedule: schedule.history("tick"),
    "status": lambda schedule: schedule.status(),
    "export": lambda schedule: schedule.export(),
    "dry run": lambda schedule: schedule.sync("n", [ENTRY], dry_run=True),
}


def old_shop(kind, url):
    load(kind, url, (Path(__file__).parents[1] / "formats/1" / FILES[kind]).read_text("utf-8"))
    shop = Shop(url, "10:46")
    shop.schedule = Schedule(shop.app, store=shop.store, clock=shop.clock, publisher=shop.broker)
    return shop


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/state.db"


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_not_refused(write, sqlite_url):
    shop = old_shop("sqlite", sqlite_url)
    assert WRITES[write](shop.schedule)
    assert shop.repository.get(FORMATS, "format") == str(FORMAT)


@pytest.mark.parametrize("read", READS)
def test_a_read_says_what_to_do_and_changes_no_row(read, sqlite_url):
    shop = old_shop("sqlite", sqlite_url)
    shop.repository.get(FORMATS, "format")  # This adds columns, which older releases ignore.
    before = dump("sqlite", sqlite_url, None)
    with pytest.raises(StoreUnavailable, match="Upgrade beat first"):
        READS[read](shop.schedule)
    assert dump("sqlite", sqlite_url, None) == before


@pytest.mark.parametrize("kind", FILES)
def test_many_processes_may_meet_the_old_store_at_once(kind, request):
    shop = old_shop(kind, request.getfixturevalue(f"{kind}_url"))

    def meet(_):
        repository = open_repository(shop.app)
        try:
            return upgrade.ensure_current(repository).identity
        finally:
            repository.close()

    with ThreadPoolExecutor(6) as threads:
        assert len(set(threads.map(meet, range(6)))) == 1
    shop.run_until("10:50")
    assert shop.sent() == {"stuck": ["10:40"], "tick": ["10:50"]}

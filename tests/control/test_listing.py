import json

from anchorbeat import at, cron, every
from tests.control.world import moment


def names(entries):
    return [entry.name for entry in entries]


def test_pages_merge_code_and_stored_entries_in_name_order(world):
    everything = sorted(f"{group}:{n}" for group in "abÉ" for n in range(9))
    for name in everything[::3]:
        world.declare(name, every(60))
    world.schedule.add_many((n, "t", every(60)) for n in everything if n not in everything[::3])
    listed, after = [], None
    while page := world.schedule.list(after=after, limit=4):
        listed += names(page)
        after = page[-1].name
    assert listed == everything
    assert names(world.schedule.list(prefix="b:", after="b:5")) == ["b:6", "b:7", "b:8"]
    assert names(world.schedule.list(search="é:", limit=2)) == ["É:0", "É:1"]


def test_a_page_reads_only_its_own_rows(world, monkeypatch):
    world.schedule.add_many((f"n{n:04}", "t", every(60)) for n in range(3000))
    scan, read = world.store.scan, []

    def counting(*args, **kwargs):
        read.extend(rows := scan(*args, **kwargs))
        return rows

    monkeypatch.setattr(world.store, "scan", counting)
    assert len(world.schedule.list(after="n1500", limit=10)) == 10
    assert len(read) == 10


def test_states_and_counts(world):
    world.declare("over", at("2020-01-01"))
    world.declare("paused", every(60))
    world.schedule.add("soon", "t", every("1 day", until="2026-03-10", jitter=90))
    world.schedule.pause("paused")
    assert [entry.state for entry in world.schedule.list()] == ["finished", "paused", "active"]
    assert names(world.schedule.list(finished=False, at="2026-04-01")) == ["paused"]
    assert world.schedule.counts().to_json() == {"declared": 2, "stored": 1, "paused": 1}
    row = json.loads(json.dumps(world.schedule.get("soon").to_json()))
    assert (row["next_run"], row["keywords"]) == ("2026-03-03T00:00:00+00:00", {"jitter": 90})
    assert world.schedule.get("nothing") is None


def test_each_row_has_its_last_outcome_whether_folded_or_not(world):
    for name in ("a", "b", "c"):
        world.declare(name, every("1 hour"))
    world.start()
    world.schedule.pause("b")
    world.until("11:30")
    world.stop()
    world.schedule.run_now("c")
    last = [entry.last for entry in world.schedule.list()]
    assert [outcome.kind for outcome in last] == ["sent", "paused", "manual"]
    assert last[0].task_id == world.publisher.messages[0].task_id("shop")


def test_upcoming_merges_all_entries_and_follows_changes(world):
    world.declare("b", every("1 hour"))
    schedule = world.schedule
    schedule.add("a", "t", every("1 hour"))
    schedule.add("c", "t", cron("0 17 * * *", tz="Asia/Kolkata"))
    coming = [(run.name, run.planned) for run in schedule.upcoming(4)]
    assert coming == list(
        zip("abca", map(moment, ["11:00", "11:00", "11:30", "12:00"]), strict=True)
    )
    schedule.pause("a")
    schedule.remove("c")
    assert names(schedule.upcoming(until=moment("12:00"))) == ["b", "b"]

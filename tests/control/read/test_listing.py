import json
import sys

import pytest

from anchorbeat import at, cron, every
from anchorbeat.control.context import ControlContext
from anchorbeat.errors import InvalidSchedule
from anchorbeat.store.tables import ENTRIES, HISTORY
from tests.beat.test_slow_code import Hourly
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


def test_entries_that_have_never_run_are_not_read_to_find_those_that_are_ok(world, monkeypatch):
    world.schedule.add_many((f"n{n:04}", "t", every("1 year")) for n in range(600))
    world.schedule.add("plain", world.report, every("1 hour"))
    world.declare("fan", every("1 hour", for_each=lambda run: [(k, (k,)) for k in "xy"]))
    world.start()
    world.until("11:00:30")
    world.stop()
    world.worker.work()
    read, load = [], ControlContext.load
    monkeypatch.setattr(ControlContext, "load", lambda *a: read.append(a[1]) or load(*a))
    assert names(world.schedule.list(health="ok")) == ["fan", "plain"]
    assert names(world.schedule.page(health="ok", last=True).entries) == ["fan", "plain"]
    assert set(read) == {"plain"}


def test_entries_with_no_run_left_are_found_without_reading_the_others(world, monkeypatch):
    def found(state):
        listed = names(world.schedule.list(state=state))
        assert names(world.schedule.page(state=state, last=True).entries) == listed
        return listed

    until_eleven = every("1 hour", until="2026-03-02 11:30")
    world.schedule.add_many((f"n{n:04}", "t", every("1 year")) for n in range(1100))
    world.schedule.add_many((name, "t", every("1 hour")) for name in ("edited", "garbled", "gone"))
    world.schedule.add("ends", "t", until_eleven)
    world.schedule.add("never", "t", every("1 day", until="2020-01-01"))
    world.schedule.add("once", "t", at("2026-03-02 11:00"))
    world.declare("in code", until_eleven)
    read, load = [], ControlContext.load
    monkeypatch.setattr(ControlContext, "load", lambda *a: read.append(a[1]) or load(*a))
    assert found("finished") == ["never"]

    world.start()
    world.repository.put_many(ENTRIES, {"garbled": "["})
    world.schedule.remove("gone")
    world.until("11:01")
    world.stop()
    assert found("finishing") == ["ends", "in code", "once"]
    assert found("broken") == ["garbled"]

    # Beat is down, so no index knows of these changes.
    world.worker.work()
    world.schedule.update("edited", until="2026-03-02 11:30")
    world.schedule.update("ends", until=None)
    assert found("finished") == ["edited", "in code", "never", "once"]
    assert found("finishing") == []
    assert not [name for name in read if name.startswith("n0")]


def test_many_entries_are_listed_by_the_state_that_they_will_have(world):
    world.schedule.add_many((f"n{n:04}", "t", every("1 year")) for n in range(1100))
    world.schedule.add("ends", "t", every("1 day", until="2026-03-10"))
    assert names(world.schedule.list(state="finished", at="2026-04-01")) == ["ends"]


def test_an_entry_is_not_finished_while_its_last_run_is_owed(world):
    world.schedule.add("ends", "t", every("1 hour", until="2026-03-02 11:30"))
    world.until("12:00")
    [entry] = world.schedule.list(finished=False)
    assert (entry.state, entry.next_run) == ("active", moment("11:00"))
    world.start()
    assert world.schedule.get("ends").state == "finishing"


def test_a_trigger_that_exits_is_broken_and_does_not_end_the_caller(world):
    world.declare("exits", every(Hourly(lambda: sys.exit("no settings"))))
    [entry] = world.schedule.list(state="broken")
    assert "SystemExit: no settings" in entry.problem


def test_states_and_counts(world):
    world.declare("over", at("2020-01-01"))
    world.declare("paused", every(60))
    world.schedule.add("soon", "t", every("1 day", until="2026-03-10", jitter=90))
    world.schedule.pause("paused")
    assert [entry.state for entry in world.schedule.list()] == ["finished", "paused", "active"]
    assert names(world.schedule.list(finished=False, at="2026-04-01")) == ["paused"]
    assert world.schedule.counts().to_json() == {
        "declared": 2,
        "stored": 1,
        "paused": 1,
        "held": 0,
        "failing": 0,
        "overdue": 0,
    }
    row = json.loads(json.dumps(world.schedule.get("soon").to_json()))
    assert (row["next_run"], row["keywords"]) == ("2026-03-03T00:00:00+00:00", {"jitter": 90})
    assert world.schedule.get("nothing") is None


def test_each_row_has_its_last_outcome_whether_settled_or_not(world):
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


@pytest.mark.parametrize(
    ("typed", "found"),
    [
        ("two spaces", ["two  spaces"]),
        ("CAF\N{LATIN CAPITAL LETTER E WITH ACUTE}", ["cafe\N{COMBINING ACUTE ACCENT}"]),
        ("a\\tb", ["a\tb"]),
        ("close_MONTH", ["chain", "code", "edited", "plain"]),
        ("decoy", []),
    ],
)
def test_search_finds_tasks_and_names_as_they_are_shown(world, typed, found):
    schedule = world.schedule
    world.declare("code", every(60), "billing.close_month")
    for name in ("two  spaces", "cafe\N{COMBINING ACUTE ACCENT}", "a\tb"):
        schedule.add(name, world.report.s(task="decoy"), every(60))
    schedule.add("chain", world.report.s() | world.app.tasks["billing.close_month"].s(), every(60))
    schedule.add_many((name, "billing.close_month", every(60)) for name in ("edited", "plain"))
    world.sleep(1)
    schedule.update("edited", trigger=every(90))
    assert names(schedule.list(search=typed)) == found
    assert schedule.count(search=typed) == len(found)


def test_search_covers_descriptions_and_follows_edits(world):
    schedule = world.schedule
    world.declare("code", every(60, description="Invoices for München"))
    schedule.add("stored", "t", every(60, description="Reminders for MÜNCHEN"))
    assert names(schedule.list(search="for münchen")) == ["code", "stored"]
    schedule.update("stored", description="Reminders for Köln")
    assert names(schedule.list(search="münchen")) == ["code"]
    assert names(schedule.list(search="KÖLN")) == ["stored"]
    schedule.remove("stored")
    assert schedule.count(search="köln") == 0


def test_a_task_is_asked_for_by_its_whole_name(world):
    schedule, close = world.schedule, world.app.tasks["billing.close_month"]
    world.declare("code", every(60), close.name)
    schedule.add("chain", world.report.s() | close.s(), every(60))
    schedule.add("stored", close, every(60))
    schedule.add("longer", "billing.close_month_end", every(60))
    schedule.add(close.name, "t", every(60, description=close.name))
    assert names(schedule.list(task=close.name)) == ["chain", "code", "stored"]
    assert names(schedule.list(task=close.name, search="d")) == ["code", "stored"]
    assert schedule.count(task="billing") == 0


@pytest.mark.parametrize(
    "chosen",
    [{}, {"prefix": "a"}, {"search": "1"}, {"task": "t"}, {"state": "paused"}, {"state": "active"}],
)
def test_pages_have_a_total_and_turn_both_ways(world, chosen):
    schedule, every_name = world.schedule, [f"{group}{n}" for group in "ab" for n in range(14)]
    schedule.add_many((name, "t", every(60)) for name in every_name[:-1])
    for name in every_name[::-3]:  # Most of these hide a stored entry of the same name.
        world.declare(name, every(60), "other")
    schedule = world.schedule
    for name in every_name[::2]:
        schedule.pause(name)
    expected = names(schedule.list(**chosen))
    forwards, backwards = (
        [schedule.page(limit=3, **chosen)],
        [schedule.page(last=True, limit=3, **chosen)],
    )
    while forwards[-1].has_next:
        forwards.append(schedule.page(after=forwards[-1].entries[-1].name, limit=3, **chosen))
    while backwards[0].has_previous:
        backwards.insert(0, schedule.page(before=backwards[0].entries[0].name, limit=3, **chosen))
    for pages in (forwards, backwards):
        assert [name for page in pages for name in names(page.entries)] == expected
        assert {(page.total, page.is_total_exact) for page in pages} == {(len(expected), True)}
        assert len(pages) > 2 and not (pages[0].has_previous or pages[-1].has_next)


def test_held_entries_are_counted_once_and_without_being_read(world, monkeypatch):
    schedule = world.schedule
    schedule.add_many((name, "t", every(60)) for name in ("a1", "a12", "a2", "b", "b1", "c"))
    for prefix in ("a", "a1"):
        schedule.hold(prefix)
    for name in ("a2", "b", "c"):
        schedule.hold(name=name)
    schedule.remove("c")
    monkeypatch.delattr("anchorbeat.control.read.listing.names_under")
    assert schedule.counts().held == 4
    schedule.hold()
    assert schedule.counts().held == 5


def test_paused_and_held_entries_are_listed_and_counted(world):
    world.declare("t1:code", every(60))
    schedule = world.schedule
    schedule.add_many((name, "t", every(60)) for name in ("t1:a", "t1:b", "t10:a", "u"))
    schedule.hold("t1:", note="moving")
    schedule.hold("t1:a")
    schedule.pause("t1:b")
    schedule.pause("u", until=moment("11:00"))
    assert names(schedule.list(state="held")) == ["t1:a", "t1:b", "t1:code"]
    assert names(schedule.list(state="held", prefix="t1:c")) == ["t1:code"]
    assert names(schedule.list(state="held", prefix="u")) == []
    assert names(schedule.list(state="paused", after="t1:b")) == ["u"]
    assert (schedule.counts().held, schedule.counts().paused) == (3, 2)
    assert (schedule.get("t1:a").state, schedule.get("t1:a").hold.note) == ("held", "moving")
    assert schedule.upcoming(1, prefix="u")[0].planned == moment("11:01")
    world.until("11:00:01")
    assert (schedule.counts().paused, schedule.count(state="active")) == (1, 2)
    with pytest.raises(InvalidSchedule, match="use one of ok, failing"):
        schedule.list(health="bad")


@pytest.mark.parametrize(
    "trigger",
    [
        cron("H 9 * * *", tz="Asia/Tokyo", deadline="1 hour", args=[1], options={"queue": "q"}),
        every("2 days", start="2026-01-01", exclude=["2026-05-01"], jitter=5),
        at("2026-04-01 10:00", kwargs={"a": 1}),
    ],
)
def test_add_takes_a_recurrence_back(world, trigger):
    world.declare("code", trigger)
    schedule = world.schedule
    schedule.add("a", world.report, trigger)
    before, code = schedule.get("a"), schedule.get("code")
    assert schedule.add("a", before.task, before.recurrence, version=before.version) == "unchanged"
    schedule.add("a", code.task, code.recurrence)
    assert (schedule.get("a").next_run, schedule.get("a").args) == (code.next_run, code.args)
    schedule.update("a", args=[2])
    assert schedule.get("a").version != before.version


def test_a_one_off_is_shown_from_booked_to_failed(world):
    world.worker.duration, world.worker.error = lambda _: 60_000_000, lambda _: "KeyError: 1"
    schedule = world.schedule
    schedule.add("a", "t", at(moment("10:02")))
    world.until("10:03")
    assert (schedule.get("a").state, schedule.get("a").next_run) == ("active", moment("10:02"))
    world.start()
    world.worker.work()
    entry = schedule.get("a")
    assert (entry.state, entry.next_run, entry.last.state) == ("finishing", None, "running")
    world.sleep(60)
    world.worker.work()
    [entry] = schedule.list(finished=False)
    assert (entry.state, entry.health, entry.failures) == ("finished", "failing", 1)
    assert (entry.last.started_at, entry.last.finished_at) == (moment("10:03"), moment("10:04"))
    assert (entry.last.worker, entry.last.error) == ("worker@host", "KeyError: 1")
    assert (entry.last.task_state, entry.last.task_error) == ("FAILURE", "KeyError: 1")


def test_the_history_of_all_entries_has_settled_and_unsettled_runs(world):
    for minute in range(1, 6):
        world.declare(f"e{minute}", cron(f"{minute} * * * *"))
    world.start()
    world.until("10:03")
    world.worker.work()
    world.until("10:05:30")
    assert [(each.name, each.state) for each in world.schedule.history(limit=4)] == [
        ("e5", "queued"),
        ("e4", "queued"),
        ("e3", "succeeded"),
        ("e2", "succeeded"),
    ]


def test_a_fan_out_has_counts_and_its_failures(world):
    world.declare("a", every("1 hour", for_each=lambda run: [(k, (k,)) for k in "xyz"]))
    world.worker.error = lambda message: "Oops" if message.key == "y" else None
    world.start()
    world.until("11:00:30")
    world.worker.work()
    [run] = world.schedule.history("a")
    assert (run.state, run.counts, run.task_id) == ("failed", {"succeeded": 2, "failed": 1}, None)
    assert [(part.label, part.error) for part in run.parts if part.error] == [("y", "Oops")]


def test_a_page_reads_the_histories_once_however_many_runs_are_unfinished(world, monkeypatch):
    world.schedule.add_many((f"e{n}", world.report, "1 year") for n in range(50))
    for n in range(50):
        world.schedule.run_now(f"e{n}")
    reads, apply = [], world.store.apply
    monkeypatch.setattr(
        world.store, "apply", lambda changes, read: reads.extend(read) or apply(changes, read)
    )
    assert [entry.last.state for entry in world.schedule.list(limit=50)] == ["queued"] * 50
    assert reads.count(HISTORY.table) == 1

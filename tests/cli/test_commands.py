import json

import pytest

from anchorbeat import at, every
from anchorbeat.beat import working_set
from anchorbeat.cli import command
from anchorbeat.cli.command import system_user

PAGE = 200


def test_a_pause_outlives_a_deploy(world, cli):
    world.declare("sync", every("1 hour"))
    world.start()
    world.until("10:10")
    cli("pause", "sync", "--note", "CRM is down")
    world.until("11:20")
    world.start()
    assert f"10:10:00 UTC, by {system_user()}: CRM is down" in cli("show", "sync")
    world.until("12:20")
    assert "Next run: Mon 2026-03-02 13:00 UTC (in 40 min)" in cli("resume", "sync")
    assert "2 runs from 2026-03-02 11:00 skipped: the entry was paused" in cli("history", "sync")
    world.until("13:30")
    assert world.sent("sync") == ["13:00"]


def test_a_run_by_hand_does_not_move_the_trigger(world, cli):
    world.declare("report", every("24 hours", start="01:00"))
    world.start()
    world.until("11:30")
    assert cli("run", "report").split()[-1] == world.publisher.messages[0].task_id("shop")
    [row] = json.loads(cli("list", "--json"))
    assert (row["name"], row["task"]) == ("report", "shop.report")
    assert row["next_run"] == "2026-03-03T01:00:00+00:00"
    world.until("2026-03-03 12:00", step=1800)
    assert world.sent("report") == ["11:30", "01:00"]


def test_an_entry_added_just_before_a_burst_runs_with_it(world, cli, monkeypatch):
    monkeypatch.setattr(working_set, "PAGE", PAGE)
    nine = {"task": "shop.report", "trigger": {"cron": "0 9 * * *"}}
    rows = [{"name": f"t:{n}", **nine} for n in range(PAGE + 500)]
    world.until("2026-03-03 08:59:50")
    cli("import", "-", input=json.dumps({"anchorbeat": 1, "entries": rows}))
    world.start()
    world.until("2026-03-03 08:59:58")
    cli("add", "t:1500a", "shop.report", "--cron", "0 9 * * *")
    world.until("2026-03-03 09:00:05", step=1)
    names = [outgoing.entry.name for outgoing in world.publisher.messages]
    assert len(names) == len(set(names)) == len(json.loads(cli("list", "--json"))) == PAGE + 501


def test_a_one_off_is_booked_moved_and_cancelled(world, cli):
    add = ["add", "trial", "shop.report", "--args", "[42]", "--at"]
    assert "Added: 'trial'. Next run: Wed 2026-04-01 10:00 UTC (in 30 d)" in cli(
        *add, "2026-04-01 10:00"
    )
    assert "Unchanged" in cli(*add, "2026-04-01 10:00")
    assert "Updated" in cli(*add, "2026-04-02 10:00")
    cli("add", "cancelled", "shop.report", "--at", "2026-04-01 10:00")
    cli("remove", "cancelled")
    for day in ("03-15", "04-01", "04-03", "04-04"):
        world.start()
        world.until(f"2026-{day} 12:00", step=43200)
        world.worker.work()
    assert (world.sent("trial", "%m-%d %H:%M"), world.sent("cancelled")) == (["04-02 10:00"], [])
    assert json.loads(cli("list", "--all", "--json")) == []


def test_check_suggests_the_task_that_was_meant(world, cli):
    assert cli("check") == "No problems.\n"
    world.declare("month", every("1 month"), "billing.close")
    assert "Did you mean 'billing.close_month'?" in cli("check", code=1)
    assert json.loads(cli("check", "--json", code=1))["ok"] is False
    cli("check", "--remote", "billing.*")


def test_add_takes_every_keyword(world, cli):
    cli(
        *("add", "a", "crm.sync", "--remote", "--cron", "0 9 * * *", "--tz", "Asia/Kolkata"),
        *("--exclude", "2026-03-03", "--kwargs", '{"full": true}', "--options", '{"queue": "q"}'),
        *("--jitter", "30", "--catch-up", "Latest", "--overlap", "skip", "--schedule", "crm"),
    )
    entry = json.loads(cli("show", "a", "--json"))["entry"]
    assert entry["next_run"] == "2026-03-04T09:00:00+05:30"
    assert (entry["kwargs"], entry["options"]) == ({"full": True}, {"queue": "q"})
    assert entry["keywords"] == {
        "catch_up": "latest",
        "jitter": 30,
        "overlap": "skip",
        "schedule": "crm",
    }


def test_list_hides_what_has_finished_and_looks_ahead(world, cli):
    world.declare("old", at("2020-01-01"))
    world.declare("sync", every("5 minutes"))
    assert "old" not in cli("list")
    assert "Mon 2026-03-02 10:05 UTC  in 4 min" in cli("list")
    assert "finished" in cli("list", "--all")
    assert "2027-01-01 00:05" in cli("list", "--at", "2027-01-01")
    assert "--after old" in cli("list", "--all", "--limit", "1")


@pytest.mark.parametrize(
    ("expression", "first"),
    [
        ("*/20 * * * *", "2026-03-02T10:20"),
        ("0 9 1 4 ?", "2026-04-01T09:00"),
        ("@daily", "2026-03-03T00:00"),
        ("15 minutes", "2026-03-02T10:15"),
        ("300", "2026-03-02T10:05"),
        ("last day of the month", "2026-03-31T00:00"),
    ],
)
def test_next_tells_cron_from_intervals(cli, expression, first):
    assert json.loads(cli("next", expression, "--json"))[0]["planned"].startswith(first)


def test_status_fails_without_a_leader_or_with_too_much_lag(world, cli):
    assert "No scheduler leads" in cli("status", code=1)
    world.start()
    assert world.beat.name in cli("status")
    world.stop()
    world.until("10:03")
    cli("status", "--lag-only", "--max-lag", "5 minutes")
    report = json.loads(cli("status", "--lag-only", "--max-lag", "90", "--json", code=1))
    assert report["schedules"][0]["lag"] == 150


def test_backfill_counts_first_and_asks_before_a_flood(world, cli):
    world.declare("a", every("1 hour"))
    february = ["backfill", "a", "--from", "2026-02-01", "--until", "2026-02-28 23:00"]
    assert cli(*february, "--dry-run").startswith("672 runs of 'a', from Sun 2026-02-01 00:00")
    assert "Add --yes" in cli(*february, code=1)
    assert world.sent("a") == []
    assert "Sent 672 runs" in cli(*february, "--yes")
    assert len(world.sent("a")) == 672


def test_export_and_import(world, cli, tmp_path):
    file = tmp_path / "schedule.json"
    cli("add", "a", "shop.ping", "--every", "1h")
    cli("export", str(file))
    cli("remove", "a")
    assert "Dry run: 1 entry added" in cli("import", str(file), "--dry-run")
    assert json.loads(cli("import", "-", "--json", input=file.read_bytes()))["added"] == 1
    assert cli("export") == file.read_text()


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("show synk", 1, "Did you mean 'sync'?"),
        ("history SYNC", 1, "Did you mean 'sync'?"),
        ("remove synk", 1, "Did you mean 'sync'?"),
        ("remove sync", 1, "declared in code"),
        ("add a shop.pong --every 1h", 1, "Did you mean 'shop.ping'"),
        ("add a shop.ping --every 1h --args [1]", 1, "do not fit"),
        ("add a shop.ping --every 1h --args 7", 1, "not a list"),
        ("add a shop.ping --every 1h --args [1", 2, "not JSON"),
        ("add a shop.ping --every 1h --at 2030-01-01", 2, "exactly one"),
        ("add a shop.ping --every never", 1, "never"),
        ('add a shop.ping --every 1h --options {"queue":5}', 1, "queue=5 is not valid"),
        ("list --prefix caf\udce9", 1, "not valid Unicode"),
        ("list --after caf\udce9", 1, "not valid Unicode"),
        ("next #daily --name caf\udce9", 1, "not valid Unicode"),
        ("next 1h --prefix a", 2, "--prefix is for entries"),
        ("export .", 1, "directory"),
        ("next 1h --tz Mars/Base", 1, "Mars/Base"),
        ("list --at 03/04/2026", 1, "03/04/2026"),
        ("status --max-lag soon", 1, "soon"),
        ("backfill sync --from 2099-01-01", 1, "in the future"),
        ("import no-such-file", 2, "no-such-file"),
        ("export no-such-folder/file", 1, "no-such-folder"),
    ],
)
def test_a_mistake_gets_a_message(world, cli, arguments, code, cause):
    world.declare("sync", every(60))
    assert cause in cli(*arguments.split(), code=code)


def test_users_text_stays_text(world, cli):
    name = "a\x1b]0;title\x07\x9b2J\nb\N{RIGHT-TO-LEFT OVERRIDE}"
    world.start()
    args = json.dumps(["postgresql://app:hunter2@db/shop", name])
    printed = cli("add", name, name, "--remote", "--every", "1m", "--args", args)
    printed += cli("next") + cli("run", name) + cli("pause", name, "-m", name)
    world.until("10:03")
    for words in (["list"], ["show", name], ["history"], ["history", name]):
        printed += cli(*words) + cli(*words, "--json")
    printed += cli("show", name + "x", code=1) + cli("check", "--stored", code=1)
    assert "a\\x1b]0;title" in printed
    assert "hunter2" not in printed
    assert (printed + cli("export")).replace("\n", "").isprintable()


def test_a_table_fits_the_terminal_with_wide_characters(world, cli, monkeypatch):
    monkeypatch.setattr(command, "_columns", lambda: 70)
    world.declare("報告" * 40, every(60))
    world.declare("plain", every(60))
    _, plain, wide = cli("list").splitlines()
    assert "…" in wide
    assert len(plain) == len(wide) + wide.count("報") + wide.count("告") <= 70

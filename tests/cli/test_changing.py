import json

from anchorbeat import every
from tests.control.world import moment


def test_update_and_the_keywords_of_a_runs_record(world, cli):
    options = "--deadline 1h --pause-after 3 --overlap replace --immediately --paused"
    assert "It is paused" in cli("add", "a", "shop.ping", "--every", "1h", *options.split())
    changes = ["--cron", "0 9 * * *", "--tz", "Asia/Tokyo", "--unset", "deadline", "--json"]
    assert json.loads(cli("update", "a", *changes)) == {"name": "a", "effect": "updated"}
    entry = world.schedule.get("a")
    assert entry.zone == "Asia/Tokyo"
    assert entry.keywords == {"pause_after": 3, "overlap": "replace", "immediately": True}
    assert "Say what to change" in cli("update", "a", code=2)
    assert "may have run already" in cli("add", "b", "shop.ping", "--at", "2020-01-01", code=1)


def test_a_second_operator_is_told_the_first_note(world, cli):
    world.declare("a", every(60))
    cli("pause", "a", "-m", "CRM is down", "--until", "2026-03-03")
    again = cli("pause", "a", "-m", "mine", "--until", "2026-03-02 11:00")
    assert "'a' is already paused, since" in again and again.endswith(": CRM is down\n")


def test_hold_release_cancel_and_rerun(world, cli):
    world.declare("a", every("1 hour"))
    world.start()
    cli("hold", "-m", "migration")
    world.until("11:05")
    assert world.sent("a") == []
    assert json.loads(cli("release", "--json"))["changed"]
    world.until("11:06")
    world.worker.error = lambda message: "Boom"
    world.worker.work()
    rerun = json.loads(cli("rerun", "a", "2026-03-02 11:00", "--json"))
    assert (rerun["kind"], rerun["last"]) == ("rerun", moment("11:00").isoformat())
    assert "1 queued run will not start" in cli("cancel", "a")


def test_sync_and_remove_by_prefix(world, cli):
    world.schedule.add("t1:a", "shop.ping", every(60))
    wanted = cli("export")
    world.schedule.add_many((name, "shop.ping", every(60)) for name in ("t1:b", "t10:a"))
    assert "--everything" in cli("sync", "-", input=wanted, code=1)
    assert "1 unchanged, 1 removed" in cli("sync", "-", "--prefix", "t1:", input=wanted)
    assert "--everything" in cli("remove", "--prefix", "", code=1)
    assert cli("remove", "--everything", "--dry-run") == "Would remove 2 entries.\n"
    assert cli("remove", "--prefix", "t1:") == "Removed 1 entry.\n"


def test_cancel_says_that_a_one_off_is_still_to_come(cli):
    cli("add", "reminder", "work", "--at", "2099-01-31 09:00", "--remote")
    assert "Next run: Sat 2099-01-31 09:00" in cli("cancel", "reminder")


def test_each_change_names_the_system_user(cli, world, caplog, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "maria")
    cli("add", "a", "shop.ping", "--every", "1h")
    cli("pause", "a")
    assert "0 entries match" in cli("hold", "--prefix", "b", "--by", "the deploy")
    cli("hold", "--name", "a")
    entry = world.schedule.get("a")
    assert (entry.pause.by, entry.hold.by) == ("maria", "maria")
    assert "'b' have been held since" in cli("release", "--name", "a")
    assert "nothing to cancel" in cli("cancel", "a", "--dry-run")
    cli("remove", "a")
    lines = [each.getMessage() for each in caplog.records if each.event == "changed"]
    done = ["add 'a'", "pause 'a'", "hold 'b'", "hold 'a'", "release 'a'", "remove 'a'"]
    assert lines == [f"maria: {each}, through the command line" for each in done]


def test_a_description_is_kept_and_shown(world, cli, tmp_path):
    world.declare("a", every(60, description="In the code"))
    cli("add", "b", "shop.ping", "--every", "1h", "--description", "Bills \x1b[0m\nall tenants")
    assert "In the code" in cli("list")
    assert "all tenants" in cli("show", "b")
    assert "\x1b" not in cli("list") + cli("show", "b")
    (file := tmp_path / "export.json").write_text(cli("export"))
    cli("update", "b", "--unset", "description")
    assert world.schedule.get("b").description == ""
    cli("import", str(file))
    assert world.schedule.get("b").description == "Bills \x1b[0m\nall tenants"

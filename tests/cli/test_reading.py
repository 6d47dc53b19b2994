import json

import click

from anchorbeat import every
from anchorbeat.runs.gate import Gate


def test_trouble_shows_in_status_list_and_history(world, cli):
    world.declare("sync", every("1 hour", deadline="10 minutes"))
    world.declare("well", every("1 hour"))
    world.worker.error = lambda message: "KeyError: 'iban'" if message.name == "sync" else None
    world.start()
    world.until("11:01")
    world.worker.work()
    assert "1 entry is failing: 'sync'." in cli("status")
    _, row = cli("list", "--health", "Failing").splitlines()
    assert row.split()[0] == "sync"
    assert row.endswith("failing")
    assert "sent: failed (KeyError: 'iban')" in cli("history")
    newest = json.loads(cli("history", "sync", "--json"))[0]
    assert (newest["state"], newest["worker"]) == ("failed", "worker@host")
    world.schedule.hold("we", note="moving")
    world.until("11:11")
    printed = cli("status", code=1)
    assert "1 entry is overdue: 'sync'." in printed
    assert "Entries that start with 'we' have been held since" in printed
    assert json.loads(cli("show", "sync", "--json"))["entry"]["health"] == "overdue"
    counts = json.loads(cli("counts", "--json"))
    assert (counts["held"], counts["failing"], counts["overdue"]) == (1, 1, 1)
    assert cli("counts").split()[-2:] == ["Overdue", "1"]
    assert json.loads(cli("list", "--state", "paused", "--json")) == []


def test_a_long_list_is_printed_before_it_has_all_been_read(world, cli, monkeypatch):
    names = [f"e{n:04}" for n in range(3000)] + ["the last has a much longer name"]
    world.schedule.add_many((name, "t", every(60)) for name in names)
    events, scan, echo = [], world.store.scan, click.echo
    monkeypatch.setattr(world.store, "scan", lambda *a, **k: events.append("r") or scan(*a, **k))
    monkeypatch.setattr(click, "echo", lambda *a, **k: events.append("w") or echo(*a, **k))
    assert [row["name"] for row in json.loads(cli("list", "--json"))] == names
    assert "wr" in "".join(events)
    events.clear()
    assert [line.split("  ")[0] for line in cli("list").splitlines()[1:]] == names
    assert "wr" in "".join(events)


def test_list_filters_by_task_and_show_obeys_celerys_masks(world, cli):
    world.schedule.add("a", world.report.s("SECRET").set(argsrepr="(***)"), every(60))
    world.schedule.add("b", "shop.ping", every(60))
    printed = cli("list", "--task", "shop.report", "--json")
    assert [entry["name"] for entry in json.loads(printed)] == ["a"]
    assert "SECRET" not in printed + cli("show", "a") + cli("show", "a", "--json")


def test_status_says_healthy_only_when_nothing_needs_attention(world, cli):
    world.declare("bill", every("1 hour"))
    world.start()
    assert cli("status").endswith("\nHealthy.\n")
    world.schedule.hold("b")
    held = cli("status")
    world.schedule.release("b")
    Gate(world.repository, "well@host", world.clock).heartbeat(["celery"], ["lost@host"])
    cut_off = cli("status")
    world.worker.error = lambda message: "KeyError: 'iban'"
    world.until("11:01")
    world.worker.work()
    failing = cli("status")
    for printed, cause in ((held, "held"), (cut_off, "lost@host"), (failing, "failing: 'bill'")):
        assert cause in printed and "Healthy" not in printed
        assert printed.endswith("needs attention.\n")

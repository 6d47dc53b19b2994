"""Arguments that Celery would mask, and passwords in URLs, are shown nowhere."""

import json
import logging
import time

import pytest
from celery import chain

from anchorbeat import every
from anchorbeat.cli.reading import _facts
from anchorbeat.control.transfer import redbeat
from anchorbeat.control.transfer.other_schedulers import Foreign
from anchorbeat.model.masking import without_passwords

MASKS = {"argsrepr": "(***)", "kwargsrepr": "{***}"}


def secret(world):
    return world.report.s("SECRET", token="SECRET")


def by_a_route(world):
    world.app.conf.task_routes = {"shop.report": MASKS}
    return secret(world)


SIGNATURES = {
    "options": lambda world: secret(world).set(**MASKS),
    "route": by_a_route,
    "step": lambda world: chain(world.report.s("plain"), secret(world).set(**MASKS)),
    "link": lambda world: world.report.s().set(link=[secret(world).set(**MASKS)]),
}


def everything_shown(schedule):
    views = [*schedule.list(), *schedule.history(), *schedule.upcoming(), schedule.status()]
    views += [schedule.explain(entry.name) for entry in schedule.list()]
    texts = [json.dumps(view.to_json()) + repr(view) for view in views]
    for entry in schedule.list():
        texts += [entry.shown_args, entry.shown_kwargs, *_facts(entry, schedule.now()).values()]
    return "".join([*texts, *schedule.check()])


@pytest.mark.parametrize("how", SIGNATURES)
def test_what_celery_masks_is_in_no_view_name_or_log_line(world, caplog, how):
    caplog.set_level(logging.DEBUG, "anchorbeat")
    signature = SIGNATURES[how](world)
    world.app.add_periodic_task(60, signature)
    world.schedule.add("stored", signature, every(60))
    world.start()
    world.until("10:02")
    assert len({message.entry.name for message in world.publisher.messages}) == 2
    assert "SECRET" not in everything_shown(world.schedule) + caplog.text
    assert world.schedule.count(search="secret") == 0
    assert "SECRET" in world.schedule.export().dumps()


def test_each_mask_covers_only_its_own_arguments(world):
    world.schedule.add("a", world.report.s("SECRET", day=1).set(argsrepr="(***)"), every(60))
    view = world.schedule.get("a")
    assert (view.shown_args, view.shown_kwargs) == ("(***)", "{'day': 1}")
    assert (view.to_json()["args"], view.to_json()["kwargs"]) == (None, {"day": 1})
    assert view.args == view.recurrence.args == ("SECRET",)


def test_an_entry_whose_name_loses_a_secret_keeps_its_state(world, caplog):
    signatures = [world.report.s(f"SECRET{n}") for n in range(2)]
    old = [world.app.add_periodic_task(every("1 minute"), each) for each in signatures]
    world.start()
    world.until("10:01:30")
    world.schedule.pause(old[1], "for now")
    world.stop()
    world.until("10:03:30")

    world.app.conf.beat_schedule = {}
    for each in signatures:
        world.app.add_periodic_task(every("1 minute"), each.set(argsrepr="(***)"))
    caplog.clear()
    world.start()
    world.until("10:04:30")
    going, paused = sorted(world.schedule.list(), key=lambda view: view.args)
    assert going.name.startswith("shop.report(***) #")
    assert world.sent(going.name) == ["10:02", "10:03", "10:04"]
    assert (paused.pause.note, world.sent(paused.name)) == ("for now", [])
    world.worker.work()  # Runs that were queued before the deploy keep their name until they end.
    world.until("10:05:30", step=5)
    assert "SECRET" not in everything_shown(world.schedule) + caplog.text


def test_another_schedulers_copy_of_such_an_entry_is_not_imported_beside_it(world, monkeypatch):
    old = world.app.add_periodic_task(60, secret(world).set(**MASKS))
    row = {"name": old, "task": "shop.report", "trigger": {"every": "1h"}, "args": ["SECRET"]}
    copy = Foreign(old, False, lambda: row)
    monkeypatch.setattr(redbeat, "read", lambda *_: ("its Redis", [copy]))
    answer = world.schedule.import_(world.schedule.export_from("redbeat"))
    [entry] = world.schedule.list()
    assert (entry.source, entry.state) == ("code", "paused")
    assert "SECRET" not in repr(answer)


def test_a_mistake_in_such_an_entry_is_reported_without_its_arguments(world):
    world.app.add_periodic_task("never ever", secret(world).set(**MASKS))
    [problem] = world.schedule.check()
    assert "shop.report(...)" in problem and "SECRET" not in problem


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("poll:https://example.com:8443/users/@bob", None),
        ("http://localhost:80/@bob http://[::1]:80?to=a@b http://10.0.0.1:80/@c", None),
        ("redis://:12/ab@host/0", "redis://:***@host/0"),
        ("amqp://first.last:p@ss@host", "amqp://first.last:***@host"),
        ("https://a.io:1/?next=ftp://u:pw@b.io", "https://a.io:1/?next=ftp://u:***@b.io"),
    ],
)
def test_a_password_in_a_url_is_masked_and_a_port_is_not(text, shown):
    assert without_passwords(text) == (shown or text)


@pytest.mark.parametrize("piece", ["://a:", "://a.a", "://", "://a.b:1/"])
def test_masking_takes_linear_time(piece):
    """A pattern that starts again at each URL would need many minutes for this."""
    started = time.process_time()
    for text in ("@" + piece * 200_000, piece * 200_000 + "@"):
        without_passwords(text)
    assert time.process_time() - started < 10

"""Any Python string, in every text that a user can give. It is refused, or it harms nothing."""

import json
import logging
import random
from contextlib import suppress

import pytest

from anchorbeat import InvalidSchedule, every
from anchorbeat.model.pause import Pause
from anchorbeat.store import Repository
from anchorbeat.store.tables import PAUSES
from tests.beat.worker import Worker
from tests.control.world import World
from tests.fast import sampled
from tests.store.places import ENGINES

pytestmark = pytest.mark.parametrize("kind", ["memory", *ENGINES])

PIECES = [
    *["\udce9", "\ud83d", "\ud83d\ude00", "\0", "\x1f", "\x1b[2J", "\n", "\r", "\t", " ", "\xa0"],
    *["\xfe", "\xff", "\ufffd", "\uffff", "\u202e", "😀", "é", "e\u0301", "ß", "İ", "\U0010ffff"],
    *["'", '"', "`", "\\", "%", "%s", "%(a)s", "{", "{0}", "?", "*", "_", "/", ":", ";", ",", "-"],
    *["<schema>", "null", "__type__", "a://b:c@d", ".", "#", "a", "0", "x" * 150],
]


def texts(seed):
    """Each piece once, at a random place among a few others."""
    draw = random.Random(seed)
    pieces = draw.sample(PIECES, len(PIECES))
    return ["".join(pieces[at : at + 3]) for at in range(0, len(pieces), 3)] + PIECES[:4]


@pytest.fixture
def world(store, monkeypatch):
    world = World()
    monkeypatch.setattr(store, "now", world.clock.now)
    world.store, world.repository = store, Repository(store)
    world.worker = Worker(store, world.publisher.queue, world.clock)
    world.declare("bystander", every("1 minute"))
    yield world
    world.stop()


def run_until(world, *minutes):
    for minute in minutes:
        world.until(f"10:{minute:02}:30", step=30)
        world.worker.work()


def assert_unharmed(world, caplog, minutes):
    assert world.sent("bystander") == [f"10:{minute:02}" for minute in range(1, minutes + 1)]
    assert world.schedule.get("bystander").health == "ok"
    assert [
        each for each in caplog.records if each.exc_info and each.levelno >= logging.ERROR
    ] == []
    assert [each for each in caplog.records if getattr(each, "event", "") == "damage"] == []


def test_any_text_is_refused_or_kept_and_other_entries_go_on(world, caplog, kind):
    given = sampled(texts(seed=kind))
    world.declare("fan-out", every("1 minute", for_each=lambda run: [(t, ()) for t in given]))
    schedule, named = world.schedule, []
    for number, text in enumerate(given):
        with suppress(InvalidSchedule):
            schedule.add(text, "shop.ping", every("1 minute"))
            named.append(text)
        for name in (f"failing {number}", f"paused {number}", f"held {number}"):
            schedule.add(name, world.report.s(text, **{text: text}), every("1 minute"))
        schedule.pause(f"paused {number}", text, by=text)
        schedule.hold(name=f"held {number}", note=text, by=text)
        for give in (
            lambda: schedule.update(f"failing {number}", description=text),  # noqa: B023
            lambda: schedule.add(f"task {number}", text, every("1 minute")),  # noqa: B023
            lambda: schedule.add(f"own {number}", "t", every(60, schedule=text)),  # noqa: B023
            lambda: schedule.add(f"queue {number}", "t", every(60, options={"queue": text})),  # noqa: B023
            lambda: schedule.hold(f"~{text}"),  # noqa: B023
        ):
            with suppress(InvalidSchedule):
                give()
        # RabbitMQ takes any routing key, and beat then indexes the run by that queue's name.
        world.publisher.setbacks[f"queue {number}"] = text
    errors = {f"failing {number}": text for number, text in enumerate(given)}
    world.worker.error = lambda message: errors.get(message.name)
    world.start()
    run_until(world, 1)
    for number in range(len(given)):
        schedule.resume(f"paused {number}")
        schedule.release(name=f"held {number}")
    world.start()
    run_until(world, 2, 3)

    assert_unharmed(world, caplog, 3)
    assert len(world.sent("fan-out")) == 3 * len(given)
    assert len(named) > len(given) / 2
    for text in named:
        assert len(world.sent(text)) == 3
        assert text in [each.name for each in schedule.list(search=text, prefix=text[:1])]
    for number, text in enumerate(given):
        assert schedule.get(f"failing {number}").health == "failing"
        assert world.sent(f"paused {number}") == ["10:02", "10:03"]
        assert [gap.reason for gap in schedule.gaps(f"paused {number}")] == ["paused"]
        assert len(world.sent(f"held {number}")) == 3
        for field in ("search", "task", "prefix", "after"):
            with suppress(InvalidSchedule):
                schedule.page(**{field: text}, limit=1)
    json.dumps(
        [view.to_json() for view in (*schedule.list(), *schedule.history(), schedule.status())]
    )
    assert schedule.import_(schedule.export().dumps().encode(), dry_run=True).updated == 0
    assert all(map(schedule.remove, named))


def test_a_store_that_already_has_a_note_that_is_not_unicode_recovers(world, caplog):
    world.schedule.add("paused", "shop.ping", every("1 minute"))
    pause = Pause(world.clock.now(), b"caf\xe9".decode(errors="surrogateescape"))
    world.repository.transact(lambda tx: tx.put(PAUSES, "paused", (pause,)))
    world.start()
    run_until(world, 1, 2)
    world.schedule.resume("paused")
    run_until(world, 3)
    assert_unharmed(world, caplog, 3)
    assert world.sent("paused") == ["10:03"]

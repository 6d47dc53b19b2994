"""A machine with a wrong clock, another zone for the app, and new rules for a zone."""

import zoneinfo
from datetime import UTC
from importlib.resources import files

import pytest
from celery.schedules import schedule

from anchorbeat import Schedule, cron, every
from anchorbeat.beat import working_set
from anchorbeat.beat.replica import Replica
from anchorbeat.model.clock import Clock, StoreClock
from anchorbeat.service.runtime import engine_context
from anchorbeat.settings import zones_in_use
from anchorbeat.store.tables import CHECKPOINTS
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_datetime
from tests.beat.rig import HandClock
from tests.control.world import moment


class Wrong(Clock):
    def __init__(self, right, error):
        self.now, self.uptime = lambda: right.now() + self.error, right.uptime
        self.error = error


def minutes(first, last):
    return [f"10:{minute:02}" for minute in range(first, last + 1)]


def work_until(world, last):
    for time in minutes(world.clock.now() // MINUTE % 60 + 1, last):
        world.until(time)
        world.worker.work()


@pytest.mark.parametrize("error", [365 * DAY, -2 * HOUR, 90 * SECOND])
@pytest.mark.parametrize("from_start", [False, True])
def test_a_leader_with_a_wrong_clock_follows_the_stores(world, error, from_start, caplog):
    world.declare("a", every("1 minute", deadline=60))
    clock = Wrong(world.clock, error * from_start)
    world.beat = Replica(engine_context(world.app, world.repository, world.publisher, clock=clock))
    work_until(world, 3)
    clock.error = error
    work_until(world, 18)
    assert "so runs follow the store's" in caplog.text
    clock.error = 0
    work_until(world, 20)
    assert world.sent("a") == minutes(1, 20)
    assert world.schedule.get("a").last_success_at == moment("10:20")
    world.until("10:23")
    assert world.schedule.get("a").health == "overdue"


@pytest.mark.parametrize("error", [2 * HOUR, -2 * HOUR, 90 * SECOND, -90 * SECOND])
def test_a_client_with_a_wrong_clock_follows_the_stores(world, error):
    def client():
        clock = Wrong(world.clock, error)
        return Schedule(world.app, store=world.store, clock=clock, publisher=world.publisher)

    world.start()
    client().add("a", "t", every("1 minute"))
    work_until(world, 3)
    client().pause("a")
    work_until(world, 5)
    client().resume("a")
    work_until(world, 7)
    assert world.sent("a") == [*minutes(1, 3), *minutes(6, 7)]
    assert client().status().healthy
    assert client().run_now("a").last == moment("10:07")


@pytest.mark.parametrize("error", [HOUR, -HOUR])
def test_a_schedule_with_its_own_is_due_keeps_its_interval_under_a_wrong_clock(world, error):
    class Own(schedule):
        def is_due(self, last_run_at):
            return super().is_due(last_run_at)

    clock = Wrong(world.clock, error)
    world.app.now = lambda: to_datetime(clock.now())
    world.declare("a", Own(60))
    world.beat = Replica(engine_context(world.app, world.repository, world.publisher, clock=clock))
    world.until("10:05", step=5)
    assert world.sent("a") == minutes(1, 4)


def test_a_slow_answer_is_not_taken_for_a_wrong_clock():
    own = HandClock(DAY)
    clock = StoreClock(own, lambda: [own.now(), own.advance(MINUTE)][0])
    clock.sync()
    assert clock.error == 0 and clock.now() == own.now()


def deploy(world, zone):
    world.stop()
    world.app.conf.timezone = zone
    world.start()


def test_a_change_of_the_apps_zone_sends_each_run_when_due_and_nothing_else(world):
    world.schedule.add("passed", "t", cron("0 15 * * *"))
    world.schedule.add("sooner", "t", cron("0 22 * * *"))
    world.schedule.add("own", "t", cron("0 15 * * *", tz="UTC"))
    world.start()
    world.until("2026-03-03 10:00", step=3600)
    world.publisher.messages.clear()
    deploy(world, "Asia/Tokyo")  # It is 19:00 there.
    world.until("2026-03-04 07:00", step=3600)
    sent = [(m.name, m.planned, m.sent_at) for m in world.publisher.sent[3:]]
    assert all(planned == sent_at for _, planned, sent_at in sent)
    found = [world.sent(name, "%d %H") for name in ("passed", "sooner", "own")]
    assert found == [["04 06"], ["03 13"], ["03 15"]]


def test_a_zone_that_is_changed_back_while_the_index_is_rewritten_loses_no_run(world, monkeypatch):
    monkeypatch.setattr(working_set, "PAGE", 50)
    world.schedule.add_many((f"e{n}", "t", cron("0 12 * * *")) for n in range(100))
    world.start()
    world.stop()
    world.app.conf.timezone = "America/New_York"
    context = engine_context(world.app, world.repository, world.publisher, clock=world.clock)
    world.beat = Replica(context)
    before = world.rows()["progress"]
    while world.rows()["progress"] == before:
        world.beat.tick()
        world.sleep(0.5)
    assert not world.repository.get(CHECKPOINTS, "default").indexed_in
    deploy(world, "UTC")
    world.until("12:00", step=1800)
    assert len(world.publisher.messages) == 100


def test_the_index_is_rewritten_when_only_the_systems_zone_files_change(tmp_path, monkeypatch):
    def in_use(rules):
        path = tmp_path / rules / "Europe" / "Paris"
        path.parent.mkdir(parents=True)
        path.write_bytes((files("tzdata.zoneinfo") / rules.rstrip("2")).read_bytes())
        monkeypatch.setattr(zoneinfo, "TZPATH", (str(tmp_path / rules),))
        return zones_in_use(UTC)

    assert in_use("CET") == in_use("CET2") != in_use("EET")

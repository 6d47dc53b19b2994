"""The morning that every sample holds. Add to it only together with a new format."""

from datetime import UTC, date, datetime
from decimal import Decimal

from celery import chain
from celery.schedules import crontab

from anchorbeat import Schedule, at, cron, every
from anchorbeat.app.stores import open_repository
from anchorbeat.beat.replica import Replica
from anchorbeat.model.message import SendError
from anchorbeat.service.runtime import engine_context
from anchorbeat.triggers.instants import HOUR, MINUTE, to_datetime
from tests.beat.rig import Broker, HandClock, instant
from tests.beat.worker import Worker
from tests.store.places import new_app

ODD_NAME = 'digest:"Zoë" 😀 '


def stored_entries(app):
    task = app.signature("shop.report")
    arguments = [42, "é", Decimal("1.50"), datetime(2026, 1, 1, tzinfo=UTC)]
    policy = {"catch_up": "latest", "grace": 30, "jitter": 20, "schedule": "reports"}
    return [
        ("elapsed", task, every("45 minutes", start="2026-03-02 09:00", until="2026-03-02 11:30")),
        ("monthly", task, every("1 month", start="2026-01-02 11:00")),
        ("phrase", task, every("weekday", start="11:05")),
        ("rrule", task, every("FREQ=MONTHLY;BYDAY=1MO;BYHOUR=11;BYMINUTE=10;BYSECOND=0")),
        ("cron", task, cron("15 12 * * 1", tz="Europe/Paris", second=30)),
        ("hashed", task, cron("H 11 * * *")),
        ("excluded", task, cron("0 11 * * *", exclude=[date(2026, 3, 2)])),
        ("crontab", task, crontab(minute=20, hour=11)),
        ("once", task, at("2026-03-02 11:25")),
        ("policy", task, every("30 minutes", **policy)),
        ("paused", task, every("10 minutes")),
        ("canvas", chain(task, task), cron("35 11 * * *")),
        (ODD_NAME, task.clone(arguments, {"a": None}, queue="mail"), cron("40 11 * * *")),
    ]


def later_entries(app):
    """What only format 2 and later can hold."""
    task = app.signature("shop.report")
    return [
        ("2/failing", task, every("10 minutes", deadline="3 minutes", pause_after=50)),
        ("2/running", task, every("30 minutes", overlap="wait")),
        ("2/held", task, every("20 minutes")),
        ("2/edited", task, every("15 minutes")),
    ]


class Shop:
    """An app on a real store, with a clock that is moved by hand. Its broker and tasks pretend."""

    def __init__(self, url, time):
        declared = {"tick": every("10 minutes"), "stuck": every("20 minutes")}
        items = {name: {"task": "shop.report", "schedule": each} for name, each in declared.items()}
        self.app = new_app(anchorbeat_store_url=url, beat_schedule=items, result_expires=None)
        self.repository, self.clock = open_repository(self.app), HandClock(instant(time))
        self.store, self.broker = self.repository.store, Broker(self.clock)
        self.store.now = self.clock.now  # Otherwise beat would follow the server's clock.
        self.worker = Worker(self.store, self.broker.queue, self.clock)
        self.schedule = Schedule(self.app, store=self.store, clock=self.clock)
        context = engine_context(self.app, self.repository, self.broker, clock=self.clock)
        self.replica = Replica(context)
        self.replica.name = f"beat-{time}"

    def run_until(self, time):
        while self.clock.now() < instant(time):
            self.clock.advance(MINUTE)
            while self.replica.serve(self.clock.now()) == 0:
                pass
            self.worker.work()

    def sent(self):
        runs = {}
        for message in self.broker.sent:
            runs.setdefault(message.name, []).append(f"{to_datetime(message.planned):%H:%M}")
        return runs


def live_the_morning(url):
    """Run from 10:01 to 10:45 on Monday 2 March 2026, and end as a killed beat does."""
    shop = Shop(url, "10:00")
    shop.worker.error = lambda message: "ValueError: no" if message.name == "2/failing" else None
    shop.worker.duration = lambda message: HOUR * (message.name == "2/running")
    shop.run_until("10:01")
    shop.schedule.add_many(stored_entries(shop.app) + later_entries(shop.app))
    shop.schedule.add("done", "shop.report", at("2026-03-02 10:05"))
    shop.run_until("10:25")
    shop.schedule.pause("paused", note="for the audit")
    shop.schedule.hold("2/held", note="for the move")
    shop.broker.setbacks["stuck"] = SendError("refused", "the queue is full")
    shop.run_until("10:35")
    shop.replica.chores.settle()
    shop.worker.is_away = True
    shop.run_until("10:45")
    shop.schedule.update("2/edited", trigger=every("30 minutes"))
    shop.store.close()

"""django-celery-beat's scheduler and ours, on the same rows and edits, by a clock that is moved.

`python -m mysite.beside_dcb` runs the function of this module that is named on the command line.
Both schedulers are the real ones. Only the broker is left out, and our store is in memory.
"""

import json
import random
import sys
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count
from unittest.mock import patch

import django
import time_machine
from django.core.management import call_command
from django.db import connection

from mysite.celery import app

django.setup()

from django_celery_beat import models, schedulers  # noqa: E402

from anchorbeat import Schedule  # noqa: E402
from anchorbeat.beat.replica import Replica  # noqa: E402
from anchorbeat.contrib.django.scheduler import RowFollower  # noqa: E402
from anchorbeat.model.clock import Clock  # noqa: E402
from anchorbeat.service.runtime import engine_context  # noqa: E402
from anchorbeat.store import Repository  # noqa: E402
from anchorbeat.store.drivers.memory import MemoryStore  # noqa: E402

START = datetime(2026, 3, 2, 5, 0, tzinfo=UTC)
rows, in_code = models.PeriodicTask.objects, app.conf.beat_schedule


def minute(number):
    return START + timedelta(minutes=number)


def every(minutes):
    return {"interval": models.IntervalSchedule.objects.create(every=minutes, period="minutes")}


def cron(minute, hour="*", zone="UTC"):
    row = models.CrontabSchedule.objects.create(minute=minute, hour=hour, timezone=zone)
    return {"crontab": row}


def once(number):
    row = models.ClockedSchedule.objects.create(clocked_time=minute(number))
    return {"clocked": row, "one_off": True}


def sun(event, longitude):
    solar = models.SolarSchedule.objects
    return {"solar": solar.get_or_create(event=event, latitude=10, longitude=longitude)[0]}


def add(name="row", **fields):
    return rows.create(name=name, task="work", **{"args": json.dumps([name]), **fields})


def save(name="row", /, *, only=False, **fields):
    row = rows.get(name=name)
    for field, value in fields.items():
        setattr(row, field, value)
    row.save(update_fields=[*fields] if only else None)


class Theirs(schedulers.DatabaseScheduler):
    producer = None

    def __init__(self, world):
        self.world = world
        super().__init__(app)
        self._finalize.cancel()

    def apply_entry(self, entry, producer=None):
        self.world.note(entry)

    def adjust(self, seconds):
        return seconds  # Waking early makes up for the delays of a real clock.

    def serve(self):
        for _ in range(2):  # A tick that disables a row ends the round early.
            while not self.tick():
                pass
        self.sync()

    stop = serve


class Ours:
    def __init__(self, world):
        self.world = world
        context = engine_context(app, Repository(world.store), self, clock=world)
        self.replica = Replica(context)
        self.follower = RowFollower(app, self.replica)

    def connect(self):
        pass

    def prepare(self, entry):
        pass

    def publish(self, messages, store, now):
        for message in messages:
            self.world.note(message.entry)
        return ["celery"] * len(messages)

    def serve(self, *, writes_back=True):
        self.follower.step()
        for _ in range(4):  # Taking the lease, reading the code, reading the rows, and sending.
            while not self.replica.serve(self.world.now()):
                pass
        if writes_back:
            self.follower.step()

    def stop(self):
        self.follower.close()
        self.replica.close()


class World(Clock):
    """Empty tables at START, and the record of what is sent from then on."""

    def __init__(self, traveller):
        for kind in ("Interval", "Crontab", "Solar", "Clocked"):
            getattr(models, f"{kind}Schedule").objects.all().delete()
        rows.all().delete()
        models.PeriodicTasks.objects.update_or_create(ident=1, defaults={"last_update": minute(-1)})
        self.traveller, self.minute, self.beat = traveller, 0, None
        traveller.move_to(START)
        self.store = MemoryStore(self.now)
        self.schedule = Schedule(app, store=self.store, clock=self)
        self.sent = defaultdict(list)

    def uptime(self):
        return self.now()

    def note(self, entry):
        message = entry.task, list(entry.args), dict(entry.kwargs), dict(entry.options)
        self.sent[entry.args[0]].append((self.minute, message))

    def times(self, label="row"):
        return [when for when, _ in self.sent[label]]

    def use(self, kind):
        if self.beat:
            self.beat.stop()
        self.beat = kind and kind(self)
        return self.until(self.minute)

    def until(self, end, edits=None, **options):
        """Each minute has its edit, if any, and then the scheduler's turn."""
        for self.minute in range(min(self.minute + 1, end), end + 1):  # noqa: B020
            self.traveller.move_to(minute(self.minute))
            (edits or {}).get(self.minute, lambda: None)()
            if self.beat:
                self.beat.serve(**options)
        return self


def new_row(pick, name, now):
    """Return the arguments of `add` for a row of any kind, with any of the options."""
    soon = now + pick(range(3, 40))
    timing = pick(
        [
            lambda: every(pick([3, 7, 20])),
            lambda: every(pick([5, 11])) | {"last_run_at": minute(now - pick([1, 4]))},
            lambda: every(pick([4, 9])) | {"start_time": minute(soon)},
            lambda: every(pick([6, 13])) | {"one_off": True},
            lambda: cron(pick(["*/10", "5,35", "50-3"])),
            lambda: cron(pick(["0", "*/20"]), pick(["11", "10-12"]), "Asia/Kolkata"),
            lambda: cron("15", "0,1", "America/New_York") | {"one_off": pick([True, False])},
            lambda: once(pick([soon, now - 5])),
            lambda: sun(*pick([("sunrise", 10), ("dawn_civil", 0), ("solar_noon", 95)])),
        ]
    )()
    options = [
        {"queue": "slow", "priority": pick([0, 5])},
        {"exchange": "x", "routing_key": "k"},
        {"headers": '{"team": "ops"}', "description": "Why"},
        {"expire_seconds": 600},
        {"expires": minute(soon + 30) + timedelta(seconds=30)},
        {"enabled": False},
        {},
    ]
    return {"name": name, **timing, **pick(options)}


def lengthen(name):
    interval = rows.get(name=name).interval
    interval.every += 3
    interval.save()


def choose_edit(pick, now):
    """Return an edit, to make now, of a kind in which the manual lists no difference."""
    row, only = pick([*rows.order_by("pk")]), pick([True, False])
    name, seed = row.name, pick(range(10**6))
    edits = [
        lambda: add(**new_row(random.Random(seed).choice, f"added at {now}", now)),
        lambda: rows.get(name=name).delete(),
    ]
    if row.enabled and not (row.start_time or row.one_off):
        edits.append(lambda: save(name, enabled=False, only=only))
    if not (row.enabled or row.start_time or row.expires or row.last_run_at):
        edits += [lambda: save(name, enabled=True)] * 3
    if row.enabled and row.last_run_at and not row.one_off:
        edits.append(lambda: save(name, name=f"renamed at {now}"))
        edits.append(lambda: save(name, queue=f"q{now}", only=only))
        edits += [lambda: lengthen(name)] * 2 if row.interval else []
    if row.clocked and not (row.expires or row.total_run_count):
        edits.append(lambda: save(name, enabled=True, **once(now + 4)))
    return pick(edits)


def history(traveller, seed, turns, chosen):
    """Return what is sent in 90 minutes, and the rows at the end.

    `turns` says which scheduler runs until when. The first history chooses the edits for all.
    """
    world, pick = World(traveller), random.Random(seed).choice
    for number in range(16):
        add(**new_row(pick, f"row {number}", 0))

    def edit(now):
        chosen[now] = chosen.get(now) or choose_edit(pick, now)
        chosen[now]()

    edits = {now: partial(edit, now) for now in range(2, 90, 3)}
    for kind, until in turns:
        world.use(kind).until(until, edits)
    world.use(None)
    if turns[-1][0] is Theirs:
        # It would disable these when it next looked at them.
        spent = rows.filter(one_off=True, total_run_count__gt=0)
        spent.update(enabled=False, total_run_count=0, last_run_at=None)
    columns = rows.order_by("name").values_list("name", "enabled", "total_run_count", "last_run_at")
    # We write a solar run's planned time, and they write the minute in which they sent it.
    solar = {row.name for row in rows.filter(solar__isnull=False)}
    return dict(world.sent), [row[:3] if row[0] in solar else row for row in columns]


def generated(traveller, seeds=4):
    compared = 0
    for seed in range(int(seeds)):
        chosen = {}
        sent, table = history(traveller, seed, [(Theirs, 90)], chosen)
        for turns in ([(Ours, 90)], [(Theirs, 20), (Ours, 45), (Theirs, 70), (Ours, 90)]):
            our_sent, our_table = history(traveller, seed, turns, chosen)
            for label in sent.keys() | our_sent.keys():
                expected, found = sent.get(label), our_sent.get(label)
                assert expected == found, (seed, len(turns), label, expected, found)
            assert table == our_table, (seed, turns, set(table) ^ set(our_table))
        compared += sum(map(len, sent.values()))
    assert compared > 40 * int(seeds)


# A phrase of the manual's list of differences -> the edits by minute, and the minutes up to 30 in
# which each scheduler then sends the row.
DIFFERENCES = {
    "A time that has already passed under the new schedule": (
        {1: lambda: add(last_run_at=minute(1), **every(60)), 16: lambda: save(**every(10))},
        ([16, 26], [21]),
    ),
    "Saving a row that has never run": (
        {1: lambda: add(**every(20)), 6: lambda: save(description="new")},
        ([26], [21]),
    ),
    "A row that is enabled again waits": (
        {
            1: lambda: add(start_time=minute(2), **every(10)),
            3: lambda: save(enabled=False),
            7: lambda: save(enabled=True),
        },
        ([2, 7, 17, 27], [2, 12, 22]),
    ),
    "first matching time from its `start_time`": (
        {1: lambda: add(start_time=minute(5), **cron("20")), 5: lambda: every(1)},
        ([5, 20], [20]),
    ),
    "Moving `last_run_at` back": (
        {1: lambda: add(**cron("2")), 9: lambda: save(last_run_at=minute(-90))},
        ([2, 9], [2]),
    ),
    "An interval does not drift": (
        {1: lambda: add(last_run_at=minute(-12), **every(10))},
        ([1, 11, 21], [1, 8, 18, 28]),
    ),
    "A write that bypasses `save()`": (
        {1: lambda: add(**cron("*")), 3: lambda: rows.update(enabled=False)},
        ([2, 3, 4, 5], [2]),
    ),
}


def differences(traveller):
    for phrase, (edits, expected) in DIFFERENCES.items():
        found = tuple(World(traveller).use(k).until(30, edits).times() for k in (Theirs, Ours))
        assert found == expected, (phrase, found)
        print("Differs:", phrase)


def refused(action, *arguments, **keywords):
    try:
        action(*arguments, **keywords)
    except ValueError as error:
        return str(error)
    raise AssertionError("It was not refused")


def through_anchorbeat(traveller):
    """A mirrored entry can be seen and operated, but only its row can change it."""
    world = World(traveller)
    row, schedule = add(description="Why", **every(5)), world.schedule
    world.use(Ours).until(6)
    entry = schedule.get("row")
    assert (entry.source, entry.periodic_task_id) == ("django-celery-beat", row.pk)
    assert entry.description == "Why"
    assert "change or delete that row" in refused(schedule.remove, "row")
    assert "change or delete that row" in refused(schedule.update, "row", args=[1])
    assert "change or delete that row" in refused(schedule.add, "row", "work", 60)
    assert schedule.remove_many("r") == 0
    stamp = models.PeriodicTasks.last_change()
    world.until(11)
    assert (models.PeriodicTasks.last_change(), rows.get().date_changed) == (stamp, START)

    save(name="renamed")
    world.until(12)
    assert [each.kind for each in schedule.history("renamed")] == ["sent", "sent"]
    schedule.pause("renamed", "mine")
    world.until(17, {13: lambda: save("renamed", enabled=False)})
    assert "enable its row" in refused(schedule.resume, "renamed")
    assert not schedule.export().entries
    world.until(22, {18: lambda: save("renamed", enabled=True)})
    assert (schedule.get("renamed").pause.note, world.times()) == ("mine", [5, 10])


def bad_rows(traveller):
    world = World(traveller)
    add(**every(1))
    causes = {
        "args is not JSON": {"args": "['a']", **every(1)},
        "kwargs is not a dict": {"kwargs": "[1]", **every(1)},
        "do not fit work": {"args": "[1, 2]", **every(1)},
        "61": cron("61"),
        "it has no schedule": {},
        "Mars/Olympus": cron("5", zone="Asia/Tokyo"),
    }
    add("long" * 200, **every(1))
    rezone = "UPDATE django_celery_beat_crontabschedule SET timezone = %s WHERE timezone = %s"
    connection.cursor().execute(rezone, ["Mars/Olympus", "Asia/Tokyo"])
    rows.bulk_create(models.PeriodicTask(name=k, task="work", **v) for k, v in causes.items())
    world.use(Ours).until(2).beat.replica.chores.settle()
    assert world.times() == world.times("long" * 200) == [1, 2]
    for cause in causes:
        entry = world.schedule.get(cause)
        assert entry.health == "failing" and cause in entry.problem and entry.periodic_task_id
        assert entry.source == "django-celery-beat"
    assert world.schedule.status().failing == len(causes)

    connection.cursor().execute(rezone, ["Asia/Tokyo", "Mars/Olympus"])
    save("args is not JSON", args='["mended"]')
    rows.exclude(name__in=["row", "args is not JSON"]).delete()
    world.until(4).beat.replica.chores.settle()
    # There is no worker here, so no run of the mended row has succeeded yet.
    assert (world.times("mended"), world.schedule.status().failing) == ([3, 4], 1)
    assert world.schedule.get("args is not JSON").health == "failing"


def bad_row_under_a_used_name(traveller):
    """As on a real machine, time passes between two readings of the clock."""
    world, ticks = World(traveller), count()
    world.now = lambda: Clock.now(world) + next(ticks)
    add(**every(1))
    world.use(Ours).until(2).until(3, {3: rows.all().delete})
    world.until(5, {4: lambda: add(args="[", **every(1))}).beat.replica.chores.settle()
    assert world.schedule.status().failing_names == ("row",)


def copies_of_the_code(traveller):
    items = {
        name: {"task": "work", "schedule": cron("*/10")["crontab"].schedule, "args": [name]}
        for name in ("row", "off")
    }
    in_code.update(items)
    world = World(traveller).use(Theirs).until(11, {5: lambda: save("off", enabled=False)})
    world.use(None).until(21).use(Ours).until(31).use(Theirs).until(41).use(Ours).until(51)
    assert (world.times(), world.times("off")) == ([10, 21, 30, 40, 50], [])
    assert rows.get(name="row").total_run_count == 5
    assert world.until(61, {55: lambda: save("off", enabled=True)}).times("off") == [60]
    in_code["new"] = in_code.pop("row") | {"renamed_from": "row"}
    assert world.use(Ours).until(71).times()[-2:] == [60, 70]
    # The copy under the earlier name still counts the entry's runs, and still switches it off.
    assert rows.get(name="row").last_run_at == minute(70)
    assert world.until(81, {75: lambda: save(enabled=False)}).times()[-1] == 70
    assert world.until(91, {85: lambda: save(enabled=True)}).times()[-2:] == [70, 90]
    in_code.clear()


def enabled_while_away(traveller):
    """A row that was disabled when we last led owes its runs from when it was enabled."""
    for timing, switch_at, expected in [
        (partial(every, 10), 25, [10, 23, 35, 43]),
        (partial(cron, "*/10"), 25, [10, 20, 35, 40]),
        (partial(cron, "10,20"), 18, [10, 35]),
    ]:
        world = World(traveller)
        add(**timing())
        world.use(Ours).until(12, {11: lambda: save(enabled=False)}).use(Theirs)
        world.until(switch_at, {13: lambda: save(enabled=True)}).use(None).until(35).use(Ours)
        assert world.until(45).times() == expected, (expected, world.times())


def mended_row(traveller):
    """It keeps its gaps, and the runs that it missed while it was bad become gaps too."""
    world = World(traveller)
    add(**cron("*/10"))
    world.use(Ours).until(11).use(None).until(35).use(Ours).until(41)
    world.until(75, {42: lambda: save(args="[")}).beat.replica.chores.settle()
    save(args='["row"]')
    world.until(81).beat.replica.chores.settle()
    assert world.times() == [10, 35, 40, 76, 80], world.times()
    gaps = [(gap.first, gap.last) for gap in world.schedule.gaps("row").stretches]
    assert gaps == [(minute(20), minute(20)), (minute(50), minute(60))], gaps


def disabled_while_bad(traveller):
    """It keeps its history and gaps in whatever order it is broken, disabled and mended."""
    spoil, mend = partial(save, args="["), partial(save, args='["row"]')
    off, on = partial(save, enabled=False), partial(save, enabled=True)
    for before, after in [
        ([spoil, off], [mend, on]),
        ([spoil, off], [on, mend]),
        ([spoil, off], [partial(mend, enabled=True)]),
        ([off, spoil], [mend, on]),
        ([partial(spoil, enabled=False)], [mend, on]),
    ]:
        world = World(traveller)
        add(**cron("*/10"))
        world.use(Ours).until(11).use(None).until(35).use(Ours).until(41)
        for minutes, edit in enumerate([*before, None, *after], 43):
            world.until(minutes, {minutes: edit or int}).beat.replica.chores.settle()
            is_bad = rows.filter(enabled=True, args="[").exists()
            if is_bad or not rows.get().enabled:
                assert world.schedule.status().failing == is_bad, (before, after, minutes)
                assert (world.schedule.get("row").health == "failing") == is_bad
        world.until(61).beat.replica.chores.settle()
        assert world.times() == [10, 35, 40, 50, 60], (before, after, world.times())
        sent = {each.last for each in world.schedule.history("row") if each.kind == "sent"}
        assert sent == {minute(n) for n in (10, 30, 40, 50, 60)}, (before, after, sent)
        gaps = [(gap.first, gap.last) for gap in world.schedule.gaps("row").stretches]
        assert gaps == [(minute(20), minute(20))], (before, after, gaps)


def undecodable_values(traveller, value):
    """A time that Python cannot hold makes its own row bad, and edits of others are followed."""
    world, columns = World(traveller), ("expires", "start_time", "last_run_at", "date_changed")
    for name in (*columns, "row"):
        add(name, **every(2))
    add("clocked_time", **once(50))
    world.use(Ours).until(1)
    update = "UPDATE django_celery_beat_{} SET {} = %s WHERE {}"
    with connection.cursor() as cursor:
        cursor.execute(update.format("clockedschedule", "clocked_time", "1 = 1"), [value])
        for column in columns:
            cursor.execute(update.format("periodictask", column, f"name = '{column}'"), [value])
    add("added", **every(1))
    world.until(2).use(Ours).until(4, {3: lambda: save(enabled=False)})
    assert (world.times(), world.times("added")) == ([2], [2, 3, 4])
    for name in (*columns, "clocked_time"):
        assert f"{name} cannot be read" in world.schedule.get(name).problem
    left_out = " ".join(world.schedule.export_from("django-celery-beat").left_out)
    assert "'expires' is left out: its expires cannot be read" in left_out
    rows.filter(name="expires").update(expires=None)
    assert world.until(7).times("expires")[-1] == 6


def killed_leader(traveller):
    """Its successor writes back what it had sent, and heeds the edits made in between."""
    world = World(traveller)
    for name, timing in {"row": every(2), "gone": every(2), "once": once(4)}.items():
        add(name, **timing)
    world.use(Ours).until(3).until(4, writes_back=False).beat = None
    rows.filter(name="gone").delete()
    world.until(5).use(Ours)
    assert rows.get(name="row").total_run_count == 2
    assert not rows.get(name="once").enabled
    world.until(6)
    assert [world.times(name) for name in ("row", "gone", "once")] == [[2, 4, 6], [2, 4], [4]]


def edit_before_write_back(traveller):
    """A task that gives its own one-off a new time must not have the row disabled."""
    world = World(traveller)
    add(**once(2))
    world.use(Ours).until(2, writes_back=False)
    save(**once(4))
    assert world.until(5).times() == [2, 4]


def swapped_names(traveller):
    world = World(traveller)
    add("a", **every(2)), add("b", **every(3))
    world.use(Ours).until(3)
    save("a", name="c"), save("b", name="a"), save("c", name="b")
    world.until(6)
    assert (world.times("a"), world.times("b")) == ([2, 4, 6], [3, 6])


def name_taken_by_the_code(traveller):
    """One deploy renames a row, and gives its old name to an entry in the code."""
    world = World(traveller)
    add(**every(10))
    world.use(Ours).until(11).use(None)
    save(name="renamed")
    in_code["row"] = {"task": "work", "schedule": 600, "args": ["code"]}
    assert world.use(Ours).until(31).times() == [10, 20, 30]
    assert len(world.times("code")) == 2
    in_code.clear()


def large_table(traveller):
    """Saves and deletes take effect at once, also far beyond the page that the sweep is at."""
    world = World(traveller)
    shared, own = every(100), every(100)
    many = (models.PeriodicTask(name=f"r{n}", task="work", **shared) for n in range(3100))
    rows.bulk_create(many)
    add("last", **own)
    world.use(Ours).use(None).until(1).use(Ours).until(2)
    own["interval"].every = 7
    own["interval"].save()
    save("r3098", enabled=False, only=True)
    rows.filter(name="r3099").delete()
    world.beat.follower.step()
    assert "7 minutes" in world.schedule.get("last").trigger
    assert (world.schedule.get("r3098").state, world.schedule.get("r3099")) == ("paused", None)


def unreadable_table(traveller):
    """The leader goes on with what it last read, but must not be taken for healthy."""
    world = World(traveller)
    add(**every(1))
    ours = world.use(Ours).beat
    with patch("threading.Thread.start"):  # The test takes the thread's steps.
        ours.follower.start()

    def problems_at(seconds):
        traveller.move_to(START + timedelta(seconds=seconds))
        ours.follower._reporting_errors(ours.follower.step)
        for _ in range(3):
            ours.replica.serve()
            ours.replica.keep_leases()
            traveller.shift(1)
        return world.schedule.status().problems

    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE django_celery_beat_periodictasks RENAME TO moved")
    assert problems_at(30) == ()
    [problem] = problems_at(70)
    assert "Cannot follow" in problem and "no such table" in problem and len(world.times()) == 1
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE moved RENAME TO django_celery_beat_periodictasks")
    assert problems_at(80) == ()


if __name__ == "__main__":
    call_command("migrate", run_syncdb=True, verbosity=0)
    in_code.clear()
    with time_machine.travel(START, tick=False) as traveller:
        for words in sys.argv[1:]:
            name, *arguments = words.split("=")
            globals()[name](traveller, *arguments)

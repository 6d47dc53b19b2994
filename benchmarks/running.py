"""A beat that keeps running: steady load, start-up, idling, lateness, failover, and the worker."""

import json
import math
import random
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median, quantiles
from zoneinfo import available_timezones

from anchorbeat import Schedule, at, cron, every
from anchorbeat.model.history import DEFAULT_LENGTH
from anchorbeat.store import runs
from anchorbeat.store.tables import RUNS
from anchorbeat.triggers.instants import SECOND
from benchmarks.stage import OURS, REDBEAT, Stage, sleep_until
from tests.project import wait_for

QUICK_SENTINEL = "entries['sentinel']['schedule'] = 0.1"
STOPS = {"SIGKILL": "kill", "SIGTERM": "terminate"}


def idle_entries(number):
    hour = (time.gmtime().tm_hour + 12) % 24
    return f"declare({number}, lambda i: crontab(minute=i % 60, hour={hour}))\n"


def steady(scheduler, entries, seconds):
    """Each entry is due every second. The window opens and closes between two of them."""
    with Stage() as stage:
        stage.write(f"declare({entries}, lambda i: 1.0)")
        beat = stage.beat(scheduler)
        stage.ready()
        began = math.ceil(time.time() + 1) + 0.9
        sleep_until(began)
        stage.client.delete("celery")
        cpu, received, sizes = beat.cpu(), 0, []
        for second in range(1, seconds + 1):
            sleep_until(began + second)
            received += stage.drain()
            sizes.append(beat.megabytes())
        return {
            "CPU µs a message": (beat.cpu() - cpu) / received * 1e6,
            "% delivered": received / (entries * seconds) * 100,
            "MB halfway": max(sizes[: seconds // 2]),
            "MB at the end": max(sizes),
        }


def finished_runs(setup=lambda stage: None, entries=300, seconds=10):
    """A worker executes a run of each entry every second. The histories are first filled."""
    with Stage() as stage:
        setup(stage)
        stage.write(
            "app.conf.task_ignore_result = True\n"
            f"entries.clear()\ndeclare({entries}, lambda i: 1.0)"
        )
        stage.project.start("worker", "-c2", "--without-mingle", "--without-gossip")
        schedule, beat = Schedule(stage.app), stage.beat()

        def once_settled(wait):
            time.sleep(wait)
            schedule.hold()
            stage.wait_for_inbox()
            wait_for(lambda: not stage.repository.indexes(RUNS))
            histories = [runs.history_of(stage.repository, f"entry-{i}") for i in range(entries)]
            assert all(len(each.sent) == DEFAULT_LENGTH for each in histories)
            finished = sum(each.sent[-1].last // SECOND for each in histories)
            figures = finished, beat.cpu(), stage.store_bytes(with_free_space=False)
            schedule.release()
            return figures

        wait_for(lambda: stage.repository.indexes(RUNS))
        before, after = once_settled(DEFAULT_LENGTH + 2), once_settled(seconds)
        finished, cpu, grown = (b - a for a, b in zip(before, after, strict=True))
        return {"beat's CPU µs a run": cpu / finished * 1e6, "store bytes a run": grown / finished}


def start_and_idle(number):
    """They start one after the other, and then idle side by side through the same minute."""
    with Stage() as ours, Stage() as theirs:
        beats, figures = {}, {}
        for name, stage, scheduler in ("anchorbeat", ours, OURS), ("RedBeat", theirs, REDBEAT):
            stage.write(idle_entries(number))
            beats[name] = beat = stage.beat(scheduler)
            stage.ready()
            figures[f"start-up CPU s, {name}"] = beat.cpu()
        time.sleep(2)
        before = {name: beat.cpu() for name, beat in beats.items()}
        time.sleep(60)  # Some of our chores come only once a minute.
        for name, beat in beats.items():
            figures[f"idle CPU ms/s, {name}"] = (beat.cpu() - before[name]) / 60 * 1e3
            figures[f"MB, {name}"] = beat.megabytes()
        return figures


def mixed_entries(number):
    """Digests in many zones, hashed crons, intervals with jitter, and one-offs."""
    chance, zones = random.Random(number), sorted(available_timezones())[:400]
    now = datetime.now(UTC)
    kinds = [
        lambda: cron(
            f"{chance.randrange(60)} {chance.randrange(24)} * * *", tz=chance.choice(zones)
        ),
        lambda: cron("#weekly"),
        lambda: every(f"{chance.randint(1, 30)} days", tz=chance.choice(zones), jitter="1 hour"),
        lambda: at(now + timedelta(days=1 + 30 * chance.random())),
    ]
    for i in range(number):
        yield f"entry-{i}", {"task": "noop", "args": [i]}, kinds[i % 4]()


def failover(number, stop):
    with Stage() as stage:
        stage.write(idle_entries(number) + QUICK_SENTINEL)
        return {"s": take_over(stage, stop)}


def take_over(stage, stop):
    """Return the seconds from stopping a leader to its standby's first message."""
    stage.client.delete("sentinel")
    leader = stage.beat().process
    stage.ready()
    standby = stage.beat(OURS, "-lINFO")
    standby.process.wait_for_log("Standing by")
    time.sleep(1 + random.random())
    began = time.time()
    getattr(leader, stop)()
    time.sleep(0.05)
    stage.client.delete("sentinel")
    seconds = stage.fills(1, queue="sentinel") - began
    standby.stop()
    return seconds


def lateness(seconds=20):
    with Stage() as stage:
        stage.write(idle_entries(100_000) + QUICK_SENTINEL)
        stage.beat()
        stage.ready()
        time.sleep(2)
        stage.client.delete("sentinel")
        late = []
        for _ in range(10 * seconds):
            _, message = stage.client.brpop("sentinel", timeout=4)
            now, run = time.time(), json.loads(message)["headers"]["anchorbeat"]
            late.append((now - datetime.fromisoformat(run["scheduled_at"]).timestamp()) * 1e3)
        p99 = quantiles(late, n=100, method="inclusive")[-1]
        return {"p99 ms": p99, "median ms": median(late), "most ms": max(late)}


MEASURES = {
    "steady": {
        "anchorbeat": partial(steady, OURS, 1000, 10),
        "RedBeat": partial(steady, REDBEAT, 1000, 10),
    },
    "sustained": {"10,000 a second": partial(steady, OURS, 10_000, 60)},
    "start-up": {f"{n:,}": partial(start_and_idle, n) for n in (10_000, 100_000)},
    "finished-runs": {
        "Redis": finished_runs,
        "PostgreSQL": partial(finished_runs, Stage.use_postgresql),
    },
    "failover": {
        f"{signal}, {number:,}": partial(failover, number, stop)
        for signal, stop in STOPS.items()
        for number in (100, 100_000)
    },
    "lateness": {"beside 100,000": lateness},
}

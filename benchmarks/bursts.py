"""Many runs that are due at one instant: the time from that instant to the last message."""

import json
import math
import time
from functools import partial

from benchmarks.stage import OURS, REDBEAT, Stage, sleep_until, timed
from tests.servers import Proxy

NUMBER = 10_000
HOURLY = "every('1 hour', start=DUE{})"
PLAIN = f"declare(N, lambda i: {HOURLY.format('')})"


def watch(stage, beat, due, number, seconds=120):
    stage.ready()
    assert time.time() < due - 0.5, "Beat had not started by the time that the runs were due"
    sleep_until(due - 0.1)
    assert not stage.length(), "Messages left early"
    cpu = beat.cpu()
    last = stage.fills(number, seconds)
    cpu = beat.cpu() - cpu
    sent = stage.length()
    if stage.broker.startswith("redis"):
        ids = {json.loads(each)["headers"]["id"] for each in stage.client.lrange("celery", 0, -1)}
        sent = len(ids)
    return {
        "ms": (last - due) * 1e3,
        "CPU µs a message": cpu / sent * 1e6,
        "missing": number - sent,
    }


def on_the_minute(scheduler):
    """Plain Celery entries, which every scheduler takes."""
    with Stage() as stage:
        due = math.ceil((time.time() + 15) / 60) * 60
        stage.write(f"declare({NUMBER}, lambda i: crontab(minute={due // 60 % 60}))")
        sleep_until(due - 15)
        return watch(stage, stage.beat(scheduler), due, NUMBER, seconds=40)


def burst(source=PLAIN, *, number=NUMBER, setup=lambda stage: None, options=()):
    with Stage() as stage:
        setup(stage)
        due = math.ceil(time.time() + 5 + number / 10_000)
        stage.write(f"N, DUE = {number}, datetime.fromtimestamp({due}, UTC)\n{source}")
        return watch(stage, stage.beat(OURS, *options), due, number)


def beside_a_standby(number):
    """The standby would take over if a long burst cost the leader its lease."""
    with Stage() as stage:
        due = math.ceil(time.time() + 8 + number / 5_000)
        stage.write(f"N, DUE = {number}, datetime.fromtimestamp({due}, UTC)\n{PLAIN}")
        leader = stage.beat()
        stage.ready()
        standby = stage.beat(OURS, "-lINFO").process.wait_for_log("Standing by")
        return {**watch(stage, leader, due, number), "takeovers": standby.log.count("Leading")}


def apply_async_loop():
    with Stage() as stage:
        stage.use_rabbitmq()
        stage.write()

        @stage.app.task(name="noop", ignore_result=True, shared=False)
        def task(number):
            pass

        task.apply_async([0])
        began = time.time()
        for number in range(NUMBER):
            task.apply_async([number])
        return {"ms": (stage.fills(NUMBER + 1) - began) * 1e3}


def weeks_catch_up(entries=1000):
    with Stage() as stage:
        a_week_ago = (
            "from anchorbeat.store import Repository\n"
            "Clock.now = Repository.now = lambda self: time.time_ns() // 1000 - 7 * 86_400_000_000"
        )
        source = f"declare({entries}, lambda i: cron('#hourly'))\n"
        stage.write(f"{source}from anchorbeat.model.clock import Clock\n{a_week_ago}")
        stage.project.run("schedule", "tick").check_returncode()
        stage.write(source)
        beat, number = stage.beat(), entries * 7 * 24
        stage.fills(1)
        cpu, seconds = beat.cpu(), timed(stage.fills, number)
        return {
            "ms": seconds * 1e3,
            "CPU µs a message": (beat.cpu() - cpu) / number * 1e6,
            "missing": max(number - stage.length(), 0),
        }


def delay_servers(stage):
    proxy = stage.enter_context(Proxy(stage.redis))
    proxy.delay(0.001)
    stage.broker, stage.backend = proxy.through(stage.broker), proxy.through(stage.backend)


def with_keywords(keywords):
    return partial(burst, f"declare(N, lambda i: {HOURLY.format(', ' + keywords)})")


DISTINCT_CRONS = """
declare(N, lambda i: cron(
    f"{DUE.minute},{i % 60} {DUE.hour} {DUE.day},{i // 60 % 28 + 1} {DUE.month},{i // 1680 + 1} *",
    second=DUE.second,
))
"""
ZONES = """
from zoneinfo import available_timezones
zones = sorted(available_timezones())[:400]
declare(N, lambda i: every("1 day", start=DUE, tz=zones[i % 400]))
"""
ROUTER = "app.conf.task_routes = [lambda name, args, *_, **__: {'queue': 'celery'}]\n"
RECEIVER = """
from celery.signals import before_task_publish
before_task_publish.connect(lambda headers, **_: headers.update(trace=1), weak=False)
"""
OVERRIDE = "noop.apply_async = lambda *a, send=noop.apply_async, **k: send(*a, **k)\n"
FAN_OUT = f"declare(1, lambda i: {HOURLY.format(', for_each=lambda run: zip(range(N), range(N))')})"

MEASURES = {
    "burst": {
        "anchorbeat": partial(on_the_minute, OURS),
        "RedBeat": partial(on_the_minute, REDBEAT),
    },
    "large-burst": {
        "10,000": partial(beside_a_standby, 10_000),
        "100,000": partial(beside_a_standby, 100_000),
    },
    "rabbitmq": {
        "anchorbeat, confirmed": partial(burst, setup=Stage.use_rabbitmq),
        "apply_async, unconfirmed": apply_async_loop,
    },
    "postgresql": {
        "Redis store": burst,
        "PostgreSQL store": partial(burst, setup=Stage.use_postgresql),
    },
    "features": {
        "distinct crons": partial(burst, DISTINCT_CRONS),
        "400 zones": partial(burst, ZONES),
        "jitter of 1 s": with_keywords("jitter=1"),
        "for_each, 100,000": partial(burst, FAN_OUT, number=100_000),
        "10 KB of arguments": with_keywords("args=['x' * 10_000]"),
        "expires": with_keywords("options={'expires': 60}"),
        "routing function": partial(burst, ROUTER + PLAIN),
        "signal receiver": partial(burst, RECEIVER + PLAIN),
        "apply_async override": partial(burst, OVERRIDE + PLAIN),
        "-l INFO": partial(burst, options=["-lINFO"]),
        "1 ms to the servers": partial(burst, setup=delay_servers),
        "a week's catch-up, 168,000": weeks_catch_up,
    },
}

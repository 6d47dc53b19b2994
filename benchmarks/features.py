"""Each thing that an operator does, through each interface: Python, the command, and both pages."""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

from anchorbeat.beat.chores.settler import PAGE
from benchmarks.gaps import Past
from benchmarks.interfaces import filled, start_flower
from benchmarks.stage import Stage, timed

INTERFACES = ("Python", "command", "Flower", "admin")


def steps(job):
    """Return each feature as a call to `Schedule`, a command, and a page with its query.

    `job` is an entry of which every other run has failed. None stands where an interface lacks
    the feature. The selection "entry-12" is 1,111 of 100,000 entries.
    """
    one, selection = {"name": "entry-4"}, {"all": 1, "search": "entry-12"}

    def listing(option, value):
        command = f"list --{option} {value} --limit 50"
        return lambda s: s.page(**{option: value}), command, "overview", {option: value}

    return {
        "first page": (lambda s: s.page(), "list --limit 50", "overview", {}),
        "search": listing("search", "y-9999"),
        "failing": listing("health", "failing"),
        "healthy": listing("health", "ok"),
        "finished": listing("state", "finished"),
        "broken": listing("state", "broken"),
        "status": (lambda s: s.status(), "status", None, None),
        "next runs": (lambda s: s.upcoming(), "next", "next", {}),
        "an entry": (lambda s: s.explain(job), f"show {job}", "entry", {"name": job}),
        "gaps": (lambda s: s.gaps(job), f"gaps {job}", None, None),
        "repair": (lambda s: s.repair(job), f"repair {job} --yes", "repair", {"name": job}),
        "pause": (lambda s: s.pause("entry-4"), "pause entry-4", "pause", one),
        "resume": (lambda s: s.resume("entry-4"), "resume entry-4", "resume", one),
        "run now": (lambda s: s.run_now("entry-4"), "run entry-4", "run", one),
        "hold": (lambda s: s.hold(), "hold", "hold", {}),
        "release": (lambda s: s.release(), "release", "release", {}),
        "pause a selection": (None, None, "pause", selection),
        "resume a selection": (None, None, "resume", selection),
        "run a selection": (None, None, "run", selection),
    }


def time_pages(pages, fetch, address_of):
    """Return the seconds of each page, or of sending its form if it is an operation's."""
    seconds = {}
    for feature, (page, query) in pages.items():
        address = address_of(page, query)
        text = fetch(address)  # The first visit also compiles the template.
        if page in ("overview", "entry", "next"):
            seconds[feature] = timed(fetch, address)
        else:
            hidden = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', text))
            seconds[feature] = timed(fetch, address, hidden)
    return seconds


def flower_address(page, query):
    folder = "entry/" if page in ("repair", "pause", "resume", "run") else ""
    path = "schedule" if page == "overview" else f"schedule/{folder}{page}"
    return f"{path}?{urlencode(query)}"


def features(number, runs, setup=lambda stage: None):
    with Stage() as stage:
        setup(stage)
        for interface in INTERFACES:
            Past(stage, runs, interface).live(runs, fails_every=2)
        schedule = filled(stage, number)

        def run(command):
            done = stage.project.run("schedule", *command.split())
            assert not done.stderr.startswith(("Error", "Usage", "Traceback")), done.stderr

        def pages(job):
            return {name: step[2:] for name, step in steps(job).items() if step[2]}

        schedule.counts()  # Connects.
        calls, commands = steps("Python").items(), steps("command").items()
        script = [sys.executable, "-m", "benchmarks.django_admin", stage.project.folder]
        root = Path(__file__).parents[1]
        seconds = {
            "Python": {name: timed(step[0], schedule) for name, step in calls if step[0]},
            "command": {name: timed(run, step[1]) for name, step in commands if step[1]},
            "Flower": time_pages(pages("Flower"), start_flower(stage), flower_address),
            "admin": json.loads(
                subprocess.check_output([*script, json.dumps(pages("admin"))], cwd=root)
            ),
        }
        assert not any(schedule.repair(job, dry_run=True).sent for job in INTERFACES)
        return {
            f"{feature}, {interface} ms": seconds[interface][feature] * 1e3
            for feature in steps("")
            for interface in INTERFACES
            if feature in seconds[interface]
        }


MEASURES = {
    "features": {
        "Redis, 100": partial(features, 100, PAGE),
        "Redis, 100,000": partial(features, 100_000, 2000),
        "PostgreSQL, 100,000": partial(features, 100_000, 2000, Stage.use_postgresql),
    }
}

"""The manual's examples run, its links lead somewhere, and it leaves no public name out."""

import inspect
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from typing import get_args

import pytest
from celery import Celery
from celery.utils.dispatch import Signal

import anchorbeat
from anchorbeat import errors, signals
from anchorbeat.cli import GROUP
from anchorbeat.declare.keywords import Keywords
from anchorbeat.model.outcome import SENT, SKIPS
from anchorbeat.model.record import RunState
from anchorbeat.settings import Settings
from anchorbeat.store import tables
from anchorbeat.store.codec import Codec
from tests.docs.manual import PAGES, ROOT, python_of

# A page's blocks share one namespace. Those that show tests are run as tests.
RUN_ITS_TESTS = """
for name, test in list(globals().items()):
    if name.startswith("test_"):
        test()
"""


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*filter(python_of, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(python_of(page) + RUN_ITS_TESTS)
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def names_in(module, is_wanted):
    return [name for name, value in vars(module).items() if is_wanted(value)]


def is_error(value):
    return inspect.isclass(value) and issubclass(value, errors.AnchorbeatError)


NAMES = {
    "reference.md": [
        *anchorbeat.__all__,
        *names_in(errors, is_error),
        *(field.name for field in fields(anchorbeat.Run)),
        *(f"anchorbeat_{field.name}" for field in fields(Settings)),
    ],
    "declaring.md": [*Keywords.__annotations__],
    "guarantees.md": get_args(RunState),
    "overlap.md": names_in(signals, lambda value: isinstance(value, Signal)),
    "command-line.md": [*GROUP.commands, *SENT, *SKIPS],
    "architecture.md": [
        codec.table.name for codec in vars(tables).values() if isinstance(codec, Codec)
    ],
}


@pytest.mark.parametrize("page", NAMES)
def test_every_name_has_its_place(page):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in NAMES[page] if not re.search(rf"`{name}\b", text)] == []


def test_commands_are_typed_as_they_must_be(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "schedule.json").touch()
    commands = {name: command for name, command in GROUP.commands.items() if name != "flower"}
    pattern = rf"^[$* ]*celery -A \w+ schedule ((?:{'|'.join(commands)})\b.*)"
    lines = [line for page in PAGES for line in re.findall(pattern, page.read_text(), re.M)]
    assert lines
    for line in lines:
        name, *words = shlex.split(line, comments=True)
        commands[name].make_context(name, words)


def test_the_sample_export_can_be_imported():
    text = (ROOT / "docs/command-line.md").read_text()
    [sample] = re.findall(r"^```json\n(.*?)^```", text, re.S | re.M)
    app = Celery("manual", set_as_current=False)
    app.conf.anchorbeat_store_url = "memory://"
    imported = anchorbeat.Schedule(app).import_(sample, dry_run=True)
    assert (imported.added, imported.paused) == (1, 1)


@pytest.mark.parametrize("on_redis", [False, True])
def test_the_readme_gets_a_new_app_running(project, request, on_redis):
    source = python_of(ROOT / "README.md")
    if on_redis:
        source = source.replace("# On Redis:", "app =")
        source = source.replace("redis://localhost", request.getfixturevalue("redis_url"))
    (project.folder / "proj.py").write_text(source)
    worker = project.start("worker")
    project.start("beat", "-S", "anchorbeat.Scheduler")
    worker.wait_for_log("Syncing from 2")  # The first run's success has reached the second.
    assert re.search(r"Health +ok", project.run("schedule", "show", "proj.sync").stdout)

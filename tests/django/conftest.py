"""A Django project in processes of its own, since Django can be set up only once in each."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.project import Process, environment, sqlite_broker
from tests.store.places import django_database

SITE = Path(__file__).parent / "site"


class Site:
    def __init__(self, project):
        self.project, self.folder = project, project.folder
        self.configure()

    def configure(self, url=None, *, database=None, **settings):
        """By default the database is SQLite, and has the state."""
        item = django_database(url or f"sqlite:///{self.folder}/site.db") | (database or {})
        path = os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")]))
        defaults = {"DATABASES": {"default": item}, "CELERY_BROKER_URL": sqlite_broker(self.folder)}
        self.variables = {
            "PYTHONPATH": path,
            "DJANGO_SETTINGS_MODULE": "mysite.settings",
            "SITE_SETTINGS": json.dumps(defaults | settings),
            "SITE_FOLDER": str(self.folder),
            "PYTHONUNBUFFERED": "1",
            "C_FORCE_ROOT": "1",
        }
        return self

    def python(self, *arguments):
        """Return the output of a command that must succeed."""
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env=self._environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def manage(self, *arguments):
        return self.python("-m", "django", *arguments)

    def scenarios(self, *names):
        return self.python("-m", "mysite.scenarios", *names)

    def start(self, *arguments):
        log = self.folder / f"{len(self.project.processes)}.log"
        command = [sys.executable, "-m", *arguments]
        self.project.processes.append(
            Process(command, log, cwd=self.folder, env=self._environment())
        )
        return self.project.processes[-1]

    def celery(self, *arguments):
        return self.start("celery", "-A", "mysite.celery", *arguments, "-lINFO")

    def worker(self):
        return self.celery("worker", "-Pthreads", "-c2", "--without-mingle", "--without-gossip")

    def needs(self, module):
        if not find_spec(module):
            pytest.skip(f"{module} is not installed")

    def _environment(self):
        """With pytest's variables, anchorbeat would take the whole process for a single test."""
        return {k: v for k, v in environment(self.variables).items() if not k.startswith("PYTEST")}


@pytest.fixture
def site(project):
    return Site(project)

"""A Celery project in a temporary folder, with real beat and worker processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from kombu import Connection

# Set this variable to "spawn" or "forkserver", and workers start their processes in that way.
START_METHOD = "ANCHORBEAT_TEST_START_METHOD"

HEAD = """\
import json, os, time
from celery import Celery
from kombu.transport import virtual
from anchorbeat import at, cron, current_run, every

# The SQLite broker is read once a second, and has no option to change that.
virtual.Transport.polling_interval = 0.1

app = Celery("proj")
app.conf.update({settings!r})


def note(what, **facts):
    run = current_run()
    if run:
        facts.update(entry=run.name, planned=run.scheduled_at.timestamp(), key=run.key)
    with open({notes!r}, "a") as notes:
        notes.write(json.dumps(dict(facts, what=what, at=time.time(), pid=os.getpid())) + "\\n")


"""


def wait_for(condition, seconds=60):
    """Return the condition's first true value. The limit only ends a test that has failed."""
    deadline = time.monotonic() + seconds
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, "The condition never came true"
        # A costly condition, such as a command, must leave CPU to the processes that it waits for.
        time.sleep(min(max(time.monotonic() - began, 0.05), 1))


def sqlite_broker(folder):
    """Return its URL. The tables and the queue are made now, or processes would race to do it."""
    url = f"sqla+sqlite:///{folder}/queue.db"
    with Connection(url) as connection:
        connection.default_channel.queue_declare("celery")
        connection.default_channel.session.close()
    return url


class Process(subprocess.Popen):
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("ab") as out:
            super().__init__(command, stdout=out, stderr=out, start_new_session=True, **options)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_log(self, text):
        wait_for(lambda: text in self.log or self.poll() is not None)
        assert text in self.log
        return self

    def kill(self):
        """Kill it with its children, as the end of a container would."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


class Project:
    """Tasks call `note(what, **facts)`, and the test reads `notes(what)`."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []
        self.settings = {}
        self._numbers = count()
        self._notes = folder / "notes.jsonl"
        self._notes.touch()

    def write(self, source, *, broker=None, backend=None, **settings):
        """Write proj.py. With no URLs, the broker and the result backend are SQLite files."""
        settings["broker_url"] = broker or sqlite_broker(self.folder)
        settings["result_backend"] = backend or f"db+sqlite:///{self.folder}/results.db"
        # On a loaded machine a spawned pool process takes longer to start than Celery allows.
        settings.setdefault("worker_proc_alive_timeout", 60)
        self.settings = settings
        head = HEAD.format(settings=settings, notes=str(self._notes))
        (self.folder / "proj.py").write_text(head + textwrap.dedent(source))
        # Python would not notice a rewrite of the same size within a second.
        shutil.rmtree(self.folder / "__pycache__", ignore_errors=True)
        return self

    def app(self):
        """Return an app for the test's own process, with the same settings and no tasks."""
        from celery import Celery

        app = Celery("proj", set_as_current=False)
        app.conf.update(self.settings)
        return app

    def start(self, *arguments, **variables):
        log = self.folder / f"{arguments[0]}-{next(self._numbers)}.log"
        process = Process(_celery(arguments), log, cwd=self.folder, env=environment(variables))
        self.processes.append(process)
        return process

    def beat(self, *arguments, **variables):
        return self.start("beat", "-S", "anchorbeat.Scheduler", "-lINFO", *arguments, **variables)

    def worker(self, *arguments, pool="threads", concurrency=4, **variables):
        quick = ["--without-mingle", "--without-gossip", f"-nworker{next(self._numbers)}@%h"]
        sized = ["-P", pool, "-c", str(concurrency)]
        return self.start("worker", "-lINFO", *quick, *sized, *arguments, **variables)

    def run(self, *arguments, input=None, **variables):
        return subprocess.run(
            _celery(arguments),
            cwd=self.folder,
            env=environment(variables),
            input=input,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def notes(self, what, **facts):
        notes = map(json.loads, self._notes.read_text().split("\n")[:-1])
        return [note for note in notes if {"what": what, **facts}.items() <= note.items()]

    def wait_for_notes(self, what, number=1, **facts):
        wait_for(lambda: len(self.notes(what, **facts)) >= number)
        return self.notes(what, **facts)

    def close(self):
        for process in self.processes:
            process.kill()
            print(f"--- {' '.join(process.args[5:])}\n{process.log[-4000:]}")


def _celery(arguments):
    return [sys.executable, "-m", "celery", "-A", "proj", *arguments]


def environment(variables):
    inherited = {name: value for name, value in os.environ.items() if "CELERY" not in name}
    own = {"PYTHONUNBUFFERED": "1", "C_FORCE_ROOT": "1"}
    merged = inherited | own | variables
    paths = [merged.get("PYTHONPATH"), str(Path(__file__).with_name("start_up"))]
    return merged | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

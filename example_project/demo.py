"""Run the shop with a real beat and worker, kill beat, watch it catch up, and repair a gap."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import datetime
from datetime import time as clock_time
from itertools import pairwise
from pathlib import Path
from queue import Queue
from threading import Event, Thread
from zoneinfo import ZoneInfo

CELERY = [sys.executable, "-m", "celery", "-A", "shop"]
BEAT = [*CELERY, "beat", "-S", "anchorbeat.Scheduler"]
WORKER = [*CELERY, "worker", "--concurrency=1", "--loglevel=INFO", "--without-mingle"]
IMPORTED = re.compile(r"Imported the payments from (\S+) to (\S+)")
DOWNTIME_SECONDS = 9
PATIENCE_SECONDS = 40


def say(text: str) -> None:
    print(f"\n{text}", flush=True)


def demonstrate(processes: list[subprocess.Popen[str]]) -> list[tuple[str, str]]:
    def start(command: list[str], stderr: int | None = None) -> subprocess.Popen[str]:
        processes.append(
            subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr, text=True)
        )
        return processes[-1]

    periods: list[tuple[str, str]] = []
    imported: Queue[tuple[str, str]] = Queue()
    is_ready = Event()

    def read(worker: subprocess.Popen[str]) -> None:
        for line in worker.stderr or ():
            if match := IMPORTED.search(line):
                imported.put((match[1], match[2]))
            elif line.endswith(" ready.\n"):
                is_ready.set()

    def show_runs(number: int) -> None:
        for _ in range(number):
            periods.append(imported.get(timeout=PATIENCE_SECONDS))
            now = datetime.now(ZoneInfo("Europe/Paris"))
            planned = datetime.combine(now, clock_time.fromisoformat(periods[-1][1]), now.tzinfo)
            late = (now - planned).seconds
            remark = f"  <- caught up, {late} s late" if late > 1 else ""
            print(
                f"  {now:%H:%M:%S}  ran the import planned for {periods[-1][1]}{remark}", flush=True
            )

    Thread(target=read, args=[start(WORKER, subprocess.PIPE)], daemon=True).start()
    say("The shop's schedule:\n")
    subprocess.run([*CELERY, "schedule", "list"], check=True)

    # On SQLite the worker creates the queue's tables, and beat must not do so at the same time.
    if not is_ready.wait(PATIENCE_SECONDS):
        sys.exit("The worker did not start.")
    say("Starting beat. Payments are imported every 2 seconds.")
    beat = start(BEAT)
    show_runs(3)

    say(f"Killing beat with SIGKILL, and leaving it dead for {DOWNTIME_SECONDS} seconds.")
    beat.kill()
    time.sleep(DOWNTIME_SECONDS)

    say("Starting a new beat.")
    start(BEAT)
    show_runs(8)

    return periods


def repair(data: Path) -> None:
    def schedule(command: str) -> None:
        print(f"$ celery -A shop schedule {command} fetch-rates", flush=True)
        subprocess.run([*CELERY, "schedule", command, "fetch-rates"], check=True)

    say("Meanwhile one entry has been failing. These are the runs that it lacks:\n")
    schedule("gaps")
    say("Giving it the API key that it wants, and sending those runs:\n")
    (data / "api-key").touch()
    schedule("resume")
    schedule("repair")
    ask = [*CELERY, "schedule", "gaps", "fetch-rates", "--json"]
    deadline = time.monotonic() + PATIENCE_SECONDS
    while json.loads(subprocess.check_output(ask))["runs"]:
        if time.monotonic() > deadline:
            sys.exit("A gap was not repaired.")
    schedule("gaps")
    (data / "api-key").unlink()  # So that the Schedule page has a failing entry to show.


def show_page(processes: list[subprocess.Popen[str]], port: int) -> None:
    subprocess.run([sys.executable, "-m", "shop.signup"], check=True)
    # Only this machine can reach it, so it may take changes without a login.
    options = ["--address=127.0.0.1", f"--port={port}", "--logging=error"]
    variables = {**os.environ, "FLOWER_UNAUTHENTICATED_API": "true"}
    processes.append(subprocess.Popen([*CELERY, "schedule", "flower", *options], env=variables))
    say(f"Starting Flower: open http://127.0.0.1:{port}/schedule. Ctrl-C ends the demo.")
    with suppress(KeyboardInterrupt):
        sys.exit(processes[-1].wait())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flower", type=int, metavar="PORT", help="end on the Schedule page")
    port = parser.parse_args().flower
    os.chdir(Path(__file__).parent)
    processes: list[subprocess.Popen[str]] = []
    with tempfile.TemporaryDirectory() as data:
        os.environ["SHOP_DATA"] = data
        try:
            periods = demonstrate(processes)
            if any(end != start for (_, end), (start, _) in pairwise(periods)):
                sys.exit("A run was lost, doubled or out of order.")
            runs = len(periods)
            say(f"{runs} runs cover the whole time, in order: none was lost, and none ran twice.")
            repair(Path(data))
            if port:
                show_page(processes, port)
        finally:
            for process in processes:
                process.terminate()  # The worker then stops its pool process too.
                process.wait()


if __name__ == "__main__":
    main()

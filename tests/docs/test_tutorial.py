"""The tutorial, step by step on real processes, with the output that it shows."""

import re
import subprocess
import sys
from itertools import pairwise

from tests.docs.manual import ROOT, looks_like, python_of, transcripts_of
from tests.project import environment, wait_for

TUTORIAL = ROOT / "docs/tutorial.md"


def test_the_tutorial_goes_as_it_says(project):
    def hurried(text):
        return text.replace("10 seconds", "2 seconds")

    def follow(*expected):
        """Type the next commands. One that only reads is repeated until time has made it true."""
        for word in expected:
            command, shown = next(steps)
            assert word in command
            command = command.replace("celery", f"{sys.executable} -m celery")
            command = command.replace("status", "status --max-lag 5")
            if word in ("touch", "rm", "repair"):
                assert looks_like(typed(command), shown)
            else:
                wait_for(lambda c=command, s=shown: looks_like(typed(c), hurried(s)))

    def typed(command):
        options = {"cwd": project.folder, "env": environment({}), "capture_output": True}
        output = subprocess.run(command, shell=True, text=True, **options).stdout
        print(f"$ {command}\n{output}")
        return output

    steps = iter(transcripts_of(TUTORIAL))
    (project.folder / "shop.py").write_text(hurried(python_of(TUTORIAL)))
    (project.folder / "proj.py").write_text("from shop import app")
    follow("list")
    project.start("worker", "-c2", "-lINFO").wait_for_log("ready.")
    beat = project.start("beat")
    follow("cat", "show")
    beat.kill()
    follow("status")
    project.start("beat")
    wait_for(lambda: "Healthy" in typed(f"{sys.executable} -m celery -A shop schedule status"))
    follow("cat", "touch", "show", "rm", "cat")
    wait_for(lambda: re.search("Health +ok", project.run("schedule", "show", "bill").stdout))
    follow("gaps", "repair", "gaps", "sort")
    assert next(steps, None) is None

    def every_period_is_billed_once():
        periods = re.findall(r"Billed (\S+) to (\S+)", typed("cat invoices.txt"))
        first = periods[0][0]
        periods.sort(key=lambda period: (period[0] < first[:2], period))  # Also over midnight.
        return all(end == start for (_, end), (start, _) in pairwise(periods))

    wait_for(every_period_is_billed_once)

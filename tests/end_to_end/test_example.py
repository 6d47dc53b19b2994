import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import START_METHOD, environment, wait_for
from tests.worker.rig import runs

DEMO = Path(__file__).parents[2] / "example_project" / "demo.py"
VARIABLES = {"redis_url": "SHOP_REDIS_URL", "rabbitmq_url": "SHOP_RABBITMQ_URL"}


@pytest.mark.parametrize(
    ("server", "method"), [(None, "spawn"), *((each, "fork") for each in VARIABLES)]
)
def test_the_demo_catches_up_what_a_killed_beat_missed(request, server, method):
    """With no server, both the queue and the state are in SQLite. With RabbitMQ, the state is."""
    variables = {VARIABLES[server]: request.getfixturevalue(server)} if server else {}
    variables = environment(variables | {START_METHOD: method})
    output = subprocess.check_output([sys.executable, DEMO], env=variables, text=True)
    assert "caught up" in output
    times = re.findall(r"planned for (\d\d):(\d\d):(\d\d)", output)
    seconds = [int(minute) * 60 + int(second) for _, minute, second in times]
    assert [(each - seconds[0]) % 3600 for each in seconds] == list(range(0, 22, 2))
    assert "none was lost, and none ran twice" in output
    assert "PermissionError" in output and "'fetch-rates' has no gaps" in output


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_the_example_in_the_readme_runs_each_time_once(project, method):
    readme = (DEMO.parents[1] / "README.md").read_text()
    [source] = re.findall(r"```python\n(# proj\.py\n.*?)```", readme, re.DOTALL)
    project.write("")  # Gives the test's own app the same two SQLite files.
    (project.folder / "proj.py").write_text(re.sub(r'"\d+ seconds"', '"1 second"', source))
    worker = project.start("worker", "-c2", **{START_METHOD: method})
    project.beat()
    wait_for(lambda: [run.state for run in runs(project, "proj.sync")][:4] == ["succeeded"] * 4)
    periods = re.findall(r"Syncing from (.+) to (.+)", worker.log)
    assert len(periods) >= 4
    assert [since for since, _ in periods] == ["None", *(until for _, until in periods[:-1])]

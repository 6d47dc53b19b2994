import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).parents[2] / "example_project" / "demo.py"
VARIABLES = {"redis_url": "SHOP_REDIS_URL", "rabbitmq_url": "SHOP_RABBITMQ_URL"}


@pytest.mark.parametrize("server", [None, *VARIABLES])
def test_the_demo_catches_up_what_a_killed_beat_missed(request, server):
    variables = {VARIABLES[server]: request.getfixturevalue(server)} if server else {}
    output = subprocess.check_output([sys.executable, DEMO], env=os.environ | variables, text=True)
    assert "caught up" in output
    times = re.findall(r"planned for (\d\d):(\d\d):(\d\d)", output)
    seconds = [int(minute) * 60 + int(second) for _, minute, second in times]
    assert [(each - seconds[0]) % 3600 for each in seconds] == list(range(0, 22, 2))
    assert "none was lost, and none ran twice" in output

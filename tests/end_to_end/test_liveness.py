"""The file that a liveness probe looks at."""

import os
import subprocess
import time

from anchorbeat.model.alerts import Alerts
from anchorbeat.service import liveness
from tests.project import wait_for
from tests.servers import free_port

STUCK = """
from anchorbeat.beat.replica import Replica

tick = Replica.tick

def tick_or_hang(self):
    if os.path.exists("hang"):
        note("stuck")
        while os.path.exists("hang"):
            time.sleep(0.05)
    return tick(self)

Replica.tick = tick_or_hang
"""


def test_the_probe_follows_the_loop_and_not_the_servers(project):
    alive, nowhere = project.folder / "alive", f"redis://127.0.0.1:{free_port()}"
    project.write(STUCK, broker=nowhere, backend=nowhere, anchorbeat_liveness_file=str(alive))

    def probe():
        return subprocess.run(["sh", "-c", f"find {alive} -mmin -2 | grep -q ."]).returncode == 0

    project.beat()
    wait_for(probe)
    (project.folder / "hang").touch()
    project.wait_for_notes("stuck")
    os.utime(alive, (0, 0))
    time.sleep(1.5)  # The other threads have their turns.
    assert not probe()
    (project.folder / "hang").unlink()
    wait_for(probe)


def test_a_file_that_cannot_be_written_stops_start_up(project):
    beat = project.write("", anchorbeat_liveness_file="missing/alive").beat()
    assert beat.wait(60) == 1
    assert "missing/alive', cannot be written (No such file" in beat.log


def test_a_folder_in_place_of_the_file_is_an_alert_until_it_is_gone(tmp_path):
    path, alerts = tmp_path / "alive", Alerts()
    path.mkdir()
    liveness.refresh(path, alerts)
    assert "cannot be written (Is a directory)" in alerts.current["the liveness file"]
    path.rmdir()
    liveness.refresh(path, alerts)
    assert path.is_file() and not alerts.current

import os
from uuid import uuid4

import pytest

from tests.servers.sqs import Sqs


@pytest.fixture(scope="session")
def sqs_server():
    with Sqs() as server:
        yield server


@pytest.fixture
def options(sqs_server, monkeypatch):
    """Transport options that lead to queues of the test's own."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in sqs_server.variables.items():
        monkeypatch.setenv(name, value)
    prefix = f"{uuid4().hex[:8]}-"
    return {"queue_name_prefix": prefix, "wait_time_seconds": 1, "polling_interval": 0.05}

from contextlib import closing

import pytest

from anchorbeat import Schedule
from tests.flower.rig import LOGIN, Flower
from tests.project import Project
from tests.servers import Proxy, Redis

SOURCE = """
@cron("0 3 * * *", name="nightly")
@app.task(name="shop.report")
def report(*args, **kwargs):
    note("ran")
"""


class Site:
    """Flower with a login and no beat. Its store, with a password, is behind a proxy."""

    def __init__(self, project, broker, store, proxy):
        self.project, self.broker, self.proxy = project, broker, proxy
        self.password = store.password
        project.write(SOURCE, broker=broker.url, backend=broker.url, anchorbeat_store_url=proxy.url)
        self.schedule = Schedule(project.app())
        self.flower = Flower(project, "schedule", "flower", login=LOGIN)

    def queued(self):
        with self.broker.client() as client:
            return client.llen("celery")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        Redis() as broker,
        Redis(password="open-sesame") as store,
        Proxy(store) as proxy,
        closing(Project(tmp_path_factory.mktemp("flower"))) as project,
    ):
        yield Site(project, broker, store, proxy)

import pytest

from tests.publishing.rig import Rig


@pytest.fixture
def rig():
    rigs = []

    def make(broker, **settings):
        rigs.append(Rig(broker, **settings))
        return rigs[-1]

    yield make
    for made in rigs:
        made.close()

import pytest

from tests.publish.rig import Rig


@pytest.fixture
def rig():
    rigs = []

    def make(broker, **settings):
        rigs.append(Rig(broker, **settings))
        return rigs[-1]

    yield make
    for made in rigs:
        made.close()


@pytest.fixture(params=["redis", "rabbitmq"])
def broker(request):
    server = request.getfixturevalue(f"{request.param}_server")
    return server, request.getfixturevalue(f"{request.param}_url")

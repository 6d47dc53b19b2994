import pytest

from tests.control.world import World


@pytest.fixture
def world():
    return World()

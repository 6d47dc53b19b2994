import pytest

from anchorbeat import signals
from tests.control.world import World


@pytest.fixture
def world():
    return World()


@pytest.fixture
def heard():
    """`heard(name)` returns a list that gets the arguments of each later firing of a signal."""
    connected = []

    def listen(name):
        calls = []
        connected.append((getattr(signals, name), lambda **arguments: calls.append(arguments)))
        connected[-1][0].connect(connected[-1][1])
        return calls

    yield listen
    for signal, receiver in connected:
        signal.disconnect(receiver)

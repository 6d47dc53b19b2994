"""A share of the seeded histories, and two broken engines that they must expose."""

from collections import Counter

import pytest

from anchorbeat.engine.dispatcher import Dispatcher
from anchorbeat.model.records import SCHEDULES
from anchorbeat.stores.memory import MemoryStore
from tests.simulation.model import Broken
from tests.simulation.world import simulate

TROUBLES = {
    "crash",
    "stall",
    "unanswered write",
    "late write",
    "unconfirmed message",
    "refusal",
    "deploy",
    "edit",
    "pause",
}


def simulate_all(seeds):
    return sum(map(simulate, seeds), Counter())


@pytest.mark.parametrize("first", [0, 100])
def test_the_promises_hold(first):
    seen = simulate_all(range(first, first + 100))
    assert seen.keys() >= TROUBLES
    assert seen["message"] > seen["execution"] > 1000


def test_a_seed_always_gives_the_same_history():
    assert simulate(7) == simulate(7)


def test_checkpointing_before_publishing_is_caught(monkeypatch):
    step, deliver, batches = Dispatcher.step, Dispatcher._deliver, {}

    def put_off(leader, *batch):
        batches[leader] = batch
        return {}

    def step_then_deliver(leader, now):
        step(leader, now)
        if leader in batches:
            deliver(leader, *batches.pop(leader))

    monkeypatch.setattr(Dispatcher, "_deliver", put_off)
    monkeypatch.setattr(Dispatcher, "step", step_then_deliver)
    with pytest.raises(Broken, match="vanished"):
        simulate_all(range(200))


def test_removing_the_fence_is_caught(monkeypatch):
    commit = MemoryStore.commit

    def unfenced(store, change):
        expected = change.expect.get(SCHEDULES, {})
        if any(key.startswith("checkpoint:") for key in expected):
            expected.update(zip(expected, store.get(SCHEDULES, list(expected)), strict=True))
        return commit(store, change)

    monkeypatch.setattr(MemoryStore, "commit", unfenced)
    with pytest.raises(Broken):
        simulate_all(range(200))

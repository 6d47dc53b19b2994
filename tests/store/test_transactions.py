"""Jobs that are tried as one transaction."""

from functools import partial

import pytest

from anchorbeat.model.clock import Clock
from anchorbeat.store import Cache, Repository
from anchorbeat.store.drivers.memory import MemoryStore
from anchorbeat.store.tables import LOCKING as TEXTS


class Counted(MemoryStore):
    trips = 0

    def apply(self, changes, read):
        self.trips += 1
        return super().apply(changes, read)


@pytest.fixture
def repository():
    return Repository(Counted(Clock()))


def append(key, letter, tx):
    tx.put(TEXTS, key, text := (tx.get(TEXTS, key) or "") + letter)
    return text


JOBS = [partial(append, key, letter) for key, letter in ["ax", "by", "az"]]


def test_rows_are_read_together_and_then_known(repository):
    cache = Cache()
    assert repository.transact_as_one(JOBS, cache) == ["x", "y", "xz"]
    assert repository.store.trips == 2
    assert repository.transact_as_one(JOBS, cache) == ["xzx", "yy", "xzxz"]
    assert repository.store.trips == 3


def test_after_a_lost_race_each_job_takes_effect_once(repository):
    cache = Cache()
    repository.transact_as_one(JOBS, cache)
    repository.transact(partial(append, "b", "!"))
    assert repository.transact_as_one(JOBS, cache) == ["xzx", "y!y", "xzxz"]
    assert repository.get_many(TEXTS, ["a", "b"]) == {"a": "xzxz", "b": "y!y"}


@pytest.mark.parametrize("stored", [None, "there"])
def test_a_row_that_is_assumed_absent_is_still_checked(repository, stored):
    def job(tx):
        tx.cache.guess(TEXTS, "a", None)
        return tx.get(TEXTS, "a")

    repository.transact(lambda tx: tx.put(TEXTS, "a", stored))
    assert repository.transact_as_one([job], Cache()) == [stored]

"""A Redis Cluster that moves our slot, or loses the node that has it."""

from functools import partial

from tests.servers import wait_until
from tests.store.places import store_at
from tests.store.rows import T, get, listed, write
from tests.store.test_failures import (
    WRITE,
    assert_interrupted_reply_is_dropped,
    assert_recovered,
    failure,
    succeeds,
    used,
)
from tests.store.test_opening import REDIS_COMMANDS, use_everything


def root(namespace):
    return f"anchorbeat:{{{namespace}}}:"


def test_any_node_will_do(cluster):
    stores = [store_at(node.url, anchorbeat_namespace="any") for node in cluster.masters]
    used(stores[0])
    assert [get(store, "a") for store in stores] == [["old"]] * 3
    assert "End the URL with /0" in failure(store_at(cluster.masters[0].url_of(1)).now)


def test_the_eviction_policy_is_that_of_our_node(cluster):
    ours = cluster.master_of(root("evicted"))
    other = next(node for node in cluster.masters if node is not ours)
    store = store_at(other.url, anchorbeat_namespace="evicted")
    ours.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    assert store.hazards() == []
    ours.call("CONFIG", "SET", "maxmemory", "1gb")
    assert len(store.hazards()) == 1
    ours.call("CONFIG", "SET", "maxmemory-policy", "noeviction")


def test_a_slot_that_is_half_moved_is_neither_read_nor_written(cluster):
    store = used(store_at(cluster.masters[0].url, anchorbeat_namespace="moved"))
    before = cluster.master_of(root("moved"))
    with cluster.moving(root("moved")) as move:
        move(root("moved") + "probe")
        failure(partial(listed, store))
        failure(partial(store.apply, [WRITE], {}))
        assert store.count(T) == 1
    assert cluster.master_of(root("moved")) is not before
    assert_recovered(store)


def test_the_reply_to_an_interrupted_call_is_not_taken_for_the_next_ones(cluster):
    store = store_at(cluster.masters[0].url, anchorbeat_namespace="interrupted")
    assert_interrupted_reply_is_dropped(store)


def test_a_failover_of_the_node_that_the_url_names(cluster):
    master = cluster.master_of(root("failover"))
    store = used(store_at(master.url, anchorbeat_namespace="failover"))
    cluster.fail_over(master)
    wait_until(lambda: succeeds(store.now))
    assert_recovered(store)
    write(store, c="1")
    assert store.count(T) == 3


def test_the_documented_permissions_are_enough(cluster):
    commands = f"{REDIS_COMMANDS} info command asking cluster|slots"
    rules = ["on", ">pass", "~anchorbeat:*", *(f"+{name}" for name in commands.split())]
    for node in cluster.masters:
        node.call("ACL", "SETUSER", "beat", *rules)
    other = next(node for node in cluster.masters if node is not cluster.master_of(root("shop")))
    use_everything(store_at(f"redis://beat:pass@{other.host}:{other.port}"))

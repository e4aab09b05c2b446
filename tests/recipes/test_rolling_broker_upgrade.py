import pytest

from cluster.load import Load
from harness import eventually


@pytest.fixture
def cluster(make_broker):
    first = make_broker().start(wait=False)
    second = make_broker(cluster_with=first).start()
    first.wait_ready()
    second.join(first)
    return first, second


def connections(node):
    return int(node.eval("length(rabbit_networking:local_connections())"))


@pytest.mark.timeout(1200)
def test_nothing_is_lost_and_nobody_is_disconnected(follow, cluster):
    reader = follow("rolling-broker-upgrade")
    addresses = [f"127.0.0.1:{node.port}" for node in cluster]
    in_order = dict(zip(["rabbit-1:5672", "rabbit-2:5672"], addresses, strict=True))
    reader.names |= in_order
    with cluster[0].connect() as client:
        queue = client.channel().declare("orders", durable=True, arguments={"x-queue-type": "quorum"})
    proxy = reader.start_proxy()
    load = Load(proxy, queue, pairs=3)
    load.wait_until_flowing()

    for node, address in zip(cluster, addresses, strict=True):
        reader.names["rabbit-1:5672"] = address
        assert connections(node) > 0
        reader.run("until amqplug status")
        eventually(lambda node=node: connections(node) == 0, "the node to have no connection")
        load.wait_until_flowing()
        node.restart()
        reader.rabbitmqctl(node, "await_startup")
        reader.run("--undo")
        load.wait_until_flowing()

    assert connections(cluster[1]) == 0
    reader.names |= in_order
    reader.check_shown(reader.run("amqplug rebalance"))
    assert all(connections(node) > 0 for node in cluster)
    load.wait_until_flowing()
    load.finish()
    assert proxy.metric("amqplug_clients_accepted_total") == 6
    assert proxy.metric("amqplug_links_lost_total") == proxy.metric("amqplug_links_lost_total", cause="drained")

"""A real three-node cluster with a quorum queue. Run with -s to see the pauses."""

import json

import pytest

from cluster.load import OUTAGE, Load
from harness import eventually


@pytest.fixture
def cluster(make_broker):
    first = make_broker()
    nodes = [first, make_broker(cluster_with=first), make_broker(cluster_with=first)]
    for node in nodes:
        node.start(wait=False)
    for node in nodes:
        node.wait_ready()
    for node in nodes[1:]:
        node.join(first)
    return nodes


def wait_until_any_node_may_go(cluster):
    def at_risk(node):
        return node.eval("length(rabbit_quorum_queue:list_with_minimum_quorum())") != "0"

    eventually(lambda: not any(map(at_risk, cluster)), "all replicas to be online", OUTAGE)


@pytest.mark.timeout(1200)
def test_no_client_notices_a_kill_or_a_rolling_restart(cluster, start_proxy):
    with cluster[0].connect() as client:  # This node leads the queue, and is the one to be killed.
        queue = client.channel().declare("orders", durable=True, arguments={"x-queue-type": "quorum"})
    proxy = start_proxy(f"upstream = {json.dumps([node.url for node in cluster])}", upstream=None)
    load = Load(proxy, queue, pairs=3)
    load.wait_until_flowing()
    assert all(node.eval("length(rabbit_networking:local_connections())") != "0" for node in cluster)

    failures = [("kill -9 of the leader", cluster[0], cluster[0].kill)]
    failures += [(f"rolling restart, node {n}", node, node.stop) for n, node in enumerate(reversed(cluster), 1)]
    for name, victim, failure in failures:
        wait_until_any_node_may_go(cluster)
        pause = load.pause([node for node in cluster if node is not victim], failure)
        print(f"{name}: {pause}")
        victim.start()
    load.finish()
    assert proxy.metric("amqplug_clients_accepted_total") == 6
    assert proxy.metric("amqplug_plugin_reconnect_clients_restored_total") >= 6

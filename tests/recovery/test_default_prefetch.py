"""On a broker with a default prefetch, a qos of 0 differs from no qos."""

import pytest

from harness import eventually, stays
from harness.outage import lose_links


@pytest.fixture
def default_of_two(own_broker):
    def set_default(count):
        own_broker.eval(f"application:set_env(rabbit, default_consumer_prefetch, {{false, {count}}})")

    set_default(2)
    yield
    set_default(0)


@pytest.mark.usefixtures("default_of_two")
@pytest.mark.parametrize("event", ["a move", "a loss"])
@pytest.mark.parametrize(("prefetch", "given"), [(0, 5), (None, 2)], ids=["qos of 0", "no qos"])
def test_the_difference_survives(proxy, relay, node, queue, event, prefetch, given):
    channel = proxy.connect().channel()
    if prefetch is not None:
        channel.call("basic.qos", prefetch_count=prefetch)
    channel.count(queue)
    channel.consume(queue)
    if event == "a loss":
        lose_links(proxy, relay)
        eventually(lambda: node.consumers(queue) == 1)
    node.fill(queue, [b"job"] * 5)
    channel.deliveries(given)
    stays(lambda: node.count(queue) == 5 - given, "the rest to wait", 0.3)

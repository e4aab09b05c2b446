"""`amqplug rebalance`, with two relays to one broker as its nodes."""

import pytest

from harness import eventually
from harness.outage import is_undisturbed, receives


@pytest.fixture
def start_lopsided(start_proxy, relay, make_relay, node):
    """A proxy whose second node is away while `fill` connects clients, and is then back."""

    def start(fill, config=""):
        second = make_relay(node.port)
        second.refuse()
        proxy = start_proxy(config, upstream=f"{relay.url},{second.url}", workers=2)
        clients = fill(proxy)
        assert not second.open_links
        second.accept()
        return proxy, second, clients

    return start


def workers(proxy, queues, **options):
    channels = [proxy.connect().channel() for _ in queues]
    for channel, queue in zip(channels, queues, strict=True):
        channel.consume(queue, prefetch=5, **options)
    return channels


def test_links_spread_and_nothing_is_delivered_again(start_lopsided, relay, node, make_queue):
    queues = [make_queue() for _ in range(10)]
    proxy, second, channels = start_lopsided(lambda proxy: workers(proxy, queues))
    held = [receives(channel, node, queue) for channel, queue in zip(channels, queues, strict=True)]

    outcome = proxy.json("rebalance")
    before, after = ([it[key] for it in outcome["nodes"]] for key in ("links_before", "links_after"))
    assert outcome["even"] and before[1] == 0 and abs(after[0] - after[1]) <= 1
    assert len(second.received("basic.consume-ok")) in (4, 5, 6)
    for channel, queue, delivery in zip(channels, queues, held, strict=True):
        channel.ack(delivery)
        channel.ack(receives(channel, node, queue))
        assert is_undisturbed(channel)
    eventually(lambda: abs(len(relay.open_links) - len(second.open_links)) <= 1, "the old links to close")
    assert proxy.json("rebalance")["moved"] == 0
    assert "WARN" not in proxy.log.partition("cannot reach")[2]
    for channel in channels:
        channel.client.close()
    assert [node.count(queue) for queue in queues] == [0] * 10


def test_publishers_move_in_order_with_their_confirms(start_lopsided, node, queue):
    def publishers(proxy):
        channels = [proxy.connect().channel(confirm=True) for _ in range(8)]
        for channel in channels:
            channel.publish_confirmed(queue, b"first")
        return channels

    proxy, second, channels = start_lopsided(publishers, "[pool]\nmax_channels = 1")
    assert proxy.json("rebalance")["moved"] >= 4
    for channel in channels:
        channel.publish_confirmed(queue, b"second")
    assert len(second.sent("basic.publish")) >= 3
    assert [it.body for it in node.take(queue, 16)] == [b"first"] * 8 + [b"second"] * 8


@pytest.mark.parametrize("cost", ["exclusive queue", "exclusive consumer", "no reconnect"])
def test_a_client_that_would_lose_something_stays(start_lopsided, make_queue, cost):
    def fill(proxy):
        channels = workers(proxy, [make_queue() for _ in range(4)], exclusive=cost == "exclusive consumer")
        for channel in channels if cost == "exclusive queue" else []:
            channel.declare(exclusive=True)
        return channels

    config = '[[plugin]]\nname = "reconnect"\nenabled = false' if cost == "no reconnect" else ""
    proxy, second, channels = start_lopsided(fill, config)
    assert "Links stay where they are" in proxy.control("rebalance").stdout
    assert not second.sent("basic.consume") and all(map(is_undisturbed, channels))


def test_a_node_that_is_still_away_is_left_out(start_lopsided, make_queue):
    proxy, second, channels = start_lopsided(lambda proxy: workers(proxy, [make_queue()] * 4))
    second.refuse()
    outcome = proxy.json("rebalance")
    assert outcome["moved"] == 0 and "refused" in outcome["nodes"][1]["unreachable"]
    assert all(map(is_undisturbed, channels))

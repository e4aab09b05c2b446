"""pool.share_consumers, for brokers that cap connections."""

import pytest

from harness import Closed, ConnectionClosed, Disconnected, eventually, unique
from harness.outage import holding, left_by, receives

SHARING = "[pool]\nshare_consumers = true\n"


def consume(proxy, relay, queue, prefetch, receive_buffer=None, **fields):
    channel = proxy.connect(receive_buffer=receive_buffer).channel()
    channel.consume(queue, prefetch=prefetch, **fields)
    return channel, relay.link_of("basic.consume", queue=queue)


def test_acking_consumers_share_a_link_apart_from_publishers(start_proxy, relay, make_queue, make_bystander):
    proxy = start_proxy(SHARING)
    publisher = make_bystander(proxy)
    queues = [make_queue() for _ in range(5)]
    channels, links = zip(*(consume(proxy, relay, queue, 10) for queue in queues), strict=True)
    assert len(set(links)) == 1 and publisher.link not in links
    for queue, channel in zip(queues, channels, strict=True):
        publisher.channel.publish_confirmed(queue, queue.encode())
        delivery = channel.delivery()
        assert (delivery.body, delivery.delivery_tag) == (queue.encode(), 1)
        channel.ack(delivery)
    assert sorted(link["role"] for link in proxy.json("links") if link["channels"]) == ["consumers", "shared"]


@pytest.mark.parametrize(("config", "prefetch", "no_ack"), [("", 10, False), (SHARING, 0, False), (SHARING, 10, True)])
def test_other_consumers_keep_a_link_each(start_proxy, relay, make_queue, config, prefetch, no_ack):
    proxy = start_proxy(config)
    assert len({consume(proxy, relay, make_queue(), prefetch, no_ack=no_ack)[1] for _ in range(3)}) == 3


def test_an_exclusive_consumer_gets_a_link_of_its_own(start_proxy, relay, make_queue):
    proxy = start_proxy(SHARING)
    _, shared = consume(proxy, relay, make_queue(), 1)
    _, link = consume(proxy, relay, make_queue(), 1, exclusive=True)
    assert link is not shared
    assert sorted(link["role"] for link in proxy.json("links") if link["channels"]) == ["consumers", "private"]


@pytest.mark.parametrize("how", ["crash", "bad ack"])
def test_a_neighbours_trouble_requeues_only_its_own(start_proxy, relay, node, make_queue, how):
    proxy = start_proxy(SHARING)
    theirs, ours = make_queue(), make_queue()
    node.fill(theirs, [b"theirs"])
    node.fill(ours, [b"first", b"second"])
    (neighbour, shared), (channel, link) = consume(proxy, relay, theirs, 1), consume(proxy, relay, ours, 1)
    assert shared is link
    neighbour.delivery()
    if how == "crash":
        neighbour.client.crash()
    else:
        neighbour.ack(99)
        assert neighbour.expect_closed().code == 406
    eventually(lambda: node.count(theirs) == 1)
    channel.ack(channel.delivery())
    assert channel.delivery().body == b"second" and link.open


def test_one_that_overruns_its_buffer_is_disconnected_and_requeued(start_proxy, relay, node, make_queue):
    proxy = start_proxy(SHARING + '[limits]\nbuffer_per_client = "256KiB"')
    flooded, calm = make_queue(), make_queue()
    channel, link = consume(proxy, relay, calm, 1)
    stuck, shared = consume(proxy, relay, flooded, 1000, receive_buffer=4096)
    assert shared is link
    node.fill(flooded, [bytes(100_000)] * 200)
    eventually(lambda: (node.consumers(flooded), node.count(flooded)) == (0, 200), "the messages to be requeued")
    node.fill(calm, [b"still here"])
    assert channel.delivery().body == b"still here" and link.open
    with pytest.raises((ConnectionClosed, Disconnected)):
        stuck.deliveries(201)


@pytest.mark.both_brokers
@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("need", ["basic.get", "an exclusive queue"])
def test_a_move_to_a_link_of_its_own_redelivers_nothing(start_proxy, relay, node, make_queue, kind, need):
    proxy, queue, other = start_proxy(SHARING, workers=1), make_queue(kind), make_queue()
    neighbour, shared = consume(proxy, relay, other, 1)
    channel, held = holding(proxy, node, queue, [b"a", b"b", b"c"], properties={"product": "py-amqp"})
    assert relay.link_of("basic.consume", queue=queue) is shared
    channel.get(other) if need == "basic.get" else channel.consume(channel.declare(exclusive=True))
    # Its prefetch is full, so it stays where it is until it settles something.
    assert channel.poll(timeout=0.5) is None and not shared.sent("basic.cancel")
    channel.ack(held[1])
    eventually(lambda: any(it.sent("basic.consume", queue=queue) for it in relay.links if it is not shared), "the move")
    fresh = receives(channel, node, queue)
    assert fresh.delivery_tag == 4
    channel.ack(held[0])
    assert not relay.received("basic.deliver", redelivered=True)
    assert left_by(channel, node, queue) == [b"c", fresh.body]
    receives(neighbour, node, other)
    eventually(lambda: len(shared.channels) == 1, "the old lane to be closed")


def test_an_auto_delete_queue_is_not_emptied_by_a_move(start_proxy, node, queue):
    channel = start_proxy(SHARING).connect().channel()
    jobs = channel.declare(unique("queue"), auto_delete=True)
    node.fill(jobs, [b"job"] * 5)
    channel.consume(jobs, prefetch=1)
    held = channel.delivery()
    channel.call("basic.get", queue=queue)
    for _ in range(4):
        channel.ack(held)
        held = channel.delivery()
        assert not held.redelivered


@pytest.mark.both_brokers
@pytest.mark.parametrize("mistake", ["a name that cannot be quoted", "a nack on a stream"])
def test_what_can_end_a_connection_stays_off_the_consumers_link(start_proxy, relay, node, queue, make_queue, mistake):
    proxy = start_proxy(SHARING)
    neighbour, link = consume(proxy, relay, queue, 1)
    channel = proxy.connect().channel()
    if mistake == "a nack on a stream":
        channel.consume(stream := make_queue("stream"), prefetch=1)
        node.fill(stream, [b"first", b"second"])
        channel.send("basic.nack", delivery_tag=channel.delivery().delivery_tag)
        assert channel.delivery().body == b"second"
    else:
        with pytest.raises(Closed):
            channel.consume("é" * 120, prefetch=1)
    receives(neighbour, node, queue)
    assert link.open

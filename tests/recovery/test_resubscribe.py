"""When the broker ends one consumer or one channel, nothing else is touched."""

import pytest

from harness import ChannelClosed, eventually
from harness.outage import is_undisturbed, lose_links, plugin, receives

RESUBSCRIBE = plugin("reconnect", resubscribe=True)


def delete(node, queue):
    with node.connect() as client:
        client.channel().call("queue.delete", queue=queue)


def declare(node, queue, kind="classic"):
    with node.connect() as client:
        client.channel().declare(queue, durable=True, arguments={"x-queue-type": kind})


def test_a_cancel_by_the_broker_touches_one_consumer(proxy, relay, node, make_queue, bystander):
    doomed, healthy, channel = make_queue(), make_queue(), proxy.connect().channel()
    tag = channel.consume(doomed)
    channel.consume(healthy)
    held = receives(channel, node, healthy)
    delete(node, doomed)
    assert channel.expect("basic.cancel").consumer_tag == tag
    channel.ack(held)
    receives(channel, node, healthy)
    bystander.check()
    assert relay.open_links == relay.links and len(relay.sent("basic.consume")) == 2


def test_a_channel_close_by_the_broker_touches_one_channel(proxy, relay, node, queue, bystander):
    client = proxy.connect()
    doomed, healthy = client.channel(), client.channel()
    healthy.consume(queue)
    with pytest.raises(ChannelClosed, match="404"):
        doomed.consume("no such queue")
    receives(healthy, node, queue)
    bystander.check()
    assert relay.open_links == relay.links and proxy.metric("amqplug_recoveries_total") == 0


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_consumer_is_attached_again_once_its_queue_is_back(start_proxy, relay, node, make_queue, kind):
    proxy, flaky, steady = start_proxy(RESUBSCRIBE), make_queue(kind), make_queue()
    channel = proxy.connect().channel()
    tag = channel.consume(flaky, prefetch=1)
    channel.consume(steady, prefetch=5)
    unacked = receives(channel, node, steady)
    for _ in range(2):
        misses = len(relay.received("channel.close", reply_code=404))
        delete(node, flaky)
        eventually(lambda n=misses: len(relay.received("channel.close", reply_code=404)) > n, "a look for the queue")
        declare(node, flaky, kind)
        delivery = receives(channel, node, flaky)
        assert delivery.consumer_tag == tag
        channel.ack(delivery)
    node.fill(flaky, [b"a", b"b"])
    channel.delivery()
    channel.ack(unacked)
    assert is_undisturbed(channel), "the prefetch was lost, or the channel's other consumer was disturbed"
    assert relay.link_of("basic.consume").open and len(relay.sent("basic.consume", queue=steady)) == 1


def test_a_queue_that_stays_away_ends_in_a_cancel(start_proxy, node, queue):
    channel = start_proxy(plugin("reconnect", resubscribe=True, give_up_after="1s")).connect().channel()
    tag = channel.consume(queue)
    delete(node, queue)
    assert channel.expect("basic.cancel").consumer_tag == tag
    assert is_undisturbed(channel)


def test_a_waiting_consumer_can_be_cancelled_by_its_client(start_proxy, relay, node, queue):
    channel = start_proxy(RESUBSCRIBE).connect().channel()
    tag = channel.consume(queue)
    delete(node, queue)
    eventually(lambda: relay.received("basic.cancel"))
    channel.call("basic.cancel", consumer_tag=tag)
    declare(node, queue)
    node.fill(queue, [b"job"])
    assert channel.poll(timeout=2) is None
    assert node.consumers(queue) == 0


def test_a_waiting_consumer_lives_through_a_loss(start_proxy, relay, node, queue):
    proxy = start_proxy(RESUBSCRIBE)
    channel = proxy.connect().channel()
    channel.consume(queue)
    delete(node, queue)
    eventually(lambda: relay.received("channel.close", reply_code=404), "a look for the queue")
    lose_links(proxy, relay)
    declare(node, queue)
    receives(channel, node, queue)
    assert is_undisturbed(channel)

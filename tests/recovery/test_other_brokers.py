"""Recovery on brokers that the tests do not have, played by the relay."""

from harness import eventually, unique
from harness.outage import REATTACHED, begin_outage, is_undisturbed, left_by, lose_links, plugin, receives, told

# LavinMQ, for one, words its errors differently.
OTHER_WORDS = {"channel.close": {"reply_text": "not as RabbitMQ would put it"}}


def test_a_404_in_other_words_is_told_in_the_end(start_proxy, relay, node, queue):
    proxy, relay.amendments = start_proxy(plugin("reconnect", give_up_after="4s")), OTHER_WORDS
    channel = proxy.connect().channel()
    channel.consume(queue)
    begin_outage(proxy, relay)
    node.connect().channel().call("queue.delete", queue=queue)
    relay.resume()
    assert channel.client.expect_closed().code == 320
    assert relay.received("channel.close", reply_code=404)


def locked_out(proxy, relay, node):
    """A consumer whose exclusive queue another connection has taken, and that connection."""
    channel, other, relay.amendments = proxy.connect().channel(), node.connect(), OTHER_WORDS
    channel.consume(queue := channel.declare(unique("lock"), exclusive=True))
    begin_outage(proxy, relay)
    eventually(lambda: not node.exists(queue))
    other.channel().declare(queue, exclusive=True)
    relay.resume()
    eventually(lambda: len(relay.received("channel.close", reply_code=405)) >= 2, "several tries")
    return channel, queue, other


def test_a_405_in_other_words_is_waited_out(proxy, relay, node):
    channel, queue, ghost = locked_out(proxy, relay, node)
    ghost.close()
    eventually(lambda: len(relay.received("basic.consume-ok")) == 2)
    receives(channel, node, queue)
    assert is_undisturbed(channel)


def test_one_that_stays_is_told_in_those_words(proxy, relay, node):
    channel, _, _ = locked_out(proxy, relay, node)
    assert "not as RabbitMQ would put it" in told(proxy, channel.client, "not_restored").text


def test_a_prefetch_holds_where_global_qos_is_applied_for_each_consumer(proxy, relay, node, queue):
    """As RabbitMQ 4.3 does by default, though it answers ok."""
    relay.amendments = {"basic.qos": {"global_": False}}
    node.fill(queue, [b"a", b"b", b"c", b"d"])
    channel = proxy.connect().channel()
    channel.call("basic.qos", prefetch_count=2, global_=True)
    channel.consume(queue)
    held = channel.deliveries(2)
    lose_links(proxy, relay)
    proxy.wait_for_metric(REATTACHED, 2)
    assert channel.poll() is None and node.count(queue) == 2
    channel.ack(held[0])
    assert channel.delivery().body == b"c" and channel.poll() is None
    assert left_by(channel, node, queue) == [b"b", b"c", b"d"]

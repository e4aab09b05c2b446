"""Consumers resume as they were when their link was lost."""

import pytest

from harness import TO_PROXY, Link, eventually
from harness.outage import is_undisturbed, lose_links, outage, receives, round_trip


def test_half_a_delivery_never_reaches_the_client(proxy, relay, node, queue):
    body = bytes(range(256)) * 16384
    channel = proxy.connect().channel()
    channel.consume(queue, prefetch=1)
    link = relay.link_of("basic.consume")
    # The relay stops after the read in which the delivery starts, which is a small part of it.
    relay.before(TO_PROXY, "basic.deliver", lambda _: setattr(relay, "latency", 2))
    node.fill(queue, [body])
    eventually(lambda: link.received("basic.deliver"))
    assert channel.poll("basic.deliver") is None
    with outage(proxy, relay):
        relay.latency = 0
    delivery = channel.delivery()
    assert delivery.redelivered and delivery.body == body
    channel.ack(delivery)
    assert is_undisturbed(channel)


def test_a_no_ack_consumer_resumes_and_its_gap_is_reported(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    channel.consume(queue, no_ack=True)
    receives(channel, node, queue)
    relay.before(TO_PROXY, "basic.deliver", Link.cut)
    node.fill(queue, [b"lost on the wire"])
    proxy.wait_for_metric("amqplug_recoveries_total", 1)
    assert receives(channel, node, queue).delivery_tag == 2
    assert proxy.metric("amqplug_no_ack_gaps_total") == 1
    proxy.wait_for_log("no.ack")


@pytest.mark.parametrize("start", ["first", 2])
def test_a_stream_resumes_after_the_last_offset_delivered(proxy, relay, node, make_queue, start):
    stream, skipped = make_queue("stream"), 0 if start == "first" else start
    node.fill(stream, [b"%d" % n for n in range(10)])
    channel = proxy.connect().channel()
    channel.consume(stream, prefetch=100, arguments={"x-stream-offset": start})
    seen = channel.deliveries(10 - skipped)
    for first in (10, 15):
        with outage(proxy, relay):
            node.fill(stream, [b"%d" % n for n in range(first, first + 5)])
        seen += channel.deliveries(5)
    assert [int(delivery.body) for delivery in seen] == list(range(skipped, 20))
    channel.ack(seen[-1], multiple=True)
    receives(channel, node, stream)


def test_each_consumer_keeps_its_prefetch_and_arguments(proxy, relay, node, make_queue):
    narrow, wide = make_queue(), make_queue()
    channel = proxy.connect().channel()
    channel.consume(narrow, prefetch=1, arguments={"x-priority": 7}, exclusive=True)
    channel.consume(wide, prefetch=3)
    channel.call("basic.qos", prefetch_count=2)
    lose_links(proxy, relay)
    later = make_queue()
    channel.consume(later)
    for queue in (narrow, wide, later):
        node.fill(queue, [b"job"] * 5)
    channel.deliveries(6)
    assert [node.count(queue) for queue in (narrow, wide, later)] == [4, 2, 3]
    restored = relay.sent("basic.consume", queue=narrow)[-1]
    assert restored.exclusive and restored.arguments == {"x-priority": 7}


def test_a_global_prefetch_is_restored(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    channel.call("basic.qos", prefetch_count=2, global_=True)
    channel.consume(queue)
    channel.consume(queue)
    lose_links(proxy, relay)
    node.fill(queue, [b"job"] * 5)
    channel.deliveries(2)
    round_trip(channel)
    assert node.count(queue) == 3


def test_a_stream_consumer_that_has_had_nothing_yet_misses_nothing(proxy, relay, node, make_queue):
    stream, channel = make_queue("stream"), proxy.connect().channel()
    node.fill(stream, [b"before it began"])
    assert channel.poll(timeout=2) is None
    channel.consume(stream, prefetch=100, arguments={"x-stream-offset": "next"})
    with outage(proxy, relay):
        node.fill(stream, [b"meanwhile"])
    assert channel.delivery().body == b"meanwhile"
    receives(channel, node, stream)

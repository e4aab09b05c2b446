"""What becomes of deliveries when their link is lost."""

import pytest

from harness import TO_PROXY, Link, eventually
from harness.outage import is_undisturbed, lose_links, outage, receives, round_trip

JOBS = [b"a", b"b", b"c"]
SETTLEMENTS = {
    "ack": ("basic.ack", {}),
    "ack-multiple": ("basic.ack", {"multiple": True}),
    "nack": ("basic.nack", {}),
    "nack-multiple": ("basic.nack", {"multiple": True}),
    "nack-requeue": ("basic.nack", {"requeue": True}),
    "reject": ("basic.reject", {}),
}


def holding_jobs(proxy, node, queue):
    node.fill(queue, JOBS)
    channel = proxy.connect().channel()
    channel.consume(queue, prefetch=len(JOBS))
    return channel, channel.deliveries(len(JOBS))


def settlements(relay):
    return relay.sent("basic.ack") + relay.sent("basic.nack") + relay.sent("basic.reject")


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_unacked_deliveries_come_again_with_rising_tags(proxy, relay, node, make_queue, kind):
    queue = make_queue(kind)
    channel, first = holding_jobs(proxy, node, queue)
    for losses in (1, 2):
        lose_links(proxy, relay)
        again = channel.deliveries(3)
        assert sorted(delivery.body for delivery in again) == JOBS
        assert [delivery.delivery_tag for delivery in again] == [3 * losses + n for n in (1, 2, 3)]
        assert all(delivery.redelivered and delivery.consumer_tag == first[0].consumer_tag for delivery in again)
    for delivery in again:
        channel.ack(delivery)
    assert not receives(channel, node, queue).redelivered
    channel.client.close()
    eventually(lambda: node.count(queue) == 1, "only the last message to be requeued")


@pytest.mark.parametrize(("method", "flags"), SETTLEMENTS.values(), ids=SETTLEMENTS)
def test_a_stale_settlement_is_dropped(proxy, relay, node, queue, method, flags):
    channel, stale = holding_jobs(proxy, node, queue)
    with outage(proxy, relay):
        channel.send(method, delivery_tag=stale[0].delivery_tag, **flags)
    channel.deliveries(3)
    channel.send(method, delivery_tag=stale[2].delivery_tag, **flags)
    assert is_undisturbed(channel)
    assert settlements(relay) == []
    channel.close()
    eventually(lambda: node.count(queue) == 3, "all three to be requeued")


@pytest.mark.parametrize(("tag", "left"), [(5, [b"c"]), (0, [])], ids=["up-to-a-new-tag", "tag-0"])
def test_a_multiple_ack_over_the_loss_settles_the_new_deliveries(proxy, relay, node, queue, tag, left):
    channel, _ = holding_jobs(proxy, node, queue)
    lose_links(proxy, relay)
    channel.deliveries(3)
    channel.ack(tag, multiple=True)
    assert is_undisturbed(channel)
    channel.client.close()
    eventually(lambda: node.consumers(queue) == 0)
    node.fill(queue, [b"end"])
    assert [message.body for message in node.take(queue, len(left) + 1)] == [*left, b"end"]


def test_tag_0_that_waited_out_the_loss_settles_nothing_newer(proxy, relay, node, queue):
    channel, _ = holding_jobs(proxy, node, queue)
    with outage(proxy, relay):
        # The redeliveries arrive while this request waits for its answer, and the ack behind it.
        channel.send("queue.declare", queue=queue, passive=True)
        channel.ack(0, multiple=True)
        channel.client.channel()
    channel.deliveries(3)
    channel.expect("queue.declare-ok")
    assert is_undisturbed(channel)
    assert settlements(relay) == []


def test_a_wrong_tag_is_still_an_error(proxy, relay, node, queue):
    channel, _ = holding_jobs(proxy, node, queue)
    lose_links(proxy, relay)
    channel.ack(channel.deliveries(3)[-1].delivery_tag + 1)
    assert channel.expect_closed().code == 406


def test_a_message_from_basic_get_is_stale_too(proxy, relay, node, queue):
    node.fill(queue, [b"job"])
    channel = proxy.connect().channel()
    stale = channel.get(queue, no_ack=False)
    lose_links(proxy, relay)
    again = eventually(lambda: channel.get(queue, no_ack=False))
    assert again.delivery_tag > stale.delivery_tag
    channel.ack(stale)
    assert is_undisturbed(channel)
    assert settlements(relay) == []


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

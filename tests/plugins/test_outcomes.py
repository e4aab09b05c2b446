"""Marks: their outcomes, and settlements that a plugin replaces."""

import pytest

from harness import eventually
from harness.actor import publish, seen, swap, table
from harness.outage import lose_links, plugin
from harness.puppet import ROUTE, TRACE, WHOLE, reject, rule, script
from harness.puppet import table as puppet

pytestmark = pytest.mark.both_brokers


def marking(event, keep=False):
    """The note is the body's size."""
    return [rule(event, {"mark": [str(size), keep]}, when=f'"size":{size},') for size in range(8)]


def outcomes(proxy, count):
    return [outcome for _, outcome in sorted(seen(proxy, "outcome", count))]


def test_each_end_of_a_publish_is_reported(start_proxy, queue, make_queue):
    full = make_queue(arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    later = puppet(script(rule("publish", when='"size":4}', verdict=reject()), publishes=ROUTE))
    proxy = start_proxy(TRACE + table(*marking("publish"), publishes=ROUTE) + later)
    client = proxy.connect()
    channel = client.channel(confirm=True)
    for size, key in enumerate([queue, full, "nowhere", queue, queue]):
        channel.publish(key, bytes(size), mandatory=True)
    client.channel().publish(queue, bytes(5))
    client.channel(confirm=True).publish("", bytes(6), exchange="no-such-exchange")
    assert outcomes(proxy, 7) == ["Confirmed", "Nacked", "Returned", "Confirmed", "Rejected", "Sent", "Lost"]


def test_each_end_of_a_delivery_is_reported(start_proxy, node, queue):
    proxy = start_proxy(TRACE + table(*marking("delivery"), deliveries=ROUTE))
    channel = proxy.connect().channel()
    node.fill(queue, [bytes(size) for size in range(6)])
    for size in range(6):
        channel.get(queue, no_ack=size == 5)
    channel.ack(2, multiple=True)
    channel.send("basic.reject", delivery_tag=3, requeue=True)
    channel.send("basic.nack", delivery_tag=4, requeue=False)
    channel.client.drop()
    assert outcomes(proxy, 6) == ["Acked", "Acked", "Requeued", "Discarded", "Lost", "Sent"]


@pytest.mark.parametrize(("in_doubt", "outcome"), [("resend", "Confirmed"), ("nack", "Lost")])
def test_a_mark_follows_its_publish_through_a_loss(start_proxy, relay, queue, in_doubt, outcome):
    proxy = start_proxy(TRACE + table(*marking("publish"), publishes=ROUTE) + plugin("reconnect", in_doubt=in_doubt))
    channel = proxy.connect().channel(confirm=True)
    relay.hold()
    channel.publish(queue)
    seen(proxy, "publish")
    lose_links(proxy, relay)
    assert outcomes(proxy, 1) == [outcome]


def test_a_mark_follows_its_delivery_through_a_loss_and_a_swap(start_proxy, relay, node, queue):
    proxy = start_proxy(TRACE + table(*marking("delivery"), deliveries=ROUTE))
    channel = proxy.connect().channel()
    node.fill(queue, [b"x"])
    channel.consume(queue)
    delivery = channel.delivery()
    lose_links(proxy, relay)
    swap(proxy, deliveries=ROUTE)
    channel.ack(delivery)
    assert seen(proxy, "outcome") == [["1", "Acked"]]


@pytest.mark.parametrize("size", [0, 2, 3])
def test_one_delivery_of_a_multiple_nack_is_moved_and_the_rest_requeued(start_proxy, node, queue, make_queue, size):
    parked, headers = make_queue(), {"small": 1, "nested": {"list": [True, "two"]}}
    rules = [
        rule("settlement", {"defer": 30_000}, publish(parked), when=f'"note":"{size}"'),
        rule("result", {"resume": ""}),
        rule("resumed", verdict="Ack"),
    ]
    proxy = start_proxy(table(*marking("delivery", keep=True), *rules, deliveries=ROUTE))
    channel = proxy.connect().channel()
    node.fill(queue, [bytes(size) for size in range(4)], headers=headers, message_id="m")
    held = [channel.get(queue, no_ack=False) for _ in range(4)]
    channel.send("basic.nack", delivery_tag=4, multiple=True, requeue=True)
    (moved,) = node.take(parked, 1)
    assert (moved.body, moved.properties) == (bytes(size), held[size].properties)
    eventually(lambda: channel.count(queue) == 3, "the others to be requeued")
    channel.close()
    assert sorted(len(it.body) for it in node.take(queue, 3)) == sorted({0, 1, 2, 3} - {size}) and not node.count(queue)


def test_after_a_fault_the_clients_word_stands(start_proxy, node, queue):
    proxy = start_proxy(table(*marking("delivery"), rule("settlement", "panic"), deliveries=ROUTE))
    channel = proxy.connect().channel()
    node.fill(queue, [b""])
    channel.ack(channel.get(queue, no_ack=False))
    channel.close()
    assert (node.count(queue), proxy.metric("amqplug_plugins_faults_total")) == (0, 1)


def test_an_ack_on_a_stream_cannot_become_a_nack(start_proxy, node, make_queue):
    stream = make_queue("stream")
    proxy = start_proxy(TRACE + table(*marking("delivery"), rule("settlement", verdict="Requeue"), deliveries=ROUTE))
    channel = proxy.connect().channel()
    node.fill(stream, [b"", b"x"])
    channel.consume(stream, prefetch=1, arguments={"x-stream-offset": "first"})
    for _ in range(2):
        channel.ack(channel.delivery())
    assert outcomes(proxy, 2) == ["Acked", "Acked"]


def test_kept_messages_have_a_bound(start_proxy, node, queue):
    keep = rule("delivery", {"mark": ["", True]})
    proxy = start_proxy(TRACE + table(keep, options={"memory": "8MiB"}, deliveries=ROUTE))
    channel = proxy.connect().channel()
    node.fill(queue, [bytes(600_000)] * 5)
    channel.consume(queue)
    channel.ack(channel.deliveries(5)[-1], multiple=True)
    assert outcomes(proxy, 5) == ["Acked"] * 3 + ["Busy"] * 2


def test_marks_leave_room_for_the_call_that_ends_one(start_proxy, node, queue, make_queue):
    parked = make_queue()
    rules = [rule("delivery", {"mark": ["", True]}), rule("settlement", publish(parked))]
    proxy = start_proxy(table(*rules, options={"memory": "8MiB"}, deliveries=ROUTE))
    channel = proxy.connect().channel()
    node.fill(queue, [bytes(600_000)] * 5)
    channel.consume(queue)
    channel.ack(channel.deliveries(5)[0])
    assert len(node.take(parked, 1)[0].body) == 600_000


def test_a_return_is_never_taken_for_that_of_a_like_publish_that_was_routed(start_proxy, relay, node, queue):
    proxy = start_proxy(
        TRACE
        + table(
            rule("publish", {"mark": ["a", False]}, when='"name":"CC"'),
            rule("publish", {"mark": ["b", False]}),
            publishes=WHOLE,
        )
    )
    channel = proxy.connect().channel(confirm=True)
    channel.count(queue)
    relay.hold()
    channel.publish("nowhere", mandatory=True, delivery_mode=2, headers={"CC": [queue]})
    channel.publish("nowhere", mandatory=True)
    seen(proxy, "publish", 2)
    relay.resume()
    assert outcomes(proxy, 2)[1] == "Returned"


def test_a_transaction_is_not_committed_without_its_ack_of_a_marked_delivery(start_proxy, node, queue):
    proxy = start_proxy(table(*marking("delivery"), deliveries=ROUTE))
    channel = proxy.connect().channel()
    node.fill(queue, [b"x"] * 3)
    channel.call("tx.select")
    for _ in range(3):
        channel.get(queue, no_ack=False)
    channel.call("basic.recover", requeue=True)
    channel.ack(2, multiple=True)
    channel.send("tx.commit")
    assert channel.expect_closed().code == 406

"""Publishes that were in doubt at a loss are sent again."""

import pytest

from harness import TO_BROKER, TO_PROXY, Link, eventually, unique
from harness.outage import is_undisturbed, outage, plugin, round_trip, told

RESENT = "amqplug_resent_publishes_total"


def numbered(first, last):
    return [b"%d" % number for number in range(first, last + 1)]


def publisher(proxy, confirm=True, **login):
    channel = proxy.connect(**login).channel(confirm=confirm)
    round_trip(channel)
    return channel


def stored(node, queue):
    return [message.body for message in node.take(queue, node.count(queue))]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_they_go_out_in_order_ahead_of_later_ones_and_are_confirmed_once(proxy, relay, node, make_queue, kind):
    channel, queue = publisher(proxy), make_queue(kind)
    channel.publish_confirmed(queue, b"1")
    relay.hold(TO_PROXY)
    channel.publish_all(queue, numbered(2, 4))
    eventually(lambda: node.count(queue) == 4, "the broker to store what it cannot confirm")
    with outage(proxy, relay):
        channel.publish_all(queue, numbered(5, 204), delivery_mode=2)
        assert channel.poll() is None, "the proxy answered for the broker"
    assert channel.confirms() == dict.fromkeys(range(1, 205), True)
    assert is_undisturbed(channel) and proxy.metric(RESENT) == 3
    assert [message.body for message in node.take(queue, 207)] == numbered(1, 4) + numbered(2, 204)


def test_one_that_never_arrived_arrives_once_and_whole(proxy, relay, node, queue):
    channel, body = publisher(proxy), bytes(range(256)) * 2000
    properties = {"headers": {"a": 1}, "message_id": "m", "delivery_mode": 2}
    relay.before(TO_BROKER, "basic.publish", Link.cut)
    channel.publish_confirmed(queue, body, **properties)
    assert relay.triggered and node.count(queue) == 1
    [message] = node.take(queue, 1)
    assert (message.body, message.properties) == (body, properties)


def test_the_client_gets_the_brokers_own_answer(proxy, relay, make_queue):
    channel, roomy = publisher(proxy), make_queue()
    full = make_queue(arguments={"x-max-length": 0, "x-overflow": "reject-publish"})
    relay.before(TO_BROKER, "basic.publish", Link.cut)
    channel.client.write(b"".join(channel.message(key, mandatory=True) for key in (roomy, full, unique("nowhere"))))
    assert channel.confirms() == {1: True, 2: False, 3: True}
    assert channel.expect().name == "basic.return" and is_undisturbed(channel)
    assert proxy.metric(RESENT) >= 1


def test_through_many_losses_every_publish_is_confirmed_and_stored(proxy, relay, node, queue):
    channel = publisher(proxy)
    for _ in range(8):
        relay.before(TO_PROXY, "basic.ack", Link.cut)
        channel.publish_all(queue, numbered(channel.published + 1, channel.published + 250), delivery_mode=2)
        assert all(channel.confirms().values()) and relay.triggered
    assert list(dict.fromkeys(stored(node, queue))) == numbered(1, 2000)


def test_plugins_do_not_see_it_a_second_time(start_proxy, relay, node, queue):
    proxy = start_proxy(plugin("stamp"))
    channel = publisher(proxy)
    relay.hold(TO_PROXY)
    channel.publish(queue)
    eventually(lambda: node.count(queue) == 1)
    with outage(proxy, relay):
        pass
    assert channel.confirms() == {1: True}
    first, second = (message.properties["headers"] for message in node.take(queue, 2))
    assert "traceparent" in first and first == second


def test_a_close_behind_it_gets_no_close_ok(proxy, relay, queue):
    channel = publisher(proxy)
    relay.before(TO_BROKER, "basic.publish", Link.cut)
    channel.client.write(channel.message(queue, b"last") + channel.frame("channel.close", reply_code=200))
    assert channel.client.expect_closed().code == 320
    assert relay.triggered and not channel.client.inbox[channel.number]


def test_one_to_its_own_server_named_queue_follows_the_new_name(proxy, relay):
    channel = publisher(proxy)
    channel.consume(inbox := channel.declare(exclusive=True), no_ack=True)
    relay.before(TO_BROKER, "basic.publish", Link.cut)
    channel.publish_confirmed(inbox, b"to myself", mandatory=True)
    assert relay.triggered and channel.expect().name == "basic.deliver"


def test_resend_unconfirmed_keeps_the_client_and_its_publishes(start_proxy, relay, node, queue):
    proxy = start_proxy(plugin("reconnect", resend_unconfirmed=True))
    channel = publisher(proxy, confirm=False)
    relay.before(TO_BROKER, "basic.publish", Link.cut)
    channel.publish_all(queue, numbered(1, 5))
    eventually(lambda: proxy.metric(RESENT))
    channel.publish(queue, b"6")
    assert [message.body for message in node.take(queue, 6)] == numbered(1, 6)
    assert is_undisturbed(channel) and node.count(queue) == 0


def test_resend_unconfirmed_does_not_repeat_what_the_broker_is_known_to_have(start_proxy, relay, node, queue):
    proxy = start_proxy(plugin("reconnect", resend_unconfirmed=True), workers=1)
    channel = publisher(proxy, confirm=False)
    channel.publish(queue, b"before")
    eventually(lambda: relay.received("channel.flow-ok"), "the fence")
    publisher(proxy)
    with outage(proxy, relay):
        channel.publish(queue, b"during")
    assert [message.body for message in node.take(queue, 2)] == [b"before", b"during"]
    assert proxy.metric(RESENT) == 0


def test_one_that_is_in_flight_at_every_loss_is_given_up(proxy, relay, queue):
    channel, cuts = publisher(proxy), []

    def cut(link):
        cuts.append(link)
        relay.before(TO_BROKER, "basic.publish", cut)
        link.cut()

    relay.before(TO_BROKER, "basic.publish", cut)
    channel.publish(queue)
    told(proxy, channel.client, "unconfirmed")
    assert len(cuts) in (5, 6) and not channel.client.inbox[channel.number]


def test_a_client_is_told_if_there_was_no_room_for_copies(start_proxy, relay, node, queue):
    proxy = start_proxy('[limits]\nbuffer_total = "4MiB"\nbuffer_per_client = "2MiB"\nmessage_size = "1MiB"\n')
    channel = publisher(proxy)
    relay.hold(TO_PROXY)
    channel.publish_all(queue, [bytes(100_000)] * 12)
    eventually(lambda: node.count(queue) == 12)
    relay.cut()
    relay.resume()
    told(proxy, channel.client, "unconfirmed")


def test_a_confirm_frees_its_copy(proxy, queue):
    channel = publisher(proxy)
    channel.publish_all(queue, [bytes(100_000)] * 20)
    channel.confirms()
    eventually(lambda: proxy.metric("amqplug_buffered_bytes") < 100_000)

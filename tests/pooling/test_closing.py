"""However a channel or a link ends, it is closed once. The relay fails any test in which a second close is sent."""

import random

import pytest

from harness import TO_BROKER, TO_PROXY, ConnectionClosed, Disconnected, Link, eventually, unique
from harness.codec import method_frame

SUPPRESSED = "amqplug_plugin_close_dedup_suppressed_total"
CLOSES = "amqplug_plugin_close_dedup_closes_total"


def without(plugin):
    return f'[[plugin]]\nname = "{plugin}"\nenabled = false\n'


WITH_AND_WITHOUT_DEDUP = pytest.mark.parametrize("config", ["", without("close-dedup")], ids=["dedup", "core alone"])


def publisher(proxy, relay):
    """A channel in use on the shared link, and its number there."""
    key = unique("nowhere")
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed(key)
    return channel, relay.sent("basic.publish", routing_key=key)[0].channel


def closes(link, number):
    return [method for method in link.sent("channel.close") if method.channel == number]


@WITH_AND_WITHOUT_DEDUP
def test_a_crash_between_close_and_close_ok(start_proxy, relay, make_bystander, config):
    proxy = start_proxy(config)
    bystander = make_bystander(proxy)
    channel, number = publisher(proxy, relay)
    # An unconfirmed publish keeps the close waiting for the broker.
    relay.hold(TO_PROXY)
    channel.client.write(channel.message("nowhere") + channel.frame("channel.close"))
    eventually(lambda: len(relay.sent("basic.publish")) == 3)
    channel.client.drop()
    proxy.wait_for_metric("amqplug_clients", 1)
    relay.resume()
    eventually(lambda: number not in bystander.link.channels)
    assert len(closes(bystander.link, number)) == 1
    bystander.check()
    proxy.wait_for_metric(SUPPRESSED, 0 if config else 1, origin="client_gone")


@WITH_AND_WITHOUT_DEDUP
def test_a_crash_after_the_broker_closed_the_channel(start_proxy, relay, make_bystander, config):
    proxy = start_proxy(config)
    bystander = make_bystander(proxy)
    channel, number = publisher(proxy, relay)
    channel.publish("", exchange=unique("missing"))
    assert channel.expect("channel.close").reply_code == 404
    channel.client.crash()
    proxy.wait_for_metric("amqplug_clients", 1)
    eventually(lambda: number not in bystander.link.channels)
    assert closes(bystander.link, number) == []
    bystander.check()
    proxy.wait_for_metric(SUPPRESSED, 0 if config else 1, origin="client_gone")
    proxy.wait_for_metric(CLOSES, 0 if config else 1, origin="broker")


def test_a_single_close_is_not_counted_as_a_repeat(proxy, relay):
    closed, _ = publisher(proxy, relay)
    closed.close()
    closed.client.channel(closed.number, confirm=True).close()
    closed.client.close()
    crashed, _ = publisher(proxy, relay)
    crashed.client.crash()
    proxy.wait_for_metric(CLOSES, 1, origin="client_gone")
    assert proxy.metric(CLOSES, origin="client") == 2
    assert proxy.metric(SUPPRESSED) == 0


@pytest.mark.parametrize("pipelined", [False, True], ids=["after close-ok", "in one write"])
def test_a_repeated_close_is_answered_and_counted(proxy, relay, bystander, pipelined):
    channel, number = publisher(proxy, relay)
    if pipelined:
        channel.client.write(channel.frame("channel.close") * 3)
    for _ in range(3):
        if not pipelined:
            channel.send("channel.close")
        assert channel.expect().name == "channel.close-ok"
    eventually(lambda: number not in bystander.link.channels)
    assert len(closes(bystander.link, number)) == 1
    proxy.wait_for_metric(SUPPRESSED, 2, origin="client")
    channel.client.channel(channel.number, confirm=True).publish_confirmed("nowhere")
    bystander.check()


def test_without_the_plugin_a_repeated_close_ends_only_that_client(start_proxy, relay, make_bystander):
    proxy = start_proxy(without("close-dedup"))
    bystander = make_bystander(proxy)
    channel, _ = publisher(proxy, relay)
    channel.close()
    channel.send("channel.close")
    closed = channel.client.expect_closed()
    assert (closed.code, closed.ids) == (504, (20, 40))
    bystander.check()


def test_closes_that_cross_between_proxy_and_broker(proxy, relay, bystander):
    channel, number = publisher(proxy, relay)
    relay.before(TO_PROXY, "channel.close", Link.hold)
    channel.publish("", exchange=unique("missing"))
    eventually(lambda: relay.triggered)
    channel.client.crash()
    proxy.wait_for_metric("amqplug_clients", 1)
    relay.resume()
    eventually(lambda: number not in bystander.link.channels)
    publisher(proxy, relay)
    bystander.check()


def test_closes_that_cross_between_client_and_proxy(proxy, relay, bystander):
    channel, _ = publisher(proxy, relay)
    channel.publish("", exchange=unique("missing"))
    channel.expect("channel.close")
    channel.close()
    channel.send("channel.close-ok")
    channel.client.channel(channel.number, confirm=True).publish_confirmed("nowhere")
    bystander.check()


def test_a_channel_error_ends_only_that_channel(proxy, queue, bystander):
    client = proxy.connect()
    failing, other = client.channel(), client.channel(confirm=True)
    failing.send("queue.declare", queue=unique("missing"), passive=True)
    failing.publish(queue, b"ignored until close-ok")
    closed = failing.expect_closed()
    assert (closed.code, closed.ids) == (404, (50, 10))
    other.publish_confirmed(queue)
    assert client.channel(failing.number).count(queue) == 1
    bystander.check()


@WITH_AND_WITHOUT_DEDUP
def test_clients_that_vanish_at_any_byte_disturb_nobody(start_proxy, relay, queue, make_bystander, config):
    proxy = start_proxy(config)
    bystander = make_bystander(proxy)
    chance = random.Random(1)
    for _ in range(150):
        channel = proxy.connect().channel()
        steps = [
            channel.frame("confirm.select"),
            channel.message(queue, b"x" * 50),
            channel.message("", exchange="missing"),
            channel.frame("queue.declare", queue=queue, passive=True),
            channel.frame("queue.declare", queue="missing", passive=True),
        ]
        script = b"".join(chance.choices(steps, k=chance.randint(1, 3))) + channel.frame("channel.close")
        channel.client.write(script[: chance.choice([len(script), chance.randrange(len(script))])])
        channel.client.poll(timeout=chance.choice([0, 0.005]))
        chance.choice([channel.client.crash, channel.client.drop])()
    bystander.check()
    proxy.wait_for_metric("amqplug_clients", 1)
    proxy.wait_for_metric("amqplug_channels", 1)
    eventually(lambda: sum(len(link.channels) for link in relay.links) == 1, "the broker's channels to close")
    assert not relay.received("connection.close")


@pytest.mark.parametrize("scope", ["channel", "connection"])
def test_close_ok_waits_until_the_broker_has_what_was_sent(proxy, relay, node, queue, scope):
    channel = proxy.connect().channel()
    number = channel.number if scope == "channel" else 0
    relay.hold(TO_BROKER)
    channel.publish_all(queue, [b"last words"] * 5)
    channel.client.send(f"{scope}.close", number)
    assert channel.client.poll(channel=number, timeout=1) is None
    relay.resume()
    channel.client.expect(f"{scope}.close-ok", channel=number)
    assert len(relay.sent("basic.publish")) == 5
    proxy.kill()
    assert len(node.take(queue, 5)) == 5


@pytest.mark.parametrize("scope", ["channel", "connection"])
def test_no_close_ok_for_publishes_that_were_lost(proxy, relay, queue, scope):
    channel = proxy.connect().channel()
    number = channel.number if scope == "channel" else 0
    relay.before(TO_BROKER, "basic.publish", Link.hold)
    channel.publish(queue, b"lost")
    channel.client.send(f"{scope}.close", number)
    eventually(lambda: relay.triggered)
    assert channel.client.poll(channel=number) is None
    relay.cut()
    with pytest.raises((ConnectionClosed, Disconnected)):
        channel.client.expect(f"{scope}.close-ok", channel=number)


@pytest.mark.parametrize("config", ["", without("reconnect")], ids=["reconnect", "core alone"])
@pytest.mark.parametrize("ending", ["operator", "reset"])
def test_a_dead_link_leaves_the_pool_and_the_next_client_dials(start_proxy, relay, node, user, queue, config, ending):
    proxy = start_proxy(config)
    for dials in range(1, 4):
        with proxy.connect(**user) as client:
            client.channel(confirm=True).publish_confirmed(queue)
        assert len(relay.links) == dials
        if ending == "operator":
            node.close_connections(user["user"])
        else:
            relay.cut()
        proxy.wait_for_metric("amqplug_links", 0)
    assert node.count(queue) == 3


def test_without_reconnect_a_lost_links_clients_get_the_brokers_reason(start_proxy, relay, node, user, make_bystander):
    proxy = start_proxy(without("reconnect"))
    bystander = make_bystander(proxy)
    channels = [proxy.connect(**user).channel(confirm=True) for _ in range(3)]
    for channel in channels:
        channel.publish_confirmed("nowhere")
    link = relay.link_of("basic.publish", routing_key="nowhere")
    node.close_connections(user["user"], "maintenance")
    for channel in channels:
        closed = channel.client.expect_closed()
        assert (closed.code, "maintenance" in closed.text) == (320, True)
    eventually(lambda: not link.open)
    assert link.sent()[-1].name == "connection.close-ok"
    bystander.check()


@pytest.mark.parametrize("scope", ["channel", "connection"])
@pytest.mark.parametrize("held", [0, 10], ids=["declared here", "declared elsewhere"])
def test_a_single_active_consumer_hands_over_in_order(proxy, node, make_queue, scope, held):
    arguments = {"x-single-active-consumer": True}
    queue = make_queue("quorum", arguments)
    node.fill(queue, [b"%d" % number for number in range(200)])
    active, standby = (proxy.connect().channel() for _ in range(2))
    if not held:
        active.declare(queue, durable=True, arguments=arguments | {"x-queue-type": "quorum"})
    active.consume(queue, prefetch=50 + held)
    standby.consume(queue, prefetch=200)
    acks = [active.frame("basic.ack", delivery_tag=it.delivery_tag) for it in active.deliveries(50 + held)[:50]]
    close = method_frame(active.number if scope == "channel" else 0, f"{scope}.close", reply_code=200)
    active.client.write(b"".join(acks) + close)
    assert [int(delivery.body) for delivery in standby.deliveries(150)] == list(range(50, 200))

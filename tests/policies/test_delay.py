import time

import pytest

from harness import ChannelClosed, eventually, stays, unique
from harness.outage import is_undisturbed, plugin

pytestmark = pytest.mark.both_brokers

DELAY = plugin("delay")
DAY = 86_400_000


@pytest.fixture
def proxy(start_proxy):
    return start_proxy(DELAY)


def declare(channel, kind="direct", name=None):
    name = name or unique("exchange")
    arguments = {"x-delayed-type": kind}
    channel.call("exchange.declare", exchange=name, type="x-delayed-message", durable=True, arguments=arguments)
    return name


def subscribed(proxy, queue, **login):
    """A channel with confirms that consumes the queue, and a delayed exchange that routes everything there."""
    channel = proxy.connect(**login).channel(confirm=True)
    exchange = declare(channel, "fanout")
    channel.call("queue.bind", queue=queue, exchange=exchange)
    channel.consume(queue, no_ack=True)
    return channel, exchange


def send(channel, exchange, delay, key="key", headers=None, **properties):
    """The body says when the message is due."""
    due = str(time.monotonic() + delay / 1000).encode()
    channel.publish_confirmed(key, due, exchange=exchange, headers={"x-delay": delay} | (headers or {}), **properties)


def lateness(delivery):
    return time.monotonic() - float(delivery.body)


@pytest.mark.parametrize("kind", ["direct", "topic", "fanout", "headers"])
def test_each_type_routes_a_message_as_published_and_not_early(proxy, node, make_queue, kind):
    wanted, other = make_queue(), make_queue()
    channel = proxy.connect().channel(confirm=True)
    exchange = declare(channel, kind, declare(channel, kind))
    for queue, region in {wanted: "eu", other: "us"}.items():
        key = f"*.{region}" if kind == "topic" else f"mail.{region}"
        channel.call("queue.bind", queue=queue, exchange=exchange, routing_key=key, arguments={"region": region})
    channel.consume(wanted, no_ack=True)
    properties = {"expiration": "100", "user_id": "guest", "message_id": "m", "delivery_mode": 2}
    send(channel, exchange, 700, "mail.eu", {"region": "eu"}, **properties)
    delivery = channel.delivery()
    assert lateness(delivery) >= 0
    assert (delivery.exchange, delivery.routing_key) == (exchange, "mail.eu")
    assert delivery.properties == properties | {"headers": {"x-delay": -700, "region": "eu"}}
    eventually(lambda: node.count(other) == (kind == "fanout"))
    assert proxy.metric("amqplug_plugin_delay_delayed_total") == 1


def test_short_delays_pass_100000_long_ones(start_proxy, node, vhost):
    proxy = start_proxy(DELAY, node.url)
    node.connect(vhost=vhost).channel().declare("jobs", durable=True)
    channel, exchange = subscribed(proxy, "jobs", vhost=vhost)
    for _ in range(20):
        channel.publish_all("key", [b"long"] * 5000, exchange=exchange, headers={"x-delay": 30 * DAY})
        assert all(channel.confirms().values())
    delays = [6000, 3001, 1]
    for delay in delays:
        send(channel, exchange, delay)
    arrivals = [(lateness(it), -it.properties["headers"]["x-delay"]) for it in (channel.delivery() for _ in delays)]
    assert min(arrivals)[0] >= 0 and [delay for _, delay in arrivals] == delays[::-1]
    assert node.count("amqplug.delay.v1.23", vhost=vhost) == 100_000


def test_another_proxy_knows_a_delayed_exchange_from_an_ordinary_one(proxy, start_proxy, queue):
    consumer, exchange = subscribed(proxy, queue)
    consumer.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=queue)
    ordinary = unique("exchange")
    consumer.call("exchange.declare", exchange=ordinary, type="fanout", auto_delete=True)
    consumer.call("queue.bind", queue=queue, exchange=ordinary)

    publisher = start_proxy(DELAY).connect().channel(confirm=True)
    for name in [ordinary, "amq.direct", ""]:
        send(publisher, name, DAY, queue)
        assert consumer.delivery().properties["headers"] == {"x-delay": DAY}
    send(publisher, exchange, 500)
    assert lateness(consumer.delivery()) >= 0


def test_a_missing_exchange_is_not_remembered_as_an_ordinary_one(proxy, start_proxy, queue):
    other, exchange = start_proxy(DELAY), unique("exchange")
    consumer, _ = subscribed(other, queue)
    client = proxy.connect()
    with pytest.raises(ChannelClosed, match="404"):
        send(client.channel(confirm=True), exchange, 500)
    consumer.call("queue.bind", queue=queue, exchange=declare(consumer, "fanout", exchange))
    send(client.channel(confirm=True), exchange, 500)
    assert lateness(consumer.delivery()) >= 0


def test_no_dead_letter_reaches_a_level(start_proxy, node):
    client, queue = start_proxy(plugin("compat") + DELAY).connect(), unique("queue")
    with pytest.raises(ChannelClosed, match="403"):
        client.channel().declare(queue, arguments={"x-dead-letter-exchange": "amqplug.delay.v1.due"})
    assert not node.exists(queue)
    channel = client.channel()
    channel.publish("amqplug.delay.v1.00", exchange="amq.fanout")
    assert channel.expect_closed().code == 403


def test_an_exchange_that_the_settings_name_needs_no_declare(start_proxy, node, queue):
    exchange, direct = unique("exchange"), node.connect().channel()
    direct.call("exchange.declare", exchange=exchange, type="fanout", durable=True)
    direct.call("queue.bind", queue=queue, exchange=exchange)
    channel = start_proxy(plugin("delay", exchanges=exchange)).connect().channel(confirm=True)
    channel.consume(queue, no_ack=True)
    send(channel, exchange, 500)
    assert lateness(channel.delivery()) >= 0


def test_subscribers_that_come_and_go_hold_up_nothing(start_proxy, node, vhost):
    channel = start_proxy(DELAY, node.url).connect(vhost=vhost).channel(confirm=True)
    exchange = declare(channel, "fanout")
    for _ in range(150):
        with node.connect(vhost=vhost) as client:
            subscriber = client.channel()
            subscriber.call("queue.bind", queue=subscriber.declare(exclusive=True), exchange=exchange)
            for _ in range(5):
                channel.publish_all("key", [b""] * 10, exchange=exchange, headers={"x-delay": 1})
                time.sleep(0.01)
    channel.call("queue.bind", queue=channel.declare(exclusive=True), exchange=exchange)
    channel.consume("", no_ack=True)
    channel.publish_confirmed("key", b"last", exchange=exchange, headers={"x-delay": 1})
    assert b"last" in iter(lambda: channel.delivery().body, None)


def test_a_full_queue_holds_up_only_what_is_sent_at_least_once(start_proxy, node, vhost):
    proxy, direct = start_proxy(plugin("delay", at_least_once="kept")), node.connect(vhost=vhost).channel()
    full = direct.declare("full", durable=True, arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    channel, exchange = subscribed(proxy, direct.declare("jobs", durable=True), vhost=vhost)
    for name in ["kept", "dropped"]:
        channel.call("queue.bind", queue=full, exchange=declare(channel, "fanout", name))
        channel.publish_all("key", [b""] * 100, exchange=name, headers={"x-delay": 500})
    send(channel, exchange, 500)
    assert lateness(channel.delivery()) >= 0
    held = f'rabbit_amqqueue:with(rabbit_misc:r(<<"{vhost}">>, queue, <<"amqplug.delay.v1.at-least-once">>), F)'
    count = f"F = fun(Q) -> rabbit_amqqueue:info(Q, [messages]) end, [{{messages, N}}] = {held}, N"
    eventually(lambda: node.eval(count) in ("99", "100"), "the broker to keep what was refused")


@pytest.mark.parametrize("config", [DELAY, plugin("delay", at_least_once="*")], ids=["default", "at least once"])
def test_messages_for_a_deleted_exchange_hold_up_no_others(start_proxy, queue, config):
    proxy = start_proxy(config)
    channel, exchange = subscribed(proxy, queue)
    doomed = declare(channel)
    channel.publish_all("key", [b""] * 200, exchange=doomed, headers={"x-delay": 250})
    channel.confirms()
    channel.call("exchange.delete", exchange=doomed)
    send(channel, exchange, 750)
    assert lateness(channel.delivery()) >= 0
    with pytest.raises(ChannelClosed, match="404"):
        send(channel, doomed, 250)


def test_a_transaction_is_obeyed(proxy, queue):
    consumer, exchange = subscribed(proxy, queue)
    channel = proxy.connect().channel()
    channel.call("tx.select")
    for end in ["tx.rollback", "tx.commit"]:
        channel.publish("key", end.encode(), exchange=exchange, headers={"x-delay": 1})
        channel.call(end)
    assert consumer.delivery().body == b"tx.commit"


def test_messages_wait_through_a_restart_of_the_broker(own_broker, start_proxy, make_queue):
    queue, kept = make_queue("quorum"), unique("kept")
    channel = start_proxy(plugin("delay", at_least_once=kept)).connect().channel(confirm=True)
    exchange = declare(channel, "fanout")
    for name in (exchange, declare(channel, "fanout", kept)):
        channel.call("queue.bind", queue=queue, exchange=name)
    # Or it would be three minutes until the broker tries again what it could not route during its start.
    own_broker.eval(
        "application:set_env(rabbit, dead_letter_worker_publisher_confirm_timeout, 1000, [{persistent, true}])"
    )
    send(channel, kept, 2250, delivery_mode=2)
    own_broker.stop_app()
    time.sleep(2.5)
    own_broker.start_app()
    channel.consume(queue, no_ack=True)
    assert lateness(channel.delivery()) >= 0
    send(channel, exchange, 250)
    assert exchange in iter(lambda: channel.delivery().exchange, None)


def test_a_stream_gets_what_is_sent_at_least_once(start_proxy, node, make_queue):
    stream, channel = (
        make_queue("stream"),
        start_proxy(plugin("delay", at_least_once="*")).connect().channel(confirm=True),
    )
    exchange = declare(channel, "fanout")
    channel.call("queue.bind", queue=stream, exchange=exchange)
    channel.consume(stream, prefetch=1, arguments={"x-stream-offset": "first"})
    send(channel, exchange, 250)
    delivery = channel.delivery()
    # A stream of 3.10 keeps no header that is a table.
    shown = "amqplug.delay.v1.due" if node.version == "3.10" else exchange
    assert (delivery.exchange, delivery.routing_key) == (shown, "key") and lateness(delivery) >= 0


def test_what_cannot_be_delayed_is_refused_with_its_cause(proxy, queue):
    _, exchange = subscribed(proxy, queue)
    channel = proxy.connect().channel()
    channel.publish("key", exchange=exchange, headers={"x-delay": 98 * DAY})
    assert "can be 8388607750 at most" in channel.expect_closed().text
    with pytest.raises(ChannelClosed, match=r"406.*x-delayed-type"):
        channel.client.channel().call("exchange.declare", exchange=unique(), type="x-delayed-message")
    with pytest.raises(ChannelClosed, match=r"406.*inequivalent arg 'type'"):
        declare(channel.client.channel(), "topic", exchange)
    intruder = channel.client.channel()
    intruder.publish("amqplug.delay.v1.00", headers={"x-amqplug-delay-v1-to": exchange})
    assert intruder.expect_closed().code == 403


def test_a_user_who_may_not_make_the_queues_is_told(proxy, node, user):
    node.permit(user["user"], pattern="^exchange-")
    with pytest.raises(ChannelClosed, match=r"403.*amqplug\.delay\.v1"):
        declare(proxy.connect(**user).channel())


def test_retry_and_delay_work_on_one_message(start_proxy, queue):
    proxy = start_proxy(DELAY + plugin("retry", rules=[{"queue": queue, "delays": ["50ms"]}]))
    channel = proxy.connect().channel(confirm=True)
    exchange = declare(channel, "fanout")
    channel.call("queue.bind", queue=queue, exchange=exchange)
    channel.consume(queue)
    send(channel, exchange, 250)
    channel.send("basic.reject", delivery_tag=channel.delivery().delivery_tag, requeue=True)
    again = channel.delivery()
    assert (again.exchange, again.routing_key) == (exchange, "key")
    assert again.properties["headers"] == {"x-delay": -250, "x-amqplug-retry-v1-tries": 1}


def test_shadow_mode_only_counts(start_proxy, node, queue):
    proxy, exchange = start_proxy('[[plugin]]\nname = "delay"\nmode = "shadow"'), unique("exchange")
    channel = proxy.connect().channel(confirm=True)
    channel.call("exchange.declare", exchange=exchange, type="fanout", auto_delete=True)
    channel.call("queue.bind", queue=queue, exchange=exchange)
    send(channel, exchange, DAY)
    stays(lambda: node.count(queue) == 1 and is_undisturbed(channel), seconds=0.2)
    assert proxy.metric("amqplug_plugin_delay_delayed_total") == 1

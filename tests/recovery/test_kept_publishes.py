"""Publishes that the proxy took in an outage outlive their client, and none is dropped without a word."""

import json
import signal

import pytest

from harness import TO_BROKER, eventually, stays, unique
from harness.outage import begin_outage, plugin, round_trip

BRIEF_HOLD = plugin("reconnect", give_up_after="2s")
JSON_LOG = '[log]\nformat = "json"\n'
BODIES = [b"%d" % number for number in range(20)]


def publisher(proxy, **options):
    channel = proxy.connect().channel(**options)
    round_trip(channel)
    return channel


def all_read(proxy):
    """Waits until the proxy holds what was sent."""
    eventually(lambda: proxy.metric("amqplug_buffered_bytes"))


def drops(proxy):
    lines = [json.loads(line) for line in proxy.log.splitlines() if "never reached a broker" in line]
    return {(it["level"], it["user"], it["vhost"], it["exchange"], it["routing_key"], it["count"]) for it in lines}


def test_they_are_sent_after_their_client_was_given_up(start_proxy, relay, node, queue):
    proxy = start_proxy(BRIEF_HOLD)
    channel = publisher(proxy)
    begin_outage(proxy, relay)
    channel.publish_all(queue, BODIES)
    assert channel.client.expect_closed().code == 320
    proxy.wait_for_metric("amqplug_clients", 0)
    proxy.wait_for_log("their publishes are kept")
    relay.resume()
    assert [message.body for message in node.take(queue, 20)] == BODIES
    proxy.wait_for_metric("amqplug_recoveries_total", 1, outcome="failed")
    assert proxy.metric("amqplug_dropped_publishes_total") == 0


def test_so_are_those_that_the_proxy_had_left_in_the_socket(start_proxy, relay, node, queue):
    proxy = start_proxy('[limits]\nbuffer_per_client = "64KiB"\n' + BRIEF_HOLD)
    channel, bodies = publisher(proxy), [b"%1000d" % number for number in range(400)]
    begin_outage(proxy, relay)
    channel.publish_all(queue, bodies)
    all_read(proxy)
    stays(lambda: proxy.metric("amqplug_buffered_bytes") < 400_000, "the backpressure", 0.3)
    assert channel.client.expect_closed().code == 320
    relay.resume()
    assert [message.body for message in node.take(queue, 400)] == bodies
    assert proxy.metric("amqplug_dropped_publishes_total") == 0


def test_they_are_sent_after_their_client_was_closed_for_others_in_doubt(start_proxy, relay, node, make_queue):
    proxy, queue = start_proxy(), make_queue()
    channel = publisher(proxy)
    relay.hold(TO_BROKER)
    channel.publish("nowhere", b"in doubt")
    channel.send("exchange.declare", exchange="amq.direct", passive=True, nowait=True)
    channel.publish_all(queue, BODIES)
    all_read(proxy)
    begin_outage(proxy, relay)
    assert channel.client.expect_closed().code == 320
    relay.resume()
    assert [message.body for message in node.take(queue, 20)] == BODIES


def test_what_the_client_knows_to_have_failed_is_not_done_later(start_proxy, relay, node, make_queue):
    proxy, kept, unconfirmed = start_proxy(BRIEF_HOLD), make_queue(), make_queue()
    plain = publisher(proxy)
    confirming = plain.client.channel(confirm=True)
    begin_outage(proxy, relay)
    confirming.publish(unconfirmed)
    plain.send("queue.delete", queue=kept, nowait=True)
    plain.publish(kept)
    plain.send("queue.purge", queue=kept)
    assert plain.client.expect_closed().code == 320
    relay.resume()
    proxy.wait_for_metric("amqplug_held_clients", 0)
    proxy.wait_for_metric("amqplug_channels", 0)
    assert (node.count(kept), node.count(unconfirmed)) == (1, 0)


def test_at_max_hold_they_are_counted_and_logged(start_proxy, relay, queue):
    proxy = start_proxy(JSON_LOG + '[limits]\nmax_hold = "4s"\n' + BRIEF_HOLD)
    channel, key = publisher(proxy), unique('a "key"\n')
    begin_outage(proxy, relay)
    channel.publish_all(queue, BODIES)
    channel.publish(key, exchange="amq.topic")
    proxy.wait_for_metric("amqplug_dropped_publishes_total", 21)
    expected = {("error", "guest", "/", "", queue, 20), ("error", "guest", "/", "amq.topic", key, 1)}
    eventually(lambda: drops(proxy) == expected)
    proxy.wait_for_metric("amqplug_held_clients", 0)


def test_those_behind_an_error_that_their_client_cannot_hear_are_logged(start_proxy, relay, queue):
    proxy = start_proxy(JSON_LOG + BRIEF_HOLD)
    channel = publisher(proxy)
    begin_outage(proxy, relay)
    channel.send("queue.declare", queue=unique("absent"), passive=True, nowait=True)
    channel.publish_all(queue, BODIES)
    assert channel.client.expect_closed().code == 320
    relay.resume()
    eventually(lambda: drops(proxy) == {("error", "guest", "/", "", queue, 20)})


def test_a_shutdown_in_an_outage_logs_them(start_proxy, relay, queue):
    proxy = start_proxy(JSON_LOG)
    channel = publisher(proxy)
    begin_outage(proxy, relay)
    channel.publish_all(queue, BODIES)
    channel.client.channel()
    assert proxy.stop() == 0
    assert drops(proxy) == {("error", "guest", "/", "", queue, 20)}


@pytest.mark.parametrize(("timeout", "status"), [("2s", 0), ("10m", 1)], ids=["timeout", "second signal"])
def test_a_shutdown_in_an_alarm_logs_them(own_broker, start_proxy, queue, timeout, status):
    proxy = start_proxy(JSON_LOG + f'[shutdown]\ntimeout = "{timeout}"\n', workers=1)
    first, second = publisher(proxy), publisher(proxy)
    with own_broker.memory_alarm():
        first.publish_all(queue, [b"blocks the link"] * 2)
        first.client.expect("connection.blocked")
        second.publish_all(queue, BODIES)
        second.client.channel()
        proxy.signal(signal.SIGTERM)
        proxy.wait_for_log("shutting down")
        if status:
            proxy.signal(signal.SIGTERM)
        assert proxy.wait() == status
    assert drops(proxy) == {("error", "guest", "/", "", queue, 20)}
    assert "had not shown that it took them" in proxy.log


@pytest.mark.parametrize("ending", ["basic.cancel", "channel.close", "connection.close"])
@pytest.mark.parametrize("before_the_loss", [False, True], ids=["in the outage", "before it"])
def test_a_client_that_ends_behind_them_is_told_and_they_are_kept(
    start_proxy, relay, node, make_queue, ending, before_the_loss
):
    proxy, queue = start_proxy(plugin("reconnect", give_up_after="10m")), make_queue()
    channel = publisher(proxy)
    fields = {"consumer_tag": channel.consume(make_queue())} if ending == "basic.cancel" else {"reply_code": 200}
    if before_the_loss:
        relay.hold(TO_BROKER)
        channel.send("exchange.declare", exchange="amq.direct", passive=True, nowait=True)
    else:
        begin_outage(proxy, relay)
    channel.publish_all(queue, BODIES)
    channel.client.send(ending, 0 if ending == "connection.close" else channel.number, **fields)
    if before_the_loss:
        all_read(proxy)
        begin_outage(proxy, relay)
    assert channel.client.expect_closed().code == 320
    relay.resume()
    assert [message.body for message in node.take(queue, 20)] == BODIES


def test_a_long_close_wait_lets_a_close_wait_for_the_broker(start_proxy, relay, node, queue):
    proxy = start_proxy('[limits]\nclose_wait = "10m"\n')
    channel = publisher(proxy)
    begin_outage(proxy, relay)
    channel.publish(queue)
    channel.client.send("connection.close", reply_code=200)
    assert channel.client.poll("connection.close-ok", timeout=5) is None
    relay.resume()
    channel.client.expect("connection.close-ok")
    assert node.count(queue) == 1

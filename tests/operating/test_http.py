"""/healthz, /readyz and /metrics."""

import contextlib
import re
import socket

from harness import ROOT, eventually, stays, unique


def becomes(proxy, status):
    eventually(lambda: proxy.http("/readyz")[0] == status, f"/readyz to give {status}")


def test_nothing_is_dialled_unasked(proxy, relay):
    proxy.http("/metrics")
    proxy.control("status")
    stays(lambda: not relay.links, "the broker being left alone")


def test_ready_follows_the_broker_while_healthy_does_not(proxy, relay, passes):
    becomes(proxy, 200)
    relay.refuse()
    becomes(proxy, 503)
    assert proxy.http("/healthz")[0] == 200
    relay.resume()
    becomes(proxy, 200)

    passes(proxy.connect())
    dials = len(relay.links)
    stays(lambda: proxy.http("/readyz")[0] == 200 and len(relay.links) == dials, "a link standing in for probes", 1.5)
    relay.refuse()
    relay.cut()
    becomes(proxy, 503)


def test_a_broker_that_accepts_and_says_nothing_is_not_reachable(start_proxy, relay):
    relay.silence()
    assert start_proxy('pool.connect_timeout = "300ms"').http("/readyz")[0] == 503


def test_one_reachable_upstream_in_rotation_is_enough(start_proxy, relay, make_relay, node):
    dead = make_relay(node.port)
    dead.refuse()
    proxy = start_proxy(flags=[dead.url])
    becomes(proxy, 200)
    proxy.control("drain", relay.url)
    becomes(proxy, 503)


def test_idle_and_garbled_callers_do_not_shut_out_a_health_check(proxy):
    with contextlib.ExitStack() as callers:
        for _ in range(300):
            caller = callers.enter_context(socket.create_connection(("127.0.0.1", proxy.http_port)))
        caller.sendall(b"AMQP\0\0\x09\x01")
        assert caller.recv(100).startswith(b"HTTP/1.1 400")
        assert proxy.http("/healthz?verbose") == (200, "OK")
        assert proxy.http("/other")[0] == 404
        eventually(lambda: proxy.descriptors() < 200)


def test_metrics_cover_traffic_pins_recoveries_and_plugins(proxy, relay, queue):
    name = unique("name")
    channel = proxy.connect(properties={"connection_name": name}).channel(confirm=True)
    channel.consume(queue)
    for _ in range(3):
        channel.publish_confirmed(queue, b"12345")
        channel.ack(channel.delivery())
    channel.count(queue)
    for direction in "to_broker", "to_client":
        proxy.wait_for_metric("amqplug_messages_total", 3, direction=direction)
        proxy.wait_for_metric("amqplug_message_bytes_total", 15, direction=direction)
    for gauge in "amqplug_clients", "amqplug_channels", "amqplug_consumers":
        proxy.wait_for_metric(gauge, 1)
    assert proxy.metric("amqplug_pins_total", reason="consume") == 1
    eventually(lambda: proxy.metric("amqplug_links") == proxy.metric("amqplug_upstream_links") == len(relay.open_links))

    relay.cut()
    proxy.wait_for_metric("amqplug_recoveries_total", 1, outcome="restored")
    assert proxy.metric("amqplug_wait_seconds_count") > 0
    for series in "calls_total", "call_seconds_total", "verdicts_total":
        eventually(lambda series=series: proxy.metric(f"amqplug_plugins_{series}", plugin="reconnect") > 0, series)

    text = proxy.http("/metrics")[1]
    assert name not in text and queue not in text
    manual = (ROOT / "docs/metrics.md").read_text() + (ROOT / "docs/plugin-reference.md").read_text()
    families = re.findall(r"^# TYPE (amqp(?!lug_plugin_)\w+)", text, re.MULTILINE)
    assert len(families) > 20 and [family for family in families if f"`{family}`" not in manual] == []

"""Metrics by user, vhost, exchange and queue."""

import re
import subprocess
import time

from harness import eventually, unique
from harness.outage import holding, lose_links

ON = "[metrics]\ntraffic = true\n"


def names(proxy):
    return set(re.findall(r"^# TYPE (\S+)", proxy.http("/metrics")[1], re.MULTILINE))


def is_traffic(name):
    return name.startswith(("amqplug_login_", "amqplug_exchange_", "amqplug_queue_"))


def test_they_are_off_until_a_reload_asks_for_them_even_while_top_counts(start_proxy, queue):
    proxy = start_proxy("# off")
    channel = proxy.connect().channel(confirm=True)
    proxy.control("top", "--view", "logins", "-n", "1", "-i", "0.1")
    channel.publish_confirmed(queue)
    assert not any(map(is_traffic, names(proxy)))
    for config, is_on in (ON, True), ("", False):
        proxy.config_path.write_text(config)
        proxy.control("reload")
        channel.publish_confirmed(queue)
        assert any(map(is_traffic, names(proxy))) == is_on


def test_publishes_by_login_and_exchange_over_all_workers(start_proxy, user, make_queue):
    proxy = start_proxy(ON, workers=2)
    full = make_queue(arguments={"x-max-length": 2, "x-overflow": "reject-publish"})
    channels = [proxy.connect(**user).channel(confirm=True) for _ in range(4)]
    for channel in channels:
        channel.publish(full, b"12345")
        channel.publish(unique(), b"1", exchange="amq.direct", mandatory=True)
        channel.confirms()
    with proxy.connect() as other:
        other.channel().publish_all(unique(), [b"ab"] * 3, exchange="amq.direct")

    def counts(exchange, login=user["user"]):
        series = ["published_total", "published_bytes_total", "returned_total", "nacked_total", "confirm_seconds_count"]
        return [proxy.metric(f"amqplug_exchange_{it}", exchange=exchange, user=login, vhost="/") for it in series]

    assert counts("amq.default") == [4, 20, 0, 2, 4]
    assert counts("amq.direct") == [4, 4, 4, 0, 4]
    assert counts("amq.direct", "guest") == [3, 6, 0, 0, 0]
    assert proxy.metric("amqplug_login_connections_total", user=user["user"], vhost="/") == 4


def test_a_slow_confirm_shows_and_a_publish_that_is_sent_again_counts_once(start_proxy, relay, queue):
    proxy = start_proxy(ON)
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed(queue)
    fast = proxy.metric("amqplug_exchange_confirm_seconds_bucket", le="0.25")
    relay.hold()
    channel.publish_all(queue, [b""] * 3)
    time.sleep(0.3)
    lose_links(proxy, relay)
    channel.confirms()
    assert proxy.metric("amqplug_exchange_published_total") == 4
    assert proxy.metric("amqplug_exchange_confirm_seconds_bucket", le="+Inf") == 4
    assert proxy.metric("amqplug_exchange_confirm_seconds_bucket", le="0.25") == fast
    assert proxy.metric("amqplug_exchange_confirm_seconds_sum") > 0.75


def test_deliveries_by_queue(start_proxy, node, make_queue):
    proxy, slow, polled = start_proxy(ON), make_queue(), make_queue()
    channel, deliveries = holding(proxy, node, slow, [b"abc"] * 4)
    node.fill(polled, [b"x", b"y"])
    assert channel.get(polled)
    channel.ack(channel.get(polled, no_ack=False))
    eventually(lambda: proxy.metric("amqplug_queue_stalled_seconds", queue=slow) >= 1)
    assert [proxy.metric(f"amqplug_queue_{it}", queue=slow) for it in ("consumers", "unacked")] == [1, 4]

    channel.ack(deliveries[1], multiple=True)
    channel.send("basic.reject", delivery_tag=deliveries[2].delivery_tag, requeue=False)
    channel.send("basic.nack", delivery_tag=deliveries[3].delivery_tag, requeue=True)
    channel.ack(channel.delivery())
    proxy.wait_for_metric("amqplug_queue_unacked", 0)

    def counts(queue):
        series = "delivered_total delivered_bytes_total redelivered_total acked_total nacked_total ack_seconds_count"
        return [proxy.metric(f"amqplug_queue_{it}", queue=queue, user="guest", vhost="/") for it in series.split()]

    assert (counts(slow), counts(polled)) == ([5, 15, 1, 3, 2, 5], [2, 2, 0, 1, 0, 1])
    assert proxy.metric("amqplug_queue_ack_seconds_bucket", queue=slow, le="0.25") <= 1
    assert proxy.metric("amqplug_queue_stalled_seconds") == 0


def test_server_named_queues_are_one_and_the_rest_is_capped(start_proxy):
    proxy = start_proxy(ON + "max_series = 3", workers=2)
    for name in [""] * 5 + [unique() for _ in range(7)]:
        channel = proxy.connect().channel()
        channel.consume(queue := channel.declare(name, exclusive=True))
        channel.publish(queue)
        channel.delivery()
    for series in "delivered_total", "unacked":
        lines = re.findall(rf'^amqplug_queue_{series}{{queue="(.*?)".* (\d+)$', proxy.http("/metrics")[1], re.MULTILINE)
        counts = dict(lines)
        assert (counts.pop("amq.gen-*"), counts.pop("other"), list(counts.values())) == ("5", "5", ["1", "1"])


def test_any_name_stays_a_label(start_proxy):
    proxy, prefix = start_proxy(ON), unique().encode()
    channel = proxy.connect().channel()
    for name in b'"} 1 evil{a="\\', "é\u202e".encode():
        channel.consume(channel.declare(prefix + name, exclusive=True), no_ack=True)
        channel.publish(prefix + name)
        channel.delivery()
    for name in b"a\nb", b"\xfe", b"\xff":
        proxy.connect().channel().publish("", exchange=name)
    proxy.wait_for_metric("amqplug_exchange_published_total", 5)
    text = proxy.http("/metrics")[1]
    done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert "error" not in done.stderr and not re.search("^(evil|b)", text, re.MULTILINE), done.stderr
    series = [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series))


def test_a_flooder_is_still_named_when_the_table_is_full(start_proxy, user, vhost):
    proxy = start_proxy(ON + "max_series = 1")
    for login, count in ({}, 1), (user, 50), ({"vhost": vhost}, 2):
        channel = proxy.connect(**login).channel(confirm=True)
        channel.publish_all("nowhere", [b""] * count)
        channel.confirms()
    series = r'^amqplug_exchange_published_total{exchange="(.*)",user="(.*)",vhost="(.*)"} (\d+)$'
    assert set(re.findall(series, proxy.http("/metrics")[1], re.MULTILINE)) == {
        ("amq.default", "guest", "/", "1"),
        ("other", user["user"], "/", "50"),
        ("other", "other", "other", "2"),
    }


def test_a_large_body_is_reused_whole_and_not_for_long(start_proxy):
    proxy = start_proxy(ON)
    channel, prefix = proxy.connect().channel(), unique().ljust(240, "x")
    for number in range(200):
        channel.consume(queue := channel.declare(f"{prefix}{number}", exclusive=True), no_ack=True)
        channel.publish(queue)
        channel.delivery()

    def reused():
        first = proxy.http("/metrics")[1]
        # A new body would count this client.
        proxy.connect().close()
        return first if proxy.http("/metrics") == (200, first) else None

    text = eventually(reused, "a body to be reused")
    assert len(re.findall(r"^amqplug_queue_delivered_total{.*} 1$", text, re.MULTILINE)) == 200
    done = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert "error" not in done.stderr, done.stderr
    channel.publish(queue)
    proxy.wait_for_metric("amqplug_queue_delivered_total", 201)

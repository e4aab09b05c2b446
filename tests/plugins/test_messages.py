"""The messages interface on live traffic."""

import time

import pytest

from harness import ChannelClosed, eventually
from harness.codec import Raw
from harness.outage import round_trip
from harness.puppet import (
    ROUTE,
    TRACE,
    WHOLE,
    change,
    fields,
    methods,
    reject,
    reply,
    rule,
    script,
    seen,
    table,
    traced,
)

SHORT_INT = Raw(b"s\x00\x07")


def test_only_the_subscribed_parts_enter_a_plugin(start_proxy, queue):
    parts = {"route": ROUTE, "head": {"properties": True, "body": False}, "whole": WHOLE}
    tables = [table(script(publishes=wanted), name) for name, wanted in parts.items()]
    proxy = start_proxy(TRACE + "".join(tables) + table(script(deliveries=WHOLE), "other"))
    channel = proxy.connect(frame_max=8192).channel(number=7, confirm=True)
    headers = {"s": "é", "n": SHORT_INT, "t": True, "v": None, "f": 1.5, "x": b"\x01", "a": [], "bad": "\udcff"}
    channel.publish_confirmed(queue, b"hi", content_type="a/b", type="kind", priority=3, headers=headers)
    channel.publish_confirmed(queue, b"\x02" * 50_000)

    route, head, whole = (seen(proxy, "publish", 2, name)[0]["message"] for name in parts)
    assert (route["channel"], route["exchange"], route["routing_key"], route["size"]) == (7, "", queue, 2)
    assert (route["metadata"], route["body"], head["body"], whole["body"]) == (None, None, None, list(b"hi"))
    properties = {name: value for name, value in head["metadata"]["properties"].items() if value is not None}
    assert properties == {"content_type": "a/b", "kind": "kind", "priority": 3}
    assert head["metadata"]["headers"] == fields(
        s="é", n=7, t=True, v=None, f=1.5, x={"Bytes": [1]}, a={"Raw": list(b"A\0\0\0\0")}, bad={"Bytes": [255]}
    )
    assert traced(proxy, "publish", "whole")[1]["long_body"] == [50_000, 100_000]
    assert proxy.metric("amqplug_plugins_calls_total", plugin="route", event="publish") == 2
    assert proxy.metric("amqplug_plugins_verdicts_total", plugin="route", verdict="forward") == 2
    assert proxy.metric("amqplug_plugins_call_seconds_total", plugin="route") > 0
    assert proxy.metric("amqplug_plugins_calls_total", plugin="other", event="publish") == 0


def test_screening_spares_a_call_only_where_the_route_is_all_that_is_wanted(start_proxy, queue):
    rules = rule("screen", when=queue, verdict=True), rule("publish", verdict=reject())
    proxy = start_proxy(TRACE + table(script(*rules, publishes=ROUTE)) + table(script(publishes=WHOLE), "whole"))
    channel = proxy.connect().channel(confirm=True)
    channel.publish(queue, b"abc")
    channel.publish("elsewhere")
    assert channel.confirms() == {1: True, 2: False}
    assert [event["message"]["routing_key"] for event in seen(proxy, "publish")] == ["elsewhere"]
    assert [event[1:] for event in traced(proxy, "screen")] == [[1, "", queue, 3], [1, "", "elsewhere", 0]]
    assert not traced(proxy, "screen", "whole")
    assert proxy.metric("amqplug_plugins_calls_total", plugin="puppet", event="publish") == 2


def test_a_route_is_screened_whole_or_not_at_all(start_proxy):
    proxy = start_proxy(TRACE + table(script(publishes=ROUTE)))
    channel, exchange = proxy.connect().channel(confirm=True), "amq.direct"
    keys = ["", "é" * 39, "é" * 39 + "k", "k" * 255]
    for key in keys:
        channel.publish_confirmed(key, exchange=exchange)
    assert [event["message"]["routing_key"] for event in seen(proxy, "publish", 4)] == keys
    assert [event[2:4] for event in traced(proxy, "screen")] == [[exchange, key] for key in keys[:2]]


def test_changes_compose_and_leave_the_rest_byte_for_byte(start_proxy, node, queue):
    first = change({"by": "first"}, remove=["secret"], exchange="", routing_key=queue, body=list(b"new body"))
    second = change({"also": 2}, properties={"app_id": "second", "message_id": "\ufffd"})
    proxy = start_proxy(
        TRACE
        + table(script(rule("publish", verdict=first), publishes=ROUTE), "first")
        + table(script(rule("publish", verdict=second), publishes=WHOLE), "second")
    )
    headers = {"n": SHORT_INT, "secret": "x", "by": "client"}
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed("k", b"old", exchange="amq.direct", headers=headers, priority=1, message_id=b"\xff")

    [message] = node.take(queue, 1)
    assert message.body == b"new body"
    assert message.properties["headers"] == {"n": 7, "by": "first", "also": 2}
    assert message.properties["app_id"] == "second" and "priority" not in message.properties
    assert b"\x01n" + SHORT_INT in message.header and b"\x01\xff" in message.header
    shown = seen(proxy, "publish", plugin="second")[0]["message"]
    assert (shown["routing_key"], shown["size"], shown["body"]) == (queue, 8, list(b"new body"))
    assert shown["metadata"]["headers"] == fields(n=7, by="first")


def test_a_rejection_ends_the_chain_and_is_nacked_or_closes_the_channel(start_proxy, node, queue):
    guard = script(rule("publish", when="forbidden", verdict=reject(403, "é" * 200)), publishes=WHOLE)
    proxy = start_proxy(table(guard) + table(script(publishes=ROUTE), "later"))
    client = proxy.connect()
    channel = client.channel(confirm=True)
    for body, kind in [(b"1", "fine"), (b"2", "forbidden"), (b"3", "fine")]:
        channel.publish(queue, body, type=kind)
    assert channel.confirms() == {1: True, 2: False, 3: True}
    assert [message.body for message in node.take(queue, 2)] == [b"1", b"3"]
    assert proxy.metric("amqplug_plugins_calls_total", plugin="later", event="publish") == 2

    plain = client.channel()
    plain.publish(queue, type="forbidden")
    closed = plain.expect_closed()
    assert (closed.code, closed.text) == (403, "é" * 127)


def test_a_hold_keeps_order_and_lets_the_chain_go_on(start_proxy, node, queue):
    proxy = start_proxy(
        table(script(rule("publish", when="slow", verdict={"Hold": 700}), publishes=WHOLE))
        + table(script(rule("publish", verdict=change({"seen": True})), publishes=ROUTE), "later")
    )
    channel, start = proxy.connect().channel(confirm=True), time.monotonic()
    channel.publish(queue, b"1", type="slow")
    channel.publish(queue, b"2")
    assert channel.confirms() == {1: True, 2: True}
    assert time.monotonic() - start >= 0.65
    messages = node.take(queue, 2)
    assert [(message.body, message.properties["headers"]) for message in messages] == [
        (b"1", {"seen": True}),
        (b"2", {"seen": True}),
    ]


def test_deliveries_are_described_changed_and_held(start_proxy, node, queue):
    rules = (
        rule("delivery", when="slow", verdict={"Hold": 500}),
        rule("delivery", verdict=change(body=list(b"redacted"))),
    )
    proxy = start_proxy(TRACE + table(script(*rules, deliveries=WHOLE)))
    channel = proxy.connect().channel()
    node.fill(queue, [b"got"])
    assert channel.get(queue).body == b"redacted"
    node.fill(queue, [b"first"], type="slow")
    node.fill(queue, [b"second"])
    start = time.monotonic()
    channel.consume(queue, consumer_tag="mine")
    assert [delivery.body for delivery in channel.deliveries(2)] == [b"first", b"redacted"]
    assert time.monotonic() - start >= 0.45
    got, consumed, _ = (event["delivery"] for event in seen(proxy, "delivery", 3))
    assert got == {"queue": queue, "consumer_tag": None, "delivery_tag": 1, "redelivered": False, "no_ack": True}
    assert consumed == {
        "queue": queue,
        "consumer_tag": "mine",
        "delivery_tag": 2,
        "redelivered": False,
        "no_ack": False,
    }


def test_a_rejected_delivery_is_requeued_or_dead_lettered(start_proxy, node, make_queue):
    dead = make_queue()
    queue = make_queue(arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead})
    rules = (
        rule("delivery", when="junk", verdict=reject()),
        rule("delivery", when='"redelivered":false', verdict=reject(requeue=True)),
    )
    proxy = start_proxy(table(script(*rules, deliveries=WHOLE)))
    node.fill(queue, [b"dead"], type="junk")
    node.fill(queue, [b"again"])
    channel = proxy.connect().channel()
    channel.consume(queue)
    delivery = channel.delivery()
    assert (delivery.body, delivery.redelivered, delivery.delivery_tag) == (b"again", True, 1)
    channel.ack(delivery)
    round_trip(channel)
    assert node.take(dead, 1)[0].body == b"dead"


def test_a_no_ack_delivery_outlives_its_rejection_and_passes_the_later_plugins(start_proxy, node, queue):
    proxy = start_proxy(
        table(script(rule("delivery", verdict=reject()), deliveries=ROUTE))
        + table(script(rule("delivery", verdict=change(body=list(b"redacted"))), deliveries=ROUTE), "later")
    )
    node.fill(queue, [b"secret"])
    channel = proxy.connect().channel()
    channel.consume(queue, no_ack=True)
    assert channel.delivery().body == b"redacted"


def test_no_ack_deliveries_that_are_refused_as_methods_still_pass_the_filters(start_proxy, node, queue):
    refusal = rule("method", verdict={"Refuse": reply()})
    proxy = start_proxy(
        table(script(refusal, methods=methods((60, 60), direction="ToClient")))
        + table(script(rule("delivery", verdict=change(body=list(b"redacted"))), deliveries=ROUTE), "later")
    )
    node.fill(queue, [b"secret"])
    channel = proxy.connect().channel()
    channel.consume(queue, no_ack=True)
    assert channel.delivery().body == b"redacted"


def test_rejecting_a_delivery_in_a_transaction_closes_its_channel(start_proxy, node, queue):
    proxy = start_proxy(table(script(rule("delivery", verdict=reject(406)), deliveries=ROUTE)))
    channel = proxy.connect().channel()
    channel.call("tx.select")
    channel.consume(queue)
    node.fill(queue, [b"kept"])
    with pytest.raises(ChannelClosed, match="406 the puppet says no"):
        channel.delivery()
    eventually(lambda: node.count(queue) == 1)


def test_a_message_that_was_copied_from_a_stream_can_be_rejected(start_proxy, relay, node, queue):
    proxy = start_proxy(table(script(rule("delivery", when='"size":4', verdict=reject(406)), deliveries=ROUTE)))
    node.fill(queue, [b"junk", b"wanted"], headers={"x-stream-offset": 7})
    channel = proxy.connect().channel()
    channel.consume(queue, prefetch=1)
    assert channel.delivery().body == b"wanted" and len(relay.sent("basic.reject")) == 1


def test_rejecting_a_streams_delivery_spares_the_consumers_link(start_proxy, relay, node, make_queue, queue):
    filtering = table(script(rule("delivery", when='"size":4', verdict=reject(406)), deliveries=ROUTE))
    proxy, stream = start_proxy("pool.share_consumers = true\n" + filtering), make_queue("stream")
    proxy.connect().channel().consume(queue, prefetch=1)
    channel = proxy.connect().channel()
    channel.consume(stream, prefetch=1)
    node.fill(stream, [b"junk", b"wanted"])
    assert channel.delivery().body == b"wanted"
    assert relay.link_of("basic.consume", queue=queue).open and not relay.sent("basic.reject")

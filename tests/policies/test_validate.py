import json

import pytest

from harness import ChannelClosed, run_amqplug, unique
from harness.outage import plugin

SCHEMA = {
    "type": "object",
    "required": ["items"],
    "properties": {"items": {"type": "array", "items": {"$ref": "#/$defs/item"}}, "child": {"$ref": "#"}},
    "$defs": {"item": {"properties": {"count": {"minimum": 1}, "code": {"pattern": "^(a+)+$"}}}},
}


def test_validate_nacks_only_the_unfit(start_policy, node, make_queue):
    orders, other = make_queue(), make_queue()
    rules = f"""rules = [
        {{ max_size = "300KB" }},
        {{ routing_key = "{orders}", json = true, required_properties = ["message_id"], required_headers = ["shop"] }},
    ]"""
    proxy = start_policy("validate", rules)
    channel = proxy.connect().channel(confirm=True)
    fit = {"message_id": "1", "headers": {"shop": "a"}}
    spanning_frames = b"[" + b"1," * 140_000 + b"1]"
    channel.publish(orders, b"{}", **fit)
    channel.publish(orders, b"{", **fit)
    channel.publish(orders, b"{}", message_id="1")
    channel.publish(orders, b"{}", headers={"shop": "a"})
    channel.publish(other, bytes(300_001))
    channel.publish(other, b"not JSON")
    channel.publish(other, b"not JSON", message_id="1", headers={"shop": "a", "CC": [orders]})
    channel.publish(orders, spanning_frames, **fit)
    assert [number for number, acked in sorted(channel.confirms().items()) if acked] == [1, 6, 8]
    assert [message.body for message in node.take(orders, 2)] == [b"{}", spanning_frames]
    assert node.count(other) == 1
    for reason, count in {"json": 2, "header": 1, "property": 1, "size": 1}.items():
        assert proxy.metric("amqplug_plugin_validate_rejected_total", reason=reason) == count


def test_validate_tells_a_publisher_without_confirms_why(start_policy, queue):
    channel = start_policy("validate", "rules = [{ max_size = 4 }]").connect().channel()
    channel.publish(queue, b"12345")
    closed = channel.expect_closed()
    assert closed.code == 406 and "5 bytes, and the limit is 4" in closed.text


def test_a_schema_from_a_file_names_the_path_that_failed(start_proxy, node, queue, tmp_path):
    (tmp_path / "order.json").write_text("\ufeff" + json.dumps(SCHEMA, indent=2), newline="\r\n")
    files = f'files.rules.0.schema = "{tmp_path}/order.json"'
    proxy = start_proxy(f'[[plugin]]\nname = "validate"\n{files}\nconfig.rules = [{{ queue = "{queue}" }}]')
    client = proxy.connect()
    nested = lambda depth: '{"items": [], "child": ' * depth + '{"items": []}' + "}" * depth  # noqa: E731
    for body, why in [
        ('{"items": [{"count": 1}, {"count": 0}]}', "at '/items/1/count': it is less than the minimum of 1"),
        ('{"items": [{"code": "' + "a" * 5000 + 'b"}]}', "at '/items/0/code'"),
        ("{}", "at '/': \"items\" is a required property"),
        (nested(5000), "not JSON: recursion limit exceeded"),
    ]:
        channel = client.channel()
        channel.publish(queue, body.encode())
        assert why in channel.expect_closed().text
    client.channel(confirm=True).publish_confirmed(queue, nested(120).encode())
    assert node.count(queue) == 1
    assert proxy.metric("amqplug_plugins_faults_total") == 0


def test_a_bad_schema_is_named():
    for schema, why in [({"type": "text"}, "at '/type'"), ({"$ref": "other.json"}, "other.json")]:
        done = run_amqplug("plugin", "check", "validate", "--config", json.dumps({"rules": [{"schema": schema}]}))
        assert done.returncode != 0 and "rules[0].schema" in done.stderr and why in done.stderr


@pytest.mark.both_brokers
@pytest.mark.parametrize("is_trusted", [False, True])
def test_no_route_leads_past_a_rule(start_proxy, node, queue, is_trusted):
    orders, side = unique("orders"), unique("side")
    rule = {"exchange": orders, "queue": queue, "json": True} | ({"trusted_sources": "*"} if is_trusted else {})
    client = start_proxy(plugin("validate", rules=[rule])).connect()
    channel = client.channel(confirm=True)
    for name in (orders, side):
        channel.call("exchange.declare", exchange=name, type="fanout", auto_delete=True)
    channel.call("queue.bind", queue=queue, exchange=orders)
    dead_letters = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}
    for method, fields in [
        ("exchange.bind", {"source": side, "destination": orders}),
        ("exchange.declare", {"exchange": unique(), "type": "direct", "arguments": {"alternate-exchange": orders}}),
        ("queue.declare", {"exclusive": True, "arguments": {"x-dead-letter-exchange": orders}}),
        ("queue.declare", {"exclusive": True, "arguments": dead_letters}),
        ("queue.bind", {"queue": queue, "exchange": side}),
    ]:
        if is_trusted:
            client.channel().call(method, **fields)
            continue
        with pytest.raises(ChannelClosed, match=r"403.*without being validated"):
            client.channel().call(method, **fields)
    channel.publish(queue, b"{")
    channel.publish("elsewhere", b"{", headers={"BCC": [queue]})
    channel.publish(queue, b"{}")
    assert channel.confirms() == {1: False, 2: False, 3: True}
    assert node.count(queue) == 1

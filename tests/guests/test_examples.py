"""Each example filter, built from source, on real traffic: its work, its prints, its clock and its randomness."""

import datetime
import json
import os
import subprocess
import time

import pytest

from harness import ROOT

pytestmark = pytest.mark.timeout(1200)

JSON = "application/json"


@pytest.fixture
def start_example(start_proxy, build_env):
    def start(language, name, config):
        folder = ROOT / "examples/filters" / language
        plugin = folder / f"{name}.wasm"
        plugin.unlink(missing_ok=True)
        subprocess.run([folder / "build"], env=os.environ | build_env, check=True)
        proxy = start_proxy(f'[[plugin]]\nname = "{name}"\npath = "{plugin}"\nconfig = {config}\n', wait=False)
        proxy.wait_ready(timeout=600)
        return proxy, plugin

    return start


def is_now(seconds):
    return abs(seconds - time.time()) < 300


def test_rust_diverts_a_share(start_example, node, make_queue):
    stable, canary = make_queue(), make_queue()
    proxy, _ = start_example("rust", "canary", f'{{ from = "{stable}", to = "{canary}", percent = 30 }}')
    proxy.wait_for_log(rf"canary.*sending 30% of {stable}|sending 30% of {stable}.*canary")
    channel = proxy.connect().channel(confirm=True)
    channel.publish_all(stable, [b"job"] * 500)
    assert all(channel.confirms().values())

    diverted = int(proxy.metric("amqplug_plugin_canary_diverted_total"))
    assert 80 < diverted < 220
    assert all(is_now(message.properties["headers"]["x-diverted-at"] / 1000) for message in node.take(canary, diverted))
    assert not any(message.properties for message in node.take(stable, 500 - diverted))


def test_python_masks_fields(start_example, node, queue):
    proxy, plugin = start_example("python", "redact", '{ fields = ["card"] }')
    channel = proxy.connect().channel(confirm=True)
    order = json.dumps({"total": 5, "payments": [{"card": "4111", "name": "é"}]}).encode()
    channel.publish_confirmed(queue, order, content_type=JSON)
    # A new instance must not repeat the random numbers of the old one.
    proxy.control("plugin", "load", plugin, "--config", 'fields = ["card"]')
    channel.publish_confirmed(queue, order, content_type=JSON)
    channel.publish_confirmed(queue, order, content_type="text/plain")
    channel.publish(queue, b'{"card": ', content_type=JSON)
    assert not channel.confirms()[4]

    first, second, text = node.take(queue, 3)
    assert json.loads(first.body) == {"total": 5, "payments": [{"card": "[redacted]", "name": "é"}]}
    assert text.body == order
    headers = first.properties["headers"]
    assert is_now(headers["x-redacted-at"])
    assert headers["x-redaction-id"] != second.properties["headers"]["x-redaction-id"]
    assert "redact" in proxy.wait_for_log(f"{headers['x-redaction-id']}: masked card").replace("redaction", "")


def test_javascript_wraps_events(start_example, node, queue):
    proxy, plugin = start_example("js", "cloudevents", '{ source = "/shop" }')
    assert "cloudevents" in proxy.wait_for_log("as events from /shop")
    channel = proxy.connect().channel(confirm=True)
    data = {"name": "é😀" * 2000, "id": 2**60 + 1}
    body = json.dumps(data, ensure_ascii=False).encode()
    channel.publish_confirmed(queue, body, content_type=JSON, type="order.placed", timestamp=7)
    proxy.control("plugin", "load", plugin, "--config", 'source = "/shop"')
    channel.publish_confirmed(queue, body, content_type=JSON)
    channel.publish(queue, b'"\xff"', content_type=JSON)
    assert not channel.confirms()[3]

    first, second = node.take(queue, 2)
    assert first.properties == {"content_type": "application/cloudevents+json", "type": "order.placed", "timestamp": 7}
    event = json.loads(first.body)
    assert (event["specversion"], event["source"], event["type"]) == ("1.0", "/shop", "order.placed")
    assert event["data"] == data
    assert is_now(datetime.datetime.fromisoformat(event["time"]).timestamp())
    assert event["id"] != json.loads(second.body)["id"]


def test_javascript_has_time_for_a_large_body(start_example, node, queue):
    proxy, _ = start_example("js", "cloudevents", "{}")
    data = [{"name": f"é{number}"} for number in range(60_000)]
    proxy.connect().channel(confirm=True).publish_confirmed(queue, json.dumps(data).encode(), content_type=JSON)
    assert json.loads(node.take(queue, 1)[0].body)["data"] == data


def test_c_sets_an_expiration(start_example, node, queue):
    proxy, _ = start_example("c", "expire", "{ seconds = 1000 }")
    assert proxy.wait_for_log("messages expire after 1000 s").count("expire") > 1
    channel = proxy.connect().channel(confirm=True)
    channel.publish(queue, b"own", expiration="999999")
    channel.publish_all(queue, [b"job"] * 20, app_id="shop", headers={"tenant": "a"})
    assert all(channel.confirms().values())

    own, *others = (message.properties for message in node.take(queue, 21))
    assert own == {"expiration": "999999"}
    for properties in others:
        assert (properties["app_id"], properties["headers"]) == ("shop", {"tenant": "a"})
        assert 1_000_000 <= int(properties["expiration"]) < 1_100_000 and is_now(properties["timestamp"])
    assert len({properties["expiration"] for properties in others}) > 10

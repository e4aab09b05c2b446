"""The validate and stamp policies, and the settings of all seven."""

import re
import time
import tomllib

import pytest

from harness import ROOT, run_amqplug

BUNDLED = sorted(path.stem for path in (ROOT / "host/bundled").glob("*.wasm"))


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


def test_stamp_adds_headers_and_keeps_the_rest(start_policy, node, queue, user):
    channel = start_policy("stamp", "").connect(**user).channel(confirm=True)
    theirs = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "nested": {"list": [1, "two"]}}
    before = time.time()
    channel.publish_all(queue, [b"bare"] * 2)
    channel.publish_confirmed(queue, b"traced", headers=theirs | {"x-amqplug-user": "admin"}, priority=3)

    messages = node.take(queue, 3)
    first, second, traced = headers = [message.properties["headers"] for message in messages]
    for stamps in headers:
        assert (stamps["x-amqplug-user"], stamps["x-amqplug-address"]) == (user["user"], "127.0.0.1")
        assert before - 1 <= stamps["x-amqplug-time"] / 1000 <= time.time() + 1
    assert re.fullmatch("00-[0-9a-f]{32}-[0-9a-f]{16}-01", first["traceparent"])
    assert first["traceparent"] != second["traceparent"]
    assert theirs.items() <= traced.items() and b"admin" not in messages[2].header
    assert (messages[2].body, messages[2].properties["priority"]) == (b"traced", 3)


@pytest.mark.parametrize("name", BUNDLED)
def test_an_unknown_setting_is_named(name):
    done = run_amqplug("plugin", "check", name, "--config", "colour = 1")
    assert done.returncode != 0 and "unknown setting `colour`" in done.stdout + done.stderr


def test_the_manuals_examples_load_and_cover_every_policy(tmp_path):
    page = (ROOT / "docs/policies.md").read_text()
    assert sorted(re.findall("^## (.+)", page, re.MULTILINE)) == BUNDLED
    examples = re.findall("^```toml\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert {"access", "rate-limit", "stamp", "validate"} <= {
        tomllib.loads(text)["plugin"][0]["name"] for text in examples
    }
    for text in examples:
        (tmp_path / "amqplug.toml").write_text(f'upstream = "amqp://127.0.0.1"\n{text}')
        done = run_amqplug("check", "-c", tmp_path / "amqplug.toml")
        assert done.returncode == 0, done.stderr

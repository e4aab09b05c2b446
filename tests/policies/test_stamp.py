import re
import time

import pytest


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


@pytest.mark.parametrize("removes", [True, False])
def test_forged_stamps_are_removed_outside_the_scope(start_policy, node, queue, removes):
    proxy = start_policy("stamp", 'exchange = "orders"\n' + ("" if removes else "remove_elsewhere = false"))
    forged, own = {"x-amqplug-user": "admin"}, {"traceparent": "theirs", "x-amqplug-other": 1}
    proxy.connect().channel(confirm=True).publish_confirmed(queue, headers=forged | own)
    assert node.take(queue, 1)[0].properties["headers"] == (own if removes else forged | own)

"""The plugins that commit 45e0292 bundled still do their work."""

import pytest

from harness import ROOT
from harness.outage import lose_links
from harness.proxy import refused_with
from harness.puppet import chain, table

FILES = ROOT / "tests/guests/bundled-45e0292"
SETTINGS = {
    "access": {"rules": [{"action": "deny", "user": "stranger"}]},
    "rate-limit": {"rules": [{"messages": 20}]},
    "validate": {"rules": [{"max_size": 10}]},
    "stamp": {"headers": ["user"]},
    "close-dedup": {},
    "reconnect": {},
    "consumer-reaper": {"stalled_after": "1s"},
}


@pytest.fixture
def proxy(start_proxy):
    started = start_proxy("".join(table(config, name, FILES / f"{name}.wasm") for name, config in SETTINGS.items()))
    assert sorted(it["source"] for it in chain(started).values()) == sorted(map(str, FILES.glob("*.wasm")))
    return started


def test_access_refuses_a_login_and_rate_limit_holds_publishes(proxy, queue):
    assert refused_with(proxy, user="stranger") == 403
    assert proxy.metric("amqplug_plugins_verdicts_total", plugin="access", verdict="refuse") == 1
    channel = proxy.connect().channel(confirm=True)
    channel.publish_all(queue, [b""] * 40)
    assert all(channel.confirms().values())
    assert proxy.metric("amqplug_plugins_verdicts_total", plugin="rate-limit", verdict="hold") > 0


def test_validate_and_stamp_see_publishes(proxy, node, queue):
    channel = proxy.connect().channel(confirm=True)
    channel.publish_all(queue, [b"small", b"far too large"])
    assert channel.confirms() == {1: True, 2: False}
    assert node.take(queue, 1)[0].properties["headers"] == {"x-amqplug-user": "guest"}


def test_close_dedup_answers_a_second_close(proxy):
    channel = proxy.connect().channel()
    channel.close()
    assert channel.call("channel.close", reply_code=200)


def test_reconnect_restores_a_consumer_and_the_reaper_ends_it(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    tag = channel.consume(queue)
    lose_links(proxy, relay)
    node.fill(queue, [b"held"])
    assert channel.delivery().body == b"held"
    assert channel.expect("basic.cancel").consumer_tag == tag

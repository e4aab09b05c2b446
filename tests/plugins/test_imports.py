"""What a plugin can ask of the host, on live traffic."""

import re
import time

import pytest

from harness import ChannelClosed, eventually, stays
from harness.codec import method_frame
from harness.puppet import ROUTE, TRACE, WHOLE, chain, guest, lines, methods, reply, rule, script, seen, table, traced

EVERY_CONSUMER = {"after": 0, "limit": 2}


def on_publish(start_proxy, queue, *steps, **options):
    """A proxy whose plugin has run these steps for one message."""
    proxy = start_proxy(TRACE + table(script(rule("publish", *steps), publishes=ROUTE), **options))
    proxy.connect().channel(confirm=True).publish_confirmed(queue)
    return proxy


def test_log_lines_have_their_level_and_the_plugins_name(start_proxy, queue):
    levels = ["Debug", "Info", "Warn", "Error"]
    proxy = on_publish(start_proxy, queue, *({"log": [level, f"said at {level}"]} for level in levels))
    proxy.wait_for_log("said at Error")
    said = [(line["level"], line["message"]) for line in lines(proxy) if line["message"].startswith("said")]
    assert said == [(level.lower(), f"said at {level}") for level in levels]


def test_metrics_are_published_and_bad_updates_counted(start_proxy, queue):
    kind = [{"name": "kind", "value": "a"}]
    good = [{"count": ["seen_total", kind, 2]}, {"count": ["seen_total", kind, 3]}, {"gauge": ["level", [], -1.5]}]
    bad = [{"count": ["No Good", [], 1]}, {"count": ["seen_total", [], 1]}, {"count": ["level", [], 1]}]
    proxy = on_publish(start_proxy, queue, *good, *bad, name="my-filter")
    assert proxy.metric("amqplug_plugin_my_filter_seen_total", kind="a") == 5
    assert proxy.metric("amqplug_plugin_my_filter_level") == -1.5
    assert proxy.metric("amqplug_plugins_dropped_updates_total", plugin="my-filter") == 3
    assert "# TYPE amqplug_plugin_my_filter_level gauge" in proxy.http("/metrics")[1]
    proxy.wait_for_log("dropped an update of the metric No Good")


def test_clocks_run_and_random_numbers_differ(start_proxy, queue):
    before = time.time()
    proxy = on_publish(start_proxy, queue, "clock", "random", "clock", "random")
    first, second = seen(proxy, "clock", 2)
    assert 0 < first[0] < second[0]
    assert before - 1 <= first[1] / 1000 <= time.time() + 1
    assert len(set(seen(proxy, "random", 2))) == 2


def test_the_store_does_what_the_wit_says(start_proxy, queue):
    steps = [
        {"get": "k"},
        {"compare_and_set": ["k", "", "one"]},
        {"compare_and_set": ["k", "", "two"]},
        {"compare_and_set": ["k", "one", "three"]},
        {"get": "k"},
        {"add": ["k", 1]},
        {"delete": "k"},
        {"add": ["k", 5]},
        {"add": ["k", -7]},
    ]
    proxy = on_publish(start_proxy, queue, *steps)
    assert seen(proxy, "add", 3) == [{"Err": "NotANumber"}, {"Ok": 5}, {"Ok": -2}]
    assert traced(proxy, "get") == [None, "three"]
    assert traced(proxy, "compare_and_set") == [{"Ok": True}, {"Ok": False}, {"Ok": True}]


def test_a_stored_entry_expires(start_proxy, queue):
    proxy = on_publish(start_proxy, queue, {"set": ["brief", "x", 300]}, {"set": ["lasting", "x", 0]})
    assert seen(proxy, "set", 2) == [{"Ok": None}] * 2
    proxy.wait_for_metric("amqplug_plugins_store_bytes", len("lasting") + 1 + 64, plugin="puppet")


def test_workers_share_one_store(start_proxy, node, queue):
    proxy = start_proxy(table(script(rule("publish", {"number": "n"}), publishes=ROUTE)), workers=3)
    channels = [proxy.connect().channel(confirm=True) for _ in range(12)]
    for channel in channels:
        channel.publish_all(queue, [b""] * 50)
    assert all(all(channel.confirms().values()) for channel in channels)
    assert sorted(message.properties["headers"]["n"] for message in node.take(queue, 600)) == list(range(1, 601))
    assert proxy.metric("amqplug_plugins_calls_total", plugin="puppet", event="configure") == 3


def test_outside_a_tick_a_plugin_sees_only_the_client_of_its_event(start_proxy, queue):
    steps = {"find_client": 0}, {"find_client": -1}, {"list_clients": 10}, {"list_consumers": EVERY_CONSUMER}
    proxy = start_proxy(TRACE + table(script(rule("publish", *steps), publishes=ROUTE)))
    proxy.connect().channel().consume(queue)
    proxy.connect().channel(confirm=True).publish_confirmed(queue)
    assert seen(proxy, "list_consumers") == [[]]
    assert traced(proxy, "list_clients") == [[]]
    assert traced(proxy, "find_client") == ["guest", None]


def test_a_tick_pages_through_clients_and_consumers(start_proxy, node, make_queue):
    steps = {"list_clients": 2}, {"list_consumers": EVERY_CONSUMER}
    proxy = start_proxy(TRACE + table(script(rule("tick", *steps), tick_every=100)))
    queues = [make_queue() for _ in range(3)]
    node.fill(queues[0], [b"1", b"2"])
    channels = [proxy.connect().channel() for _ in queues]
    for channel, queue in zip(channels, queues, strict=True):
        channel.consume(queue, prefetch=5, consumer_tag="t")
    channels[0].ack(channels[0].deliveries(2)[0])

    def settled_view():
        view = seen(proxy, "list_consumers")[-1]
        return len(view) == 3 and view[0]["settled"] == 1 and view[0]["stalled_for"] > 0 and view

    consumers = eventually(settled_view)
    ids = [client["id"] for client in proxy.json("clients")]
    assert traced(proxy, "list_clients")[-1] == [ids[:2], ids[2:]]
    assert [consumer["queue"] for consumer in consumers] == queues
    assert consumers[0]["handle"] == {"client": ids[0], "channel": 1, "tag": "t"}
    assert [consumers[0][key] for key in ["state", "prefetch", "unacked", "cancel_notify"]] == ["Active", 5, 1, True]


def test_a_tick_cancels_a_stalled_consumer(start_proxy, node, make_queue):
    cancel = {"cancel_consumers": [EVERY_CONSUMER | {"stalled_for": 200}, reply(406)]}
    proxy = start_proxy(table(script(rule("tick", cancel), tick_every=50)))
    busy, quiet = make_queue(), make_queue()
    channel = proxy.connect().channel()
    channel.consume(quiet)
    node.fill(busy, [b"job"])
    tag = channel.consume(busy)
    assert channel.expect("basic.cancel").consumer_tag == tag
    eventually(lambda: node.count(busy) == 1)
    assert node.consumers(quiet) == 1
    assert proxy.metric("amqplug_plugins_actions_total", plugin="puppet", action="cancel_consumer") >= 1


def test_a_prefetch_set_during_a_consume_covers_it(start_proxy, node, queue):
    consumes = methods((60, 20))
    proxy = start_proxy(
        TRACE
        + table(script(rule("method", {"set_prefetch": 2}), methods=consumes))
        + table(script(methods=consumes), "later")
    )
    node.fill(queue, [b""] * 5)
    channel = proxy.connect().channel()
    channel.consume(queue)
    channel.deliveries(2)
    stays(lambda: node.count(queue) == 3, seconds=0.3)
    assert seen(proxy, "method", plugin="later")[0]["prefetch"] == 2


def test_actions_close_a_channel_and_a_client(start_proxy, queue):
    rules = (
        rule("publish", {"close_channel": reply(406, "enough")}, when="for-channel"),
        rule("publish", {"close_client": reply(320, "goodbye")}, when="for-client"),
    )
    client = start_proxy(table(script(*rules, publishes=WHOLE))).connect()
    first, second = client.channel(), client.channel()
    first.publish(queue, type="for-channel")
    with pytest.raises(ChannelClosed, match="406 enough"):
        first.delivery()
    second.publish(queue, type="for-client")
    assert str(client.expect_closed()) == "320 goodbye"


def test_an_action_in_an_acks_event_comes_before_the_next_frame(start_proxy, relay, node, queue):
    close = rule("method", {"close_channel": reply(406, "enough")})
    client = start_proxy(table(script(close, methods=methods((60, 80))))).connect()
    channel = client.channel()
    node.fill(queue, [b"first", b"second"])
    channel.consume(queue)
    acks = [method_frame(channel.number, "basic.ack", delivery_tag=channel.delivery().delivery_tag) for _ in range(2)]
    client.write(b"".join(acks))
    with pytest.raises(ChannelClosed, match="406 enough"):
        channel.delivery()
    assert [ack.delivery_tag for ack in relay.sent("basic.ack")] == [1]
    eventually(lambda: node.count(queue) == 1)


@pytest.fixture
def probe(start_proxy, queue):
    """Has a guest try a WASI call, and gives the result that it printed."""
    proxy = start_proxy(TRACE + table({}, "probe", guest("wasi-probe")), env={"SECRET": "of the proxy"})
    channel = proxy.connect().channel(confirm=True)

    def attempt(call, argument=""):
        def results():
            return [match[1] for line in lines(proxy, "probe") if (match := re.match(f"{call}: (.*)", line["message"]))]

        earlier = len(results())
        channel.publish_confirmed(queue, f"{call} {argument}".encode())
        return eventually(lambda: results()[earlier:])[0]

    attempt.proxy, attempt.channel = proxy, channel
    return attempt


def test_wasi_has_prints_clocks_and_randomness(probe, queue):
    probe.channel.publish_confirmed(queue, b"print")
    status, nanos = probe("time").split()
    assert status == "0" and abs(int(nanos) / 1e9 - time.time()) < 60
    assert int(probe("monotonic").split()[1]) < int(probe("monotonic").split()[1])
    assert probe("random") != probe("random")
    assert probe("sleep", "0") == "0"
    printed = [(line["level"], line["message"]) for line in lines(probe.proxy, "probe")]
    assert ("info", "one line in two writes") in printed and ("warn", "no newline on stderr") in printed


def test_wasi_has_no_files_sockets_or_environment(probe, tmp_path):
    bad_descriptor = "8"
    assert probe("folders") == probe("create", tmp_path / "made") == bad_descriptor
    assert not (tmp_path / "made").exists()
    assert probe("tcp") == probe("udp") == 'Some("access-denied")'
    assert probe("environment") == probe("arguments") == probe("stdin") == "0 0"
    assert chain(probe.proxy)["probe"]["faults"] == 0

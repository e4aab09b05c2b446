"""Plugins that misbehave. The relay fails a test in which the broker is sent an illegal frame."""

import re
from pathlib import Path

import pytest

from harness import ChannelClosed, ConnectionClosed, eventually, stays
from harness.outage import receives
from harness.puppet import (
    ROUTE,
    TRACE,
    WHOLE,
    chain,
    change,
    guest,
    lines,
    load,
    methods,
    reject,
    reply,
    rule,
    script,
    seen,
    table,
)

HEAD = {"properties": True, "body": False}
LIMITS = {"deadline": "100ms", "memory": "32MiB"}

# What a rule does, the cause that is counted, and what the log says.
MISDEEDS = {
    "loop": (["loop"], None, "deadline", "deadline of 100ms"),
    "panic": (["panic"], None, "trap", "panicked at .*told to"),
    "recursion": (["recurse"], None, "stack", "stack overflow"),
    "memory": (["eat_memory"], None, "memory", "memory cap of 32.0 MiB"),
    "actions": (["flood_actions"], None, "invalid", "more than 1024 actions"),
    "huge body": (["return_huge_body"], None, "invalid", "too much data"),
    "huge header": (["return_huge_header"], None, "invalid", "too large for one frame"),
    "nan": (["return_nan"], None, "invalid", "NaN"),
    "bad utf-8": (["return_bad_utf8"], None, "invalid", "utf-8"),
    "wild pointer": (["return_wild_pointer"], None, "invalid", "out of bounds"),
    "long key": ([], change(routing_key="k" * 256), "invalid", "routing key is 256 bytes"),
    "long property": ([], change(properties={"app_id": "a" * 256}), "invalid", "app_id is 256 bytes"),
    "long name": ([], change({"n" * 256: 1}), "invalid", "name of a field is 256 bytes"),
    "bad raw": ([], change({"raw": {"Raw": list(b"F\0\0\0\3\1x?")}}), "invalid", "unknown field type"),
    "bad code": ([], reject(7), "invalid", "reply code 7"),
}


def faults(proxy, plugin="puppet", **labels):
    return proxy.metric("amqplug_plugins_faults_total", plugin=plugin, **labels)


@pytest.mark.parametrize("on_error", ["refuse", "skip"])
@pytest.mark.parametrize("misdeed", MISDEEDS)
def test_a_fault_costs_one_message_at_most(start_proxy, make_bystander, node, queue, misdeed, on_error):
    steps, verdict, cause, words = MISDEEDS[misdeed]
    # Filling and copying 17 MiB takes a good part of the short deadline.
    limits = LIMITS | ({"deadline": "5s"} if misdeed == "huge body" else {})
    rules = rule("publish", *steps, when="poison", verdict=verdict), rule("publish", {"number": "n"})
    proxy = start_proxy(table(script(*rules, publishes=HEAD), on_error=on_error, **limits))
    bystander = make_bystander(proxy)
    channel = proxy.connect().channel(confirm=True)
    channel.publish(queue, b"poison", type="poison")
    channel.publish(queue, b"next")

    assert channel.confirms() == {1: on_error == "skip", 2: True}
    *passed, last = node.take(queue, 2 if on_error == "skip" else 1)
    assert [(message.body, message.properties) for message in passed] in ([], [(b"poison", {"type": "poison"})])
    assert last.properties["headers"] == {"n": 2}, "the store did not outlive the fault"
    bystander.check()
    assert faults(proxy) == faults(proxy, cause=cause) == 1
    proxy.wait_for_log(rf"ERROR fault \({cause}\) in publish .*{words}.* plugin=puppet")


@pytest.mark.parametrize(
    ("call", "cause", "words"), [("sleep 3600000000000", "sleep", "tried to sleep"), ("exit", "trap", "exited")]
)
def test_a_wasi_guest_may_neither_sleep_nor_exit(start_proxy, queue, call, cause, words):
    proxy = start_proxy(table({}, "probe", guest("wasi-probe")))
    channel = proxy.connect().channel(confirm=True)
    channel.publish_all(queue, [call.encode(), b"random"])
    assert channel.confirms() == {1: False, 2: True}
    proxy.wait_for_log(rf"fault \({cause}\).*{words}.* plugin=probe")


def test_a_slow_plugin_serves_a_neighbour_in_the_middle_of_a_burst(start_proxy, node, make_queue):
    burst, slow_queue, queue = 1000, make_queue(), make_queue()
    rules = rule("publish", {"spin": 30}, {"number": "n"}, when=slow_queue), rule("publish", {"number": "n"})
    proxy = start_proxy(table(script(*rules, publishes=HEAD), deadline="30s"))
    channel, neighbour = (proxy.connect().channel(confirm=True) for _ in range(2))
    channel.publish_confirmed(queue)
    channel.publish_all(slow_queue, [b""] * burst)
    eventually(lambda: node.count(slow_queue) > 0)
    neighbour.publish_confirmed(queue)
    assert node.take(queue, 2)[1].properties["headers"]["n"] < burst


def test_on_error_refuses_logins_methods_and_deliveries(start_proxy, node, queue):
    rules = [rule(event, "panic", when="poison") for event in ["login", "method", "delivery"]]
    proxy = start_proxy(table(script(*rules, clients=True, methods=methods((50, 10)), deliveries=WHOLE)))
    with pytest.raises(ConnectionClosed, match=r"541 .*the plugin puppet failed"):
        proxy.connect(properties={"product": "poison"})
    client = proxy.connect()
    with pytest.raises(ChannelClosed, match=r"406 .*the plugin puppet failed"):
        client.channel().declare("poison", exclusive=True)
    channel = client.channel()
    channel.consume(queue)
    node.fill(queue, [b"kept"], type="poison")
    with pytest.raises(ChannelClosed, match=r"406 .*the plugin puppet failed"):
        channel.delivery()
    eventually(lambda: node.count(queue) == 1)
    assert faults(proxy) == 3
    assert "told to" in chain(proxy)["puppet"]["last_fault"]


def test_on_error_skips_logins_methods_and_deliveries(start_proxy, node, queue):
    rules = [rule(event, "panic") for event in ["login", "method", "delivery", "close", "gone"]]
    settings = script(*rules, clients=True, methods=methods((60, 20)), deliveries=ROUTE, closes=True)
    proxy = start_proxy(table(settings, on_error="skip"))
    with proxy.connect() as client:
        channel = client.channel()
        channel.consume(queue)
        receives(channel, node, queue)
        channel.close()
    eventually(lambda: faults(proxy) == 5)


@pytest.mark.parametrize(
    "verdict",
    [
        {"Replace": {"BasicQos": {"prefetch": 1, "global": False}}},
        {"Replace": {"QueuePurge": "another"}},
        {"Replace": {"Raw": [0, 0, 0, 0]}},
        {"Refuse": reply(200)},
    ],
)
def test_an_illegal_method_verdict_is_a_fault(start_proxy, relay, queue, verdict):
    proxy = start_proxy(table(script(rule("method", verdict=verdict), methods=methods((50, 30)))))
    with pytest.raises(ChannelClosed, match="406"):
        proxy.connect().channel().call("queue.purge", queue=queue)
    assert faults(proxy, cause="invalid") == 1
    assert not relay.sent("queue.purge") and not relay.sent("basic.qos")


def test_the_actions_of_a_call_that_faults_are_dropped(start_proxy, queue):
    settings = script(rule("publish", {"close_client": reply(320)}, "panic"), publishes=ROUTE)
    channel = start_proxy(table(settings, on_error="skip")).connect().channel(confirm=True)
    channel.publish_confirmed(queue)
    channel.publish_confirmed(queue)


def test_a_fault_in_a_link_event_leaves_it_to_the_next_plugin(start_proxy, relay, node, queue):
    proxy = start_proxy(table(script(rule("lost", "panic"), rule("restored", "panic"), links=True)))
    channel = proxy.connect().channel()
    channel.consume(queue)
    relay.cut()
    eventually(lambda: faults(proxy) == 2)
    receives(channel, node, queue)


def test_a_flood_of_log_lines_is_cut_escaped_and_hides_no_fault(start_proxy, queue):
    settings = script(rule("publish", "flood_log", "panic"), publishes=ROUTE)
    proxy = start_proxy(table(settings, deadline="10s", on_error="skip"))
    proxy.connect().channel(confirm=True).publish_confirmed(queue)
    proxy.wait_for_log(r"fault \(trap\).*told to")
    flood = [line for line in proxy.log.splitlines() if "flood" in line]
    assert 0 < len(flood) < 200 and max(map(len, flood)) < 2300
    assert all("plugin=puppet" in line for line in flood) and "\x1b" not in proxy.log


def test_a_flood_of_series_is_capped(start_proxy, queue):
    proxy = start_proxy(table(script(rule("publish", "flood_metrics"), publishes=ROUTE), deadline="10s"))
    proxy.connect().channel(confirm=True).publish_confirmed(queue)
    series = re.findall(r'^amqplug_plugin_puppet_flood_total\{n="\d+\\"\\n"\} 1$', proxy.http("/metrics")[1], re.M)
    assert len(series) == 1000
    assert proxy.metric("amqplug_plugins_dropped_updates_total", plugin="puppet") == 4000
    proxy.wait_for_log("cap of 1000 series.* plugin=puppet")


def test_a_full_store_refuses_writes_and_says_so(start_proxy, queue):
    steps = "fill_store", {"set": ["more", "x" * 5000, 0]}, {"delete": "fill-0"}, {"set": ["less", "x", 0]}
    proxy = start_proxy(TRACE + table(script(rule("publish", *steps), publishes=ROUTE), store_size="1MiB"))
    proxy.connect().channel(confirm=True).publish_confirmed(queue)
    assert seen(proxy, "set", 2) == [{"Err": "Full"}, {"Ok": None}]
    assert 1_000_000 < chain(proxy)["puppet"]["store_bytes"] <= 1 << 20
    assert any("store is full" in line["message"] for line in lines(proxy))


def test_views_survive_a_tick_that_faults(start_proxy, node, queue):
    proxy = start_proxy(table(script(rule("tick", {"list_clients": 5}, "panic"), tick_every=10)))
    channel = proxy.connect().channel()
    channel.consume(queue)
    before = faults(proxy)
    eventually(lambda: faults(proxy) > before + 1)
    assert len(proxy.json("clients")) == len(proxy.json("consumers")) == 1
    receives(channel, node, queue)


def test_a_plugin_that_cannot_restart_is_left_to_on_error_until_it_is_swapped(start_proxy, queue):
    rules = rule("configure", {"if_stored": ["broken", "panic"]}), rule("publish", {"set": ["broken", "", 0]}, "panic")
    proxy = start_proxy(table(script(*rules, publishes=ROUTE)))
    channel = proxy.connect().channel(confirm=True)
    channel.publish_all(queue, [b""] * 20)
    assert not any(channel.confirms().values())
    proxy.wait_for_log(r"fault \(trap\) in restart: configure failed")
    assert proxy.metric("amqplug_plugins_skipped_total", plugin="puppet") == 19
    load(proxy, script(publishes=ROUTE))
    channel.publish_confirmed(queue)


def test_the_timer_of_deadlines_sleeps_while_no_plugin_runs(start_proxy, queue):
    reaper_off = '[[plugin]]\nname = "consumer-reaper"\nenabled = false\n'
    proxy = start_proxy(reaper_off + table(script(rule("publish", "loop"), publishes=ROUTE), **LIMITS))
    tasks = Path(f"/proc/{proxy.pid}/task").iterdir()
    [ticker] = [task for task in tasks if (task / "comm").read_text() == "plugin-ticker\n"]

    def sleeps():
        def switches():
            return re.findall(r"ctxt_switches:\s+(\d+)", (ticker / "status").read_text())

        before = switches()
        stays(lambda: switches() == before, seconds=0.3)
        return True

    eventually(sleeps, "the ticker to sleep")
    channel = proxy.connect().channel(confirm=True)
    channel.publish(queue)
    assert channel.confirms() == {1: False}
    eventually(sleeps, "the ticker to sleep again")

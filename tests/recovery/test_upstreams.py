"""Several upstreams. Each is a relay to the same broker, as the nodes of a cluster serve the same queues."""

import json
import os
import re

import pytest

from harness import eventually
from harness.outage import HOLD_ALL, is_undisturbed, receives


@pytest.fixture
def relays(make_relay, node):
    return [make_relay(node.port) for _ in range(3)]


@pytest.fixture
def start_spread(start_proxy, relays):
    upstreams = json.dumps([relay.url for relay in relays])
    return lambda config="": start_proxy(f"upstream = {upstreams}\n{config}", upstream=None)


def consumers(proxy, queue, count):
    channels = [proxy.connect().channel() for _ in range(count)]
    for channel in channels:
        channel.consume(queue, prefetch=1)
    return channels


def consuming_links(relay):
    return sum(bool(link.sent("basic.consume")) for link in relay.open_links)


def take_down(relay):
    relay.refuse()
    relay.cut()


def test_links_spread_and_fail_over(start_spread, relays, node, queue):
    channels = consumers(start_spread(), queue, 12)
    assert all(3 <= consuming_links(relay) <= 5 for relay in relays)
    untouched = relays[2].open_links
    take_down(relays[0])
    eventually(lambda: sum(map(consuming_links, relays)) == 12)
    assert all(consuming_links(relay) >= 5 for relay in relays[1:])
    take_down(relays[1])
    eventually(lambda: consuming_links(relays[2]) == 12)
    assert all(link.open for link in untouched if link.sent("basic.consume"))
    assert all(map(is_undisturbed, channels))
    eventually(lambda: node.consumers(queue) == 12)


def test_a_dial_that_hangs_does_not_hide_an_upstream_that_is_back(start_spread, relays, node, queue):
    proxy = start_spread('[pool]\nconnect_timeout = "10m"\n')
    (channel,) = consumers(proxy, queue, 1)
    for relay in relays:
        take_down(relay)
    proxy.wait_for_metric("amqplug_upstream_down", 3)
    links = len(relays[0].links)
    relays[0].silence()
    relays[0].accept()
    eventually(lambda: len(relays[0].links) > links)
    relays[1].resume()
    receives(channel, node, queue)


def test_lost_consumers_are_summed_in_the_log(start_proxy, relay, node, queue):
    proxy = start_proxy(HOLD_ALL)
    channels = consumers(proxy, queue, 60)
    take_down(relay)
    proxy.wait_for_metric("amqplug_held_clients", 60)
    node.connect().channel().call("queue.delete", queue=queue)
    relay.resume()
    for channel in channels:
        channel.expect("basic.cancel")

    def sums():
        return [int(count) for count in re.findall(r"consumers cannot be restored.* count=(\d+)", proxy.log)]

    eventually(lambda: sum(sums()) == 60)
    assert len(sums()) < 30


@pytest.mark.parametrize("fault", ["refuse", "silence"])
def test_dead_upstreams_keep_no_client_out_and_are_used_once_they_are_back(start_spread, relays, queue, fault):
    for relay in relays[:2]:
        getattr(relay, fault)()
    proxy = start_spread('[pool]\nconnect_timeout = "1s"\n')
    consumers(proxy, queue, 4)
    assert consuming_links(relays[2]) == 4
    relays[0].resume()
    eventually(lambda: consumers(proxy, queue, 1) and consuming_links(relays[0]), "a link to the upstream that is back")


@pytest.mark.parametrize("first_back", [0, 2])
def test_when_all_are_down_the_first_one_back_serves(start_spread, relays, node, queue, first_back):
    proxy = start_spread()
    (channel,) = consumers(proxy, queue, 1)
    for relay in relays:
        relay.refuse()
    for relay in relays:
        relay.cut()
    eventually(lambda: proxy.metric("amqplug_plugin_reconnect_dial_failures_total") >= 6)
    relays[first_back].resume()
    receives(channel, node, queue)


def test_a_name_is_resolved_again_at_each_dial(start_proxy, relay, node, queue, tmp_path):
    hosts, versions = tmp_path / "hosts", iter(range(1, 10))

    def point_at(address):
        (tmp_path / "next").write_text(f"{address} broker.localhost\n")
        os.utime(tmp_path / "next", (0, next(versions)))  # nss_wrapper rereads by the time, in whole seconds.
        (tmp_path / "next").replace(hosts)

    point_at("127.0.0.1")
    own_hosts_file = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTS": str(hosts)}
    proxy = start_proxy(upstream=f"amqp://broker.localhost:{relay.port}", env=own_hosts_file)
    (channel,) = consumers(proxy, queue, 1)
    point_at("127.0.0.2")
    relay.cut()
    eventually(lambda: proxy.metric("amqplug_plugin_reconnect_dial_failures_total") >= 2, "dials to the new address")
    assert not relay.open_links
    point_at("127.0.0.1")
    receives(channel, node, queue)


def test_a_drain_loses_none_of_a_consumers_burst_to_a_quorum_queue(start_proxy, relay, make_relay, node, make_queue):
    other, results = make_relay(node.port), make_queue("quorum")
    proxy = start_proxy(flags=[other.url])
    proxy.control("drain", other.url)
    channel = proxy.connect().channel()
    channel.consume(make_queue())
    link = relay.link_of("basic.consume")
    proxy.control("drain", "--undo", other.url)
    # The burst is kept back so that it reaches the broker when the drain has begun.
    link.hold()
    channel.publish_all(results, [b"result"] * 2000)
    channel.client.channel()
    proxy.control("drain", relay.url)
    link.resume()
    eventually(lambda: not link.open and other.sent("basic.consume"))
    eventually(lambda: node.count(results) == 2000, "every message")

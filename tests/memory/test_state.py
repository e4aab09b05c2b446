"""Sockets, clients, channels and consumers count toward the limit too."""

import contextlib
import struct
import time

import pytest

from harness import MIB, ConnectionClosed, eventually, method_frame
from harness.certificates import Authority
from harness.codec import METHOD, PROTOCOL_HEADER
from harness.memory import check_peak, closed_for_memory, wait_until_full

REFUSAL = r"506 .*limits\.buffer_total"


def strangers(proxy, count, words):
    for _ in range(count):
        with contextlib.suppress(ConnectionError):
            proxy.connect(handshake=False).write(words)
    wait_until_full(proxy)


def open_channels(client, count):
    client.write(b"".join(method_frame(number, "channel.open") for number in range(1, count + 1)))
    client.expect("channel.open-ok", channel=count)
    client.inbox.clear()
    return client


def test_sockets_that_never_log_in(strained):
    with strained() as proxy:
        strangers(proxy, 1500, PROTOCOL_HEADER + struct.pack(">BHI", METHOD, 0, 130_000) + bytes(129_000))
        proxy.connect().channel(confirm=True).publish_confirmed("nowhere")


def test_tls_handshakes_that_never_end(strained, tmp_path):
    authority = Authority(tmp_path)
    tls, hello = authority.client_context(), b"\x01" + (65_000).to_bytes(3) + bytes(63_996)
    records = b"".join(b"\x16\x03\x01" + (16_000).to_bytes(2) + hello[at:][:16_000] for at in range(0, 64_000, 16_000))
    with strained(config=f"[listen]\ntls = {{ {authority.issue().toml} }}", tls=tls) as proxy:
        strangers(proxy, 3000, records)
        # A handshake is safe from newcomers for its first second.
        time.sleep(1)
        proxy.connect(tls=tls).channel(confirm=True).publish_confirmed("nowhere")


def test_clients_that_only_open_channels(strained):
    kept, refusals = [], []
    with strained() as proxy:
        for _ in range(100):
            try:
                kept.append(open_channels(proxy.connect(), 2047))
            except ConnectionClosed as refusal:
                refusals.append(refusal)
        open_channels(proxy.connect(), 15).channel(16, confirm=True).publish_confirmed("nowhere")
        assert all(client.poll(timeout=0) is None for client in kept)
    assert kept and refusals
    assert all(refusal.code == 506 and "limits.buffer_total" in refusal.text for refusal in refusals)
    assert closed_for_memory(proxy) == len(refusals)


def test_channels_that_once_had_a_backlog(start_proxy, stand_in):
    proxy = start_proxy('[limits]\nbuffer_total = "64MiB"', stand_in.url)
    client = proxy.connect()
    for number in range(1, 501):
        channel = client.channel(number)
        channel.count("jobs")
        with stand_in.stopped:
            # The acks wait behind the request. The proxy answers the open itself, once it has read them all.
            channel.send("queue.declare", queue="jobs", passive=True)
            client.write(channel.frame("basic.ack", multiple=True) * 9000)
            client.channel(501).close()
        channel.expect("queue.declare-ok")
    check_peak(proxy, 64 * MIB)


def test_a_client_with_too_many_consumers_is_refused_and_a_modest_one_is_not(start_proxy, stand_in):
    proxy = start_proxy('[limits]\nbuffer_total = "8MiB"', stand_in.url)
    earlier, hog = proxy.connect().channel(), proxy.connect().channel()
    with pytest.raises(ConnectionClosed, match=REFUSAL):
        for number in range(50_000):
            hog.consume("jobs", consumer_tag=str(number))
    for channel in earlier, proxy.connect().channel():
        assert channel.consume("jobs", consumer_tag="modest") == "modest"


def test_modest_clients_are_refused_until_some_leave(start_proxy, stand_in):
    proxy, clients = start_proxy('[limits]\nbuffer_total = "8MiB"', stand_in.url), []
    with pytest.raises(ConnectionClosed, match=REFUSAL):
        for _ in range(3000):
            clients.append(open_channels(proxy.connect(), 4))
    # State is counted, but not as a buffer. Its first 4 MiB come on top of the limit.
    assert 5 * MIB < proxy.metric("amqplug_memory_bytes") <= proxy.metric("amqplug_memory_limit_bytes") + 4 * MIB
    assert proxy.metric("amqplug_buffered_bytes") < MIB
    for client in clients:
        client.close()
    eventually(lambda: proxy.metric("amqplug_memory_bytes") < MIB, "the state to be freed")
    open_channels(proxy.connect(), 4)

"""Past each limit comes a clear refusal for that client, before any large allocation."""

import contextlib
import itertools
import struct
import threading
import time

import pytest

from harness import (
    MIB,
    PATIENCE,
    Client,
    ConnectionClosed,
    Disconnected,
    body_frames,
    eventually,
    header_frame,
    method_frame,
    stays,
)
from harness.codec import BODY, METHOD, PROTOCOL_HEADER, long_string
from harness.memory import all_but_the_end, closed_for_memory, meanwhile, wait_until_full


@pytest.fixture
def limited(start_proxy, make_bystander):
    """Starts a proxy with these limits. Afterwards its bystander must be well, and its memory small."""
    started = []

    def start(limits="", **options):
        proxy = start_proxy(f"[limits]\n{limits}", **options)
        started.append((proxy, make_bystander(proxy), proxy.peak_memory()))
        return proxy

    yield start
    for proxy, bystander, memory in started:
        bystander.check()
        assert proxy.peak_memory() - memory < 32 * MIB


def nested(depth):
    """A table's entries, with tables inside to that depth."""
    entries = b""
    for _ in range(depth - 1):
        entries = b"\x01kF" + long_string(entries)
    return entries


def admitted(proxy):
    with contextlib.suppress(ConnectionClosed, Disconnected, ConnectionError):
        return proxy.connect()
    return None


def test_the_defaults_admit_what_users_bring(start_proxy, node, queue):
    client = start_proxy(upstream=node.url).connect()
    direct = node.connect().tune
    assert (client.tune.frame_max, client.tune.channel_max) == (direct.frame_max, direct.channel_max)
    channels = [client.channel() for _ in range(direct.channel_max)]
    channels[-1].call("confirm.select")
    channels[-1].publish_confirmed(queue, bytes(15 * MIB), headers=nested(32))
    assert len(channels[0].get(queue).body) == 15 * MIB


@pytest.mark.parametrize("sent", [b"", PROTOCOL_HEADER[:5], PROTOCOL_HEADER], ids=["nothing", "part", "header"])
def test_handshake_time(limited, sent):
    proxy = limited('handshake_timeout = "2s"')
    client = proxy.connect(handshake=False)
    client.write(sent)
    client.expect_hangup(timeout=9)
    proxy.wait_for_metric("amqplug_clients", 1)


def test_handshake_time_is_not_extended_by_a_trickle(limited):
    client = limited('handshake_timeout = "2s"').connect(handshake=False)
    client.write(PROTOCOL_HEADER + struct.pack(">BHI", METHOD, 0, 4000))
    with pytest.raises(ConnectionError):
        for _ in range(300):
            client.write(b"\0")
            time.sleep(0.1)


def test_frame_size(limited, queue):
    proxy = limited('frame_size = "8KiB"')
    channel = proxy.connect().channel(confirm=True)
    assert channel.client.tune.frame_max == 8192
    channel.publish_confirmed(queue, bytes(50_000))
    # Only the start of the frame: the refusal must not wait for the rest.
    channel.client.write(struct.pack(">BHI", BODY, 1, 0xFFFF_FFF0) + b"x")
    assert channel.client.expect_closed().code == 501
    with pytest.raises(ConnectionClosed):
        proxy.connect(frame_max=16384)


def test_frame_size_before_the_login(limited):
    client = limited().connect(handshake=False)
    client.write(PROTOCOL_HEADER + struct.pack(">BHI", METHOD, 0, 1 << 30) + b"x")
    assert client.expect_closed(timeout=9).code == 501


@pytest.mark.parametrize("size", [MIB + 1, 1 << 40, (1 << 64) - 1])
def test_message_size(limited, node, queue, size):
    client = limited('message_size = "1MiB"').connect()
    channel = client.channel(confirm=True)
    channel.publish_confirmed(queue, bytes(MIB))
    client.write(channel.frame("basic.publish", routing_key=queue) + header_frame(channel.number, size))
    close = channel.expect("channel.close")
    assert (close.reply_code, "size" in close.reply_text) == (406, True)
    # A library may send all of the body, or some, before it sees the close.
    client.write(body_frames(channel.number, bytes(MIB + 1)))
    channel.send("channel.close-ok")
    assert client.channel(channel.number).count(queue) == 1


def test_an_announced_size_is_not_allocated(limited):
    client = limited().connect()
    for _ in range(3):
        channel = client.channel()
        client.write(channel.frame("basic.publish") + header_frame(channel.number, 200 * MIB))
        client.write(body_frames(channel.number, b"a start"))
    client.channel(confirm=True).publish_confirmed("nowhere")


@pytest.mark.parametrize(("limits", "fits", "too_deep"), [("table_depth = 8", 8, 10), ("", 32, 15_000)])
def test_table_nesting(limited, queue, limits, fits, too_deep):
    proxy = limited(limits)
    proxy.connect().channel(confirm=True).publish_confirmed(queue, headers=nested(fits))
    with pytest.raises(ConnectionClosed, match=r"5\d\d .*(nest|deep|depth)"):
        proxy.connect().channel(confirm=True).publish_confirmed(queue, headers=nested(too_deep))
    with pytest.raises(ConnectionClosed, match=r"5\d\d .*(nest|deep|depth)"):
        proxy.connect().channel().declare(queue, passive=True, arguments=nested(too_deep))


def test_channels_per_client(limited):
    client = limited("channels_per_client = 3").connect(channel_max=0)
    assert client.tune.channel_max == 3
    channels = [client.channel() for _ in range(3)]
    channels[0].close()
    client.channel()
    with pytest.raises(ConnectionClosed, match="530"):
        client.channel()


def test_clients(limited, workers):
    proxy = limited("clients = 4", workers=workers)
    clients = [proxy.connect() for _ in range(3)]
    for _ in range(3):
        with pytest.raises(ConnectionClosed, match=r"506 .*clients"):
            proxy.connect()
    clients[0].close()
    eventually(lambda: admitted(proxy))


def test_links(limited, relay, queue):
    proxy = limited('links = 3\nlink_wait = "1s"', workers=1)
    consumers = [proxy.connect().channel() for _ in range(3)]
    consumers[0].consume(queue)
    consumers[1].consume(queue)
    with pytest.raises(ConnectionClosed, match=r"506 .*links"):
        consumers[2].consume(queue)
    assert len(relay.open_links) == 3
    proxy.connect().channel(confirm=True).publish_confirmed(queue, b"publishers still fit")
    assert consumers[0].delivery().body == b"publishers still fit"


def test_at_the_link_limit_clients_wait_their_turn(limited, relay, queue):
    proxy = limited('links = 2\nlink_wait = "5m"', workers=1)
    channels = [proxy.connect().channel() for _ in range(4)]
    channels[0].consume(queue)
    for channel in channels[1:]:
        channel.send("basic.consume", queue=queue)
        assert channel.poll() is None
    for leaver, successor in itertools.pairwise(channels):
        leaver.close()
        successor.expect("basic.consume-ok")
    assert len(relay.links) == 2


def test_an_idle_link_is_taken_back_from_another_worker(start_proxy, queue):
    proxy = start_proxy('[pool]\nidle_timeout = "10m"\n[limits]\nlinks = 6\nlink_wait = "5m"', workers=2)
    channels = [proxy.connect().channel() for _ in range(10)]
    # Clients go to the workers in turn, so each of these groups wants five of the links on one worker.
    for group in (channels[::2], channels[1::2]):
        for channel in group:
            channel.consume(queue)
        for channel in group:
            channel.close()


def test_workers_that_start_together_share_few_links(start_proxy, queue):
    proxy = start_proxy('[pool]\nshare_consumers = true\n[limits]\nlinks = 6\nlink_wait = "20s"', workers=2)
    channels = [proxy.connect().channel() for _ in range(200)]
    for channel in channels:
        channel.send("queue.declare", queue=queue, durable=True)
        channel.send("basic.qos", prefetch_count=1)
        channel.send("basic.consume", queue=queue)
    for channel in channels:
        assert [channel.expect().name for _ in range(3)] == ["queue.declare-ok", "basic.qos-ok", "basic.consume-ok"]


def test_an_idle_link_makes_room_for_another_login(limited, node, user, queue):
    proxy = limited("links = 2", workers=1)
    with proxy.connect() as client:
        client.channel().get(queue)
    eventually(lambda: len([link for link in proxy.json("links") if link["role"] == "idle"]) == 1)
    proxy.connect(**user).channel(confirm=True).publish_confirmed(queue)


def start_messages(client, count, size):
    """Leaves a message unfinished on each of `count` channels, until the proxy objects."""
    with contextlib.suppress(OSError):
        for channel in [client.channel() for _ in range(count)]:
            client.write(channel.frame("basic.publish") + header_frame(channel.number, size + 1))
            client.write(body_frames(channel.number, bytes(size)))


def test_buffer_per_client(limited, queue):
    proxy = limited('buffer_per_client = "1MiB"\nmessage_size = "4MiB"')
    # One message in transit may be larger than the buffer.
    proxy.connect().channel(confirm=True).publish_confirmed(queue, bytes(3 * MIB))
    client = proxy.connect()
    start_messages(client, 100, MIB // 2)
    assert client.expect_closed().code == 506


def test_buffer_total(limited, workers):
    proxy = limited('buffer_total = "8MiB"\nmemory_wait = "5m"', workers=workers)
    channels, is_full = [proxy.connect().channel(confirm=True) for _ in range(24)], threading.Event()

    def publish(channel):
        end = all_but_the_end(channel, "nowhere", 2 * MIB)
        is_full.wait(PATIENCE)
        channel.client.write(end)
        assert channel.confirms() == {1: True}

    with meanwhile(publish, channels):
        wait_until_full(proxy)
        held = proxy.metric("amqplug_buffered_bytes")
        is_full.set()
    assert held <= 10 * MIB
    eventually(lambda: proxy.metric("amqplug_buffered_bytes") < MIB)


def test_running_out_of_descriptors_neither_crashes_nor_spins(start_proxy, make_bystander, queue, workers):
    proxy = start_proxy('[limits]\nhandshake_timeout = "60s"', descriptors=64, workers=workers)
    bystander = make_bystander(proxy)
    needs_a_link = proxy.connect().channel()
    crowd = [Client(proxy.port, handshake=False) for _ in range(100)]
    eventually(lambda: proxy.descriptors() >= 60, "the descriptors to run out")
    needs_a_link.send("basic.get", queue=queue)
    cpu, lines = proxy.cpu_seconds(), len(proxy.log.splitlines())
    time.sleep(2)
    assert proxy.cpu_seconds() - cpu < 0.4
    assert len(proxy.log.splitlines()) - lines < 10
    bystander.check()
    for client in crowd:
        client.drop()
    # An answer or a refusal, but no hang.
    with contextlib.suppress(ConnectionClosed):
        needs_a_link.expect("basic.get-empty")
    assert eventually(lambda: admitted(proxy)).channel().get(queue) is None


def test_buffer_total_covers_unfinished_handshakes(limited):
    proxy = limited('buffer_total = "1MiB"\nhandshake_timeout = "5m"\nmemory_wait = "5m"')
    login = {"mechanism": "PLAIN", "response": "\0guest\0guest", "client_properties": {"padding": bytes(30_000)}}
    start_ok = method_frame(0, "connection.start-ok", **login)
    clients = [proxy.connect(handshake=False, preamble=PROTOCOL_HEADER + start_ok[:-1]) for _ in range(110)]
    stays(lambda: proxy.metric("amqplug_buffered_bytes") < 1.25 * MIB)

    def go_on(client):
        client.write(start_ok[-1:])
        client.expect("connection.tune")
        client.drop()

    with meanwhile(go_on, clients):
        pass
    assert closed_for_memory(proxy) == 0

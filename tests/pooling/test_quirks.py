"""What real client libraries do that a strict reading of the protocol would not expect."""

import struct
import time

import pytest

from harness import TO_BROKER, Client, ConnectionClosed, Disconnected, eventually, unique
from harness.codec import PROTOCOL_HEADER, Raw, header_payload, long_string, method_frame


@pytest.mark.parametrize(
    "quirk",
    [
        {"header": b"AMQP\x01\x01\x00\x09"},
        {"mechanism": "AMQPLAIN"},
        {"frame_max": 4096},
        {"frame_max": 0, "channel_max": 0},
        {"capabilities": []},
        {"properties": {"padding": "x" * 7000}},
    ],
    ids=["old header", "AMQPLAIN", "frame_max 4096", "no limits", "no capabilities", "large properties"],
)
def test_a_quirky_client_publishes_and_consumes(proxy, queue, quirk):
    channel = proxy.connect(**quirk).channel(confirm=True)
    channel.publish_confirmed(queue, b"x" * 20_000)
    assert channel.get(queue).body == b"x" * 20_000


@pytest.mark.parametrize("mechanism", ["PLAIN", "AMQPLAIN"])
def test_a_password_need_not_be_ascii(proxy, node, mechanism):
    login = {"user": unique("üser"), "password": "pässwörd-密码-🐇"}
    node.add_user(login["user"], login["password"])
    proxy.connect(mechanism=mechanism, **login).channel(confirm=True).publish_confirmed(
        "nowhere", user_id=login["user"]
    )


def test_both_mechanisms_share_a_link(proxy, relay):
    for mechanism in ("PLAIN", "AMQPLAIN"):
        proxy.connect(mechanism=mechanism).channel(confirm=True).publish_confirmed("nowhere")
    assert len(relay.links) == 1


@pytest.mark.only_on("4.2")
def test_a_token_may_make_start_ok_larger_than_4096_bytes(proxy, node):
    login = {"user": unique("user"), "password": "t" * 6000}
    node.add_user(login["user"], login["password"])
    proxy.connect(**login).channel(confirm=True).publish_confirmed("nowhere")


def test_even_the_first_client_sees_the_brokers_own_properties(proxy, node):
    direct = node.connect().start.server_properties
    for _ in range(2):
        presented = proxy.connect().start.server_properties
        assert {key: presented.get(key) for key in direct} == direct


def test_tables_are_forwarded_as_the_same_bytes(proxy, node, queue):
    sizes = dict(zip("tbBsuIiLlfdDTV", [1, 1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 5, 8, 0], strict=True))
    headers = {kind: Raw(kind.encode() + b"\x01" * size) for kind, size in sizes.items()}
    headers |= {
        "x": b"\x00\xce",
        "A": [1, "two", [None]],
        "F": {"z": 1, "a": 2},
        b"\xff": Raw(b"S" + long_string(b"\xfe")),
    }
    headers["negative zero"] = Raw(b"d" + struct.pack(">d", -0.0))
    properties = {"headers": headers, "content_type": "a/b", "priority": 3, "timestamp": 2**40, "app_id": ""}
    # RabbitMQ 4 sorts the headers, so the measure is what a direct connection gets back.
    returned = []
    for server in (proxy, node):
        channel = server.connect().channel(confirm=True)
        channel.publish_confirmed(queue, b"body", **properties)
        returned.append(channel.get(queue).header)
    assert returned[0] == returned[1]
    assert len(returned[0]) == len(header_payload(4, **properties))


def test_a_routing_key_need_not_be_utf8(proxy):
    channel = proxy.connect().channel()
    channel.publish(b"\xff\xfe", mandatory=True)
    assert channel.expect("basic.return").routing_key.encode(errors="surrogateescape") == b"\xff\xfe"


def test_a_header_larger_than_frame_max_is_delivered_whole(proxy, node, queue):
    node.fill(queue, [b"body"], headers={"big": "h" * 20_000})
    assert proxy.connect(frame_max=8192).channel().get(queue).properties["headers"]["big"] == "h" * 20_000


def test_a_reply_text_is_cut_to_fit(proxy):
    # The client's decoder insists on a well-formed close.
    with pytest.raises(ConnectionClosed, match="530"):
        proxy.connect(vhost="v" * 255)
    channel = proxy.connect().channel()
    channel.send("queue.declare", queue="q" * 255, passive=True)
    assert channel.expect_closed().code == 404


def test_odd_but_legal_requests_are_accepted(proxy, queue):
    client = proxy.connect()
    first, second = client.channel(65535), client.channel()
    first.call("access.request", realm="/data")
    assert first.call("channel.flow", active=True).active
    assert first.call("basic.cancel", consumer_tag="unknown").consumer_tag == "unknown"
    first.ack(0, multiple=True)
    assert [channel.consume(queue, consumer_tag="same") for channel in (first, second)] == ["same", "same"]
    first.close()


def test_no_wait_requests_get_no_reply(proxy, node):
    name = unique()
    channel = proxy.connect().channel()
    channel.send("confirm.select", nowait=True)
    channel.send("exchange.declare", exchange=name, type="fanout", nowait=True)
    channel.send("queue.declare", queue=name, durable=True, nowait=True)
    channel.send("queue.bind", queue=name, exchange=name, nowait=True)
    channel.send("queue.purge", queue=name, nowait=True)
    channel.send("basic.consume", queue=name, consumer_tag="mine", no_ack=True, nowait=True)
    channel.publish_confirmed("", b"routed", exchange=name)
    assert channel.expect().body == b"routed"
    channel.send("basic.cancel", consumer_tag="mine", nowait=True)
    channel.send("queue.delete", queue=name, nowait=True)
    channel.send("exchange.delete", exchange=name, nowait=True)
    channel.send("basic.qos")
    assert channel.expect().name == "basic.qos-ok"
    assert not node.exists(name)


def test_a_whole_session_may_come_in_one_write_or_byte_by_byte(proxy, node, queue):
    for step in (100_000, 1):
        client = Client(proxy.port, handshake=False)
        session = PROTOCOL_HEADER + b"".join(
            [
                method_frame(0, "connection.start-ok", mechanism="PLAIN", response="\0guest\0guest"),
                method_frame(0, "connection.tune-ok", channel_max=10, frame_max=131072),
                method_frame(0, "connection.open", vhost="/"),
                method_frame(1, "channel.open"),
                method_frame(1, "basic.publish", routing_key=queue),
                b"\x02\x00\x01" + long_string(header_payload(0)) + b"\xce",
                method_frame(0, "connection.close"),
            ]
        )
        for at in range(0, len(session), step):
            client.write(session[at : at + step])
            time.sleep(0.001)
        client.expect("connection.close-ok")
    assert len(node.take(queue, 2)) == 2


def test_heartbeat_0_means_none_and_no_time_out(start_proxy, queue):
    proxy = start_proxy("[limits]\nheartbeat = 1")
    client = proxy.connect(heartbeat=0)
    assert client.poll(timeout=4) is None
    assert client.heartbeats_received == 0
    client.channel(confirm=True).publish_confirmed(queue)


def test_heartbeats_go_out_on_both_sides_and_any_frame_counts_as_life(start_proxy, relay, node, queue):
    proxy = start_proxy("[pool]\nheartbeat = 2")
    talker, listener = proxy.connect(heartbeat=2), proxy.connect(heartbeat=2)
    listener.keep_alive()
    publishing, consuming = talker.channel(), listener.channel()
    consuming.consume(queue, no_ack=True)
    # The talker sends no heartbeat and is sent nothing else; the listener's link carries only deliveries.
    deadline = time.monotonic() + 7
    while time.monotonic() < deadline:
        publishing.publish(queue)
        consuming.delivery()
        assert talker.poll(timeout=0.2) is None
    assert talker.heartbeats_received >= 2
    assert relay.link_of("basic.consume").heartbeats[TO_BROKER] >= 2
    assert proxy.metric("amqplug_links_lost_total") == 0
    talker.close()


def test_a_client_that_misses_its_heartbeats_is_dropped_and_frees_its_messages(proxy, node, queue, bystander):
    node.fill(queue, [b"job"])
    client = proxy.connect(heartbeat=1)
    channel = client.channel()
    channel.consume(queue)
    channel.delivery()
    eventually(lambda: node.count(queue) == 1)
    with pytest.raises((ConnectionClosed, Disconnected)):
        client.expect()
    bystander.check()


def test_a_client_may_answer_a_cancel(proxy, relay, node):
    channel, queue = proxy.connect().channel(), unique("queue")
    tag = channel.consume(channel.declare(queue, durable=True))
    node.connect().channel().call("queue.delete", queue=queue)
    channel.expect("basic.cancel")
    channel.send("basic.cancel-ok", consumer_tag=tag)
    channel.close()
    channel.send("basic.cancel-ok", consumer_tag=tag)
    channel.client.channel(confirm=True).publish_confirmed("nowhere")
    assert not relay.sent("basic.cancel-ok")


def test_a_tag_that_the_broker_cancelled_is_freed_before_it_is_used_again(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    channel.consume(doomed := channel.declare(unique("queue"), durable=True), consumer_tag="worker")
    node.connect().channel().call("queue.delete", queue=doomed)
    channel.expect("basic.cancel")
    channel.consume(queue, consumer_tag="worker")
    about_it = [method.name for method in relay.link_of("basic.consume").sent(consumer_tag="worker")]
    assert about_it == ["basic.consume", "basic.cancel", "basic.consume"]
    # An answer could be stuck behind deliveries that the client is not reading, and its acks behind that.
    assert relay.sent("basic.cancel", nowait=True)

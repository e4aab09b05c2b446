"""Who shares a link, and that what passes over it is intact."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually, stays, unique


def test_clients_of_one_login_share_a_link_with_channels_renumbered(proxy, relay, node, queue):
    channels = [proxy.connect().channel(7, confirm=True) for _ in range(20)]
    for index, channel in enumerate(channels):
        channel.publish_confirmed(queue, b"%d" % index)
    [link] = relay.links
    assert len({publish.channel for publish in link.sent("basic.publish")}) == 20
    assert [message.body for message in node.take(queue, 20)] == [b"%d" % index for index in range(20)]
    proxy.wait_for_metric("amqplug_clients", 20)
    proxy.wait_for_metric("amqplug_links", 1)


def test_short_lived_publishers_cost_the_broker_one_login(proxy, relay, node, queue):
    for index in range(100):
        with proxy.connect() as client:
            channel = client.channel()
            channel.publish(queue, b"%d" % index)
            channel.close()
    assert len(relay.links) == 1
    assert [message.body for message in node.take(queue, 100)] == [b"%d" % index for index in range(100)]


def test_short_lived_publishers_find_a_channel_open_and_leave_none(start_proxy, relay, node, queue):
    proxy = start_proxy("pool.idle_timeout = '1h'")

    def visit():
        with proxy.connect() as client:
            channel = client.channel()
            before = len(relay.sent())
            channel.publish(queue)
        return relay.sent()[before].name == "basic.publish"

    eventually(visit, "a publish that no channel.open precedes")
    [link] = relay.links
    eventually(lambda: not link.channels)
    assert link.open and len(link.sent("channel.close")) == len(link.sent("channel.open"))
    assert node.count(queue) == len(link.sent("basic.publish"))


def test_other_users_and_vhosts_get_links_of_their_own(proxy, relay, node, user):
    vhost = unique("vhost")
    node.add_vhost(vhost)
    logins = {"guest": {}, "user": user, "vhost": {"vhost": vhost}}
    for key, login in logins.items():
        for _ in range(2):
            proxy.connect(**login).channel(confirm=True).publish_confirmed(key)
    assert [[publish.routing_key for publish in link.sent("basic.publish")] for link in relay.links] == [
        [key, key] for key in logins
    ]
    node.delete_vhost(vhost)


def test_replies_go_to_the_client_that_asked(proxy, node, make_queue):
    queues = [make_queue() for _ in range(8)]
    for count, queue in enumerate(queues, 1):
        node.fill(queue, [b""] * count)
    channels = [proxy.connect().channel() for _ in queues]
    for channel, queue in zip(channels, queues, strict=True):
        channel.client.write(channel.frame("queue.declare", queue=queue, passive=True) * 25)
    for count, (channel, queue) in enumerate(zip(channels, queues, strict=True), 1):
        replies = [channel.expect() for _ in range(25)]
        assert {(reply.queue, reply.message_count) for reply in replies} == {(queue, count)}


def test_another_link_opens_at_the_configured_channel_limit(start_proxy, relay, queue):
    proxy = start_proxy("[pool]\nmax_channels = 4")
    for _ in range(10):
        proxy.connect().channel(confirm=True).publish_confirmed(queue)
    assert sorted(len(link.channels) for link in relay.links if link.channels) == [2, 4, 4]


def test_another_link_opens_at_the_brokers_channel_max(own_broker, start_proxy, relay, queue):
    usual = own_broker.eval("application:get_env(rabbit, channel_max, 2047)")
    own_broker.eval("application:set_env(rabbit, channel_max, 5)")
    try:
        proxy = start_proxy()
        channels = [proxy.connect().channel(confirm=True) for _ in range(12)]
        for channel in channels * 2:
            channel.publish_confirmed(queue)
    finally:
        own_broker.eval(f"application:set_env(rabbit, channel_max, {usual})")
    assert sorted(len(link.channels) for link in relay.links if link.channels) == [2, 5, 5]


def test_idle_links_close_and_busy_ones_stay(start_proxy, relay, queue):
    proxy = start_proxy('[pool]\nidle_timeout = "300ms"')
    client = proxy.connect()
    client.channel(confirm=True).publish_confirmed(queue)
    [link] = relay.links
    stays(lambda: link.open)
    client.close()
    eventually(lambda: not relay.open_links)
    assert len(link.sent("connection.close")) == 1
    proxy.wait_for_metric("amqplug_links", 0)
    proxy.connect().channel(confirm=True).publish_confirmed(queue)


def test_short_lived_consumers_reuse_links(proxy, relay, node, queue):
    node.fill(queue, [b"job"] * 20)
    for _ in range(20):
        with proxy.connect() as client:
            assert client.channel().get(queue).body == b"job"
    assert len(relay.links) <= 4


def test_a_broker_channel_is_never_handed_to_a_second_client(proxy, queue):
    with proxy.connect() as first:
        channel = first.channel(confirm=True)
        channel.call("queue.declare", queue=queue, passive=True)
        channel.publish_confirmed(queue)
    channel = proxy.connect().channel()
    channel.publish(queue)
    channel.send("queue.bind", queue="", exchange="amq.direct")
    # An inherited channel would confirm the publish, and know the last declared queue.
    assert channel.expect_closed().code == 404
    assert not channel.client.inbox[channel.number]


@pytest.mark.parametrize("frame_max", [4096, 8192, 131072])
def test_bodies_of_every_size_arrive_intact(proxy, node, queue, frame_max):
    edges = [limit + step for limit in (frame_max - 8, 2 * (frame_max - 8), 131064) for step in (-1, 0, 1)]
    bodies = [os.urandom(size) for size in [0, 1, *edges, 3_000_000]]
    channel = proxy.connect(frame_max=frame_max).channel(confirm=True)
    channel.publish_all(queue, bodies)
    assert all(channel.confirms().values())
    channel.consume(queue, no_ack=True)
    assert [message.body for message in channel.deliveries(len(bodies))] == bodies
    assert channel.client.largest_body_frame <= frame_max


def test_bodies_are_split_again_for_a_broker_with_a_smaller_frame_max(own_broker, start_proxy, relay, queue):
    body = os.urandom(500_000)
    own_broker.eval("application:set_env(rabbit, frame_max, 8192)")
    try:
        start_proxy().connect(frame_max=131072).channel(confirm=True).publish_confirmed(queue, body)
    finally:
        own_broker.eval("application:set_env(rabbit, frame_max, 131072)")
    assert relay.sent("connection.tune-ok", frame_max=8192)
    assert own_broker.take(queue, 1)[0].body == body


def test_a_returned_body_is_split_for_a_small_frame_max(proxy):
    body = os.urandom(300_000)
    channel = proxy.connect(frame_max=4096).channel()
    channel.publish(unique("nowhere"), body, mandatory=True)
    assert channel.expect("basic.return").body == body


def test_a_half_sent_message_holds_up_nobody(proxy, node, queue, bystander):
    client = proxy.connect(frame_max=4096)
    slow, other = client.channel(confirm=True), client.channel(confirm=True)
    frames = slow.message(queue, b"s" * (2 * 4088))
    client.write(frames[:-4096])
    other.publish_confirmed(queue, b"other")
    bystander.check()
    client.write(frames[-4096:])
    assert slow.confirms() == {1: True}
    assert [message.body for message in node.take(queue, 2)] == [b"other", b"s" * (2 * 4088)]


@pytest.mark.parametrize("workers", [1, 2])
def test_concurrent_publishers_keep_their_own_order_and_confirms(start_proxy, relay, node, queue, workers):
    proxy = start_proxy(workers=workers)

    def publish(sender):
        channel = proxy.connect().channel(confirm=True)
        for batch in range(10):
            channel.publish_all(queue, [b"%d %d" % (sender, batch * 20 + index) for index in range(20)])
        return channel.confirms()

    with ThreadPoolExecutor(8) as pool:
        for confirms in pool.map(publish, range(8)):
            assert confirms == dict.fromkeys(range(1, 201), True)
    arrived = [tuple(map(int, message.body.split())) for message in node.take(queue, 1600)]
    for sender in range(8):
        assert [number for who, number in arrived if who == sender] == list(range(200))
    assert len(relay.links) < 8

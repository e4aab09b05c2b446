"""Only lower bounds on time are asserted: a busy machine can make traffic slower, never faster."""

import signal
import time

import pytest

from harness import ConnectionClosed, unique

DELAYED = "amqplug_plugin_rate_limit_delayed_total"


def test_publishers_on_two_workers_share_one_rate_and_lose_nothing(start_policy, node, queue):
    proxy = start_policy("rate-limit", 'rules = [{ messages = 100, burst = "100ms" }]', workers=2)
    channels = [proxy.connect().channel(confirm=True) for _ in range(4)]
    bodies = [[b"%d %d" % (sender, number) for number in range(50)] for sender in range(4)]
    start = time.monotonic()
    for channel, own in zip(channels, bodies, strict=True):
        channel.publish_all(queue, own)
    assert all(all(channel.confirms().values()) for channel in channels)
    assert time.monotonic() - start >= 1.85

    arrived = [message.body for message in node.take(queue, 200)]
    assert [[body for body in arrived if body in own] for own in bodies] == bodies
    assert proxy.metric(DELAYED, limit="messages") > 0


def test_bytes_are_limited_and_a_close_waits_for_held_messages(start_policy, node, queue):
    proxy = start_policy("rate-limit", 'rules = [{ bytes = "100KB", burst = "100ms" }]')
    start = time.monotonic()
    with proxy.connect() as client:
        client.channel().publish_all(queue, [bytes(25_000)] * 5)
    assert time.monotonic() - start >= 1
    assert len(node.take(queue, 5)) == 5


def test_other_users_are_not_slowed(start_policy, node, queue, user):
    proxy = start_policy("rate-limit", f'rules = [{{ user = "{user["user"]}", messages = 0.02 }}]')
    limited = proxy.connect(**user).channel(confirm=True)
    limited.publish_all(unique("nowhere"), [b"first", b"held"])
    proxy.wait_for_metric(DELAYED, 1)
    free = proxy.connect().channel(confirm=True)
    free.publish_all(queue, [b"job"] * 100)
    assert all(free.confirms().values())
    assert proxy.metric(DELAYED) == 1


def test_logins_are_spaced_out_and_none_is_refused(start_policy):
    proxy = start_policy("rate-limit", 'rules = [{ per = "vhost", connections = 5, burst = "200ms" }]')
    start = time.monotonic()
    for _ in range(6):
        proxy.connect().channel()
    assert time.monotonic() - start >= 0.99


def test_a_trial_in_shadow_mode_leaves_no_debt(start_proxy, queue):
    proxy = start_proxy('[[plugin]]\nname = "rate-limit"\nmode = "shadow"\nconfig.rules = { messages = 1 }')
    channel = proxy.connect().channel(confirm=True)
    channel.publish_all(queue, [b"job"] * 2000)
    assert all(channel.confirms().values()) and proxy.metric(DELAYED) > 0
    proxy.control("plugin", "load", "rate-limit", "--mode", "enforce")
    channel.publish_confirmed(queue)


def test_a_shutdown_sends_what_is_held(start_policy, node, queue):
    proxy = start_policy("rate-limit", "rules = [{ messages = 0.01 }]")
    channel = proxy.connect().channel()
    bodies = [b"%d" % number for number in range(200)]
    channel.publish_all(queue, bodies)
    proxy.wait_for_metric(DELAYED, 1)
    proxy.signal(signal.SIGTERM)
    with pytest.raises(ConnectionClosed, match="320"):
        channel.delivery()
    assert proxy.wait() == 0
    assert [message.body for message in node.take(queue, 200)] == bodies

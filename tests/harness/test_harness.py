"""The harness must be able to fail: these run with no proxy, and play its part badly."""

import pytest

from harness import TO_PROXY, Client, ConnectionClosed, Disconnected, Link, eventually, header_frame, method_frame

CLOSE = method_frame(1, "channel.close")


@pytest.mark.parametrize(
    ("frames", "complaint"),
    [
        (CLOSE + CLOSE, "channel.close after channel.close"),
        (CLOSE + method_frame(1, "channel.open"), "open or still closing"),
        (method_frame(2, "basic.qos"), "not open"),
        (method_frame(1, "channel.close-ok"), "the broker did not close"),
        (method_frame(1, "basic.publish") + header_frame(1, 5) + CLOSE, "in the middle of a message"),
        (method_frame(0, "connection.close") * 2, "after the connection was closed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_relay_flags_an_illegal_frame(relay, frames, complaint):
    client = Client(relay.port)
    client.channel()
    client.write(frames)
    eventually(lambda: any(complaint in violation for violation in relay.violations))
    relay.links.clear()


def test_the_relay_records_holds_and_cuts(relay, node, queue):
    channel = Client(relay.port).channel(confirm=True)
    relay.before(TO_PROXY, "basic.ack", Link.hold)
    channel.publish(queue, b"x" * 300_000, headers={"a": [1, {"b": None}]})
    [message] = node.take(queue, 1)
    assert (len(message.body), message.properties) == (300_000, {"headers": {"a": [1, {"b": None}]}})
    eventually(lambda: relay.triggered)
    assert channel.poll() is None
    relay.resume()
    assert channel.confirms() == {1: True}
    assert relay.link_of("basic.publish", routing_key=queue).channels == {1}
    relay.cut()
    with pytest.raises(Disconnected):
        channel.expect()
    relay.refuse()
    with pytest.raises(ConnectionRefusedError):
        Client(relay.port)
    relay.resume()
    client = Client(relay.port)
    relay.links[-1].force_close()
    assert client.expect_closed().code == 320


@pytest.mark.both_brokers
def test_users_and_vhosts_are_managed(broker, user):
    client = broker.connect(**user)
    broker.close_connections(user["user"], "go away")
    assert "go away" in client.expect_closed().text
    broker.add_vhost(user["user"])
    broker.connect(vhost=user["user"]).close()
    broker.delete_vhost(user["user"])
    broker.change_password(user["user"], "other")
    with pytest.raises(ConnectionClosed, match="403"):
        broker.connect(**user)
    broker.delete_user(user["user"])

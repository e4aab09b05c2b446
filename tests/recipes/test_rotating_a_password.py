import os

import pytest

from harness import eventually, unique
from harness.outage import round_trip
from harness.proxy import refused_with

pytestmark = pytest.mark.both_brokers


def test_with_a_second_user_and_then_with_the_login_plugin(follow, start_proxy, node, vhost):
    reader = follow("rotating-a-password")
    reader.use_broker(node.port)
    first, second, third = (unique("user") for _ in range(3))
    reader.names |= {"shop-1": first, "shop-2": second, "shop-3": third, "--vhost shop": f"--vhost {vhost}"}
    reader.names |= {"sudo install -g amqplug": f"install -g {os.getgid()}", "sudo amqplug": "amqplug"}
    reader.names["/etc/amqplug"] = reader.folder
    node.add_user(first, "old-secret", vhost)
    old = {"user": first, "password": "old-secret", "vhost": vhost}
    new = {"user": second, "password": "new-secret", "vhost": vhost}

    def working(proxy, login):
        channel = proxy.connect(**login).channel(confirm=True)
        channel.publish_confirmed(channel.declare("jobs", durable=True))
        return channel

    proxy = start_proxy(upstream=node.url)
    reader.env["AMQPLUG_CONTROL_SOCKET"] = str(proxy.control_socket)
    straggler = working(proxy, old)
    reader.rabbitmqctl(node, "add_user shop-2")
    moved = working(proxy, new)
    _, *listed = reader.run("amqplug clients").splitlines()
    assert len(listed) == 1 and first in listed[0]
    reader.rabbitmqctl(node, "delete_user shop-1")
    assert straggler.client.expect_closed().code == 320
    assert refused_with(proxy, **old) == 403
    round_trip(moved)
    assert proxy.stop() == 0

    def broker_users():
        return {link["user"] for link in proxy.json("links")}

    own = {"user": "shop", "password": "app-secret", "vhost": vhost}
    reader.run("htpasswd")
    proxy = reader.start_proxy()
    earlier = working(proxy, own)
    assert broker_users() == {second}
    reader.rabbitmqctl(node, "add_user shop-3")
    reader.run("amqplug reload")
    for name in "passwords", "broker-user", "broker-password":
        assert (reader.folder / name).stat().st_mode & 0o777 == 0o640
    later = working(proxy, own)
    assert broker_users() == {second, third}
    round_trip(earlier)
    reader.rabbitmqctl(node, "delete_user shop-2")
    assert earlier.client.expect_closed().code == 320
    round_trip(later)
    working(proxy, own)
    eventually(lambda: broker_users() == {third}, "the old user's links to go")

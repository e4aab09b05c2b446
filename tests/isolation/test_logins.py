"""A pool must not widen who gets in, nor show what they got in with."""

import re

import pytest

from harness import TO_BROKER, ChannelClosed, ConnectionClosed, eventually, unique
from harness.proxy import refused_with

RECHECK = '[auth]\nrecheck_after = "1s"'


def test_a_changed_password_stops_admitting(start_proxy, node, user, make_bystander, workers):
    proxy = start_proxy(RECHECK, workers=workers)
    earlier = [make_bystander(proxy, **user) for _ in range(workers)]
    node.change_password(user["user"], "changed")
    assert refused_with(proxy, user=user["user"], password="changed") is None
    # Logins that were admitted on trust must not extend it.
    eventually(lambda: refused_with(proxy, **user) == 403)
    assert earlier[0].client.poll(timeout=1) is None
    assert [refused_with(proxy, **user) for _ in range(4)] == [403] * 4
    for bystander in earlier:
        bystander.check()


def test_after_a_password_change_clients_keep_their_links_but_get_no_new_one(
    start_proxy, node, user, queue, make_bystander
):
    proxy = start_proxy(workers=1)
    bystander = make_bystander(proxy, **user)
    consumer, latecomer = (proxy.connect(**user).channel() for _ in range(2))
    consumer.consume(queue)
    node.change_password(user["user"], "changed")
    with pytest.raises(ConnectionClosed, match="403"):
        latecomer.consume(queue)
    bystander.client.channel(confirm=True).publish_confirmed(queue, b"still flowing")
    assert consumer.delivery().body == b"still flowing"
    bystander.check()


def test_after_a_password_change_a_client_declares_and_deletes_on_a_shared_link(start_proxy, relay, node, user):
    channel = start_proxy(workers=1).connect(**user).channel(confirm=True)
    channel.publish_confirmed("nowhere")
    node.change_password(user["user"], "changed")
    for length in (1, 2):
        queue = channel.declare(unique("queue"), durable=True, arguments={"x-max-length": length})
        channel.publish_confirmed(queue)
        assert channel.call("queue.delete", queue=queue).message_count == 1
    assert len(relay.received("connection.close", reply_code=403)) == 1


def test_after_a_password_change_clients_take_turns_with_the_last_link(start_proxy, node, user, queue):
    proxy = start_proxy(workers=1)
    declarer, publisher = (proxy.connect(**user).channel() for _ in range(2))
    node.change_password(user["user"], "changed")
    declarer.declare(queue, durable=True)
    publisher.call("confirm.select")
    publisher.publish_confirmed(queue)
    assert declarer.count(queue) == 1


def test_a_login_is_trusted_until_the_recheck(start_proxy, relay, user):
    proxy = start_proxy()
    for _ in range(10):
        proxy.connect(**user)
    assert len(relay.sent("connection.start-ok")) == 1


def test_a_refusal_is_not_remembered(proxy, node):
    login = {"user": unique("user"), "password": "secret"}
    assert refused_with(proxy, **login) == 403
    node.add_user(login["user"], login["password"])
    assert refused_with(proxy, **login) is None


def test_near_misses_do_not_reach_a_warm_pool(proxy, user):
    name, password = user["user"], user["password"]
    for _ in range(2):
        proxy.connect(**user)
    for other_name, other_password in [
        (name, password[:-1]),
        (name, password + "x"),
        (name, password.upper()),
        (name, ""),
        (name + password[0], password[1:]),
        ("guest", password),
    ]:
        assert refused_with(proxy, user=other_name, password=other_password) == 403


def test_a_client_acts_as_its_own_user(proxy, node, user, queue, bystanders):
    node.permit(user["user"], pattern="^amq.default$")
    client = proxy.connect(**user)
    client.channel(confirm=True).publish_confirmed(queue, user_id=user["user"])
    with pytest.raises(ChannelClosed, match="406"):
        client.channel(confirm=True).publish_confirmed(queue, user_id="guest")
    with pytest.raises(ChannelClosed, match="403"):
        client.channel().get(queue)
    bystanders.check()


def test_a_deleted_user_is_closed_and_not_admitted_again(proxy, node, user, bystanders):
    channel = proxy.connect(**user).channel(confirm=True)
    node.delete_user(user["user"])
    assert channel.client.expect_closed().code in (320, 403)
    eventually(lambda: refused_with(proxy, **user) == 403, timeout=10)
    bystanders.check()


@pytest.mark.parametrize("text", ["credential expired", "user 'someone' is deleted"])
def test_one_logins_trouble_does_not_count_against_the_broker(start_proxy, relay, user, queue, make_bystander, text):
    proxy = start_proxy(workers=1)
    bystander = make_bystander(proxy)
    proxy.connect(**user).channel().consume(queue)
    # No dial gets an answer, which would clear the broker again.
    relay.hold(TO_BROKER)
    relay.link_of("basic.consume").force_close(text=f"CONNECTION_FORCED - {text}")
    proxy.wait_for_metric("amqplug_links_lost_total", 1)
    assert proxy.metric("amqplug_upstream_down") == 0
    relay.resume()
    bystander.check()


def test_update_secret_affects_that_client_alone(proxy, relay, user, queue, make_bystander):
    bystander = make_bystander(proxy, **user)
    channel = proxy.connect(**user).channel(confirm=True)
    channel.publish_confirmed(queue)
    channel.client.call("connection.update-secret", new_secret="renewed", reason="expiring")
    updated = relay.link_of("connection.update-secret", new_secret="renewed")
    assert updated is not bystander.link
    channel.publish_confirmed("after the update")
    assert relay.link_of("basic.publish", routing_key="after the update") is updated
    # The broker's own user store says ok to any secret, so that ok proves nothing about a login.
    assert refused_with(proxy, user=user["user"], password="renewed") == 403
    channel.client.close()
    proxy.connect(**user).channel().get(queue)
    assert relay.link_of("basic.get") is not updated
    eventually(lambda: not updated.open)
    bystander.check()


def test_credentials_appear_nowhere(start_proxy, relay, node, user, queue):
    secrets = [user["password"], unique("wrong"), unique("renewed"), unique("in-url"), unique("malformed")]
    proxy = start_proxy(upstream=relay.url.replace("//", f"//someone:{secrets[3]}@"), flags=["--debug"])
    shown = []
    for mechanism in ("PLAIN", "AMQPLAIN"):
        client = proxy.connect(mechanism=mechanism, **user)
        client.channel().consume(queue)
        client.call("connection.update-secret", new_secret=secrets[2])
        for login in ({"user": user["user"], "password": secrets[1]}, user | {"vhost": "missing"}):
            with pytest.raises(ConnectionClosed) as refusal:
                proxy.connect(mechanism=mechanism, **login)
            shown.append(refusal.value.text)
    broken = proxy.connect(handshake=False)
    broken.write(b"AMQP\0\0\x09\x01")
    broken.send("connection.start-ok", mechanism="PLAIN", response=secrets[4])
    shown.append(broken.expect_closed().text)
    client.send("connection.update-secret", client.channel().number, new_secret=secrets[2])
    shown.append(client.expect_closed().text)
    shown += [proxy.control(command, "--json").stdout for command in ("status", "clients", "links", "consumers")]
    relay.cut()
    eventually(lambda: proxy.metric("amqplug_links_lost_total"))
    shown += [proxy.http("/metrics")[1], proxy.log]
    assert user["user"] in "".join(shown)
    assert [(secret, text) for secret in secrets for text in shown if secret in text] == []


def test_failed_logins_leave_nothing_behind(proxy, relay, bystanders):
    def fail(times):
        for _ in range(times):
            assert refused_with(proxy, user=unique("nobody"), password=unique() * 200) == 403
            assert refused_with(proxy, vhost=unique("missing")) == 530

    links, descriptors = len(relay.open_links), proxy.descriptors()
    fail(40)
    eventually(lambda: len(relay.open_links) <= links and proxy.descriptors() <= descriptors)
    proxy.wait_for_metric("amqplug_clients", len(bystanders))
    assert not re.search("nobody-|missing-", proxy.http("/metrics")[1])
    assert len(proxy.json("links")) <= links
    bystanders.check()

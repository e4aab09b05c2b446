"""Refusals come during the handshake, with the broker's own code."""

import pytest

from harness import ConnectionClosed, Disconnected, eventually, unique
from harness.codec import PROTOCOL_HEADER


def refusal(server, **login):
    with pytest.raises(ConnectionClosed) as caught:
        server.connect(**login)
    return caught.value


@pytest.mark.parametrize("warm", [False, True], ids=["empty pool", "warm pool"])
@pytest.mark.parametrize(
    ("login", "code"), [({"password": "wrong"}, 403), ({"user": "nobody"}, 403), ({"vhost": "missing"}, 530)], ids=str
)
def test_a_bad_login_gets_the_brokers_refusal(proxy, node, warm, login, code):
    if warm:
        proxy.connect().channel(confirm=True).publish_confirmed("nowhere")
    through, direct = refusal(proxy, **login), refusal(node, **login)
    assert (through.code, through.text) == (code, direct.text)
    proxy.connect().close()


def answer_to_start_ok(server, password):
    client = server.connect(handshake=False)
    client.write(PROTOCOL_HEADER)
    client.expect("connection.start")
    client.send("connection.start-ok", mechanism="PLAIN", response=f"\0guest\0{password}")
    return client


def test_a_wrong_password_is_refused_before_tune_as_by_the_broker(proxy):
    assert answer_to_start_ok(proxy, "wrong").expect_closed().code == 403


def test_a_password_is_checked_by_the_dial_that_then_serves_the_client(proxy, relay, queue):
    for _ in range(3):
        proxy.connect().channel(confirm=True).publish_confirmed(queue)
    assert len(relay.sent("connection.start-ok")) == 1


def test_an_unreachable_broker_does_not_look_like_a_wrong_password(start_proxy, relay):
    relay.refuse()
    answer_to_start_ok(start_proxy(), "guest").expect("connection.tune")


def test_a_vhost_without_permission_is_refused(proxy, node, user):
    vhost = unique("vhost")
    node.add_vhost(vhost)
    proxy.connect(vhost=vhost)
    proxy.connect(**user)
    assert refusal(proxy, vhost=vhost, **user).code == 530
    node.delete_vhost(vhost)


def test_a_client_without_the_failure_capability_is_still_refused(proxy):
    with pytest.raises((ConnectionClosed, Disconnected)):
        proxy.connect(password="wrong", capabilities=[])


@pytest.mark.parametrize("trouble", ["refuse", "silence"])
def test_an_unreachable_broker_gives_a_clear_close(start_proxy, relay, queue, trouble):
    getattr(relay, trouble)()
    proxy = start_proxy('[pool]\nconnect_timeout = "2s"')
    closed = refusal(proxy)
    # Not 403, from which the .NET client never recovers.
    assert closed.code == 320
    assert f"cannot reach 127.0.0.1:{relay.port}" in closed.text
    relay.resume()

    def admitted():
        try:
            return proxy.connect()
        except ConnectionClosed:
            return None

    eventually(admitted).channel(confirm=True).publish_confirmed(queue)


@pytest.mark.parametrize(
    "greeting", [b"GET / HTTP/1.1\r\n\r\n", b"AMQP\x00\x01\x00\x00", b"\x16\x03\x01\x02\x00\x01\x00\x01"]
)
def test_another_protocol_is_told_ours(proxy, bystander, greeting):
    client = proxy.connect(handshake=False)
    client.write(greeting)
    assert client.expect_hangup() == PROTOCOL_HEADER
    bystander.check()


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("connection.open", {"vhost": "/"}),
        ("connection.tune-ok", {}),
        ("connection.start-ok", {"mechanism": "UNHEARD-OF", "response": "x"}),
        ("connection.start-ok", {"mechanism": "PLAIN", "response": "no separators"}),
        ("connection.start-ok", {"mechanism": "AMQPLAIN", "response": b"\x05LOGINS\xff\xff\xff\xff"}),
    ],
    ids=["open first", "tune-ok first", "unknown mechanism", "bad PLAIN", "bad AMQPLAIN"],
)
def test_a_broken_handshake_is_closed(proxy, bystander, method, fields):
    client = proxy.connect(handshake=False)
    client.write(PROTOCOL_HEADER)
    client.expect("connection.start")
    client.send(method, **fields)
    assert client.expect_closed().code >= 400
    bystander.check()


def test_no_channel_opens_before_the_login(proxy, relay):
    client = proxy.connect(handshake=False)
    client.write(PROTOCOL_HEADER)
    client.expect("connection.start")
    client.send("channel.open", 1)
    assert client.expect_closed().code >= 500
    assert not client.inbox[1]
    assert not relay.sent("channel.open")

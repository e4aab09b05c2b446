"""auth.admit_in_outage: processes that connect, declare, publish and close go on working with no broker."""

import pytest

from harness import ConnectionClosed, Disconnected, eventually, unique
from harness.outage import PATIENT, is_undisturbed

DROPPED = "amqplug_dropped_publishes_total"


def admitting(window="5m"):
    # With a short recheck, it is not the ordinary trust in a recent login that admits.
    return f'[auth]\nadmit_in_outage = "{window}"\nrecheck_after = "1ms"\n'


def request(proxy, queue, body, **login):
    """What one run of a PHP script does. Gives the declare-ok."""
    with proxy.connect(**login) as client:
        channel = client.channel()
        channel.call("exchange.declare", exchange="amq.direct", passive=True)
        declared = channel.call("queue.declare", queue=queue, durable=True)
        channel.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=queue)
        channel.publish(queue, body, exchange="amq.direct")
        channel.close()
        assert not client.inbox[0], "the client was told that it is blocked"
        return declared


def take_down(proxy, relay):
    relay.refuse()
    relay.cut()
    proxy.wait_for_metric("amqplug_links", 0)


@pytest.fixture
def start_in_outage(start_proxy, relay, node, queue):
    """Starts a proxy, which serves one request and then loses its broker."""

    def start(config=None, workers=1, **login):
        proxy = start_proxy(config or admitting(), workers=workers)
        request(proxy, queue, b"before", **login)
        node.take(queue, 1)
        take_down(proxy, relay)
        return proxy

    return start


def refusal(proxy, **login):
    with pytest.raises(ConnectionClosed) as refused:
        proxy.connect(**login)
    return refused.value.code


@pytest.mark.parametrize("workers", [1, 2])
def test_requests_are_served_and_their_messages_arrive_in_order(start_in_outage, relay, node, queue, workers):
    proxy, bodies = start_in_outage(workers=workers), [b"%d" % number for number in range(40)]
    for body in bodies:
        declared = request(proxy, queue, body)
        assert (declared.queue, declared.message_count, declared.consumer_count) == (queue, 0, 0)
    # The declares are really made, though late.
    node.connect().channel().call("queue.delete", queue=queue)
    relay.resume()
    eventually(lambda: node.exists(queue))
    assert [message.body for message in node.take(queue, 40)] == bodies
    for gauge in "clients", "channels", "held_clients":
        proxy.wait_for_metric(f"amqplug_{gauge}", 0)
    assert proxy.metric(DROPPED) == node.count(queue) == 0


def test_connection_close_alone_is_answered_too(start_in_outage, relay, node, queue):
    client = start_in_outage().connect()
    client.channel().publish(queue, b"kept")
    client.close()
    relay.resume()
    assert node.take(queue, 1)[0].body == b"kept"


def test_it_is_off_by_default(start_in_outage):
    assert refusal(start_in_outage('[auth]\nrecheck_after = "1ms"\n')) == 320


def test_only_the_very_login_that_was_accepted_is_admitted(start_in_outage, user, vhost):
    proxy = start_in_outage(**user)
    for login in user | {"password": "wrong"}, user | {"vhost": vhost}, {"user": "guest", "password": "guest"}:
        assert refusal(proxy, **login) == 320
    proxy.connect(**user).close()


def test_admissions_do_not_extend_the_window(start_in_outage):
    proxy = start_in_outage(admitting("3s"))
    proxy.connect().close()

    def is_refused():
        try:
            proxy.connect().close()
        except ConnectionClosed as closed:
            return closed.code == 320

    eventually(is_refused, "the window to end")


def test_a_login_that_the_broker_has_since_refused_is_not_admitted(start_proxy, relay, node, queue, user):
    proxy = start_proxy(admitting())
    request(proxy, queue, b"before", **user)
    node.change_password(user["user"], "changed")
    assert refusal(proxy, **user) == 403
    take_down(proxy, relay)
    assert refusal(proxy, **user) in (320, 403)


@pytest.mark.parametrize("novelty", ["name", "arguments", "passive", "exclusive", "server-named"])
def test_a_declare_that_only_the_broker_can_answer_waits(start_in_outage, relay, queue, novelty):
    proxy = start_in_outage()
    fields = {
        "name": {"queue": unique("queue"), "durable": True, "arguments": {"x-expires": 60_000}},
        "arguments": {"queue": queue, "durable": True, "arguments": {"x-max-length": 1}},
        "passive": {"queue": queue, "passive": True},
        "exclusive": {"queue": unique("queue"), "exclusive": True},
        "server-named": {"exclusive": True},
    }[novelty]
    channel = proxy.connect().channel()
    channel.send("queue.declare", **fields)
    assert channel.poll() is None
    relay.resume()
    channel.expect("channel.close" if novelty == "arguments" else "queue.declare-ok")


def test_after_close_wait_its_client_is_told_unless_it_consumes(start_proxy, relay, queue):
    proxy = start_proxy(admitting() + '[limits]\nclose_wait = "500ms"\n' + PATIENT)
    worker = proxy.connect().channel()
    worker.consume(queue)
    take_down(proxy, relay)
    web = proxy.connect().channel()
    for channel in worker, web:
        channel.send("queue.declare", queue=queue, passive=True)
    assert web.client.expect_closed().code == 320
    assert worker.poll(timeout=1) is None
    relay.resume()
    worker.expect("queue.declare-ok")


def test_what_was_granted_to_one_user_is_not_answered_for_another(start_proxy, relay, queue, user):
    proxy = start_proxy(admitting())
    request(proxy, queue, b"before")
    proxy.connect(**user).close()
    take_down(proxy, relay)
    channel = proxy.connect(**user).channel()
    channel.send("queue.declare", queue=queue, durable=True)
    assert channel.poll() is None
    relay.resume()
    assert channel.expect("queue.declare-ok").message_count == 1


def test_confirms_wait_for_the_broker(start_in_outage, relay, node, queue):
    channel = start_in_outage().connect().channel(confirm=True)
    channel.declare(queue, durable=True)
    channel.publish(queue, b"sure")
    assert channel.poll(timeout=0.5) is None
    relay.resume()
    assert channel.confirms() == {1: True} and node.count(queue) == 1
    assert is_undisturbed(channel)


def test_a_channel_number_is_free_again_while_its_publishes_are_kept(start_in_outage, relay, node, queue):
    client, bodies = start_in_outage().connect(), [b"%d" % number for number in range(5)]
    for body in bodies:
        channel = client.channel(1)
        channel.declare(queue, durable=True)
        channel.publish(queue, body)
        channel.close()
    last = client.channel(1)
    relay.resume()
    assert [message.body for message in node.take(queue, 5)] == bodies
    assert is_undisturbed(last)


def test_an_open_channel_does_not_overtake_its_clients_kept_ones(start_in_outage, relay, node, queue):
    client, bodies = start_in_outage().connect(), [b"%d" % number for number in range(6)]
    for body in bodies:
        channel = client.channel()
        channel.publish(queue, body)
        if body != bodies[-1]:
            channel.close()
    client.channel()
    relay.resume()
    assert [message.body for message in node.take(queue, 6)] == bodies


@pytest.mark.parametrize("declarer", ["closed", "open"])
def test_a_declare_that_was_answered_is_made_before_any_channel_publishes(
    start_in_outage, relay, node, queue, declarer
):
    client = start_in_outage().connect()
    publisher, setup = client.channel(confirm=True), client.channel()
    setup.declare(queue, durable=True)
    if declarer == "closed":
        setup.close()
    publisher.publish(queue, b"job")
    client.channel()
    node.connect().channel().call("queue.delete", queue=queue)
    relay.resume()
    assert publisher.confirms() == {1: True} and node.count(queue) == 1


@pytest.mark.parametrize("refused", ["login", "declare"])
def test_what_the_returning_broker_refuses_is_counted_and_logged(start_in_outage, relay, node, queue, user, refused):
    proxy = start_in_outage(**user)
    for _ in range(3):
        request(proxy, queue, b"doomed", **user)
    if refused == "login":
        node.change_password(user["user"], "changed")
    else:
        node.permit(user["user"], pattern="^amq")
    relay.resume()
    proxy.wait_for_metric(DROPPED, 3)
    assert queue in proxy.wait_for_log(f"ERROR.*never reached a broker.*{user['user']}")
    assert node.count(queue) == 0


def test_a_client_counts_toward_the_limit_until_its_publishes_have_gone(start_in_outage, relay, node, queue):
    proxy = start_in_outage(admitting() + "[limits]\nclients = 3\n")
    proxy.wait_for_metric("amqplug_clients", 0)
    for _ in range(3):
        request(proxy, queue, b"kept")
    with pytest.raises((ConnectionClosed, Disconnected, ConnectionError)):
        proxy.connect()
    relay.resume()
    node.take(queue, 3)
    proxy.wait_for_metric("amqplug_held_clients", 0)
    request(proxy, queue, b"after")

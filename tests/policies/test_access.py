import pytest

from harness import ChannelClosed, ConnectionClosed, eventually, stays, unique


def assert_denied(client, method, **fields):
    with pytest.raises(ChannelClosed, match="403 ACCESS_REFUSED - denied by the proxy"):
        client.channel().call(method, **fields)


def test_logins_are_judged_by_user_and_address(start_policy, user):
    rules = f"""default = "deny"
    rules = [
        {{ action = "allow", user = "guest", address = "127.0.0.0/8" }},
        {{ action = "allow", user = "{user["user"]}", address = "192.0.2.0/24" }},
    ]"""
    proxy = start_policy("access", rules)
    proxy.connect().channel().declare(exclusive=True)
    with pytest.raises(ConnectionClosed, match="403"):
        proxy.connect(**user)
    assert proxy.metric("amqplug_plugin_access_denied_total", operation="connect") == 1
    proxy.wait_for_log(f"the default denied user '{user['user']}'")


def test_nothing_reads_or_harms_a_denied_queue(start_policy, node, make_queue, make_bystander):
    secret, public = make_queue(), make_queue()
    node.fill(secret, [b"secret"])
    operations = '["consume", "purge", "delete", "bind"]'
    proxy = start_policy("access", f'rules = [{{ action = "deny", queue = "{secret}", operation = {operations} }}]')
    bystander, client = make_bystander(proxy), proxy.connect()
    for method in ["basic.consume", "basic.get", "queue.purge", "queue.delete"]:
        assert_denied(client, method, queue=secret)
    assert_denied(client, "queue.bind", queue=secret, exchange="amq.direct")
    assert_denied(client, "queue.delete", queue=f"{secret[:3]}\n{secret[3:]}")

    # An empty name stands for the queue that the channel declared last.
    for method in ["basic.get", "basic.consume", "queue.purge"]:
        channel = client.channel()
        assert channel.count(secret) == 1
        with pytest.raises(ChannelClosed, match="403"):
            channel.call(method, queue="")

    assert client.channel().get(public) is None
    assert node.count(secret) == 1
    bystander.check()


def test_no_route_leads_into_a_denied_queue(start_policy, node, make_queue):
    secret, public = make_queue(), make_queue()
    proxy = start_policy("access", f'rules = [{{ action = "deny", operation = "publish", queue = "{secret}" }}]')
    client = proxy.connect()
    channel = client.channel(confirm=True)
    channel.publish(secret, b"direct")
    channel.publish(public, b"copy", headers={"CC": [secret]})
    channel.publish(public, b"blind copy", headers={"BCC": ["other", secret]})
    channel.publish(public, b"allowed", headers={"CC": ["other"]})
    assert channel.confirms() == {1: False, 2: False, 3: False, 4: True}

    unconfirmed = client.channel()
    unconfirmed.publish(secret, b"direct")
    assert unconfirmed.expect_closed().code == 403
    assert_denied(client, "queue.bind", queue=secret, exchange="amq.fanout")
    dead_letters = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": secret, "x-message-ttl": 0}
    assert_denied(client, "queue.declare", exclusive=True, arguments=dead_letters)
    assert (node.count(secret), [message.body for message in node.take(public, 1)]) == (0, [b"allowed"])


def test_no_route_leads_into_a_denied_exchange(start_policy):
    proxy = start_policy("access", 'rules = [{ action = "deny", operation = "publish", exchange = "amq.topic" }]')
    client, mine = proxy.connect(), unique("exchange")
    channel = client.channel()
    channel.call("exchange.declare", exchange=mine, type="fanout")
    assert_denied(client, "exchange.bind", source=mine, destination="amq.topic")
    alternate = {"alternate-exchange": "amq.topic"}
    assert_denied(client, "exchange.declare", exchange=unique("exchange"), type="direct", arguments=alternate)
    assert_denied(client, "queue.declare", exclusive=True, arguments={"x-dead-letter-exchange": "amq.topic"})
    channel.call("exchange.bind", source="amq.topic", destination=mine, routing_key=unique("key"))
    channel.call("exchange.delete", exchange=mine)


@pytest.mark.parametrize(("asked", "gets"), [(None, 3), (0, 3), (2, 2), (100, 5)])
def test_prefetch_has_a_default_and_a_ceiling(start_policy, node, queue, asked, gets):
    node.fill(queue, [b"job"] * 10)
    channel = start_policy("access", "default_prefetch = 3\nmax_prefetch = 5").connect().channel()
    channel.consume(queue, prefetch=asked)
    channel.deliveries(gets)
    eventually(lambda: node.count(queue) == 10 - gets)
    stays(lambda: node.count(queue) == 10 - gets, seconds=0.3)
    assert channel.poll("basic.qos-ok", "basic.deliver", timeout=0.1) is None

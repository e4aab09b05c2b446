"""An exclusive queue belongs to its client, not to the link that happened to declare it."""

import pytest

from harness import TO_PROXY, ChannelClosed, eventually, frame, unique

USES = [
    ("queue.declare", {"passive": True}),
    ("queue.declare", {"exclusive": True}),
    ("queue.bind", {"exchange": "amq.direct", "routing_key": "key"}),
    ("basic.get", {}),
    ("basic.consume", {}),
    ("queue.purge", {}),
    ("queue.delete", {}),
]


@pytest.mark.parametrize("named", [True, False], ids=["named", "server-named"])
def test_every_channel_of_the_owner_can_use_it(proxy, node, named):
    owner = proxy.connect()
    on_shared_link = [owner.channel(confirm=True) for _ in USES]
    declaring = owner.channel()
    queue = declaring.declare(unique() if named else "", exclusive=True)
    declaring.close()
    for channel, (method, fields) in zip(on_shared_link, USES, strict=True):
        # The broker refuses to declare a name that it made up.
        if named or "exclusive" not in fields:
            channel.call(method, queue=queue, **fields)
    assert not node.exists(queue)


def test_nobody_else_can_use_it_but_anyone_can_publish_to_it(proxy, bystanders):
    owner = proxy.connect().channel()
    queue = owner.declare(unique(), exclusive=True)
    for method, fields in USES:
        with proxy.connect() as other, pytest.raises(ChannelClosed, match="405"):
            other.channel().call(method, queue=queue, **fields)
    proxy.connect().channel(confirm=True).publish_confirmed(queue, b"reply", mandatory=True)
    assert owner.get(queue).body == b"reply"
    bystanders.check()


def test_it_outlives_its_channel_and_the_idle_timeout(start_proxy, node):
    owner = start_proxy('[pool]\nidle_timeout = "200ms"').connect()
    channel = owner.channel(confirm=True)
    queue = channel.declare(exclusive=True)
    channel.publish_confirmed(queue, b"kept")
    channel.close()
    assert owner.poll(timeout=2.5) is None
    assert owner.channel().get(queue).body == b"kept"


@pytest.mark.parametrize("leaving", ["close", "drop", "crash", "mistake", "silence"])
def test_it_is_gone_when_its_owner_leaves(proxy, node, bystanders, leaving):
    owner = proxy.connect(heartbeat=1 if leaving == "silence" else 0)
    queue = owner.channel().declare(unique(), exclusive=True)
    if leaving == "mistake":
        owner.write(frame(7, 1))
    elif leaving != "silence":
        getattr(owner, leaving)()
    eventually(lambda: not node.exists(queue))
    assert proxy.connect().channel().declare(queue, exclusive=True) == queue
    bystanders.check()


def test_it_is_gone_when_its_owner_leaves_before_declare_ok(proxy, relay, node):
    owner = proxy.connect().channel()
    queue = unique()
    relay.before(TO_PROXY, "queue.declare-ok", lambda link: link.hold(TO_PROXY))
    owner.send("queue.declare", queue=queue, exclusive=True)
    eventually(lambda: relay.triggered)
    owner.client.crash()
    proxy.wait_for_metric("amqplug_clients", 0)
    relay.resume()
    eventually(lambda: not node.exists(queue))


def test_the_next_client_does_not_inherit_it(proxy):
    queue = unique()

    def declare():
        channel = proxy.connect().channel(confirm=True)
        try:
            return channel, channel.call("queue.declare", queue=queue, exclusive=True).message_count
        except ChannelClosed:
            # RabbitMQ 4 keeps the lock for a moment after close-ok, on a direct connection too.
            return None

    for _ in range(5):
        channel, inherited = eventually(declare)
        assert inherited == 0
        channel.publish_confirmed(queue, b"private")
        channel.client.close()


def test_it_can_take_the_name_of_a_queue_that_another_client_deleted(proxy, node):
    client = proxy.connect()
    first, second = client.channel(), client.channel()
    queue = first.declare(unique("queue"))
    with node.connect() as other:
        other.channel().call("queue.delete", queue=queue)
    first.declare(queue, exclusive=True)
    assert second.count(queue) == 0

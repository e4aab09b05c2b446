"""A channel moves to a private link when it must, and its client cannot tell."""

import time

import pytest

from harness import TO_BROKER, ChannelClosed, eventually, unique


@pytest.fixture
def proxy(relay, start_proxy):
    return start_proxy(workers=1)


def numbered(first, last):
    return [b"%d" % number for number in range(first, last)]


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("basic.consume", {}),
        ("basic.get", {}),
        ("queue.purge", {}),
        ("queue.delete", {}),
        ("queue.declare", {"durable": True}),
        ("queue.declare", {"queue": "", "exclusive": True}),
        ("tx.select", None),
    ],
    ids=["consume", "get", "purge", "delete", "untried declare", "exclusive", "transaction"],
)
def test_what_is_unsafe_never_touches_the_shared_link(proxy, relay, queue, bystander, method, fields):
    channel = proxy.connect().channel()
    channel.publish("nowhere")
    assert relay.link_of("basic.publish", routing_key="nowhere") is bystander.link
    channel.call(method, **({} if fields is None else {"queue": queue} | fields))
    assert relay.link_of(method) is not bystander.link
    assert not bystander.link.sent(method)
    assert proxy.metric("amqplug_pins_total") == 1
    bystander.check()


def test_publishing_and_tried_declares_stay_on_the_shared_link(proxy, relay, make_queue, bystander):
    proxy.connect().channel().declare(make_queue(), durable=True)
    queue = make_queue()
    channel = proxy.connect().channel(confirm=True)
    channel.call("basic.qos", prefetch_count=1)
    channel.declare(queue, durable=True)
    channel.call("exchange.declare", exchange="amq.direct", passive=True)
    channel.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=queue)
    channel.publish_confirmed(queue, exchange="amq.direct")
    for method, field in [("queue.declare", "queue"), ("queue.bind", "queue"), ("basic.publish", "routing_key")]:
        assert relay.link_of(method, **{field: queue}) is bystander.link


@pytest.mark.parametrize("shape", [{}, {"durable": True, "arguments": {"x-queue-master-locator": "client-local"}}])
def test_a_declare_that_may_be_refused_as_deprecated_is_never_trusted(proxy, relay, bystander, rabbitmq_version, shape):
    channels = [proxy.connect().channel() for _ in range(2)]
    queues = [channel.declare(unique("queue"), **shape) for channel in channels]
    is_shared = relay.link_of("queue.declare", queue=queues[1]) is bystander.link
    assert is_shared == (rabbitmq_version == "3.10")
    for queue in queues:
        channels[0].call("queue.delete", queue=queue)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("confirm", [False, True], ids=["unconfirmed", "confirmed"])
def test_a_move_keeps_order_and_confirm_numbers(proxy, relay, node, make_queue, bystander, kind, confirm):
    queue, empty = make_queue(kind), make_queue()
    channel = proxy.connect().channel(confirm=confirm)
    before = b"".join(channel.message(queue, body) for body in numbered(0, 300))
    after = b"".join(channel.message(queue, body) for body in numbered(300, 400))
    channel.client.write(before + channel.frame("basic.get", queue=empty) + after)
    channel.expect("basic.get-empty")
    if confirm:
        assert channel.confirms() == dict.fromkeys(range(1, 401), True)
    assert [message.body for message in node.take(queue, 400)] == numbered(0, 400)
    assert relay.link_of("basic.publish", routing_key=queue) is not bystander.link


def test_a_get_sees_what_its_channel_just_published(proxy, queue):
    for body in numbered(0, 30):
        with proxy.connect() as client:
            channel = client.channel()
            channel.publish(queue, body)
            assert channel.get(queue).body == body


def test_a_move_waits_for_the_old_link(proxy, relay, queue, bystander):
    channel = proxy.connect().channel()
    channel.count(queue)
    bystander.link.hold(TO_BROKER)
    channel.publish(queue, b"slow")
    channel.send("basic.get", queue=queue)
    assert channel.poll(timeout=1) is None
    bystander.link.resume()
    assert channel.expect().body == b"slow"


def test_a_return_from_before_the_move_arrives(proxy, queue):
    channel = proxy.connect().channel()
    channel.client.write(channel.message(unique(), b"back", mandatory=True) + channel.frame("basic.get", queue=queue))
    assert [channel.expect().name for _ in range(2)] == ["basic.return", "basic.get-empty"]


def test_an_error_from_before_the_move_closes_the_channel(proxy, node, queue):
    node.fill(queue, [b"untouched"])
    channel = proxy.connect().channel()
    channel.publish("", exchange=unique("missing"))
    with pytest.raises(ChannelClosed, match="404"):
        channel.get(queue)
    assert node.count(queue) == 1


@pytest.mark.parametrize("global_", [False, True], ids=["per consumer", "global"])
def test_a_move_keeps_the_prefetch(proxy, node, queue, global_):
    node.fill(queue, numbered(0, 10))
    channel = proxy.connect().channel()
    channel.call("basic.qos", prefetch_count=9, global_=global_)
    channel.call("basic.qos", prefetch_count=3, global_=global_)
    channel.consume(queue)
    channel.deliveries(3)
    assert channel.poll() is None
    assert node.count(queue) == 7


def test_a_move_keeps_the_last_declared_queue(proxy, node, make_queue):
    first, last = make_queue(), make_queue()
    node.fill(last, [b"from the last"])
    channel = proxy.connect().channel()
    channel.count(first)
    channel.count(last)
    # With an empty name, an empty key also stands for that queue.
    channel.call("queue.bind", queue="", exchange="amq.direct")
    channel.consume("", no_ack=True)
    assert channel.delivery().body == b"from the last"
    channel.publish(last, b"by its binding", exchange="amq.direct")
    assert channel.delivery().body == b"by its binding"


def test_a_move_keeps_confirm_mode(proxy):
    with pytest.raises(ChannelClosed, match="406"):
        proxy.connect().channel(confirm=True).call("tx.select")


def test_a_channel_that_only_declared_returns_to_the_shared_link(proxy, relay, node, queue, bystander):
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed(queue, b"0")
    channel.declare(queue, durable=True)
    channel.publish_confirmed(queue, b"1")
    private = relay.link_of("queue.declare")
    eventually(lambda: not private.channels, "the private link to be given up")
    channel.publish_confirmed(queue, b"2")
    assert len(bystander.link.sent("basic.publish", routing_key=queue)) == 2
    assert channel.get("").body == b"0"
    channel.publish_confirmed(queue, b"3")
    assert [message.body for message in node.take(queue, 3)] == numbered(1, 4)


def test_a_clients_pinned_channels_use_one_link(proxy, relay, queue):
    client = proxy.connect()
    for _ in range(5):
        client.channel().consume(queue)
    assert len(relay.link_of("basic.consume").sent("basic.consume")) == 5


def test_a_client_without_cancel_notify_is_told_nothing(proxy, node, queue):
    channel = proxy.connect(capabilities=[]).channel()
    channel.consume(queue)
    node.connect().channel().call("queue.delete", queue=queue)
    assert channel.poll(timeout=1) is None
    channel.call("basic.qos")


@pytest.mark.parametrize("confirm", [False, True], ids=["unconfirmed", "confirmed"])
def test_a_move_loses_nothing_while_a_quorum_queue_pauses(own_broker, proxy, make_queue, confirm):
    queue, empty = make_queue("quorum"), make_queue()
    channel = proxy.connect().channel(confirm=confirm)
    channel.publish(queue, b"0")
    eventually(lambda: own_broker.count(queue) == 1)
    with own_broker.paused(queue):
        channel.publish_all(queue, numbered(1, 101))
        channel.send("basic.get", queue=empty)
        # Longer than any wait that the proxy has before it closes a lane.
        time.sleep(2)
    channel.expect("basic.get-empty")
    assert [message.body for message in own_broker.take(queue, 101)] == numbered(0, 101)

"""pika, unmodified, over each of RabbitMQ's extensions."""

import os

import pika
import pika.exceptions
import pytest

from harness import eventually, unique


@pytest.fixture
def connect(proxy):
    connections = []

    def connect():
        connections.append(pika.BlockingConnection(pika.URLParameters(proxy.url)))
        return connections[-1]

    yield connect
    for connection in connections:
        connection.close()


@pytest.fixture
def channel(connect):
    return connect().channel()


def wait(check, *connections):
    def done():
        for connection in connections:
            connection.process_data_events(0.02)
        return check()

    return eventually(done)


def collect(channel, queue, **options):
    received = []
    channel.basic_consume(queue, lambda _, *message: received.append(message), **options)
    return received


def test_publish_and_consume_with_properties(channel, queue):
    body = os.urandom(400_000)
    properties = pika.BasicProperties(content_type="x/y", delivery_mode=2, headers={"n": 1, "nested": {"a": ["b"]}})
    channel.basic_publish("", queue, body, properties)
    received = collect(channel, queue)
    [(method, arrived, arrived_body)] = wait(lambda: received, channel.connection)
    assert (vars(arrived), arrived_body) == (vars(properties), body)
    channel.basic_ack(method.delivery_tag)
    channel.close()
    assert channel.connection.channel().basic_get(queue) == (None, None, None)


def test_confirms_returns_and_a_nack_from_the_broker(channel, make_queue):
    queue = make_queue(arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    channel.confirm_delivery()
    channel.basic_publish("", queue, b"fits")
    with pytest.raises(pika.exceptions.NackError):
        channel.basic_publish("", queue, b"too many")
    with pytest.raises(pika.exceptions.UnroutableError) as returned:
        channel.basic_publish("", unique("nowhere"), b"lost", mandatory=True)
    assert [(message.method.reply_code, message.body) for message in returned.value.messages] == [(312, b"lost")]


def test_nack_reject_and_recover(channel, node, make_queue):
    dead = make_queue()
    queue = make_queue(arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead})
    node.fill(queue, [b"a", b"b"])
    tags = [channel.basic_get(queue)[0].delivery_tag for _ in range(2)]
    channel.basic_nack(tags[-1], multiple=True, requeue=True)
    method, _, body = channel.basic_get(queue)
    assert (method.redelivered, method.delivery_tag, body) == (True, 3, b"a")
    channel.basic_reject(method.delivery_tag, requeue=False)
    assert node.take(dead, 1)[0].body == b"a"
    assert channel.basic_get(queue)[2] == b"b"
    channel.basic_recover(requeue=True)
    assert channel.basic_get(queue)[2] == b"b"


def test_prefetch_limits_deliveries(channel, node, queue):
    node.fill(queue, [b"job"] * 10)
    channel.basic_qos(prefetch_count=3)
    received = collect(channel, queue)
    wait(lambda: len(received) == 3, channel.connection)
    assert node.count(queue) == 7
    channel.basic_ack(2, multiple=True)
    wait(lambda: len(received) == 5, channel.connection)
    assert node.count(queue) == 5


def test_transactions(channel, node, queue):
    channel.tx_select()
    channel.basic_publish("", queue, b"undone")
    channel.tx_rollback()
    channel.basic_publish("", queue, b"done")
    assert node.count(queue) == 0
    channel.tx_commit()
    method, _, body = channel.basic_get(queue)
    assert (body, method.message_count) == (b"done", 0)
    channel.basic_ack(method.delivery_tag)
    channel.tx_rollback()
    # The rollback made the tag valid again.
    channel.basic_ack(method.delivery_tag)
    channel.tx_commit()
    channel.close()
    assert node.count(queue) == 0


def test_exchange_bindings(channel, queue):
    source, destination = unique("source"), unique("destination")
    channel.exchange_declare(source, "topic")
    channel.exchange_declare(destination, "fanout")
    channel.exchange_bind(destination, source, "a.*")
    channel.queue_bind(queue, destination)
    channel.confirm_delivery()
    channel.basic_publish(source, "a.b", b"routed", mandatory=True)
    channel.exchange_unbind(destination, source, "a.*")
    with pytest.raises(pika.exceptions.UnroutableError):
        channel.basic_publish(source, "a.b", b"not routed", mandatory=True)
    channel.queue_unbind(queue, destination)
    assert channel.queue_purge(queue).method.message_count == 1
    channel.exchange_delete(source)
    channel.exchange_delete(destination)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="404"):
        channel.exchange_declare(source, passive=True)


def test_the_broker_cancels_a_consumer_whose_queue_is_deleted(connect, channel, queue):
    cancelled = []
    channel.add_on_cancel_callback(lambda frame: cancelled.append(frame.method.consumer_tag))
    collect(channel, queue, consumer_tag="mine")
    connect().channel().queue_delete(queue)
    assert wait(lambda: cancelled, channel.connection) == ["mine"]
    channel.basic_qos(prefetch_count=1)


def test_direct_reply_to(connect, queue):
    server = connect().channel()

    def answer(channel, _method, properties, body):
        channel.basic_publish("", properties.reply_to, body.upper())

    server.basic_consume(queue, answer, auto_ack=True)
    callers = [connect().channel() for _ in range(3)]
    replies = [collect(caller, "amq.rabbitmq.reply-to", auto_ack=True) for caller in callers]
    for caller, word in zip(callers, [b"one", b"two", b"three"], strict=True):
        caller.basic_publish("", queue, word, pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))
    wait(lambda: all(replies), server.connection, *(caller.connection for caller in callers))
    assert [[body for _, _, body in received] for received in replies] == [[b"ONE"], [b"TWO"], [b"THREE"]]


def test_blocked_and_unblocked(own_broker, channel, queue):
    events = []
    connection = channel.connection
    connection.add_on_connection_blocked_callback(lambda _, frame: events.append(frame.method.reason))
    connection.add_on_connection_unblocked_callback(lambda *_: events.append("unblocked"))
    with own_broker.memory_alarm():
        channel.basic_publish("", queue, b"waits")
        assert wait(lambda: events, connection) == ["low on memory"]
    wait(lambda: events[-1] == "unblocked", connection)
    assert own_broker.take(queue, 1)[0].body == b"waits"


def test_a_wrong_password_is_reported_as_such(proxy):
    with pytest.raises(pika.exceptions.ProbableAuthenticationError, match=r"403.*Login was refused"):
        pika.BlockingConnection(pika.URLParameters(proxy.url.replace(":guest@", ":wrong@")))

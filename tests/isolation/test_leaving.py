"""A client that goes gives back what it held, and keeps what it did."""

import pytest

from harness import eventually, frame, stays


def leave(channel, how):
    if how == "channel close":
        channel.close()
    elif how == "mistake":
        channel.client.write(frame(7, 1))
        channel.client.expect_closed()
    else:
        getattr(channel.client, how)()


def settles_at(node, queue, count):
    def reached():
        assert (found := node.count(queue)) == count, f"the queue holds {found}"
        return True

    eventually(lambda: node.consumers(queue) == 0, "the consumer to end")
    eventually(reached, f"{count} messages")
    stays(reached, seconds=0.3)


@pytest.mark.parametrize("how", ["channel close", "close", "drop", "crash", "mistake"])
def test_unacked_messages_are_requeued_and_consumers_end(proxy, relay, node, queue, bystanders, how):
    node.fill(queue, [b"%d" % index for index in range(10)])
    channel = proxy.connect().channel()
    channel.get(queue, no_ack=False)
    channel.consume(queue, prefetch=20)
    channel.ack(channel.deliveries(9)[2], multiple=True)
    relay.link_of("basic.ack")
    leave(channel, how)
    settles_at(node, queue, 6)
    assert [(message.body, message.redelivered) for message in node.take(queue, 6)] == [
        (b"%d" % index, True) for index in range(4, 10)
    ]
    proxy.wait_for_metric("amqplug_consumers", 0)
    bystanders.check()


def test_the_next_consumer_sees_requeued_messages_right_after_close_ok(proxy, node, queue):
    node.fill(queue, [b"job"])
    for _ in range(20):
        with proxy.connect() as client:
            channel = client.channel()
            channel.consume(queue, exclusive=True)
            assert channel.delivery().body == b"job"


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("how", ["channel close", "close", "drop"])
def test_a_burst_of_publishes_before_leaving_is_kept(start_proxy, node, make_queue, kind, how):
    proxy, queue = start_proxy(), make_queue(kind)
    for count in (1, 10, 100, 300):
        channel = proxy.connect().channel()
        channel.publish_all(queue, [b"x"] * count, delivery_mode=2)
        leave(channel, how)
    settles_at(node, queue, 411)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("how", ["channel close", "close", "drop"])
def test_a_burst_of_acks_before_leaving_is_kept(start_proxy, node, make_queue, kind, how):
    proxy, queue = start_proxy(), make_queue(kind)
    node.fill(queue, [b"x"] * 205)
    channel = proxy.connect().channel()
    channel.consume(queue, prefetch=205)
    acked = channel.deliveries(205)[:200]
    channel.client.write(b"".join(channel.frame("basic.ack", delivery_tag=message.delivery_tag) for message in acked))
    leave(channel, how)
    settles_at(node, queue, 5)


def test_a_half_sent_message_goes_nowhere(proxy, relay, node, queue, bystanders):
    channel = proxy.connect().channel()
    channel.client.write(channel.message(queue, b"whole") + channel.message(queue, bytes(300_000))[:200_000])
    channel.client.drop()
    settles_at(node, queue, 1)
    assert len(relay.sent("basic.publish", routing_key=queue)) == 1
    bystanders.check()


def test_an_open_transaction_is_rolled_back(proxy, node, queue):
    node.fill(queue, [b"kept"])
    channel = proxy.connect().channel()
    channel.call("tx.select")
    channel.ack(channel.get(queue, no_ack=False))
    channel.publish(queue, b"never committed")
    channel.client.drop()
    settles_at(node, queue, 1)
    assert node.take(queue, 1)[0].body == b"kept"


def test_a_commit_sent_just_before_leaving_is_kept(proxy, node, queue):
    channel = proxy.connect().channel()
    channel.call("tx.select")
    channel.client.write(channel.message(queue) + channel.frame("tx.commit"))
    channel.client.drop()
    settles_at(node, queue, 1)


def test_an_auto_delete_queue_goes_with_its_consumer(proxy, node):
    channel = proxy.connect().channel()
    queue = channel.declare(durable=True, auto_delete=True)
    channel.consume(queue)
    channel.client.crash()
    eventually(lambda: not node.exists(queue))


def test_everything_is_freed_once_all_have_left(start_proxy, relay, node, queue, workers):
    proxy = start_proxy('[pool]\nidle_timeout = "300ms"', workers=workers)
    descriptors = proxy.descriptors()
    for how in ["close", "drop", "crash", "mistake"] * 5:
        client = proxy.connect()
        client.channel(confirm=True).publish_confirmed(queue)
        channel = client.channel()
        channel.declare(exclusive=True)
        channel.consume(queue)
        leave(channel, how)
    for gauge in ("clients", "channels", "consumers", "links", "buffered_bytes"):
        proxy.wait_for_metric(f"amqplug_{gauge}", 0)
    eventually(lambda: not relay.open_links and proxy.descriptors() <= descriptors)
    settles_at(node, queue, 20)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_a_request_with_a_direct_reply_address_is_kept(proxy, node, queue, bystanders, how):
    replies = "amq.rabbitmq.reply-to"
    channel = proxy.connect().channel()
    consume = channel.frame("basic.consume", queue=replies, consumer_tag="replies", no_ack=True, nowait=True)
    channel.client.write(consume + channel.message(queue, reply_to=replies))
    leave(channel, how)
    settles_at(node, queue, 1)
    proxy.wait_for_metric("amqplug_consumers", 0)

"""A memory alarm blocks publishers, and only them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import MIB, eventually, stays, unique
from harness.memory import closed_for_memory


def blocked_publisher(proxy, queue):
    channel = proxy.connect().channel(confirm=True)
    channel.publish(queue, b"waits")
    assert "memory" in channel.client.expect("connection.blocked").reason
    return channel


def test_publishers_are_told_and_nobody_else(own_broker, proxy, queue, bystanders):
    untellable = proxy.connect(capabilities=[]).channel(confirm=True)
    with own_broker.memory_alarm():
        publishers = [blocked_publisher(proxy, queue) for _ in range(3)]
        untellable.publish(queue, b"waits")
        assert untellable.poll() is None
    for channel in publishers:
        assert channel.client.expect().name == "connection.unblocked"
    for channel in [*publishers, untellable]:
        assert channel.confirms() == {1: True}
        assert not channel.client.inbox[0]
    assert own_broker.count(queue) == 4
    bystanders.check()
    proxy.wait_for_metric("amqplug_blocked_links", 0)


def test_consumers_drain_a_queue_during_the_alarm(own_broker, proxy, make_queue):
    queue, other = make_queue(), make_queue()
    own_broker.fill(queue, [b"job"] * 60)
    consuming, waiting = proxy.connect().channel(), proxy.connect().channel()
    consuming.consume(queue, prefetch=1)
    # This one is on the shared link when that is blocked.
    waiting.call("basic.qos", prefetch_count=1)
    with own_broker.memory_alarm():
        blocked_publisher(proxy, other)
        blocked_publisher(proxy, other)
        for _ in range(20):
            consuming.ack(consuming.delivery())
        consuming.client.close()
        waiting.consume(queue)
        for _ in range(20):
            waiting.ack(waiting.delivery())
        waiting.client.close()
        with proxy.connect() as newcomer:
            channel = newcomer.channel()
            channel.declare(queue, durable=True)
            channel.call("queue.bind", queue=queue, exchange="amq.direct")
            channel.consume(queue, prefetch=1)
            for _ in range(20):
                channel.ack(channel.delivery())
        assert own_broker.count(queue) == 0


def test_a_client_that_published_just_before_the_alarm_can_still_consume(own_broker, proxy, queue):
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed(queue, b"earlier")
    with own_broker.memory_alarm():
        for _ in range(2):
            blocked_publisher(proxy, unique("nowhere"))
        assert channel.get(queue).body == b"earlier"
        channel.client.close()


def test_publishers_wait_together(own_broker, proxy, relay, queue, workers):
    with own_broker.memory_alarm():
        publishers = [blocked_publisher(proxy, queue) for _ in range(20)]
        assert len([link for link in relay.links if link.received("connection.blocked")]) <= workers
        assert len(relay.links) <= 3 * workers
    for channel in publishers:
        assert channel.confirms() == {1: True}


def test_a_blocked_publisher_meets_backpressure_and_keeps_its_connection(own_broker, start_proxy, queue):
    proxy = start_proxy("[pool]\nheartbeat = 1")
    before = proxy.memory()
    channel = proxy.connect(heartbeat=1).channel(confirm=True)
    channel.client.keep_alive()
    with ThreadPoolExecutor(1) as pool:
        with own_broker.memory_alarm():
            publishing = pool.submit(channel.publish_all, queue, [bytes(MIB)] * 64)
            channel.client.expect("connection.blocked")
            # Past every heartbeat time-out, while the client's own heartbeats are stuck behind its publishes.
            stays(lambda: not publishing.done(), seconds=4)
            assert proxy.peak_memory() - before < 28 * MIB
        publishing.result()
    assert channel.confirms() == dict.fromkeys(range(1, 65), True)
    assert channel.client.heartbeats_received >= 2


def test_a_blocked_publisher_that_leaves_loses_nothing(own_broker, proxy, queue, bystanders):
    with own_broker.memory_alarm():
        for _ in range(3):
            blocked_publisher(proxy, queue).client.drop()
    eventually(lambda: own_broker.count(queue) == 3)
    proxy.wait_for_metric("amqplug_clients", len(bystanders))
    bystanders.check()


def test_a_blocked_client_that_stops_reading_does_not_prolong_the_alarm(own_broker, proxy, make_queue, bystanders):
    queue, other = make_queue(), make_queue()
    own_broker.fill(queue, [bytes(MIB)] * 25)
    channel = proxy.connect(receive_buffer=65536).channel()
    # While this one holds the queue, the blocked client is sent nothing.
    holder = own_broker.connect().channel()
    holder.consume(queue)
    holder.deliveries(25)
    channel.consume(queue, no_ack=True)
    with own_broker.memory_alarm():
        channel.publish(other)
        channel.client.expect("connection.blocked")
        holder.client.close()
        eventually(lambda: proxy.metric("amqplug_buffered_bytes") > MIB // 2, "the deliveries to pile up")
    bystanders.check()
    channel.deliveries(25)
    channel.client.expect("connection.unblocked")


@pytest.mark.parametrize(("clients", "size"), [(60, 300_000), (400, 15_000)])
def test_a_crowd_of_blocked_publishers_leaves_room_for_consumers(own_broker, start_proxy, make_queue, clients, size):
    proxy, queue, other = start_proxy('[limits]\nbuffer_total = "4MiB"'), make_queue(), make_queue()
    own_broker.fill(queue, [bytes(MIB // 4)] * 4)
    with own_broker.memory_alarm():
        first, crowd = blocked_publisher(proxy, other), [proxy.connect().channel(confirm=True) for _ in range(clients)]
        for channel in crowd:
            channel.publish(other, bytes(size))
            channel.client.expect("connection.blocked")
        assert proxy.metric("amqplug_buffered_bytes") < 4 * MIB
        consumer = proxy.connect().channel()
        consumer.consume(queue, prefetch=1)
        for _ in range(4):
            consumer.ack(consumer.delivery())
    assert all(channel.confirms() == {1: True} for channel in [first, *crowd])
    assert own_broker.count(other) == 1 + clients


def test_a_crowd_whose_small_first_publishes_do_not_fit_is_cut_short(own_broker, start_proxy, make_queue):
    proxy, queue, other = start_proxy('[limits]\nbuffer_total = "1MiB"'), make_queue(), make_queue()
    own_broker.fill(queue, [bytes(MIB // 4)] * 4)
    with own_broker.memory_alarm():
        crowd = [blocked_publisher(proxy, other)]
        while len(crowd) < 2000 and not closed_for_memory(proxy):
            crowd.append(channel := proxy.connect().channel(confirm=True))
            channel.publish(other, bytes(900))
            channel.client.expect("connection.blocked")
        closed = crowd[-1].client.expect_closed()
        assert (closed.code, "limits.buffer_total" in closed.text) == (506, True)
        assert proxy.metric("amqplug_buffered_bytes") < MIB
        consumer = proxy.connect().channel()
        consumer.consume(queue, prefetch=1)
        for _ in range(4):
            consumer.ack(consumer.delivery())
    kept = len(crowd) - closed_for_memory(proxy)
    assert all(channel.confirms() == {1: True} for channel in crowd[:kept])
    assert own_broker.count(other) == kept

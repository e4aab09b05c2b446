"""A client is closed only if it sits on memory that others wait for."""

from harness import MIB, ConnectionClosed, eventually, stays
from harness.memory import all_but_the_end, check_peak, closed_for_memory, meanwhile, wait_until_full


def limits(wait):
    return f'[limits]\nbuffer_total = "64MiB"\nmemory_wait = "{wait}"\n'


def run_out_of_patience(proxy):
    """Nobody has been closed so far. From now on the wait is short."""
    wait_until_full(proxy)
    clients = proxy.metric("amqplug_clients_accepted_total")
    stays(lambda: proxy.metric("amqplug_clients") == clients and not closed_for_memory(proxy), "nobody being closed")
    proxy.reload(limits("2s"))


def sleeper(proxy, node, queue, size):
    """A consumer that is sent one message, and reads none of it."""
    channel = proxy.connect(receive_buffer=65536).channel()
    channel.consume(queue)
    node.fill(queue, [bytes(size)])
    return channel


def test_nobody_is_closed_while_nobody_waits(start_proxy, node, queue):
    proxy = start_proxy(limits("1s"))
    consumer, publisher = sleeper(proxy, node, queue, 12 * MIB), proxy.connect().channel(confirm=True)
    end = all_but_the_end(publisher, "nowhere", 8 * MIB)
    stays(lambda: proxy.metric("amqplug_clients") == 2, seconds=3)
    assert proxy.metric("amqplug_memory_bytes") > 8 * MIB
    publisher.client.write(end)
    assert publisher.confirms() == {1: True}
    assert len(consumer.delivery().body) == 12 * MIB
    assert proxy.metric("amqplug_memory_waits_total") == 0


def test_consumers_that_read_nothing_make_way(start_proxy, node, make_queue, make_bystander):
    proxy, queues = start_proxy(limits("5m"), workers=2), [make_queue() for _ in range(9)]
    bystander = make_bystander(proxy)
    small = sleeper(proxy, node, make_queue(), 100_000)
    for queue in queues[1:]:
        sleeper(proxy, node, queue, 15 * MIB)
    run_out_of_patience(proxy)
    assert len(sleeper(proxy, node, queues[0], 15 * MIB).delivery().body) == 15 * MIB
    eventually(lambda: 0 < sum(map(node.count, queues[1:])) < 8, "the messages of only some to be requeued")
    assert len(small.delivery().body) == 100_000
    bystander.check()
    check_peak(proxy, 64 * MIB, 15 * MIB)


def test_publishers_that_fell_silent_make_way(start_proxy, make_bystander):
    proxy = start_proxy(limits("5m"), workers=2)
    bystander = make_bystander(proxy)
    small, *large = [proxy.connect().channel(confirm=True) for _ in range(13)]
    end = all_but_the_end(small, "nowhere", 1000)
    with meanwhile(lambda channel: all_but_the_end(channel, "nowhere", 8 * MIB), large):
        run_out_of_patience(proxy)
        proxy.connect().channel(confirm=True).publish_confirmed("nowhere", bytes(8 * MIB))
    refusals = []
    for channel in large:
        try:
            channel.poll(timeout=0)
        except ConnectionClosed as refusal:
            refusals.append(refusal)
    assert 0 < len(refusals) < len(large)
    assert all(refusal.code == 506 and "limits.buffer_total" in refusal.text for refusal in refusals)
    small.client.write(end)
    assert small.confirms() == {1: True}
    bystander.check()
    check_peak(proxy, 64 * MIB, 8 * MIB)

"""Messages that do not fit at once take turns, and nobody is closed."""

import contextlib

import pytest

from harness import MIB, eventually, unique
from harness.memory import all_but_the_end, check_peak, closed_for_memory, flood, meanwhile, wait_until_full

PATTERN = bytes(range(250))


def subscribers(proxy, count, **options):
    """Consumers with a queue each, and the key with which amq.direct reaches them all."""
    key, channels = unique("key"), [proxy.connect(**options).channel() for _ in range(count)]
    for channel in channels:
        queue = channel.declare(exclusive=True)
        channel.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=key)
        channel.consume(queue, no_ack=True)
    return key, channels


@pytest.mark.parametrize(
    ("consumers", "messages", "size", "frame_max"),
    [
        # RabbitMQ 4 takes no message of this size.
        pytest.param(16, 1, 30_000_000, None, marks=pytest.mark.only_on("3.10"), id="30 MB each"),
        pytest.param(12, 1, 12_000_000, 4096, id="small frames"),
        pytest.param(300, 12, 400_000, None, id="hundreds of consumers"),
    ],
)
def test_consumers_that_read_late_get_everything(strained, node, consumers, messages, size, frame_max):
    body = PATTERN * (size // len(PATTERN))

    def read(channel):
        assert all(channel.delivery().body == body for _ in range(messages))

    with strained(largest=size) as proxy:
        key, channels = subscribers(proxy, consumers, frame_max=frame_max, receive_buffer=65536)
        node.fill(key, [body] * messages, exchange="amq.direct")
        wait_until_full(proxy)
        with meanwhile(read, channels):
            pass


def test_40_publishers_send_10_mb_at_once(strained, node, queue):
    body = PATTERN * 40_000
    with strained(largest=len(body)) as proxy:
        channels = [proxy.connect().channel(confirm=True) for _ in range(40)]
        with meanwhile(lambda channel: channel.publish_confirmed(queue, body), channels):
            pass
    assert node.count(queue) == 40
    assert all(node.take(queue, 1)[0].body == body for _ in range(2))


def test_3000_clients_pause_in_the_middle_of_a_message(strained):
    with strained(largest=90_000) as proxy:
        channels = [proxy.connect().channel(confirm=True) for _ in range(3000)]
        ends = [all_but_the_end(channel, "nowhere", 90_000) for channel in channels]
        wait_until_full(proxy)
        proxy.connect().channel(confirm=True).publish_confirmed("nowhere", b"a small one need not wait")
        for channel, end in zip(channels, ends, strict=True):
            channel.client.write(end)
        assert all(channel.confirms() == {1: True} for channel in channels)
    assert proxy.metric("amqplug_memory_waits_total") > 0


def test_large_publishes_wait_out_an_alarm_while_a_consumer_goes_on(own_broker, start_proxy, queue):
    proxy = start_proxy('[limits]\nbuffer_total = "64MiB"', own_broker.url, workers=2)
    own_broker.fill(queue, [bytes(MIB)] * 20)
    publishers = [proxy.connect().channel(confirm=True) for _ in range(24)]
    with contextlib.ExitStack() as alarm:
        alarm.enter_context(own_broker.memory_alarm())
        with meanwhile(flood(1, 10_000_000), publishers):
            eventually(lambda: proxy.metric("amqplug_blocked_links"), "the broker to block")
            wait_until_full(proxy)
            consumer = proxy.connect().channel()
            consumer.consume(queue, prefetch=1)
            for _ in range(20):
                consumer.ack(consumer.delivery())
            alarm.close()
    assert closed_for_memory(proxy) == 0
    check_peak(proxy, 64 * MIB, 10_000_000)

"""The proxy's CPU time grows with the work, and not with its square."""

import random

import pytest

from harness import eventually, header_frame, method_frame
from harness.outage import begin_outage, lose_links, round_trip

FACTOR = 16
# Of the cost of one item, which a square would multiply by FACTOR. Caches and a busy machine account for some.
MOST_GROWTH = 3


def recover_the_consumers_of_one_channel(proxy, broker, count):
    channel = proxy.connect().channel()
    consumes = (channel.frame("basic.consume", queue="jobs", consumer_tag=str(n), nowait=True) for n in range(count))
    channel.client.write(b"".join(consumes))
    round_trip(channel)
    yield
    lose_links(proxy, broker)
    assert broker.seen["basic.consume"] == 2 * count


def recover_the_channels_of_one_client(proxy, broker, count):
    client = proxy.connect()
    for number in range(1, count + 1):
        consume = method_frame(number, "basic.consume", queue="jobs", consumer_tag="only", nowait=True)
        client.write(method_frame(number, "channel.open") + consume)
    proxy.wait_for_metric("amqplug_consumers", count)
    eventually(lambda: broker.seen["basic.consume"] == count)
    yield
    lose_links(proxy, broker)
    assert broker.seen["basic.consume"] == 2 * count


def ack_in_random_order(proxy, broker, count):
    channel, broker.ready = proxy.connect().channel(), count
    channel.send("basic.consume", queue="jobs", consumer_tag="only", nowait=True)
    # The client's codec would take most of the test's time.
    size = count * len(channel.frame("basic.deliver", consumer_tag="only") + header_frame(channel.number, 0))
    with channel.client.socket.makefile("rb") as deliveries:
        assert len(deliveries.read(size)) == size
    ack, tags = channel.frame("basic.ack"), random.Random(1).sample(range(1, count + 1), count)
    acks = b"".join(ack[:-10] + tag.to_bytes(8) + ack[-2:] for tag in tags)
    yield
    channel.client.write(acks)
    round_trip(channel)
    assert broker.seen["basic.ack"] == count


def delete_exchanges_from_a_large_journal(proxy, broker, count):
    channel = proxy.connect().channel()

    def send_all(method, key, names, **fields):
        frames = (channel.frame(method, **{key: str(name)}, nowait=True, **fields) for name in names)
        channel.client.write(b"".join(frames))
        round_trip(channel)

    send_all("exchange.declare", "exchange", ["kept", *range(count)], type="direct")
    send_all("queue.bind", "routing_key", range(4 * count), exchange="kept", queue="jobs")
    yield
    send_all("exchange.delete", "exchange", range(count))
    assert broker.seen["exchange.delete"] == count


def release_held_clients(proxy, broker, count):
    channels = [proxy.connect().channel() for _ in range(count)]
    for channel in channels:
        round_trip(channel)
    begin_outage(proxy, broker)
    proxy.wait_for_metric("amqplug_held_clients", count)
    for channel in channels:
        channel.publish("jobs")
    yield
    broker.resume()
    proxy.wait_for_metric("amqplug_held_clients", 0)
    eventually(lambda: broker.seen["basic.publish"] == count)


# Each prepares, yields, and then does the work that is measured.
CASES = {
    recover_the_consumers_of_one_channel: (16_000, ""),
    recover_the_channels_of_one_client: (16_000, "[limits]\nchannels_per_client = 65535"),
    ack_in_random_order: (400_000, ""),
    delete_exchanges_from_a_large_journal: (4000, ""),
    # They wait for many links, each of which has room for only a few.
    release_held_clients: (3200, "[pool]\nmax_channels = 4"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_cost_of_an_item_does_not_grow_with_their_number(start_proxy, stand_in, case):
    most, config = CASES[case]

    def cost(count):
        proxy = start_proxy(config, stand_in.url, workers=1)
        stand_in.seen.clear()
        steps = case(proxy, stand_in, count)
        next(steps)
        before = proxy.cpu_seconds()
        next(steps, None)
        spent = proxy.cpu_seconds() - before
        proxy.kill()
        print(f"{count}: {spent:.3f} s")
        return spent / count

    few, many = cost(most // FACTOR), cost(most)
    assert many < MOST_GROWTH * few

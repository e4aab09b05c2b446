"""The journal forgets what is deleted or cancelled."""

import pytest

from harness import unique
from harness.outage import lose_links, receives

CHANNELS, PER_CHANNEL, ROUNDS = 25, 40, 100


def life_of_a_queue(channel, number):
    """The frames that make one queue and end it. One in ten is bound and consumed, and goes with its consumer."""
    name = "" if number % 2 else unique("temporary")
    if number % 20 < 2:
        return (
            channel.frame("queue.declare", queue=name, exclusive=True, auto_delete=True, nowait=bool(name))
            + channel.frame("queue.bind", exchange="amq.direct", routing_key=unique("key"), nowait=True)
            + channel.frame("basic.consume", consumer_tag=f"tag-{number}", nowait=True)
            + channel.frame("basic.cancel", consumer_tag=f"tag-{number}")
        )
    return channel.frame("queue.declare", queue=name, exclusive=True) + channel.frame("queue.delete")


@pytest.mark.timeout(1200)
def test_memory_is_flat_after_100_000_temporary_queues(start_proxy, relay, node):
    proxy = start_proxy()
    client = proxy.connect()
    keeper = client.channel()
    kept = keeper.declare(unique("kept"), exclusive=True)
    keeper.consume(kept)
    channels, memory = [client.channel() for _ in range(CHANNELS)], []
    for finished in range(ROUNDS):
        numbers = range(finished * PER_CHANNEL, (finished + 1) * PER_CHANNEL)
        for channel in channels:
            client.write(b"".join(life_of_a_queue(channel, number) for number in numbers))
        for channel in channels:
            ended = 0
            while ended < PER_CHANNEL:
                ended += channel.expect().name in ("queue.delete-ok", "basic.cancel-ok")
        memory.append(proxy.memory())
    print(f"resident bytes after 10,000 queues: {memory[9]}; after 100,000: {memory[-1]}")
    assert memory[-1] <= max(memory[:10]) + (1 << 20), f"memory grew: {memory[::10]}"

    declared = len(relay.sent("queue.declare"))
    lose_links(proxy, relay)
    receives(keeper, node, kept)
    assert {method.queue for method in relay.sent("queue.declare")[declared:]} == {kept}

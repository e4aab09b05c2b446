"""Reaping leaves nothing behind."""

from harness import eventually
from harness.outage import is_undisturbed, plugin

CLIENTS, CHANNELS, CONSUMERS, ROUNDS = 10, 5, 10, 20
PER_ROUND = CLIENTS * CHANNELS * CONSUMERS


def test_usage_is_flat_after_10_000_reapings(start_proxy, relay, node, queue):
    proxy = start_proxy(plugin("consumer-reaper", stalled_after="200ms", action="cancel"))
    # Spare messages, so that each new consumer gets one at once.
    node.fill(queue, [b"job"] * 2 * PER_ROUND)
    # Half of the clients stay throughout. The others are reaped, crash, and are replaced.
    clients, usage = [], []
    for finished in range(1, ROUNDS + 1):
        while len(clients) < CLIENTS:
            client = proxy.connect()
            clients.append([client.channel() for _ in range(CHANNELS)])
        channels = [channel for client in clients for channel in client]
        for channel in channels:
            channel.call("basic.qos", prefetch_count=1)
            channel.client.write(channel.frame("basic.consume", queue=queue) * CONSUMERS)
        for channel in channels:
            tags = {channel.expect("basic.consume-ok").consumer_tag for _ in range(CONSUMERS)}
            assert {channel.expect("basic.cancel").consumer_tag for _ in tags} == tags
            channel.deliveries(CONSUMERS)
            assert is_undisturbed(channel)
        assert proxy.metric("amqplug_plugin_consumer_reaper_reaped_total") == finished * PER_ROUND
        usage.append(
            {
                "threads": proxy.threads(),
                "descriptors": proxy.descriptors(),
                "memory": proxy.memory(),
                "broker channels": sum(len(link.channels) for link in relay.links),
            }
        )
        while len(clients) > CLIENTS // 2:
            clients.pop()[0].client.crash()
    eventually(lambda: (node.count(queue), node.consumers(queue)) == (2 * PER_ROUND, 0))
    assert proxy.metric("amqplug_consumers") == 0
    print("after 2,500:", usage[4], "after 10,000:", usage[-1])
    for what, slack in {"threads": 0, "descriptors": CLIENTS, "memory": 1 << 20, "broker channels": 25}.items():
        series = [sample[what] for sample in usage]
        assert min(series[-3:]) <= max(series[:5]) + slack, f"{what} grew: {series}"

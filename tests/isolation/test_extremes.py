"""Every limit and time at either end of its range still carries traffic."""

import pytest

LEAST = """
[auth]
recheck_after = "0s"
[pool]
idle_timeout = "0s"
max_channels = 1
heartbeat = 0
[limits]
heartbeat = 0
frame_size = 4096
message_size = 20000
table_depth = 2
channels_per_client = 1
clients = 1
links = 2
buffer_per_client = "4KiB"
buffer_total = "64KiB"
max_hold = "1ms"
"""
MOST = """
[auth]
recheck_after = "87600h"
[pool]
idle_timeout = "87600h"
connect_timeout = "87600h"
max_channels = 65535
heartbeat = 65535
[limits]
handshake_timeout = "87600h"
heartbeat = 65535
frame_size = "128MiB"
message_size = "2GiB"
table_depth = 1000
channels_per_client = 65535
clients = 100000000
links = 100000000
buffer_per_client = "1024GiB"
buffer_total = "1024GiB"
max_hold = "87600h"
"""


@pytest.mark.parametrize("config", [LEAST, MOST], ids=["least", "most"])
def test_clients_publish_consume_and_leave(start_proxy, node, queue, config):
    proxy = start_proxy(config)
    bodies = [bytes([index]) * 20_000 for index in range(10)]
    for _ in range(2):
        with proxy.connect(heartbeat=65535) as client:
            channel = client.channel(client.tune.channel_max, confirm=True)
            channel.declare(queue, durable=True)
            for body in bodies:
                channel.publish_confirmed(queue, body)
            channel.declare(exclusive=True)
            channel.consume(queue, prefetch=1)
            for body in bodies:
                delivery = channel.delivery()
                assert delivery.body == body
                channel.ack(delivery)
        proxy.wait_for_metric("amqplug_clients", 0)
    assert node.count(queue) == 0
    assert proxy.stop() == 0

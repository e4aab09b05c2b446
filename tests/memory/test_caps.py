"""Under a cap that the kernel enforces."""

import pytest

from harness import MIB
from harness.cap import can_make_cgroups
from harness.memory import check_peak, flood, meanwhile, wait_until_full
from harness.outage import begin_outage, round_trip


@pytest.mark.parametrize(
    ("cap", "config", "limit"),
    [(80, "", 16), (256, "", 96), (2200, "", 1024), (256, '[limits]\nbuffer_total = "128MiB"', 128)],
    ids=["least", "half of the rest", "most", "a setting wins"],
)
def test_the_default_limit_follows_the_cgroup(start_proxy, cap, config, limit):
    if not can_make_cgroups():
        pytest.skip("this process may not make a memory cgroup below its own")
    assert start_proxy(config, memory_cap=cap * MIB).metric("amqplug_memory_limit_bytes") == limit * MIB


def test_a_flood_in_an_outage_is_survived(start_proxy, relay):
    # Only a cgroup tells the proxy of the cap.
    config = "" if can_make_cgroups() else '[limits]\nbuffer_total = "96MiB"'
    proxy = start_proxy(config, memory_cap=256 * MIB, workers=2)
    channels = [proxy.connect().channel(confirm=True) for _ in range(100)]
    for channel in channels:
        round_trip(channel)
    begin_outage(proxy, relay)
    with meanwhile(flood(60, 60_000), channels):
        wait_until_full(proxy)
        relay.resume()
    assert all(channel.client.expect().name == "connection.blocked" for channel in channels)
    check_peak(proxy, 96 * MIB, 60_000)

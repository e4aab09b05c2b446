"""Freed memory is back with the system within 20 s."""

from harness import MIB, eventually, method_frame
from harness.memory import flood, meanwhile, wait_until_full
from harness.outage import begin_outage, round_trip

SLACK = 16 * MIB


def comes_back_to(proxy, before):
    assert proxy.peak_memory() > before + 4 * SLACK, "the load took too little to show anything"

    def is_back():
        kept = proxy.memory() - before
        assert kept < SLACK, f"{kept / MIB:.0f} MiB are kept"
        return True

    eventually(is_back, "the memory to be given back", timeout=20)


def test_after_an_outage(start_proxy, relay):
    proxy = start_proxy('[limits]\nbuffer_total = "512MiB"', workers=2)
    channels = [proxy.connect().channel(confirm=True) for _ in range(40)]
    for channel in channels:
        round_trip(channel)
    before = proxy.memory()
    begin_outage(proxy, relay)
    with meanwhile(flood(400, 8000), channels):
        wait_until_full(proxy)
        relay.resume()
    comes_back_to(proxy, before)


def test_after_many_channels_have_gone(start_proxy, stand_in):
    proxy = start_proxy('[limits]\nbuffer_total = "1GiB"', stand_in.url, workers=2)
    opens = b"".join(method_frame(number, "channel.open") for number in range(1, 2048))
    before, hogs = proxy.memory(), []
    for _ in range(120):
        hogs.append(proxy.connect())
        hogs[-1].write(opens)
        # It stays, so that what is freed lies between things in use.
        proxy.connect().channel()
    proxy.wait_for_metric("amqplug_channels", 120 * 2048)
    for hog in hogs:
        hog.drop()
    proxy.wait_for_metric("amqplug_channels", 120)
    comes_back_to(proxy, before)

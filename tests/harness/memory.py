"""Loads on the proxy's memory, and what it promises under them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from .client import Channel, Client
from .proxy import Proxy
from .support import MIB, wait_until_stuck

T = TypeVar("T")

# What the process may take beyond limits.buffer_total and one largest message.
OVERHEAD = 45 * MIB


def check_peak(proxy: Proxy, limit: int, largest: int = 0) -> None:
    peak, allowed = proxy.peak_memory() / MIB, (limit + largest + OVERHEAD) / MIB
    print(f"peak {peak:.0f} MiB of {allowed:.0f}")
    assert peak <= allowed, f"the peak was {peak:.0f} MiB, and {allowed:.0f} are allowed"


def wait_until_full(proxy: Proxy) -> None:
    """Waits until the proxy has taken in all that it will."""
    wait_until_stuck(lambda: proxy.peak_memory() // MIB)


def closed_for_memory(proxy: Proxy) -> int:
    return int(proxy.metric("amqplug_clients_closed_total", code="506"))


@contextlib.contextmanager
def meanwhile(work: Callable[[T], object], items: Sequence[T]) -> Iterator[None]:
    """Works on all items at once, since the proxy chooses whose turn it is. The block's end waits for them."""
    with ThreadPoolExecutor(len(items)) as pool:
        jobs = [pool.submit(work, item) for item in items]
        try:
            yield
            for job in jobs:
                job.result()
        except BaseException:
            # Otherwise the failure would wait for every thread to run out of patience.
            for client in list(Client.instances):
                client.crash()
            raise


def flood(count: int, size: int) -> Callable[[Channel], None]:
    """Work for `meanwhile`: publishes that must all be confirmed. No queue takes them, which spares the broker."""

    def publish(channel: Channel) -> None:
        channel.publish_all("nowhere", [bytes(size)] * count)
        assert all(channel.confirms().values())

    return publish


def all_but_the_end(channel: Channel, routing_key: str, size: int) -> bytes:
    """Sends a message without its last bytes, and returns those."""
    frames = channel.message(routing_key, bytes(size))
    channel.client.write(frames[:-10])
    return frames[-10:]

"""Each load meets a proxy with 64 MiB, and two neighbours who must come through it."""

import contextlib
import threading

import pytest

from harness import MIB
from harness.memory import check_peak, meanwhile

LIMIT = 64 * MIB
# More than the sockets take, so that some of it waits in the proxy.
UNREAD = [bytes([number]) * (MIB // 4) for number in range(32)]


@pytest.fixture
def strained(start_proxy, node, make_queue):
    """Gives a proxy for a block. One neighbour works all the while, and another reads nothing until the end."""

    @contextlib.contextmanager
    def start(largest=0, config="", upstream=None, **login):
        # Only test_last_resort.py depends on the clock.
        limits = f'[limits]\nbuffer_total = {LIMIT}\nhandshake_timeout = "5m"\nmemory_wait = "5m"\n'
        proxy = start_proxy(limits + config, upstream or node.url, workers=2)
        jobs, unread, over = make_queue(), make_queue(), threading.Event()
        node.fill(unread, UNREAD)
        sleeper = proxy.connect(receive_buffer=65536, **login).channel()
        sleeper.consume(unread, no_ack=True)
        worker = proxy.connect(**login).channel(confirm=True)
        worker.consume(jobs, prefetch=1)

        def work(channel):
            is_last = False
            while not is_last:
                is_last = over.wait(0.05)
                channel.publish_confirmed(jobs, b"job")
                channel.ack(channel.delivery())

        with meanwhile(work, [worker]):
            yield proxy
            over.set()
        assert all(sleeper.delivery().body == body for body in UNREAD)
        check_peak(proxy, LIMIT, largest)

    return start

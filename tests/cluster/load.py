"""Numbered, confirmed load through the proxy, and the measurement of its pauses."""

import contextlib
import itertools
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from harness import PATIENCE, Broker, Channel, Closed, Disconnected, Proxy, eventually

BATCH, PERIOD = 5, 0.02
PROBE_PERIOD, PROBES_AT_ONCE = 0.05, 20
STALL = 1.0
PROBE = b"probe"
OUTAGE = 8 * PATIENCE


@dataclass
class Pause:
    """Seconds, for the client that fared worst."""

    silence: float
    after_ready: float

    def __str__(self) -> str:
        return f"silent for {self.silence:.2f} s; resumed {self.after_ready:.2f} s after a broker was ready"


class Load:
    """Publishers and consumers with no recovery code, a thread and a connection each. Any error fails the test."""

    def __init__(self, proxy: Proxy, queue: str, pairs: int) -> None:
        self.queue = queue
        self.consumed: list[bytes] = []
        self.publishers = [proxy.connect().channel(confirm=True) for _ in range(pairs)]
        self.consumers = [proxy.connect().channel() for _ in range(pairs)]
        # For each client, when it got a confirm or a message.
        self._progress: dict[Channel, list[float]] = {channel: [] for channel in self.publishers + self.consumers}
        self._stop_publishing, self._stop_consuming = threading.Event(), threading.Event()
        threads = ThreadPoolExecutor(2 * pairs)
        self._publishing = [threads.submit(self._publish, *pair) for pair in enumerate(self.publishers)]
        self._consuming = [threads.submit(self._consume, channel) for channel in self.consumers]
        threads.shutdown(wait=False)

    def outcomes(self, acked: bool) -> set[bytes]:
        return {
            b"%d:%d" % (index, number)
            for index, channel in enumerate(self.publishers)
            for number, outcome in channel.settled.items()
            if outcome == acked
        }

    def wait_until_flowing(self) -> None:
        """Every client makes new progress."""
        enough = {channel: len(times) + 20 for channel, times in self._progress.items()}
        self._wait(lambda: all(len(self._progress[channel]) >= enough[channel] for channel in enough), "traffic")

    def finish(self) -> None:
        """Requires every publish to be settled once, and every confirmed message to have been consumed."""
        self._stop_publishing.set()
        for thread in self._publishing:
            thread.result()
        confirmed = self.outcomes(acked=True)
        self._wait(lambda: confirmed <= set(self.consumed), "every confirmed message to be consumed")
        self._stop_consuming.set()
        for thread in self._consuming:
            thread.result()
        for channel in self._progress:
            channel.close()
            assert not channel.client.poll("basic.ack", "basic.nack", channel=channel.number, timeout=0)
        repeats = len(self.consumed) - len(set(self.consumed))
        print(f"{len(confirmed)} confirmed, 0 missing, {len(self.outcomes(acked=False))} nacked, {repeats} repeated")

    def pause(self, brokers: list[Broker], failure: Callable[[], object]) -> Pause:
        """Runs `failure`, and compares the clients' longest silence with when one of `brokers` could first serve."""
        self.wait_until_flowing()
        began = time.monotonic()
        with probing(brokers, self.queue) as served:
            failure()
            self.wait_until_flowing()
            ended = time.monotonic()
            self._wait(lambda: any(start > ended for start, _ in served), "a direct publish")
        pauses = []
        for times in self._progress.values():
            gaps = (gap for gap in itertools.pairwise(times[:]) if gap[1] > began and gap[0] < ended)
            stopped, resumed = max(gaps, key=lambda gap: gap[1] - gap[0])
            ends = sorted(end for start, end in served if start > stopped)
            # A probe can slip through as the failure begins, before the broker stalls the rest as well.
            stalls = [end for last, end in itertools.pairwise(ends) if end - last > STALL and end < resumed + STALL / 4]
            ready = max([ends[0], *stalls])
            pauses.append(Pause(resumed - stopped, max(resumed - ready, 0)))
        return Pause(max(pause.silence for pause in pauses), max(pause.after_ready for pause in pauses))

    def _wait(self, check: Callable[[], bool], what: str) -> None:
        def done() -> bool:
            _raise_errors(self._publishing + self._consuming)
            return check()

        eventually(done, what, OUTAGE)

    def _publish(self, index: int, channel: Channel) -> None:
        while not self._stop_publishing.wait(PERIOD):
            numbers = range(channel.published + 1, channel.published + 1 + BATCH)
            channel.publish_all(self.queue, [b"%d:%d" % (index, n) for n in numbers], delivery_mode=2)
            if channel.confirms(OUTAGE)[channel.published]:
                self._progress[channel].append(time.monotonic())

    def _consume(self, channel: Channel) -> None:
        channel.consume(self.queue, prefetch=20)
        tags = itertools.count(1)
        while not self._stop_consuming.is_set():
            if delivery := channel.poll():
                assert delivery.name == "basic.deliver" and delivery.delivery_tag == next(tags), delivery
                if delivery.body != PROBE:
                    self.consumed.append(delivery.body)
                self._progress[channel].append(time.monotonic())
                channel.ack(delivery)


def _raise_errors(threads: list[Future[None]]) -> None:
    for thread in threads:
        if thread.done() and (error := thread.exception()):
            raise RuntimeError("a client failed") from error


@contextlib.contextmanager
def probing(brokers: list[Broker], queue: str) -> Iterator[list[tuple[float, float]]]:
    """Keeps trying a fresh direct connection and a confirmed publish. Gives the start and end of each success."""
    served: list[tuple[float, float]] = []
    stop, slots = threading.Event(), threading.Semaphore(PROBES_AT_ONCE)

    def probe() -> None:
        start = time.monotonic()
        not_yet = contextlib.suppress(OSError, Closed, Disconnected, AssertionError)
        with not_yet, random.choice(brokers).connect() as client:
            channel = client.channel(confirm=True)
            channel.publish(queue, PROBE, mandatory=True)
            if channel.expect(timeout=2).name == "basic.ack":
                served.append((start, time.monotonic()))
        slots.release()

    def keep_probing() -> None:
        while not stop.wait(PROBE_PERIOD):
            if slots.acquire(blocking=False):
                threading.Thread(target=probe, daemon=True).start()

    threading.Thread(target=keep_probing, daemon=True).start()
    try:
        yield served
    finally:
        stop.set()

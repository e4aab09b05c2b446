"""Numbered, confirmed traffic while other clients vanish, links are cut and plugins are swapped.

The proxy runs under a cap on memory. The last third adds large messages, and outages in which floods outgrow its limit.
It lasts a minute, or AMQPLUG_SOAK_SECONDS. AMQPLUG_SOAK_SEED repeats the choices, though not the timing.
"""

import collections
import contextlib
import itertools
import os
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import (
    MIB,
    Client,
    Closed,
    ConnectionClosed,
    Disconnected,
    content_frames,
    eventually,
    method_frame,
    unique,
)
from harness.codec import PROTOCOL_HEADER
from harness.memory import check_peak, closed_for_memory

SECONDS = float(os.environ.get("AMQPLUG_SOAK_SECONDS", "60"))
SEED = int(os.environ.get("AMQPLUG_SOAK_SEED") or random.randrange(2**32))
PUBLISHERS, CONSUMERS, VANISHERS, FLOODERS = 3, 2, 2, 24
BATCH = 20
PLUGINS = ["stamp", "reconnect", "close-dedup", "consumer-reaper"]
CAP, LIMIT, LARGEST = 192 * MIB, 64 * MIB, 8 * MIB
# What the allocator may keep from one busy moment. A leak of 1 KiB a message is many times this.
MEMORY_SLACK = 6 * MIB
DESCRIPTOR_SLACK = 12


def conversation(rng, work, junk):
    """What a client might say, in turns that each earn the named reply. It takes work, and never acks it."""

    def publish(size):
        return method_frame(1, "basic.publish", routing_key=junk) + content_frames(1, bytes(size), 131072)

    login = {"client_properties": {}, "mechanism": "PLAIN", "response": "\0guest\0guest", "locale": "en_US"}
    tune_ok = method_frame(0, "connection.tune-ok", channel_max=100, frame_max=131072)
    deeds = [
        (publish(100) + publish(150_000), 1, None),
        (method_frame(1, "confirm.select") + publish(100), 1, "basic.ack"),
        (method_frame(1, "queue.declare", exclusive=True), 1, "queue.declare-ok"),
        (method_frame(1, "basic.get", queue=work), 1, None),
        (
            method_frame(1, "basic.qos", prefetch_count=5) + method_frame(1, "basic.consume", queue=work),
            1,
            "basic.consume-ok",
        ),
        (method_frame(2, "channel.open") + method_frame(2, "queue.bind", queue=f"{junk}-no"), 2, "channel.close"),
    ]
    return [
        (PROTOCOL_HEADER, 0, "connection.start"),
        (method_frame(0, "connection.start-ok", **login), 0, "connection.tune"),
        (tune_ok + method_frame(0, "connection.open", vhost="/"), 0, "connection.open-ok"),
        (method_frame(1, "channel.open"), 1, "channel.open-ok"),
        *rng.sample(deeds, 3),
        (method_frame(1, "channel.close", reply_code=200), 1, "channel.close-ok"),
        (method_frame(0, "connection.close", reply_code=200), 0, "connection.close-ok"),
    ]


class Soak:
    def __init__(self, proxy, relay, work, junk):
        self.proxy, self.relay, self.work, self.junk = proxy, relay, work, junk
        self.over = threading.Event()
        self.heavy = threading.Event()
        self.drained = threading.Event()
        self.confirmed, self.received = set(), set()
        self.counts = collections.Counter()
        self.samples = []

    def keep_publishing(self, publish, rng):
        """While floods leave no room for copies, a cut link rightly closes a publisher. It then connects again."""
        while not self.over.is_set():
            try:
                with self.proxy.connect() as client:
                    publish(client.channel(confirm=True), unique(), rng)
            except (ConnectionClosed, ConnectionError) as error:
                if not self.heavy.is_set() or getattr(error, "code", 320) != 320:
                    raise
                self.over.wait(0.2)

    def publish(self, channel, name, rng):
        while not self.over.wait(0.05):
            labels = {}
            for number in range(channel.published + 1, channel.published + BATCH + 1):
                labels[number] = f"{name}:{number}".encode()
                size = 200_000 if rng.random() < 0.002 else rng.randrange(1000)
                channel.publish(self.work, labels[number] + b" " + bytes(size))
            settled = channel.confirms()
            self.confirmed.update(label for number, label in labels.items() if settled[number])

    def publish_large(self, channel, name, rng):
        self.heavy.wait()
        while not self.over.wait(0.5):
            label = f"{name}:{channel.published}".encode()
            channel.publish_confirmed(self.work, label + b" " + bytes(rng.randrange(MIB, LARGEST // 2)))
            self.confirmed.add(label)
            self.counts["large"] += 1

    def flood(self, channel):
        try:
            channel.publish("nowhere", bytes(LARGEST))
            channel.client.close()
        except ConnectionClosed as closed:
            # It has no confirms, so a cut link may rightly close it. A lack of memory may not.
            assert closed.code == 320, closed
        except (Disconnected, ConnectionError):
            pass
        channel.client.drop()

    def cause_outages(self, rng):
        self.heavy.wait()
        while not self.over.is_set():
            channels = []
            for _ in range(FLOODERS):
                # A cut link may refuse a login.
                with contextlib.suppress(Closed, Disconnected, ConnectionError):
                    channels.append(self.proxy.connect().channel())
            self.relay.refuse()
            self.relay.cut()
            with ThreadPoolExecutor(FLOODERS) as pool:
                floods = pool.map(self.flood, channels)
                self.over.wait(rng.uniform(1, 3))
                self.relay.resume()
                list(floods)
            self.counts["outages"] += 1
            self.over.wait(rng.uniform(2, 4))

    def consume(self, channel):
        while not self.drained.is_set():
            if delivery := channel.poll("basic.deliver", "basic.cancel"):
                assert delivery.name == "basic.deliver", "a bystander's consumer was cancelled"
                self.received.add(delivery.body.partition(b" ")[0])
                channel.ack(delivery)

    def vanish(self, rng):
        while not self.over.wait(0.02):
            *said, (last_words, _, _) = (turns := conversation(rng, self.work, self.junk))[: rng.randint(1, len(turns))]
            client = Client(self.proxy.port, handshake=False)
            # A cut link may rightly close this client: it publishes without confirms.
            with contextlib.suppress(Closed, Disconnected, ConnectionError):
                for words, channel, reply in said:
                    client.write(words)
                    if reply:
                        client.poll(reply, channel=channel, timeout=2)
                client.write(last_words[: rng.choice([rng.randrange(len(last_words)), len(last_words)])])
            rng.choice([client.crash, client.drop])()
            self.counts["vanished"] += 1

    def cut_links(self, rng):
        while not self.over.wait(rng.uniform(0.5, 2.5)):
            links = self.relay.open_links
            for link in links if rng.random() < 0.25 else rng.sample(links, min(1, len(links))):
                link.cut()
                self.counts["cut"] += 1
            self.review_ended_links()

    def review_ended_links(self):
        for link in list(self.relay.links):
            if not link.open:
                # A recovery would hide this from the bystanders.
                assert not link.received("connection.close"), "the broker closed a link"
                for record in link.methods.values():
                    record.clear()

    def swap_plugins(self):
        for plugin in itertools.cycle(PLUGINS):
            if self.over.wait(0.5):
                return
            self.proxy.control("plugin", "load", plugin)
            self.counts["swapped"] += 1

    def watch(self):
        """Until the large messages begin, since they would hide a leak."""
        while not self.heavy.wait(0.5):
            self.samples.append((self.proxy.memory(), self.proxy.descriptors()))

    def growth(self, column):
        """The median of the second quarter of the samples, when it has warmed up, and that of the last."""
        figures = [sample[column] for sample in self.samples]
        quarter = len(figures) // 4
        return statistics.median(figures[quarter : 2 * quarter]), statistics.median(figures[-quarter:])


def raise_failures(jobs):
    for job in jobs:
        if job.done():
            job.result()


@pytest.mark.timeout(SECONDS + 600)
def test_soak(start_proxy, relay, node, make_queue):
    print(f"seed {SEED}")
    seeds = random.Random(SEED)

    def rng():
        return random.Random(seeds.random())

    config = f'[pool]\nidle_timeout = "2s"\n[limits]\nbuffer_total = {LIMIT}\n[[plugin]]\nname = "stamp"\n'
    proxy = start_proxy(config, workers=2, memory_cap=CAP)
    unused_descriptors = proxy.descriptors()
    soak = Soak(proxy, relay, make_queue(), make_queue(arguments={"x-max-length": 10}))
    consumers = [proxy.connect().channel() for _ in range(CONSUMERS)]
    for channel in consumers:
        channel.consume(soak.work, prefetch=100)

    with ThreadPoolExecutor(max_workers=32) as pool:
        readers = [pool.submit(soak.consume, channel) for channel in consumers]
        publishers = [soak.publish] * PUBLISHERS + [soak.publish_large]
        jobs = [pool.submit(soak.keep_publishing, publish, rng()) for publish in publishers]
        proxy.wait_for_metric("amqplug_channels", CONSUMERS + len(publishers))
        jobs += [pool.submit(soak.vanish, rng()) for _ in range(VANISHERS)]
        jobs += [pool.submit(soak.cut_links, rng()), pool.submit(soak.swap_plugins), pool.submit(soak.watch)]
        jobs += [pool.submit(soak.cause_outages, rng())]
        try:
            end = time.monotonic() + SECONDS
            while time.monotonic() < end:
                raise_failures(readers + jobs)
                if end - time.monotonic() < SECONDS / 3:
                    soak.heavy.set()
                time.sleep(0.2)
            soak.over.set()
            for job in jobs:
                job.result()

            def all_arrived():
                raise_failures(readers)
                missing = soak.confirmed - soak.received
                assert not missing, f"{len(missing)} confirmed messages are missing, such as {min(missing)}"
                return True

            eventually(all_arrived, "every confirmed message")
        finally:
            soak.over.set()
            soak.heavy.set()
            soak.drained.set()
    raise_failures(readers)

    for channel in consumers:
        assert channel.count(soak.junk) <= 10
        channel.client.close()
    for gauge in ["clients", "channels", "consumers", "held_clients", "links", "buffered_bytes"]:
        proxy.wait_for_metric(f"amqplug_{gauge}", 0)
    eventually(lambda: proxy.descriptors() <= unused_descriptors, "the descriptors to be closed")
    eventually(lambda: node.consumers(soak.work) == 0, "the consumers to end")
    soak.review_ended_links()

    memory, descriptors = soak.growth(0), soak.growth(1)
    restored = proxy.metric("amqplug_plugin_reconnect_clients_restored_total")
    print(f"{SECONDS:g} s: {len(soak.confirmed)} confirmed, {dict(soak.counts)}, {restored:g} restored")
    print(
        f"memory {memory[0] / MIB:.1f} to {memory[1] / MIB:.1f} MiB, descriptors {descriptors[0]} to {descriptors[1]}"
    )
    assert soak.confirmed and restored and len(soak.counts) == 5, "part of the soak did nothing"
    assert closed_for_memory(proxy) == 0
    check_peak(proxy, LIMIT, LARGEST)
    assert memory[1] <= memory[0] + MEMORY_SLACK
    assert descriptors[1] <= descriptors[0] + DESCRIPTOR_SLACK

"""A small shop's traffic through two RabbitMQ nodes, and pictures of the console. `screenshot` runs it."""

import contextlib
import math
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from console.browser import Tab, chromium
from harness import ROOT, Broker, Proxy

VHOST = "shop"
USERS = ["storefront", "checkout", "fulfilment", "billing", "catalog-import"]
# Each queue, and the exchange that feeds it.
QUEUES = {"page-views": "analytics", "orders.pack": "orders", "invoices.render": "invoices", "search.index": "catalog"}
CONFIG = """
upstream = ["{}", "{}"]

[[plugin]]
name = "stamp"
config = {{ headers = ["user", "traceparent"], exchange = "orders" }}
"""
GRAPH_SECONDS = 58


class Shop:
    def __init__(self, proxy):
        self.proxy, self.threads, self.tasks = proxy, ThreadPoolExecutor(64), []
        self.closing = threading.Event()

    def connect(self, user, name):
        return self.proxy.connect(user=user, password=user, vhost=VHOST, properties={"connection_name": name})

    def repeat(self, pause, step):
        def run():
            while not self.closing.wait(pause()):
                step()

        self.tasks.append(self.threads.submit(run))

    def publisher(self, user, name, exchange, per_second, size):
        channel = self.connect(user, name).channel(confirm=True)

        def step():
            batch = round(per_second() * random.uniform(0.4, 0.6))
            channel.publish_all("", [bytes(size)] * batch, exchange=exchange)
            channel.confirms()

        self.repeat(lambda: random.uniform(0.3, 0.6), step)

    def consumer(self, user, name, queue, work_seconds, prefetch):
        channel = self.connect(user, name).channel()
        channel.consume(queue, prefetch=prefetch)

        def step():
            if (delivery := channel.poll("basic.deliver")) and not self.closing.wait(work_seconds):
                channel.ack(delivery)

        self.repeat(lambda: 0, step)

    def web_request(self):
        with self.connect("storefront", "php-fpm") as client:
            client.channel().publish_all("", [bytes(400)] * 3, exchange="analytics")

    def open(self):
        with self.connect("checkout", "migrate") as client:
            channel = client.channel()
            for queue, exchange in QUEUES.items():
                channel.call("exchange.declare", exchange=exchange, type="fanout")
                channel.declare(queue, durable=True)
                channel.call("queue.bind", queue=queue, exchange=exchange)
        start = time.monotonic()

        def wave(period):
            return 1 + 0.35 * math.sin((time.monotonic() - start) / period)

        def import_rate():
            return 900 if time.monotonic() - start > 35 else 30

        self.repeat(lambda: random.expovariate(45 * wave(4)), self.web_request)
        for number in range(24):
            self.publisher("checkout", f"checkout-{number}", "orders", lambda: 4 * wave(7), 1800)
        for number in range(9):
            self.publisher("storefront", f"web-{number}", "analytics", lambda: 6, 400)
        for number in range(4):
            self.consumer("fulfilment", f"packer-{number}", "orders.pack", 0.015, 10)
        self.consumer("storefront", "stats", "page-views", 0, 100)
        self.consumer("catalog-import", "indexer", "search.index", 0, 200)
        self.publisher("catalog-import", "nightly-import", "catalog", import_rate, 900)
        self.publisher("billing", "invoicer", "invoices", lambda: 3, 5000)
        self.consumer("billing", "pdf-worker", "invoices.render", 3600, 5)

    def make_a_mistake(self):
        channel = self.connect("billing", "refund-job").channel()
        channel.publish("", exchange="refunds")
        channel.expect_closed()

    def close(self):
        self.closing.set()
        for task in self.tasks:
            task.result()


def start_shop(cleanup):
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="amqplug-")))
    first = Broker("3.10", folder / "first")
    second = Broker("3.10", folder / "second", cluster_with=first)
    for node in first, second:
        cleanup.callback(node.destroy)
        node.start()
    second.join(first)
    first.add_vhost(VHOST)
    for user in USERS:
        first.add_user(user, user, VHOST)
    proxy = Proxy(folder / "proxy", None, CONFIG.format(first.url, second.url), flags=["--console"], workers=2)
    cleanup.callback(proxy.finish)
    shop = Shop(proxy)
    cleanup.callback(shop.close)
    shop.open()
    return shop


def main(folder=None):
    with contextlib.ExitStack() as cleanup:
        shop = start_shop(cleanup)
        tab = Tab(cleanup.enter_context(chromium()), shop.proxy).open()
        tab.wait_for_updates(GRAPH_SECONDS - 10)
        shop.make_a_mistake()
        tab.wait_for_updates(10)
        if folder:
            for name, width, scheme in ("light", 1360, "light"), ("dark", 1360, "dark"), ("phone", 360, "light"):
                tab.page.set_viewport_size({"width": width, "height": 900})
                tab.page.emulate_media(color_scheme=scheme)
                tab.wait_for_updates(1)
                tab.photograph(Path(folder) / f"{name}.png")
        else:
            last = tab("section:has(#queues)").bounding_box()
            clip = {"x": 0, "y": 0, "width": 1360, "height": last["y"] + last["height"] + 12}
            tab.photograph(ROOT / "docs/images/console.png", clip=clip)
        tab.check()


if __name__ == "__main__":
    main(*sys.argv[1:])

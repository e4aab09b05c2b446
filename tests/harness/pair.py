"""Two brokers behind one proxy, for cutovers."""

import json
import subprocess
from typing import Any

from .broker import Broker
from .client import Channel, Client
from .proxy import Proxy, environment
from .support import BINARY, eventually


class Pair:
    """A proxy whose default group is `blue`, and a vhost that both brokers have."""

    def __init__(self, proxy: Proxy, blue: Broker, green: Broker, vhost: str) -> None:
        self.proxy, self.blue, self.green, self.vhost = proxy, blue, green, vhost
        self.commands: list[subprocess.Popen[str]] = []

    def connect(self, **login: Any) -> Client:
        return self.proxy.connect(vhost=self.vhost, **login)

    def at(self, broker: Broker) -> Channel:
        return broker.connect(vhost=self.vhost).channel(confirm=True)

    def count(self, broker: Broker, queue: str) -> int:
        return broker.count(queue, vhost=self.vhost)

    def consumers(self, broker: Broker, queue: str) -> int:
        return broker.consumers(queue, vhost=self.vhost)

    def run(self, *flags: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self.proxy.control("cutover", self.vhost, *flags, check=check)

    def cutover(self, *flags: str) -> Any:
        """Waits until it is done, and returns the last report."""
        return json.loads(self.run("--to", "green", "--json", *flags).stdout.splitlines()[-1])

    def start(self, *flags: str) -> subprocess.Popen[str]:
        command = [
            str(BINARY),
            "cutover",
            self.vhost,
            "--to",
            "green",
            "--control-socket",
            str(self.proxy.control_socket),
        ]
        self.commands.append(subprocess.Popen([*command, *flags], env=environment(), stdout=subprocess.PIPE, text=True))
        return self.commands[-1]

    def begin(self, *flags: str) -> subprocess.Popen[str]:
        """Returns the running command once the cutover has begun."""
        command = self.start(*flags)
        eventually(lambda: self.proxy.json("status")["cutovers"], "the cutover to begin")
        return command

    def report(self) -> Any:
        [report] = self.proxy.json("status")["cutovers"]
        return report

    def wait_for(self, **fields: object) -> Any:
        def reached() -> Any:
            report = self.report()
            assert fields.items() <= report.items(), report
            return report

        return eventually(reached, f"a report with {fields}")

    def closes(self) -> str:
        return self.proxy.control("events", "--kind", "close,channel-close,cancel,loss").stdout


def backlog(
    pair: Pair, count: int, prefetch: int = 1, exclusive: bool = False, **options: Any
) -> tuple[Channel, Channel]:
    """A worker that has its first messages, and a publisher that has sent `count`."""
    worker, publisher = pair.connect().channel(), pair.connect().channel(confirm=True)
    worker.consume(worker.declare("work", durable=True, **options), prefetch=prefetch, exclusive=exclusive)
    publisher.publish_all("work", [b"%d" % number for number in range(count)])
    publisher.confirms()
    return worker, publisher


def work(worker: Channel, count: int) -> list[int]:
    bodies = []
    for _ in range(count):
        bodies.append(int((delivery := worker.delivery()).body))
        assert not delivery.redelivered
        worker.ack(delivery)
    return bodies

"""Two brokers behind one proxy, for cutovers."""

import json
import subprocess

from harness import BINARY, eventually
from harness.proxy import environment


class Pair:
    """A proxy whose default group is `blue`, and a vhost that both brokers have."""

    def __init__(self, proxy, blue, green, vhost):
        self.proxy, self.blue, self.green, self.vhost = proxy, blue, green, vhost
        self.commands = []

    def connect(self, **login):
        return self.proxy.connect(vhost=self.vhost, **login)

    def at(self, broker):
        return broker.connect(vhost=self.vhost).channel(confirm=True)

    def count(self, broker, queue):
        return broker.count(queue, vhost=self.vhost)

    def consumers(self, broker, queue):
        return broker.consumers(queue, vhost=self.vhost)

    def run(self, *flags, check=True):
        return self.proxy.control("cutover", self.vhost, *flags, check=check)

    def cutover(self, *flags):
        """Waits until it is done, and returns the last report."""
        return json.loads(self.run("--to", "green", "--json", *flags).stdout.splitlines()[-1])

    def start(self, *flags):
        command = [BINARY, "cutover", self.vhost, "--to", "green", "--control-socket", self.proxy.control_socket]
        self.commands.append(subprocess.Popen([*command, *flags], env=environment(), stdout=subprocess.PIPE, text=True))
        return self.commands[-1]

    def begin(self, *flags):
        """Returns the running command once the cutover has begun."""
        command = self.start(*flags)
        eventually(lambda: self.proxy.json("status")["cutovers"], "the cutover to begin")
        return command

    def report(self):
        [report] = self.proxy.json("status")["cutovers"]
        return report

    def wait_for(self, **fields):
        def reached():
            report = self.report()
            assert fields.items() <= report.items(), report
            return report

        return eventually(reached, f"a report with {fields}")

    def closes(self):
        return self.proxy.control("events", "--kind", "close,channel-close,cancel,loss").stdout


def backlog(pair, count, prefetch=1, exclusive=False, **options):
    """A worker that has its first messages, and a publisher that has sent `count`."""
    worker, publisher = pair.connect().channel(), pair.connect().channel(confirm=True)
    worker.consume(worker.declare("work", durable=True, **options), prefetch=prefetch, exclusive=exclusive)
    publisher.publish_all("work", [b"%d" % number for number in range(count)])
    publisher.confirms()
    return worker, publisher


def work(worker, count):
    bodies = []
    for _ in range(count):
        bodies.append(int((delivery := worker.delivery()).body))
        assert not delivery.redelivered
        worker.ack(delivery)
    return bodies

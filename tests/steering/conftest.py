import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import BINARY, eventually, unique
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

    def begin(self, *flags):
        """Returns the running command once the cutover has begun."""
        command = [BINARY, "cutover", self.vhost, "--to", "green", "--control-socket", self.proxy.control_socket]
        self.commands.append(subprocess.Popen([*command, *flags], env=environment(), stdout=subprocess.PIPE, text=True))
        eventually(lambda: self.proxy.json("status")["cutovers"], "the cutover to begin")
        return self.commands[-1]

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


@pytest.fixture
def start_pair(start_proxy, relay, make_relay, broker, other_broker):
    name, pairs = unique("vhost"), []
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda node: node.add_vhost(name), (broker, other_broker)))

    def start(config="", **options):
        groups = f'\n[groups.green]\nupstream = "{make_relay(other_broker.port).url}"\n'
        pairs.append(Pair(start_proxy(config + groups, **options), broker, other_broker, name))
        pairs[-1].groups = groups
        return pairs[-1]

    yield start
    for pair in pairs:
        pair.proxy.kill()
        for command in pair.commands:
            command.kill()
            command.communicate()
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda node: node.delete_vhost(name), (broker, other_broker)))


@pytest.fixture
def pair(start_pair):
    return start_pair(workers=2)

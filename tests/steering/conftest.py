from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import unique
from harness.pair import Pair


@pytest.fixture
def start_pair(start_proxy, relay, make_relay, broker, other_broker):
    name, pairs = unique("vhost"), []
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda node: node.add_vhost(name), (broker, other_broker)))

    def start(config="", **options):
        green_relay = make_relay(other_broker.port)
        groups = f'\n[groups.green]\nupstream = "{green_relay.url}"\n'
        pairs.append(Pair(start_proxy(config + groups, **options), broker, other_broker, name))
        pairs[-1].groups, pairs[-1].green_relay = groups, green_relay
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

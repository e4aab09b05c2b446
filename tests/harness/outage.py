"""Losing links, and showing that a client came through."""

import contextlib
import json
from collections.abc import Iterator

from .broker import Broker
from .client import Channel
from .codec import Method
from .proxy import Proxy
from .relay import Relay
from .support import eventually, unique


def plugin(name: str, **config: object) -> str:
    """A [[plugin]] table. Values are strings, booleans and numbers, which JSON and TOML write alike."""
    settings = "".join(f"{key} = {json.dumps(value)}\n" for key, value in config.items())
    return f'[[plugin]]\nname = "{name}"\n[plugin.config]\n{settings}'


# On a busy machine a node can take longer to start than the default allows.
PATIENT = plugin("reconnect", give_up_after="4m")


def begin_outage(proxy: Proxy, relay: Relay) -> None:
    relay.refuse()
    relay.cut()
    # The proxy finds the losses one by one, and until the last it would still use a dead link.
    proxy.wait_for_metric("amqplug_links", 0)
    eventually(lambda: proxy.metric("amqplug_held_clients"), "a client to be held")


@contextlib.contextmanager
def outage(proxy: Proxy, relay: Relay) -> Iterator[None]:
    """No broker can be reached within the block. After it, no client is held any more."""
    begin_outage(proxy, relay)
    yield
    relay.resume()
    proxy.wait_for_metric("amqplug_held_clients", 0)


def lose_links(proxy: Proxy, relay: Relay) -> None:
    with outage(proxy, relay):
        pass


def receives(channel: Channel, node: Broker, queue: str) -> Method:
    """Requires the channel's next delivery to be a message that is published now, straight at the broker."""
    body = unique("message").encode()
    node.fill(queue, [body])
    delivery = channel.delivery()
    assert delivery.body == body
    return delivery


def round_trip(channel: Channel) -> None:
    """Returns once the broker has handled what the channel sent before."""
    channel.call("exchange.declare", exchange="amq.direct", passive=True)


def is_undisturbed(channel: Channel) -> bool:
    """The channel works, and has been sent nothing that the test has not read."""
    round_trip(channel)
    return not channel.client.inbox[channel.number]

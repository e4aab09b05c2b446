"""Losing links, and showing that a client came through."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .broker import Broker
from .client import Channel, Client, ConnectionClosed
from .codec import Method
from .proxy import Proxy
from .puppet import toml
from .relay import Relay
from .support import eventually, unique


def plugin(name: str, **config: object) -> str:
    """A [[plugin]] table."""
    settings = "".join(f"{key} = {toml(value)}\n" for key, value in config.items())
    return f'[[plugin]]\nname = "{name}"\n[plugin.config]\n{settings}'


# On a busy machine a node can take longer to start than the default allows.
PATIENT = plugin("reconnect", give_up_after="4m")
HOLD_ALL = plugin("reconnect", rules=[{"action": "hold"}])

CLOSED = "amqplug_plugin_reconnect_clients_closed_total"
REATTACHED = "amqplug_reattached_deliveries_total"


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


def told(proxy: Proxy, client: Client, reason: str) -> ConnectionClosed:
    """Requires `reconnect` to close the client with 320, for that reason."""
    closed = client.expect_closed()
    assert closed.code == 320, closed
    eventually(lambda: proxy.metric(CLOSED, reason=reason), f"a client to be counted under {reason}")
    return closed


def holding(proxy: Proxy, node: Broker, queue: str, bodies: list[bytes], **login: Any) -> tuple[Channel, list[Method]]:
    """A new client whose prefetch is full of these messages."""
    node.fill(queue, bodies)
    channel = proxy.connect(**login).channel()
    channel.consume(queue, prefetch=len(bodies))
    return channel, channel.deliveries(len(bodies))


def take_over(node: Broker, queue: str, count: int) -> tuple[Channel, list[Method]]:
    """Another worker, straight at the broker, that gets what a lost link held, and holds it."""
    eventually(lambda: node.consumers(queue) == 0 and node.count(queue) >= count, "the broker to requeue")
    rival = node.connect().channel()
    taken = [message for _ in range(count) if (message := rival.get(queue, no_ack=False))]
    assert len(taken) == count
    return rival, taken


def left_by(channel: Channel, node: Broker, queue: str) -> list[bytes]:
    """Closes a client that must have been sent nothing more, and takes all that the queue then has, sorted."""
    assert is_undisturbed(channel)
    channel.client.close()
    eventually(lambda: node.consumers(queue) == 0)
    node.fill(queue, [b"end"])
    with node.connect() as client:
        reader = client.channel()
        reader.consume(queue, no_ack=True)
        return sorted(iter(lambda: reader.delivery().body, b"end"))


def announce(node: Broker, exchange: str, key: str) -> bool:
    """Publishes one message and says whether any queue took it."""
    with node.connect() as client:
        channel = client.channel(confirm=True)
        channel.publish_confirmed(key, b"news", exchange=exchange, mandatory=True)
        return not client.inbox[channel.number]

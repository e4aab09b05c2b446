"""What the tests share. tests/README.md shows how to use it."""

from .broker import Broker
from .bystander import Bystander
from .client import Channel, ChannelClosed, Client, Closed, ConnectionClosed, Disconnected
from .codec import Method, body_frames, content_frames, frame, header_frame, method_frame
from .proxy import Proxy, run_amqplug
from .relay import TO_BROKER, TO_PROXY, Link, Relay
from .support import BINARY, CACHE, MIB, PATIENCE, ROOT, eventually, free_port, stays, unique, wait_until_stuck

__all__ = [
    "BINARY",
    "CACHE",
    "MIB",
    "PATIENCE",
    "ROOT",
    "TO_BROKER",
    "TO_PROXY",
    "Broker",
    "Bystander",
    "Channel",
    "ChannelClosed",
    "Client",
    "Closed",
    "ConnectionClosed",
    "Disconnected",
    "Link",
    "Method",
    "Proxy",
    "Relay",
    "body_frames",
    "content_frames",
    "eventually",
    "frame",
    "free_port",
    "header_frame",
    "method_frame",
    "run_amqplug",
    "stays",
    "unique",
    "wait_until_stuck",
]

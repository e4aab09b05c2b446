"""The rules of one broker connection, checked from the frames that pass."""

from dataclasses import dataclass

from . import codec
from .codec import Method


@dataclass
class _Channel:
    proxy_closed: bool = False
    awaits_proxy_close_ok: bool = False
    awaits_broker_close_ok: bool = False
    header_due: bool = False
    body_due: int = 0


class Rules:
    """Each `from_proxy` call returns what is wrong with the frame, if anything."""

    def __init__(self) -> None:
        self.channels: dict[int, _Channel] = {}
        self._frame_max = 0
        self._channel_max = 0
        self._proxy_closed = False
        self._broker_closed = False
        self._finished = False

    def from_broker(self, method: Method) -> None:
        channel = self.channels.get(method.channel)
        if method.name == "connection.close":
            self._broker_closed = True
        elif channel and method.name == "channel.close":
            channel.awaits_proxy_close_ok = True
        elif channel and method.name == "channel.close-ok":
            channel.awaits_broker_close_ok = False
            self._free_if_done(method.channel)

    def method_from_proxy(self, method: Method) -> str | None:
        name, number = method.name, method.channel
        if self._finished or (self._proxy_closed and name != "connection.close-ok"):
            return f"{name} after the connection was closed"
        if (number == 0) != name.startswith("connection."):
            return f"{name} on channel {number}"
        if number == 0:
            return self._connection_method(method)
        channel = self.channels.get(number)
        if name == "channel.open":
            if channel:
                return f"channel.open on channel {number}, which is open or still closing"
            self.channels[number] = _Channel()
            return "more channels than channel_max" if 0 < self._channel_max < len(self.channels) else None
        if not channel:
            return f"{name} on channel {number}, which is not open"
        if channel.header_due or channel.body_due:
            return f"{name} in the middle of a message on channel {number}"
        if name == "channel.close-ok":
            if not channel.awaits_proxy_close_ok:
                return f"channel.close-ok on channel {number}, which the broker did not close"
            channel.awaits_proxy_close_ok = False
            self._free_if_done(number)
            return None
        if channel.proxy_closed:
            return f"{name} after channel.close on channel {number}"
        channel.proxy_closed = channel.awaits_broker_close_ok = name == "channel.close"
        channel.header_due = name == "basic.publish"
        return None

    def content_from_proxy(self, kind: int, number: int, payload: bytes) -> str | None:
        if kind == codec.HEARTBEAT:
            return f"a heartbeat on channel {number}" if number else None
        if 0 < self._frame_max < len(payload):
            return f"a frame of {len(payload)} bytes, above frame_max"
        channel = self.channels.get(number)
        if channel and kind == codec.HEADER and channel.header_due:
            channel.header_due, channel.body_due = False, codec.body_size(payload)
            codec.decode_properties(payload)
        elif channel and kind == codec.BODY and 0 < channel.body_due >= len(payload):
            channel.body_due -= len(payload)
        else:
            return f"a frame of type {kind} out of turn on channel {number}"
        return None

    def _connection_method(self, method: Method) -> str | None:
        match method.name:
            case "connection.tune-ok":
                self._frame_max, self._channel_max = method.frame_max, method.channel_max
            case "connection.close":
                self._proxy_closed = True
            case "connection.close-ok" if not self._broker_closed:
                return "connection.close-ok, though the broker did not close"
            case "connection.close-ok":
                self._finished = True
        return None

    def _free_if_done(self, number: int) -> None:
        channel = self.channels[number]
        if not channel.awaits_proxy_close_ok and not channel.awaits_broker_close_ok:
            del self.channels[number]

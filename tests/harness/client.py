"""A client that does only what it is told. It reads only while a test waits for something."""

import collections
import contextlib
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

from . import codec
from .codec import Method
from .spec import WITH_CONTENT
from .support import PATIENCE, reset

CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "exchange_exchange_bindings",
    "publisher_confirms",
)


class Closed(Exception):
    """The peer sent a close, which has been answered."""

    def __init__(self, close: Method) -> None:
        self.code: int = close.reply_code
        self.text: str = close.reply_text
        self.ids: tuple[int, int] = close.class_id, close.method_id
        super().__init__(f"{self.code} {self.text}")


class ConnectionClosed(Closed):
    pass


class ChannelClosed(Closed):
    pass


class Disconnected(Exception):
    """The socket ended with no connection.close."""


class Client:
    # Those still open, for the fixtures to close.
    instances: ClassVar[set["Client"]] = set()

    def __init__(
        self,
        address: int | tuple[str, int] | Path,
        *,
        tls: ssl.SSLContext | None = None,
        server_name: str = "localhost",
        preamble: bytes = b"",
        receive_buffer: int | None = None,
        handshake: bool = True,
        **login: Any,
    ) -> None:
        """Connects to a loopback port, an address or a Unix socket. `login` is passed to `handshake`."""
        if isinstance(address, int):
            address = ("127.0.0.1", address)
        if isinstance(address, Path):
            self.socket = socket.socket(socket.AF_UNIX)
        else:
            self.socket = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.frame_max = 131072
        self.heartbeats_received = 0
        self.largest_body_frame = 0
        self.inbox: dict[int, collections.deque[Method]] = collections.defaultdict(collections.deque)
        self._buffer = bytearray()
        self._incomplete: dict[int, tuple[Method, bytearray]] = {}
        self._writing = threading.Lock()
        self._ended: Exception | None = None
        self._last_channel = 0
        Client.instances.add(self)
        if receive_buffer:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        self.socket.settimeout(PATIENCE)
        try:
            self.socket.connect(str(address) if isinstance(address, Path) else address)
            if preamble:
                self.write(preamble)
            if tls:
                self.socket = tls.wrap_socket(self.socket, server_hostname=server_name)
            if handshake:
                self.handshake(**login)
        except BaseException:
            self.drop()
            raise

    def handshake(
        self,
        user: str = "guest",
        password: str = "guest",
        vhost: str = "/",
        mechanism: str = "PLAIN",
        heartbeat: int = 0,
        frame_max: int | None = None,
        channel_max: int | None = None,
        capabilities: Iterable[str] = CAPABILITIES,
        properties: dict[str, Any] | None = None,
        header: bytes = codec.PROTOCOL_HEADER,
    ) -> None:
        self.write(header)
        self.start = self.expect("connection.start")
        amqplain = codec.table_entries({"LOGIN": user, "PASSWORD": password})
        self.send(
            "connection.start-ok",
            client_properties={"capabilities": dict.fromkeys(capabilities, True), **(properties or {})},
            mechanism=mechanism,
            response=amqplain if mechanism == "AMQPLAIN" else f"\0{user}\0{password}",
            locale="en_US",
        )
        self.tune = self.expect("connection.tune")
        asked = self.tune.frame_max if frame_max is None else frame_max
        self.frame_max = asked or self.tune.frame_max
        channel_max = self.tune.channel_max if channel_max is None else channel_max
        self.send("connection.tune-ok", channel_max=channel_max, frame_max=asked, heartbeat=heartbeat)
        self.call("connection.open", vhost=vhost)

    def write(self, data: bytes) -> None:
        with self._writing:
            self.socket.sendall(data)

    def send(self, name: str, channel: int = 0, /, **fields: Any) -> None:
        self.write(codec.method_frame(channel, name, **fields))

    def call(self, name: str, channel: int = 0, /, **fields: Any) -> Method:
        self.send(name, channel, **fields)
        return self.expect(f"{name}-ok", *["basic.get-empty"] * (name == "basic.get"), channel=channel)

    def expect(self, *names: str, channel: int = 0, timeout: float = PATIENCE) -> Method:
        """The first method with one of these names, or with any. Others stay in the inbox."""
        method = self.poll(*names, channel=channel, timeout=timeout)
        waiting = list(self.inbox[channel])[:5] if method is None else []
        assert method, f"no {' or '.join(names) or 'method'} on channel {channel} in {timeout:g} s; got {waiting}"
        return method

    def poll(self, *names: str, channel: int = 0, timeout: float = 0.3) -> Method | None:
        """As `expect`, but gives None when the time is up."""
        deadline = time.monotonic() + timeout
        inbox, seen = self.inbox[channel], 0
        while True:
            while seen < len(inbox):
                method = inbox[seen]
                if method.name == "channel.close" and method.name not in names:
                    del inbox[seen]
                    self.send("channel.close-ok", channel)
                    raise ChannelClosed(method)
                if not names or method.name in names:
                    del inbox[seen]
                    return method
                seen += 1
            if self._ended:
                raise self._ended
            if not self._read(deadline):
                return None

    def expect_closed(self, timeout: float = PATIENCE) -> ConnectionClosed:
        """Waits for connection.close, whatever comes first."""
        deadline = time.monotonic() + timeout
        while not self._ended:
            assert self._read(deadline), f"the connection is still open after {timeout:g} s"
        if isinstance(self._ended, ConnectionClosed):
            return self._ended
        raise self._ended

    def expect_hangup(self, timeout: float = PATIENCE) -> bytes:
        """Waits for the socket to end, answering nothing. Returns the bytes that were still to be read."""
        deadline = time.monotonic() + timeout
        while chunk := self._receive(deadline):
            self._buffer += chunk
        assert chunk is not None, f"the socket is still open after {timeout:g} s"
        return bytes(self._buffer)

    def channel(self, number: int | None = None, *, confirm: bool = False) -> "Channel":
        if number is None:
            number = self._last_channel = self._last_channel + 1
        self.call("channel.open", number)
        channel = Channel(self, number)
        if confirm:
            channel.call("confirm.select")
        return channel

    def keep_alive(self, interval: float = 0.3) -> None:
        """Sends heartbeats from a thread until the socket ends."""

        def beat() -> None:
            with contextlib.suppress(OSError):
                while True:
                    self.write(codec.frame(codec.HEARTBEAT, 0))
                    time.sleep(interval)

        threading.Thread(target=beat, daemon=True).start()

    def close(self) -> None:
        self.call("connection.close", reply_code=200)
        self.drop()

    def drop(self) -> None:
        """Closes the socket with no goodbye, as a process that exits."""
        self.socket.close()
        Client.instances.discard(self)

    def crash(self) -> None:
        """Resets the socket."""
        reset(self.socket)
        self.drop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None and not self._ended and self.socket.fileno() >= 0:
            self.close()
        self.drop()

    def _receive(self, deadline: float) -> bytes | None:
        try:
            self.socket.settimeout(max(deadline - time.monotonic(), 0.001))
            return self.socket.recv(1 << 17)
        except TimeoutError:
            return None
        except (ConnectionError, ssl.SSLError):
            return b""
        finally:
            with contextlib.suppress(OSError):
                self.socket.settimeout(PATIENCE)

    def _read(self, deadline: float) -> bool:
        chunk = self._receive(deadline)
        if chunk is None:
            return False
        if not chunk:
            self._ended = Disconnected("the socket ended with no connection.close")
        self._buffer += chunk
        while not self._ended and (parsed := codec.pop_frame(self._buffer)):
            self._on_frame(*parsed)
        return True

    def _on_frame(self, kind: int, channel: int, payload: bytes) -> None:
        if kind == codec.HEARTBEAT:
            self.heartbeats_received += 1
        elif kind == codec.METHOD:
            method = codec.decode_method(channel, payload)
            assert channel not in self._incomplete, f"{method} arrived in the middle of a message"
            if method.name == "connection.close":
                self._ended = ConnectionClosed(method)
                with contextlib.suppress(OSError):
                    self.send("connection.close-ok")
            elif method.name in WITH_CONTENT:
                self._incomplete[channel] = method, bytearray()
            else:
                self.inbox[channel].append(method)
        else:
            self._on_content(kind, channel, payload)

    def _on_content(self, kind: int, channel: int, payload: bytes) -> None:
        assert channel in self._incomplete, f"content with no method on channel {channel}"
        method, body = self._incomplete[channel]
        assert kind == (codec.BODY if method.header else codec.HEADER), f"frame type {kind} out of turn"
        if kind == codec.HEADER:
            method.header, method.properties = payload, codec.decode_properties(payload)
        else:
            self.largest_body_frame = max(self.largest_body_frame, len(payload) + codec.FRAME_OVERHEAD)
            assert self.largest_body_frame <= self.frame_max, "a body frame is larger than frame_max"
            body += payload
        assert len(body) <= codec.body_size(method.header), "a body is longer than its header says"
        if len(body) == codec.body_size(method.header):
            method.body = bytes(body)
            del self._incomplete[channel]
            self.inbox[channel].append(method)


class Channel:
    def __init__(self, client: Client, number: int) -> None:
        self.client = client
        self.number = number
        self.published = 0
        # Publish number to whether it was acked.
        self.settled: dict[int, bool] = {}
        self._settled_up_to = 0

    def frame(self, name: str, /, **fields: Any) -> bytes:
        return codec.method_frame(self.number, name, **fields)

    def send(self, name: str, /, **fields: Any) -> None:
        self.client.send(name, self.number, **fields)

    def call(self, name: str, /, **fields: Any) -> Method:
        return self.client.call(name, self.number, **fields)

    def expect(self, *names: str, timeout: float = PATIENCE) -> Method:
        return self.client.expect(*names, channel=self.number, timeout=timeout)

    def poll(self, *names: str, timeout: float = 0.3) -> Method | None:
        return self.client.poll(*names, channel=self.number, timeout=timeout)

    def expect_closed(self, timeout: float = PATIENCE) -> ChannelClosed:
        close = self.expect("channel.close", timeout=timeout)
        self.send("channel.close-ok")
        return ChannelClosed(close)

    def close(self) -> None:
        self.call("channel.close", reply_code=200)

    def declare(self, queue: str | bytes = "", **fields: Any) -> str:
        return str(self.call("queue.declare", queue=queue, **fields).queue)

    def count(self, queue: str) -> int:
        """Messages that are ready."""
        return int(self.call("queue.declare", queue=queue, passive=True).message_count)

    def consume(self, queue: str, prefetch: int | None = None, **fields: Any) -> str:
        if prefetch is not None:
            self.call("basic.qos", prefetch_count=prefetch)
        return str(self.call("basic.consume", queue=queue, **fields).consumer_tag)

    def get(self, queue: str, no_ack: bool = True) -> Method | None:
        reply = self.call("basic.get", queue=queue, no_ack=no_ack)
        return reply if reply.name == "basic.get-ok" else None

    def delivery(self, timeout: float = PATIENCE) -> Method:
        return self.expect("basic.deliver", timeout=timeout)

    def deliveries(self, count: int) -> list[Method]:
        return [self.delivery() for _ in range(count)]

    def ack(self, delivery: Method | int, multiple: bool = False) -> None:
        tag = delivery if isinstance(delivery, int) else delivery.delivery_tag
        self.send("basic.ack", delivery_tag=tag, multiple=multiple)

    def message(
        self,
        routing_key: str | bytes,
        body: bytes = b"",
        exchange: str = "",
        mandatory: bool = False,
        **properties: Any,
    ) -> bytes:
        """The frames of one publish, which counts as sent."""
        self.published += 1
        method = self.frame("basic.publish", exchange=exchange, routing_key=routing_key, mandatory=mandatory)
        return method + codec.content_frames(self.number, body, self.client.frame_max, **properties)

    def publish(self, routing_key: str | bytes, body: bytes = b"", **options: Any) -> None:
        self.client.write(self.message(routing_key, body, **options))

    def publish_all(self, routing_key: str, bodies: Iterable[bytes], **options: Any) -> None:
        """In one write."""
        self.client.write(b"".join(self.message(routing_key, body, **options) for body in bodies))

    def publish_confirmed(self, routing_key: str | bytes, body: bytes = b"", **options: Any) -> None:
        self.publish(routing_key, body, **options)
        assert self.confirms()[self.published], "the publish was nacked"

    def confirms(self, timeout: float = PATIENCE, until: Callable[[], bool] | None = None) -> dict[int, bool]:
        """Waits until every publish is settled, each exactly once. Maps publish numbers to whether they were acked.

        Numbers count from the channel's first publish, so select confirms before that.
        """
        while not (until() if until else len(self.settled) >= self.published):
            self.settle(self.expect("basic.ack", "basic.nack", timeout=timeout))
        return self.settled

    def settle(self, confirm: Method) -> None:
        tag = confirm.delivery_tag
        assert 0 < tag <= self.published, f"{confirm} settles nothing that was published"
        assert tag not in self.settled, f"{confirm} settles a publish again"
        for number in range(self._settled_up_to + 1, tag + 1) if confirm.multiple else [tag]:
            self.settled.setdefault(number, confirm.name == "basic.ack")
        if confirm.multiple:
            self._settled_up_to = tag

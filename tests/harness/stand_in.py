"""A broker that grants everything and keeps nothing, for sizes at which a real one would take minutes."""

import asyncio
import collections
import struct
import threading
from collections.abc import Coroutine
from typing import Any, cast

from . import codec
from .client import CAPABILITIES
from .spec import BY_IDS, BY_NAME
from .support import free_port

_START = codec.method_frame(
    0,
    "connection.start",
    minor=9,
    server_properties={"product": "RabbitMQ", "version": "4.2.0", "capabilities": dict.fromkeys(CAPABILITIES, True)},
    mechanisms="PLAIN",
    locales="en_US",
)
_TUNE = codec.method_frame(0, "connection.tune", channel_max=65535, frame_max=131072)
_NAMES = {struct.pack(">HH", *ids): spec.name for ids, spec in BY_IDS.items()}


class _Connection(asyncio.Protocol):
    def __init__(self, broker: "StandIn") -> None:
        self.broker = broker
        self.rest = b""
        self.at = len(codec.PROTOCOL_HEADER)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.broker.transports.append(self.transport)
        self.transport.write(_START)

    def data_received(self, data: bytes) -> None:
        with self.broker.stopped:
            self.answer(data)

    def answer(self, data: bytes) -> None:
        data, at, replies = self.rest + data, self.at, []
        while at + codec.FRAME_OVERHEAD <= len(data):
            kind, channel, size = struct.unpack_from(">BHI", data, at)
            if (end := at + size + codec.FRAME_OVERHEAD) > len(data):
                break
            if kind == codec.METHOD:
                name = _NAMES[data[at + 7 : at + 11]]
                self.broker.seen[name] += 1
                if name == "connection.start-ok":
                    replies.append(_TUNE)
                elif f"{name}-ok" in BY_NAME:
                    replies.append(self.grant(codec.decode_method(channel, data[at + 7 : end - 1])))
            elif kind == codec.HEARTBEAT:
                replies.append(data[at:end])
            at = end
        self.rest, self.at = data[at:], max(at - len(data), 0)
        self.transport.write(b"".join(replies))

    def grant(self, request: codec.Method) -> bytes:
        reply = f"{request.name}-ok"
        echoed = {key: value for key, value in request.fields.items() if key in BY_NAME[reply].fields}
        frames = [codec.method_frame(request.channel, reply, **echoed)]
        if request.name == "basic.consume" and self.broker.ready:
            deliver = codec.method_frame(request.channel, "basic.deliver", **echoed)
            # The tag is followed by a flag, two empty names and the frame's end.
            before, after = deliver[:-12], deliver[-4:] + codec.header_frame(request.channel, 0)
            frames += [before + tag.to_bytes(8) + after for tag in range(1, self.broker.ready + 1)]
        return b"".join(frames)


class StandIn:
    """It can `refuse`, `cut` and `resume` as a relay can, so it suits `harness.outage`. It confirms no publish."""

    def __init__(self) -> None:
        self.port = free_port()
        self.url = f"amqp://127.0.0.1:{self.port}"
        # How many of each method the proxy has sent.
        self.seen: collections.Counter[str] = collections.Counter()
        # Empty messages that a new consumer is sent. It must be its channel's only one.
        self.ready = 0
        # Nothing is answered while a test holds this.
        self.stopped = threading.Lock()
        self.transports: list[asyncio.Transport] = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.resume()

    def resume(self) -> None:
        self._server = self._run(
            self._loop.create_server(lambda: _Connection(self), "127.0.0.1", self.port, backlog=4096)
        )

    def refuse(self) -> None:
        async def stop_listening() -> None:
            self._server.close()

        self._run(stop_listening())

    def cut(self) -> None:
        async def abort() -> None:
            while self.transports:
                self.transports.pop().abort()
            await asyncio.sleep(0)

        self._run(abort())

    def close(self) -> None:
        self.refuse()
        self.cut()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

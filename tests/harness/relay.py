"""Sits between proxy and broker: records and checks each link's frames, and plays a bad network."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from . import codec
from .codec import Method
from .legality import Rules
from .support import eventually, free_port, reset

TO_BROKER, TO_PROXY = "to_broker", "to_proxy"
BOTH = (TO_BROKER, TO_PROXY)


class Link:
    """One connection from the proxy. Methods are recorded, without their content, as they are passed on."""

    def __init__(self, relay: "Relay", proxy_side: socket.socket, broker_side: socket.socket) -> None:
        self.methods: dict[str, list[Method]] = {TO_BROKER: [], TO_PROXY: []}
        self.heartbeats = dict.fromkeys(BOTH, 0)
        self.violations: list[str] = []
        self.open = True
        self.silent = relay.silent
        # The port by which the broker knows this connection.
        self.peer_port: int = broker_side.getsockname()[1]
        self._relay = relay
        self._rules = Rules()
        self._sinks = {TO_BROKER: broker_side, TO_PROXY: proxy_side}
        self._writing = {way: threading.Lock() for way in BOTH}
        self._flowing = {way: threading.Event() for way in BOTH}
        self._checking = threading.Lock()
        self._ended: set[str] = set()
        self.release(*(way for way in BOTH if way not in relay.held))

    def start(self) -> None:
        for way, source in ((TO_BROKER, self._sinks[TO_PROXY]), (TO_PROXY, self._sinks[TO_BROKER])):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._pump, args=(way, source), daemon=True).start()

    def sent(self, name: str | None = None, **fields: Any) -> list[Method]:
        """What the proxy sent, by name and field values."""
        return _select(self.methods[TO_BROKER], name, fields)

    def received(self, name: str | None = None, **fields: Any) -> list[Method]:
        return _select(self.methods[TO_PROXY], name, fields)

    @property
    def channels(self) -> set[int]:
        """The broker-side channels that are open or still closing."""
        with self._checking:
            return set(self._rules.channels) if self.open else set()

    def hold(self, *ways: str) -> None:
        """Keeps frames back, in both directions unless told which."""
        for way in ways or BOTH:
            self._flowing[way].clear()

    def release(self, *ways: str) -> None:
        for way in ways:
            self._flowing[way].set()

    def resume(self) -> None:
        self.release(*BOTH)

    def silence(self) -> None:
        """From now on nothing gets through, not even a hang-up."""
        self.silent = True

    def cut(self) -> None:
        """Resets both sockets. Frames that were held are lost."""
        self.open = False
        self.silent = True
        for sink in self._sinks.values():
            reset(sink)
        self.resume()

    def force_close(self, code: int = 320, text: str = "CONNECTION_FORCED - closed by the test", **about: int) -> None:
        """Sends the proxy a connection.close, as the broker would, and drops the broker's side."""
        close = codec.method_payload("connection.close", reply_code=code, reply_text=text, **about)
        with self._writing[TO_PROXY]:
            self._observe(TO_PROXY, codec.METHOD, 0, close)
            self.silent = True
            self._sinks[TO_PROXY].sendall(codec.frame(codec.METHOD, 0, close))
        reset(self._sinks[TO_BROKER])

    def inject(self, channel: int, name: str, /, **fields: Any) -> None:
        """Sends the proxy a method that the broker did not. No delivery may be under way on that channel."""
        payload = codec.method_payload(name, **fields)
        self._observe(TO_PROXY, codec.METHOD, channel, payload)
        self._forward(TO_PROXY, [codec.frame(codec.METHOD, channel, payload)])

    def _pump(self, way: str, source: socket.socket) -> None:
        buffer = bytearray()
        greeting = len(codec.PROTOCOL_HEADER) if way == TO_BROKER else 0
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 18):
                time.sleep(self._relay.latency)
                self._flowing[way].wait()
                batch = [chunk[:greeting]]
                buffer += chunk[greeting:]
                greeting -= len(batch[0])
                while parsed := self._next_frame(buffer):
                    if self._relay.version and way == TO_PROXY and not self.methods[way]:
                        parsed = codec.METHOD, 0, _with_version(parsed[2], self._relay.version)
                    if self._relay.trigger_for(self, way, parsed):
                        self._forward(way, batch)
                        self._relay.fire(self)
                        self._flowing[way].wait()
                    if self.open and (way == TO_BROKER or not self.silent):
                        self._observe(way, *parsed)
                    batch.append(codec.frame(*self._relay.amended(parsed)))
                self._forward(way, batch)
        self._flowing[way].wait()
        self._hang_up(way)

    def _next_frame(self, buffer: bytearray) -> tuple[int, int, bytes] | None:
        try:
            return codec.pop_frame(buffer)
        except ValueError as error:
            self.violations.append(str(error))
            self.cut()
            return None

    def _forward(self, way: str, batch: list[bytes]) -> None:
        # A failed write is left for the other direction's read to find, so that its last frames get through.
        with self._writing[way], contextlib.suppress(OSError):
            if not self.silent:
                self._sinks[way].sendall(b"".join(batch))
        batch.clear()

    def _hang_up(self, way: str) -> None:
        if way == TO_BROKER or not self.silent:
            self.open = False
        if not self.silent:
            with contextlib.suppress(OSError):
                self._sinks[way].shutdown(socket.SHUT_WR)
        self._ended.add(way)
        if len(self._ended) == 2:
            for sink in self._sinks.values():
                sink.close()

    def _observe(self, way: str, kind: int, channel: int, payload: bytes) -> None:
        with self._checking:
            try:
                violation = self._check(way, kind, channel, payload)
            except ValueError as error:
                violation = str(error)
            if violation:
                self.violations.append(violation)

    def _check(self, way: str, kind: int, channel: int, payload: bytes) -> str | None:
        self.heartbeats[way] += kind == codec.HEARTBEAT
        if kind != codec.METHOD:
            return self._rules.content_from_proxy(kind, channel, payload) if way == TO_BROKER else None
        method = codec.decode_method(channel, payload)
        self.methods[way].append(method)
        if way == TO_BROKER:
            return self._rules.method_from_proxy(method)
        self._rules.from_broker(method)
        return None


def _with_version(start: bytes, version: str) -> bytes:
    fields = codec.decode_method(0, start).fields
    fields["server_properties"]["version"] = version
    return codec.method_payload("connection.start", **fields)


def _select(methods: list[Method], name: str | None, fields: dict[str, Any]) -> list[Method]:
    return [m for m in list(methods) if name in (None, m.name) and fields.items() <= m.fields.items()]


class Relay:
    def __init__(self, broker_port: int) -> None:
        self.broker_port = broker_port
        self.port = free_port()
        self.url = f"amqp://127.0.0.1:{self.port}"
        self.links: list[Link] = []
        # Seconds added to every read, in each direction.
        self.latency = 0.0
        # The version that new links are told the broker has, in place of its own.
        self.version: str | None = None
        # Method name to the fields that are replaced on the way, to play another broker. The original is recorded.
        self.amendments: dict[str, dict[str, Any]] = {}
        self.silent = False
        self.held: set[str] = set()
        self._triggered: Link | None = None
        self._firing = threading.RLock()
        self._trigger: tuple[str, str, Callable[[Link], None]] | None = None
        self._listener: socket.socket | None = None
        self._server: threading.Thread
        self.accept()

    @property
    def open_links(self) -> list[Link]:
        return [link for link in self.links if link.open]

    @property
    def violations(self) -> list[str]:
        return [f"link {index}: {text}" for index, link in enumerate(self.links) for text in link.violations]

    def sent(self, name: str | None = None, **fields: Any) -> list[Method]:
        return [method for link in self.links for method in link.sent(name, **fields)]

    def received(self, name: str | None = None, **fields: Any) -> list[Method]:
        return [method for link in self.links for method in link.received(name, **fields)]

    def link_of(self, name: str, **fields: Any) -> Link:
        """Waits for the proxy to send such a method, and gives the newest link that carried one."""
        carriers = eventually(lambda: [link for link in self.links if link.sent(name, **fields)], f"{name} {fields}")
        return carriers[-1]

    def hold(self, *ways: str) -> None:
        """Keeps frames back on every link, new ones too, until `resume`."""
        self.held.update(ways or BOTH)
        for link in self.links:
            link.hold(*ways)

    def before(self, way: str, name: str, action: Callable[[Link], None]) -> None:
        """Calls `action` once, just before the next such method would pass: `Link.cut` or `Link.hold`, say."""
        self._triggered = None
        self._trigger = way, name, action

    @property
    def triggered(self) -> Link | None:
        """The link of the last action. A test that has seen the action's effect waits here for its end."""
        with self._firing:
            return self._triggered

    def amended(self, parsed: tuple[int, int, bytes]) -> tuple[int, int, bytes]:
        kind, channel, payload = parsed
        if self.amendments and kind == codec.METHOD:
            method = codec.decode_method(channel, payload)
            if changes := self.amendments.get(method.name):
                return kind, channel, codec.method_payload(method.name, **method.fields | changes)
        return parsed

    def trigger_for(self, link: Link, way: str, parsed: tuple[int, int, bytes]) -> bool:
        trigger = self._trigger
        if not trigger or link.silent or trigger[0] != way or parsed[0] != codec.METHOD:
            return False
        return parsed[2][:4] == codec.method_payload(trigger[1])[:4]

    def fire(self, link: Link) -> None:
        trigger, self._trigger = self._trigger, None
        if trigger:
            with self._firing:
                trigger[2](link)
                self._triggered = link

    def cut(self) -> None:
        """All links die at once, though the proxy may find their resets in any order."""
        links = list(self.links)
        for link in links:
            link.open, link.silent = False, True
        for link in links:
            link.cut()

    def silence(self) -> None:
        """Open links go silent for good, and so do those accepted before `resume`."""
        self.silent = True
        for link in self.links:
            link.silence()

    def refuse(self) -> None:
        """Refuses new connections until `resume`."""
        listener, self._listener = self._listener, None
        if listener:
            listener.shutdown(socket.SHUT_RDWR)
            # A connection that was just accepted must be in `links`, or a `cut` would miss it.
            self._server.join()
            listener.close()

    def accept(self) -> None:
        if not self._listener:
            self._listener = socket.create_server(("127.0.0.1", self.port), backlog=512)
            self._server = threading.Thread(target=self._serve, args=(self._listener,), daemon=True)
            self._server.start()

    def resume(self) -> None:
        """Undoes `hold` and `refuse`, and `silence` for new links."""
        self.silent = False
        self.held.clear()
        self.accept()
        for link in self.links:
            link.resume()

    def close(self) -> None:
        self.refuse()
        self.cut()

    def _serve(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                proxy_side, _ = listener.accept()
                try:
                    broker_side = socket.create_connection(("127.0.0.1", self.broker_port))
                except OSError:
                    reset(proxy_side)
                    continue
                link = Link(self, proxy_side, broker_side)
                self.links.append(link)
                with contextlib.suppress(OSError):
                    link.start()

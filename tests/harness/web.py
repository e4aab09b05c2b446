"""A web server on loopback, whose answers a test decides."""

import contextlib
import ssl
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .certificates import Identity


@dataclass
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes


# The status, the headers and the body.
Response = tuple[int, dict[str, str], bytes]


@dataclass
class Site:
    url: str = ""
    requests: list[Request] = field(default_factory=list)


@contextlib.contextmanager
def serve(answer: Callable[[Request], Response], identity: Identity | None = None) -> Iterator[Site]:
    site = Site()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            headers = {name.lower(): value for name, value in self.headers.items()}
            request = Request(self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
            site.requests.append(request)
            status, extra, body = answer(request)
            # The caller may have given up.
            with contextlib.suppress(OSError):
                self.send_response(status)
                for name, value in (extra | {"content-length": str(len(body))}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, format: str, *arguments: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if identity:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(identity.cert, identity.key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        site.url = f"{'https://localhost' if identity else 'http://127.0.0.1'}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield site
        finally:
            server.shutdown()

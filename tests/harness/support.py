"""Paths, names, ports and waiting."""

import collections
import os
import random
import socket
import struct
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "amqplug-tests"
BINARY = Path(os.environ.get("AMQPLUG_BINARY") or ROOT / "target/quick/amqplug").resolve()

# Seconds to wait for something that must happen. Only a failing test waits this long.
PATIENCE = float(os.environ.get("AMQPLUG_TEST_PATIENCE", "30"))

MIB = 1 << 20

T = TypeVar("T")

_port_claims: collections.deque[socket.socket] = collections.deque()


def unique(prefix: str = "test") -> str:
    return f"{prefix}-{uuid.uuid4().hex[:12]}"


def free_port() -> int:
    """A port below the ephemeral range that neither a listener nor another test run has taken."""
    while True:
        port = random.SystemRandom().randrange(16000, 32000)
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0amqplug-test-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _port_claims.append(claim)
        if len(_port_claims) > 100:
            _port_claims.popleft().close()
        return port


def is_listening(port: int) -> bool:
    """Looks without connecting, so that the server counts no client."""
    tables = [Path("/proc/net/tcp"), Path("/proc/net/tcp6")]
    rows = (line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:])
    return any(row[3] == "0A" and row[1].endswith(f":{port:04X}") for row in rows)


def reset(sock: socket.socket) -> None:
    """Ends a connection with a TCP reset, waking any thread that reads from it."""
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.shutdown(socket.SHUT_RD)
    except OSError:
        pass
    sock.close()


def eventually(check: Callable[[], T], what: str = "the condition", timeout: float = PATIENCE) -> T:
    """Polls until `check` returns something true, and returns that. A failed assert counts as not yet."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while True:
        failure = None
        try:
            if result := check():
                return result
        except AssertionError as error:
            failure = error
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout:g} s for {what}") from failure
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)


def stays(check: Callable[[], object], what: str = "the condition", seconds: float = 1.0) -> None:
    """Requires `check` to hold for a while: the way to show that something does not happen."""
    deadline = time.monotonic() + seconds
    while True:
        assert check(), f"{what} stopped holding"
        if time.monotonic() > deadline:
            return
        time.sleep(0.1)


def wait_until_stuck(progress: Callable[[], object]) -> None:
    """Waits until something has begun and then stood still for half a second."""

    def stuck() -> object:
        before = progress()
        time.sleep(0.5)
        return before and progress() == before

    eventually(stuck, "the flow to stop")

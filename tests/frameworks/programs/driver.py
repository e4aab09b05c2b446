"""The Python programs' side of the talk that ../desk.py describes."""

import os
import socket
from collections.abc import Callable

URL = os.environ["BROKER_URL"]
PREFETCH = int(os.environ["PREFETCH"])


def ask(line: str) -> str:
    with socket.create_connection(("127.0.0.1", int(os.environ["DESK_PORT"]))) as desk:
        desk.sendall(f"{os.environ['NAME']} {line}\n".encode())
        return desk.makefile().read()


def run_job(number: str) -> None:
    ask(f"start {number}")
    ask(f"done {number}")


def publish(send: Callable[[str, int], object]) -> None:
    """Calls `send` with each job's number and delay in seconds."""
    while True:
        number, delay = ask("next").split()
        try:
            send(number, int(delay))
        except Exception as error:
            ask(f"failed {error!r}")
        else:
            ask("sent")

"""All that one trial runs on: an application, a vhost, and between them relays and perhaps a proxy."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from harness import PATIENCE, Broker, Proxy, Relay

from .application import Application
from .desk import Desk
from .rows import Row
from .vhost import Vhost

# The libraries wait several seconds between attempts to reconnect, and Celery longer each time.
RECOVERY_PATIENCE = 1.5 * PATIENCE

T = TypeVar("T")


@dataclass(frozen=True)
class Venue:
    """What the trials that run together share."""

    broker: Broker
    classes: Path
    # Starting processes is most of the work, so only a few trials do that at a time.
    starting: threading.Semaphore
    # Where those that restart the broker meet.
    meeting: threading.Barrier


def comes_true(check: Callable[[], object], timeout: float) -> bool:
    """For what a failing application may never do. That is for the counts to show, so the trial goes on."""
    deadline = time.monotonic() + timeout
    while not check():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.4)
    return True


def _on_a_free_port(listen: Callable[[], T]) -> T:
    """A process that another trial is just starting can still hold the socket with which a port was found free."""
    try:
        return listen()
    except (OSError, RuntimeError) as error:
        if "Address already in use" not in str(error):
            raise
        return listen()


class Stage(contextlib.ExitStack):
    def __init__(self, venue: Venue, row: Row, workers: int, folder: Path) -> None:
        super().__init__()
        self.venue = venue
        self.row = row
        self.workers = workers
        self.folder = folder
        self.proxy: Proxy | None = None
        # The upstream that takes over in a drain.
        self.spare: Relay
        # Jobs that the broker itself forgot.
        self.forgotten: set[int] = set()
        # When the first delayed job is due.
        self.due = float("inf")
        self._old_consumers: set[str] = set()

    def build(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.vhost = Vhost(self.venue.broker)
        self.callback(self.vhost.delete)
        self.relay = self.add_relay()
        self.desk = Desk()
        self.callback(self.desk.close)
        self.callback(lambda: (self.folder / "journal").write_text("\n".join(self.desk.journal) + "\n"))

    def add_relay(self) -> Relay:
        relay = _on_a_free_port(lambda: Relay(self.venue.broker.port))
        self.callback(relay.close)
        return relay

    def start_proxy(self, upstream: str | None, config: str = "") -> Proxy:
        self.proxy = _on_a_free_port(lambda: Proxy(self.folder / "proxy", upstream, config, workers=None))
        self.callback(self.proxy.finish)
        return self.proxy

    def start_application(self) -> None:
        url = f"amqp://guest:guest@127.0.0.1:{(self.proxy or self.relay).port}/{self.vhost.name}"
        self._application = Application(self.row, url, self.desk, self.folder, self.venue.classes)
        self.callback(self._application.stop)
        self._application.start(self.workers)

    def require(self, check: Callable[[], object], what: str) -> None:
        assert comes_true(check, 4 * PATIENCE), f"waited in vain for {what}"

    def settle(self) -> None:
        self._application.settle([self.proxy.pid] if self.proxy else [])

    def all_consume(self) -> bool:
        return len(self.vhost.consumers() - self._old_consumers) >= self.workers * self.row.consumers

    def retire_consumers(self) -> None:
        """From now on, only new consumers count."""
        self._old_consumers = self.vhost.consumers()

    def wait_for_workers(self, timeout: float = RECOVERY_PATIENCE) -> None:
        back = comes_true(self.all_consume, timeout)
        self.desk.note(f"the workers are {'' if back else 'not '}back")
        self.settle()

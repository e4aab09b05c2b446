"""Brokers that outlive one pytest run. `python -m harness.kept` stops them."""

import fcntl
import json
import os
from pathlib import Path

from .broker import Broker
from .support import CACHE

HOME = Path(os.environ.get("AMQPLUG_KEPT_BROKERS") or CACHE / "kept-brokers")


def kept_broker(version: str, name: str) -> Broker:
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / f"{version}-{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        broker = Broker(version, HOME / f"{version}-{name}")
        if not broker.pid:
            broker.destroy()
            return Broker(version, broker.folder).start()
        broker.repair()
        return broker


def stop_all() -> None:
    for identity in sorted(HOME.glob("*/node.json")):
        Broker(json.loads(identity.read_text())["version"], identity.parent).destroy()


if __name__ == "__main__":
    stop_all()

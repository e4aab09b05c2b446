"""Scripts for the actor, the guest that absorbs, defers, marks, calls and maps."""

import json
from typing import Any

from . import puppet
from .proxy import Proxy

GRANTS = ["broker", "names", "passwords"]
# For a plugin that has to list a host and never calls it.
UNUSED_HOST = "http://127.0.0.1:1"


def table(*rules: dict[str, Any], name: str = "actor", options: dict[str, Any] | None = None, **wanted: Any) -> str:
    keys = {"grant": GRANTS, "http": {"hosts": [UNUSED_HOST]}} | (options or {})
    return puppet.table(puppet.script(*rules, **wanted), name, puppet.guest("actor"), **keys)


def swap(proxy: Proxy, *rules: dict[str, Any], flags: tuple[str, ...] = (), **wanted: Any) -> None:
    settings = json.dumps(puppet.script(*rules, **wanted))
    proxy.control("plugin", "load", puppet.guest("actor"), "--config", settings, *flags)


def seen(proxy: Proxy, name: str, count: int = 1) -> list[Any]:
    return puppet.seen(proxy, name, count, "actor")


def traced(proxy: Proxy, name: str) -> list[Any]:
    return puppet.traced(proxy, name, "actor")


def publish(routing_key: str, exchange: str = "", **changes: Any) -> dict[str, Any]:
    """A copy of the current message, unless `changes` say otherwise."""
    usual = {"mandatory": False, "copy": True, "set_headers": [], "remove_headers": []}
    return {"publish": {"exchange": exchange, "routing_key": routing_key} | usual | changes}


def declare_queue(name: str, passive: bool = False) -> dict[str, Any]:
    return {"declare_queue": {"name": name, "passive": passive, "durable": True, "auto_delete": False, "arguments": []}}


def request(url: str, method: str = "GET", body: bytes = b"", **headers: str) -> dict[str, Any]:
    listed = [{"name": name, "value": value} for name, value in headers.items()]
    return {"http": {"method": method, "url": url, "headers": listed, "body": list(body)}}

"""Builds the guests in tests/guests, and writes and reads the puppet's script."""

import functools
import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .proxy import Proxy
from .support import ROOT, eventually

TARGET = "wasm32-unknown-unknown"
FIXTURE = ROOT / "tests/guests/fixture-0.1.0/plugin.wasm"
# The puppet tells what it sees at debug level.
TRACE = '[log]\nlevel = "debug"\nformat = "json"\n'

ROUTE = {"properties": False, "body": False}
WHOLE = {"properties": True, "body": True}


def toolchain() -> dict[str, str]:
    """The variables with which cargo builds for wasm."""
    folder = subprocess.run([ROOT / "plugins/toolchain"], stdout=subprocess.PIPE, text=True, check=True).stdout
    return {"PATH": f"{folder.strip()}:{os.environ['PATH']}"}


@functools.cache
def _built() -> Path:
    # Shared with the other Rust guests, so that the bindings generator is compiled once.
    output = ROOT / "plugins/target"
    subprocess.run(
        ["cargo", "build", "--quiet", "--release", "--locked", "--target", TARGET, "--target-dir", output],
        cwd=ROOT / "tests/guests",
        env=os.environ | toolchain(),
        check=True,
    )
    return output / TARGET / "release"


def guest(name: str = "puppet") -> Path:
    return _built() / f"{name.replace('-', '_')}.wasm"


def toml(value: Any) -> str:
    """An inline TOML value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


def script(*rules: dict[str, Any], **subscriptions: Any) -> dict[str, Any]:
    """The puppet's settings."""
    nothing = {"clients": False, "methods": [], "closes": False, "cancels": False, "links": False}
    return {"subscribe": nothing | subscriptions, "rules": list(rules)}


def rule(on: str, *steps: Any, when: str = "", verdict: Any = None) -> dict[str, Any]:
    return {"on": on, "when": when, "steps": list(steps)} | ({} if verdict is None else {"verdict": verdict})


def table(settings: dict[str, Any], name: str = "puppet", path: Path | None = None, **options: Any) -> str:
    """A [[plugin]] table."""
    keys = {"name": name, "path": str(path or guest()), "config": settings} | options
    return "[[plugin]]\n" + "".join(f"{key} = {toml(value)}\n" for key, value in keys.items())


def load(proxy: Proxy, settings: dict[str, Any], *flags: str, **options: Any) -> subprocess.CompletedProcess[str]:
    return proxy.control("plugin", "load", guest(), "--config", json.dumps(settings), *flags, **options)


def methods(*ids: tuple[int, int], direction: str = "ToBroker") -> list[dict[str, Any]]:
    return [{"direction": direction, "class_id": class_id, "method_id": method_id} for class_id, method_id in ids]


def reply(code: int = 403, text: str = "the puppet says no") -> dict[str, Any]:
    return {"code": code, "text": text}


def reject(code: int = 403, text: str = "the puppet says no", requeue: bool = False) -> dict[str, Any]:
    return {"Reject": {"reply": reply(code, text), "requeue": requeue}}


def fields(**values: Any) -> list[dict[str, Any]]:
    kinds = {str: "Text", bool: "Boolean", int: "Integer", float: "Real"}
    return [
        {"name": name, "value": {kinds[type(value)]: value} if type(value) in kinds else value or "Void"}
        for name, value in values.items()
    ]


def change(headers: dict[str, Any] | None = None, remove: Iterable[str] = (), **edits: Any) -> dict[str, Any]:
    return {"Change": {"set_headers": fields(**(headers or {})), "remove_headers": list(remove)} | edits}


def lines(proxy: Proxy, plugin: str = "puppet") -> list[dict[str, Any]]:
    """What the log of a proxy started with TRACE holds about a plugin."""
    whole_lines = proxy.log.split("\n")[:-1]
    return [line for line in map(json.loads, whole_lines) if line.get("plugin") == plugin]


def traced(proxy: Proxy, name: str, plugin: str = "puppet") -> list[Any]:
    """The events, or the answers to a step, that the puppet has logged so far."""
    parts = (line["message"].partition(" ") for line in lines(proxy, plugin) if line["level"] == "debug")
    return [json.loads(details) for first, _, details in parts if first == name]


def seen(proxy: Proxy, name: str, count: int = 1, plugin: str = "puppet") -> list[Any]:
    """Waits until there are at least `count` of them."""
    eventually(lambda: len(traced(proxy, name, plugin)) >= count, f"{plugin} to log {count} of {name}")
    return traced(proxy, name, plugin)


def chain(proxy: Proxy) -> dict[str, Any]:
    """The running plugins by name, in order."""
    return {plugin["name"]: plugin for plugin in proxy.json("plugin", "list")}

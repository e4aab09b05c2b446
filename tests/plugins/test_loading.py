"""`plugin check`, files that are no good, and the cache of compiled code. None of it needs a broker."""

import hashlib
import json
import os
import stat

import pytest

from harness import ROOT, run_amqplug
from harness.puppet import FIXTURE, WHOLE, guest, methods, rule, script, table

BUNDLED = ROOT / "host/bundled"


def check(*arguments, **options):
    return run_amqplug("plugin", "check", *arguments, **options)


def test_check_shows_interfaces_and_subscriptions():
    settings = json.dumps(script(publishes=WHOLE, methods=methods((50, 10)), links=True, tick_every=1500))
    subscriptions = ["links", "publishes with properties and body", "queue.declare to broker", "tick every 1s 500ms"]
    shown = dict(line.split(maxsplit=1) for line in check(guest(), "--config", settings).stdout.splitlines())
    assert shown["exports"] == "lifecycle, clients, frames, messages, screening, channels, links"
    assert set(shown["imports"].split(", ")) == {"log", "metrics", "clock", "random", "store", "views", "actions"}
    assert shown["subscribes"] == ", ".join(subscriptions)
    report = json.loads(check(guest(), "--config", settings, "--json").stdout)
    assert (report["name"], report["subscriptions"]) == ("puppet", subscriptions)
    assert report["sha256"] == hashlib.sha256(guest().read_bytes()).hexdigest()


@pytest.mark.parametrize("settings", ["resubscribe = true", "{ resubscribe = true }", '{"resubscribe": true}'])
def test_settings_are_toml_or_json(settings):
    assert "cancels" in check("reconnect", "--config", settings).stdout


def patched(old, new):
    return lambda wasm: wasm.replace(old, new)


# How to spoil close-dedup, and what the error must say.
SPOILED = {
    "empty": (lambda _: b"", "the file is empty"),
    "text": (lambda _: b"(module)", "not a WebAssembly binary"),
    "cut short": (lambda wasm: wasm[:5000], "not a valid WebAssembly component"),
    "garbage": (lambda wasm: wasm[:8] + bytes(range(256)), "not a valid WebAssembly component"),
    "garbage module": (lambda _: b"\0asm\1\0\0\0" + bytes(range(256)), "core module that is damaged"),
    "empty module": (lambda _: b"\0asm\1\0\0\0", "does not export amqplug:plugin/lifecycle@0.1.0"),
    "later WIT": (patched(b"@0.1.0", b"@0.2.0"), "amqplug:plugin/lifecycle@0.2.0"),
    "unknown import": (patched(b"plugin/log@", b"plugin/lag@"), "amqplug:plugin/lag@0.1.0"),
    "other record": (patched(b"never-opened", b"never-opener"), "channels.on-close does not match version 0.1.0"),
    "missing function": (patched(b"on-cancel", b"on-cancer"), "channels.on-cancel does not match"),
}


@pytest.mark.parametrize("damage", SPOILED)
def test_a_bad_file_is_refused_with_the_reason(tmp_path, damage):
    spoil, reason = SPOILED[damage]
    path = tmp_path / "bad.wasm"
    path.write_bytes(spoil((BUNDLED / "close-dedup.wasm").read_bytes()))
    done = check(path, env={"XDG_CACHE_HOME": str(tmp_path)})
    assert done.returncode == 1 and reason in done.stderr and str(path) in done.stderr


def test_a_guest_of_a_later_patch_version_loads(tmp_path):
    path = tmp_path / "later.wasm"
    path.write_bytes((BUNDLED / "close-dedup.wasm").read_bytes().replace(b"@0.1.0", b"@0.1.7"))
    assert "closes" in check(path, env={"XDG_CACHE_HOME": str(tmp_path)}).stdout


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe.wasm")
    with (tmp_path / "huge.wasm").open("wb") as sparse:
        sparse.truncate(1 << 30)
    for name, reason in [("pipe.wasm", "not a regular file"), ("huge.wasm", "larger than"), ("no.wasm", "No such")]:
        assert reason in check(tmp_path / name).stderr


def test_what_configure_does_wrong_is_named():
    assert "subscribes to links but does not export" in check(guest("wasi-probe"), "--config", "links = 1").stderr
    refusing = script(rule("configure", {"log": ["Info", "thinking"]}, verdict="max must be \x1b[1m positive"))
    said = check(guest(), "--config", json.dumps(refusing)).stderr
    assert "refused its settings: max must be" in said and "log: thinking" in said and "\x1b" not in said
    assert "neither TOML nor a JSON object" in check(guest(), "--config", "what").stderr


def test_a_proxy_does_not_start_with_a_broken_plugin(tmp_path):
    config = tmp_path / "amqplug.toml"
    config.write_text('upstream = "amqp://127.0.0.1:1"\n' + table({"typo": 1}, "guard"))
    for command in [["check"], []]:
        done = run_amqplug(*command, "-c", config)
        assert done.returncode == 1 and "plugin guard: it refused its settings" in done.stderr


class Cache:
    def __init__(self, base):
        self.base, self.folder = base, base / "amqplug"

    def use(self, plugin="close-dedup"):
        done = check(plugin, env={"XDG_CACHE_HOME": str(self.base)})
        assert done.returncode == 0 and f"bundled:{plugin}" in done.stdout
        return done

    def entry(self, plugin="close-dedup"):
        [path] = self.folder.glob(hashlib.sha256((BUNDLED / f"{plugin}.wasm").read_bytes()).hexdigest() + "*")
        return path


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path)


def test_compiled_code_is_kept_privately_and_used_again(cache):
    cache.use()
    written = cache.entry().stat()
    assert (stat.S_IMODE(cache.folder.stat().st_mode), stat.S_IMODE(written.st_mode)) == (0o700, 0o600)
    cache.use()
    assert cache.entry().stat().st_ino == written.st_ino


def test_a_damaged_or_foreign_entry_is_compiled_again(cache):
    cache.use()
    cache.use("stamp")
    good, middle = cache.entry().read_bytes(), cache.entry().stat().st_size // 2
    flipped = good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]
    for bad in [b"", good[:middle], flipped, cache.entry("stamp").read_bytes()]:
        cache.entry().write_bytes(bad)
        assert "closes" in cache.use().stdout
        assert cache.entry().read_bytes() == good
    cache.entry().chmod(0o666)
    cache.use()
    assert stat.S_IMODE(cache.entry().stat().st_mode) == 0o600


def test_a_folder_that_others_can_write_to_is_not_used(cache):
    cache.folder.mkdir()
    cache.folder.chmod(0o777)
    assert "other users have access" in cache.use().stderr
    assert not list(cache.folder.iterdir())


def test_a_folder_that_cannot_be_made_costs_only_a_warning(cache):
    cache.folder.write_text("a file is in the way")
    assert "not cached" in cache.use().stderr


def test_the_cache_drops_its_oldest_entries(cache):
    cache.folder.mkdir(mode=0o700)
    for age in range(200):
        (path := cache.folder / f"{age}.compiled").touch()
        os.utime(path, (0, 1000 - age))
    cache.use()
    kept = {path.name for path in cache.folder.iterdir()}
    assert kept == {cache.entry().name} | {f"{age}.compiled" for age in range(127)}


def test_the_fixture_is_the_component_that_was_released():
    assert (
        hashlib.sha256(FIXTURE.read_bytes()).hexdigest()
        == "8f965cfc254e19ce6087dc93959ff363eff621949b389eb1fba1f68e6ae5ce95"
    )


def test_names_that_would_share_their_metrics_are_refused(tmp_path):
    (file := tmp_path / "amqplug.toml").write_text(table(script(), "a-b") + table(script(), "a_b"))
    refused = run_amqplug("check", file, "amqp://127.0.0.1:1")
    assert "the same names for their metrics" in refused.stderr

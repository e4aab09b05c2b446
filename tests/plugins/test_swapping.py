"""Loading, unloading and swapping plugins on a running proxy."""

import json
import os
import signal
import socket
import stat
import subprocess
import threading
from pathlib import Path

import pytest

from harness import BINARY, eventually, stays
from harness.outage import begin_outage, receives
from harness.puppet import FIXTURE, ROUTE, TRACE, chain, change, guest, load, rule, script, seen, table

DEFAULTS = ["close-dedup", "reconnect", "consumer-reaper"]


def stamping(version):
    return script(rule("publish", verdict=change({"version": version})), publishes=ROUTE)


@pytest.fixture
def stamp_of(node, queue):
    """Publishes on a channel, and gives the version that stamped the message."""

    def publish(channel):
        channel.publish_confirmed(queue)
        return node.take(queue, 1)[0].properties.get("headers", {}).get("version")

    return publish


def test_load_swap_rollback_and_unload_reach_an_open_connection(proxy, stamp_of):
    channel = proxy.connect().channel(confirm=True)
    assert (list(chain(proxy)), stamp_of(channel)) == (DEFAULTS, None)
    assert load(proxy, stamping(1), "--on-error", "skip").stdout.startswith("loaded puppet (")
    assert (list(chain(proxy)), stamp_of(channel)) == (["puppet", *DEFAULTS], 1)
    assert "no earlier version" in proxy.control("plugin", "rollback", "puppet", check=False).stderr
    load(proxy, stamping(2))
    assert (stamp_of(channel), chain(proxy)["puppet"]["on_error"]) == (2, "skip")
    for version in [1, 2]:
        proxy.control("plugin", "rollback", "puppet")
        assert stamp_of(channel) == version
    assert [line.split()[:3] for line in proxy.control("plugin", "list").stdout.splitlines()][1] == [
        "puppet",
        "enforce",
        "skip",
    ]
    proxy.control("plugin", "unload", "puppet")
    assert (list(chain(proxy)), stamp_of(channel)) == (DEFAULTS, None)
    assert 'plugin="puppet"' not in proxy.http("/metrics")[1]
    refused = proxy.control("plugin", "unload", "puppet", check=False)
    assert refused.returncode == 1 and 'no plugin is named "puppet"; loaded: close-dedup' in refused.stderr
    assert stat.S_IMODE(proxy.control_socket.stat().st_mode) & 0o077 == 0


def test_a_place_in_the_chain_can_be_chosen(proxy, stamp_of):
    load(proxy, stamping("a"), "--name", "a")
    load(proxy, stamping("b"), "--name", "b")
    channel = proxy.connect().channel(confirm=True)
    assert stamp_of(channel) == "b"
    load(proxy, stamping("b"), "--name", "b", "--before", "a")
    assert (list(chain(proxy)), stamp_of(channel)) == (["b", "a", *DEFAULTS], "a")


def test_a_swap_carries_over_the_clients_that_logged_in(start_proxy):
    proxy = start_proxy(TRACE + table(script(clients=True)))
    client = proxy.connect()
    load(proxy, script(clients=True))
    client.close()
    assert seen(proxy, "gone") == [seen(proxy, "login")[0]["id"]]


def test_a_broken_replacement_is_refused_and_the_old_one_goes_on(start_proxy, stamp_of, tmp_path):
    proxy = start_proxy(table(stamping(1)))
    channel = proxy.connect().channel(confirm=True)
    cut = tmp_path / "puppet.wasm"
    cut.write_bytes(guest().read_bytes()[:-20_000])
    for attempt, reason in [
        (proxy.control("plugin", "load", cut, check=False), "damaged"),
        (proxy.control("plugin", "load", tmp_path / "puppet.missing", check=False), "No such file"),
        (load(proxy, {"typo": 1}, check=False), "unknown field `typo`"),
        (load(proxy, script(rule("configure", "panic")), check=False), "told to"),
        (load(proxy, script(tick_every=1), check=False), "tick-every is under 10ms"),
        (load(proxy, stamping(2), "--memory", "64KiB", check=False), "memory cap"),
    ]:
        assert attempt.returncode == 1 and reason in attempt.stderr
    assert stamp_of(channel) == 1
    assert chain(proxy)["puppet"]["previous_sha256"] is None


def test_sighup_makes_the_chain_what_the_file_says_or_changes_nothing(start_proxy, stamp_of):
    steady = table(script(), "steady")
    proxy = start_proxy(steady + table(stamping(1)))
    channel = proxy.connect().channel(confirm=True)
    proxy.reload(steady + table(stamping(2)) + '[[plugin]]\nname = "close-dedup"\nenabled = false\n')
    proxy.wait_for_metric("amqplug_reloads_total", 1, outcome="ok")
    assert (list(chain(proxy)), stamp_of(channel)) == (["steady", "puppet", *DEFAULTS[1:]], 2)
    assert proxy.metric("amqplug_plugins_calls_total", plugin="steady", event="configure") == 1

    proxy.reload(table(stamping(3)) + table({"typo": 1}, "broken"))
    proxy.wait_for_log("plugin broken: .*typo")
    assert (list(chain(proxy)), stamp_of(channel)) == (["steady", "puppet", *DEFAULTS[1:]], 2)


def test_watch_follows_a_file_and_waits_for_all_of_it(start_proxy, stamp_of, tmp_path):
    path, fixture = tmp_path / "puppet.wasm", FIXTURE.read_bytes()
    path.write_bytes(guest().read_bytes())
    proxy = start_proxy(table(stamping(1), path=path), flags=["--watch"])
    channel = proxy.connect().channel(confirm=True)
    first = chain(proxy)["puppet"]["sha256"]

    with path.open("wb", buffering=0) as file:
        file.write(fixture[: len(fixture) // 2])
        proxy.wait_for_log("changed file was refused.* plugin=puppet")
        assert (chain(proxy)["puppet"]["sha256"], stamp_of(channel)) == (first, 1)
        file.write(fixture[len(fixture) // 2 :])
    eventually(lambda: chain(proxy)["puppet"]["previous_sha256"] == first, "the swap", timeout=120)

    proxy.control("plugin", "rollback", "puppet")
    path.unlink()
    stays(lambda: chain(proxy)["puppet"]["sha256"] == first, seconds=0.7)
    (tmp_path / "new").write_bytes(fixture)
    (tmp_path / "new").rename(path)
    eventually(lambda: chain(proxy)["puppet"]["sha256"] != first, "the renamed file")
    assert stamp_of(channel) == 1


def test_traffic_flows_while_the_compiler_stands_still(start_proxy, stamp_of, tmp_path):
    proxy = start_proxy(env={"XDG_CACHE_HOME": str(tmp_path)})
    channel = proxy.connect().channel(confirm=True)
    command = [BINARY, "plugin", "load", guest(), "--config", json.dumps(stamping(1))]
    with subprocess.Popen([*command, "--control-socket", proxy.control_socket]) as loading:

        def compilers():
            found = subprocess.run(["pgrep", "-P", str(proxy.pid), "-f", "plugin compile"], capture_output=True)
            return found.stdout.split()

        compiler = int(eventually(compilers, "a compiler")[0])
        os.kill(compiler, signal.SIGSTOP)
        try:
            assert stamp_of(channel) is None and list(chain(proxy)) == DEFAULTS
        finally:
            os.kill(compiler, signal.SIGCONT)
    assert (loading.returncode, stamp_of(channel)) == (0, 1)
    assert not Path(f"/proc/{compiler}").exists()


def swap(proxy, settings):
    """What `plugin load` sends, without the cost of a process."""
    load = {"table": {"path": str(guest()), "config": settings}, "watch": False}
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(str(proxy.control_socket))
        control.sendall(json.dumps({"plugin": {"load": load}}).encode() + b"\n")
        assert "ok" in json.loads(control.makefile().readline())


def test_a_thousand_swaps_lose_repeat_and_reorder_nothing(start_proxy, node, make_queue):
    def numbering(version):
        return script(rule("publish", {"number": f"v{version}"}), publishes=ROUTE)

    proxy = start_proxy(table(numbering(0)), upstream=node.url, workers=2)
    queues = [make_queue() for _ in range(4)]
    channels = [proxy.connect().channel(confirm=True) for _ in queues]
    failures, memory, rounds = [], {}, threading.Semaphore(0)

    def swaps():
        try:
            for version in range(1, 1001):
                assert rounds.acquire(timeout=60)
                swap(proxy, numbering(version))
                memory[version] = proxy.memory(), proxy.descriptors()
        except BaseException as error:
            failures.append(error)

    swapper = threading.Thread(target=swaps)
    swapper.start()
    while swapper.is_alive():
        for channel, queue in zip(channels, queues, strict=True):
            channel.publish_all(queue, [b"%d" % (channel.published + n) for n in range(5)])
        rounds.release(3)
        assert all(channel.confirms()[channel.published] for channel in channels)
    assert not failures

    numbers, versions = [], set()
    for channel, queue in zip(channels, queues, strict=True):
        assert all(channel.settled.values()) and node.count(queue) == channel.published
        messages = node.take(queue, channel.published)
        assert [int(message.body) for message in messages] == list(range(channel.published))
        stamps = [message.properties["headers"] for message in messages]
        assert {len(stamp) for stamp in stamps} == {1}, "a message was seen by two versions"
        in_order = [int(name[1:]) for stamp in stamps for name in stamp]
        assert in_order == sorted(in_order)
        versions.update(in_order)
        numbers += [number for stamp in stamps for number in stamp.values()]
    assert sorted(numbers) == list(range(1, len(numbers) + 1))
    assert len(versions) > 100, "the swaps did not overlap the traffic"
    assert memory[1000][0] - memory[200][0] < 4 << 20 and memory[1000][1] <= memory[200][1] + 2


@pytest.mark.parametrize("commands", [["load"], ["unload"], ["unload", "load"]], ids="-".join)
def test_swapping_reconnect_in_an_outage_strands_nobody(proxy, relay, node, queue, commands):
    channel = proxy.connect().channel()
    channel.consume(queue)
    begin_outage(proxy, relay)
    for command in commands:
        proxy.control("plugin", command, "reconnect")
    relay.resume()
    receives(channel, node, queue)

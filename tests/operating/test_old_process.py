"""During an upgrade, the old process stays in sight until it has gone."""

import contextlib
import shutil
import signal
from pathlib import Path

import pytest

from harness import BINARY, Proxy, eventually, run_amqplug

PATIENT = '[shutdown]\nclient_close_timeout = "10m"'


@pytest.fixture
def upgrade(relay):
    with contextlib.ExitStack() as cleanup:

        def replace(old):
            ports = {"port": old.port, "http_port": old.http_port}
            new = Proxy(old.folder, relay.url, PATIENT, flags=["--reuse-port"], **ports)
            cleanup.callback(new.finish)
            eventually(lambda: new.json("status")["pid"] == new.pid)
            old.signal(signal.SIGTERM)
            eventually(lambda: old_processes(new).get(old.pid, {}).get("state") == "draining")
            return new

        yield replace


def old_processes(proxy):
    return {it["pid"]: it for it in proxy.json("status")["old_processes"]}


def test_status_metrics_and_history(start_proxy, upgrade, queue):
    old = start_proxy(PATIENT)
    assert old.metric("amqplug_old_processes") == 0
    clients = [old.connect(properties={"connection_name": name}) for name in ("before", "after")]
    old.control("close", "before")
    new = upgrade(old)

    clients[1].channel(confirm=True).publish_confirmed(queue)
    new.wait_for_metric("amqplug_old_process_published_total", 1, pid=str(old.pid))
    new.wait_for_metric("amqplug_old_process_clients", 1)
    assert new.metric("amqplug_old_processes") == 1 and new.metric("amqplug_clients") == 0
    assert f"pid {old.pid}, draining" in new.control("status").stdout

    socket = old_processes(new)[old.pid]["control_socket"]
    assert run_amqplug("close", "after", "--control-socket", socket).returncode == 0
    assert old.wait() == 0
    eventually(lambda: not old_processes(new))
    assert "amqplug_old_process_" not in new.http("/metrics")[1] and not list(old.folder.glob("control.sock.*"))
    assert [it["name"] for it in new.json_lines("events", "--kind", "close")] == ["before", "after"]
    assert new.json_lines("events", "--kind", "process")[-1]["reason"] == f"pid {old.pid} stopped"


def test_the_oldest_stays_in_sight_when_the_one_between_has_gone(start_proxy, upgrade):
    first = start_proxy(PATIENT)
    first.connect()
    second = upgrade(first)
    second.connect()
    third = upgrade(second)
    assert set(old_processes(third)) == {first.pid, second.pid}
    second.kill()
    eventually(lambda: set(old_processes(third)) == {first.pid})


def test_each_event_is_there_once_after_two_upgrades(start_proxy, upgrade):
    def close(name, socket):
        assert run_amqplug("close", name, "--control-socket", socket).returncode == 0

    def with_clients(proxy, *names):
        return [proxy.connect(properties={"connection_name": name}) for name in names]

    def closes():
        return [(it["name"], it["pid"]) for it in third.json_lines("events", "--kind", "close")]

    first = start_proxy(PATIENT)
    clients = with_clients(first, "a", "c", "stays")
    close("a", first.control_socket)
    second = upgrade(first)
    clients += with_clients(second, "b", "d", "stays")
    close("b", second.control_socket)
    third = upgrade(second)
    for name, old in ("c", first), ("d", second):
        close(name, old_processes(third)[old.pid]["control_socket"])
    expected = [("a", first.pid), ("b", second.pid), ("c", first.pid), ("d", second.pid)]
    eventually(lambda: set(closes()) == set(expected))
    # Whatever the second had from the first has arrived once it has gone.
    close("stays", old_processes(third)[second.pid]["control_socket"])
    eventually(lambda: ("stays", second.pid) in closes() and second.pid not in old_processes(third))
    assert closes() == [*expected, ("stays", second.pid)]


def test_status_says_when_the_binary_has_been_replaced(folder, monkeypatch, start_proxy):
    monkeypatch.setattr("harness.proxy.BINARY", Path(shutil.copy(BINARY, folder / "amqplug")))
    proxy = start_proxy()
    assert not proxy.json("status")["binary_replaced"]
    Path(shutil.copy(BINARY, folder / "new")).replace(folder / "amqplug")
    assert "this process still runs the old one" in proxy.control("status").stdout

"""`amqplug top`: its views in a pipe, and its screen in a real terminal."""

import contextlib
import json
import os
import re
import select
import shlex
import signal
import subprocess
import threading

import pytest

from harness import BINARY, PATIENCE, eventually
from harness.outage import holding


@pytest.fixture
def flood(proxy, user, queue):
    """Clients that connect, publish once and leave."""
    stop = threading.Event()

    def run():
        while not stop.wait(0.005):
            with proxy.connect(properties={"connection_name": "cron"}, **user) as client:
                client.channel().publish(queue, b"x" * 100)

    (thread := threading.Thread(target=run)).start()
    yield user["user"]
    stop.set()
    thread.join()


class Terminal:
    def __init__(self, folder, command, width=110):
        self.socket = folder / "tmux"
        self.tmux(
            "-u",
            "new-session",
            "-d",
            "-x",
            width,
            "-y",
            30,
            f"{command}; echo ended with $?; stty -a | grep -o '.icanon'; sleep 600",
        )

    def tmux(self, *arguments):
        command = ["tmux", "-f", "/dev/null", "-S", self.socket, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def shows(self, pattern, *keys):
        if keys:
            self.tmux("send-keys", *keys)

        def found():
            screen = self.tmux("capture-pane", "-p")
            assert re.search(pattern, screen, re.MULTILINE | re.DOTALL), screen
            return screen

        return eventually(found, pattern)


@pytest.fixture
def terminal(proxy, folder):
    made = Terminal(
        folder, shlex.join(map(str, [BINARY, "top", "-i", "0.2", "--control-socket", proxy.control_socket]))
    )
    yield made
    made.tmux("kill-server")


def view(proxy, name):
    return proxy.json("top", "--view", name, "-n", "1", "-i", "0.5")


def test_a_flood_of_short_lived_clients_heads_the_logins_and_exchanges(proxy, flood):
    proxy.connect()
    [login] = view(proxy, "logins")
    assert (login["user"], login["latest_client"]) == (flood, "127.0.0.1 cron")
    assert login["connects_per_second"] > 0 and login["published_bytes_per_second"] == pytest.approx(
        100 * login["published_per_second"]
    )
    assert (view(proxy, "exchanges")[0]["exchange"], view(proxy, "exchanges")[0]["user"]) == ("amq.default", flood)
    lines = proxy.control("top", "--view", "logins", "-n", "1", "-i", "0.2").stdout.splitlines()
    assert lines[0].split()[:3] == ["USER", "VHOST", "CONN/S"] and lines[1].startswith(flood)


def test_a_consumer_that_was_stuck_before_top_began_heads_the_queues(proxy, node, make_queue):
    stuck, idle = make_queue(), make_queue()
    holding(proxy, node, stuck, [b"job"] * 2)
    [client] = proxy.json("clients")
    proxy.connect().channel().consume(idle)
    eventually(lambda: proxy.json("consumers")[0]["stalled_seconds"] >= 5)
    first, second = view(proxy, "queues")
    assert (first["queue"], first["unacked"], first["stalled_client"]) == (stuck, 2, client["id"])
    assert (second["queue"], second["consumers"], second["stalled_seconds"]) == (idle, 1, 0)


def test_plugins_show_their_verdicts(proxy):
    client = proxy.connect()
    client.channel().close()
    client.call("channel.close", 1, reply_code=200)
    plugins = {it["plugin"]: it for it in view(proxy, "plugins")}
    assert plugins["close-dedup"]["verdicts"] == "answer 1, forward 1" and plugins["reconnect"]["faults"] == 0


def test_the_screen_has_views_sorting_and_graphs_and_q_gives_the_terminal_back(proxy, node, queue, flood, terminal):
    proxy.connect(properties={"connection_name": "aardvark\x1b[2J"})
    terminal.shows(rf"published [1-9].*█.*USER +VHOST.*{flood} +/ +[1-9].*cron +[▁-█]+")
    terminal.shows(r"ID +ADDRESS.*aardvark\\u\{1b\}\[2J", "2")
    terminal.shows(r"EXCHANGE.*amq\.default", "Tab")
    holding(proxy, node, queue, [b"job"])
    terminal.shows(rf"QUEUE.*{queue}", "4")
    terminal.shows("PLUGIN▲.*close-dedup.*consumer-reaper.*reconnect", "5", "Right")
    terminal.shows("PLUGIN▼.*reconnect.*consumer-reaper.*close-dedup", "r")
    assert "reconnect" not in terminal.shows(r"TREND *\nconsumer-reaper", "Down")
    for width, height in (20, 5), (1, 1), (110, 30):
        terminal.tmux("resize-window", "-x", width, "-y", height)
        terminal.shows("q quit" if width > 1 else "")
    terminal.shows("scroll")
    assert "TREND" not in terminal.shows(r"ended with 0\n icanon", "q")


def test_the_screen_says_when_the_proxy_has_gone(proxy, terminal):
    terminal.shows(f"pid {proxy.pid}")
    proxy.stop()
    terminal.shows("no proxy is running")
    terminal.shows("ended with 0", "C-c")


@pytest.mark.parametrize("before", ["", "trap '' HUP; "], ids=["with SIGHUP", "without"])
def test_it_ends_when_its_terminal_goes(proxy, folder, before):
    top = shlex.join(map(str, [BINARY, "top", "-i", "0.2", "--control-socket", proxy.control_socket]))
    terminal = Terminal(folder, f"{before}exec {top}")
    with contextlib.ExitStack() as cleanup:
        process = os.pidfd_open(int(terminal.tmux("display-message", "-p", "#{pane_pid}")))
        cleanup.callback(os.close, process)
        try:
            terminal.shows(f"pid {proxy.pid}")
        finally:
            terminal.tmux("kill-server")
        if not select.select([process], [], [], PATIENCE)[0]:
            signal.pidfd_send_signal(process, signal.SIGKILL)
            pytest.fail("top outlived its terminal")


def test_a_flooder_that_connected_before_top_began_is_named(proxy, spawn):
    flooder = proxy.connect(properties={"connection_name": "import"}).channel(confirm=True)
    top = spawn("top", "--view", "logins", "-n", "1", "--json", "--control-socket", proxy.control_socket)
    while top.poll() is None:
        flooder.publish_confirmed("nowhere")
    assert json.load(top.stdout)[0]["latest_client"] == "127.0.0.1 import"


def test_a_client_that_only_connects_is_not_taken_for_the_flooder(start_proxy):
    proxy = start_proxy("[metrics]\ntraffic = true")
    flooder = proxy.connect(properties={"connection_name": "import"}).channel(confirm=True)
    flooder.publish_all("nowhere", [b""] * 300)
    flooder.confirms()
    proxy.connect(properties={"connection_name": "bystander"})
    assert view(proxy, "logins")[0]["latest_client"] == "127.0.0.1 import"

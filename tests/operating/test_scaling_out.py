"""Two proxies behind HAProxy, and one replacing another on the same port."""

import concurrent.futures
import contextlib
import itertools
import signal
import subprocess
import threading
from http.client import HTTPConnection

import pytest

from harness import PATIENCE, ROOT, Client, eventually, free_port, run_amqplug
from harness.support import is_listening

PATIENT = ["--term-client-close-timeout", "600"]


@contextlib.contextmanager
def short_lived_publishers(node, queue, *addresses):
    """Gives a function that waits for more of them to finish. A single failed connect or publish fails the test."""
    stop, sent, numbers = threading.Event(), [], itertools.count()

    def publish(address):
        while not stop.wait(0.002):
            body = b"%d" % next(numbers)
            with Client(address) as client:
                client.channel(confirm=True).publish_confirmed(queue, body)
            sent.append(body)

    def carry_on():
        goal = len(sent) + 40
        eventually(lambda: len(sent) >= goal or any(publisher.done() for publisher in publishers))

    with concurrent.futures.ThreadPoolExecutor(len(addresses)) as threads:
        publishers = [threads.submit(publish, address) for address in addresses]
        try:
            carry_on()
            yield carry_on
            carry_on()
        finally:
            stop.set()
    for publisher in publishers:
        publisher.result()
    assert sorted(message.body for message in node.take(queue, len(sent))) == sorted(sent)


@pytest.fixture
def haproxy(folder):
    """Runs the example configuration, on loopback ports of the test's own."""
    with contextlib.ExitStack() as cleanup:

        def start(proxies):
            port = free_port()
            text = (ROOT / "examples/deploy/haproxy.cfg").read_text().replace("bind :5672", f"bind 127.0.0.1:{port}")
            for number, proxy in enumerate(proxies, 1):
                example = f"amqplug-{number}:5673 check port 15673"
                assert example in text
                text = text.replace(example, f"127.0.0.1:{proxy.port} check port {proxy.http_port}")
            (folder / "haproxy.cfg").write_text(text)
            process = cleanup.enter_context(
                subprocess.Popen(["/usr/sbin/haproxy", "-db", "-f", folder / "haproxy.cfg"])
            )
            cleanup.callback(process.kill)
            eventually(lambda: is_listening(port), "HAProxy")
            return port

        yield start


def test_two_behind_haproxy_and_one_leaves(start_proxy, haproxy, node, queue):
    config = '[listen]\nproxy_protocol = "127.0.0.0/8"'
    proxies = [start_proxy(config, node.url, flags=PATIENT) for _ in range(2)]
    port = haproxy(proxies)
    with Client(port) as client:
        seen = [listed["address"] for proxy in proxies for listed in proxy.json("clients")]
        assert seen == ["{}:{}".format(*client.socket.getsockname())]
    with short_lived_publishers(node, queue, port, port):
        eventually(lambda: all(proxy.metric("amqplug_messages_total") > 0 for proxy in proxies), "both to serve")
        assert proxies[0].stop() == 0


def test_an_upgrade_refuses_no_connect(start_proxy, node, queue, folder, make_queue):
    control, unix = folder / "control", folder / "amqp.sock"
    config = f'[[listen]]\n[[listen]]\nunix = "{unix}"'
    flags = [*PATIENT, "--control-socket", control]
    old = start_proxy(config, node.url, flags=flags, workers=2)
    ports = {"port": old.port, "http_port": old.http_port}
    long_lived = old.connect().channel(confirm=True)

    with short_lived_publishers(node, queue, old.port, old.port, old.port, unix) as carry_on:
        new = start_proxy(config, node.url, flags=[*flags, "--reuse-port"], workers=2, **ports)
        new.wait_for_log("INFO +listening")
        carry_on()
        old.signal(signal.SIGTERM)
        old.wait_for_log("shutting down")
        carry_on()
        assert {new.http("/readyz")[0] for _ in range(30)} == {200}
        long_lived.publish_confirmed(make_queue())
        long_lived.client.close()
        assert old.wait() == 0
    assert f"pid {new.pid}" in run_amqplug("status", "--control-socket", control).stdout


def test_the_old_process_goes_on_when_the_new_one_is_given_up(spawn, folder, relay, passes):
    def answering():
        return run_amqplug("status", "-p", str(port), env={"TMPDIR": str(folder)}).stdout

    port, http = free_port(), free_port()
    arguments = ["-p", port, "-b", http, relay.url]
    old = spawn(*arguments, *PATIENT)
    eventually(lambda: f"pid {old.pid}" in answering())
    new = spawn(*arguments, "--reuse-port")
    eventually(lambda: f"pid {new.pid}" in answering())
    new.terminate()
    assert new.wait(PATIENCE) == 0
    client = passes(Client(port))
    eventually(lambda: f"pid {old.pid}" in answering(), "the old process to take its control socket back")
    old.terminate()
    eventually(lambda: "draining" in answering())
    with contextlib.closing(HTTPConnection("127.0.0.1", http, timeout=PATIENCE)) as probe:
        probe.request("GET", "/readyz")
        assert probe.getresponse().status == 503
    client.close()

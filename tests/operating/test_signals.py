"""The two shutdown timeouts, and the second signal."""

import signal

import pytest

from harness import TO_PROXY, eventually, stays
from harness.support import is_listening


def stuck_on_a_confirm(proxy, relay, queue):
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed(queue)
    relay.hold(TO_PROXY)
    channel.publish(queue)
    eventually(lambda: len(relay.sent("basic.publish")) == 2)
    return channel


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_clients_may_stay_until_they_leave(start_proxy, passes, number):
    proxy = start_proxy(flags=["--term-client-close-timeout", "600"], workers=2)
    client = passes(proxy.connect())
    proxy.signal(number)
    eventually(lambda: not is_listening(proxy.port), "the listener to close")
    assert (proxy.http("/readyz"), proxy.http("/healthz")) == ((503, "draining\n"), (200, "OK"))
    assert proxy.json("status")["state"] == "draining"
    assert "shutting down" in proxy.control("reload", check=False).stderr
    passes(client).close()
    assert proxy.wait() == 0


def test_those_who_stay_too_long_get_320(start_proxy):
    proxy = start_proxy(env={"TERM_CLIENT_CLOSE_TIMEOUT": "1"})
    client = proxy.connect()
    proxy.signal(signal.SIGTERM)
    assert client.expect_closed().code == 320
    assert proxy.wait() == 0 and "closing the clients that stayed" in proxy.log


def test_the_term_timeout_ends_a_wait_for_the_broker(start_proxy, relay, queue):
    proxy = start_proxy("[main]\nterm_timeout = 1", config_name="amqproxy.ini")
    stuck_on_a_confirm(proxy, relay, queue)
    assert proxy.stop() == 0 and "stopped at the timeout" in proxy.log


def test_without_a_timeout_the_confirm_arrives_before_the_close(start_proxy, relay, queue):
    proxy = start_proxy(flags=["--term-timeout", "-1"])
    channel = stuck_on_a_confirm(proxy, relay, queue)
    proxy.signal(signal.SIGTERM)
    stays(lambda: proxy.process.poll() is None, "the proxy waiting")
    relay.resume()
    assert channel.confirms() == {1: True, 2: True}
    assert channel.client.expect_closed().code == 320
    assert proxy.wait() == 0


def test_a_second_signal_exits_at_once(start_proxy):
    proxy = start_proxy(flags=["--term-client-close-timeout", "600"])
    proxy.connect()
    proxy.signal(signal.SIGTERM)
    proxy.wait_for_log("shutting down")
    assert proxy.stop() == 1 and "exiting at once" in proxy.log

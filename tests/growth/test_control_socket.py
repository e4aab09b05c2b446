"""Callers of the control socket do not wait for one another."""

import pytest

from harness import Client, run_amqplug


@pytest.mark.parametrize("sent", [b"", b'{"sta'], ids=["nothing", "part"])
def test_unfinished_requests_do_not_hold_up_status(proxy, sent):
    for _ in range(100):
        Client(proxy.control_socket, handshake=False, preamble=sent)
    # Well short of the 30 s after which the proxy gives up on a request.
    status = run_amqplug("status", "--control-socket", proxy.control_socket, timeout=15)
    assert status.returncode == 0, status.stderr

import contextlib

import pytest

from harness import ConnectionClosed, eventually, free_port
from harness.certificates import Authority

CAP, WORKERS = 20, 40
# Threads, since forty interpreters would take long to start. Each prints whole lines.
MANY_WORKERS = f"""
import os, threading

code = open("worker.py").read()
for _ in range({WORKERS}):
    threading.Thread(target=exec, args=(code, {{"print": lambda line: os.write(1, line.encode() + b"\\n")}})).start()
"""


@pytest.fixture
def hosted(node, shop, tmp_path):
    """A TLS port of the broker, whose vhost has the cap, and the authority of its certificate."""
    authority, port = Authority(tmp_path), free_port()
    identity = authority.issue()
    address, options = f'{{"127.0.0.1", {port}}}', f'{{certfile, "{identity.cert}"}}, {{keyfile, "{identity.key}"}}'
    node.limit_connections(shop["vhost"], CAP)
    node.eval("{ok, _} = application:ensure_all_started(ssl), ok")
    node.eval(f"ok = rabbit_networking:start_ssl_listener({address}, [{options}], 1)")
    yield port, authority
    node.eval(f"rabbit_networking:stop_tcp_listener({address})")


def test_eighty_clients_stay_under_a_cap_of_twenty(follow, node, shop, hosted):
    port, authority = hosted
    reader = follow("connection-cap")
    reader.names["broker.example.com:5671"] = f"localhost:{port}"
    reader.use_login(**shop)
    proxy = reader.start_proxy(env={"SSL_CERT_FILE": str(authority.cert)})
    reader.save("worker.py", "python")
    _, log = reader.spawn("python", "-c", MANY_WORKERS)
    proxy.wait_for_metric("amqplug_consumers", WORKERS)
    publishers = [proxy.connect(**shop).channel(confirm=True) for _ in range(WORKERS)]
    sent = []

    def check_that_jobs_are_done():
        for publisher in publishers:
            sent.append(f"job {len(sent)}")
            publisher.publish_confirmed("jobs", sent[-1].encode())
        eventually(lambda: sorted(log.read_text().splitlines()) == sorted(sent), "each job to be done once")

    check_that_jobs_are_done()
    reader.check_shown(reader.run("amqplug status"))
    assert proxy.metric("amqplug_clients") == 2 * WORKERS
    assert len([link for link in proxy.json("links") if link["channels"]]) <= 3

    # Clients that need a link each use up the proxy's limit, and never the broker's.
    with pytest.raises(ConnectionClosed) as refusal:
        for _ in range(CAP):
            proxy.connect(**shop).channel().declare(exclusive=True)
    assert refusal.value.code == 506
    links = reader.run("amqplug links")
    assert "PINNED-BY" in links and "exclusive" in links
    check_that_jobs_are_done()

    tools = []
    with contextlib.suppress(ConnectionClosed):
        while len(tools) < CAP:
            tools.append(node.connect(**shop))
    assert len(tools) == 2

"""Listeners, the PROXY protocol, routing and the guest rule."""

import socket
import struct

import pytest

from harness import Client, ConnectionClosed, free_port, unique

TRUSTING = '[listen]\nproxy_protocol = "127.0.0.1"\n'
REMOTE = b"PROXY TCP4 203.0.113.7 127.0.0.1 4242 5673\r\n"
V2_SIGNATURE = b"\r\n\r\n\0\r\nQUIT\n"


def v2_header(family, source, destination):
    addresses = socket.inet_pton(family, source) + socket.inet_pton(family, destination) + struct.pack(">HH", 4242, 1)
    return (
        V2_SIGNATURE + struct.pack(">BBH", 0x21, 0x11 if family == socket.AF_INET else 0x21, len(addresses)) + addresses
    )


@pytest.fixture
def make_vhost(node):
    names = []

    def make(prefix):
        names.append(unique(prefix))
        node.add_vhost(names[-1])
        return names[-1]

    yield make
    for name in names:
        node.delete_vhost(name)


def test_several_listeners_and_a_unix_socket_share_one_pool(start_proxy, relay, passes):
    port = free_port()
    proxy = start_proxy(f'[[listen]]\n[[listen]]\nport = {port}\n[[listen]]\nunix = "amqp.sock"')
    for address in proxy.port, port, proxy.folder / "amqp.sock":
        passes(Client(address))
    assert len([link for link in relay.links if link.sent("basic.publish")]) == 1
    assert proxy.stop() == 0
    assert not list(proxy.folder.glob("*.sock"))


def test_sockets_left_by_a_crash_are_replaced(start_proxy, folder, passes):
    config = f'[listen]\nunix = "{folder}/amqp.sock"'
    crashed = start_proxy(config, flags=["--control-socket", folder / "control"])
    crashed.kill()
    start_proxy(config, flags=["--control-socket", folder / "control"], port=crashed.port, http_port=crashed.http_port)
    passes(Client(folder / "amqp.sock"))


@pytest.mark.parametrize(
    ("header", "address"),
    [
        (REMOTE, "203.0.113.7:4242"),
        (b"PROXY TCP6 2001:db8::7 ::1 4242 5673\r\n", "[2001:db8::7]:4242"),
        (v2_header(socket.AF_INET, "203.0.113.7", "127.0.0.1"), "203.0.113.7:4242"),
        (v2_header(socket.AF_INET6, "2001:db8::7", "::1"), "[2001:db8::7]:4242"),
    ],
    ids=["v1", "v1 IPv6", "v2", "v2 IPv6"],
)
def test_a_trusted_proxy_names_the_client(start_proxy, user, passes, header, address):
    proxy = start_proxy(TRUSTING)
    passes(proxy.connect(preamble=header, **user))
    assert [client["address"] for client in proxy.json("clients")] == [address]


@pytest.mark.parametrize("rest", [b"\0\0\0", b"\x11\0\0", b"\xff\0\x03abc", b"\x11\0\x0c" + bytes(12)])
def test_a_local_header_stands_for_the_load_balancer_itself(start_proxy, passes, rest):
    proxy = start_proxy(TRUSTING)
    client = proxy.connect(preamble=V2_SIGNATURE + b"\x20" + rest)
    passes(client)
    assert [shown["address"] for shown in proxy.json("clients")] == ["{}:{}".format(*client.socket.getsockname())]


@pytest.mark.parametrize(
    ("trusted", "header"),
    [("10.0.0.0/8", REMOTE), ("127.0.0.0/8", b""), ("127.0.0.0/8", b"PROXY TCP4 nonsense\r\n")],
    ids=["untrusted", "missing", "malformed"],
)
def test_a_header_out_of_place_ends_the_connection(start_proxy, passes, trusted, header):
    proxy = start_proxy(f'[listen]\nproxy_protocol = ["{trusted}"]')
    client = proxy.connect(handshake=False)
    client.write(header + b"AMQP\0\0\x09\x01")
    assert b"RabbitMQ" not in client.expect_hangup()
    passes(proxy.connect(preamble=b"" if header == REMOTE else b"PROXY UNKNOWN\r\n"))


def test_remote_guest_is_refused_even_when_a_local_one_has_a_link(start_proxy, passes):
    proxy = start_proxy(TRUSTING)
    passes(proxy.connect(preamble=b"PROXY TCP4 127.0.0.1 127.0.0.1 4242 5673\r\n"))
    with pytest.raises(ConnectionClosed, match="403"):
        proxy.connect(preamble=REMOTE)
    proxy.reload(TRUSTING + "[auth]\nallow_remote_guest = true")
    proxy.wait_for_log("reloaded")
    passes(proxy.connect(preamble=REMOTE))


@pytest.mark.parametrize("host", ["localhost", "127.1", "[::ffff:127.0.0.1]", "this-machine"])
def test_the_guest_rule_knows_loopback_by_any_name(start_proxy, relay, user, passes, host, tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1 localhost this-machine\n")
    own_hosts_file = {"LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTS": str(tmp_path / "hosts")}
    proxy = start_proxy(TRUSTING, f"amqp://{host}:{relay.port}", env=own_hosts_file)
    with pytest.raises(ConnectionClosed, match="403"):
        proxy.connect(preamble=REMOTE)
    passes(proxy.connect(preamble=REMOTE, **user))


def test_vhosts_go_to_their_groups_and_a_reload_changes_that(start_proxy, relay, make_relay, node, make_vhost):
    europe = make_relay(node.port)
    routed, excepted = make_vhost("eu"), make_vhost("eu-local")
    group = f'[groups.europe]\nupstream = "{europe.url}"\n'
    route = '[[route]]\nvhost = "{}"\ngroup = "{}"\n'.format
    proxy = start_proxy(group + route("eu-local-*", "default") + route("eu-*", "europe"))

    def carrier(vhost):
        key = unique()
        proxy.connect(vhost=vhost).channel(confirm=True).publish_confirmed(key)
        return [one for one in (relay, europe) if one.sent("basic.publish", routing_key=key)]

    assert (carrier(routed), carrier(excepted), carrier("/")) == ([europe], [relay], [relay])
    proxy.reload(group + route("/", "europe"))
    proxy.wait_for_log("reloaded")
    assert (carrier(routed), carrier("/")) == ([relay], [europe])


def test_a_group_serves_while_the_default_one_is_down(start_proxy, relay, passes):
    config = f'[groups.live]\nupstream = "{relay.url}"\n[[route]]\nvhost = "/"\ngroup = "live"'
    proxy = start_proxy(config, f"amqp://127.0.0.1:{free_port()}")
    passes(proxy.connect())
    with pytest.raises(ConnectionClosed, match="320"):
        proxy.connect(vhost="unrouted")

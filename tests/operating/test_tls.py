"""TLS toward a real broker, and toward clients."""

import shutil
import socket
import ssl

import pytest

from harness import PATIENCE, Client, ConnectionClosed, Disconnected, free_port
from harness.certificates import Authority

REFUSED = (ssl.SSLError, Disconnected, ConnectionError)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("stranger"))


@pytest.fixture
def tls_broker(node, authority):
    """Opens a TLS listener on the broker, and gives its URL."""
    addresses = []

    def listen(identity, demand_certificate=False):
        port = free_port()
        addresses.append(f'{{"127.0.0.1", {port}}}')
        options = f'{{certfile, "{identity.cert}"}}, {{keyfile, "{identity.key}"}}, {{cacertfile, "{authority.cert}"}}'
        if demand_certificate:
            options += ", {verify, verify_peer}, {fail_if_no_peer_cert, true}"
        node.eval("{ok, _} = application:ensure_all_started(ssl), ok")
        node.eval(f"ok = rabbit_networking:start_ssl_listener({addresses[-1]}, [{options}], 1)")
        return f"amqps://localhost:{port}"

    yield listen
    for address in addresses:
        node.eval(f"rabbit_networking:stop_tcp_listener({address})")


def trusting(authority, more=""):
    return f'upstream_tls = {{ ca = "{authority.cert}"{more and ", "}{more} }}\n'


@pytest.mark.both_brokers
def test_encrypted_on_both_sides(start_proxy, tls_broker, authority, queue):
    config = trusting(authority) + f"[listen]\ntls = {{ {authority.issue().toml} }}"
    proxy = start_proxy(config, tls_broker(authority.issue()))
    assert proxy.http("/readyz")[0] == 200
    channel = proxy.connect(tls=authority.client_context()).channel(confirm=True)
    body = bytes(range(256)) * 8000
    channel.publish_confirmed(queue, body)
    channel.consume(queue)
    assert channel.delivery().body == body
    assert [client["tls"] for client in proxy.json("clients")] == [True]


def test_system_roots_are_the_default(start_proxy, tls_broker, authority, stranger, passes):
    url = tls_broker(authority.issue())
    passes(start_proxy(upstream=url, env={"SSL_CERT_FILE": str(authority.cert)}).connect())
    with pytest.raises(ConnectionClosed, match="320"):
        start_proxy(upstream=url, env={"SSL_CERT_FILE": str(stranger.cert)}).connect()


@pytest.mark.parametrize(
    ("fault", "cause"), [("name", "not valid for name"), ("date", "expired"), ("issuer", "issuer")]
)
def test_a_bad_broker_certificate_is_refused(start_proxy, tls_broker, authority, stranger, fault, cause):
    issuer = stranger if fault == "issuer" else authority
    identity = issuer.issue("other.example" if fault == "name" else "localhost", expired=fault == "date")
    proxy = start_proxy(trusting(authority), tls_broker(identity))
    with pytest.raises(ConnectionClosed, match="320"):
        proxy.connect()
    proxy.wait_for_log(f"(?i){cause}")
    assert proxy.http("/readyz")[0] == 503


def test_a_self_signed_certificate_is_trusted_as_its_own_ca(start_proxy, tls_broker, authority, passes):
    identity = authority.issue(self_signed=True)
    passes(start_proxy(f'upstream_tls.ca = "{identity.cert}"', tls_broker(identity)).connect())


@pytest.mark.parametrize(
    ("fault", "cause"), [("name", "not valid for name"), ("date", "expired"), ("another", "issuer")]
)
def test_a_self_signed_certificate_is_checked_like_any(start_proxy, tls_broker, authority, fault, cause):
    identity = authority.issue("other.example" if fault == "name" else "localhost", fault == "date", self_signed=True)
    trusted = authority.issue(self_signed=True) if fault == "another" else identity
    proxy = start_proxy(f'upstream_tls.ca = "{trusted.cert}"', tls_broker(identity))
    with pytest.raises(ConnectionClosed, match="320"):
        proxy.connect()
    proxy.wait_for_log(f"(?i){cause}")


def test_server_name_and_a_groups_own_settings(start_proxy, tls_broker, authority, stranger, passes):
    config = f"""{trusting(stranger)}
        route = [{{ vhost = "/", group = "named" }}]
        [groups.named]
        upstream = "{tls_broker(authority.issue("rabbit.example"))}"
        tls = {{ ca = "{authority.cert}", server_name = "rabbit.example" }}"""
    proxy = start_proxy(config)
    passes(proxy.connect())
    assert [upstream["links"] for upstream in proxy.json("status")["upstreams"] if upstream["tls"]] == [1]


def test_a_broker_that_demands_a_certificate(start_proxy, tls_broker, authority, passes):
    url = tls_broker(authority.issue(), demand_certificate=True)
    with pytest.raises(ConnectionClosed, match="320"):
        start_proxy(trusting(authority), url).connect()
    passes(start_proxy(trusting(authority, authority.issue().toml), url).connect())


def test_both_sides_prefer_a_post_quantum_key_exchange(start_proxy, authority):
    """Python's TLS may not know it, so one proxy's greeting to a broker is played to another's listener."""

    def record(peer):
        peer.settimeout(PATIENCE)
        head = peer.recv(5, socket.MSG_WAITALL)
        return head + peer.makefile("rb").read(int.from_bytes(head[3:]))

    with socket.create_server(("127.0.0.1", 0)) as broker:
        broker.settimeout(PATIENCE)
        dialler = start_proxy(trusting(authority), f"amqps://127.0.0.1:{broker.getsockname()[1]}")
        with socket.create_connection(("127.0.0.1", dialler.port)) as client:
            client.sendall(b"AMQP\0\0\x09\x01")
            with broker.accept()[0] as link:
                client_hello = record(link)
    listener = start_proxy(f"[listen]\ntls = {{ {authority.issue().toml} }}")
    with socket.create_connection(("127.0.0.1", listener.port)) as client:
        client.sendall(client_hello)
        # The extension key_share, its length, and the group X25519MLKEM768.
        assert bytes.fromhex("0033 0464 11ec") in record(client)


def test_a_listener_that_demands_a_certificate(start_proxy, authority, stranger, passes):
    proxy = start_proxy(f'[listen]\ntls = {{ {authority.issue().toml}, client_ca = "{authority.cert}" }}')
    for identity in None, stranger.issue(), authority.issue(expired=True):
        with pytest.raises(REFUSED):
            proxy.connect(tls=authority.client_context(identity))
    passes(proxy.connect(tls=authority.client_context(authority.issue())))


def test_plain_and_tls_listeners_side_by_side(start_proxy, authority, passes):
    port = free_port()
    proxy = start_proxy(f"[[listen]]\n[[listen]]\nport = {port}\ntls = {{ {authority.issue().toml} }}")
    plain = Client(port, handshake=False)
    plain.write(b"AMQP\0\0\x09\x01")
    assert b"RabbitMQ" not in plain.expect_hangup()
    passes(Client(port, tls=authority.client_context()))
    passes(proxy.connect())


def test_a_reload_takes_up_renewed_certificates(start_proxy, tls_broker, authority, stranger, folder, passes):
    def install(identity, ca):
        for source, name in (identity.cert, "cert.pem"), (identity.key, "key.pem"), (ca.cert, "ca.pem"):
            shutil.copy(source, folder / name)

    install(stranger.issue(), stranger)
    config = f"""upstream_tls.ca = "{folder}/ca.pem"
        listen.tls = {{ cert = "{folder}/cert.pem", key = "{folder}/key.pem" }}"""
    proxy = start_proxy(config, tls_broker(authority.issue()))
    with pytest.raises(ConnectionClosed, match="320"):
        proxy.connect(tls=stranger.client_context())

    install(authority.issue(), authority)
    proxy.reload(config)
    proxy.wait_for_log("reloaded")
    client = passes(proxy.connect(tls=authority.client_context()))

    shutil.copy(authority.issue().key, folder / "key.pem")
    assert "cannot use the certificate" in proxy.control("reload", check=False).stderr
    passes(client)
    passes(proxy.connect(tls=authority.client_context()))

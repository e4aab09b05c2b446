"""amqproxy's flags, environment, INI file and metrics."""

import re
import socket

import pytest

from harness import Client, eventually, free_port, run_amqplug, stays
from harness.support import is_listening

INI = """\
; as written for amqproxy
[main]
upstream = {url}
log_level = DEBUG
idle_connection_timeout = 600
max_upstream_channels = 2
term_timeout = -1
term_client_close_timeout = 0

[listen]
{address_key} = 127.0.0.1
port = {port}
log_level = debug
"""


@pytest.fixture(params=["flags", "long flags", "environment", "ini", "ini with bind"])
def configured(request, start_proxy, relay):
    """The same settings, given in each of amqproxy's ways."""
    port, http = free_port(), free_port()
    ways = {
        "flags": {"flags": f"-l 127.0.0.1 -p {port} -b {http} -d -t 600 --max-upstream-channels 2 {relay.url}".split()},
        "long flags": {
            "flags": f"--listen=127.0.0.1 --port={port} --http-port={http} --debug --idle-connection-timeout=600 "
            f"--max-upstream-channels=2 --term-timeout -1 --term-client-close-timeout=0 {relay.url}".split()
        },
        "environment": {
            "env": {
                "AMQP_URL": relay.url,
                "LISTEN_ADDRESS": "127.0.0.1",
                "LISTEN_PORT": str(port),
                "HTTP_PORT": str(http),
                "LOG_LEVEL": "Debug",
                "IDLE_CONNECTION_TIMEOUT": "600",
                "MAX_UPSTREAM_CHANNELS": "2",
                "TERM_TIMEOUT": "-1",
                "TERM_CLIENT_CLOSE_TIMEOUT": "",
            }
        },
    }
    for way, key in ("ini", "address"), ("ini with bind", "bind"):
        text = INI.format(url=relay.url, address_key=key, port=port)
        ways[way] = {"config": text, "config_name": "amqproxy.conf", "flags": ["-b", str(http)]}
    return start_proxy(upstream=None, port=port, http_port=http, default_flags=False, **ways[request.param])


def test_each_way_sets_ports_upstream_level_and_channels(configured, relay, queue):
    for _ in range(3):
        configured.connect().channel(confirm=True).publish_confirmed(queue, b"x")
    assert sorted(len(link.channels) for link in relay.links if link.channels) == [1, 2]
    assert configured.json("status")["listeners"] == [f"127.0.0.1:{configured.port}"]
    configured.wait_for_log(" DEBUG ")
    assert configured.stop() == 0


@pytest.mark.parametrize("way", ["flag", "environment", "ini"])
def test_the_idle_timeout_closes_links(start_proxy, relay, passes, way):
    """The file asks for ten minutes wherever a stronger setting asks for less."""
    ini = f"[main]\nidle_connection_timeout = {1 if way == 'ini' else 600}\n"
    env = {"flag": {"IDLE_CONNECTION_TIMEOUT": "600"}, "environment": {"IDLE_CONNECTION_TIMEOUT": "1"}}.get(way)
    proxy = start_proxy(ini, config_name="amqproxy.ini", env=env, flags=["-t", "1"] * (way == "flag"))
    passes(proxy.connect()).close()
    eventually(lambda: not relay.open_links, "the idle link to close")


def test_a_long_idle_timeout_outlasts_the_default(start_proxy, relay, passes):
    passes(start_proxy(flags=["-t", "600"]).connect()).close()
    stays(lambda: relay.open_links, "the idle link", seconds=7)


def test_flags_beat_the_environment_which_beats_the_file(tmp_path):
    config = tmp_path / "amqproxy.ini"
    config.write_text("[main]\nupstream = amqp://from-file\n[listen]\nport = 1001\n")
    env = {"AMQP_URL": "amqp://from-env", "LISTEN_PORT": "1002"}
    for arguments, variables, port, host in [
        ([], {}, 1001, "from-file"),
        ([], env, 1002, "from-env"),
        (["-p", "1003", "amqps://from-flag"], env | {"LISTEN_PORT": "not read"}, 1003, "from-flag"),
    ]:
        shown = run_amqplug("check", "-c", config, *arguments, env=variables).stdout
        assert f"localhost:{port}\n" in shown
        assert re.findall(r"upstream +([\w-]+)", shown) == [host]


def test_defaults():
    shown = run_amqplug("check", "amqp://a", "amqps://b").stdout
    for expected in "localhost:5673", "localhost:15673", "a:5672", "b:5671 (TLS)":
        assert expected in shown


def test_config_ini_in_the_working_directory(tmp_path):
    (tmp_path / "config.ini").write_text("upstream = amqp://implicit\n")
    assert "implicit:5672" in run_amqplug("check", cwd=tmp_path).stdout
    (tmp_path / "config.ini").write_text("[database]\nname = another program's\n")
    done = run_amqplug("check", "amqp://given", cwd=tmp_path)
    assert done.returncode == 0 and "ignoring config.ini" in done.stderr


@pytest.mark.parametrize("text", ["[listen]\nport = 1\nprot = 1", "upstream = amqp://a\n\n[lisen]"])
def test_a_mistake_in_amqproxys_config_ini_is_an_error(tmp_path, text):
    (tmp_path / "config.ini").write_text(text)
    done = run_amqplug("check", "amqp://given", cwd=tmp_path)
    assert done.returncode == 1 and "line 3" in done.stderr


def test_a_reload_needs_the_config_ini_that_the_start_found(start_proxy):
    proxy = start_proxy()
    (found := proxy.folder / "config.ini").write_text("[main]\nmax_upstream_channels = 1")
    proxy.control("reload")
    found.unlink()
    assert "cannot read" in proxy.control("reload", check=False).stderr


def test_login_and_vhost_in_the_url_are_ignored_and_never_shown(start_proxy, relay, passes):
    url = f"amqp://someone:hunter2@127.0.0.1:{relay.port}/elsewhere"
    proxy = start_proxy(upstream=None, env={"AMQP_URL": url}, flags=["--log-level", "trace"])
    passes(proxy.connect())
    shown = [proxy.http("/metrics")[1], run_amqplug("--help", env={"AMQP_URL": url}).stdout]
    shown += [proxy.control(command).stdout for command in ("status", "links")]
    proxy.stop()
    assert not re.search("someone|hunter2|elsewhere", "".join([*shown, proxy.log]))


def test_localhost_is_both_families_and_ipv6_works_on_both_sides(start_proxy, spawn, passes):
    port, http = free_port(), free_port()
    inner = start_proxy(flags=["-p", str(port), "-b", str(http)], port=port, http_port=http, default_flags=False)
    passes(inner.connect())
    outer = free_port()
    spawn("-l", "[::1]", "-p", outer, "-b", 0, f"amqp://[::1]:{port}")
    eventually(lambda: is_listening(outer))
    passes(Client(("::1", outer)))
    with pytest.raises(ConnectionRefusedError):
        Client(outer)


def test_its_metrics(proxy, passes):
    clients = [passes(proxy.connect()) for _ in range(3)]
    proxy.wait_for_metric("amqproxy_client_connections", 3)
    proxy.wait_for_metric("amqproxy_upstream_connections", 1)
    version = run_amqplug("-v").stdout.split()[-1]
    assert proxy.metric("amqproxy_identity_info", amqproxy_version=version, amqproxy_hostname=socket.gethostname()) == 1
    assert proxy.http("/healthz") == (200, "OK")
    clients[0].close()
    proxy.wait_for_metric("amqproxy_client_connections", 2)


@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_help(flag):
    done = run_amqplug(flag)
    assert done.returncode == 0 and "--max-upstream-channels" in done.stdout

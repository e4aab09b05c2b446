"""Files as people write them, `amqplug check`, and reloading."""

import codecs
import socket

import pytest

from harness import Client, ConnectionClosed, eventually, free_port, run_amqplug
from harness.support import is_listening

FILES = {
    "amqplug.toml": '# Zürich\nupstream = "amqp://rabbit"\n\n[listen]\nport = "6001"  # quoted\n',
    "amqproxy.ini": '; Zürich\n[Main]\n  Upstream="amqp://rabbit" \n\n[listen]\nport = 6001 ; inline\n',
}
SAVED = {
    "plain": str.encode,
    "BOM and CRLF": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16 and a stray byte": lambda text: text.encode("utf-16") + b"\n",
    "two BOMs": lambda text: codecs.BOM_UTF8 * 2 + text.encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "Latin-1": lambda text: text.encode("latin-1"),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_however_it_was_saved(name, saved, tmp_path):
    (tmp_path / name).write_bytes(SAVED[saved](FILES[name]))
    done = run_amqplug("check", tmp_path / name)
    assert "rabbit:5672" in done.stdout and "localhost:6001" in done.stdout, done.stderr


def test_a_value_in_another_encoding_is_refused(tmp_path):
    (file := tmp_path / "amqplug.toml").write_bytes('[[route]]\nvhost = "Zürich"\n'.encode("latin-1"))
    assert "line 2 is not UTF-8 text" in run_amqplug("check", file).stderr


def test_a_last_letter_in_another_encoding_is_not_dropped(tmp_path):
    (file := tmp_path / "amqproxy.ini").write_bytes("[main]\nupstream = amqp://rabbit/café".encode("latin-1"))
    assert "line 2 is not UTF-8 text" in run_amqplug("check", file).stderr


@pytest.mark.parametrize("spelling", ["1500 Milliseconds", "0.333h", "2.s", "900000micros", "1wk", "1e3", "1m 30s"])
def test_the_proxy_and_its_plugins_spell_durations_alike(tmp_path, spelling):
    (file := tmp_path / "amqplug.toml").write_text(
        f'upstream = "amqp://a"\npool.idle_timeout = "{spelling}"\n'
        f'[[plugin]]\nname = "reconnect"\nconfig.give_up_after = "{spelling}"\n'
    )
    done = run_amqplug("check", file)
    assert done.returncode == 0, done.stderr


def test_durations_and_sizes_in_their_usual_spellings(start_proxy):
    proxy = start_proxy("[limits]")
    for heartbeat, frame_size, expected in [
        ("45", "8192", (45, 8192)),
        ('"1m 30s"', '"16 KiB"', (90, 16384)),
        ('"2 minutes"', '"20kb"', (120, 20000)),
        ('"0.5h"', '"64Ki"', (1800, 65536)),
    ]:
        proxy.config_path.write_text(f"[limits]\nheartbeat = {heartbeat}\nframe_size = {frame_size}")
        proxy.control("reload")
        tune = proxy.connect().tune
        assert (tune.heartbeat, tune.frame_max) == expected


def test_check_neither_listens_nor_dials(relay, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (tmp_path / "a.toml").write_text(f'upstream = "{relay.url}"\n[listen]\nport = {port}')
        done = run_amqplug("check", "-c", tmp_path / "a.toml")
    assert done.returncode == 0 and "close-dedup" in done.stdout
    assert not relay.links


def test_sighup_changes_limits_and_keeps_clients_and_links(start_proxy, make_bystander):
    proxy = start_proxy("[limits]\nclients = 1")
    bystander = make_bystander(proxy)
    with pytest.raises(ConnectionClosed, match="506"):
        proxy.connect()
    proxy.reload("[limits]\nclients = 10")
    proxy.wait_for_log("reloaded")
    proxy.connect()
    bystander.check()


def test_sighup_moves_clients_to_the_new_upstream(start_proxy, make_relay, node, queue):
    old, new = make_relay(node.port), make_relay(node.port)
    proxy = start_proxy(f'upstream = "{old.url}"', None)
    consumer, publisher = proxy.connect().channel(), proxy.connect().channel(confirm=True)
    consumer.consume(queue, no_ack=True)
    publisher.publish_confirmed(queue, b"before")
    assert consumer.delivery().body == b"before"

    proxy.reload(f'upstream = "{new.url}"')
    eventually(lambda: not old.open_links, "the old upstream to be left")
    publisher.publish_confirmed(queue, b"after")
    assert consumer.delivery().body == b"after"
    assert f":{old.port}" not in proxy.http("/metrics")[1]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("clints = 5", "did you mean `clients`"),
        ('[upstream_tls]\nca = "absent.pem"', "absent.pem"),
        ('[[plugin]]\nname = "mine"\npath = "absent.wasm"', "absent.wasm"),
        ('[[plugin]]\nname = "reconnect"\nconfig = { give_up_after = "whenever" }', "give_up_after"),
    ],
)
def test_a_bad_file_leaves_the_old_settings(start_proxy, make_bystander, mistake, cause):
    proxy = start_proxy("[limits]\nheartbeat = 11")
    bystander = make_bystander(proxy)
    proxy.reload(f"[limits]\nheartbeat = 22\n{mistake}")
    assert cause in proxy.wait_for_log("reload failed")
    refused = proxy.control("reload", check=False)
    assert refused.returncode == 1 and cause in refused.stderr
    assert proxy.connect().tune.heartbeat == 11
    assert proxy.metric("amqplug_reloads_total", outcome="failed") == 2
    bystander.check()


def test_the_clients_of_a_removed_group_are_told_at_once(start_proxy, relay, passes):
    routed = f'[groups.{{0}}]\nupstream = "{relay.url}"\n[[route]]\nvhost = "/"\ngroup = "{{0}}"'.format
    proxy = start_proxy(routed("eu"))
    client = passes(proxy.connect())
    proxy.reload(routed("us"))
    closed = client.expect_closed()
    assert closed.code == 320 and "group was removed" in str(closed)
    passes(proxy.connect())


def test_a_reload_opens_and_closes_listeners(start_proxy, passes):
    first, second = free_port(), free_port()
    listeners = "[[listen]]\n[[listen]]\nport = {}".format
    proxy = start_proxy(listeners(first))
    client = Client(first)
    proxy.reload(listeners(second))
    proxy.wait_for_log("reloaded")
    eventually(lambda: not is_listening(first), "the removed listener to close")
    for connected in client, Client(second), proxy.connect():
        passes(connected)


def test_a_reload_changes_an_address_on_its_port_or_says_why_not(start_proxy, passes):
    port = free_port()
    listeners = f"[[listen]]\n[[listen]]\nport = {port}\naddress = '{{}}'".format
    proxy = start_proxy(listeners("localhost"))
    proxy.config_path.write_text(listeners("127.0.0.1"))
    proxy.control("reload")
    assert f"[::1]:{port}" not in proxy.control("status").stdout
    proxy.config_path.write_text(listeners("0.0.0.0"))
    assert "needs a restart" in proxy.control("reload", check=False).stderr
    passes(Client(port))


def test_an_ini_file_under_another_name_has_its_own_errors(tmp_path):
    (file := tmp_path / "amqproxy.conf").write_text("upstream = amqp://a\n[listen]\nprot = 1")
    assert "line 3: unknown key `prot`" in run_amqplug("check", file).stderr


def test_a_reload_names_what_needs_a_restart(start_proxy):
    proxy = start_proxy("workers = 1", workers=None)
    proxy.config_path.write_text("workers = 3")
    assert proxy.json("reload") == {"needs_restart": ["workers"]}
    assert proxy.json("status")["workers"] == 1


@pytest.mark.parametrize("setting", ['config = { resubscribe = true, give_up_afer = "1s" }', "config.give_up_afer=1"])
def test_a_plugins_unknown_setting_has_its_line_and_the_nearest(tmp_path, setting):
    file = tmp_path / "amqplug.toml"
    file.write_text(f'upstream = "amqp://127.0.0.1:1"\n[[plugin]]\nname = "reconnect"\n{setting}\n')
    done = run_amqplug("check", "-c", file)
    assert done.returncode != 0
    assert "line 4: plugin reconnect" in done.stderr and "did you mean `give_up_after`?" in done.stderr

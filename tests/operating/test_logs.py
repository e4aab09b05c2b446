"""Text and JSON logs, their limits, and a reader who stalls."""

import fcntl
import json
import re
import signal

import pytest

from harness import PATIENCE, Client, ConnectionClosed, eventually, free_port
from harness.support import is_listening

HOSTILE = "evil\x1b[2J\nforged\u009b\u202e"
# Each connection without a header is then worth a warning.
WANTS_HEADERS = '[listen]\nproxy_protocol = "127.0.0.1"\n'


def provoke_warnings(port, count):
    for _ in range(count):
        client = Client(port, handshake=False)
        client.write(b"this is not a PROXY header\r\n")
        client.expect_hangup()
        client.drop()


@pytest.mark.parametrize("form", ["text", "json"])
def test_every_line_is_one_record_whatever_clients_send(start_proxy, form):
    proxy = start_proxy(f'[log]\nformat = "{form}"\nlevel = "trace"')
    with pytest.raises(ConnectionClosed):
        proxy.connect(user=HOSTILE, password="hunter2")
    with pytest.raises(ConnectionClosed):
        proxy.connect(vhost=HOSTILE)
    assert proxy.stop() == 0
    assert "evil" in proxy.log and not re.search("[\x1b\u009b\u202e]|hunter2", proxy.log)
    if form == "json":
        records = [json.loads(line) for line in proxy.log.splitlines()]
        assert all({"time", "level", "message"} <= record.keys() for record in records)
        assert [record["workers"] for record in records if record["message"] == "listening"] == [1]
    else:
        assert all(re.match(r"\d{4}-\S+Z [A-Z]+ ", line) for line in proxy.log.splitlines())


def test_a_reload_changes_the_level(start_proxy):
    proxy = start_proxy('log.level = "error"')
    proxy.control("reload")
    proxy.reload('log.level = "info"')
    proxy.wait_for_log("reloaded")
    proxy.stop()
    assert "listening" not in proxy.log and proxy.log.count("reloaded") == 1


def test_a_flood_is_counted_and_not_printed(start_proxy):
    proxy = start_proxy('log.format = "json"\n' + WANTS_HEADERS)
    provoke_warnings(proxy.port, 1000)
    proxy.stop()
    warnings = [record for record in map(json.loads, proxy.log.splitlines()) if record["level"] == "warn"]
    assert len(warnings) < 500
    assert sum(record.get("suppressed", 1) for record in warnings) == 1000


@pytest.mark.parametrize("reader", ["stalls", "leaves"])
def test_traffic_and_shutdown_do_not_wait_for_the_log(spawn, folder, relay, passes, reader):
    (folder / "amqplug.toml").write_text(WANTS_HEADERS)
    port = free_port()
    process = spawn("-p", port, "-b", 0, "-c", "amqplug.toml", relay.url)
    fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
    if reader == "leaves":
        process.stderr.close()
    eventually(lambda: is_listening(port))
    provoke_warnings(port, 100)
    passes(Client(port, preamble=b"PROXY UNKNOWN\r\n")).close()
    process.send_signal(signal.SIGTERM)
    assert process.wait(PATIENCE) == 0


def test_a_json_field_holds_the_text_itself(start_proxy, user):
    proxy = start_proxy(flags=["--log-format", "json", "--debug"])
    proxy.connect(**user)
    record = json.loads(proxy.wait_for_log("client logged in"))
    assert (record["user"], record["vhost"]) == (user["user"], "/")


def test_a_name_cannot_pass_for_further_fields(start_proxy):
    proxy = start_proxy()
    with pytest.raises(ConnectionClosed):
        proxy.connect(user='a" code=200')
    assert ' user="a\\" code=200" code=403 ' in proxy.wait_for_log("WARN closing a client")


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_long_message_is_cut(start_proxy, form):
    proxy = start_proxy("[log]", flags=["--log-format", form])
    proxy.reload("k" * 10_000 + " = 1")
    line = proxy.wait_for_log("reload failed")
    assert 4096 < len(line) < 4200
    assert (json.loads(line)["message"] if form == "json" else line).endswith("kkk...")


def test_a_json_line_starts_with_its_time_level_and_message(start_proxy):
    proxy = start_proxy(flags=["--log-format", "json"])
    start = r'\{"time":"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z","level":"info","message":"listening","version":'
    assert re.match(start, proxy.wait_for_log("listening"))

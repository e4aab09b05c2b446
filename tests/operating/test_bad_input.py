"""Every mistake at start-up gives one message that names its cause."""

import socket

import pytest

from harness import free_port, run_amqplug

URL = "amqp://127.0.0.1:1"


def refusal(*arguments, **options):
    done = run_amqplug(*arguments, **options)
    assert done.returncode in (1, 2) and done.stdout == ""
    assert done.stderr.count("error:") == 1, done.stderr
    assert "hunter2" not in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no upstream"),
        (["--frobnicate", URL], "--frobnicate"),
        (["-p", "70000", URL], '"70000" is not a port'),
        (["-p"], "--port"),
        (["-t", "soon", URL], '"soon" is not a duration'),
        (["-t", "-5", URL], '"-5" is not a duration'),
        (["-t", "18446744073709551615s 1000ms", URL], "longer than ten years"),
        (["-t", "500ms 18446744073709551615s 500ms", URL], "longer than ten years"),
        (["-t", "99999999999999999999h", URL], "longer than ten years"),
        (
            ["plugin", "check", "reconnect", "--config", '{"give_up_after": "18446744073709551615s 1000ms"}'],
            "give_up_after: longer than 584 years",
        ),
        (["plugin", "check", "close-dedup", "--config", '{"a": 1}'], "unknown setting `a`; expected none"),
        (["--workers", "0", URL], "workers must be from 1"),
        (["--max-upstream-channels", "65536", URL], "--max-upstream-channels"),
        (["-l", "0.0.0.0:5673", URL], "the port is a setting of its own"),
        (["-p", "6000", "-b", "6000", URL], "localhost:6000 is given twice"),
        (["-c", "absent.toml", URL], "cannot read absent.toml: No such file"),
        (["-c", "/", URL], "Is a directory"),
        (["-c", "/dev/zero", URL], "larger than 4 MiB"),
        (["-p0", "-b0", "--plugin", "absent.wasm", URL], "absent.wasm"),
        (["-p0", "-b0", "--plugin", __file__, URL], "test_bad_input"),
        (["localhost:5672"], "must start with amqp://"),
        (["http://user:hunter2@localhost"], "scheme must be amqp or amqps"),
        (["amqp://user:hunter2@localhost:99999"], "invalid port"),
        (["amqp://user:1/hunter2@localhost"], "unescaped"),
        (["amqp://user:p@hunter2.x/word@localhost"], "unescaped"),
        (["amqp://user:hunter2@a/;amqp://user:hunter2@b/"], "several URLs"),
        (["-l", "no address", URL], "is not a host name"),
        (["check", "--control-socket", "s" * 200, URL], "cannot name a Unix socket"),
        (["plugin", "check", "stamp", "--config", '{"headers": null}'], "holds what TOML cannot"),
        (["amqp://"], "no host"),
        (["-p", "amqp://user:hunter2@localhost"], "is not a port"),
        (["status", "amqp://user:hunter2@localhost"], "unexpected argument"),
        (["stauts"], "did you mean `amqplug status`"),
        (["-p", "5000", "status"], "the command comes before its flags"),
        (["tap", "--method", "basic.pubish"], "did you mean basic.publish"),
    ],
)
def test_arguments(arguments, cause, tmp_path):
    assert cause in refusal(*arguments, cwd=tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AMQP_URL", "amqp://user:hunter2@"),
        ("HTTP_PORT", "tcp://10.0.0.1:80"),
        ("LOG_LEVEL", "loud"),
        ("TERM_TIMEOUT", "1 fortnight"),
        ("AMQPLUG_WORKERS", "many"),
    ],
)
def test_variables(name, value):
    assert f"error: {name}: " in refusal("check", env={"AMQP_URL": URL, name: value})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('\nupsteam = "amqp://user:hunter2@a"', "line 2: unknown key `upsteam`; did you mean `upstream`?"),
        ("[pool]\r\n\r\nidle_timout = 5", "line 3: unknown key `idle_timout`; did you mean `idle_timeout`?"),
        ('[pool]\nupstream = "amqp://a"', "line 2: unknown key `upstream` here; it belongs at the top"),
        ("idle_timeout = 5", "line 1: unknown key `idle_timeout` here; it belongs in [pool]"),
        ('[[plugin]]\nstalled_after = "1m"', "a plugin's own settings go in its `config`"),
        ('upstream = "amqp://a/,amqp://b/"', "line 1: upstream: an upstream holds several URLs"),
        ("[limit]\nclients = 5", "line 1: unknown key `limit`; did you mean `limits`?"),
        ("[[listen]]\n[[listen]]\nprot = 1", "line 3: unknown key `prot`; did you mean `port`?"),
        ('[listen]\ntls = { crt = "a", key = "b" }', "line 2: unknown key `crt`; did you mean `cert`?"),
        ('[[plugin]]\nname = "reconnect"\nenable = false', "line 3: unknown key `enable`; did you mean `enabled`?"),
        ('upstream = "amqp://user:hunter2@a', "line 1"),
        ('workers = "amqp://user:hunter2@a"', "line 1: workers"),
        ('upstream = [\n"amqp://a",\n"ftp://user:hunter2@b",\n]', "line 3"),
        ('[pool]\nidle_timeout = "5 parsecs"', 'line 2: idle_timeout: "5 parsecs" is not a duration'),
        ('[limits]\nmessage_size = "1,5 MB"', 'line 2: message_size: "1,5 MB" is not a size'),
        ("workers\u00a0= 2", "no-break space"),
        ("[limits]\nclients = -1", "line 2: clients"),
        ('[limits]\nframe_size = "4kB"', "limits.frame_size, in bytes, must be from 4096"),
        ("[limits]\ntable_depth = 100000", "limits.table_depth must be from 2 to 1000"),
        ("[limits]\nhandshake_timeout = 0", "limits.handshake_timeout must be at least 1ms"),
        ('[pool]\nheartbeat = "500ms"', "whole number of seconds"),
        ('[groups.europe]\nupstream = "amqp://a"\n[[route]]\nvhost = "*"\ngroup = "eu"', "did you mean `europe`?"),
        ("[groups.eu]\nupstream = []", "groups.eu: upstream is empty"),
        ('[listen]\nunix = "a.sock"\nport = 1', "give `unix`, or `address` and `port`"),
        ('[listen]\nproxy_protocol = ["10.0.0.0/33"]', "is not an IP address or a network"),
        ('[listen]\ntls = { cert = "absent.pem", key = "k" }', "absent.pem: No such file"),
        ('[upstream_tls]\nca = "bad.toml"', "bad.toml holds no certificate"),
        ('[upstream_tls]\ncert = "a.pem"', "cert and key go together"),
        ('[[plugin]]\nname = "no-such-plugin"', "no-such-plugin"),
        ('[[plugin]]\nname = "reconnect"\nconfig = { give_up_after = "whenever" }', "give_up_after"),
        ("[main]\n; a note\nlog_levl = info", "line 3: unknown key `log_levl`; did you mean `log_level`?"),
        ("[main]\n[listener]", "line 2: unknown section `listener`; did you mean `listen`?"),
        ("[main]\nterm_timeout = soon", "line 2: term_timeout"),
        ("[main]\nupstream amqp", "line 2: expected `key = value`"),
        ("\0asm\1\0\0\0", "line 1 is not UTF-8 text"),
    ],
)
def test_files(text, cause, tmp_path):
    (tmp_path / "bad.toml").write_bytes(text.encode())
    assert cause in refusal("check", "-c", tmp_path / "bad.toml", URL)


@pytest.mark.parametrize("word", ["banana", "colour", "password", "x"])
def test_an_unrelated_word_gets_no_suggestion(word, tmp_path):
    for text, listed in [
        (f"{word} = 1", "upstream, workers"),
        (f"[limits]\n{word} = 1", "frame_size"),
        (f"[main]\n{word} = 1", "log_level"),
        (f'[[plugin]]\nname = "reconnect"\nconfig.{word} = 1', "give_up_after"),
    ]:
        (tmp_path / "bad.toml").write_text(text)
        message = refusal("check", "-c", tmp_path / "bad.toml", URL)
        assert f"`{word}` (known here: " in message and listed in message and "did you mean" not in message
    assert "did you mean" not in refusal(word) + refusal("tap", "--method", word)


@pytest.mark.parametrize(
    "method", ["basic.frobnicate", "basci.frobnicate", "connection.banana", "channel.foo", "exchange.colour-ok"]
)
def test_a_shared_class_earns_no_suggestion(method):
    assert "no such method; give a class or a method" in refusal("tap", "--method", method)


@pytest.mark.parametrize("key", ["idle_banana", "xyz_timeout"])
def test_a_shared_part_of_a_key_earns_no_suggestion(key, tmp_path):
    (tmp_path / "bad.toml").write_text(f"[pool]\n{key} = 1")
    assert f"`{key}` (known here: " in refusal("check", "-c", tmp_path / "bad.toml", URL)


@pytest.mark.parametrize(
    ("slip", "method"),
    [
        ("basic.gte", "basic.get"),
        ("basic.ak", "basic.ack"),
        ("basci.publish", "basic.publish"),
        ("basicpublish", "basic.publish"),
        ("queue.declareok", "queue.declare-ok"),
        ("queue.declar-ok", "queue.declare-ok"),
    ],
)
def test_a_slip_in_any_part_of_a_method_is_corrected(slip, method):
    assert f"did you mean {method}?" in refusal("tap", "--method", slip)


@pytest.mark.parametrize(("flag", "other"), [("-p", "-b"), ("-b", "-p")])
def test_a_port_in_use(flag, other, folder):
    with socket.create_server(("127.0.0.1", free_port())) as taken:
        port = taken.getsockname()[1]
        message = refusal(flag, str(port), other, "0", URL, env={"TMPDIR": str(folder)})
    assert f"cannot listen on localhost:{port}: Address already in use" in message


def test_a_file_in_the_way_of_a_socket_is_left_alone(folder):
    (folder / "precious").write_text("keep me")
    (folder / "amqplug.toml").write_text('[listen]\nunix = "precious"')
    for arguments in ["-c", folder / "amqplug.toml"], ["--control-socket", folder / "precious"]:
        assert "not a socket" in refusal(*arguments, "-p", "0", "-b", "0", URL, env={"TMPDIR": str(folder)})
    assert (folder / "precious").read_text() == "keep me"


def test_a_command_with_no_proxy_to_ask(folder):
    assert "no proxy is running" in refusal("status", "-p", "1", env={"TMPDIR": str(folder)})

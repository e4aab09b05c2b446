"""Recording a proxy's events, and replaying them without one."""

import base64
import contextlib
import json
import re
import subprocess

import pytest

from harness import BINARY, ROOT, actor, eventually, run_amqplug
from harness.outage import lose_links
from harness.puppet import ROUTE, WHOLE, guest, reject, rule, script

VERSION_1 = ROOT / "tests/plugins/recording-1.jsonl"
ALL_METHODS = [{"direction": way, "class_id": 0, "method_id": 0} for way in ("ToBroker", "ToClient")]
EVERYTHING = {"clients": True, "closes": True, "cancels": True, "links": True, "methods": ALL_METHODS}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.jsonl"


@pytest.fixture
def recording(proxy, path):
    """The block's last client must close, which marks the end of its events."""

    @contextlib.contextmanager
    def record(*flags):
        command = [BINARY, "plugin", "record", path, "--control-socket", proxy.control_socket, *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert "recording" in process.stderr.readline()
                yield
                eventually(lambda: '"gone"' in path.read_text(), "the client's end to be recorded")
            finally:
                process.terminate()

    return record


def replay(path, settings, *flags):
    return run_amqplug("plugin", "replay", guest(), path, "--config", json.dumps(settings), *flags)


def decoded(path):
    text = path.read_text()
    parts = re.findall(r'"(?:payload|properties|body)":"([^"]*)"', text)
    return text.encode() + b"".join(map(base64.b64decode, parts))


@pytest.mark.parametrize("bodies", [False, True])
def test_no_password_is_recorded_and_bodies_only_on_request(proxy, recording, path, user, queue, bodies):
    secret = user["password"]
    with (
        recording(*["--bodies"] * bodies),
        proxy.connect(**user, properties={"uri": f"amqp://u:{secret}@host"}) as client,
    ):
        client.call("connection.update-secret", new_secret=secret, reason="test")
        channel = client.channel(confirm=True)
        channel.declare(exclusive=True, arguments={"x-password": secret})
        channel.publish_confirmed(queue, b"the body", headers={"Authorization": secret, "plain": "the header"})
        assert channel.get(queue).properties["headers"]["Authorization"] == secret
    found = decoded(path)
    assert secret.encode() not in found and b"the header" in found and (b"the body" in found) == bodies
    assert path.stat().st_mode & 0o077 == 0
    assert ("given zeros for 1 " in replay(path, script(publishes=WHOLE)).stdout) != bodies


def test_a_replay_gives_verdicts_cost_and_differences(proxy, recording, path, queue, relay):
    with recording(), proxy.connect() as client:
        channel = client.channel(confirm=True)
        channel.publish_all(queue, [b"a", b"bb", b"bb"])
        channel.confirms()
        lose_links(proxy, relay)
    strict = script(rule("publish", when='"size":2}', verdict=reject()), publishes=ROUTE, links=True)
    assert replay(path, strict, "--against", guest()).returncode == 0

    other = ["--against-config", json.dumps(script(publishes=ROUTE))]
    done = replay(path, strict, *other, "--json")
    report = json.loads(done.stdout)
    events = report["plugins"][0]["events"]
    assert (done.returncode, report["differences"]) == (1, 2) and {"lost", "restored"} <= set(events)
    assert events["publish"]["verdicts"] == {"forward": 1, "reject": 2} and events["publish"]["total_micros"] > 0
    assert re.search(
        rf'key "{queue}".*\n  this:  reject, code = 403.*\n  other: forward\n', replay(path, strict, *other).stdout
    )

    done = replay(path, script(rule("publish", "panic"), publishes=ROUTE))
    assert done.returncode == 1 and "first fault, at line" in done.stdout and "at puppet::" in done.stdout


def test_a_recording_keeps_to_its_clients_its_file_and_its_turn(proxy, recording, path, user, tmp_path):
    with recording("--user", user["user"]):
        assert "another recording is running" in proxy.control("plugin", "record", tmp_path / "b", check=False).stderr
        proxy.connect().close()
        proxy.connect(**user).close()
    assert '"guest"' not in path.read_text() and not (tmp_path / "b").exists()
    assert "File exists" in proxy.control("plugin", "record", path, check=False).stderr


@pytest.mark.parametrize("limit", [("-n", "5"), ("--duration", "1s"), ("--max-size", "2KiB")])
def test_a_recording_ends_at_its_limit(proxy, path, queue, limit):
    channel = proxy.connect().channel(confirm=True)
    command = [BINARY, "plugin", "record", path, "--control-socket", proxy.control_socket, "--json", *limit]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        eventually(lambda: channel.publish_confirmed(queue) or process.poll() is not None, "the recording to end")
        report = json.load(process.stdout)
    assert report["bytes"] == path.stat().st_size
    assert {"-n": report["events"] == 5, "--duration": not report["full"], "--max-size": report["bytes"] <= 2048}[
        limit[0]
    ]


def test_every_event_of_format_1_is_played():
    every_consumer = {"list_consumers": {"after": 0, "limit": 9}}
    settings = script(rule("tick", every_consumer), publishes=WHOLE, deliveries=WHOLE, tick_every=500, **EVERYTHING)
    kinds = {
        "login",
        "gone",
        "method",
        "publish",
        "delivery",
        "close",
        "cancel",
        "lost",
        "dial_failed",
        "restored",
        "tick",
    }
    assert set(json.loads(replay(VERSION_1, settings, "--json").stdout)["plugins"][0]["events"]) == kinds
    assert re.search(r'log: list_consumers \[.*"queue":"jobs"', replay(VERSION_1, settings, "--verbose").stdout)
    bundled = json.loads(run_amqplug("plugin", "replay", "reconnect", VERSION_1, "--json").stdout)
    assert {"terms", "setback"} <= set(bundled["plugins"][0]["events"])


def test_a_replay_counts_a_plugins_own_calls_and_says_that_http_fails(recording, proxy, path, queue):
    with recording(), proxy.connect() as client:
        client.channel(confirm=True).publish_confirmed(queue)
    settings = script(rule("publish", actor.publish("audit"), actor.request(actor.UNUSED_HOST)), publishes=ROUTE)
    flags = ["--config", json.dumps(settings), "--http-host", actor.UNUSED_HOST]
    done = run_amqplug("plugin", "replay", guest("actor"), path, *flags)
    assert "its own calls: 1 http, 1 publish; a replay fails each HTTP request" in done.stdout, done.stderr

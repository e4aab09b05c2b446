"""Runs the commands of docs/writing-plugins.md outside the repository, and checks the output that it shows."""

import re
import shlex
import subprocess
import tempfile
import types
from pathlib import Path

import pytest

from harness import BINARY, ROOT, eventually, free_port, go, run_amqplug, unique
from harness.client import Client
from harness.proxy import environment
from harness.support import is_listening

pytestmark = pytest.mark.timeout(1200)

TUTORIAL = (ROOT / "docs/writing-plugins.md").read_text()
SECTIONS = dict(re.findall(r"^## (.+?)\n(.*?)(?=^## |\Z)", TUTORIAL, re.MULTILINE | re.DOTALL))
LANGUAGES = {
    "Rust": "in-rust",
    "Python": "in-python",
    "JavaScript": "in-js",
    "TypeScript": "in-ts",
    "Go": "in-go",
    "C": "in-c",
}


def blocks(section, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", SECTIONS[section], re.MULTILINE | re.DOTALL)


def steps(section):
    """Each command, with the lines that it is shown to print."""
    for step in re.split(r"^\$ ", "".join(blocks(section, "console")), flags=re.MULTILINE)[1:]:
        command, *shown = step.splitlines()
        yield command, shown


def run(shell, command, shown):
    done = subprocess.run(["bash", "-c", command], cwd=shell.folder, env=shell.env, capture_output=True, text=True)
    report = f"$ {command}\n{done.stdout}{done.stderr}"
    assert done.returncode == 0 and set(shown) <= set(done.stdout.splitlines()), report


@pytest.fixture(scope="module")
def shell(broker, build_env):
    """The reader's terminal after the first section. Only the ports differ from the page."""
    with tempfile.TemporaryDirectory(prefix="amqplug-") as name:
        folder, port = Path(name), free_port()
        (folder / "bin").mkdir()
        (folder / "bin/amqplug").symlink_to(BINARY)
        (folder / "send.py").write_text(blocks("Start a proxy", "python")[0].replace("5673", str(port)))
        settings = {"LISTEN_PORT": str(port), "HTTP_PORT": str(free_port())}
        settings |= go.environment(folder / "go")
        settings |= {"AMQPLUG_CONTROL_SOCKET": f"{folder}/control.sock", "PATH": f"{folder}/bin:{settings['PATH']}"}
        shell = types.SimpleNamespace(folder=folder, port=port, env=environment(build_env | settings))
        proxy = None
        try:
            for command, shown in steps("Start a proxy"):
                if command.endswith("&"):
                    arguments = shlex.split(command[:-1].replace("amqp://localhost", broker.url))
                    with (folder / "log").open("w") as log:
                        proxy = subprocess.Popen(arguments, cwd=folder, env=shell.env, stdout=log, stderr=log)
                    eventually(lambda: is_listening(port), "the proxy to listen", timeout=180)
                else:
                    run(shell, command, shown)
            yield shell
        finally:
            if proxy:
                proxy.kill()
                proxy.wait()


def test_no_section_with_commands_is_left_out():
    assert {title for title in SECTIONS if blocks(title, "console")} == {"Start a proxy", *LANGUAGES}


@pytest.mark.parametrize(("language", "name"), LANGUAGES.items())
def test_from_nothing_to_a_hot_swap(shell, language, name):
    # One connection, opened before the first load, must see each version in turn.
    channel = Client(shell.port).channel(confirm=True)
    accepted = []
    for command, shown in steps(language):
        run(shell, command, shown)
        if command.startswith("amqplug plugin new"):
            for excerpt in blocks(language, "rust"):
                assert excerpt in (shell.folder / name / "src/lib.rs").read_text()
        if re.match("amqplug plugin (load|unload)", command):
            channel.publish(unique("nowhere"), b"hello again")
            accepted.append(channel.confirms()[channel.published])
            if accepted == [False, True]:
                # Enough for a language's collector to run many times.
                for _ in range(30_000):
                    channel.publish("nowhere-" + "x" * 200, b"hello again")
                assert sum(channel.confirms().values()) == 30_001
    assert accepted == [False, True, True]
    assert any(name in line and "rejected 11 bytes" in line for line in (shell.folder / "log").read_text().splitlines())


@pytest.mark.parametrize("name", ["My Filter", "9lives", 'a"b', "..", "x" * 65])
def test_new_refuses_a_name_that_would_not_build(tmp_path, name):
    done = run_amqplug("plugin", "new", name, cwd=tmp_path)
    assert done.returncode != 0 and "cannot name a plugin" in done.stderr
    assert not any(tmp_path.iterdir())


def test_new_overwrites_nothing(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/build").write_text("my work")
    done = run_amqplug("plugin", "new", tmp_path / "mine")
    assert done.returncode != 0 and "already exists" in done.stderr
    assert (tmp_path / "mine/build").read_text() == "my work"


def variant(shell, name, language, file, *edits):
    """Builds a new plugin in which one file has had these texts replaced."""
    run(shell, f"amqplug plugin new {name} --lang {language}", [])
    path = shell.folder / name / file
    for old, new in edits:
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))
    run(shell, f"{name}/build", [])
    return shell.folder / name / f"{name}.wasm"


def test_a_script_that_throws_has_its_error_and_stack_in_the_fault(shell):
    throw = 'onPublish(message) { (function explode() { throw new Error("kaput"); })();'
    plugin = variant(shell, "throws", "js", "plugin.js", ("onPublish(message) {", throw))
    done = run_amqplug("plugin", "test", plugin, plugin.with_name("cases.toml"))
    assert re.search("after logging: .*kaput.*at explode", done.stdout), done.stdout


@pytest.mark.parametrize(
    ("language", "file", "verdict"), [("python", "plugin.py", "return CHECKED"), ("js", "plugin.js", "return checked")]
)
def test_a_script_that_forgets_its_verdict_is_told_so(shell, language, file, verdict):
    plugin = variant(shell, f"forgets-{language}", language, file, (verdict, "return"))
    done = run_amqplug("plugin", "test", plugin, plugin.with_name("cases.toml"))
    assert "a verdict or another value that it gave the proxy has the wrong type" in done.stdout, done.stdout


def test_a_plugin_that_calls_out_and_takes_no_results_is_refused(shell):
    plugin = variant(shell, "deaf", "js", "wit/worlds.wit", ("export messages;", "export messages; import http;"))
    done = run_amqplug("plugin", "load", plugin, "--http-host", "localhost", env=shell.env)
    assert "it imports http but does not export results" in done.stderr


COUNTING = {
    "python": (
        "plugin.py",
        "        if message.size >",
        """\
        self.seen = getattr(self, "seen", 0) + 1
        if message.routing_key == "plain":
            return messages.MessageVerdict_Forward()
        if not hasattr(self, "change"):
            self.change = messages.Change(None, None, None, [types.Field("n", types.Value_Text(""))], [], None)
        self.change.set_headers[0].value.value = f"{self.seen // 10} {message.size} {message.exchange}"
        self.change.routing_key = "moved" if message.routing_key == "move" else None
        return messages.MessageVerdict_Change(self.change)
        if message.size >""",
    ),
    "js": (
        "plugin.js",
        "    if (message.size >",
        """\
    globalThis.seen = (globalThis.seen ?? 0n) + 1n;
    if (message.routingKey === "plain") return { tag: "forward" };
    globalThis.change ??= { setHeaders: [{ name: "n", value: { tag: "text" } }], removeHeaders: [] };
    globalThis.change.setHeaders[0].value.val = `${globalThis.seen / 10n} ${message.size + 0n} ${message.exchange}`;
    globalThis.change.routingKey = message.routingKey === "move" ? "moved" : null;
    return { tag: "change", val: globalThis.change };
    if (message.size >""",
    ),
}


@pytest.mark.parametrize("language", COUNTING)
def test_a_script_with_state_that_reuses_its_verdict_is_the_same_in_batches(shell, queue, language):
    file, old, new = COUNTING[language]
    plugin, keys = variant(shell, f"counts-{language}", language, file, (old, new)), ["é", "plain", "move", "moved"]
    run(shell, f"amqplug plugin load {plugin}", [])
    channel = Client(shell.port).channel(confirm=True)
    for key in keys:
        channel.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=key)
    sent = (["é"] * 25 + ["plain", "plain", "é", "move"]) * 10
    channel.client.write(b"".join(channel.message(key, b"x" * len(key), exchange="amq.direct") for key in sent))
    assert all(channel.confirms().values())
    run(shell, f"amqplug plugin unload counts-{language}", [])
    channel.consume(queue, no_ack=True)
    assert [(it.routing_key, it.properties.get("headers")) for it in channel.deliveries(len(sent))] == [
        (key.replace("move", "moved"), None if key == "plain" else {"n": f"{seen // 10} {len(key)} amq.direct"})
        for seen, key in enumerate(sent, 1)
    ]


NARROWED = {
    "python": (
        "plugin.py",
        [
            ("import types\n", "import headers, subscription, types\n"),
            ("        return lifecycle.", '        subscription.add_route("amq.*", "in")\n        return lifecycle.'),
            (
                "        return CHECKED",
                '        is_wanted = headers.get("check") == types.Value_Boolean(True)\n'
                "        return CHECKED if is_wanted else messages.MessageVerdict_Forward()",
            ),
        ],
    ),
    "js": (
        "plugin.js",
        [
            (
                "const settings",
                'import headers from "amqplug:plugin/headers@0.1.0";\n'
                'import subscription from "amqplug:plugin/subscription@0.1.0";\nconst settings',
            ),
            (
                "    return {\n      publishes",
                '    subscription.addRoute("amq.*", "in");\n    return {\n      publishes',
            ),
            ("    return checked;", '    return headers.get("check")?.val ? checked : { tag: "forward" };'),
        ],
    ),
}


@pytest.mark.parametrize("language", NARROWED)
def test_a_script_can_add_a_route_and_ask_for_a_header(shell, queue, language):
    file, edits = NARROWED[language]
    plugin = variant(shell, f"narrow-{language}", language, file, *edits)
    run(shell, f"amqplug plugin load {plugin}", [])
    channel = Client(shell.port).channel(confirm=True)
    for key in ("in", "out"):
        channel.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=key)
    sent = [(key, headers) for key in ("in", "out") for headers in ({"check": True}, {"check": False}, {})] * 30
    channel.client.write(b"".join(channel.message(key, b"x", exchange="amq.direct", headers=it) for key, it in sent))
    assert all(channel.confirms().values())
    run(shell, f"amqplug plugin unload narrow-{language}", [])
    channel.consume(queue, no_ack=True)
    checked = ["checked-by" in it.properties["headers"] for it in channel.deliveries(len(sent))]
    assert checked == [it == ("in", {"check": True}) for it in sent]

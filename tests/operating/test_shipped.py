"""What comes with the binary: bundled plugins, templates, completions, examples and the manual."""

import re
import shutil
import subprocess

import pytest

from harness import BINARY, ROOT, run_amqplug
from harness.certificates import Authority

CONFIGS = ROOT / "examples/config"


def test_the_binary_needs_nothing_beside_it(proxy, passes, tmp_path):
    """tests/packaging/run runs this one on each installed binary."""
    client = passes(proxy.connect())
    for _ in range(2):
        client.send("channel.close", 1, reply_code=200)
        client.expect("channel.close-ok", channel=1)
    proxy.wait_for_metric("amqplug_plugin_close_dedup_suppressed_total", 1)

    assert run_amqplug("plugin", "new", "mine", "--lang", "rust", cwd=tmp_path).returncode == 0
    written = {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for source in ROOT / "wit/exports.wit", ROOT / "plugins/sdk/src/export.rs":
        assert written[source.name] == source.read_bytes()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish", "elvish", "powershell"])
def test_completions_know_commands_and_flags(shell):
    script = run_amqplug("completions", shell).stdout
    assert "consumers" in script and "term-client-close-timeout" in script


def test_bash_completes():
    script = 'source <("$0" completions bash); COMP_WORDS=(amqplug drain --un); COMP_CWORD=2'
    script += '; _amqplug amqplug --un drain; echo "${COMPREPLY[@]}"'
    assert subprocess.run(["bash", "-c", script, BINARY], capture_output=True, text=True).stdout == "--undo\n"


@pytest.mark.parametrize("name", sorted(path.name for path in CONFIGS.iterdir()))
def test_example_configurations_pass_the_check(name, tmp_path):
    (tmp_path / "tls").mkdir()
    authority = Authority(tmp_path / "tls")
    for stem in "proxy", "client":
        for made, suffix in zip(authority.issue(), ("pem", "key"), strict=True):
            made.rename(tmp_path / f"tls/{stem}.{suffix}")
    done = run_amqplug("check", shutil.copy(CONFIGS / name, tmp_path), env={"SSL_CERT_FILE": str(authority.cert)})
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["kubernetes-sidecar.yaml", "kubernetes-deployment.yaml"])
def test_the_manifests_arguments_pass_the_check(name, tmp_path):
    manifest = (ROOT / "examples/deploy" / name).read_text()
    (tmp_path / "amqplug.toml").write_text(manifest.partition("amqplug.toml: |")[2])
    arguments = re.findall(r"^ +- (--\S+|amqps?://\S+)", manifest.replace("/etc/amqplug/", ""), re.MULTILINE)
    done = run_amqplug("check", *arguments, cwd=tmp_path)
    assert "0.0.0.0:15673" in done.stdout, done.stderr


def test_the_manual_names_every_flag_variable_and_key(tmp_path):
    manual = (ROOT / "docs/configuration.md").read_text()
    usage = run_amqplug("--help").stdout
    names = re.findall(r"(?<= )--[a-z-]+", usage) + re.findall(r"env: (\w+)", usage)
    tables = "listen listen.tls http control log metrics events console upstream_tls groups.any route auth pool limits"
    tables += " shutdown plugin"
    for header in ["", *(f"[{table}]" for table in tables.split())]:
        (tmp_path / "a.toml").write_text(f"{header}\nunheard_of = 1")
        refusal = run_amqplug("check", tmp_path / "a.toml").stderr
        names += re.search(r"known here: (.*)\)", refusal)[1].split(", ")
    assert [name for name in names if not re.search(rf"[`.\[]{name}\b", manual)] == []


def test_the_manual_has_every_command_and_names_no_flag_that_one_lacks():
    commands = re.findall(r"^  ([a-z]+)  ", run_amqplug("--help").stdout, re.MULTILINE)
    reference = (ROOT / "docs/commands.md").read_text()
    assert [name for name in commands if name != "help" and f"`{name}" not in reference] == []
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    used = {
        found for page in pages for found in re.findall(r"amqplug ((?:plugin )?[a-z]+)( [^`#|\n]*)", page.read_text())
    }
    checked = 0
    for command, rest in used:
        if command.split()[0] in commands and (flags := re.findall(r"(?<= )--[a-z-]+", rest)):
            usage = run_amqplug(*command.split(), "--help").stdout
            assert [flag for flag in flags if flag not in usage] == [], command
            checked += 1
    assert checked > 30


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), ROOT / "tests/README.md", *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []

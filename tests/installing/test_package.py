"""What host/packaging/build makes. The real dpkg installs it, in a mount namespace whose changes nobody else sees."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest

from harness import BINARY, CACHE, PATIENCE, ROOT, Client, free_port, run_amqplug
from harness.certificates import Authority
from harness.proxy import environment
from harness.puppet import FIXTURE, script

PACKAGING = ROOT / "host/packaging"
CONFIG = "/etc/amqplug/amqplug.toml"
UNIT = "/usr/lib/systemd/system/amqplug.service"
ENABLED = "/etc/systemd/system/multi-user.target.wants/amqplug.service"
PATH = "PATH=/usr/sbin:/usr/bin:/sbin:/bin"
AS_ROOT = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]

# The empty /run hides the machine's systemd, and any amqplug that runs under it.
PRIVATE_SYSTEM = """
mount -t tmpfs -o mode=755 tmpfs /run
for folder in etc usr var; do
  mkdir -p /run/changes/$folder /run/work/$folder
  mount -t overlay -o lowerdir=/$folder,upperdir=/run/changes/$folder,workdir=/run/work/$folder overlay /$folder
done
rm -rf /usr/sbin/policy-rc.d /var/lib/man-db/auto-update /etc/dpkg/dpkg.cfg.d/*
dpkg --purge amqplug >/dev/null 2>&1
rm -rf /etc/amqplug /etc/systemd/system/amqplug.service*
echo $$
read -r _
"""

# Notes what the maintainer scripts ask of a running systemd. The real program answers what needs only files.
SYSTEMCTL = """#!/bin/sh
case " $* " in
*" preset "* | *" is-enabled "*) exec /run/systemctl --root=/ "$@" ;;
*" is-active "*) test -S /run/amqplug/control.sock ;;
*) echo "$*" >>/run/systemctl.log ;;
esac
"""


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=8 * PATIENCE, **options)
    assert not check or done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done


class System:
    """This machine, with a private copy of /etc, /usr and /var. Commands run in it as root."""

    def __init__(self, pid):
        assert os.readlink("/proc/self/ns/mnt") != run(*AS_ROOT, "readlink", f"/proc/{pid}/ns/mnt").stdout.strip()
        self.enter = [*AS_ROOT, "nsenter", f"--target={pid}", "--mount", "env", "--ignore-environment", PATH]

    def run(self, *command, **options):
        return run(*self.enter, *command, **options)

    def read(self, path):
        return self.run("cat", path).stdout

    def write(self, path, text):
        self.run("tee", path, input=text)

    def has(self, path):
        return self.run("stat", path, check=False).returncode == 0

    def asked_of_systemd(self):
        """Since the last call."""
        words = self.read("/run/systemctl.log").split()
        self.write("/run/systemctl.log", "")
        return [word for word in words if not word.startswith("-") and word != "amqplug.service"]


@pytest.fixture
def system():
    command = [*AS_ROOT, "unshare", "--mount", "--propagation=private", "env", PATH, "sh", "-ec", PRIVATE_SYSTEM]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as holder:
        pid = holder.stdout.readline().strip()
        assert pid, f"this test needs root, or sudo with no password, and overlay mounts: {holder.stderr.read()}"
        made = System(pid)
        made.run("sh", "-ec", "cp /usr/bin/systemctl /run; mkdir -p /run/systemd/system; touch /run/systemctl.log")
        made.write("/usr/bin/systemctl", SYSTEMCTL)
        yield made


def settings_of(unit):
    found = {}
    for key, value in re.findall(r"^(\w+)=(.*)", unit, re.MULTILINE):
        found.setdefault(key, []).append(value)
    return found


class Service:
    """The installed unit's commands, with its user, variables and folders. The proxy runs under strace."""

    def __init__(self, system, cleanup):
        self.system, self.unit = system, settings_of(system.read(UNIT))
        [user], [group] = self.unit["User"], self.unit["Group"]
        variables = shlex.split(" ".join(self.unit["Environment"]))
        for kind, parent in ("Runtime", "/run"), ("Cache", "/var/cache"):
            path = f"{parent}/{self.unit[f'{kind}Directory'][0]}"
            mode = self.unit.get(f"{kind}DirectoryMode", ["0755"])[0]
            system.run("install", "--directory", "--owner", user, "--group", group, "--mode", mode, path)
            variables.append(f"{kind.upper()}_DIRECTORY={path}")
        self.as_service = [*variables, "setpriv", "--reuid", user, "--regid", group, "--init-groups", "--no-new-privs"]

        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="amqplug-", dir="/tmp")))
        folder.chmod(0o711)
        self.notices = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self.notices.bind(str(folder / "notify"))
        self.notices.settimeout(6 * PATIENCE)
        (folder / "notify").chmod(0o666)
        start = [f"NOTIFY_SOCKET={folder}/notify", *self.as_service, *shlex.split(self.unit["ExecStart"][0])]
        # The shell tells its pid, and becomes the proxy.
        traced = ["strace", "--follow-forks", "--output=/run/trace", "sh", "-c", 'echo $$; exec env "$@"', "sh", *start]
        self.process = subprocess.Popen([*system.enter, *traced], stdout=subprocess.PIPE, text=True)
        cleanup.enter_context(self.process)
        self.pid = int(self.process.stdout.readline())
        cleanup.callback(lambda: self.process.poll() is None and self.signal("KILL"))

    def notice(self):
        return self.notices.recv(4096).decode().split()[0]

    def signal(self, name):
        self.system.run("sh", "-c", f"kill -{name} {self.pid}")

    def reload(self):
        done = self.system.run(*self.as_service, *shlex.split(self.unit["ExecReload"][0]), check=False)
        assert [self.notice(), self.notice()] == ["RELOADING=1", "READY=1"]
        return done

    def forbidden_calls(self):
        trace = self.system.read("/run/trace").partition('execve("/usr/bin/amqplug"')[2]
        assert '"plugin", "compile", "--background"' in trace
        allowed = set()
        for line in self.unit["SystemCallFilter"]:
            calls = system_calls(line.lstrip("~").split())
            allowed = allowed - calls if line.startswith("~") else allowed | calls
        return set(re.findall(r"^\d+ +(\w+)\(", trace, re.MULTILINE)) - allowed


def system_calls(names):
    found = {name for name in names if not name.startswith("@")}
    for group in set(names) - found:
        listed = run("systemd-analyze", "syscall-filter", group).stdout
        found |= system_calls(re.findall(r"^ +(@?[\w-]+)$", listed, re.MULTILINE))
    return found


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of what the build reads, so that an edit during the run cannot make two builds differ."""
    folder = tmp_path_factory.mktemp("source")
    for name in "host/packaging", "docs", "wit", "examples/config", "examples/deploy", "examples/monitoring":
        shutil.copytree(ROOT / name, folder / name)
    for name in "README.md", "LICENSE-APACHE", "LICENSE-MIT":
        shutil.copy(ROOT / name, folder)
    return folder


def build(source, dist, binary=BINARY, prefix=(), **options):
    variables = {"AMQPLUG_BINARY": str(binary), "SOURCE_DATE_EPOCH": "1700000000"}
    return run(*prefix, source / "host/packaging/build", dist, env=environment(variables), **options)


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    build(source, folder)
    return folder


@pytest.fixture
def deb(dist):
    [found] = dist.glob("*.deb")
    return found


def test_it_installs_serves_reloads_upgrades_and_leaves(system, deb, node, queue, tmp_path):
    assert "old binary" not in system.run("dpkg", "--install", deb).stderr
    assert system.asked_of_systemd() == ["daemon-reload", "start"]
    assert system.has(ENABLED)
    assert system.run("dpkg", "--verify", "amqplug").stdout == ""
    assert system.run("man", "--where", "amqplug").stdout == "/usr/share/man/man1/amqplug.1.gz\n"
    assert "localhost:5672" in system.run("amqplug", "check", CONFIG).stdout
    # It would run man, which keeps a copy of the page.
    verdict = system.run("systemd-analyze", "verify", "--man=no", UNIT)
    assert "amqplug" not in verdict.stdout + verdict.stderr

    # An operator's changes: ports, a broker, and a key that only the service's group may read.
    port, authority = free_port(), Authority(tmp_path)
    for made, name in zip(authority.issue(), ("proxy.pem", "proxy.key"), strict=True):
        system.run("install", "--group=amqplug", "--mode=0640", made, f"/etc/amqplug/{name}")
    config = system.read(CONFIG).replace("localhost:5672", f"localhost:{node.port}").replace("#tls =", "tls =")
    config = config.replace("port = 5673", f"port = {port}").replace("port = 15673", f"port = {free_port()}")
    system.write(CONFIG, config)
    as_nobody = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    assert "Permission denied" in system.run(*as_nobody, "cat", CONFIG, check=False).stderr

    with contextlib.ExitStack() as cleanup:
        service = Service(system, cleanup)
        assert service.unit["Type"] == ["notify"]
        assert service.notice() == "READY=1"
        channel = Client(port, tls=authority.client_context()).channel(confirm=True)
        channel.consume(queue, no_ack=True)

        def passes(body):
            channel.publish_confirmed(queue, body)
            assert channel.delivery().body == body
            assert json.loads(system.run("amqplug", "status", "--json").stdout)["pid"] == service.pid

        passes(b"installed")
        system.run("amqplug", "plugin", "load", FIXTURE, "--config", json.dumps(script()))
        assert system.run("find", "/var/cache/amqplug", "-type", "f").stdout

        system.write(CONFIG, "unheard_of = 1\n" + config)
        refused = service.reload()
        assert refused.returncode == 1 and "unheard_of" in refused.stderr
        system.write(CONFIG, config)
        assert service.reload().returncode == 0
        passes(b"reloaded")

        assert "the old binary still runs" in system.run("dpkg", "--install", deb).stderr
        assert system.asked_of_systemd() == ["daemon-reload", "start"]
        assert system.run("readlink", f"/proc/{service.pid}/exe").stdout.endswith("(deleted)\n")
        assert system.read(CONFIG) == config
        assert service.reload().returncode == 0
        passes(b"upgraded")

        service.signal("TERM")
        assert service.notice() == "STOPPING=1"
        assert channel.client.expect_closed().code == 320
        assert service.process.wait(2 * PATIENCE) == 0
        assert service.forbidden_calls() == set()

    system.run("dpkg", "--remove", "amqplug")
    assert system.asked_of_systemd() == ["stop", "daemon-reload"]
    assert not system.has("/usr/bin/amqplug")
    assert system.read(CONFIG) == config

    system.run("rm", "/etc/amqplug/proxy.pem", "/etc/amqplug/proxy.key")
    assert system.run("dpkg", "--purge", "amqplug").stderr == ""
    # A character device marks a file of the real system as removed.
    assert system.run("find", "/run/changes", "-name", "*amqplug*", "!", "-type", "c").stdout == ""
    assert "amqplug" not in system.read("/var/lib/dpkg/statoverride")


def test_an_upgrade_leaves_a_disabled_service_alone(system, deb):
    system.run("dpkg", "--install", deb)
    system.run("/run/systemctl", "--root=/", "disable", "amqplug")
    system.asked_of_systemd()
    assert "old binary" not in system.run("dpkg", "--install", deb).stderr
    assert system.asked_of_systemd() == ["daemon-reload"]
    assert not system.has(ENABLED)


def test_both_hold_the_binary_and_all_that_goes_with_it(dist, deb, tmp_path):
    run("sha256sum", "--check", "SHA256SUMS", cwd=dist)
    run("dpkg-deb", "--extract", deb, tmp_path)
    run(
        "tar",
        "--extract",
        "--strip-components=1",
        "--one-top-level=local",
        "--file",
        *dist.glob("*.tar.gz"),
        cwd=tmp_path,
    )
    for prefix in tmp_path / "usr", tmp_path / "local":
        assert (
            hashlib.sha256((prefix / "bin/amqplug").read_bytes()).digest()
            == hashlib.sha256(BINARY.read_bytes()).digest()
        )
        assert run(prefix / "bin/amqplug", "--version").stdout.startswith("amqplug ")
        documents = ["LICENSE-APACHE", "LICENSE-MIT", "docs/installing.md", "examples/monitoring/dashboard.json"]
        completions = ["bash-completion/completions/amqplug", "zsh/*/_amqplug", "fish/*/amqplug.fish"]
        pages = ["man/man1/amqplug.1.gz", "man/man1/amqplug-status.1.gz"]
        for pattern in [*completions, *pages, *(f"doc/amqplug/{name}" for name in documents)]:
            assert [path for path in (prefix / "share").glob(pattern) if path.stat().st_size], pattern
    examples = tmp_path / "local/share/doc/amqplug/examples"
    assert "ExecStart=/usr/local/bin/amqplug " in (examples / "amqplug.service").read_text()
    assert run_amqplug("check", examples / "amqplug.toml").returncode == 0


def test_every_link_in_the_shipped_manual_leads_to_a_shipped_file(dist, deb, tmp_path):
    run("dpkg-deb", "--extract", deb, tmp_path)
    run("tar", "--extract", "--file", *dist.glob("*.tar.gz"), cwd=tmp_path)
    manuals = list(tmp_path.glob("*/share/doc/amqplug"))
    assert len(manuals) == 2
    for manual in manuals:
        targets = [
            page.parent / path
            for page in manual.rglob("*.md")
            for path in re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text())
        ]
        assert len(targets) > 200 and [target for target in targets if not target.exists()] == []
        assert "(`tests/README.md` in the source)" in (manual / "docs/recovery.md").read_text()
        assert "](memory.md#what-counts)" in (manual / "docs/metrics.md").read_text()


def test_a_build_by_another_user_elsewhere_gives_the_same_bytes(source, dist):
    with tempfile.TemporaryDirectory(prefix="amqplug-", dir="/tmp") as name:
        folder = Path(name)
        shutil.copytree(source, folder / "source", copy_function=shutil.copy)
        binary, prefix = shutil.copy(BINARY, folder / "renamed"), []
        if os.geteuid() == 0:
            run("chown", "--recursive", "nobody", folder)
            prefix = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "env", PATH, "TMPDIR=/tmp"]
        build(folder / "source", folder / "dist", binary, prefix, umask=0o077, cwd=folder)
        assert (folder / "dist/SHA256SUMS").read_text() == (dist / "SHA256SUMS").read_text()


def test_the_build_refuses_a_binary_that_is_not_there(source, tmp_path):
    done = build(source, tmp_path / "dist", tmp_path / "missing", check=False)
    assert done.returncode == 1 and "missing is not a program" in done.stderr
    assert not (tmp_path / "dist").exists()


def test_lintian_has_no_warning(deb):
    run("lintian", "--allow-root", "--fail-on", "error,warning", deb)


def test_systemd_rates_the_exposure_at_two_of_ten_or_less():
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", PACKAGING / "amqplug.service")


def test_the_configuration_is_valid_with_every_setting_turned_on(tmp_path):
    shipped = (PACKAGING / "amqplug.toml").read_text()
    # Prose has a space after its "#".
    whole = re.sub(r"^#(?=\S)", "", shipped, flags=re.MULTILINE)
    assert not re.search(r"^# +(\[|[\w.]+ =)", whole, re.MULTILINE)
    assert "green" in tomllib.loads(whole)["groups"]
    for made, name in zip(Authority(tmp_path).issue(), ("proxy.pem", "proxy.key"), strict=True):
        made.rename(tmp_path / name)
    (tmp_path / "console.token").write_text("0123456789abcdef\n")
    (tmp_path / "amqplug.toml").write_text(whole)
    done = run_amqplug("check", tmp_path / "amqplug.toml")
    assert done.returncode == 0, done.stderr


def test_the_workflow_passes_actionlint_and_builds_from_our_files():
    workflow = ROOT / ".github/workflows/release.yml"
    run(CACHE / "actionlint/bin/actionlint", workflow)
    assert "host/packaging/build\n" in workflow.read_text()
    assert "--file examples/deploy/Dockerfile " in workflow.read_text()

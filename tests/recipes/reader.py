"""Does what a page says, with the test's own hosts, ports, paths and names."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from harness import BINARY, PATIENCE, free_port, unique
from harness.manual import Page, substitute
from harness.proxy import environment

BROKER = "rabbit.example.com:5672"
NOT_OURS = re.compile(r"\b(1?567[123]|example\.com)\b")


class Reader:
    def __init__(self, name, folder, start_proxy, cleanup):
        self.page = Page(f"docs/recipes/{name}.md")
        self.folder = folder
        self.port, self.http_port = free_port(), free_port()
        # What stands on the page, and what the test puts in its place.
        self.names = {"5673": self.port, "15673": self.http_port}
        self._start_proxy, self._cleanup = start_proxy, cleanup
        programs = folder / "bin"
        programs.mkdir()
        (programs / "amqplug").symlink_to(BINARY)
        self.env = {"PATH": f"{programs}:{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def use_broker(self, port):
        self.names[BROKER] = f"127.0.0.1:{port}"

    def use_login(self, user, password, vhost):
        self.names |= {"shop:secret": f"{user}:{password}", "shop": vhost}

    def block(self, language, holding=""):
        code = substitute(self.page.block(language, holding), self.names)
        assert not NOT_OURS.search(code), f"this names an address that is not the test's:\n{code}"
        assert "sudo" not in code, f"this would run as root:\n{code}"
        return code

    def save(self, name, language, holding=""):
        (self.folder / name).write_text(self.block(language, holding))
        return self.folder / name

    def start_proxy(self, holding="upstream", env=None):
        """With the page's file, and no setting beside it but the ports."""
        ports = {"LISTEN_PORT": str(self.port), "HTTP_PORT": str(self.http_port)}
        return self.start_proxy_with(["-c", self.save("amqplug.toml", "toml", holding)], ports | (env or {}))

    def start_proxy_with(self, flags, env, **options):
        ports = {"port": self.port, "http_port": self.http_port}
        proxy = self._start_proxy("", None, flags=flags, env=env, workers=None, default_flags=False, **ports, **options)
        self.env["AMQPLUG_CONTROL_SOCKET"] = str(proxy.control_socket)
        return proxy

    def run(self, holding, status=0):
        """Runs a block of commands, and returns what they print."""
        return self.execute("bash", "-e", "-o", "pipefail", "-c", self.block("sh", holding), status=status)

    def rabbitmqctl(self, node, holding):
        """Runs a block of rabbitmqctl commands on that node."""
        commands = [shlex.split(line) for line in self.block("sh", holding).splitlines()]
        assert {command[0] for command in commands} == {"rabbitmqctl"}
        return "".join(node.ctl(*command[1:]) for command in commands)

    def execute(self, *command, status=0):
        process, log = self.spawn(*command)
        assert process.wait(4 * PATIENCE) == status, log.read_text()
        return log.read_text()

    def begin(self, holding):
        """Starts a command that runs until it is stopped."""
        return self.spawn("bash", "-c", f"exec {self.block('sh', holding)}")

    def spawn(self, *command):
        """Gives the process and the file of its output. It ends with the test, and so do its children."""
        log = self.folder / unique("output")
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(
                command, cwd=self.folder, env=environment(self.env), start_new_session=True, **streams
            )
        self._cleanup.callback(_end, process)
        return process, log

    def check_shown(self, output, holding=""):
        """Each line that the page shows must have been printed, but for its numbers and its spacing."""
        printed = set(map(_shape, output.splitlines()))
        for line in self.block("text", holding).splitlines():
            assert _shape(line) in printed, f"the page shows\n{line}\nand the command printed\n{output}"


def _shape(line):
    return re.sub(r"\d+", "0", " ".join(line.split()))


def _end(process):
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

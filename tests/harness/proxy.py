"""The amqplug binary, run as an operator would run it."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .cap import Cap
from .client import Client, ConnectionClosed
from .support import BINARY, PATIENCE, eventually, free_port, is_listening

# Variables that the binary reads, which must not leak in from the developer's shell.
_SETTINGS = re.compile(
    r"AMQPLUG_.*|AMQP_URL|LISTEN_ADDRESS|LISTEN_PORT|HTTP_PORT|LOG_LEVEL|IDLE_CONNECTION_TIMEOUT"
    r"|MAX_UPSTREAM_CHANNELS|TERM_TIMEOUT|TERM_CLIENT_CLOSE_TIMEOUT"
)
_SAMPLE = re.compile(r"^([A-Za-z_:][\w:]*)(?:\{(.*)\})? (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if not _SETTINGS.fullmatch(key)} | dict(extra or {})


def run_amqplug(
    *arguments: str | Path, env: Mapping[str, str] | None = None, timeout: float = 4 * PATIENCE, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Runs a command that ends by itself. A panic fails the test."""
    done = subprocess.run(
        [BINARY, *arguments], env=environment(env), capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode >= 0 and done.returncode != 101, f"amqplug crashed:\n{done.stderr}"
    return done


class Proxy:
    def __init__(
        self,
        folder: Path,
        upstream: str | None,
        config: str = "",
        *,
        flags: Sequence[str | Path] = (),
        env: Mapping[str, str] | None = None,
        workers: int | None = 1,
        port: int | None = None,
        http_port: int | None = None,
        default_flags: bool = True,
        descriptors: int | None = None,
        memory_cap: int | None = None,
        config_name: str = "amqplug.toml",
        wait: bool = True,
    ) -> None:
        """With `default_flags` off, the test itself must tell the binary to use `port` and `http_port`."""
        assert BINARY.exists(), f"{BINARY} is missing: cargo build --profile quick, or set AMQPLUG_BINARY"
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.port = port or free_port()
        self.http_port = http_port or free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/%2F"
        self.config_path = folder / config_name
        self.control_socket = folder / "control.sock"
        self.log_path = folder / "log"
        self._may_exit = False
        command: list[str | Path] = [BINARY, "--control-socket", self.control_socket, *flags]
        if default_flags:
            command += ["-l", "127.0.0.1", "-p", str(self.port), "-b", str(self.http_port)]
        if workers:
            command += ["--workers", str(workers)]
        if config:
            self.config_path.write_text(config)
            command += ["-c", self.config_path]
        if upstream:
            command.append(upstream)
        if descriptors:
            command = ["prlimit", f"--nofile={descriptors}:{descriptors}", *command]
        self._cap = Cap(memory_cap) if memory_cap else None
        if self._cap:
            command = self._cap.around(command)
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                command, env=environment(env), cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.pid = self.process.pid
        if wait:
            try:
                self.wait_ready()
            except BaseException:
                self.kill()
                raise

    def wait_ready(self, timeout: float = 6 * PATIENCE) -> None:
        def ready() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"amqplug ended with status {self.process.returncode}:\n{self.log}")
            with contextlib.suppress(OSError):
                return self.http("/healthz")[0] == 200 and is_listening(self.port)
            return False

        eventually(ready, "amqplug to listen", timeout)

    def connect(self, **options: Any) -> Client:
        return Client(self.port, **options)

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern: str, timeout: float = PATIENCE) -> str:
        """Waits for a line in which the regular expression is found, and returns it."""
        lines = eventually(lambda: list(filter(re.compile(pattern).search, self.log.splitlines())), pattern, timeout)
        return lines[0]

    def http(self, path: str) -> tuple[int, str]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=PATIENCE)) as server:
            server.request("GET", path)
            response = server.getresponse()
            return response.status, response.read().decode()

    def metric(self, name: str, /, **labels: str) -> float:
        """The sum of the series with this name and these labels; 0 if there is none yet."""
        samples = _SAMPLE.findall(self.http("/metrics")[1])
        return sum(
            float(value)
            for found, found_labels, value in samples
            if found == name and labels.items() <= dict(_LABEL.findall(found_labels)).items()
        )

    def wait_for_metric(self, name: str, value: float, /, **labels: str) -> None:
        def reached() -> bool:
            assert (found := self.metric(name, **labels)) == value, f"it is {found}"
            return True

        eventually(reached, f"{name} {labels or ''} to be {value}")

    def control(self, *arguments: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
        done = run_amqplug(*arguments, "--control-socket", self.control_socket)
        assert not check or done.returncode == 0, f"amqplug {arguments} failed:\n{done.stderr}"
        return done

    def json(self, *arguments: str) -> Any:
        return json.loads(self.control(*arguments, "--json").stdout)

    def json_lines(self, *arguments: str) -> list[Any]:
        return [json.loads(line) for line in self.control(*arguments, "--json").stdout.splitlines()]

    def reload(self, config: str) -> None:
        """Rewrites the configuration and sends SIGHUP. It does not wait for the effect."""
        self.config_path.write_text(config)
        self.signal(signal.SIGHUP)

    def signal(self, number: int) -> None:
        self._may_exit |= number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL)
        self.process.send_signal(number)

    def wait(self, timeout: float = PATIENCE) -> int:
        self._may_exit = True
        return self.process.wait(timeout)

    def stop(self) -> int:
        """SIGTERM, and the exit status."""
        self.signal(signal.SIGTERM)
        return self.wait()

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.wait()
        if self._cap:
            self._cap.remove()

    def finish(self) -> None:
        """Ends the process, and fails if it had panicked or ended unasked."""
        died = self.process.poll() is not None and not self._may_exit
        self.kill()
        assert not died, f"amqplug ended with status {self.process.returncode}:\n{self.log[-4000:]}"
        # A guest's panic is logged within a line; the host's own starts one.
        assert not re.search(r"^thread '.* panicked at", self.log, re.MULTILINE), self.log[-4000:]

    def memory(self) -> int:
        """Resident bytes, now."""
        return self._status("VmRSS") * 1024

    def peak_memory(self) -> int:
        return self._status("VmHWM") * 1024

    def threads(self) -> int:
        return self._status("Threads")

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.pid}/fd"))

    def cpu_seconds(self) -> float:
        # The clock that clock_getcpuclockid(3) names. /proc counts only in steps of 10 ms.
        return time.clock_gettime(~self.pid << 3 | 2)

    def _status(self, key: str) -> int:
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def refused_with(proxy: Proxy, **login: Any) -> int | None:
    """The code with which a login is refused, or None if it is admitted."""
    try:
        proxy.connect(**login).close()
    except ConnectionClosed as closed:
        return closed.code
    return None

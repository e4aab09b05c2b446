"""The processes that the tour starts and stops: a broker, the proxy, and a relay whose connections can be cut."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

LOOPBACK = "127.0.0.1"
PATIENCE = 180.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class TourError(Exception):
    """Something did not go as the tour says it does."""


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


def wait_for(what: str, done: Callable[[], object], pause: Callable[[float], object] = time.sleep) -> None:
    deadline = time.monotonic() + PATIENCE
    while not done():
        if time.monotonic() > deadline:
            raise TourError(f"gave up waiting for {what}")
        pause(0.05)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts Ctrl-C off. Inside Popen it would leave a process whose id nobody has."""
    caught: list[int] = []
    handlers = {number: signal.signal(number, lambda which, _: caught.append(which)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


class Service:
    """A process that listens on a port. It has a session of its own, so Ctrl-C reaches only the tour."""

    def __init__(self, name: str, command: list[str], port: int, folder: Path, env: dict[str, str]) -> None:
        self.name, self.command, self.port, self.env = name, command, port, env
        self.log = folder / f"{name}.log"
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self.log.open("ab") as log, uninterrupted():
            self.process = subprocess.Popen(
                self.command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        wait_for(f"{self.name} to listen", self.listening)

    def listening(self) -> bool:
        if self.process and self.process.poll() is not None:
            raise TourError(f"{self.name} exited:\n{self.log.read_text(errors='replace')[-2000:]}")
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    def stop(self) -> None:
        if self.process is None:
            return
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.kill()

    def kill(self) -> None:
        if self.process is None:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process = None


def start_broker(server: str, folder: Path, cleanup: contextlib.ExitStack) -> Service:
    """Starts a RabbitMQ that keeps everything in `folder` and shares nothing with another on this machine."""
    port, epmd_port, distribution_port = free_ports(3)
    (folder / "rabbitmq.conf").write_text(f"listeners.tcp.1 = {LOOPBACK}:{port}\n")
    (folder / "plugins").write_text("[].\n")
    env = {
        "PATH": os.environ["PATH"],
        "LANG": "C.UTF-8",
        "HOME": str(folder),
        "ERL_EPMD_ADDRESS": LOOPBACK,
        "ERL_EPMD_PORT": str(epmd_port),
        "RABBITMQ_NODENAME": "quickstart@localhost",
        "RABBITMQ_DIST_PORT": str(distribution_port),
        "RABBITMQ_CONF_ENV_FILE": os.devnull,
        "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
        "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(folder / "data"),
        "RABBITMQ_LOG_BASE": str(folder / "logs"),
        "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1} +sbwt none",
    }
    # Left to itself, RabbitMQ would start Erlang's port mapper as a daemon that outlives it.
    epmd = Service("epmd", ["epmd"], epmd_port, folder, env)
    broker = Service("rabbitmq", [server], port, folder, env)
    cleanup.callback(epmd.kill)
    epmd.start()
    cleanup.callback(broker.kill)
    broker.start()
    cleanup.callback(broker.stop)
    return broker


class Proxy(Service):
    def __init__(self, binary: str, config: Path, upstream: str, folder: Path) -> None:
        port, self.http_port = free_ports(2)
        self.control_socket = folder / "control.sock"
        command = [binary, "-l", LOOPBACK, "-p", str(port), "-b", str(self.http_port), "-c", str(config)]
        command += ["--control-socket", str(self.control_socket), "--workers", "1", upstream]
        super().__init__("amqplug", command, port, folder, dict(os.environ))
        self.shown = 0

    def metric(self, name: str) -> int:
        """The sum of a metric over its labels."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{LOOPBACK}:{self.http_port}/metrics", timeout=PATIENCE) as response:
            lines = response.read().decode().splitlines()
        return round(sum(float(line.split()[-1]) for line in lines if line.startswith((name + " ", name + "{"))))

    def new_log_lines(self) -> list[str]:
        lines = self.log.read_text(errors="replace").splitlines()[self.shown :]
        self.shown += len(lines)
        return lines


class Relay:
    """Stands between the proxy and a broker that is not ours to restart."""

    def __init__(self, host: str, port: int) -> None:
        self.target = (host, port)
        self.listener = socket.create_server((LOOPBACK, 0))
        self.port: int = self.listener.getsockname()[1]
        self.accepted: list[socket.socket] = []
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        while True:
            near, _ = self.listener.accept()
            self.accepted.append(near)
            threading.Thread(target=self.copy, args=(near,), daemon=True).start()

    def copy(self, near: socket.socket) -> None:
        with contextlib.suppress(OSError), near, socket.create_connection(self.target) as far:
            while True:
                for source in select.select([near, far], [], [])[0]:
                    data = source.recv(65536)
                    if not data:
                        return
                    (far if source is near else near).sendall(data)

    def cut(self) -> None:
        for near in self.accepted[:]:
            with contextlib.suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)

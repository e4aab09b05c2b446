"""A throwaway RabbitMQ node on loopback. All its state is in one folder, so another process can take it over."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .client import ChannelClosed, Client, ConnectionClosed, Disconnected
from .codec import Method
from .support import CACHE, eventually, free_port, is_listening, unique

# Each version's prefix for Erlang's programs, and its folder of RabbitMQ scripts.
VERSIONS = {
    "3.10": (Path("/usr"), Path("/usr/lib/rabbitmq/bin")),
    "4.2": (CACHE / "rabbitmq4", CACHE / "rabbitmq4/lib/rabbitmq/sbin"),
}
START_TIMEOUT = 240
NO_BUSY_WAIT = "+sbwt none +sbwtdcpu none +sbwtdio none"


def erlang_binary(text: str) -> str:
    return f"<<{','.join(map(str, text.encode()))}>>"


class Broker:
    def __init__(self, version: str, folder: Path, config: str = "", cluster_with: "Broker | None" = None) -> None:
        """Describes a node, or finds the one that `folder` holds. `config` is added to its rabbitmq.conf.

        Nodes made with `cluster_with` share that node's cookie and port mapper, so that they can `join` it.
        """
        self.version = version
        self.folder = folder
        self.config = config
        # RabbitMQ plugins to enable at the next start.
        self.plugins: list[str] = []
        self._prefix, self._scripts = VERSIONS[version]
        self._children: list[subprocess.Popen[bytes]] = []
        identity = folder / "node.json"
        if not identity.exists():
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            fresh = {"version": version, "port": free_port(), "dist_port": free_port()}
            fresh["epmd_port"] = cluster_with.epmd_port if cluster_with else free_port()
            fresh["cookie"] = cluster_with.cookie if cluster_with else unique("cookie")
            identity.write_text(json.dumps(fresh))
        saved = json.loads(identity.read_text())
        self.port: int = saved["port"]
        self.dist_port: int = saved["dist_port"]
        self.epmd_port: int = saved["epmd_port"]
        self.cookie: str = saved["cookie"]
        self.node = f"rabbit{self.port}@localhost"
        self.url = f"amqp://127.0.0.1:{self.port}"

    @property
    def pid(self) -> int | None:
        return self._live_pid("node.pid")

    def start(self, wait: bool = True) -> "Broker":
        """Starts the node unless it runs. Its data outlives `stop` and `kill`."""
        if not self.pid:
            if not (self._scripts / "rabbitmq-server").exists():
                raise RuntimeError(f"RabbitMQ {self.version} is not installed: run tests/setup")
            self._write_files()
            if not is_listening(self.epmd_port):
                self._spawn("epmd.pid", [str(self._prefix / "bin/epmd"), "-port", str(self.epmd_port)])
                eventually(lambda: is_listening(self.epmd_port), "epmd")
            self._spawn("node.pid", [str(self._scripts / "rabbitmq-server")])
        if wait:
            self.wait_ready()
        return self

    def wait_ready(self) -> None:
        def ready() -> bool:
            if not self.pid:
                raise RuntimeError(f"RabbitMQ ended:\n{(self.folder / 'output').read_text()[-3000:]}")
            with contextlib.suppress(OSError, ConnectionClosed, Disconnected):
                self.connect().close()
                return True
            return False

        eventually(ready, f"RabbitMQ {self.version} to start", START_TIMEOUT)

    def stop(self) -> None:
        """An orderly shutdown, by SIGTERM."""
        self._end("node.pid", signal.SIGTERM)

    def kill(self) -> None:
        self._end("node.pid", signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    def stop_app(self) -> None:
        """What clients see of a shutdown, for a fraction of the cost of starting Erlang again."""
        self.eval("ok = rabbit:stop()")

    def start_app(self) -> None:
        self.eval("ok = rabbit:start()")
        self.wait_ready()

    def join(self, other: "Broker") -> None:
        self.ctl("stop_app")
        self.ctl("join_cluster", other.node)
        self.ctl("start_app")

    def repair(self) -> None:
        """Brings the node back to serving, whatever a test did to it."""
        if self.pid and not is_listening(self.port):
            self.start_app()
        self.start()

    def destroy(self) -> None:
        self.kill()
        self._end("epmd.pid", signal.SIGKILL)
        shutil.rmtree(self.folder, ignore_errors=True)

    def ctl(self, *arguments: str, tool: str = "rabbitmqctl") -> str:
        """Costs about a second of CPU. Prefer `eval` and the methods built on it."""
        return self._run([str(self._scripts / tool), "-q", *arguments])

    def eval(self, expression: str) -> str:
        """Evaluates Erlang on the node, in milliseconds, and returns the printed result."""
        program = next(self._prefix.glob("lib/erlang/erts-*/bin/erl_call"))
        caller = ["-h", unique("caller"), "-c", self.cookie]
        output = self._run([str(program), "-address", f"127.0.0.1:{self.dist_port}", *caller, "-e"], expression + ".\n")
        if not output.startswith("{ok, "):
            raise RuntimeError(f"{expression} gave {output}")
        return output.strip().removeprefix("{ok, ").removesuffix("}")

    def add_user(self, name: str, password: str, vhost: str = "/") -> None:
        self._users("add_user", name, password)
        self.permit(name, vhost)

    def permit(self, user: str, vhost: str = "/", pattern: str = ".*") -> None:
        self._users("set_permissions", user, vhost, pattern, pattern, pattern)

    def change_password(self, name: str, password: str) -> None:
        self._users("change_password", name, password)

    def delete_user(self, name: str) -> None:
        self._users("delete_user", name)

    def add_vhost(self, name: str) -> None:
        self.eval(f'ok = rabbit_vhost:add({erlang_binary(name)}, <<"tests">>)')
        self.permit("guest", name)

    def delete_vhost(self, name: str) -> None:
        self.eval(f'rabbit_vhost:delete({erlang_binary(name)}, <<"tests">>)')

    def limit_connections(self, vhost: str, most: int) -> None:
        limit = f'[{{<<"max-connections">>, {most}}}]'
        self.eval(f'ok = rabbit_vhost_limit:set({erlang_binary(vhost)}, {limit}, <<"tests">>)')

    def revoke(self, user: str, vhost: str) -> None:
        self._users("clear_permissions", user, vhost)

    def close_connections(self, user: str | None = None, reason: str = "closed by the test") -> None:
        """As an operator would: connection.close 320. On the shared broker, name a user of your own."""
        chosen = f"rabbit_reader:info(P, [user]) == [{{user, {erlang_binary(user)}}}]" if user else "true"
        close = f"catch rabbit_networking:close_connection(P, binary_to_list({erlang_binary(reason)}))"
        self.eval(f"[{close} || P <- rabbit_networking:local_connections(), (catch {chosen}) == true], ok")

    @contextlib.contextmanager
    def memory_alarm(self) -> Iterator[None]:
        def set_watermark(fraction: float, alarmed: bool) -> None:
            self.eval(f"vm_memory_monitor:set_vm_memory_high_watermark({fraction:.7f})")
            eventually(lambda: ("memory" in self.eval("rabbit_alarm:get_alarms()")) == alarmed, "the alarm to change")

        set_watermark(0.0000001, True)
        try:
            yield
        finally:
            set_watermark(0.6, False)

    @contextlib.contextmanager
    def paused(self, quorum_queue: str) -> Iterator[None]:
        """The queue's process stands still, as while it has no leader. Its name is in the default vhost."""
        process = f"'%2F_{quorum_queue}'"
        self.eval(f"ok = sys:suspend({process})")
        try:
            yield
        finally:
            self.eval(f"ok = sys:resume({process})")

    def begin_deletion(self, quorum_queue: str) -> None:
        """Its consumers are cancelled and its process ends, but a declare finds it until queue.delete does the rest."""
        self.eval(f"{{ok, _}} = ra:delete_cluster([{{'%2F_{quorum_queue}', node()}}])")

    def connect(self, **options: Any) -> Client:
        return Client(self.port, **options)

    def inspect(self, queue: str, **login: Any) -> Method | ChannelClosed:
        with self.connect(**login) as client:
            try:
                return client.channel().call("queue.declare", queue=queue, passive=True)
            except ChannelClosed as refusal:
                return refusal

    def exists(self, queue: str, **login: Any) -> bool:
        found = self.inspect(queue, **login)
        return isinstance(found, Method) or found.code != 404

    def count(self, queue: str, **login: Any) -> int:
        """Messages that are ready."""
        return int(self._declared(queue, login).message_count)

    def consumers(self, queue: str, **login: Any) -> int:
        return int(self._declared(queue, login).consumer_count)

    def fill(self, queue: str, bodies: list[bytes], **properties: Any) -> None:
        with self.connect() as client:
            channel = client.channel(confirm=True)
            channel.publish_all(queue, bodies, **properties)
            assert all(channel.confirms().values())

    def take(self, queue: str, count: int, **login: Any) -> list[Method]:
        """Waits for that many messages and removes them."""
        with self.connect(**login) as client:
            channel = client.channel()
            channel.consume(queue, prefetch=count if count < 65536 else 0)
            taken = channel.deliveries(count)
            channel.ack(taken[-1], multiple=True)
            return taken

    def log(self) -> str:
        return "".join(path.read_text(errors="replace") for path in sorted(self.folder.glob("log/*.log")))

    def _declared(self, queue: str, login: dict[str, Any]) -> Method:
        found = self.inspect(queue, **login)
        if isinstance(found, ChannelClosed):
            raise found
        return found

    def _users(self, function: str, *arguments: str) -> None:
        self.eval(
            f'ok = rabbit_auth_backend_internal:{function}({",".join(map(erlang_binary, arguments))}, <<"tests">>)'
        )

    def _write_files(self) -> None:
        (self.folder / "rabbitmq.conf").write_text(f"listeners.tcp.1 = 127.0.0.1:{self.port}\n{self.config}\n")
        (self.folder / "enabled_plugins").write_text(f"[{','.join(self.plugins)}].\n")
        (self.folder / "env.conf").touch()
        cookie = self.folder / ".erlang.cookie"
        cookie.touch(mode=0o600)
        cookie.write_text(self.cookie)

    def _environment(self) -> dict[str, str]:
        loopback = "-kernel inet_dist_use_interface {127,0,0,1}"
        return {
            "PATH": f"{self._prefix}/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "HOME": str(self.folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self.epmd_port),
            "ERL_CRASH_DUMP_SECONDS": "0",
            # Makes the start script exec Erlang, so that the process we start is the node.
            "RUNNING_UNDER_SYSTEMD": "true",
            "RABBITMQ_NODENAME": self.node,
            "RABBITMQ_DIST_PORT": str(self.dist_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "log"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{NO_BUSY_WAIT} {loopback} -start_epmd false",
            "RABBITMQ_CTL_ERL_ARGS": f"{NO_BUSY_WAIT} {loopback} -start_epmd false",
        }

    def _run(self, command: list[str], stdin: str = "") -> str:
        done = subprocess.run(
            command, input=stdin, env=self._environment(), capture_output=True, text=True, timeout=START_TIMEOUT
        )
        if done.returncode:
            raise RuntimeError(f"{command[0]} {stdin} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def _spawn(self, pid_file: str, command: list[str]) -> None:
        with (self.folder / "output").open("ab") as output:
            child = subprocess.Popen(
                command,
                env=self._environment(),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._children.append(child)
        (self.folder / pid_file).write_text(f"{child.pid} {_start_time(child.pid)}")

    def _live_pid(self, pid_file: str) -> int | None:
        for child in self._children:
            child.poll()
        try:
            pid, started = (self.folder / pid_file).read_text().split()
        except FileNotFoundError:
            return None
        return int(pid) if _start_time(int(pid)) == started else None

    def _end(self, pid_file: str, how: signal.Signals) -> None:
        if pid := self._live_pid(pid_file):
            os.kill(pid, how)
            eventually(lambda: not self._live_pid(pid_file), "the process to end", START_TIMEOUT)


def _start_time(pid: int) -> str | None:
    """Tells a process from a later one with the same id. None once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    threads = int(fields[17])
    return None if fields[0] == "Z" and threads <= 1 else fields[19]

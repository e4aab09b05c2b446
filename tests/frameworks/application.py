"""One row's publisher and workers, as processes."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness import CACHE, PATIENCE, eventually

from .desk import PUBLISHER, Desk
from .rows import JARS, PROGRAMS, Command, Row

RESTART_PAUSE = 1.0


def compile_java(classes: Path) -> None:
    subprocess.run(["javac", "-cp", JARS, "-d", classes, PROGRAMS / "WithJavaClient.java"], check=True)


class Application:
    def __init__(self, row: Row, url: str, desk: Desk, folder: Path, classes: Path) -> None:
        self._row = row
        self._desk = desk
        self._folder = folder
        self._environment = os.environ | {
            "BROKER_URL": url,
            "DESK_PORT": str(desk.port),
            "PREFETCH": str(row.prefetch),
            "dramatiq_queue_prefetch": str(row.prefetch),
            "C_FORCE_ROOT": "1",
            "CLASSPATH": f"{JARS}:{classes}",
            "NODE_PATH": str(CACHE / "node/node_modules"),
        }
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._spawning = threading.Lock()
        self._stopped = False

    def start(self, workers: int) -> None:
        self._start(PUBLISHER, self._row.publisher, self._row.restarts_publisher)
        for number in range(1, workers + 1):
            self._start(f"worker{number}", self._row.worker, self._row.restarts_workers)

    def stop(self) -> None:
        with self._spawning:
            self._stopped = True
        # They have no process group of their own, so that a signal which ends the test run reaches them too.
        for pid in [member for head in self._pids() for member in _family(head)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def settle(self, others: Iterable[int]) -> None:
        """Waits until its processes, and those others, have dealt with what they were sent.

        Not every library says when it has noticed a loss, and on a busy machine no fixed time is enough. But a thread
        with work to do is never seen asleep, and each round lets that work be handed on once.
        """
        for _ in range(8):
            time.sleep(0.15)
            for thread in [
                thread for pid in (*others, *self._pids()) for one in _family(pid) for thread in _threads(one)
            ]:
                _wait_until_asleep(thread)

    def _pids(self) -> list[int]:
        return [process.pid for process in list(self._processes.values()) if process.returncode is None]

    def _start(self, name: str, command: Command, restarts: bool) -> None:
        threading.Thread(target=self._supervise, args=(name, command, restarts), daemon=True).start()

    def _supervise(self, name: str, command: Command, restarts: bool) -> None:
        while process := self._spawn(name, command):
            if process.wait() and not self._stopped:
                self._desk.ended(name)
                time.sleep(RESTART_PAUSE)
            if not restarts:
                return

    def _spawn(self, name: str, command: Command) -> subprocess.Popen[bytes] | None:
        with self._spawning:
            if self._stopped:
                return None
            with (self._folder / f"{name}.log").open("ab") as log:
                self._processes[name] = subprocess.Popen(
                    [word.format(name=name) for word in command],
                    cwd=PROGRAMS,
                    env=self._environment | {"NAME": name},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            return self._processes[name]


def _threads(pid: int) -> list[Path]:
    try:
        return list(Path(f"/proc/{pid}/task").iterdir())
    except OSError:
        return []


def _family(pid: int) -> Iterator[int]:
    """The process and its descendants."""
    yield pid
    for thread in _threads(pid):
        with contextlib.suppress(OSError):
            for child in (thread / "children").read_text().split():
                yield from _family(int(child))


def _wait_until_asleep(thread: Path) -> None:
    def asleep() -> bool:
        try:
            return (thread / "stat").read_text().rpartition(")")[2].split()[0] not in "RD"
        except OSError:
            return True

    eventually(asleep, f"{thread} to rest", 2 * PATIENCE)

"""Where an application's programs get their orders and report, so that the driver decides when each step happens.

A program connects, sends the line "NAME WORD ...", and waits until the desk hangs up.

  next          The publisher wants a job. The answer, once there is one, is "NUMBER DELAY"
  sent, failed  How that send ended. A failed job is given out again, as an application that needs it run would do
  start NUMBER  A worker begins a job. The answer waits while the gate is shut
  done NUMBER   It has finished the job, and acks next
  error TEXT    The library raised an error to a worker
"""

import contextlib
import socket
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass

PUBLISHER = "publisher"
RETRY_PAUSE = 0.5


@dataclass(frozen=True)
class Job:
    number: int
    delay: int


class Desk:
    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.sent: set[int] = set()
        self.failed: set[int] = set()
        self.starts: Counter[int] = Counter()
        self.done: set[int] = set()
        # Workers that were shown an error. How many says only how long the outage was, or which job ended first.
        self.troubled: set[str] = set()
        # Workers that have begun a job since the gate was last shut.
        self.at_gate: set[str] = set()
        self.journal: list[str] = []
        self.last_progress = self._began = time.monotonic()
        self._unsent: deque[Job] = deque()
        self._sending = False
        self._gate_open = self._retries = True
        self._closed = False
        self._changed = threading.Condition()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def all_sent(self) -> bool:
        return not self._unsent

    @property
    def publisher_rests(self) -> bool:
        """It has nothing to send, or has failed and may not try again yet."""
        with self._changed:
            return not self._sending and not self._may_send()

    def order(self, count: int, delay: int = 0) -> None:
        with self._changed:
            for _ in range(count):
                self.jobs.append(Job(len(self.jobs) + 1, delay))
                self._unsent.append(self.jobs[-1])
            self._changed.notify_all()

    def set_gate(self, *, is_open: bool) -> None:
        with self._changed:
            self.note(f"the gate {'opens' if is_open else 'shuts'}")
            self._gate_open = is_open
            if not is_open:
                self.at_gate = set()
            self._changed.notify_all()

    def set_retries(self, *, allowed: bool) -> None:
        with self._changed:
            self._retries = allowed
            self._changed.notify_all()

    def ended(self, name: str) -> None:
        """A process that ends on an error has shown one."""
        self._answer(name, "failed" if name == PUBLISHER else "error", "the process ended")

    def note(self, text: str) -> None:
        self.journal.append(f"{time.monotonic() - self._began:6.2f} {text}")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _may_send(self) -> bool:
        return bool(self._unsent) and (self._retries or self._unsent[0].number not in self.failed)

    def _serve(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._talk, args=(self._listener.accept()[0],), daemon=True).start()

    def _talk(self, program: socket.socket) -> None:
        with program, contextlib.suppress(OSError), program.makefile(errors="replace") as lines:
            if line := lines.readline().strip():
                program.sendall(self._answer(*line.split(maxsplit=2)).encode())

    def _answer(self, name: str, word: str, rest: str = "") -> str:
        with self._changed:
            if word == "next":
                return self._next_job()
            self.note(f"{name} {word} {rest}")
            if word in ("sent", "start", "done"):
                self.last_progress = time.monotonic()
            match word:
                case "sent":
                    self._sending = False
                    self.sent.add(self._unsent.popleft().number)
                case "failed" if self._sending:
                    self._sending = False
                    self.failed.add(self._unsent[0].number)
                case "start":
                    self.starts[int(rest)] += 1
                    self.at_gate.add(name)
                    self._changed.wait_for(lambda: self._gate_open or self._closed)
                case "done":
                    self.done.add(int(rest))
                case "error":
                    self.troubled.add(name)
            return ""

    def _next_job(self) -> str:
        if self._unsent and self._unsent[0].number in self.failed:
            self._changed.wait(RETRY_PAUSE)
        self._changed.wait_for(lambda: self._may_send() or self._closed)
        if self._closed:
            return ""
        self._sending = True
        job = self._unsent[0]
        self.note(f"{PUBLISHER} sends {job.number}")
        return f"{job.number} {job.delay}"

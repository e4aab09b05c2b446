"""examples/quickstart/run, with the binary under test."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import BINARY, ROOT, eventually, free_port, unique

SHOWN = [
    "A worker received 100 messages",
    "amqplug_plugin_close_dedup_suppressed_total 1",
    "amqplug_plugin_consumer_reaper_reaped_total 1",
    "received 'after the outage'",
    "try 3 of 'poison' failed",
    "parked jobs now has 'poison'",
    "The tour is over",
]
TIMEOUT = 500


class Quickstart:
    def __init__(self, folder, *arguments):
        # Whatever the tour starts has this folder in its environment, as TMPDIR or below it as HOME.
        self.scratch = folder / "tmp"
        self.scratch.mkdir()
        self.output_path = folder / "output"
        with self.output_path.open("w") as output:
            self.process = subprocess.Popen(
                [ROOT / "examples/quickstart/run", *arguments],
                env=os.environ | {"AMQPLUG_BINARY": str(BINARY), "TMPDIR": str(self.scratch)},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.output_path.read_text()

    def processes(self):
        found = subprocess.run(
            ["grep", "-lsF", self.scratch, *Path("/proc").glob("[0-9]*/environ")], capture_output=True
        )
        return found.stdout.split()

    def interrupt_at(self, text):
        eventually(lambda: text in self.output or self.process.poll() is not None, text, TIMEOUT)
        assert self.process.poll() is None, self.output
        eventually(lambda: len(self.processes()) >= 2)
        os.killpg(self.process.pid, signal.SIGINT)

    def ends_cleanly(self, status):
        assert self.process.wait(TIMEOUT) == status, self.output
        assert "Traceback" not in self.output
        eventually(lambda: not self.processes(), "all that it started to end")
        assert not list(self.scratch.iterdir())


@pytest.fixture
def quickstart(tmp_path_factory):
    started = []

    def start(*arguments):
        started.append(Quickstart(tmp_path_factory.mktemp("tour"), *arguments))
        return started[-1]

    yield start
    for tour in started:
        tour.process.terminate()
        tour.process.wait(TIMEOUT)


def test_the_tour_with_its_own_broker_until_ctrl_c(quickstart):
    tour = quickstart("--keep")
    tour.interrupt_at("Ctrl-C stops everything")
    tour.ends_cleanly(130)
    shown = [*SHOWN, "Starting RabbitMQ again", "amqplug_plugin_delay_delivered_total 2"]
    assert [text for text in shown if text not in tour.output] == [], tour.output


def test_ctrl_c_while_the_broker_starts(quickstart):
    tour = quickstart()
    tour.interrupt_at("Starting a throwaway RabbitMQ")
    tour.ends_cleanly(130)


def test_a_given_broker_is_left_running(quickstart, node, user):
    witness = node.connect().channel()
    tour = quickstart(f"amqp://{user['user']}:{user['password']}@127.0.0.1:{node.port}")
    tour.ends_cleanly(0)
    assert [text for text in SHOWN if text not in tour.output] == [], tour.output
    assert user["password"] not in tour.output
    witness.declare(unique("queue"), exclusive=True)


@pytest.mark.parametrize("mistake", ["password", "port", "scheme"])
def test_a_bad_url_gets_one_clear_message(quickstart, node, mistake):
    url, named = {
        "password": (f"amqp://guest:wrong@127.0.0.1:{node.port}", "ACCESS_REFUSED"),
        "port": (f"amqp://127.0.0.1:{free_port()}", "cannot reach"),
        "scheme": (f"http://127.0.0.1:{node.port}", "amqp://"),
    }[mistake]
    tour = quickstart(url)
    tour.ends_cleanly(1)
    assert named in tour.output.splitlines()[-1]

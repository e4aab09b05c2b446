"""lapin, unmodified, over each of RabbitMQ's extensions. The scenarios are in tests/lapin."""

import subprocess

import pytest

from harness import PATIENCE, ROOT, unique

CRATE = ROOT / "tests/lapin"


@pytest.fixture(scope="module")
def program():
    subprocess.run(["cargo", "build", "--quiet", "--locked", "--target-dir", "target"], cwd=CRATE, check=True)
    return CRATE / "target/debug/lapin-scenarios"


@pytest.mark.parametrize(
    "scenario",
    ["round-trip", "confirms", "nack", "transactions", "exchange-bindings", "consumer-cancel", "direct-reply-to"],
)
def test_scenario(program, proxy, bystander, scenario):
    done = subprocess.run([program, proxy.url, scenario, unique()], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr
    bystander.check()


def test_blocked_and_unblocked(program, own_broker, proxy):
    command = ["timeout", str(2 * PATIENCE), program, proxy.url, "blocked", unique()]
    with own_broker.memory_alarm():
        running = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        first_line = running.stdout.readline()
    assert (first_line, running.communicate()[0], running.returncode) == ("blocked\n", "passed\n", 0)

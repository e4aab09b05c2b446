"""The benchmark still runs. Its figures are not looked at."""

import os
import subprocess

from harness import BINARY, ROOT


def bench(broker, *arguments):
    command = [ROOT / "tests/bench/run", "--smoke", "--amqplug", BINARY, "--rabbitmq-port", str(broker.port)]
    return subprocess.run([*command, *arguments], capture_output=True, text=True)


def test_every_table_is_measured(broker):
    done = bench(broker)
    assert done.returncode == 0, done.stderr
    page = (ROOT / "docs/performance.md").read_text()
    documented = [line.split()[2] for line in page.splitlines() if line.startswith("<!-- bench ")]
    printed = [line.removeprefix("## ") for line in done.stdout.splitlines() if line.startswith("## ")]
    assert sorted(printed) == sorted(documented)


def test_another_proxy_gets_a_column(broker, tmp_path):
    os.symlink(BINARY, other := tmp_path / "rival")
    done = bench(broker, "--other", other, "rabbitmq/deliver")
    assert done.returncode == 0, done.stderr
    assert "| Direct | HAProxy | amqplug | rival |" in done.stdout


def test_the_benchmarks_own_tests():
    subprocess.run(["cargo", "test", "--quiet", "--release", "--locked"], cwd=ROOT / "tests/bench", check=True)

"""A Celery worker, its caller and its monitor, all through the proxy."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import PATIENCE, eventually, unique

PROGRAMS = Path(__file__).with_name("programs")
CELERY = [sys.executable, "-m", "celery", "-A", "celery_app"]


@pytest.fixture
def environment(proxy, node):
    """Celery's queue names are fixed, so it gets a vhost to itself."""
    vhost = unique("celery")
    node.add_vhost(vhost)
    yield os.environ | {"BROKER_URL": f"amqp://guest:guest@127.0.0.1:{proxy.port}/{vhost}", "C_FORCE_ROOT": "1"}
    node.delete_vhost(vhost)


@pytest.fixture
def worker_log(environment, tmp_path):
    log = tmp_path / "worker.log"
    command = [*CELERY, "worker", "--hostname=worker@test", "--concurrency=1", "--loglevel=info"]
    with log.open("w") as output:
        worker = subprocess.Popen(command, cwd=PROGRAMS, env=environment, stdout=output, stderr=output)
    try:
        eventually(lambda: " ready." in log.read_text() or worker.poll() is not None, "the worker", 4 * PATIENCE)
        assert worker.poll() is None, log.read_text()
        yield log
    finally:
        worker.terminate()
        try:
            worker.wait(PATIENCE)
        finally:
            worker.kill()


def run(environment, *command):
    done = subprocess.run(command, cwd=PROGRAMS, env=environment, capture_output=True, text=True, timeout=4 * PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def test_results_events_and_ping_with_a_short_heartbeat(proxy, environment, worker_log):
    report = run(environment, sys.executable, "celery_app.py")
    assert report["results"] == [0, 2, 4, 6, 8, 42]
    assert sorted(map(int, report["events"])) == report["results"]

    ping = [*CELERY, "inspect", "ping", "--json", "--destination=worker@test", f"--timeout={PATIENCE}"]
    assert run(environment, *ping) == {"worker@test": {"ok": "pong"}}
    assert proxy.metric("amqplug_links_lost_total") == 0
    assert "Traceback" not in worker_log.read_text()

"""A cutover under Celery, whose results come back on another connection than the one that asked."""

import os
import subprocess
import sys

import pytest

from harness import PATIENCE, eventually

TASKS = """
import os, time
from celery import Celery

app = Celery("tasks", broker=os.environ["URL"], backend="rpc://")

@app.task
def echo(number):
    time.sleep(0.02)
    return number
"""
CALLER = """
import itertools, os, sys, time
from tasks import echo

unread = []
for number in itertools.count():
    if sys.argv[1] == "at once":
        assert echo.delay(number).get(timeout=30) == number
    else:
        unread.append(echo.apply_async([number], countdown=1 if number % 10 == 0 else 0))
    open("began", "w").close()
    time.sleep(0.1)
    if os.path.exists("stop"):
        break
assert [it.get(timeout=30) for it in unread] == list(range(len(unread)))
"""


@pytest.mark.parametrize("reads", ["at once", "at the end"])
def test_every_result_arrives_there_and_back(pair, tmp_path, reads):
    (tmp_path / "tasks.py").write_text(TASKS)
    url = f"amqp://guest:guest@127.0.0.1:{pair.proxy.port}/{pair.vhost}"
    place = {"cwd": tmp_path, "env": {**os.environ, "URL": url, "C_FORCE_ROOT": "1"}}
    processes = [subprocess.Popen([sys.executable, "-m", "celery", "-A", "tasks", "worker", "-P", "solo"], **place)]
    try:
        eventually(lambda: any(it["queue"] == "celery" for it in pair.proxy.json("consumers")), timeout=2 * PATIENCE)
        processes.append(caller := subprocess.Popen([sys.executable, "-c", CALLER, reads], **place))
        eventually((tmp_path / "began").exists)
        assert pair.cutover()["together"] and pair.consumers(pair.green, "celery") == 1
        assert "is on default" in pair.run("--undo").stdout
        (tmp_path / "stop").touch()
        assert caller.wait(2 * PATIENCE) == 0 and pair.closes() == ""
    finally:
        for process in processes:
            process.kill()
            process.wait()

import json
import re
import tomllib

import pytest

from harness import PATIENCE, eventually, run_amqplug

pytestmark = pytest.mark.both_brokers

# Processes of a web tier, which all stay connected.
SENDERS = """
import os, signal
from tasks import add

for number in range(20):
    if os.fork() == 0:
        add.delay(100, number)
        break
signal.pause()
"""
# Nobody can wait for hours, so the page's settings are played to the plugin.
STALLS = """
[[case]]
tick.consumers = [{ tag = "countdown", queue = "celery", unacked = 1, stalled_for = "119m" }]
expect.actions = []

[[case]]
tick.consumers = [{ tag = "hung", queue = "celery", unacked = 1, stalled_for = "121m" }]
expect.actions = [{ action = "close-channel" }]
"""


def test_tasks_run_and_their_senders_share_links(follow, relay, shop):
    reader = follow("celery")
    reader.use_broker(relay.port)
    reader.use_login(**shop)
    reader.env["C_FORCE_ROOT"] = "1"
    proxy = reader.start_proxy()
    reader.save("tasks.py", "python")
    _, log = reader.begin("tasks worker")

    def wait_for_results(*expected):
        def logged():
            text = log.read_text()
            assert set(expected) <= set(map(int, re.findall(r"succeeded in \S+: (\d+)", text))), text
            return True

        eventually(logged, "the worker's results", 4 * PATIENCE)

    reader.run("tasks call")
    wait_for_results(5)
    eventually(lambda: reader.check_shown(reader.run("amqplug consumers")) is None, "the page's table")

    reader.spawn("python", "-c", SENDERS)
    wait_for_results(*range(100, 120))
    senders = [link for link in relay.open_links if link.sent("basic.publish", routing_key="celery")]
    assert proxy.metric("amqplug_clients") > 20
    assert len([link for link in proxy.json("links") if link["channels"]]) <= proxy.json("status")["workers"] + 4
    assert senders and all(link.sent("confirm.select") for link in senders)

    # A worker that holds a task is disconnected at a loss, comes back by itself, and gets the task again.
    def held():
        return sum(consumer["unacked"] for consumer in proxy.json("consumers") if consumer["queue"] == "celery")

    eventually(lambda: held() == 0)
    reader.execute("python", "-c", "from tasks import add; add.apply_async([1, 1], countdown=3600)")
    eventually(lambda: held() == 1, "the worker to hold the countdown")
    relay.cut()
    eventually(lambda: "Connection to broker lost" in log.read_text(), "the worker to be disconnected")
    reader.execute("python", "-c", "from tasks import add; add.delay(3, 4)")
    wait_for_results(7)
    eventually(lambda: held() == 1, "the worker to hold the countdown again")

    (table,) = tomllib.loads(reader.block("toml"))["plugin"]
    cases = reader.folder / "cases.toml"
    cases.write_text(STALLS)
    played = run_amqplug("plugin", "test", table["name"], cases, "--config", json.dumps(table["config"]))
    assert played.returncode == 0, played.stdout + played.stderr

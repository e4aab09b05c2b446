"""Real client libraries, unmodified, each playing the same round. The programs report what they received.

The round: ten plain and ten confirmed publishes, a large one and an unroutable one; a consumer with a prefetch;
a fanout to two server-named queues; and RPC by a reply queue and by direct reply-to.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness import CACHE, PATIENCE, eventually

PROGRAMS = Path(__file__).with_name("programs")
JARS = ":".join(f"/usr/share/java/{name}.jar" for name in ("amqp-client", "slf4j-api", "slf4j-nop"))
LIBRARIES = {
    "pika": [sys.executable, "with_pika.py"],
    "aio-pika": [sys.executable, "with_aio_pika.py"],
    "amqplib": ["node", "with_amqplib.js"],
    "php-amqplib": ["php", "with_php_amqplib.php"],
    "java": ["java", "-XX:TieredStopAtLevel=1", "-cp", JARS, "WithJavaClient.java"],
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_publish_confirm_consume_pubsub_and_rpc(proxy, relay, node, queue, library):
    done = subprocess.run(
        [*LIBRARIES[library], proxy.url, queue],
        cwd=PROGRAMS,
        env=os.environ | {"NODE_PATH": str(CACHE / "node/node_modules")},
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
    report = json.loads(done.stdout)

    consumed = report.pop("consumed")
    assert len(consumed) == 21 and "x" * 300_000 in consumed
    for kind in ("plain", "confirmed"):
        # Each of PHP's publishes has a connection of its own, and AMQP keeps no order between those.
        order = sorted if library == "php-amqplib" else list
        assert order(body for body in consumed if body.startswith(kind)) == [f"{kind} {n}" for n in range(10)]
    assert report == {"returned": 1, "fanout": [["news 0", "news 1", "news 2"]] * 2, "rpc": ["QUEUE", "DIRECT"]}

    eventually(lambda: node.consumers(queue) == 0 and not node.exists(f"{queue}.rpc"))
    assert node.count(queue) == 0, "an ack was lost"
    assert proxy.metric("amqplug_links_lost_total") == 0 and not relay.received("connection.close")
    if library == "php-amqplib":
        assert proxy.metric("amqplug_clients_accepted_total") == 24
        assert len(relay.links) < 12, "the short-lived publishers did not share links"

"""mirror, tenant and encrypt, built from source: their work, and nothing lost through a swap and a lost link."""

import concurrent.futures
import contextlib
import functools
import os
import subprocess
import threading

import amqp
import pika
import pytest

from harness import MIB, PATIENCE, ROOT, eventually
from harness.proxy import refused_with
from harness.puppet import table

pytestmark = pytest.mark.timeout(1200)

KEYS = {"KEY_A": "0a" * 32, "KEY_B": "0b" * 32}
OPTIONS = {
    "mirror": {"grant": "broker"},
    "tenant": {"grant": "names"},
    "encrypt": {"secrets": {"keys": {"a": {"env": "KEY_A"}}}},
}


@pytest.fixture(scope="module")
def built(build_env):
    @functools.cache
    def build(name):
        plugin = ROOT / f"examples/filters/{name}/{name}.wasm"
        plugin.unlink(missing_ok=True)
        subprocess.run([plugin.parent / "build"], env=os.environ | build_env, check=True)
        return plugin

    return build


@pytest.fixture
def start(built, start_proxy):
    def with_example(name, **config):
        proxy = start_proxy(table(config, name, built(name), **OPTIONS[name]), env=KEYS, wait=False)
        proxy.wait_ready(timeout=600)
        return proxy

    return with_example


@pytest.fixture
def direct(node, vhost):
    """A channel to the broker, in a vhost whose queue `audit` gets all that goes to the exchange of that name."""
    channel = node.connect(vhost=vhost).channel(confirm=True)
    channel.call("exchange.declare", exchange="audit", type="fanout", durable=True)
    channel.call("queue.bind", queue=channel.declare("audit", durable=True), exchange="audit")
    return channel


class Pika:
    def __init__(self, port, vhost):
        self.connection = pika.BlockingConnection(pika.ConnectionParameters("127.0.0.1", port, vhost))
        self.channel = self.connection.channel()
        self.channel.confirm_delivery()
        assert self.channel.queue_declare("jobs", durable=True).method.queue == "jobs"

    def publish(self, body):
        self.channel.basic_publish("", "jobs", body, mandatory=True)

    def consume(self, received, is_over):
        self.channel.basic_qos(prefetch_count=20)
        for method, _, body in self.channel.consume("jobs", inactivity_timeout=0.1):
            if method:
                received.append((method.routing_key, body))
                self.channel.basic_ack(method.delivery_tag)
            elif is_over.is_set():
                return


class PyAmqp:
    def __init__(self, port, vhost):
        self.port, self.vhost = port, vhost
        self.connect()

    def connect(self):
        self.connection = amqp.Connection(f"127.0.0.1:{self.port}", virtual_host=self.vhost, confirm_publish=True)
        self.connection.connect()
        self.channel = self.connection.channel()
        assert self.channel.queue_declare("jobs", durable=True, auto_delete=False).queue == "jobs"

    def publish(self, body):
        self.channel.basic_publish(amqp.Message(body), "", "jobs", confirm_timeout=2 * PATIENCE)

    def consume(self, received, is_over):
        try:
            self.drain(received, is_over)
        except (OSError, amqp.ConnectionForced):
            # This library is told of a loss if it holds a delivery then.
            self.connection.collect()
            self.connect()
            self.drain(received, is_over)

    def drain(self, received, is_over):
        def take(message):
            received.append((message.delivery_info["routing_key"], bytes(message.body)))
            self.channel.basic_ack(message.delivery_tag)

        self.channel.basic_qos(0, 20, False)
        self.channel.basic_consume("jobs", callback=take)
        while not is_over.is_set():
            with contextlib.suppress(TimeoutError):
                self.connection.drain_events(timeout=0.1)


@pytest.mark.parametrize("library", [Pika, PyAmqp])
@pytest.mark.parametrize("name", OPTIONS)
def test_nothing_is_lost_through_a_swap_and_a_lost_link(start, built, relay, node, vhost, direct, name, library):
    proxy, sent, received = start(name), [], []
    enough, is_over = threading.Event(), threading.Event()
    publisher, consumer = library(proxy.port, vhost), library(proxy.port, vhost)

    def publish():
        while not enough.is_set():
            publisher.publish(b"job %d" % len(sent))
            sent.append(b"job %d" % len(sent))

    def carry_on():
        goal = len(received) + 100
        eventually(lambda: len(received) >= goal or any(job.done() for job in jobs), "100 more messages")

    rotation = ["--secrets", 'keys = { a.env = "KEY_A", b.env = "KEY_B" }', "--config", 'current = "b"']
    with concurrent.futures.ThreadPoolExecutor() as threads:
        jobs = [threads.submit(publish), threads.submit(consumer.consume, received, is_over)]
        try:
            carry_on()
            proxy.control("plugin", "load", built(name), *rotation * (name == "encrypt"))
            carry_on()
            relay.cut()
            carry_on()
            enough.set()
            jobs[0].result()
            eventually(lambda: set(received) == {("jobs", body) for body in sent} or jobs[1].done(), "all to arrive")
        finally:
            enough.set()
            is_over.set()
        jobs[1].result()
    assert proxy.metric("amqplug_recoveries_total") > 0 and proxy.metric("amqplug_plugins_faults_total") == 0
    if name == "mirror":
        assert {it.body for it in node.take("audit", direct.count("audit"), vhost=vhost)} == set(sent)
    assert node.exists("guest.jobs" if name == "tenant" else "jobs", vhost=vhost)
    for client in publisher, consumer:
        client.connection.close()


def test_mirror_copies_its_share_as_it_is(start, direct, vhost):
    channel = start("mirror", percent=30).connect(vhost=vhost).channel(confirm=True)
    channel.declare("jobs", durable=True)
    channel.publish_all("jobs", [b"job"] * 300, message_id="m")
    assert all(channel.confirms().values()) and direct.count("jobs") == 300 and 40 < direct.count("audit") < 140
    copy = direct.get("audit")
    assert (copy.routing_key, copy.body) == ("jobs", b"job")
    assert copy.properties == {"message_id": "m", "headers": {"x-mirrored-from": ""}}


@pytest.mark.parametrize("required", [False, True])
def test_mirror_without_its_exchange(start, queue, required):
    proxy = start("mirror", exchange="missing", required=required)
    channel = proxy.connect().channel(confirm=True)
    channel.publish(queue)
    assert channel.confirms() == {1: not required}
    proxy.wait_for_log("a copy failed: NOT_FOUND")


def test_tenants_do_not_meet(start, node, user, vhost, direct):
    node.permit(user["user"], vhost)
    proxy = start("tenant")
    one, other = (proxy.connect(vhost=vhost, **login).channel(confirm=True) for login in ({}, user))
    for channel in one, other:
        channel.declare("jobs", durable=True)
    for key in "jobs", f"{user['user']}.jobs", "audit":
        one.publish_confirmed(key)
    assert (one.count("jobs"), other.count("jobs"), direct.count("audit"), direct.count("guest.jobs")) == (1, 0, 0, 1)
    other.send("queue.bind", queue="jobs", exchange="amq.topic", routing_key="#")
    assert other.expect_closed().code == 404
    assert refused_with(proxy, user="guest.jobs") == 403


def test_encrypt_hides_bodies_from_the_broker(start, node, queue):
    proxy, body = start("encrypt"), b"secret " * (MIB // 7)
    channel = proxy.connect().channel(confirm=True)
    for _ in range(3):
        channel.publish_confirmed(queue, body)
    first, second = node.take(queue, 2)
    assert b"secret" not in first.body and first.body != second.body

    node.fill(queue, [b"plain"])
    node.fill(queue, [first.body[:-1]], headers=first.properties["headers"])
    opened, plain, damaged = (channel.get(queue) for _ in range(3))
    assert (opened.body, opened.properties.get("headers") or {}, plain.body) == (body, {}, b"plain")
    assert damaged.properties["headers"] == {"x-encrypted-v1": "a"}
    assert proxy.metric("amqplug_plugin_encrypt_unreadable_total") == 1


def test_encrypt_does_not_seal_a_returned_message_twice(start, queue):
    channel = start("encrypt").connect().channel(confirm=True)
    channel.publish("nowhere", b"secret", mandatory=True)
    returned = channel.expect("basic.return")
    for body in returned.body, returned.body[:-1]:
        channel.publish(queue, body, **returned.properties)
    assert channel.confirms() == {1: True, 2: True, 3: False} and channel.get(queue).body == b"secret"

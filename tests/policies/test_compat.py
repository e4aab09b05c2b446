import os
import subprocess

import pytest

from harness import CACHE, ChannelClosed, ConnectionClosed, eventually, stays, unique
from harness.outage import plugin

pytestmark = pytest.mark.both_brokers

COMPAT = plugin("compat")
TO_QUORUM = plugin("compat", rules=[{"queue": "*", "type": "quorum"}])
DENIALS = "".join(f"deprecated_features.permit.{it} = false\n" for it in ["transient_nonexcl_queues", "global_qos"])
OLD_CELERY = CACHE / "old-celery/bin"
TASKS = """
import os
from celery import Celery

app = Celery("tasks", broker=os.environ["BROKER"], backend="rpc://")

@app.task
def add(a, b):
    return a + b
"""
CALLER = """
from tasks import add, app

def succeeded(event):
    print("event", event["result"])
    receiver.should_stop = True

while not app.control.ping(timeout=0.5):
    pass
print("pong")
with app.connection() as connection:
    receiver = app.events.Receiver(connection, handlers={"task-succeeded": succeeded})
    receiver.queue(connection.default_channel).declare()
    print("result", add.delay(2, 3).get(timeout=30))
    receiver.capture(timeout=30)
"""


BEHIND_COUNTDOWNS = """
from tasks import add

for _ in range(6):
    add.apply_async([1, 1], countdown=600)
print(add.delay(2, 3).get(timeout=60))
"""


def with_old_celery(proxy, folder, program):
    """What the program prints while a worker runs."""
    (folder / "tasks.py").write_text(TASKS)
    options = {"cwd": folder, "env": os.environ | {"BROKER": proxy.url, "C_FORCE_ROOT": "1"}}
    with subprocess.Popen(
        [OLD_CELERY / "celery", "-A", "tasks", "worker", "-E", "-P", "solo", "-c", "1"], **options
    ) as worker:
        try:
            return subprocess.check_output([OLD_CELERY / "python", "-c", program], text=True, timeout=120, **options)
        finally:
            worker.kill()


@pytest.fixture(scope="module")
def strict(make_broker):
    """It denies what RabbitMQ 4.3 denies by default."""
    return make_broker(DENIALS).start()


def is_declared_as(node, queue, **fields):
    with node.connect() as client:
        try:
            return client.channel().declare(queue, **fields) == queue
        except ChannelClosed:
            return False


@pytest.mark.only_on("4.2")
def test_an_old_celery_with_its_control_and_event_queues(start_proxy, strict, tmp_path):
    with pytest.raises(ConnectionClosed, match="transient_nonexcl_queues"):
        strict.connect().channel().declare("old")
    proxy = start_proxy(COMPAT, strict.url)
    assert with_old_celery(proxy, tmp_path, CALLER).splitlines() == ["pong", "result 5", "event 5"]
    assert proxy.metric("amqplug_plugin_compat_uses_total", feature="transient_queue", version="5.2.0") >= 3


def test_celery_works_on_while_it_holds_tasks_for_later(start_proxy, vhost, tmp_path):
    proxy = start_proxy(COMPAT)
    proxy.url = proxy.url.replace("%2F", vhost)
    assert with_old_celery(proxy, tmp_path, BEHIND_COUNTDOWNS) == "5\n"


@pytest.mark.only_on("4.2")
def test_channels_and_proxies_declare_alike_at_once(start_proxy, strict):
    clients = [start_proxy(COMPAT, strict.url).connect() for _ in range(2)]
    channels = [client.channel() for client in clients for _ in range(4)]
    for name in ["", "shared", "shared"]:
        for channel in channels:
            channel.send("queue.declare", queue=name)
        assert all(channel.expect("queue.declare-ok").queue.startswith(name or "amq.gen-") for channel in channels)


def test_a_transient_queue_is_durable_and_goes_away_unused(start_proxy, node):
    channel, queue = start_proxy(plugin("compat", expires="2s")).connect().channel(), unique("queue")
    old = {"x-queue-mode": "lazy", "x-queue-version": 1, "x-queue-master-locator": "min-masters", "x-max-length": 9}
    tag = channel.consume(channel.declare(channel.declare(queue, arguments=old), arguments=old))
    new = {"x-expires": 2000, "x-max-length": 9, "x-queue-type": "classic"}
    assert is_declared_as(node, queue, durable=True, arguments=new)
    channel.call("basic.cancel", consumer_tag=tag)
    # A passive declare would count as a use.
    look = f'rabbit_amqqueue:exists(rabbit_misc:r(<<"/">>, queue, <<"{queue}">>))'
    eventually(lambda: node.eval(look) == "false", "the queue to expire")


@pytest.mark.parametrize("config", [COMPAT, TO_QUORUM])
@pytest.mark.parametrize("old", [{}, {"durable": True}, {"durable": True, "arguments": {"x-queue-mode": "lazy"}}])
def test_a_queue_in_the_old_form_goes_on_working(start_proxy, node, config, old):
    queue = node.connect().channel().declare(unique("queue"), **old)
    node.fill(queue, [b"kept"])
    channel = start_proxy(config).connect().channel()
    for _ in range(2):
        assert channel.call("queue.declare", queue=queue, **old).message_count == 1
    with pytest.raises(ChannelClosed, match=r"406.*inequivalent"):
        channel.declare(queue, **old | {"arguments": {"x-max-length": 1}})
    channel.client.channel().call("queue.delete", queue=queue)


def test_a_queue_outlives_a_change_of_expires(start_proxy):
    queue = unique("queue")
    for expires in ["1m", "2m"]:
        assert start_proxy(plugin("compat", expires=expires)).connect().channel().declare(queue) == queue


def test_a_rule_makes_quorum_queues_of_those_that_can_be(start_proxy, node):
    channel = start_proxy(TO_QUORUM).connect().channel(confirm=True)
    queue, other = unique("queue"), unique("queue")
    for _ in range(2):
        channel.declare(queue, durable=True, arguments={"x-queue-mode": "lazy"})
        channel.declare(other, durable=True, auto_delete=True)
    assert is_declared_as(node, other, durable=True, auto_delete=True)
    quorum = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
    assert is_declared_as(node, queue, durable=True, arguments=quorum)
    channel.publish_confirmed(queue, b"job")
    # A quorum queue refuses a global prefetch, and RabbitMQ 4 would drop the message after 20 tries.
    channel.call("basic.qos", prefetch_count=1, global_=True)
    channel.consume(queue)
    for _ in range(25):
        channel.send("basic.reject", delivery_tag=channel.delivery().delivery_tag, requeue=True)
    for name in (queue, other):
        channel.call("queue.delete", queue=name)


def test_a_global_prefetch_is_one_for_each_consumer(start_proxy, node, make_queue):
    queues, channel = [make_queue(), make_queue()], start_proxy(COMPAT).connect().channel()
    channel.call("basic.qos", prefetch_count=2, global_=True)
    for queue in queues:
        node.fill(queue, [b"job"] * 3)
        channel.consume(queue)
    channel.deliveries(4)
    stays(lambda: [node.count(queue) for queue in queues] == [1, 1], seconds=0.3)


def test_shadow_mode_is_an_audit(start_proxy, node, user):
    proxy, queue = start_proxy('[[plugin]]\nname = "compat"\nmode = "shadow"'), unique("queue")
    channel = proxy.connect(**user, properties={"product": "old", "version": "1.0"}).channel(confirm=True)
    channel.declare(queue, arguments={"x-queue-mode": "lazy"})
    channel.call("basic.qos", prefetch_count=1, global_=True)
    channel.publish_confirmed(queue, headers={"x-death": []})
    assert is_declared_as(node, queue, arguments={"x-queue-mode": "lazy"})
    who = {"user": user["user"], "vhost": "/", "product": "old", "version": "1.0"}
    for feature in ["transient_queue", "queue_mode", "global_qos", "republished_x_death"]:
        assert proxy.metric("amqplug_plugin_compat_uses_total", feature=feature, **who) == 1
    proxy.wait_for_log(f"user '{user['user']}' on vhost '/' with old 1.0 .* uses transient_queue, as for '{queue}'")
    channel.call("queue.delete", queue=queue)

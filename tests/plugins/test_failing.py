"""A plugin that keeps failing, and the clients that make it fail.

These compare CPU time with time passed, which a busy machine only makes easier.
"""

import contextlib
import itertools
import signal
import time

import pytest

from harness import eventually, unique
from harness.puppet import ROUTE, WHOLE, rule, script, table

LOOP_ON_POISON = script(rule("publish", "loop", when="poison"), publishes=WHOLE)
SPAN = 4


def metric(proxy, name):
    return proxy.metric(f"amqplug_plugins_{name}_total", plugin="puppet")


@contextlib.contextmanager
def mostly_idle(proxy):
    """Gives a test for whether to go on. Faults may take two seconds at once, and then a tenth of the time."""
    start, before = time.monotonic(), metric(proxy, "call_seconds")
    yield lambda: time.monotonic() - start < SPAN
    assert metric(proxy, "call_seconds") - before > 0
    assert metric(proxy, "faults") * 0.1 < 2.2 + (time.monotonic() - start) / 10


def test_a_sender_of_poison_is_slowed_and_nobody_else_pays(start_proxy, make_bystander, queue):
    proxy = start_proxy(table(LOOP_ON_POISON, deadline="100ms"))
    bystander = make_bystander(proxy)
    sender = proxy.connect().channel(confirm=True)
    with mostly_idle(proxy) as goes_on:
        sender.publish_all(queue, [b""] * 1000, type="poison")
        while goes_on():
            bystander.check()
            with proxy.connect() as newcomer:
                newcomer.channel(confirm=True).publish_confirmed(queue)
            time.sleep(0.05)
        eventually(lambda: metric(proxy, "faults") >= 2)
    assert metric(proxy, "skipped") == 0


def test_a_sender_that_reconnects_after_each_fault_is_slowed_too(start_proxy, user, queue):
    proxy = start_proxy(table(LOOP_ON_POISON, deadline="100ms"))
    with mostly_idle(proxy) as goes_on:
        while goes_on():
            sender = proxy.connect(**user)
            channel = sender.channel(confirm=True)
            before = metric(proxy, "faults")
            channel.publish(queue, type="poison")
            eventually(lambda: metric(proxy, "faults") > before)  # noqa: B023
            sender.crash()
            with proxy.connect() as newcomer:
                newcomer.channel(confirm=True).publish_confirmed(queue)
    assert metric(proxy, "skipped") == 0


def test_one_poison_message_that_goes_round_the_consumers_spares_a_publisher(start_proxy, node, make_queue):
    poisoned, healthy = make_queue(), make_queue()
    settings = script(rule("delivery", "loop", when="poison"), publishes=ROUTE, deliveries=WHOLE)
    proxy = start_proxy(table(settings, deadline="100ms"))
    publisher = proxy.connect().channel(confirm=True)
    publisher.publish_confirmed(healthy)
    for _ in range(40):
        proxy.connect().channel().consume(poisoned)
    with mostly_idle(proxy):
        node.fill(poisoned, [b""], type="poison")
        eventually(lambda: metric(proxy, "faults") + metric(proxy, "skipped") >= 40)
        publisher.publish_confirmed(healthy)
    assert metric(proxy, "skipped") > 0
    eventually(lambda: node.count(poisoned) == 1)


@pytest.mark.parametrize("spread", ["one queue", "a quorum queue", "a queue each"])
def test_one_poison_message_among_busy_consumers_costs_nobody_else(start_proxy, node, make_queue, spread):
    kind = "quorum" if spread == "a quorum queue" else "classic"
    queues = [make_queue(kind) for _ in range(25 if spread == "a queue each" else 1)]
    settings = script(rule("delivery", "loop", when="poison"), publishes=ROUTE, deliveries=WHOLE)
    proxy = start_proxy(table(settings, deadline="100ms"), workers=1)
    key, healthy = unique("key"), make_queue()
    channels = [proxy.connect().channel(confirm=True) for _ in range(25)]
    for channel, queue in zip(channels, itertools.cycle(queues)):
        channel.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=key)
        channel.publish_confirmed(healthy)
        channel.consume(queue)
    proxy.connect().channel(confirm=True).publish_confirmed(key, exchange="amq.direct", type="poison")
    eventually(lambda: metric(proxy, "faults") + metric(proxy, "skipped") >= 20)
    newcomer = proxy.connect().channel(confirm=True)
    newcomer.publish_confirmed(healthy)
    newcomer.consume(healthy)
    newcomer.delivery()
    assert metric(proxy, "faults") < 10


def test_a_crowd_of_senders_does_not_shut_out_older_clients(start_proxy, make_bystander, queue):
    proxy = start_proxy(table(LOOP_ON_POISON, deadline="100ms"))
    bystander = make_bystander(proxy)
    crowd = [proxy.connect().channel(confirm=True) for _ in range(60)]
    with mostly_idle(proxy):
        for channel in crowd:
            channel.publish(queue, type="poison")
        assert [channel.confirms() for channel in crowd] == [{1: False}] * 60
        bystander.check()
    assert metric(proxy, "skipped") > 0
    proxy.wait_for_log("it keeps failing.* plugin=puppet")


@pytest.mark.parametrize(
    "rules",
    [
        [rule("tick", "loop")],
        [rule("tick", {"set": ["broken", "", 0]}, "panic"), rule("configure", {"if_stored": ["broken", "loop"]})],
    ],
    ids=["tick", "restart"],
)
def test_failing_with_no_client_to_blame(start_proxy, make_bystander, rules):
    proxy = start_proxy(table(script(*rules, tick_every=10), deadline="100ms"))
    bystander = make_bystander(proxy)
    with mostly_idle(proxy) as goes_on:
        while goes_on():
            bystander.check()
            time.sleep(0.1)
        eventually(lambda: metric(proxy, "faults") >= 3)


def test_time_off_the_cpu_does_not_count_against_a_deadline(start_proxy, queue):
    proxy = start_proxy(table(script(rule("publish", {"spin": 1500}), publishes=ROUTE), deadline="1s"))
    channel = proxy.connect().channel(confirm=True)
    channel.publish(queue)
    eventually(lambda: proxy.metric("amqplug_plugins_calls_total", event="publish"))
    proxy.signal(signal.SIGSTOP)
    time.sleep(1.5)
    proxy.signal(signal.SIGCONT)
    assert channel.confirms() == {1: True}

import json
import time

import pytest

from harness import ChannelClosed, eventually, stays, unique
from harness.outage import is_undisturbed, plugin

pytestmark = pytest.mark.both_brokers

TRIES = "x-amqplug-retry-v1-tries"
METRIC = "amqplug_plugin_retry_"
# The policy that the manual gives.
RESERVED, EXEMPT = r"^amqplug\.|\.parked$", {"queue-leader-locator": "client-local"}


@pytest.fixture
def start_retry(start_proxy):
    return lambda *delays, **rule: start_proxy(plugin("retry", rules=[{"queue": "queue-*", "delays": delays} | rule]))


def worker(proxy, queue, prefetch=1, **login):
    channel = proxy.connect(**login).channel()
    channel.consume(queue, prefetch=prefetch)
    return channel


def fail(channel, delivery, requeue=True):
    channel.send("basic.reject", delivery_tag=delivery.delivery_tag, requeue=requeue)


def tries(delivery):
    return delivery.properties.get("headers", {}).get(TRIES, 0)


def parked(node, queue, count=1):
    eventually(lambda: node.exists(f"{queue}.parked") and node.count(f"{queue}.parked") == count, "it to be parked")


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_message_comes_back_as_it_was_after_each_delay_and_is_then_parked(start_retry, node, make_queue, user, kind):
    queue, sibling, copied, key = make_queue(kind), make_queue(), make_queue(), unique("key")
    sender = node.connect(**user).channel(confirm=True)
    for name, bound_with in {queue: key, sibling: key, copied: copied}.items():
        sender.call("queue.bind", queue=name, exchange="amq.direct", routing_key=bound_with)
    headers = {"nested": {"list": [1, "two"]}, "CC": [copied]}
    properties = {"headers": headers, "expiration": "600000", "user_id": user["user"], "priority": 2, "message_id": "m"}
    body = bytes(range(256)) * 1000
    sender.publish_confirmed(key, body, exchange="amq.direct", **properties)

    proxy = start_retry("300ms", "600ms")
    channel = worker(proxy, queue)
    delivery = channel.delivery()
    original = delivery.properties
    for number, delay in enumerate([0.3, 0.6], 1):
        failed = time.monotonic()
        fail(channel, delivery)
        delivery = channel.delivery()
        assert time.monotonic() - failed >= delay - 0.002
        assert (delivery.exchange, delivery.routing_key, delivery.body) == ("amq.direct", key, body)
        assert delivery.properties == original | {"headers": original["headers"] | {TRIES: number}}
    fail(channel, delivery)
    parked(node, queue)
    kept = worker(proxy, f"{queue}.parked").delivery()
    assert (kept.exchange, kept.routing_key, kept.body, tries(kept)) == ("amq.direct", key, body, 3)
    assert "user_id" not in kept.properties
    assert [node.count(name) for name in (queue, sibling, copied)] == [0, 1, 1]
    assert (proxy.metric(METRIC + "retried_total"), proxy.metric(METRIC + "parked_total")) == (2, 1)


def test_a_waiting_message_holds_up_no_other_and_one_nack_may_cover_many(start_retry, node, queue):
    node.fill(queue, [b"poison"] * 5 + [b"good"])
    channel = worker(start_retry("1h"), queue, prefetch=5)
    channel.send("basic.nack", delivery_tag=channel.deliveries(5)[-1].delivery_tag, multiple=True, requeue=True)
    assert channel.delivery().body == b"good"
    eventually(lambda: node.count(f"amqplug.retry.v1.{queue}.3600000ms") == 5)
    channel.client.close()
    eventually(lambda: node.count(queue) == 1)


def test_tries_are_counted_across_proxies_and_for_basic_get(start_retry, node, queue):
    node.fill(queue, [b"job"])
    channels = [start_retry("50ms", "50ms").connect().channel() for _ in range(2)]
    for number in range(3):
        channel = channels[number % 2]
        message = eventually(lambda channel=channel: channel.get(queue, no_ack=False))
        assert tries(message) == number
        fail(channel, message)
    parked(node, queue)


@pytest.mark.parametrize("on_reject", ["forward", "retry", "park"])
def test_a_reject_without_requeue(start_retry, node, make_queue, on_reject):
    dead = make_queue()
    queue = make_queue(arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead})
    node.fill(queue, [b"job"])
    proxy = start_retry("50ms", "50ms", on_reject=on_reject)
    channel = worker(proxy, queue)
    fail(channel, channel.delivery())
    fail(channel, channel.delivery(), requeue=False)
    if on_reject == "forward":
        letter = worker(proxy, dead).delivery()
        assert [(death["queue"], death["reason"]) for death in letter.properties["headers"]["x-death"]] == [
            (queue, "rejected")
        ]
        assert letter.routing_key == dead
    elif on_reject == "retry":
        assert tries(channel.delivery()) == 2
    else:
        parked(node, queue)
    assert node.count(dead) == 0


def test_a_message_that_kills_its_consumers_is_parked(start_retry, node, queue):
    node.fill(queue, [b"fatal"])
    proxy = start_retry("100ms", on_redelivery="retry")
    for number in range(2):
        channel = worker(proxy, queue)
        assert tries(channel.delivery()) == number
        channel.client.crash()
    survivor = worker(proxy, queue)
    parked(node, queue)
    assert is_undisturbed(survivor)


def test_a_message_whose_copy_is_refused_is_requeued(start_retry, node, queue, user):
    node.permit(user["user"], pattern=f"^{queue}$")
    node.fill(queue, [b"job"])
    proxy = start_retry("1h")
    channel = worker(proxy, queue, **user)
    fail(channel, channel.delivery())
    assert channel.delivery().redelivered
    assert proxy.metric(METRIC + "failed_total", reason="refused") == 1
    proxy.wait_for_log("its copy failed: ACCESS_REFUSED")


def test_the_original_stays_until_its_copy_is_confirmed(start_retry, node, queue):
    node.fill(queue, [b"first", b"second"])
    proxy, wait = start_retry("1h"), f"amqplug.retry.v1.{queue}.3600000ms"
    channel = worker(proxy, queue)
    fail(channel, channel.delivery())
    second = channel.delivery()
    with node.paused(wait):
        fail(channel, second)
        time.sleep(0.5)
        proxy.kill()
        assert node.take(queue, 1)[0].body == b"second"


def test_a_queue_that_was_made_anew_gets_its_messages_back(start_retry, node, queue):
    proxy = start_retry("50ms")
    channel = proxy.connect().channel(confirm=True)
    for _ in range(2):
        channel.call("queue.delete", queue=queue)
        channel.declare(queue, durable=True)
        channel.publish_confirmed(queue, b"job")
        fail(channel, channel.get(queue, no_ack=False))
        assert tries(eventually(lambda: channel.get(queue))) == 1


def test_clients_can_neither_fill_a_wait_queue_nor_forge_a_route(start_retry, queue):
    channel = start_retry("1s").connect().channel(confirm=True)
    channel.publish(f"amqplug.retry.v1.{queue}.1000ms", b"")
    assert channel.confirms() == {1: False}
    forged = {"exchange": "payments", "routing-key": "k", "queue": queue, "user-id": "admin"}
    channel.publish_confirmed(queue, b"", headers={"x-amqplug-retry-v1": forged})
    message = channel.get(queue)
    assert (message.exchange, message.properties.get("user_id")) == ("", None)
    with pytest.raises(ChannelClosed, match="403"):
        channel.call("exchange.bind", source="amq.direct", destination=f"amqplug.retry.v1.{queue}.back")


def test_shadow_mode_only_counts(start_proxy, node, queue):
    node.fill(queue, [b"job"])
    proxy = start_proxy(
        '[[plugin]]\nname = "retry"\nmode = "shadow"\nconfig.rules = [{ queue = "*", delays = ["1h"] }]'
    )
    channel = worker(proxy, queue)
    fail(channel, channel.delivery())
    assert channel.delivery().redelivered
    proxy.wait_for_metric(METRIC + "retried_total", 1)
    assert not node.exists(f"amqplug.retry.v1.{queue}.3600000ms")


def test_a_shovel_sends_parked_messages_back_for_a_new_round(start_proxy, make_broker):
    node, queue = make_broker(), "jobs"
    node.plugins = ["rabbitmq_shovel"]
    node.start().connect().channel().declare(queue, durable=True)
    node.fill(queue, [b"job"])
    channel = worker(start_proxy(plugin("retry", rules=[{"queue": queue, "delays": ["50ms"]}]), node.url), queue)
    for _ in range(2):
        fail(channel, channel.delivery())
    parked(node, queue)

    shovel = (
        f'{{"src-uri": "amqp://", "src-queue": "{queue}.parked", "src-delete-after": "queue-length", '
        f'"dest-uri": "amqp://", "dest-queue": "{queue}"}}'
    )
    node.ctl("set_parameter", "shovel", queue, shovel)
    back = channel.delivery()
    assert (back.exchange, back.routing_key, back.body, tries(back)) == ("", queue, b"job", 2)
    eventually(lambda: node.consumers(f"{queue}.parked") == 0, "the shovel to end")
    fail(channel, back)
    assert tries(channel.delivery()) == 3
    stays(lambda: node.count(f"{queue}.parked") == 0, seconds=0.3)


def test_a_brokers_policy_does_not_cut_a_wait_short(start_retry, node, vhost):
    short = {"expires": 2000, "message-ttl": 2000}
    for scope in [[("jobs", "^queue-|-jobs$", short, 0)], [("all", "", short, 0), ("own", RESERVED, EXEMPT, 100)]]:
        for name, pattern, definition, priority in scope:
            options = ["-p", vhost, "--apply-to", "queues", "--priority", str(priority)]
            node.ctl("set_policy", *options, name, pattern, json.dumps(definition))
        channel = start_retry("3s").connect(vhost=vhost).channel()
        queue = unique("queue") + "-jobs"
        channel.send("queue.declare", queue=queue, durable=True, nowait=True)
        channel.consume(queue)
        channel.publish(queue, b"job")
        delivery, failed = channel.delivery(), time.monotonic()
        fail(channel, delivery)
        assert tries(channel.delivery()) == 1 and time.monotonic() - failed > 2.99


def test_deleted_wait_queues_are_made_again(start_retry, node, queue):
    node.fill(queue, [b"job"], correlation_id=b"\xff" * 100)
    channel, direct = worker(start_retry(*["50ms"] * 3), queue), node.connect().channel()
    fail(channel, channel.delivery())
    for number, kind in enumerate(["queue", "exchange"], 1):
        delivery = channel.delivery()
        assert tries(delivery) == number and b"\xff" * 100 in delivery.header
        direct.call(f"{kind}.delete", **{kind: f"amqplug.retry.v1.{queue}.50ms"})
        fail(channel, delivery)
    assert tries(channel.delivery()) == 3


def test_a_reject_on_an_exclusive_queue_stays_a_reject(start_retry):
    channel = start_retry("1s", on_reject="retry").connect().channel()
    queue = channel.declare(unique("queue"), exclusive=True)
    channel.consume(queue, prefetch=1)
    channel.publish_all(queue, [b"bad", b"next"])
    fail(channel, channel.delivery(), requeue=False)
    assert channel.delivery().body == b"next"


def test_deduplicate_lets_a_client_move_a_parked_message_back(start_proxy, node, queue):
    proxy = start_proxy(plugin("deduplicate") + plugin("retry", rules=[{"queue": queue, "delays": []}]))
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed(queue, b"job", message_id="m")
    for _ in range(3):
        fail(channel, channel.get(queue, no_ack=False))
        parked(node, queue)
        message = channel.get(f"{queue}.parked")
        channel.publish_confirmed(queue, message.body, **message.properties)
        assert node.count(queue) == 1

"""When the broker ends one consumer or one channel, nothing else is touched."""

import time

import pytest

from harness import TO_BROKER, TO_PROXY, ChannelClosed, ConnectionClosed, eventually
from harness.outage import begin_outage, is_undisturbed, lose_links, plugin, receives

RESUBSCRIBE = plugin("reconnect", resubscribe=True)
SHARE_CONSUMERS = "[pool]\nshare_consumers = true\n"


def delete(node, queue):
    with node.connect() as client:
        client.channel().call("queue.delete", queue=queue)


def declare(node, queue, kind="classic"):
    with node.connect() as client:
        client.channel().declare(queue, durable=True, arguments={"x-queue-type": kind})


def test_a_cancel_by_the_broker_touches_one_consumer(proxy, relay, node, make_queue, bystander):
    doomed, healthy, channel = make_queue(), make_queue(), proxy.connect().channel()
    tag = channel.consume(doomed)
    channel.consume(healthy)
    held = receives(channel, node, healthy)
    delete(node, doomed)
    assert channel.expect("basic.cancel").consumer_tag == tag
    channel.ack(held)
    receives(channel, node, healthy)
    bystander.check()
    assert relay.open_links == relay.links and len(relay.sent("basic.consume")) == 2


def test_a_channel_close_by_the_broker_touches_one_channel(proxy, relay, node, queue, bystander):
    client = proxy.connect()
    doomed, healthy = client.channel(), client.channel()
    healthy.consume(queue)
    with pytest.raises(ChannelClosed, match="404"):
        doomed.consume("no such queue")
    receives(healthy, node, queue)
    bystander.check()
    assert relay.open_links == relay.links and proxy.metric("amqplug_recoveries_total") == 0


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_consumer_is_attached_again_once_its_queue_is_back(start_proxy, relay, node, make_queue, kind):
    proxy, flaky, steady = start_proxy(RESUBSCRIBE), make_queue(kind), make_queue()
    channel = proxy.connect().channel()
    tag = channel.consume(flaky, prefetch=1)
    channel.consume(steady, prefetch=5)
    unacked = receives(channel, node, steady)
    for _ in range(2):
        misses = len(relay.received("channel.close", reply_code=404))
        delete(node, flaky)
        eventually(lambda n=misses: len(relay.received("channel.close", reply_code=404)) > n, "a look for the queue")
        declare(node, flaky, kind)
        delivery = receives(channel, node, flaky)
        assert delivery.consumer_tag == tag
        channel.ack(delivery)
    node.fill(flaky, [b"a", b"b"])
    channel.delivery()
    channel.ack(unacked)
    assert is_undisturbed(channel), "the prefetch was lost, or the channel's other consumer was disturbed"
    assert relay.link_of("basic.consume").open and len(relay.sent("basic.consume", queue=steady)) == 1


def test_a_queue_must_be_found_twice_a_second_apart(start_proxy, relay, node, queue):
    channel = start_proxy(RESUBSCRIBE).connect().channel()
    channel.consume(queue)
    delete(node, queue)
    eventually(lambda: relay.received("basic.cancel"))
    before = time.monotonic()
    declare(node, queue)
    receives(channel, node, queue)
    assert time.monotonic() - before > 0.9 and len(relay.received("queue.declare-ok")) == 2


def test_a_deletion_that_ends_between_the_two_looks_disturbs_nothing(start_proxy, relay, node, make_queue):
    flaky, channel = make_queue("quorum"), start_proxy(RESUBSCRIBE).connect().channel()
    tag = channel.consume(flaky)
    relay.before(TO_PROXY, "queue.declare-ok", lambda _: delete(node, flaky))
    node.begin_deletion(flaky)
    eventually(lambda: relay.received("channel.close", reply_code=404), "a look for the queue")
    declare(node, flaky)
    assert receives(channel, node, flaky).consumer_tag == tag
    assert relay.open_links == relay.links and len(relay.sent("basic.consume")) == 2


def test_a_consumer_waits_on_if_its_queue_refuses_it_while_half_deleted(start_proxy, relay, node, make_queue):
    flaky, steady, channel = make_queue("quorum"), make_queue(), start_proxy(RESUBSCRIBE).connect().channel()
    tag = channel.consume(flaky)
    channel.consume(steady)
    unacked = receives(channel, node, steady)
    relay.before(TO_PROXY, "connection.close", lambda _: delete(node, flaky))
    node.begin_deletion(flaky)
    eventually(lambda: relay.received("channel.close", reply_code=404), "a look for the queue")
    assert len(relay.received("connection.close", reply_code=541)) == 1
    declare(node, flaky)
    assert receives(channel, node, flaky).consumer_tag == tag
    channel.ack(unacked)
    assert is_undisturbed(channel)
    channel.client.close()
    assert node.count(steady) == 0


# Shared consumers may be on two links by the second try, and lose both.
@pytest.mark.parametrize(("pool", "most"), [("", 2), (SHARE_CONSUMERS, 3)], ids=["private", "shared"])
def test_queues_that_stay_half_deleted_end_in_cancels_after_two_tries(start_proxy, relay, node, make_queue, pool, most):
    client, steady = start_proxy(pool + RESUBSCRIBE).connect(), make_queue()
    broken = {make_queue("quorum"): client.channel() for _ in range(3)}
    tags = [channel.consume(queue, prefetch=1) for queue, channel in broken.items()]
    healthy = client.channel()
    healthy.consume(steady, prefetch=1)
    # So that all three are cancelled before the first is looked for.
    relay.hold(TO_PROXY)
    for queue in broken:
        node.begin_deletion(queue)
    relay.resume()
    assert [channel.expect("basic.cancel").consumer_tag for channel in broken.values()] == tags
    receives(healthy, node, steady)
    assert 2 <= len(relay.received("connection.close", reply_code=541)) <= most


def test_a_consumer_waits_on_if_its_queue_goes_again_just_after_it_was_found(start_proxy, relay, node, queue):
    channel = start_proxy(RESUBSCRIBE).connect().channel()
    tag = channel.consume(queue)
    relay.before(TO_BROKER, "basic.consume", lambda _: delete(node, queue))
    delete(node, queue)
    declare(node, queue)
    eventually(lambda: relay.received("channel.close", reply_code=404, class_id=60), "the refusal of a consume")
    # Longer than a recovery waits for a missing queue.
    assert channel.poll(timeout=3) is None
    declare(node, queue)
    assert receives(channel, node, queue).consumer_tag == tag


def test_a_recovery_goes_on_after_it_has_met_a_queue_that_is_being_replaced(proxy, relay, node, make_queue):
    flaky, channel = make_queue("quorum"), proxy.connect().channel()
    tag = channel.consume(flaky)
    begin_outage(proxy, relay)
    node.begin_deletion(flaky)
    relay.before(TO_PROXY, "connection.close", lambda _: (delete(node, flaky), declare(node, flaky, "quorum")))
    relay.accept()
    eventually(lambda: relay.triggered, "the broker's error")
    assert receives(channel, node, flaky).consumer_tag == tag
    assert len(relay.received("connection.close", reply_code=541)) == 1


def test_a_recovery_tries_a_half_deleted_queue_twice_a_second_apart(proxy, relay, node, make_queue):
    broken, channel = make_queue("quorum"), proxy.connect().channel()
    channel.consume(broken)
    begin_outage(proxy, relay)
    node.begin_deletion(broken)
    before = time.monotonic()
    relay.accept()
    with pytest.raises(ConnectionClosed, match="541"):
        channel.delivery()
    assert time.monotonic() - before > 0.9
    assert len(relay.received("connection.close", reply_code=541)) == 2


def test_a_shared_consumer_waits_a_second_too_while_its_client_has_a_private_link(start_proxy, relay, node, make_queue):
    flaky, client = make_queue("quorum"), start_proxy(SHARE_CONSUMERS).connect()
    replies, channel = client.channel(), client.channel()
    replies.consume(replies.declare("", exclusive=True), no_ack=True)
    private = relay.link_of("basic.consume")
    tag = channel.consume(flaky, prefetch=1)
    shared = relay.link_of("basic.consume", queue=flaky)
    shared.hold(TO_PROXY)
    node.begin_deletion(flaky)
    relay.before(TO_PROXY, "connection.close", lambda _: (delete(node, flaky), declare(node, flaky)))
    before = time.monotonic()
    shared.silence()
    shared.cut()
    eventually(lambda: private.sent("basic.consume", queue=flaky), "the second try")
    assert time.monotonic() - before > 0.9
    assert receives(channel, node, flaky).consumer_tag == tag and private.open


def test_a_queue_that_stays_away_ends_in_a_cancel(start_proxy, node, queue):
    channel = start_proxy(plugin("reconnect", resubscribe=True, give_up_after="1s")).connect().channel()
    tag = channel.consume(queue)
    delete(node, queue)
    assert channel.expect("basic.cancel").consumer_tag == tag
    assert is_undisturbed(channel)


def test_a_waiting_consumer_can_be_cancelled_by_its_client(start_proxy, relay, node, queue):
    channel = start_proxy(RESUBSCRIBE).connect().channel()
    tag = channel.consume(queue)
    delete(node, queue)
    eventually(lambda: relay.received("basic.cancel"))
    channel.call("basic.cancel", consumer_tag=tag)
    declare(node, queue)
    node.fill(queue, [b"job"])
    assert channel.poll(timeout=2) is None
    assert node.consumers(queue) == 0


def test_a_waiting_consumer_lives_through_a_loss(start_proxy, relay, node, queue):
    proxy = start_proxy(RESUBSCRIBE)
    channel = proxy.connect().channel()
    channel.consume(queue)
    delete(node, queue)
    eventually(lambda: relay.received("channel.close", reply_code=404), "a look for the queue")
    lose_links(proxy, relay)
    declare(node, queue)
    receives(channel, node, queue)
    assert is_undisturbed(channel)

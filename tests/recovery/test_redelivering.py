"""With `reattach = false` a client gets its deliveries again, and what it says of the old ones is dropped."""

import pytest

from harness import eventually
from harness.outage import holding, is_undisturbed, lose_links, outage, plugin, receives

JOBS = [b"a", b"b", b"c"]
SETTLEMENTS = {
    "ack": ("basic.ack", {}),
    "ack-multiple": ("basic.ack", {"multiple": True}),
    "nack": ("basic.nack", {}),
    "nack-multiple": ("basic.nack", {"multiple": True}),
    "nack-requeue": ("basic.nack", {"requeue": True}),
    "reject": ("basic.reject", {}),
}


@pytest.fixture
def proxy(start_proxy):
    return start_proxy(plugin("reconnect", reattach=False))


def settlements(relay):
    return relay.sent("basic.ack") + relay.sent("basic.nack") + relay.sent("basic.reject")


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_unacked_deliveries_come_again_with_rising_tags(proxy, relay, node, make_queue, kind):
    queue = make_queue(kind)
    channel, first = holding(proxy, node, queue, JOBS)
    for losses in (1, 2):
        lose_links(proxy, relay)
        again = channel.deliveries(3)
        assert sorted(delivery.body for delivery in again) == JOBS
        assert [delivery.delivery_tag for delivery in again] == [3 * losses + n for n in (1, 2, 3)]
        assert all(delivery.redelivered and delivery.consumer_tag == first[0].consumer_tag for delivery in again)
    for delivery in again:
        channel.ack(delivery)
    assert not receives(channel, node, queue).redelivered
    channel.client.close()
    eventually(lambda: node.count(queue) == 1, "only the last message to be requeued")


@pytest.mark.parametrize(("method", "flags"), SETTLEMENTS.values(), ids=SETTLEMENTS)
def test_a_stale_settlement_is_dropped(proxy, relay, node, queue, method, flags):
    channel, stale = holding(proxy, node, queue, JOBS)
    with outage(proxy, relay):
        channel.send(method, delivery_tag=stale[0].delivery_tag, **flags)
    channel.deliveries(3)
    channel.send(method, delivery_tag=stale[2].delivery_tag, **flags)
    assert is_undisturbed(channel)
    assert settlements(relay) == []
    channel.close()
    eventually(lambda: node.count(queue) == 3, "all three to be requeued")


@pytest.mark.parametrize(("tag", "left"), [(5, [b"c"]), (0, [])], ids=["up-to-a-new-tag", "tag-0"])
def test_a_multiple_ack_over_the_loss_settles_the_new_deliveries(proxy, relay, node, queue, tag, left):
    channel, _ = holding(proxy, node, queue, JOBS)
    lose_links(proxy, relay)
    channel.deliveries(3)
    channel.ack(tag, multiple=True)
    assert is_undisturbed(channel)
    channel.client.close()
    eventually(lambda: node.consumers(queue) == 0)
    node.fill(queue, [b"end"])
    assert [message.body for message in node.take(queue, len(left) + 1)] == [*left, b"end"]


def test_tag_0_that_waited_out_the_loss_settles_nothing_newer(proxy, relay, node, queue):
    channel, _ = holding(proxy, node, queue, JOBS)
    with outage(proxy, relay):
        # The redeliveries arrive while this request waits for its answer, and the ack behind it.
        channel.send("queue.declare", queue=queue, passive=True)
        channel.ack(0, multiple=True)
        channel.client.channel()
    channel.deliveries(3)
    channel.expect("queue.declare-ok")
    assert is_undisturbed(channel)
    assert settlements(relay) == []


def test_a_wrong_tag_is_still_an_error(proxy, relay, node, queue):
    channel, _ = holding(proxy, node, queue, JOBS)
    lose_links(proxy, relay)
    channel.ack(channel.deliveries(3)[-1].delivery_tag + 1)
    assert channel.expect_closed().code == 406


def test_a_message_from_basic_get_is_stale_too(proxy, relay, node, queue):
    node.fill(queue, [b"job"])
    channel = proxy.connect().channel()
    stale = channel.get(queue, no_ack=False)
    lose_links(proxy, relay)
    again = eventually(lambda: channel.get(queue, no_ack=False))
    assert again.delivery_tag > stale.delivery_tag
    channel.ack(stale)
    assert is_undisturbed(channel)
    assert settlements(relay) == []

"""What becomes of publishes and transactions when their link is lost."""

import pytest

from harness import TO_BROKER, TO_PROXY, ChannelClosed, ConnectionClosed, Link, eventually
from harness.outage import HOLD_ALL, is_undisturbed, lose_links, outage, plugin, round_trip, told


@pytest.fixture
def nacking(start_proxy):
    return start_proxy(plugin("reconnect", in_doubt="nack"))


def publish_into_the_void(channel, relay, queue):
    """The link is cut as the publish passes, so the proxy sent it and the broker never saw it."""
    round_trip(channel)
    relay.before(TO_BROKER, "basic.publish", Link.cut)
    channel.publish(queue, b"lost")
    eventually(lambda: relay.triggered)


def test_in_doubt_nack_answers_each_publish_once_and_numbering_continues(nacking, relay, node, queue):
    channel = nacking.connect().channel(confirm=True)
    channel.publish_confirmed(queue, b"1")
    relay.hold(TO_PROXY)
    channel.publish_all(queue, [b"2", b"3", b"4"])
    eventually(lambda: node.count(queue) == 4, "the broker to store what will be nacked")
    with outage(nacking, relay):
        channel.publish_all(queue, [b"%d" % n for n in range(5, 205)], delivery_mode=2)
    # A multiple-ack that came ahead of the nacks, or a second answer, would show here.
    assert channel.confirms() == {n: n not in (2, 3, 4) for n in range(1, 205)}
    assert is_undisturbed(channel)
    assert [int(message.body) for message in node.take(queue, 204)] == list(range(1, 205))


def test_in_doubt_nack_does_not_send_again_what_never_arrived(nacking, relay, node, queue):
    channel = nacking.connect().channel(confirm=True)
    publish_into_the_void(channel, relay, queue)
    assert channel.confirms() == {1: False}
    channel.publish_confirmed(queue, b"retry")
    assert node.count(queue) == 1


def test_in_doubt_nack_gives_no_false_confirm_through_many_losses(nacking, relay, node, queue):
    channel = nacking.connect().channel(confirm=True)
    for _ in range(8):
        relay.before(TO_PROXY, "basic.ack", Link.cut)
        for _ in range(5):
            first = channel.published + 1
            channel.publish_all(queue, [b"%d" % n for n in range(first, first + 50)], delivery_mode=2)
        channel.confirms()
        channel.publish_confirmed(queue, b"%d" % (channel.published + 1))
    stored = [int(message.body) for message in node.take(queue, node.count(queue))]
    assert len(stored) == len(set(stored)), "the proxy published a message twice"
    assert {number for number, acked in channel.settled.items() if acked} <= set(stored)
    assert not all(channel.settled.values())


def test_a_broker_side_channel_that_nacks_is_replaced(proxy, relay, node, make_queue):
    """After a failover, RabbitMQ 3.10 can nack on one channel for good. A full queue stands in for that."""
    full, roomy = make_queue(arguments={"x-max-length": 0, "x-overflow": "reject-publish"}), make_queue()
    channel = proxy.connect().channel(confirm=True)

    def publish_to_both():
        channel.publish(full)
        channel.publish(roomy)
        channel.confirms()
        return len(relay.sent("confirm.select")) >= 3

    eventually(publish_to_both, "two replacements")
    assert channel.settled == {n: n % 2 == 0 for n in range(1, channel.published + 1)}
    assert node.count(roomy) == channel.published // 2 and is_undisturbed(channel)


def test_unconfirmed_publishes_at_risk_close_their_client_and_no_other(proxy, relay, queue):
    careful, careless = proxy.connect().channel(confirm=True), proxy.connect().channel()
    careful.publish_confirmed(queue)
    publish_into_the_void(careless, relay, queue)
    assert careless.client.expect_closed().code == 320
    careful.publish_confirmed(queue)


def test_keep_unconfirmed_keeps_that_client(start_proxy, relay, node, queue):
    channel = start_proxy(plugin("reconnect", keep_unconfirmed=True)).connect().channel()
    publish_into_the_void(channel, relay, queue)
    eventually(lambda: relay.open_links)
    channel.publish(queue, b"after")
    assert node.take(queue, 1)[0].body == b"after"
    assert is_undisturbed(channel)


def test_a_quiet_publisher_is_fenced_and_so_survives(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    channel.publish(queue, b"before")
    eventually(lambda: relay.received("channel.flow-ok"), "the fence")
    # Another client's reply on the same link shows that the proxy has read the fence's.
    round_trip(proxy.connect().channel())
    with outage(proxy, relay):
        channel.publish(queue, b"during")
    assert [message.body for message in node.take(queue, 2)] == [b"before", b"during"]
    assert is_undisturbed(channel)


@pytest.mark.parametrize("close", ["channel.close", "connection.close"])
def test_no_close_ok_for_a_publish_that_was_lost(proxy, relay, queue, close):
    channel = proxy.connect().channel()
    round_trip(channel)
    relay.before(TO_BROKER, "basic.publish", Link.hold)
    channel.publish(queue, b"lost")
    number = channel.number if close == "channel.close" else 0
    channel.client.send(close, number, reply_code=200)
    eventually(lambda: relay.triggered)
    assert channel.client.poll(f"{close}-ok", channel=number) is None
    relay.cut()
    with pytest.raises(ConnectionClosed) as told:
        channel.client.expect(f"{close}-ok", channel=number)
    assert told.value.code == 320


def test_a_message_that_the_client_is_still_sending_survives(proxy, relay, node, queue):
    channel, body = proxy.connect().channel(confirm=True), bytes(range(256)) * 2000
    frames = channel.message(queue, body)
    channel.client.write(frames[:200_000])
    lose_links(proxy, relay)
    channel.client.write(frames[200_000:])
    assert channel.confirms() == {1: True}
    assert node.take(queue, 1)[0].body == body


@pytest.mark.parametrize(
    ("way", "method", "stored"),
    [(TO_BROKER, "basic.publish", 0), (TO_BROKER, "tx.commit", 0), (TO_PROXY, "tx.commit-ok", 1)],
)
def test_a_client_with_an_open_transaction_is_told(proxy, relay, node, queue, way, method, stored):
    channel = proxy.connect().channel()
    channel.call("tx.select")
    relay.before(way, method, Link.cut)
    channel.publish(queue)
    if method != "basic.publish":
        channel.send("tx.commit")
    told(proxy, channel.client, "outcome")
    assert not channel.client.inbox[channel.number] and node.count(queue) == stored


@pytest.mark.parametrize("work", ["publish", "ack"])
def test_under_a_hold_rule_a_transaction_with_work_in_it_closes_its_channel(start_proxy, relay, node, queue, work):
    node.fill(queue, [b"job"])
    client = start_proxy(HOLD_ALL).connect()
    channel, other = client.channel(), client.channel()
    channel.call("tx.select")
    if work == "ack":
        channel.ack(channel.get(queue, no_ack=False))
    else:
        channel.publish(queue, b"first half")
    round_trip(channel)
    relay.cut()
    channel.publish(queue, b"second half")
    with pytest.raises(ChannelClosed) as closed:
        channel.call("tx.commit")
    assert closed.value.code == 406
    eventually(lambda: other.count(queue) == 1, "the queue to be as before the transaction")
    assert other.get(queue).body == b"job"


@pytest.mark.parametrize(("way", "method"), [(TO_BROKER, "tx.commit"), (TO_PROXY, "tx.commit-ok")])
def test_under_a_hold_rule_a_commit_of_unknown_outcome_closes_its_channel(start_proxy, relay, queue, way, method):
    channel = start_proxy(HOLD_ALL).connect().channel()
    channel.call("tx.select")
    channel.publish(queue)
    relay.before(way, method, Link.cut)
    with pytest.raises(ChannelClosed):
        channel.call("tx.commit")
    assert is_undisturbed(channel.client.channel())


@pytest.mark.parametrize(("ending", "stored"), [("tx.commit", 1), ("tx.rollback", 0)])
def test_a_channel_between_transactions_survives_and_stays_transactional(proxy, relay, node, queue, ending, stored):
    channel = proxy.connect().channel()
    channel.call("tx.select")
    channel.publish(queue)
    channel.call(ending)
    lose_links(proxy, relay)
    channel.publish(queue)
    channel.call("tx.rollback")
    channel.publish(queue)
    channel.call("tx.commit")
    assert node.count(queue) == stored + 1


@pytest.mark.parametrize("ack", ["the old tag", "all", "up to a new tag"])
def test_a_transaction_is_not_committed_without_its_stale_ack(start_proxy, relay, node, make_queue, ack):
    proxy = start_proxy(HOLD_ALL)
    source, target = make_queue(), make_queue()
    node.fill(source, [b"job"])
    channel = proxy.connect().channel()
    channel.call("tx.select")
    stale = channel.get(source, no_ack=False)
    lose_links(proxy, relay)
    channel.publish(target, b"result")
    if ack == "up to a new tag":
        node.fill(other := make_queue(), [b"another job"])
        channel.ack(channel.get(other, no_ack=False), multiple=True)
    else:
        channel.ack(0 if ack == "all" else stale, multiple=ack == "all")
    with pytest.raises(ChannelClosed):
        channel.call("tx.commit")
    assert node.count(target) == 0
    eventually(lambda: node.count(source) == 1)

"""A redelivery is matched with the delivery that the client still holds, which then settles it."""

import pytest

from harness import eventually
from harness.outage import (
    REATTACHED,
    holding,
    is_undisturbed,
    left_by,
    lose_links,
    outage,
    plugin,
    receives,
    take_over,
)
from harness.puppet import FIXTURE, WHOLE, change, rule, script, table

JOBS = [b"a", b"b", b"c"]
LONG = bytes(200_000)
LONG_GRACE = plugin("reconnect", grace="10m")


@pytest.fixture(params=["classic", "quorum"])
def any_queue(request, make_queue):
    return make_queue(request.param)


def test_a_worker_sees_each_job_once_and_holds_no_more_than_its_prefetch(proxy, relay, node, any_queue):
    jobs = [b"%02d" % number for number in range(13)]
    channel, held = holding(proxy, node, any_queue, jobs[:10])
    node.fill(any_queue, jobs[10:])
    for losses in (1, 2, 3):
        with outage(proxy, relay):
            eventually(lambda: node.count(any_queue) == 13)
        proxy.wait_for_metric(REATTACHED, 10 * losses)
        assert is_undisturbed(channel)
    for delivery in held[:9]:
        channel.ack(delivery)
    rest = channel.deliveries(3)
    assert [(it.body, it.delivery_tag) for it in rest] == [(b"10", 11), (b"11", 12), (b"12", 13)]
    channel.ack(rest[1])
    assert left_by(channel, node, any_queue) == [b"09", b"10", b"12"]


@pytest.mark.parametrize("when", ["in the outage", "after it"])
@pytest.mark.parametrize(
    ("method", "flags", "left", "dead"),
    [
        ("basic.ack", {}, [b"a", b"c"], []),
        ("basic.ack", {"multiple": True}, [b"c"], []),
        ("basic.ack", {"multiple": True, "delivery_tag": 0}, [], []),
        ("basic.nack", {"multiple": True}, [b"c"], [b"a", b"b"]),
        ("basic.reject", {}, [b"a", b"c"], [b"b"]),
    ],
    ids=["ack", "ack-multiple", "ack-all", "nack-multiple", "reject"],
)
def test_a_settlement_by_the_old_tag_is_applied(proxy, relay, node, make_queue, when, method, flags, left, dead):
    grave = make_queue()
    queue = make_queue(arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": grave})
    channel, _ = holding(proxy, node, queue, JOBS)
    settlement = channel.frame(method, **{"delivery_tag": 2} | flags)
    with outage(proxy, relay):
        if when == "in the outage":
            channel.client.write(settlement)
            channel.client.channel()
    proxy.wait_for_metric(REATTACHED, 3)
    if when == "after it":
        channel.client.write(settlement)
    assert left_by(channel, node, queue) == left
    eventually(lambda: node.count(grave) == len(dead))
    assert not dead or sorted(message.body for message in node.take(grave, len(dead))) == dead


def test_a_job_that_was_given_back_in_the_outage_comes_again(proxy, relay, node, any_queue):
    channel, held = holding(proxy, node, any_queue, JOBS)
    with outage(proxy, relay):
        channel.send("basic.nack", delivery_tag=held[1].delivery_tag, requeue=True)
    again = channel.delivery()
    assert (again.body, again.redelivered, again.delivery_tag) == (b"b", True, 4)
    channel.ack(again)
    assert left_by(channel, node, any_queue) == [b"a", b"c"]


@pytest.mark.parametrize(("multiple", "left"), [(False, [b"a", b"c"]), (True, [b"c"])], ids=["one", "multiple"])
def test_they_may_come_back_in_any_order(start_proxy, relay, node, any_queue, multiple, left):
    proxy = start_proxy(LONG_GRACE)
    channel, held = holding(proxy, node, any_queue, JOBS)
    with outage(proxy, relay):
        rival, taken = take_over(node, any_queue, 3)
    for count, job in enumerate(sorted(taken, key=lambda it: it.body, reverse=True), 1):
        rival.send("basic.reject", delivery_tag=job.delivery_tag, requeue=True)
        proxy.wait_for_metric(REATTACHED, count)
    # At the broker c now comes first, so passing on a multiple-ack would cover it.
    channel.ack(held[1], multiple=multiple)
    assert left_by(channel, node, any_queue) == left


def test_a_multiple_ack_covers_old_and_new_deliveries(proxy, relay, node, any_queue):
    node.fill(any_queue, JOBS)
    channel = proxy.connect().channel()
    channel.consume(any_queue, prefetch=10)
    channel.deliveries(3)
    lose_links(proxy, relay)
    proxy.wait_for_metric(REATTACHED, 3)
    covered, beyond = (receives(channel, node, any_queue) for _ in range(2))
    channel.ack(covered, multiple=True)
    assert left_by(channel, node, any_queue) == [beyond.body]


def test_twins_stand_in_for_one_another_and_each_is_handled(proxy, relay, node, any_queue):
    channel, held = holding(proxy, node, any_queue, [b"twin"] * 3)
    node.fill(any_queue, [b"twin"] * 2)
    with outage(proxy, relay):
        channel.ack(held[2])
        eventually(lambda: node.count(any_queue) == 5)
    proxy.wait_for_metric(REATTACHED, 3)
    channel.ack(held[0])
    assert [it.delivery_tag for it in channel.deliveries(2)] == [4, 5]
    assert left_by(channel, node, any_queue) == [b"twin"] * 3


def test_a_twin_that_is_no_redelivery_is_shown(proxy, relay, node, any_queue):
    channel, [held] = holding(proxy, node, any_queue, [b"twin"])
    with outage(proxy, relay):
        take_over(node, any_queue, 1)
        channel.ack(held)
        node.fill(any_queue, [b"twin"])
    fresh = channel.delivery()
    assert (fresh.body, fresh.redelivered) == (b"twin", False) and proxy.metric(REATTACHED) == 0


@pytest.mark.parametrize(
    ("body", "properties"),
    [(LONG + b"2", {}), (LONG + b"1", {"message_id": "2"}), (LONG + b"1", {"headers": {"n": 2}})],
    ids=["last byte", "property", "header"],
)
def test_a_redelivery_that_differs_is_shown(proxy, relay, node, queue, body, properties):
    channel, [held] = holding(proxy, node, queue, [LONG + b"1"])
    with outage(proxy, relay):
        take_over(node, queue, 1)
        channel.ack(held)
        node.fill(queue, [body], **properties)
        take_over(node, queue, 1)[0].close()
    other = channel.delivery()
    assert (other.body, other.properties, other.redelivered) == (body, properties, True)


def test_the_same_message_in_another_queue_is_no_match(proxy, relay, node, make_queue):
    first, second, direct = make_queue(), make_queue(), node.connect().channel(confirm=True)
    for queue in first, second:
        direct.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=first)
    channel = proxy.connect().channel()
    tags = [channel.consume(queue, prefetch=1) for queue in (first, second)]
    with outage(proxy, relay):
        eventually(lambda: node.consumers(first) == node.consumers(second) == 0)
        direct.publish_confirmed(first, b"job", exchange="amq.direct")
        rival, _ = take_over(node, second, 1)
    held = channel.delivery()
    with outage(proxy, relay):
        take_over(node, first, 1)
        channel.ack(held)
        rival.close()
    assert (held.consumer_tag, channel.delivery().consumer_tag) == tuple(tags)


def test_what_went_elsewhere_counts_against_the_prefetch(start_proxy, relay, node, any_queue):
    proxy = start_proxy(LONG_GRACE)
    channel, held = holding(proxy, node, any_queue, JOBS)
    with outage(proxy, relay):
        take_over(node, any_queue, 3)
        node.fill(any_queue, [b"d", b"e", b"f", b"g"])
    assert channel.poll() is None
    lose_links(proxy, relay)
    assert channel.poll() is None
    for delivery in held:
        channel.ack(delivery)
        assert channel.delivery().body not in JOBS and channel.poll(timeout=0.1) is None


def test_a_message_from_basic_get_is_not_got_twice(proxy, relay, node, any_queue):
    node.fill(any_queue, [b"a", b"b"])
    channel = proxy.connect().channel()
    held = channel.get(any_queue, no_ack=False)
    with outage(proxy, relay):
        eventually(lambda: node.count(any_queue) == 2)
    assert channel.get(any_queue, no_ack=False).body == b"b"
    assert channel.get(any_queue, no_ack=False) is None
    channel.ack(held)
    assert proxy.metric(REATTACHED) == 1
    channel.close()
    eventually(lambda: node.count(any_queue) == 1)
    assert node.take(any_queue, 1)[0].body == b"b"


@pytest.mark.parametrize(
    "edit",
    [rule("delivery", {"number": "n"}), rule("delivery", verdict=change(body=list(b"redacted")))],
    ids=["a new header each time", "one body for all"],
)
def test_a_plugin_that_changes_deliveries_does_not_spoil_the_match(start_proxy, relay, node, queue, edit):
    proxy = start_proxy(table(script(edit, deliveries=WHOLE), path=FIXTURE))
    channel, held = holding(proxy, node, queue, JOBS)
    assert held[1].body == b"redacted" or held[1].properties["headers"] == {"n": 2}
    lose_links(proxy, relay)
    proxy.wait_for_metric(REATTACHED, 3)
    channel.ack(held[1])
    assert left_by(channel, node, queue) == [b"a", b"c"]


@pytest.mark.parametrize("tag", [1, 4], ids=["acked twice", "never given"])
def test_a_wrong_tag_settles_nothing(proxy, relay, node, queue, tag):
    channel, held = holding(proxy, node, queue, JOBS)
    lose_links(proxy, relay)
    proxy.wait_for_metric(REATTACHED, 3)
    channel.ack(held[0])
    channel.ack(tag)
    if tag == 4:
        assert channel.expect_closed().code == 406
        channel = channel.client.channel()
    assert left_by(channel, node, queue) == [b"b", b"c"]

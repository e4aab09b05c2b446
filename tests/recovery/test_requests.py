"""A request that awaits its reply when the link is lost gets one answer."""

import pytest

from harness import TO_BROKER, TO_PROXY, ChannelClosed, ConnectionClosed, Link, eventually
from harness.outage import HOLD_ALL, is_undisturbed, plugin, receives, round_trip, told

HARMLESS = {
    "queue.declare": lambda queue: {"queue": queue, "durable": True},
    "queue.bind": lambda queue: {"queue": queue, "exchange": "amq.direct", "routing_key": queue},
    "queue.unbind": lambda queue: {"queue": queue, "exchange": "amq.direct", "routing_key": queue},
    "exchange.declare": lambda _: {"exchange": "amq.topic", "passive": True},
    "basic.qos": lambda _: {"prefetch_count": 3},
    "confirm.select": lambda _: {},
    "tx.select": lambda _: {},
}
DESTRUCTIVE = {"queue.purge": {}, "queue.delete": {}, "basic.get": {"no_ack": True}}


@pytest.fixture(params=["request lost", "reply lost"])
def cut_at(request, relay):
    def arm(method):
        way, name = (TO_BROKER, method) if request.param == "request lost" else (TO_PROXY, f"{method}-ok")
        relay.before(way, name, Link.cut)

    yield arm
    eventually(lambda: relay.triggered, "the link to be cut")


def test_harmless_requests_are_sent_again(proxy, relay, queue, cut_at):
    for method, fields in HARMLESS.items():
        with proxy.connect() as client:
            channel = client.channel()
            round_trip(channel)
            cut_at(method)
            channel.call(method, **fields(queue))
            assert relay.triggered and is_undisturbed(channel), method


def test_a_consume_makes_one_consumer(proxy, node, queue, cut_at):
    channel = proxy.connect().channel()
    cut_at("basic.consume")
    tag = channel.consume(queue, prefetch=1)
    eventually(lambda: node.consumers(queue) == 1)
    assert receives(channel, node, queue).consumer_tag == tag
    assert is_undisturbed(channel)


def test_a_cancel_leaves_no_consumer(proxy, node, queue, cut_at):
    channel = proxy.connect().channel()
    tag = channel.consume(queue)
    cut_at("basic.cancel")
    assert channel.call("basic.cancel", consumer_tag=tag).consumer_tag == tag
    assert is_undisturbed(channel)
    eventually(lambda: node.consumers(queue) == 0)


def test_a_close_is_answered(proxy, node, queue, cut_at):
    channel = proxy.connect().channel()
    channel.consume(queue)
    cut_at("channel.close")
    channel.close()
    eventually(lambda: node.consumers(queue) == 0)
    eventually(lambda: is_undisturbed(channel.client.channel()) and proxy.metric("amqplug_links_lost_total"))


def test_a_server_named_declare_gives_a_queue_that_works(proxy, node, cut_at):
    channel = proxy.connect().channel()
    cut_at("queue.declare")
    queue = channel.declare(exclusive=True)
    channel.consume(queue)
    receives(channel, node, queue)


@pytest.mark.parametrize("method", DESTRUCTIVE)
def test_the_author_of_a_request_that_destroys_messages_is_told(proxy, relay, node, queue, cut_at, method):
    node.fill(queue, [b"a", b"b"])
    channel = proxy.connect().channel()
    cut_at(method)
    channel.send(method, queue=queue, **DESTRUCTIVE[method])
    told(proxy, channel.client, "outcome")
    assert not channel.client.inbox[channel.number]
    cut = eventually(lambda: relay.triggered)
    assert not any(link.sent(method) for link in relay.links if link is not cut)


@pytest.mark.parametrize("method", DESTRUCTIVE)
def test_under_a_hold_rule_it_closes_its_channel_and_is_not_repeated(start_proxy, relay, node, queue, cut_at, method):
    node.fill(queue, [b"a", b"b"])
    channel = start_proxy(HOLD_ALL).connect().channel()
    cut_at(method)
    with pytest.raises(ChannelClosed) as closed:
        channel.call(method, queue=queue, **DESTRUCTIVE[method])
    assert closed.value.code == 406
    assert is_undisturbed(channel.client.channel())
    assert not channel.client.inbox[channel.number]
    cut = eventually(lambda: relay.triggered)
    assert not any(link.sent(method) for link in relay.links if link is not cut)


def test_after_a_close_for_a_mistake_its_author_meets_the_error_alone(proxy, relay, queue):
    innocent, author = proxy.connect().channel(confirm=True), proxy.connect().channel()
    innocent.publish_confirmed(queue)
    closed = []

    def object_to_it(link):
        closed.append(link)
        link.force_close(541, "INTERNAL_ERROR")
        relay.before(TO_BROKER, "queue.bind", object_to_it)

    relay.before(TO_BROKER, "queue.bind", object_to_it)
    with pytest.raises(ConnectionClosed) as error:
        author.call("queue.bind", queue=queue, exchange="amq.direct")
    assert (error.value.code, error.value.text) == (541, "INTERNAL_ERROR")
    innocent.publish_confirmed(queue)
    shared, private = closed
    assert shared.sent("basic.publish") and not private.sent("confirm.select")


@pytest.mark.parametrize("in_doubt", ["resend", "nack"])
def test_a_publisher_that_may_have_closed_a_shared_link_stays_off_the_next(
    start_proxy, relay, make_bystander, in_doubt
):
    proxy = start_proxy(plugin("reconnect", in_doubt=in_doubt))
    author = proxy.connect().channel(confirm=True)
    relay.before(TO_BROKER, "basic.publish", lambda link: link.force_close(541, "INTERNAL_ERROR"))
    author.publish("first try")
    assert author.confirms() == {1: in_doubt == "resend"}
    assert author.poll(timeout=1.5) is None
    bystander = make_bystander(proxy)
    author.publish_confirmed("second try")
    for attempt in "first try", "second try":
        assert not bystander.link.sent("basic.publish", routing_key=attempt)
    assert relay.sent("basic.publish", routing_key="second try")


def test_after_a_close_for_anothers_mistake_a_request_succeeds(proxy, relay, queue):
    channel = proxy.connect().channel()
    relay.before(TO_BROKER, "queue.bind", lambda link: link.force_close(541, "INTERNAL_ERROR"))
    channel.call("queue.bind", queue=queue, exchange="amq.direct")
    assert relay.triggered and is_undisturbed(channel)

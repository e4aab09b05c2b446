"""Who is told of a loss, and who, though much like them, is kept."""

import select

import pytest

from harness import PATIENCE, TO_BROKER, ConnectionClosed, Disconnected, Link, eventually, stays, unique
from harness.outage import (
    CLOSED,
    HOLD_ALL,
    REATTACHED,
    announce,
    begin_outage,
    holding,
    is_undisturbed,
    lose_links,
    outage,
    plugin,
    receives,
    round_trip,
    take_over,
    told,
)

JOBS = [b"a", b"b", b"c"]
DIRECT = "amq.rabbitmq.reply-to"


def lose_for_good(relay):
    """With no broker to come back to, only a decision at the loss itself closes a client this soon."""
    relay.refuse()
    relay.cut()


def test_the_socket_is_reset_so_that_a_client_that_only_writes_finds_out(proxy, relay, queue):
    channel = proxy.connect().channel()
    round_trip(channel)
    relay.before(TO_BROKER, "basic.publish", Link.cut)
    channel.publish(queue, b"in doubt")
    watch = select.poll()
    watch.register(channel.client.socket, select.POLLERR)
    assert watch.poll(PATIENCE * 1000), "the socket was not reset"
    with pytest.raises(ConnectionError):
        channel.publish(queue, b"would be lost unseen")
    told(proxy, channel.client, "unconfirmed")


@pytest.mark.parametrize(("product", "count"), [("py-amqp", 1), ("Bunny", 2), ("AMQPLib", 2)])
def test_a_library_that_drops_its_work_is_told_at_once(proxy, relay, node, queue, product, count):
    channel, _ = holding(proxy, node, queue, JOBS[:count], properties={"product": product})
    lose_for_good(relay)
    told(proxy, channel.client, "library")
    eventually(lambda: node.count(queue) == count)


@pytest.mark.parametrize(("product", "count"), [("py-amqp", 0), ("Bunny", 1), ("AMQPLib", 1), ("Pika", 3)])
def test_one_that_would_drop_nothing_is_kept(proxy, relay, node, queue, product, count):
    channel, _ = holding(proxy, node, queue, JOBS[:count], properties={"product": product})
    lose_links(proxy, relay)
    proxy.wait_for_metric(REATTACHED, count)
    assert channel.poll(timeout=0.5) is None and is_undisturbed(channel)


def test_a_holder_of_dramatiqs_delayed_jobs_is_told_at_once(proxy, relay, node):
    direct = node.connect().channel()
    delayed = direct.declare(unique("default") + ".DQ", durable=True)
    channel, _ = holding(proxy, node, delayed, [b"later"])
    lose_for_good(relay)
    told(proxy, channel.client, "library")
    direct.call("queue.delete", queue=delayed)


def test_a_transactional_channel_that_holds_a_delivery_is_told(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    channel.call("tx.select")
    channel.consume(queue)
    receives(channel, node, queue)
    lose_for_good(relay)
    told(proxy, channel.client, "deliveries")


def test_a_channel_with_more_deliveries_than_are_tracked_is_told(start_proxy, node, queue, user):
    proxy, count = start_proxy(upstream=node.url), 65_537
    channel = proxy.connect(**user).channel()
    channel.consume(queue)
    with node.connect() as direct:
        direct.write(direct.channel().message(queue) * count)
    channel.deliveries(count)
    node.close_connections(user["user"])
    told(proxy, channel.client, "deliveries")


def test_a_client_with_more_durable_topology_than_is_kept_is_told(proxy, relay, queue):
    channel = proxy.connect().channel()
    channel.declare(queue, durable=True)
    for number in range(150):
        channel.call("queue.bind", queue=queue, exchange="amq.direct", arguments={"padding": f"{number:60000}"})
    lose_for_good(relay)
    told(proxy, channel.client, "topology")


def caller(proxy, node, queue, address):
    """A client that has sent two requests and had one reply. Also gives where the other should go."""
    channel = proxy.connect().channel(confirm=True)
    inbox = channel.declare(exclusive=True) if address == "exclusive" else address
    channel.consume(inbox, no_ack=True)
    for _ in range(2):
        channel.publish_confirmed(queue, b"request", reply_to=inbox)
    first, second = (request.properties["reply_to"] for request in node.take(queue, 2))
    receives(channel, node, first)
    return channel, second


@pytest.mark.parametrize("address", ["exclusive", DIRECT])
def test_a_caller_whose_reply_cannot_come_is_told(proxy, relay, node, queue, address):
    channel, _ = caller(proxy, node, queue, address)
    lose_for_good(relay)
    told(proxy, channel.client, "reply")


@pytest.mark.parametrize("address", ["exclusive", DIRECT])
def test_a_caller_that_has_had_all_its_replies_is_kept(proxy, relay, node, queue, address):
    channel, pending = caller(proxy, node, queue, address)
    receives(channel, node, pending)
    lose_links(proxy, relay)
    assert is_undisturbed(channel)


def test_a_caller_with_a_durable_reply_queue_is_kept_and_answered(proxy, relay, node, make_queue):
    channel, pending = caller(proxy, node, make_queue(), make_queue())
    lose_links(proxy, relay)
    receives(channel, node, pending)


def test_a_request_older_than_reply_timeout_awaits_nothing(start_proxy, relay, node, queue):
    proxy = start_proxy(plugin("reconnect", reply_timeout="300ms"))
    channel, _ = caller(proxy, node, queue, "exclusive")
    assert channel.poll(timeout=0.5) is None
    lose_links(proxy, relay)
    assert is_undisturbed(channel)


def ask(channel, node, queue, inbox, replies):
    """Sends a request with a new correlation id, and takes that many replies to it."""
    correlation_id = unique("call")
    channel.publish_confirmed(queue, reply_to=inbox, correlation_id=correlation_id)
    node.fill(inbox, [b"reply"] * replies, correlation_id=correlation_id)
    channel.deliveries(replies)


def test_later_calls_do_not_keep_an_unanswered_one_waiting(start_proxy, relay, node, queue):
    proxy = start_proxy(plugin("reconnect", reply_timeout="2s"))
    channel = proxy.connect().channel(confirm=True)
    channel.consume(inbox := channel.declare(exclusive=True), no_ack=True)
    ask(channel, node, queue, inbox, replies=0)
    for _ in range(5):
        assert channel.poll(timeout=0.45) is None
        ask(channel, node, queue, inbox, replies=1)
    lose_links(proxy, relay)
    assert is_undisturbed(channel)


def test_several_replies_to_one_call_do_not_answer_another(proxy, relay, node, queue):
    channel = proxy.connect().channel(confirm=True)
    channel.consume(inbox := channel.declare(exclusive=True), no_ack=True)
    ask(channel, node, queue, inbox, replies=0)
    ask(channel, node, queue, inbox, replies=3)
    lose_for_good(relay)
    told(proxy, channel.client, "reply")


@pytest.mark.parametrize("has_id", [False, True], ids=["it has none", "it has another"])
def test_a_reply_that_matches_no_call_answers_one_with_no_correlation_id(proxy, relay, node, queue, has_id):
    channel = proxy.connect().channel(confirm=True)
    channel.consume(inbox := channel.declare(exclusive=True), no_ack=True)
    channel.publish_confirmed(queue, reply_to=inbox, message_id="m1", **({"correlation_id": "c1"} if has_id else {}))
    node.fill(inbox, [b"reply"], correlation_id="m1")
    channel.delivery()
    if has_id:
        lose_for_good(relay)
        told(proxy, channel.client, "reply")
    else:
        lose_links(proxy, relay)
        assert is_undisturbed(channel)


def single_active(proxy, node, make_queue, kind):
    arguments = {"x-single-active-consumer": True, "x-queue-type": kind}
    queue = make_queue(kind, arguments)
    with proxy.connect() as declarer:
        declarer.channel().declare(queue, durable=True, arguments=arguments)
    return queue, holding(proxy, node, queue, [b"job"])[0]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_single_active_consumer_whose_job_went_to_the_standby_gets_no_grace(
    start_proxy, relay, node, make_queue, kind
):
    proxy = start_proxy(plugin("reconnect", grace="10m"))
    queue, channel = single_active(proxy, node, make_queue, kind)
    standby = node.connect().channel()
    standby.consume(queue)
    relay.cut()
    assert standby.delivery().body == b"job"
    told(proxy, channel.client, "deliveries")


def test_one_with_no_standby_is_kept(proxy, relay, node, make_queue):
    _, channel = single_active(proxy, node, make_queue, "classic")
    lose_links(proxy, relay)
    proxy.wait_for_metric(REATTACHED, 1)
    assert channel.poll(timeout=0.6) is None and is_undisturbed(channel)


def robbed(proxy, relay, node, queue, jobs):
    """A worker whose deliveries have all gone to another."""
    channel, held = holding(proxy, node, queue, jobs)
    with outage(proxy, relay):
        take_over(node, queue, len(jobs))
    return channel, held


def test_a_worker_that_sits_on_jobs_that_went_elsewhere_is_told_after_the_grace(proxy, relay, node, queue):
    channel, _ = robbed(proxy, relay, node, queue, JOBS)
    assert channel.poll(timeout=1) is None
    told(proxy, channel.client, "deliveries")


def test_one_that_works_them_off_is_kept(start_proxy, relay, node, queue):
    proxy = start_proxy(plugin("reconnect", grace="1500ms"))
    channel, held = robbed(proxy, relay, node, queue, [b"%d" % number for number in range(12)])
    for delivery in held:
        channel.ack(delivery)
        assert channel.poll(timeout=0.2) is None
    receives(channel, node, queue)


def test_one_in_the_middle_of_its_one_job_is_kept(start_proxy, relay, node, queue):
    proxy = start_proxy(plugin("reconnect", grace="100ms"))
    channel, [job] = robbed(proxy, relay, node, queue, [b"long job"])
    assert channel.poll(timeout=1) is None
    channel.ack(job)
    receives(channel, node, queue)


def test_one_whose_jobs_came_back_may_take_its_time(start_proxy, relay, node, queue):
    proxy = start_proxy(plugin("reconnect", grace="1s"))
    channel, _ = holding(proxy, node, queue, JOBS)
    lose_links(proxy, relay)
    assert channel.poll(timeout=1.5) is None and is_undisturbed(channel)


def test_a_consumer_whose_queue_is_gone_is_told_with_the_brokers_error(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    channel.consume(queue)
    with outage(proxy, relay):
        node.connect().channel().call("queue.delete", queue=queue)
    text = told(proxy, channel.client, "not_restored").text
    assert "NOT_FOUND" in text and queue in text


def lose_lock(proxy, relay, node, queue, lock, loss):
    """Gives a client that had an exclusive queue or consumer, and the rival that took it when the link was lost."""
    method, name = ("queue.declare", unique("lock")) if lock == "queue" else ("basic.consume", queue)
    channel, rival = proxy.connect().channel(), node.connect().channel()
    channel.call(method, queue=name, exclusive=True)
    relay.hold(TO_BROKER)
    loss(relay.link_of(method))
    eventually(lambda: not node.exists(name) if lock == "queue" else node.consumers(name) == 0)
    rival.call(method, queue=name, exclusive=True)
    relay.resume()
    return channel, rival


@pytest.mark.parametrize("loss", [Link.force_close, Link.cut], ids=["after a close", "after a reset"])
@pytest.mark.parametrize(("lock", "error"), [("queue", "RESOURCE_LOCKED"), ("consumer", "ACCESS_REFUSED")])
def test_the_first_owner_of_a_lock_that_another_has_taken_is_told(start_proxy, relay, node, queue, lock, error, loss):
    proxy = start_proxy(plugin("reconnect", give_up_after="10m"), workers=1)
    channel, _ = lose_lock(proxy, relay, node, queue, lock, loss)
    # Had the broker gone silent, it would be 45 s.
    channel.client.expect_closed(timeout=30)
    assert error in told(proxy, channel.client, "not_restored").text


@pytest.mark.parametrize(("lock", "granted"), [("queue", "queue.declare-ok"), ("consumer", "basic.consume-ok")])
def test_under_a_hold_rule_a_lock_is_tried_for_longer(start_proxy, relay, node, queue, lock, granted):
    channel, rival = lose_lock(start_proxy(HOLD_ALL, workers=1), relay, node, queue, lock, Link.cut)
    assert channel.poll(timeout=7) is None
    rival.client.close()
    eventually(lambda: len(relay.received(granted)) >= 2, "the lock to be had again")
    assert is_undisturbed(channel)


def subscriber_without_its_exchange(proxy, relay, node):
    direct, channel, exchange = node.connect().channel(), proxy.connect().channel(), unique("exchange")
    direct.call("exchange.declare", exchange=exchange, type="fanout", auto_delete=True)
    inbox = channel.declare(exclusive=True)
    channel.call("queue.bind", queue=inbox, exchange=exchange)
    channel.consume(inbox)
    begin_outage(proxy, relay)
    eventually(lambda: not node.exists(inbox))
    direct.call("exchange.delete", exchange=exchange)
    relay.resume()
    eventually(lambda: len(relay.received("channel.close", reply_code=404)) >= 3, "several tries")
    return channel, exchange


def test_a_binding_waits_for_its_exchange(proxy, relay, node):
    channel, exchange = subscriber_without_its_exchange(proxy, relay, node)
    node.connect().channel().call("exchange.declare", exchange=exchange, type="fanout", auto_delete=True)
    proxy.wait_for_metric("amqplug_held_clients", 0)
    assert announce(node, exchange, "") and channel.expect().body == b"news"
    assert proxy.metric(CLOSED) == 0


def test_a_subscriber_whose_exchange_stays_away_is_told(proxy, relay, node):
    channel, exchange = subscriber_without_its_exchange(proxy, relay, node)
    assert channel.poll(timeout=3) is None
    assert exchange in told(proxy, channel.client, "not_restored").text
    tries = len(relay.sent("queue.bind"))
    stays(lambda: len(relay.sent("queue.bind")) == tries < 200, "no more tries", 0.5)


def test_bunny_is_refused_in_an_outage_with_no_close_method(proxy, relay, user):
    round_trip(proxy.connect().channel())
    with outage(proxy, relay), pytest.raises(Disconnected):
        proxy.connect(**user, properties={"product": "Bunny"})
    round_trip(proxy.connect(**user, properties={"product": "Bunny"}).channel())


def test_bunny_still_hears_of_a_wrong_password(proxy):
    with pytest.raises(ConnectionClosed, match="403"):
        proxy.connect(password="wrong", properties={"product": "Bunny"})

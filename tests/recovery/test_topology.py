"""The queues, exchanges and bindings that a restored client needs, and the races in declaring them again."""

import time

import pytest

from harness import TO_BROKER, ChannelClosed, eventually, unique
from harness.outage import HOLD_ALL, announce, begin_outage, is_undisturbed, lose_links, outage, receives


def subscriber(proxy, name="", **flags):
    channel, key = proxy.connect().channel(), unique("key")
    queue = channel.declare(name, **flags)
    channel.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=key)
    channel.consume(queue, no_ack=True)
    return channel, queue, key


@pytest.mark.parametrize("flag", ["exclusive", "auto_delete"])
def test_a_server_named_queue_keeps_the_name_its_client_knows(proxy, relay, node, flag):
    channel, queue, key = subscriber(proxy, **{flag: True})
    other = channel.client.channel(confirm=True)
    for _ in range(2):
        lose_links(proxy, relay)
        assert announce(node, "amq.direct", key)
        assert channel.delivery().body == b"news"
        assert other.declare(queue, passive=True) == queue
        other.publish_confirmed(queue, b"to myself", mandatory=True)
        assert channel.delivery().body == b"to myself"
    other.call("queue.unbind", queue=queue, exchange="amq.direct", routing_key=key)
    eventually(lambda: not announce(node, "amq.direct", key))
    other.call("queue.purge", queue=queue)
    other.call("queue.delete", queue=queue)
    channel.expect("basic.cancel")


def test_reply_to_is_translated_and_the_old_address_is_gone(proxy, relay, node, queue):
    channel, inbox, _ = subscriber(proxy, exclusive=True)
    lose_links(proxy, relay)
    properties = {"correlation_id": "7", "headers": {"a": 1}, "message_id": "m"}
    channel.publish(queue, b"request", reply_to=inbox, **properties)
    request = node.take(queue, 1)[0]
    address = request.properties.pop("reply_to")
    assert address != inbox and request.properties == properties
    receives(channel, node, address)
    eventually(lambda: not node.exists(inbox))


def test_direct_reply_to_works_again(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    channel.consume("amq.rabbitmq.reply-to", no_ack=True)
    lose_links(proxy, relay)
    channel.publish(queue, b"request", reply_to="amq.rabbitmq.reply-to")
    receives(channel, node, node.take(queue, 1)[0].properties["reply_to"])


def test_an_empty_name_still_means_the_last_queue_declared(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    channel.declare(queue, passive=True)
    lose_links(proxy, relay)
    channel.consume("")
    receives(channel, node, queue)


@pytest.mark.parametrize("flag", ["exclusive", "auto_delete"])
def test_a_named_queue_returns_while_the_broker_is_still_removing_it(proxy, relay, node, flag):
    channel, _, key = subscriber(proxy, unique("queue"), **{flag: True})
    for losses in range(1, 16):
        relay.cut()
        proxy.wait_for_metric("amqplug_recoveries_total", losses)
        assert announce(node, "amq.direct", key)
        assert channel.expect().body == b"news"


def test_a_locked_exclusive_queue_is_waited_for(proxy, relay, node):
    channel, queue, key = subscriber(proxy, unique("queue"), exclusive=True)
    begin_outage(proxy, relay)
    eventually(lambda: not node.exists(queue))
    # Stands for the old connection, whose end the broker has not noticed yet.
    with node.connect() as ghost:
        ghost.channel().declare(queue, exclusive=True)
        relay.resume()
        eventually(lambda: len(relay.received("channel.close", reply_code=405)) >= 3, "several tries")
    proxy.wait_for_metric("amqplug_held_clients", 0)
    assert announce(node, "amq.direct", key)
    assert channel.expect().body == b"news"


def test_an_exclusive_consumer_waits_for_its_own_ghost(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    channel.consume(queue, exclusive=True)
    begin_outage(proxy, relay)
    eventually(lambda: node.consumers(queue) == 0)
    with node.connect() as ghost:
        ghost.channel().consume(queue, exclusive=True)
        relay.resume()
        eventually(lambda: len(relay.received("channel.close", reply_code=403)) >= 2, "several tries")
    eventually(lambda: not channel.poll(timeout=0) and proxy.metric("amqplug_held_clients") == 0)
    receives(channel, node, queue)


@pytest.mark.parametrize("step", ["queue.bind", "basic.consume"])
def test_an_auto_delete_queue_that_vanishes_after_declare_ok_is_declared_again(proxy, relay, node, step):
    channel, queue, key = subscriber(proxy, unique("queue"), auto_delete=True)
    direct = node.connect().channel()
    with outage(proxy, relay):
        relay.before(TO_BROKER, step, lambda _: direct.call("queue.delete", queue=queue))
    assert relay.triggered
    assert announce(node, "amq.direct", key)
    assert channel.expect().body == b"news"


def test_auto_delete_exchanges_and_their_bindings_return(proxy, relay, node):
    channel, outer, inner = proxy.connect().channel(), unique("outer"), unique("inner")
    for exchange in (outer, inner):
        channel.call("exchange.declare", exchange=exchange, type="topic", auto_delete=True)
    channel.call("exchange.bind", source=outer, destination=inner, routing_key="a.*")
    queue = channel.declare(exclusive=True, arguments={"x-max-length": 5})
    channel.call("queue.bind", queue=queue, exchange=inner, routing_key="*.b")
    channel.consume(queue)
    with outage(proxy, relay):
        eventually(lambda: not node.exists(queue))
    assert [announce(node, outer, key) for key in ("a.b", "a.x", "x.b")] == [True, False, False]
    assert channel.delivery().routing_key == "a.b"
    assert relay.sent("queue.declare")[-1].arguments == {"x-max-length": 5}


@pytest.mark.parametrize("declarer_stays", [True, False])
def test_a_binding_to_another_clients_transient_exchange_returns_or_is_missed(
    start_proxy, relay, node, queue, declarer_stays
):
    proxy = start_proxy("" if declarer_stays else HOLD_ALL)
    worker, declarer, exchange = proxy.connect().channel(), proxy.connect().channel(), unique("exchange")
    declarer.call("exchange.declare", exchange=exchange, type="fanout")
    worker.call("queue.bind", queue=queue, exchange=exchange)
    worker.consume(queue)
    if not declarer_stays:
        declarer.client.close()
    direct = node.connect().channel()
    with outage(proxy, relay):
        # As a restart would.
        direct.call("exchange.delete", exchange=exchange)
    if declarer_stays:
        assert announce(node, exchange, "")
    assert worker.expect().name == ("basic.deliver" if declarer_stays else "basic.cancel")
    direct.call("exchange.delete", exchange=exchange)


def test_held_publishes_wait_for_a_subscribers_queue_but_not_for_long(proxy, relay, node, queue):
    _, locked, _ = subscriber(proxy, unique("queue"), exclusive=True)
    publisher = proxy.connect().channel(confirm=True)
    begin_outage(proxy, relay)
    eventually(lambda: not node.exists(locked))
    with node.connect() as ghost:
        ghost.channel().declare(locked, exclusive=True)
        publisher.publish(queue)
        publisher.client.expect("connection.blocked")
        began = time.monotonic()
        relay.resume()
        assert publisher.confirms() == {1: True}
        assert time.monotonic() - began >= 0.5
        proxy.wait_for_metric("amqplug_held_clients", 1)


def test_a_binding_of_another_clients_transient_queue_returns(proxy, relay, node):
    declarer, worker, key = proxy.connect().channel(), proxy.connect().channel(), unique("key")
    queue = declarer.declare(unique("queue"))
    worker.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=key)
    for number in range(300):
        worker.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=f"{key} {number}")
    worker.consume(queue)
    with outage(proxy, relay), node.connect() as direct:
        direct.channel().call("queue.delete", queue=queue)
    assert announce(node, "amq.direct", key)
    assert worker.delivery().body == b"news"


def test_what_another_client_removed_stays_so(proxy, relay, node):
    owner, other, exchange = proxy.connect().channel(), proxy.connect().channel(), unique("exchange")
    doomed, kept = owner.declare(unique("queue")), owner.declare(unique("queue"))
    owner.call("exchange.declare", exchange=exchange, type="fanout")
    owner.call("queue.bind", queue=kept, exchange=exchange)
    for queue in doomed, kept:
        owner.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=queue)
    other.call("queue.delete", queue=doomed)
    other.call("exchange.delete", exchange=exchange)
    other.call("queue.unbind", queue=kept, exchange="amq.direct", routing_key=kept)
    before = len(relay.sent())
    lose_links(proxy, relay)
    replayed = [method for method in relay.sent()[before:] if method.name.startswith(("queue", "exchange"))]
    assert [(method.name, method.queue) for method in replayed] == [("queue.declare", kept)]


def test_a_name_that_was_removed_here_and_made_again_elsewhere_keeps_its_bindings(proxy, relay, node):
    channel, exchange = proxy.connect().channel(), unique("exchange")
    channel.call("exchange.delete", exchange=exchange)
    node.connect().channel().call("exchange.declare", exchange=exchange, type="fanout", durable=True)
    queue = channel.declare(exclusive=True)
    channel.call("queue.bind", queue=queue, exchange=exchange)
    channel.consume(queue)
    lose_links(proxy, relay)
    assert announce(node, exchange, "") and channel.delivery().body == b"news"
    channel.call("exchange.delete", exchange=exchange)


def test_binding_other_clients_temporary_queues_costs_nothing_at_a_loss(proxy, relay, node):
    owner, binder = proxy.connect().channel(), proxy.connect().channel()
    for _ in range(80):
        queue = owner.declare(auto_delete=True)
        binder.call("queue.bind", queue=queue, exchange="amq.direct", arguments={"padding": "x" * 60_000})
        owner.call("basic.cancel", consumer_tag=owner.consume(queue))
    lose_links(proxy, relay)
    assert is_undisturbed(binder) and len(relay.sent("queue.bind")) == 80


@pytest.mark.parametrize("config", ["", '[[plugin]]\nname = "reconnect"\nenabled = false'], ids=["held", "closed"])
def test_the_loss_of_a_quiet_link_leaves_those_who_came_later_alone(start_proxy, relay, queue, config):
    proxy = start_proxy(config)
    proxy.connect().channel().consume(queue)
    others = [proxy.connect().channel() for _ in range(5)]
    for other in others:
        other.call("exchange.declare", exchange=unique("exchange"), type="fanout", auto_delete=True)
        other.close()
    relay.link_of("basic.consume").cut()
    proxy.wait_for_metric("amqplug_links_lost_total", 1)
    proxy.wait_for_metric("amqplug_held_clients", 0)
    assert len(relay.sent("exchange.declare")) == 5
    assert all(is_undisturbed(other.client.channel()) for other in others)


def test_a_name_that_was_declared_anew_returns_as_it_was_last(proxy, relay, node):
    channel, direct, name = proxy.connect().channel(), node.connect().channel(), unique("name")

    def remove():
        direct.call("queue.delete", queue=name)
        direct.call("exchange.delete", exchange=name)

    def declare(length, kind):
        channel.declare(name, arguments={"x-max-length": length})
        channel.call("exchange.declare", exchange=name, type=kind)

    declare(1, "direct")
    remove()
    declare(2, "topic")
    with outage(proxy, relay):
        remove()
    assert node.exists(name)
    declare(2, "topic")
    remove()


def test_a_reply_queue_bound_under_its_name_is_reached_by_both_names(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    inbox = channel.declare(exclusive=True)
    channel.call("queue.bind", queue=inbox, exchange="amq.direct", routing_key=inbox)
    channel.consume(inbox, no_ack=True)
    lose_links(proxy, relay)
    channel.publish(queue, b"request", reply_to=inbox)
    keys = node.take(queue, 1)[0].properties["reply_to"], inbox
    channel.call("queue.bind", queue=inbox, exchange="amq.topic", routing_key=inbox)
    for exchange in "amq.direct", "amq.topic":
        assert all(announce(node, exchange, key) for key in keys) and len(channel.deliveries(2)) == 2
        channel.call("queue.unbind", queue=inbox, exchange=exchange, routing_key=inbox)
        assert not any(announce(node, exchange, key) for key in keys)


@pytest.mark.parametrize("method", ["queue.declare", "basic.consume"])
def test_an_exclusive_request_waits_for_its_own_first_copy(proxy, relay, node, queue, method):
    channel, ghost = proxy.connect().channel(), node.connect()
    request = {"queue": unique("queue") if method == "queue.declare" else queue, "exclusive": True}

    def strand(link):
        ghost.channel().call(method, **request)
        link.cut()

    relay.before(TO_BROKER, method, strand)
    channel.send(method, **request)
    eventually(lambda: len(relay.received("channel.close")) >= 2, "several tries")
    ghost.close()
    assert channel.expect().name == f"{method}-ok"


def test_any_other_request_is_told_of_a_lock_at_once(proxy, relay, node):
    channel, queue = proxy.connect().channel(), node.connect().channel().declare(exclusive=True)
    relay.before(TO_BROKER, "queue.declare", lambda link: link.cut())
    with pytest.raises(ChannelClosed, match="405"):
        channel.declare(queue, passive=True)
    assert len(relay.received("channel.close")) == 1


def test_an_idle_clients_queue_returns_when_the_dead_links_are_found_one_by_one(proxy, relay, node, make_queue):
    idle = proxy.connect().channel()
    name = idle.declare(unique("queue"))
    idle.close()
    for _ in range(2):
        proxy.connect().channel().consume(make_queue())
    dead = relay.open_links
    for link in dead:
        link.silence()
    node.connect().channel().call("queue.delete", queue=name)
    for link in dead:
        attached = len(relay.received("basic.consume-ok"))
        link.cut()
        if link.sent("basic.consume"):
            eventually(lambda attached=attached: len(relay.received("basic.consume-ok")) > attached)
    eventually(lambda: node.exists(name))


def test_an_exclusive_queue_outlives_its_channel_and_the_loss(proxy, relay, node):
    client, queue = proxy.connect(), unique("queue")
    first = client.channel()
    first.declare(queue, exclusive=True)
    first.close()
    with outage(proxy, relay):
        eventually(lambda: not node.exists(queue))
    assert node.inspect(queue).code == 405
    channel = client.channel()
    channel.consume(queue)
    receives(channel, node, queue)
    client.close()
    eventually(lambda: not node.exists(queue))


def test_what_was_deleted_unbound_or_cancelled_stays_so(proxy, relay, node, queue):
    channel, kept, key = subscriber(proxy, exclusive=True)
    channel.call("queue.unbind", queue=kept, exchange="amq.direct", routing_key=key)
    deleted, exchange = channel.declare(unique("deleted"), exclusive=True), unique("exchange")
    channel.call("queue.delete", queue=deleted)
    channel.call("exchange.declare", exchange=exchange, type="fanout")
    channel.call("queue.bind", queue=kept, exchange=exchange)
    channel.call("exchange.delete", exchange=exchange)
    spent = channel.declare(unique("spent"), auto_delete=True)
    for name in (spent, queue):
        channel.call("basic.cancel", consumer_tag=channel.consume(name))
    lose_links(proxy, relay)
    assert is_undisturbed(channel)
    assert not announce(node, "amq.direct", key)
    assert not node.exists(deleted) and not node.exists(spent) and node.consumers(queue) == 0
    with pytest.raises(ChannelClosed, match="404"):
        channel.call("exchange.declare", exchange=exchange, passive=True)


def test_under_hold_a_consumer_that_cannot_be_restored_is_cancelled_alone(start_proxy, relay, node, make_queue):
    proxy = start_proxy(HOLD_ALL)
    before, doomed, after = make_queue(), make_queue(), make_queue()
    channel = proxy.connect().channel(confirm=True)
    tags = {queue: channel.consume(queue, prefetch=5) for queue in (before, doomed, after)}
    with outage(proxy, relay):
        node.connect().channel().call("queue.delete", queue=doomed)
    assert channel.expect().fields == {"consumer_tag": tags[doomed], "nowait": True}
    for queue in (before, after):
        channel.publish_confirmed(queue)
        delivery = channel.delivery()
        assert delivery.consumer_tag == tags[queue]
        channel.ack(delivery)
    assert is_undisturbed(channel) and not node.exists(doomed)


def test_without_cancel_notify_its_channel_is_closed_instead(start_proxy, relay, node, make_queue):
    proxy = start_proxy(HOLD_ALL)
    doomed, healthy, client = make_queue(), make_queue(), proxy.connect(capabilities=[])
    unlucky, lucky = client.channel(), client.channel()
    unlucky.consume(doomed)
    lucky.consume(healthy)
    with outage(proxy, relay):
        node.connect().channel().call("queue.delete", queue=doomed)
    assert unlucky.expect_closed().code == 404
    receives(lucky, node, healthy)


def test_an_updated_secret_is_used_for_the_new_link(proxy, relay, node, queue, user):
    channel = proxy.connect(**user).channel()
    channel.consume(queue)
    node.change_password(user["user"], "renewed")
    channel.client.call("connection.update-secret", new_secret="renewed", reason="expiry")
    lose_links(proxy, relay)
    receives(channel, node, queue)


@pytest.mark.parametrize(("method", "method_id"), [("queue.declare", 10), ("queue.bind", 20)])
def test_a_replay_that_ends_the_link_is_reported_and_not_repeated(proxy, relay, node, queue, method, method_id):
    channel = proxy.connect().channel()
    channel.call("queue.bind", queue=channel.declare(unique("queue"), auto_delete=True), exchange="amq.match")
    begin_outage(proxy, relay)
    channel.publish(queue, b"kept")
    text = "INTERNAL_ERROR - Feature `transient_nonexcl_queues` is deprecated."
    relay.before(TO_BROKER, method, lambda link: link.force_close(541, text, class_id=50, method_id=method_id))
    relay.resume()
    closed = channel.client.expect_closed()
    assert (closed.code, closed.text) == (541, text)
    assert node.take(queue, 1)[0].body == b"kept"
    assert len(relay.sent(method)) <= 2

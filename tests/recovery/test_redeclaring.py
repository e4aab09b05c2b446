"""Durable topology is declared again, since the broker may have come back without it."""

import pytest

from harness import TO_BROKER, ChannelClosed, eventually, stays, unique
from harness.outage import begin_outage, is_undisturbed, lose_links, outage, plugin, told


def declare_route(channel, kind="classic"):
    """From the exchange `orders` by way of another to the queue `jobs`."""
    for exchange in "orders", "inner":
        channel.call("exchange.declare", exchange=exchange, type="topic", durable=True)
    channel.declare("jobs", durable=True, arguments={"x-queue-type": kind, "x-max-length": 500})
    channel.call("exchange.bind", source="orders", destination="inner", routing_key="eu.*")
    channel.call("queue.bind", queue="jobs", exchange="inner", routing_key="#")


def wipe(node, vhost):
    node.delete_vhost(vhost)
    node.add_vhost(vhost)


def replayed(relay, proxy):
    before = len(relay.links)
    lose_links(proxy, relay)
    sent = [method for link in relay.links[before:] for method in link.sent()]
    return [method for method in sent if method.name.startswith(("queue.", "exchange."))]


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_an_empty_broker_gets_the_topology_before_any_publish(proxy, relay, node, vhost, kind):
    client = proxy.connect(vhost=vhost)
    declare_route(setup := client.channel(), kind)
    setup.close()
    channel = client.channel(confirm=True)
    relay.before(TO_BROKER, "basic.publish", lambda link: link.hold())
    channel.publish("eu.a", b"in doubt", exchange="orders", mandatory=True)
    eventually(lambda: relay.triggered)
    with outage(proxy, relay):
        wipe(node, vhost)
        channel.publish("eu.b", b"held", exchange="orders", mandatory=True)
    assert channel.confirms() == {1: True, 2: True} and is_undisturbed(channel)
    assert [message.body for message in node.take("jobs", 2, vhost=vhost)] == [b"in doubt", b"held"]
    assert relay.sent("queue.declare")[-1].arguments == {"x-queue-type": kind, "x-max-length": 500}


def test_a_worker_gets_its_queue_back_and_a_publisher_that_declares_nothing_reaches_it(proxy, relay, node, vhost):
    worker, publisher = proxy.connect(vhost=vhost).channel(), proxy.connect(vhost=vhost).channel(confirm=True)
    declare_route(worker)
    worker.consume("jobs")
    with outage(proxy, relay):
        wipe(node, vhost)
    publisher.publish_confirmed("eu.a", b"job", exchange="orders")
    assert worker.delivery().body == b"job"


def test_publishes_of_a_client_that_was_given_up_find_its_durable_queue(start_proxy, relay, node, vhost):
    proxy = start_proxy(plugin("reconnect", give_up_after="1s"))
    declare_route(channel := proxy.connect(vhost=vhost).channel())
    with outage(proxy, relay):
        channel.publish("eu.a", b"kept", exchange="orders")
        assert channel.client.expect_closed().code == 320
        wipe(node, vhost)
    assert node.take("jobs", 1, vhost=vhost)[0].body == b"kept"


def test_publishers_declare_again_without_a_link_each(start_proxy, relay, node, vhost):
    proxy = start_proxy(workers=1)
    channels = [proxy.connect(vhost=vhost).channel(confirm=True) for _ in range(30)]
    for channel in channels:
        declare_route(channel)
    with outage(proxy, relay):
        wipe(node, vhost)
        before = len(relay.links)
    for channel in channels:
        channel.publish_confirmed("eu.a", exchange="orders")
    assert node.count("jobs", vhost=vhost) == 30 and len(relay.links) - before <= 4


def test_redeclare_transient_leaves_durable_topology_alone(start_proxy, relay, vhost):
    proxy = start_proxy(plugin("reconnect", redeclare="transient"))
    declare_route(channel := proxy.connect(vhost=vhost).channel())
    channel.declare("inbox", exclusive=True)
    # It is repeated for as long as the broker has the queue locked for the lost link.
    assert {(method.name, method.queue) for method in replayed(relay, proxy)} == {("queue.declare", "inbox")}


@pytest.mark.parametrize("remover", ["itself", "another client"])
def test_what_was_removed_or_only_inspected_is_not_declared(proxy, relay, node, vhost, remover):
    node.connect(vhost=vhost).channel().declare("inspected", durable=True)
    declare_route(channel := proxy.connect(vhost=vhost).channel())
    channel.count("inspected")
    channel.declare("deleted", durable=True)
    for queue in "jobs", "deleted":
        channel.call("queue.bind", queue=queue, exchange="orders", routing_key="old")
    removing = channel if remover == "itself" else proxy.connect(vhost=vhost).channel()
    removing.call("queue.delete", queue="deleted")
    removing.call("exchange.delete", exchange="inner")
    removing.call("queue.unbind", queue="jobs", exchange="orders", routing_key="old")
    again = {(it.name, it.fields.get("queue") or it.fields.get("exchange")) for it in replayed(relay, proxy)}
    assert again == {("exchange.declare", "orders"), ("queue.declare", "jobs")}


def test_a_queue_that_came_back_different_is_the_clients_to_hear_of(proxy, relay, node, vhost):
    declare_route(channel := proxy.connect(vhost=vhost).channel())
    with outage(proxy, relay):
        wipe(node, vhost)
        node.connect(vhost=vhost).channel().declare("jobs", durable=True, arguments={"x-max-length": 1})
    assert "inequivalent arg" in told(proxy, channel.client, "not_restored").text
    assert len(relay.received("channel.close", reply_code=406)) == 1


def test_a_declare_that_failed_is_not_made_again(proxy, relay, queue):
    client = proxy.connect()
    with pytest.raises(ChannelClosed, match="406"):
        client.channel().declare(queue, durable=True, arguments={"x-max-length": 1})
    client.channel().consume(queue)
    assert replayed(relay, proxy) == [] and is_undisturbed(client.channel())


@pytest.mark.parametrize("used_by", ["declare", "basic.get", "consumer", "earlier consumer", "another client"])
def test_a_queue_with_x_expires_returns_if_it_was_alive(proxy, relay, node, vhost, used_by):
    channel, shape = proxy.connect(vhost=vhost).channel(confirm=True), {"x-expires": 2000}
    if used_by == "earlier consumer":
        node.connect(vhost=vhost).channel().declare("retries", durable=True, arguments=shape)
        channel.consume("retries")
    channel.declare("retries", durable=True, arguments=shape)
    if used_by == "consumer":
        channel.consume("retries")
    elif used_by == "another client":
        proxy.connect(vhost=vhost).channel().consume("retries")
    # In all this outlasts the first declare's lease.
    for _ in range(8):
        assert channel.poll(timeout=0.3) is None
        if used_by == "declare":
            channel.declare("retries", durable=True, arguments=shape)
        elif used_by == "basic.get":
            channel.get("retries")
    with outage(proxy, relay):
        node.connect(vhost=vhost).channel().call("queue.delete", queue="retries")
        channel.publish("retries", mandatory=True)
    assert channel.confirms() == {1: True} and channel.poll("basic.return", timeout=0) is None


def test_one_that_had_been_left_to_expire_does_not(proxy, relay, node, queue):
    channel = proxy.connect().channel()
    channel.consume(queue)
    expired = channel.declare(unique("retries"), durable=True, arguments={"x-expires": 200})
    channel.call("queue.bind", queue=expired, exchange="amq.direct", routing_key=expired)
    # Asking the broker whether it has gone would renew it.
    assert channel.poll(timeout=1.5) is None
    assert replayed(relay, proxy) == [] and is_undisturbed(channel) and not node.exists(expired)


@pytest.mark.parametrize(("method", "ids"), [("queue.declare", (50, 10)), ("basic.consume", (60, 20))])
def test_a_replay_over_which_the_broker_ends_the_link_is_not_repeated(proxy, relay, queue, make_bystander, method, ids):
    channel, text = proxy.connect().channel(), "INTERNAL_ERROR - Feature `some_feature` is deprecated."
    channel.consume(channel.declare(queue, durable=True))
    neighbour, refusals = make_bystander(proxy), []

    def refuse(link):
        refusals.append(link)
        relay.before(TO_BROKER, method, refuse)
        link.force_close(541, text, class_id=ids[0], method_id=ids[1])

    begin_outage(proxy, relay)
    relay.before(TO_BROKER, method, refuse)
    relay.resume()
    closed = channel.client.expect_closed()
    assert (closed.code, closed.text) == (541, text)
    neighbour.channel.publish_confirmed(queue)
    # A first try on a shared link does not show whose mistake it was.
    stays(lambda: len(refusals) <= (2 if method == "queue.declare" else 1), "no more tries", 0.6)

"""What a client sees, and may do, while no broker can be reached."""

import signal
import threading
import time

import pytest

from harness import PATIENCE, ConnectionClosed, eventually, stays, unique
from harness.outage import begin_outage, is_undisturbed, outage, receives, round_trip

MIB = 1 << 20


def test_what_is_sent_meanwhile_is_carried_out_in_order(proxy, relay, node):
    client, queue = proxy.connect(), unique("queue")
    round_trip(client.channel())
    with outage(proxy, relay):
        client.send("channel.open", 7)
        client.send("queue.declare", 7, queue=queue, exclusive=True)
    client.expect("channel.open-ok", channel=7)
    assert client.expect("queue.declare-ok", channel=7).queue == queue
    channel = client.channel()
    with outage(proxy, relay):
        channel.publish_all(queue, [b"%d" % n for n in range(100)])
        channel.send("basic.consume", queue=queue, no_ack=True)
        assert channel.poll() is None, "the proxy answered for the broker"
    assert channel.expect().name == "basic.consume-ok"
    assert [int(delivery.body) for delivery in channel.deliveries(100)] == list(range(100))


def test_a_flood_meets_backpressure_and_loses_nothing(start_proxy, relay, node, queue):
    proxy = start_proxy(f"[limits]\nbuffer_per_client = {MIB}\n")
    channel, sent = proxy.connect().channel(confirm=True), []
    channel.publish_confirmed(queue)

    def flood():
        for number in range(800):
            channel.publish(queue, bytes(MIB // 16))
            sent.append(number)

    flooder, before = threading.Thread(target=flood, daemon=True), proxy.memory()
    with outage(proxy, relay):
        flooder.start()
        eventually(lambda: len(sent) > 16)
        stays(flooder.is_alive, "the backpressure")
        assert proxy.memory() - before < 10 * MIB
    flooder.join(4 * PATIENCE)
    assert channel.confirms() == dict.fromkeys(range(1, 802), True)
    assert node.count(queue) == 801


@pytest.mark.parametrize("understands", [True, False])
def test_a_publisher_is_told_that_it_is_blocked_if_it_understands(start_proxy, relay, queue, understands):
    proxy = start_proxy("[limits]\nbuffer_per_client = 65536\n")
    client = proxy.connect(capabilities=["connection.blocked"] * understands)
    channel = client.channel(confirm=True)
    with outage(proxy, relay):
        channel.publish_all(queue, [bytes(8192)] * 16)
        told = client.poll("connection.blocked", timeout=PATIENCE if understands else 0.5)
        assert bool(told) == understands
    assert all(channel.confirms().values())
    if understands:
        client.expect("connection.unblocked")
    else:
        assert not client.inbox[0]


def test_heartbeats_go_on(proxy, relay, node, queue):
    client = proxy.connect(heartbeat=2)
    client.keep_alive()
    channel = client.channel()
    channel.consume(queue, prefetch=1)
    with outage(proxy, relay):
        enough = client.heartbeats_received + 6
        eventually(lambda: not channel.poll() and client.heartbeats_received >= enough, "heartbeats")
    receives(channel, node, queue)


@pytest.mark.parametrize("leave", ["crash", "close"])
def test_a_client_that_left_is_not_restored(proxy, relay, node, make_queue, leave):
    kept, abandoned, private = make_queue(), make_queue(), unique("private")
    stayer, leaver = proxy.connect().channel(), proxy.connect().channel()
    stayer.consume(kept)
    leaver.consume(abandoned)
    leaver.declare(private, exclusive=True)
    with outage(proxy, relay):
        proxy.wait_for_metric("amqplug_held_clients", 2)
        getattr(leaver.client, leave)()
        proxy.wait_for_metric("amqplug_clients", 1)
    receives(stayer, node, kept)
    assert len(relay.sent("basic.consume", queue=abandoned)) == 1
    assert len(relay.sent("queue.declare", queue=private)) == 1


def test_a_consumer_that_was_ended_meanwhile_gets_nothing(proxy, relay, node, queue):
    client = proxy.connect()
    cancelled, closed = client.channel(), client.channel()
    tag = cancelled.consume(queue, prefetch=1)
    closed.consume(queue, prefetch=1)
    with outage(proxy, relay):
        cancelled.send("basic.cancel", consumer_tag=tag)
        closed.send("channel.close", reply_code=200)
    cancelled.expect("basic.cancel-ok")
    closed.expect("channel.close-ok")
    eventually(lambda: node.consumers(queue) == 0)
    assert is_undisturbed(cancelled)


def test_a_worker_shuts_down_in_good_order_with_no_broker(proxy, relay, node, make_queue):
    channel, queue = proxy.connect().channel(), make_queue()
    tags = [channel.consume(name, prefetch=1) for name in (queue, make_queue(), make_queue())]
    job = receives(channel, node, queue)
    begin_outage(proxy, relay)
    channel.ack(job)
    for tag in reversed(tags):
        assert channel.call("basic.cancel", consumer_tag=tag).consumer_tag == tag
    channel.close()
    channel.client.call("connection.close", reply_code=200)
    proxy.wait_for_metric("amqplug_held_clients", 0)


def test_a_close_that_was_answered_does_not_shorten_the_wait_of_the_next(start_proxy, relay, queue):
    proxy = start_proxy('[limits]\nclose_wait = "3s"\n')
    channel = proxy.connect().channel()
    round_trip(channel)
    begin_outage(proxy, relay)
    channel.client.channel().close()
    time.sleep(1.5)
    channel.publish(queue)
    asked = time.monotonic()
    channel.send("channel.close", reply_code=200)
    assert channel.client.expect_closed().code == 320
    assert time.monotonic() - asked > 2.9


def test_an_idle_client_that_first_needs_a_broker_meanwhile_waits_too(proxy, relay, queue):
    channel = proxy.connect().channel()
    relay.refuse()
    relay.cut()
    proxy.wait_for_metric("amqplug_links", 0)
    channel.send("queue.declare", queue=queue, passive=True)
    proxy.wait_for_metric("amqplug_held_clients", 1)
    relay.resume()
    assert channel.expect("queue.declare-ok").queue == queue


def test_a_new_login_is_told_that_the_broker_is_unreachable(proxy, relay, user):
    round_trip(proxy.connect().channel())
    with outage(proxy, relay), pytest.raises(ConnectionClosed) as refused:
        proxy.connect(**user)
    assert refused.value.code == 320
    round_trip(proxy.connect(**user).channel())


def test_shutdown_does_not_wait_for_the_broker(proxy, relay, queue):
    channel = proxy.connect().channel()
    channel.consume(queue)
    begin_outage(proxy, relay)
    proxy.signal(signal.SIGTERM)
    assert channel.client.expect_closed().code == 320
    assert proxy.wait() == 0


@pytest.mark.parametrize("ending", ["basic.cancel", "channel.close"])
def test_a_no_ack_consumer_that_was_ended_behind_other_work_takes_nothing(proxy, relay, node, make_queue, ending):
    queue, results, channel = make_queue(), make_queue(), proxy.connect().channel()
    tag = channel.consume(queue, no_ack=True)
    with outage(proxy, relay):
        eventually(lambda: node.consumers(queue) == 0)
        node.fill(queue, [b"job"] * 20)
        channel.publish(results, b"last result")
        channel.send(ending, **({"consumer_tag": tag} if ending == "basic.cancel" else {"reply_code": 200}))
        channel.client.channel()
    assert channel.expect().name == f"{ending}-ok"
    assert node.take(results, 1)[0].body == b"last result"
    assert node.count(queue) == 20


def test_the_last_publish_of_a_client_that_left_finds_its_transient_queue(proxy, relay, node):
    channel, queue, private = proxy.connect().channel(), unique("queue"), unique("private")
    channel.declare(queue)
    channel.declare(private, exclusive=True)
    channel.call("queue.bind", queue=private, exchange="amq.direct", routing_key=private)
    direct = node.connect().channel()
    with outage(proxy, relay):
        # As a restart would.
        direct.call("queue.delete", queue=queue)
        channel.publish(queue, b"last words")
        channel.client.send("connection.close", reply_code=200)
        eventually(lambda: proxy.json("clients")[0]["state"] == "closing")
    channel.client.expect("connection.close-ok")
    assert node.exists(queue) and node.take(queue, 1)[0].body == b"last words"
    assert len(relay.sent("queue.declare", queue=private)) == len(relay.sent("queue.bind")) == 1
    direct.call("queue.delete", queue=queue)


def test_each_consumer_is_restored_on_a_link_of_its_own_name(start_proxy, relay, queue):
    proxy, names = start_proxy(workers=1), [f"worker-{number}" for number in range(4)]
    for name in names:
        channel = proxy.connect(properties={"connection_name": name}).channel()
        channel.declare(unique("replies"), auto_delete=True, exclusive=True)
        channel.consume(queue, consumer_tag=name)
    with outage(proxy, relay):
        eventually(lambda: proxy.metric("amqplug_dials_total", outcome="failed"))
    for name in names:
        [link] = [link for link in relay.open_links if link.sent("basic.consume", consumer_tag=name)]
        assert link.sent("connection.start-ok")[0].client_properties["connection_name"] == name

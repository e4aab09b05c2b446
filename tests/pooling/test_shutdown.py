"""SIGTERM: stop accepting, let confirms arrive, close clients with 320, and say little."""

import signal

import pytest

from harness import TO_PROXY, ConnectionClosed, Disconnected, eventually
from harness.support import is_listening


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_confirms_arrive_and_then_closes_with_320(start_proxy, relay, node, queue, workers):
    proxy = start_proxy(workers=workers)
    idle = proxy.connect()
    channel = proxy.connect().channel(confirm=True)
    relay.hold(TO_PROXY)
    channel.publish_all(queue, [b"in flight"] * 20)
    eventually(lambda: node.count(queue) == 20)
    proxy.signal(signal.SIGTERM)
    eventually(lambda: not is_listening(proxy.port), "the listener to close")
    assert channel.poll() is None
    relay.resume()
    assert channel.confirms() == dict.fromkeys(range(1, 21), True)
    assert [client.expect_closed().code for client in (channel.client, idle)] == [320, 320]
    assert proxy.wait() == 0
    assert all(len(link.sent("connection.close")) == 1 for link in relay.links if link.sent("connection.open"))


def test_sigterm_keeps_unconfirmed_publishes_and_requeues_deliveries(proxy, relay, node, make_queue):
    published, consumed = make_queue("quorum"), make_queue()
    node.fill(consumed, [b"job"] * 3)
    consuming, publishing = proxy.connect().channel(), proxy.connect().channel()
    consuming.consume(consumed)
    consuming.ack(consuming.deliveries(3)[0])
    publishing.publish_all(published, [b"x"] * 300)
    eventually(lambda: len(relay.sent("basic.publish")) == 300 and relay.sent("basic.ack"))
    proxy.signal(signal.SIGTERM)
    assert [channel.client.expect_closed().code for channel in (consuming, publishing)] == [320, 320]
    assert proxy.wait() == 0
    eventually(lambda: (node.count(published), node.count(consumed)) == (300, 2))


@pytest.mark.parametrize("ending", ["cut", "force_close"])
def test_shutdown_after_the_broker_hung_up_is_quiet(proxy, relay, queue, ending):
    clients = [proxy.connect() for _ in range(60)]
    for client in clients:
        client.channel(confirm=True).publish_confirmed(queue)
    for client in clients[:10]:
        client.channel().consume(queue, prefetch=1)
    lines_before = len(proxy.log.splitlines())
    relay.refuse()
    for link in relay.open_links:
        getattr(link, ending)()
    proxy.wait_for_metric("amqplug_links", 0)
    proxy.signal(signal.SIGTERM)
    assert {client.expect_closed().code for client in clients} == {320}
    assert proxy.wait() == 0
    assert len(proxy.log.splitlines()) - lines_before <= 20, proxy.log
    assert not relay.sent("connection.close")


def test_a_client_that_never_answers_does_not_keep_the_process_alive(proxy, queue):
    proxy.connect().channel().consume(queue)
    proxy.connect(handshake=False)
    assert proxy.stop() == 0


def test_a_silent_broker_does_not_keep_the_process_alive(start_proxy, relay, queue):
    proxy = start_proxy(flags=["--term-timeout", "2"])
    channel = proxy.connect().channel(confirm=True)
    relay.silence()
    channel.publish(queue)
    eventually(lambda: relay.sent("basic.publish"))
    assert proxy.stop() == 0
    with pytest.raises((ConnectionClosed, Disconnected)):
        channel.expect("basic.ack")

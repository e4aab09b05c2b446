"""An application with no recovery code lives through each way in which a real broker fails."""

import pytest

from harness import eventually, unique
from harness.outage import PATIENT, REATTACHED, is_undisturbed, left_by, plugin, receives


def forced_close(node):
    node.close_connections(reason="maintenance")


def application_restart(node):
    node.stop_app()
    node.start_app()


def restart(node):
    node.restart()


def kill(node):
    node.kill()
    node.start()


class Application:
    """A worker, a subscriber on transient topology, a publisher and an idle client."""

    def __init__(self, proxy, node, queue):
        self.proxy, self.node, self.queue, self.exchange = proxy, node, queue, unique("news")
        self.worker, self.subscriber, self.idle = (proxy.connect().channel() for _ in range(3))
        self.publisher = proxy.connect().channel(confirm=True)
        self.tag = self.worker.consume(queue, prefetch=5)
        self.subscriber.call("exchange.declare", exchange=self.exchange, type="fanout")
        for inbox in ("", unique("inbox")):
            name = self.subscriber.declare(inbox, exclusive=True)
            self.subscriber.call("queue.bind", queue=name, exchange=self.exchange)
            self.subscriber.consume(name, no_ack=True)
        self.publisher.publish_confirmed(queue, b"unfinished", delivery_mode=2)
        self.unfinished = self.worker.delivery()

    def check(self):
        self.proxy.wait_for_metric(REATTACHED, 1)
        self.worker.ack(self.unfinished)
        assert is_undisturbed(self.subscriber)
        self.publisher.publish_confirmed("", b"news", exchange=self.exchange)
        assert [delivery.body for delivery in self.subscriber.deliveries(2)] == [b"news"] * 2
        fresh = receives(self.worker, self.node, self.queue)
        assert (fresh.consumer_tag, fresh.delivery_tag) == (self.tag, 2)
        assert all(map(is_undisturbed, (self.worker, self.subscriber, self.publisher, self.idle)))
        eventually(lambda: self.node.consumers(self.queue) == 1)
        assert left_by(self.worker, self.node, self.queue) == [fresh.body]


@pytest.mark.parametrize("failure", [forced_close, application_restart, restart, kill])
def test_clients_live_through(own_broker, start_proxy, queue, failure):
    proxy = start_proxy(PATIENT, upstream=own_broker.url, workers=2)
    # A killed node may forget what it was told last, unless that has been written out.
    own_broker.eval("catch mnesia:sync_log(), ok")
    application = Application(proxy, own_broker, queue)
    failure(own_broker)
    application.check()


def test_clients_live_through_silence(start_proxy, relay, node, queue):
    proxy = start_proxy("[pool]\nheartbeat = 2\n")
    application = Application(proxy, node, queue)
    for link in relay.open_links:
        link.silence()
    eventually(lambda: proxy.metric("amqplug_links_lost_total", cause="silent") >= 3, "the silence to be noticed")
    application.check()


def test_a_broker_that_accepts_and_says_nothing_is_dialled_again(start_proxy, relay, node, queue):
    proxy = start_proxy('[pool]\nconnect_timeout = "1s"\n')
    channel = proxy.connect().channel()
    channel.consume(queue)
    relay.silence()
    known = len(relay.links)
    relay.cut()
    eventually(lambda: len(relay.links) >= known + 2, "a second dial")
    relay.resume()
    receives(channel, node, queue)


@pytest.mark.parametrize("in_doubt", ["resend", "nack"])
def test_a_publisher_blocked_by_an_alarm_is_unblocked_after_the_loss(own_broker, start_proxy, relay, queue, in_doubt):
    proxy = start_proxy(plugin("reconnect", in_doubt=in_doubt))
    channel = proxy.connect().channel(confirm=True)
    with own_broker.memory_alarm():
        channel.publish(queue, b"blocked")
        channel.client.expect("connection.blocked")
        relay.cut()
        if in_doubt == "nack":
            assert channel.confirms() == {1: False}
        else:
            proxy.wait_for_metric("amqplug_resent_publishes_total", 1)
    assert channel.confirms() == {1: in_doubt == "resend"}
    channel.client.expect("connection.unblocked")
    channel.publish_confirmed(queue)

import pytest

from harness import TO_PROXY, eventually, stays
from harness.outage import plugin

pytestmark = pytest.mark.both_brokers

METRIC = "amqplug_plugin_deduplicate_"


def test_one_of_each_id_is_stored_on_each_route_whatever_the_worker(start_proxy, node, make_queue):
    proxy, queues = start_proxy(plugin("deduplicate"), workers=2), [make_queue(), make_queue()]
    channels = [proxy.connect().channel(confirm=True) for _ in range(4)]
    for channel in channels:
        channel.client.write(b"".join(channel.message(it, message_id=str(n)) for n in range(50) for it in queues))
    assert all(all(channel.confirms().values()) for channel in channels)
    assert [node.count(queue) for queue in queues] == [50, 50]
    assert (proxy.metric(METRIC + "stored_total"), proxy.metric(METRIC + "dropped_total")) == (100, 300)


def test_an_id_is_forgotten_after_its_window_and_kept_through_a_swap(start_proxy, node, queue):
    proxy = start_proxy(plugin("deduplicate", header="id"))
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed(queue, headers={"id": 1})
    proxy.control("plugin", "load", "deduplicate", "--config", 'header = "id"\nwindow = "200ms"')
    for headers in [{"id": 1}, {"id": 2}, {}, {}]:
        channel.publish_confirmed(queue, headers=headers, message_id="same")
    assert node.count(queue) == 4
    eventually(lambda: channel.publish_confirmed(queue, headers={"id": 2}) or node.count(queue) == 5)
    assert proxy.metric(METRIC + "unchecked_total", reason="no_id") == 2


def test_a_retry_after_a_nack_or_a_return_goes_through(start_proxy, node, make_queue):
    queue = make_queue(arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    node.fill(queue, [b"in the way"])
    channel = start_proxy(plugin("deduplicate")).connect().channel(confirm=True)
    options = {"exchange": "amq.direct", "mandatory": True, "message_id": "a"}
    channel.publish_confirmed(queue, b"returned", **options)
    channel.expect("basic.return")
    channel.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=queue)
    channel.publish(queue, b"nacked", **options)
    assert not channel.confirms()[2]
    node.take(queue, 1)
    channel.publish_confirmed(queue, b"stored", **options)
    assert node.take(queue, 1)[0].body == b"stored"


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_repeat_waits_for_the_outcome_of_the_first(start_proxy, relay, node, make_queue, is_stored):
    queue = make_queue(arguments={} if is_stored else {"x-max-length": 0, "x-overflow": "reject-publish"})
    proxy = start_proxy(plugin("deduplicate"))
    first, second = (proxy.connect().channel(confirm=True) for _ in range(2))
    first.count(queue), second.count(queue)
    relay.hold(TO_PROXY)
    first.publish(queue, message_id="a")
    relay.link_of("basic.publish")
    second.publish(queue, message_id="a")
    proxy.wait_for_metric(METRIC + "waited_total", 1)
    assert second.poll() is None
    relay.resume()
    assert first.confirms() == second.confirms() == {1: is_stored}
    assert len(relay.sent("basic.publish")) == (1 if is_stored else 2)


def test_a_full_store_lets_messages_pass(start_proxy, node, queue):
    proxy = start_proxy('[[plugin]]\nname = "deduplicate"\nstore_size = "1KiB"')
    channel = proxy.connect().channel(confirm=True)
    for number in [*range(30), 0, 29]:
        channel.publish_confirmed(queue, message_id=str(number))
    assert node.count(queue) == 31
    assert proxy.metric(METRIC + "unchecked_total", reason="store_full") > 0


def test_vhosts_are_apart_and_an_unconfirmed_publish_counts_for_nothing(start_proxy, node, vhost, queue):
    proxy = start_proxy(plugin("deduplicate"))
    with proxy.connect() as client:
        client.channel().publish(queue, message_id="a")
    for name in ["/", vhost]:
        channel = proxy.connect(vhost=name).channel(confirm=True)
        channel.declare(queue, durable=True)
        channel.publish_confirmed(queue, message_id="a")
    assert (node.count(queue), node.count(queue, vhost=vhost)) == (2, 1)


def test_shadow_mode_only_counts(start_proxy, node, queue):
    proxy = start_proxy('[[plugin]]\nname = "deduplicate"\nmode = "shadow"')
    channel = proxy.connect().channel(confirm=True)
    for _ in range(2):
        channel.publish_confirmed(queue, message_id="a")
    stays(lambda: node.count(queue) == 2, seconds=0.2)
    assert proxy.metric(METRIC + "dropped_total") == 1

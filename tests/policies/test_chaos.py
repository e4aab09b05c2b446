import pytest

from harness import eventually, stays
from harness.outage import is_undisturbed, plugin

pytestmark = pytest.mark.both_brokers

METRIC = "amqplug_plugin_chaos_"


@pytest.fixture
def always(start_proxy):
    return lambda action, **rule: start_proxy(plugin("chaos", rules=[{"action": action, "probability": 1} | rule]))


def test_a_seed_decides_which_publishes_are_nacked(start_proxy, node, queue):
    def nacked(seed):
        proxy = start_proxy(plugin("chaos", seed=seed, rules=[{"action": "nack", "probability": 0.25}]))
        channel = proxy.connect().channel(confirm=True)
        channel.publish_all(queue, [b""] * 400)
        return {number for number, acked in channel.confirms().items() if not acked}

    first, again, other = nacked(7), nacked(7), nacked(8)
    assert first == again != other and 70 < len(first) < 130
    assert node.count(queue) == 1200 - 2 * len(first) - len(other)


def test_delays_keep_the_order(always, queue):
    proxy, bodies = always("delay", max_delay="20ms"), [b"%d" % number for number in range(30)]
    channel = proxy.connect().channel()
    channel.consume(queue, no_ack=True)
    channel.publish_all(queue, bodies)
    assert [delivery.body for delivery in channel.deliveries(30)] == bodies
    assert proxy.metric(METRIC + "injected_total", action="delay") == 60


def test_an_acked_message_is_delivered_once_more(always, node, queue):
    node.fill(queue, [b"job"])
    channel = always("redeliver").connect().channel()
    channel.consume(queue)
    for redelivered in [False, True]:
        delivery = channel.delivery()
        assert delivery.redelivered == redelivered
        channel.ack(delivery)
    stays(lambda: is_undisturbed(channel), seconds=0.3)


@pytest.mark.parametrize("action", ["cancel", "close-channel", "close-connection"])
def test_what_an_ended_consumer_held_is_requeued(always, node, queue, action):
    channel = always(action, queue=queue).connect().channel()
    tag = channel.consume(queue)
    node.fill(queue, [b"job"])
    if action == "cancel":
        assert channel.expect("basic.cancel").consumer_tag == tag
    elif action == "close-channel":
        assert channel.expect_closed().code == 406
    else:
        assert channel.client.expect_closed().code == 320
    eventually(lambda: node.count(queue) == 1)


def test_closes_do_not_use_up_a_delivery_limit(always, node, make_queue):
    queue, proxy = make_queue("quorum", {"x-delivery-limit": 2}), always("close-channel")
    client = proxy.connect()
    first = client.channel()
    first.consume(queue)
    node.fill(queue, [b"old"])
    first.expect_closed()
    channel = client.channel()
    channel.consume(queue)
    assert channel.delivery().redelivered
    node.fill(queue, [b"new"])
    proxy.wait_for_metric(METRIC + "spared_total", 2)
    channel.ack(channel.delivery(), multiple=True)
    assert is_undisturbed(channel)
    node.fill(queue, [b"last"])
    assert channel.expect_closed().code == 406


@pytest.mark.parametrize("client", ["no confirms", "no acks", "exclusive", "auto-delete"])
def test_a_client_that_could_lose_messages_is_spared(always, queue, client):
    proxy = always("close-connection")
    channel = proxy.connect().channel(confirm=client != "no confirms")
    if client in ("exclusive", "auto-delete"):
        queue = channel.declare(durable=True, exclusive=client == "exclusive", auto_delete=True)
    if client != "no confirms":
        channel.consume(queue, no_ack=client == "no acks")
    channel.publish(queue)
    eventually(lambda: proxy.metric(METRIC + "spared_total"))
    stays(lambda: channel.count(queue) >= 0, seconds=0.3)
    assert proxy.metric(METRIC + "injected_total") == 0


def test_shadow_mode_only_counts(start_proxy, queue):
    rules = 'config.rules = [{ action = "nack", probability = 1 }]'
    proxy = start_proxy(f'[[plugin]]\nname = "chaos"\nmode = "shadow"\n{rules}')
    proxy.connect().channel(confirm=True).publish_confirmed(queue)
    assert proxy.metric(METRIC + "injected_total", action="nack") == 1

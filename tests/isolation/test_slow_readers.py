"""A client that stops reading delays nobody, loses nothing and costs bounded memory."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PATIENCE, TO_BROKER, TO_PROXY, eventually, unique, wait_until_stuck
from harness.outage import plugin

MIB = 1 << 20
COUNT, SIZE = 512, 128 * 1024
# Well under the 64 MiB that is on its way, and well over the default buffer_per_client.
ALLOWED_GROWTH = 28 * MIB
RETURNS_ON_THE_WAY = 32


def bodies():
    return (b"%08d" % index * (SIZE // 8) for index in range(COUNT))


def neighbours_work(proxy, bystanders, make_queue):
    bystanders.check()
    queue = make_queue()
    with proxy.connect() as client:
        channel = client.channel(confirm=True)
        channel.consume(queue, no_ack=True)
        channel.publish_confirmed(queue, b"through")
        assert channel.delivery().body == b"through"


@pytest.mark.parametrize(
    ("prefetch", "no_ack"),
    [(None, True), (None, False), (400, False), (1, True)],
    ids=["no-ack", "no prefetch", "large prefetch", "no-ack ignores its prefetch"],
)
def test_a_consumer_that_stops_reading(proxy, relay, node, make_queue, bystanders, prefetch, no_ack):
    queue = make_queue()
    node.fill(queue, list(bodies()))
    before = proxy.memory()
    channel = proxy.connect(receive_buffer=65536).channel()
    channel.consume(queue, prefetch=prefetch, no_ack=no_ack)
    wait_until_stuck(lambda: len(relay.received("basic.deliver")))
    neighbours_work(proxy, bystanders, make_queue)
    for body in bodies():
        delivery = channel.delivery()
        assert (delivery.body == body, delivery.redelivered) == (True, False)
        if not no_ack:
            channel.ack(delivery)
    assert proxy.peak_memory() - before < ALLOWED_GROWTH
    channel.client.close()
    assert node.count(queue) == 0


def test_a_stalled_consumer_outlasts_the_links_heartbeat_timeout(start_proxy, relay, node, queue):
    proxy = start_proxy("[pool]\nheartbeat = 1")
    node.fill(queue, list(bodies()))
    channel = proxy.connect(receive_buffer=65536).channel()
    channel.consume(queue, no_ack=True)
    wait_until_stuck(lambda: len(relay.received("basic.deliver")))
    # Longer than the three intervals after which either side gives up.
    time.sleep(4)
    assert all(channel.delivery().body == body for body in bodies())
    assert len(relay.sent("basic.consume")) == 1


def test_a_stalled_consumer_that_crashes_gives_everything_back(proxy, relay, node, queue, make_queue, bystanders):
    node.fill(queue, list(bodies()))
    channel = proxy.connect(receive_buffer=65536).channel()
    channel.consume(queue)
    wait_until_stuck(lambda: len(relay.received("basic.deliver")))
    channel.client.crash()
    neighbours_work(proxy, bystanders, make_queue)
    eventually(lambda: node.count(queue) == COUNT)
    proxy.wait_for_metric("amqplug_consumers", 0)
    eventually(lambda: proxy.metric("amqplug_buffered_bytes") < MIB)


def test_a_client_that_sends_gets_and_reads_nothing(proxy, relay, node, queue, make_queue, bystanders):
    node.fill(queue, list(bodies()))
    before = proxy.memory()
    channel = proxy.connect(receive_buffer=65536).channel()
    channel.client.write(channel.frame("basic.get", queue=queue, no_ack=True) * COUNT)
    wait_until_stuck(lambda: len(relay.received("basic.get-ok")))
    neighbours_work(proxy, bystanders, make_queue)
    assert all(channel.expect().body == body for body in bodies())
    assert proxy.peak_memory() - before < ALLOWED_GROWTH


@pytest.mark.parametrize(
    ("config", "copies"),
    [
        (plugin("reconnect", in_doubt="nack"), 0),
        ('[limits]\nbuffer_total = "64MiB"\nmessage_size = "4MiB"\n', 16 * MIB),
    ],
    ids=["no copies", "copies up to a quarter of the budget"],
)
def test_a_publisher_that_never_reads_its_returns(
    start_proxy, workers, relay, make_queue, make_bystanders, config, copies
):
    proxy = start_proxy(config, workers=workers)
    bystanders = make_bystanders(proxy)
    before = proxy.memory()
    channel = proxy.connect(receive_buffer=65536).channel(confirm=True)
    nowhere = unique("nowhere")

    def publish():
        # The proxy has to take the returns that are on their way when it stops reading the client. Unpaced, those
        # are whatever the broker and the kernel have room for, which can be nearly all.
        for index, body in enumerate(bodies()):
            eventually(lambda least=index - RETURNS_ON_THE_WAY: len(relay.received("basic.return")) >= least)
            channel.publish(nowhere, body, mandatory=True)

    with ThreadPoolExecutor(1) as pool:
        publishing = pool.submit(publish)
        wait_until_stuck(lambda: channel.published)
        neighbours_work(proxy, bystanders, make_queue)
        assert channel.published < COUNT / 2
        assert all(channel.expect("basic.return").body == body for body in bodies())
        publishing.result(PATIENCE)
    assert channel.confirms() == dict.fromkeys(range(1, COUNT + 1), True)
    assert proxy.peak_memory() - before < ALLOWED_GROWTH + copies


def test_returns_that_are_already_on_their_way_are_kept(start_proxy, relay, queue, make_queue, make_bystanders):
    proxy = start_proxy('[limits]\nbuffer_per_client = "256KiB"', workers=1)
    bystanders, sent, nowhere = make_bystanders(proxy), list(bodies())[:64], unique("nowhere")
    channel = proxy.connect(receive_buffer=65536).channel(confirm=True)
    channel.publish_confirmed(queue)
    link = relay.link_of("basic.publish", routing_key=queue)
    link.hold(TO_PROXY)
    channel.publish_all(nowhere, sent, mandatory=True)
    eventually(lambda: len(relay.sent("basic.publish", routing_key=nowhere)) == len(sent))
    link.resume()
    eventually(lambda: len(relay.received("basic.return")) == len(sent))
    neighbours_work(proxy, bystanders, make_queue)
    assert all(channel.expect("basic.return").body == body for body in sent)


def test_a_client_that_reads_nothing_does_not_leave_its_dial_unread(start_proxy, relay, queue, make_bystander):
    proxy = start_proxy('[limits]\nbuffer_per_client = "64MiB"', workers=1)
    make_bystander(proxy)
    client = proxy.connect()
    publisher, getter = client.channel(), client.channel()
    publisher.publish_all("nowhere", [bytes(SIZE)] * 160, mandatory=True)
    eventually(lambda: len(relay.received("basic.return")) == 160)
    getter.send("basic.get", queue=queue)
    eventually(lambda: relay.sent("basic.get"))
    assert proxy.metric("amqplug_dials_total", outcome="failed") == 0


def test_a_link_that_ends_unread_does_not_count_against_the_broker(start_proxy, relay, node, queue, make_bystander):
    proxy = start_proxy(workers=1)
    bystander = make_bystander(proxy)
    node.fill(queue, list(bodies())[:200])
    channel = proxy.connect().channel()
    channel.consume(queue, no_ack=True)
    wait_until_stuck(lambda: len(relay.received("basic.deliver")))
    relay.hold(TO_BROKER)
    relay.link_of("basic.consume").cut()
    eventually(lambda: [channel.poll() for _ in range(20)] and proxy.metric("amqplug_links_lost_total"))
    assert proxy.metric("amqplug_upstream_down") == 0
    relay.resume()
    bystander.check()


def test_a_publisher_that_never_reads_its_confirms(start_proxy, node, queue, make_bystander):
    proxy = start_proxy('[limits]\nbuffer_per_client = "256KiB"')
    bystander = make_bystander(proxy)
    channel = proxy.connect(receive_buffer=4096).channel(confirm=True)
    with ThreadPoolExecutor(1) as pool:
        publishing = pool.submit(lambda: [channel.publish_all(queue, [b"x"] * 100) for _ in range(100)])
        wait_until_stuck(lambda: node.count(queue))
        bystander.check()
        confirms = channel.confirms(until=lambda: len(channel.settled) == 10_000)
        publishing.result(PATIENCE)
    assert all(confirms.values())
    assert node.count(queue) == 10_000


def test_a_client_that_asks_for_local_replies_and_reads_nothing(start_proxy, make_bystander):
    proxy = start_proxy('[limits]\nbuffer_per_client = "256KiB"')
    bystander = make_bystander(proxy)
    channel = proxy.connect(receive_buffer=4096).channel()
    channel.close()
    # Each repeat is answered by the proxy itself.
    requests = channel.frame("channel.close") * 1000
    channel.client.socket.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range(64 * MIB // len(requests)):
            channel.client.write(requests)
    wait_until_stuck(lambda: proxy.metric("amqplug_plugin_close_dedup_suppressed_total"))
    assert proxy.metric("amqplug_buffered_bytes") < 2 * MIB
    bystander.check()


def test_a_flat_out_publisher_does_not_starve_its_neighbours(proxy, make_queue, bystanders):
    queue = make_queue(arguments={"x-max-length": 10})
    before = proxy.memory()
    flooder = proxy.connect().channel()
    burst = flooder.message(queue, bytes(16384)) * 64
    stop, written = threading.Event(), []

    def flood():
        while not stop.is_set():
            flooder.client.write(burst)
            written.append(len(burst))

    with ThreadPoolExecutor(1) as pool:
        flooding = pool.submit(flood)
        try:
            eventually(lambda: sum(written) > 32 * MIB, "the flood to fill every buffer")
            for _ in range(10):
                bystanders.check()
            neighbours_work(proxy, bystanders, make_queue)
        finally:
            stop.set()
        flooding.result(PATIENCE)
    assert proxy.peak_memory() - before < ALLOWED_GROWTH
    flooder.client.close()


@pytest.mark.parametrize("channels", [1, 128])
def test_neighbours_leave_a_link_that_a_publisher_has_saturated(start_proxy, relay, queue, make_bystander, channels):
    proxy = start_proxy(workers=1)
    bystander = make_bystander(proxy)
    client = proxy.connect()
    flooders = [client.channel() for _ in range(channels)]
    for flooder in flooders:
        flooder.count(queue)
    # The broker stops reading this link, as it does when a queue cannot keep up.
    bystander.link.hold(TO_BROKER)
    for flooder in flooders:
        flooder.publish("nowhere")
    client.socket.settimeout(2)
    with pytest.raises(TimeoutError):
        for index, body in enumerate(bodies()):
            flooders[index % channels].publish("nowhere", body)
    bystander.check()
    proxy.connect().channel(confirm=True).publish_confirmed(queue)


@pytest.mark.parametrize("confirm", [False, True], ids=["plain", "confirms"])
def test_a_client_that_leaves_deliveries_unread_can_go_on_publishing(proxy, node, make_queue, confirm):
    source, target = make_queue(), make_queue()
    node.fill(source, [bytes(MIB)] * 16)
    client = proxy.connect(receive_buffer=65536)
    consuming, publishing = client.channel(), client.channel(confirm=confirm)
    # This puts the channel on the private link for a second, and the publishes outlast that.
    publishing.call("queue.purge", queue=target)
    consuming.consume(source)
    for _ in range(20):
        publishing.publish(target)
        time.sleep(0.1)
    eventually(lambda: node.count(target) == 20, timeout=PATIENCE / 2)

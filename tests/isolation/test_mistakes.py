"""A mistake ends only its author's connection, with the code that the broker gives on a direct one."""

import contextlib

import pytest

from harness import ChannelClosed, ConnectionClosed, Disconnected, unique
from harness.broker import erlang_binary
from isolation.mistakes import MISTAKES, RESET, SURVIVES


def outcome(server, mistake, make_queue, expected):
    client = server.connect(frame_max=8192, channel_max=4)
    channel = client.channel()
    # This puts the channel on the shared link, beside the bystander.
    channel.call("exchange.declare", exchange="amq.direct", passive=True)
    try:
        mistake.make(channel, make_queue)
        if expected != SURVIVES:
            return client.expect_closed().code
        with contextlib.suppress(ChannelClosed):
            channel.call("basic.qos", prefetch_count=1)
        client.close()
    except ConnectionClosed as closed:
        return closed.code
    except Disconnected:
        return RESET
    return SURVIVES


def check_through(proxy, mistake, make_queue, version):
    expected = mistake.expected(version)
    found = outcome(proxy, mistake, make_queue, expected)
    assert found in (range(500, 600) if expected == RESET else [expected]), mistake.name


@pytest.fixture
def proxy(relay, start_proxy):
    return start_proxy(workers=1)


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.name)
def test_a_mistake_ends_only_its_author(proxy, node, make_queue, bystander, rabbitmq_version, mistake):
    expected = mistake.expected(rabbitmq_version)
    assert outcome(node, mistake, make_queue, expected) == expected, "the broker itself does otherwise"
    check_through(proxy, mistake, make_queue, rabbitmq_version)
    bystander.check()
    proxy.wait_for_metric("amqplug_clients", 1)


def test_every_mistake_in_turn_with_two_workers(start_proxy, make_queue, make_bystander, rabbitmq_version):
    proxy = start_proxy(workers=2)
    bystanders = [make_bystander(proxy) for _ in range(4)]
    for mistake in MISTAKES:
        check_through(proxy, mistake, make_queue, rabbitmq_version)
        for bystander in bystanders:
            bystander.check()


def test_a_failed_declare_is_not_trusted_the_second_time(proxy, bystander):
    for _ in range(3):
        channel = proxy.connect().channel()
        arguments = {"x-queue-type": "stream", "x-max-age": "forever"}
        with pytest.raises(ConnectionClosed, match="541"):
            channel.declare(unique(), durable=True, arguments=arguments)
    bystander.check()


# The next three depend on timing at the broker, to which the proxy sends one request at a time.


def test_open_while_the_close_is_unfinished(proxy, queue, bystander):
    channel = proxy.connect().channel()
    channel.client.write(channel.message(queue) + channel.frame("channel.close") + channel.frame("channel.open"))
    try:
        assert [channel.expect().name for _ in range(2)] == ["channel.close-ok", "channel.open-ok"]
    except ConnectionClosed as closed:
        assert closed.code == 504
    bystander.check()


def test_a_method_while_a_commit_is_waiting(proxy, node, queue, bystander):
    channel = proxy.connect().channel()
    channel.call("tx.select")
    channel.client.write(b"".join(channel.message(queue, delivery_mode=2) + channel.frame("tx.commit") for _ in "ab"))
    assert [channel.expect().name for _ in range(2)] == ["tx.commit-ok"] * 2
    assert node.count(queue) == 2
    bystander.check()


def test_cancel_before_consume_ok(proxy, queue, bystander):
    channel = proxy.connect().channel()
    consume = channel.frame("basic.consume", queue=queue, consumer_tag="brief")
    channel.client.write(consume + channel.frame("basic.cancel", consumer_tag="brief"))
    assert [channel.expect().name for _ in range(2)] == ["basic.consume-ok", "basic.cancel-ok"]
    bystander.check()


def open_channels_until_closed(proxy, **login):
    client = proxy.connect(**login)
    with pytest.raises(ConnectionClosed) as caught:
        for _ in range(20):
            client.channel(confirm=True)
    return caught.value


def check_channel_limit(proxy, make_bystander, **login):
    """Only a close tells the proxy of such a limit. That costs a shared link once, and its clients are restored."""
    bystander = make_bystander(proxy, **login)
    for first in (True, False):
        assert open_channels_until_closed(proxy, **login).code == 530
        proxy.wait_for_metric("amqplug_channels", 1)
        if first:
            bystander.channel.publish_confirmed(bystander.queue)
            bystander.watch_current_link()
    bystander.check()


def test_more_channels_than_the_users_limit(proxy, node, user, make_bystander):
    limit = '#{<<"max-channels">> => 5}'
    node.eval(f'ok = rabbit_auth_backend_internal:set_user_limits({erlang_binary(user["user"])}, {limit}, <<"tests">>)')
    check_channel_limit(proxy, make_bystander, **user)
    # Lanes that lingered behind their clients' backs would use the limit up.
    for _ in range(8):
        with proxy.connect(**user) as client:
            channel = client.channel()
            channel.publish_all("nowhere", [b"one", b"two"])
            channel.close()


@pytest.fixture(scope="module")
def strict_broker(make_broker):
    limits = "channel_max_per_node = 10\nconsumer_max_per_channel = 2\n"
    return make_broker(limits + "deprecated_features.permit.transient_nonexcl_queues = false").start()


@pytest.mark.only_on("4.2")
class TestLimitsOfNewerBrokers:
    @pytest.fixture
    def node(self, strict_broker):
        return strict_broker

    def test_more_consumers_than_the_channels_limit(self, proxy, queue, bystander):
        channel = proxy.connect().channel()
        with pytest.raises(ConnectionClosed, match="530"):
            for _ in range(3):
                channel.consume(queue)
        bystander.check()

    def test_a_transient_queue_where_they_are_denied(self, proxy, queue, bystander):
        channel = proxy.connect().channel()
        channel.declare(queue, durable=True)
        with pytest.raises(ConnectionClosed, match="541"):
            channel.declare(unique())
        bystander.check()

    def test_more_channels_than_the_nodes_limit(self, proxy, make_bystander):
        check_channel_limit(proxy, make_bystander)

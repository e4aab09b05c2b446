"""consumer-reaper: who is reaped, how, and who never is."""

import time

import pytest

from harness import ConnectionClosed, Disconnected, eventually, stays, unique
from harness.outage import REATTACHED, is_undisturbed, outage, plugin, receives, round_trip

pytestmark = pytest.mark.both_brokers

REAPED = "amqplug_plugin_consumer_reaper_reaped_total"
JOBS = [b"a", b"b", b"c"]
EXPIRING = {"durable": True, "arguments": {"x-expires": 60_000}}


def reaper(stalled_after="500ms", **settings):
    return plugin("consumer-reaper", stalled_after=stalled_after, **settings)


def cancelling(stalled_after="500ms"):
    return reaper(stalled_after, action="cancel")


def rule(pattern, **settings):
    lines = "".join(f'{key} = "{value}"\n' for key, value in settings.items())
    return f'[[plugin.config.queues]]\npattern = "{pattern}"\n{lines}'


def stall(channel, node, queue, **consume):
    """Starts a consumer that takes three messages and settles none. Returns them."""
    channel.consume(queue, prefetch=3, **consume)
    node.fill(queue, JOBS)
    return channel.deliveries(3)


def outlast_a_reaping(proxy, node, queue):
    """Returns once the reaper has dealt with a consumer that stalled later than any other."""
    with proxy.connect() as client:
        channel = client.channel()
        stall(channel, node, queue)
        channel.expect_closed()


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_stalled_consumers_channel_is_closed_and_its_messages_requeued(start_proxy, relay, node, make_queue, kind):
    proxy, queue = start_proxy(reaper()), make_queue(kind)
    client = proxy.connect()
    channel, other, began = client.channel(), client.channel(), time.monotonic()
    held = stall(channel, node, queue)
    closed = channel.expect_closed()
    assert time.monotonic() - began >= 0.5
    assert closed.code == 406 and held[0].consumer_tag in closed.text and not client.inbox[channel.number]
    eventually(lambda: (node.count(queue), node.consumers(queue)) == (3, 0))
    assert is_undisturbed(other) and relay.link_of("basic.consume").open
    assert proxy.metric(REAPED, action="close_channel") == proxy.metric(REAPED) == 1
    assert queue in proxy.wait_for_log("closing its channel.*consumer-reaper")


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_the_action_cancel_ends_the_consumer_and_requeues_with_nack(start_proxy, relay, node, make_queue, kind):
    proxy, queue = start_proxy(cancelling()), make_queue(kind)
    client = proxy.connect(heartbeat=5)
    client.keep_alive()
    channel, began = client.channel(), time.monotonic()
    held = stall(channel, node, queue)
    cancel = channel.expect("basic.cancel")
    assert time.monotonic() - began >= 0.5
    assert cancel.consumer_tag == held[0].consumer_tag and cancel.nowait
    eventually(lambda: (node.count(queue), node.consumers(queue)) == (3, 0))
    assert is_undisturbed(channel) and relay.link_of("basic.consume").open
    assert relay.sent("basic.nack", requeue=True) and not relay.sent("basic.reject")
    assert proxy.metric(REAPED, action="cancel") == 1
    assert queue in proxy.wait_for_log("cancelling.*consumer-reaper")


def test_a_large_window_of_a_quorum_queue_is_requeued_whole(start_proxy, node, make_queue):
    queue = make_queue("quorum")
    node.fill(queue, [b"job"] * 500)
    channel = start_proxy(cancelling()).connect().channel()
    channel.consume(queue, prefetch=500)
    channel.expect("basic.cancel")
    eventually(lambda: node.count(queue) == 500)


def test_late_settlements_are_harmless(start_proxy, relay, node, queue):
    channel = start_proxy(cancelling()).connect().channel()
    held = stall(channel, node, queue)
    channel.expect("basic.cancel")
    channel.send("basic.reject", delivery_tag=held[1].delivery_tag)
    channel.ack(held[0])
    channel.send("basic.nack", delivery_tag=held[2].delivery_tag, multiple=True)
    channel.call("basic.cancel", consumer_tag=held[0].consumer_tag)
    assert is_undisturbed(channel)
    assert not relay.sent("basic.ack")
    eventually(lambda: node.count(queue) == 3)


def test_other_consumers_on_the_channel_go_on(start_proxy, node, make_queue):
    dead, alive = make_queue(), make_queue()
    channel = start_proxy(cancelling("1h") + rule(dead, stalled_after="500ms")).connect().channel()
    channel.consume(alive, prefetch=5)
    earlier = receives(channel, node, alive)
    held = stall(channel, node, dead)
    assert channel.expect("basic.cancel").consumer_tag == held[0].consumer_tag
    later = receives(channel, node, alive)
    assert (earlier.delivery_tag, later.delivery_tag) == (1, 5)
    # This ends on a reaped tag, and covers one live delivery.
    channel.ack(held[2], multiple=True)
    assert is_undisturbed(channel)
    channel.close()
    eventually(lambda: (node.count(dead), node.count(alive)) == (3, 1))
    assert node.take(alive, 1)[0].body == later.body


def test_a_reaped_client_can_consume_again_under_the_same_tag(start_proxy, node, queue):
    channel = start_proxy(cancelling()).connect().channel()
    stall(channel, node, queue, consumer_tag="worker")
    channel.expect("basic.cancel")
    channel.consume(queue, consumer_tag="worker")
    again = channel.deliveries(3)
    assert sorted(delivery.body for delivery in again) == JOBS
    channel.ack(again[-1], multiple=True)
    assert is_undisturbed(channel)


def test_without_cancel_notify_the_channel_is_closed(start_proxy, node, queue):
    client = start_proxy(cancelling()).connect(capabilities=[])
    channel, other = client.channel(), client.channel()
    stall(channel, node, queue)
    assert channel.expect_closed().code >= 400
    eventually(lambda: node.count(queue) == 3)
    assert is_undisturbed(other)


def test_a_client_that_never_answers_the_close_still_lets_go(start_proxy, node, queue):
    stall(start_proxy(reaper()).connect(capabilities=[]).channel(), node, queue)
    eventually(lambda: (node.count(queue), node.consumers(queue)) == (3, 0))


def test_a_transactional_channel_is_closed(start_proxy, node, make_queue):
    queue, results = make_queue(), make_queue()
    channel = start_proxy(cancelling()).connect().channel()
    channel.call("tx.select")
    channel.publish(results, b"uncommitted")
    stall(channel, node, queue)
    assert channel.expect_closed().code >= 400
    eventually(lambda: node.count(queue) == 3)
    assert node.count(results) == 0


def test_acks_count_only_once_they_are_committed(start_proxy, node, make_queue):
    proxy, queues = start_proxy(reaper("1s")), [make_queue(), make_queue()]
    done, hung = proxy.connect().channel(), proxy.connect().channel()
    for channel, queue in zip((done, hung), queues, strict=True):
        channel.call("tx.select")
        channel.ack(stall(channel, node, queue)[-1], multiple=True)
        if channel is done:
            channel.call("tx.commit")
    assert hung.expect_closed().code == 406
    eventually(lambda: node.count(queues[1]) == 3)
    assert is_undisturbed(done)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_messages_that_were_copied_from_a_stream_are_not_destroyed(start_proxy, node, make_queue, kind):
    channel, queue = start_proxy(cancelling()).connect().channel(), make_queue(kind)
    node.fill(queue, JOBS, headers={"x-stream-offset": 7})
    channel.consume(queue, prefetch=3)
    channel.deliveries(3)
    assert channel.expect_closed().code == 406
    eventually(lambda: node.count(queue) == 3)


def test_one_message_without_an_offset_shows_that_a_queue_is_no_stream(start_proxy, node, queue):
    node.fill(queue, [b"copied"], headers={"x-stream-offset": 7})
    node.fill(queue, [b"plain"])
    channel = start_proxy(cancelling()).connect().channel()
    channel.consume(queue, prefetch=3)
    channel.expect("basic.cancel")
    eventually(lambda: node.count(queue) == 2)


def test_a_client_that_stopped_reading_is_disconnected(start_proxy, node, queue):
    proxy = start_proxy(reaper("2s"))
    node.fill(queue, [bytes(1 << 18)] * 80)
    client = proxy.connect(receive_buffer=4096)
    client.channel().send("basic.consume", queue=queue)
    eventually(lambda: node.consumers(queue) == 1)
    eventually(lambda: (node.count(queue), node.consumers(queue)) == (80, 0))
    proxy.wait_for_metric("amqplug_clients", 0)
    with pytest.raises((ConnectionClosed, Disconnected)):
        client.expect("basic.cancel", channel=1)


def test_the_action_close_connection(start_proxy, node, queue):
    proxy = start_proxy(reaper(action="close-connection"))
    channel = proxy.connect().channel()
    stall(channel, node, queue)
    assert "consumer" in channel.client.expect_closed().text
    eventually(lambda: node.count(queue) == 3)
    assert proxy.metric(REAPED, action="close_connection") == 1


def test_the_action_log_reports_once_and_touches_nothing(start_proxy, node, make_queue):
    queue, later = make_queue(), make_queue()
    proxy = start_proxy(reaper(action="log") + rule(later, action="close-channel"))
    channel = proxy.connect().channel()
    held = stall(channel, node, queue)
    proxy.wait_for_log(f"{queue}.*consumer-reaper")
    outlast_a_reaping(proxy, node, later)
    assert proxy.metric(REAPED, action="log") == proxy.log.count(queue) == 1
    channel.ack(held[-1], multiple=True)
    receives(channel, node, queue)


@pytest.mark.parametrize("kind", ["auto_delete", "exclusive", "stream", "x-expires"])
def test_where_a_close_could_destroy_messages_the_default_is_to_log(start_proxy, node, make_queue, kind):
    proxy = start_proxy(reaper())
    channel = proxy.connect().channel()
    if kind == "stream":
        queue = make_queue("stream")
        stall(channel, node, queue, arguments={"x-stream-offset": "first"})
    else:
        queue = channel.declare(unique("queue"), **(EXPIRING if kind == "x-expires" else {kind: True}))
        stall(channel, node, queue)
    proxy.wait_for_metric(REAPED, 1, action="log")
    outlast_a_reaping(proxy, node, make_queue())
    assert is_undisturbed(channel) and node.exists(queue)
    assert proxy.metric(REAPED, action="close_channel") == 1


@pytest.mark.parametrize("set_for", ["all queues", "that queue"])
def test_a_queue_with_x_expires_is_reaped_only_by_its_own_entry(start_proxy, node, set_for):
    queue, is_own = unique("queue"), set_for == "that queue"
    proxy = start_proxy(reaper() + rule(queue, action="cancel") if is_own else cancelling())
    channel = proxy.connect().channel()
    stall(channel, node, channel.declare(queue, **EXPIRING))
    proxy.wait_for_metric(REAPED, 1, action="cancel" if is_own else "log")
    eventually(lambda: node.consumers(queue) == (0 if is_own else 1))


@pytest.mark.parametrize("shape", [{"auto_delete": True}, EXPIRING], ids=["auto-delete", "x-expires"])
def test_a_channel_is_not_closed_if_another_of_its_queues_would_go(start_proxy, node, queue, shape):
    proxy = start_proxy(reaper())
    channel = proxy.connect().channel()
    channel.consume(channel.declare(unique("queue"), **shape))
    stall(channel, node, queue)
    proxy.wait_for_metric(REAPED, 1, action="log")
    assert is_undisturbed(channel)


@pytest.mark.parametrize("config", [reaper(), cancelling()], ids=["default", "cancel"])
@pytest.mark.parametrize("source", ["basic.get", "a cancelled consumer"])
def test_what_is_held_with_no_consumer_is_freed_by_closing_the_channel(start_proxy, node, queue, config, source):
    channel = start_proxy(config).connect().channel()
    if source == "basic.get":
        node.fill(queue, JOBS)
        assert channel.get(queue, no_ack=False)
    else:
        channel.call("basic.cancel", consumer_tag=stall(channel, node, queue)[0].consumer_tag)
    assert channel.expect_closed().code == 406
    eventually(lambda: node.count(queue) == 3)


def test_a_poller_that_settles_what_it_gets_is_never_reaped(start_proxy, node, make_queue):
    proxy, queue = start_proxy(reaper("1s")), make_queue()
    node.fill(queue, JOBS)
    channel = proxy.connect().channel()
    channel.get(queue)
    channel.ack(channel.get(queue, no_ack=False))
    outlast_a_reaping(proxy, node, make_queue())
    assert is_undisturbed(channel) and proxy.metric(REAPED) == 1


def stall_with_timeout(proxy, node, make_queue, given_on, milliseconds):
    channel, timeout = proxy.connect().channel(), {"x-consumer-timeout": milliseconds}
    if given_on == "queue":
        queue = channel.declare(make_queue(arguments=timeout), durable=True, arguments=timeout)
        stall(channel, node, queue)
    else:
        stall(channel, node, make_queue(), arguments=timeout)
    return channel


@pytest.mark.parametrize("given_on", ["queue", "consumer"])
def test_x_consumer_timeout_lengthens_the_patience(start_proxy, node, make_queue, given_on):
    proxy = start_proxy(reaper())
    channel = stall_with_timeout(proxy, node, make_queue, given_on, 3_600_000)
    outlast_a_reaping(proxy, node, make_queue())
    assert is_undisturbed(channel) and proxy.metric(REAPED) == 1


def test_x_consumer_timeout_shortens_it_too(proxy, node, make_queue):
    for channel in [stall_with_timeout(proxy, node, make_queue, given_on, 500) for given_on in ("queue", "consumer")]:
        assert "consumer-reaper" in channel.expect_closed().text


def test_a_queues_entry_can_only_lengthen_x_consumer_timeout(start_proxy, node, make_queue):
    long_entry, short_entry = make_queue(), make_queue()
    proxy = start_proxy(reaper() + rule(long_entry, stalled_after="1h") + rule(short_entry, stalled_after="100ms"))
    channel = proxy.connect().channel()
    stall(channel, node, long_entry, arguments={"x-consumer-timeout": 100})
    stall(channel, node, short_entry, arguments={"x-consumer-timeout": 3_600_000})
    outlast_a_reaping(proxy, node, make_queue())
    assert proxy.metric(REAPED) == 1


def test_a_queue_that_used_to_be_a_stream_loses_nothing(start_proxy, relay, node, make_queue):
    channel, queue = start_proxy(cancelling()).connect().channel(), make_queue("stream")
    channel.declare(queue, durable=True, arguments={"x-queue-type": "stream"})
    with node.connect() as client:
        direct = client.channel()
        direct.call("queue.delete", queue=queue)
        direct.declare(queue, durable=True)
    stall(channel, node, queue)
    channel.expect("basic.cancel", "channel.close")
    eventually(lambda: node.count(queue) == 3)
    assert not relay.sent("basic.ack")


def test_a_stream_is_known_by_its_deliveries(start_proxy, node, make_queue):
    proxy = start_proxy(reaper())
    channel = proxy.connect().channel()
    stall(channel, node, make_queue("stream"))
    proxy.wait_for_metric(REAPED, 1, action="log")
    assert is_undisturbed(channel)


def test_an_auto_delete_queue_is_known_from_another_clients_declare(start_proxy, node):
    proxy = start_proxy(reaper())
    with proxy.connect() as declarer:
        queue = declarer.channel().declare(unique("queue"), auto_delete=True)
    stall(proxy.connect().channel(), node, queue)
    proxy.wait_for_metric(REAPED, 1)
    assert proxy.metric(REAPED, action="log") == 1 and node.consumers(queue) == 1


def test_a_queue_pattern_sets_its_own_patience(start_proxy, node, make_queue):
    patient, other = make_queue(), make_queue()
    proxy = start_proxy(reaper() + rule(f"*{patient[-8:]}", stalled_after="1h"))
    channel = proxy.connect().channel()
    stall(channel, node, patient)
    outlast_a_reaping(proxy, node, other)
    assert is_undisturbed(channel) and proxy.metric(REAPED) == 1


@pytest.mark.parametrize("config", ["", '[[plugin]]\nname = "consumer-reaper"\nenabled = false\n'])
def test_by_default_or_turned_off_a_short_stall_is_left_alone(start_proxy, node, queue, config):
    channel = start_proxy(config).connect().channel()
    stall(channel, node, queue)
    assert channel.poll(timeout=1.5) is None


def test_idle_and_no_ack_consumers_are_never_reaped(start_proxy, node, make_queue):
    proxy, empty, done, unacked = start_proxy(reaper("2s")), make_queue(), make_queue(), make_queue()
    channel = proxy.connect().channel()
    channel.consume(empty)
    channel.ack(stall(channel, node, done)[-1], multiple=True)
    stall(channel, node, unacked, no_ack=True)
    outlast_a_reaping(proxy, node, make_queue())
    # The clock starts at this delivery, not at the start of the long wait for it.
    delivery = receives(channel, node, empty)
    assert channel.poll(timeout=0.7) is None
    channel.ack(delivery)
    assert is_undisturbed(channel) and proxy.metric(REAPED) == 1


def test_a_slow_consumer_that_makes_progress_is_never_reaped(start_proxy, node, queue):
    proxy = start_proxy(reaper("2s"))
    node.fill(queue, [b"job"] * 16)
    channel = proxy.connect().channel()
    channel.consume(queue, prefetch=16)
    # The oldest delivery is held to the end, for twice the limit. Any kind of settling is progress.
    for delivery in reversed(channel.deliveries(16)):
        assert channel.poll(timeout=0.25) is None
        channel.send("basic.ack" if delivery.delivery_tag > 10 else "basic.reject", delivery_tag=delivery.delivery_tag)
    assert is_undisturbed(channel) and proxy.metric(REAPED) == 0


def test_a_consumer_that_waits_on_a_recovery_is_never_reaped(start_proxy, relay, node, queue):
    proxy = start_proxy(reaper("2s"))
    channel = proxy.connect().channel()
    stall(channel, node, queue)
    with outage(proxy, relay):
        stays(lambda: proxy.metric(REAPED) == 0, "no reaping", 3)
    proxy.wait_for_metric(REATTACHED, 3)
    assert channel.poll(timeout=0.7) is None, "the outage was counted against the consumer"
    assert channel.expect_closed().code == 406
    eventually(lambda: node.count(queue) == 3)


def test_a_reaped_consumer_is_not_restored_or_resubscribed(start_proxy, relay, node, make_queue):
    proxy, queue = start_proxy(cancelling() + plugin("reconnect", resubscribe=True)), make_queue()
    channel = proxy.connect().channel()
    channel.consume(make_queue())
    stall(channel, node, queue)
    channel.expect("basic.cancel")
    with outage(proxy, relay):
        pass
    round_trip(channel)
    assert channel.poll(timeout=1.5) is None
    assert node.consumers(queue) == 0 and proxy.metric(REAPED) == 1


@pytest.mark.parametrize("despite", ["nothing", "x-consumer-timeout", "x-expires"])
def test_legacy_cancels_by_default(start_proxy, node, queue, despite):
    channel = start_proxy(reaper(legacy=True)).connect().channel()
    if despite == "x-expires":
        queue = channel.declare(unique("queue"), **EXPIRING)
    stall(channel, node, queue, arguments={"x-consumer-timeout": 3_600_000} if despite == "x-consumer-timeout" else {})
    channel.expect("basic.cancel")
    eventually(lambda: node.count(queue) == 3)


def test_legacy_leaves_alone_what_is_held_with_no_consumer(start_proxy, node, make_queue):
    proxy, polled = start_proxy(reaper(legacy=True)), make_queue()
    channel, later = proxy.connect().channel(), proxy.connect().channel()
    node.fill(polled, JOBS)
    assert channel.get(polled, no_ack=False)
    channel.call("basic.cancel", consumer_tag=stall(channel, node, make_queue())[0].consumer_tag)
    stall(later, node, make_queue())
    later.expect("basic.cancel")
    assert is_undisturbed(channel) and proxy.metric(REAPED) == 1

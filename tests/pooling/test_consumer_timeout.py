"""RabbitMQ 4.3 times a consumer out with basic.cancel. The relay plays that part."""

import pytest

from harness import eventually
from harness.outage import holding, is_undisturbed, receives


def time_out(relay, queue):
    link = relay.link_of("basic.consume", queue=queue)
    [consume] = link.sent("basic.consume", queue=queue)
    tag = [it for it in link.received("basic.consume-ok") if it.channel == consume.channel][-1].consumer_tag
    link.inject(consume.channel, "basic.cancel", consumer_tag=tag, nowait=True)
    return link


@pytest.fixture(params=["", "[pool]\nshare_consumers = true\n"], ids=["own link", "shared"])
def proxy(request, start_proxy, relay):
    relay.version = "4.3.5"
    return start_proxy(request.param, workers=1)


def test_a_client_without_cancel_notify_has_its_channel_closed(proxy, relay, node, make_queue):
    slow, other, neighbour = make_queue(), make_queue(), proxy.connect().channel()
    neighbour.consume(other, prefetch=1)
    channel, _ = holding(proxy, node, slow, [b"job"], capabilities=[])
    link = time_out(relay, slow)
    assert channel.expect_closed().code == 406
    eventually(lambda: (node.count(slow), node.consumers(slow)) == (1, 0))
    receives(neighbour, node, other)
    assert is_undisturbed(channel.client.channel()) and not link.received("connection.close")


def test_one_that_understands_is_cancelled_and_may_use_the_tag_again(proxy, relay, node, queue):
    channel, [job] = holding(proxy, node, queue, [b"job"])
    link = time_out(relay, queue)
    assert channel.expect("basic.cancel").consumer_tag == job.consumer_tag
    channel.send("basic.cancel-ok", consumer_tag=job.consumer_tag)
    channel.ack(job)
    # The real broker still has the tag, as 4.3 does, and would close the link over a second use.
    channel.consume(queue, consumer_tag=job.consumer_tag)
    assert receives(channel, node, queue).consumer_tag == job.consumer_tag
    assert link.open and proxy.metric("amqplug_links_lost_total") == 0


@pytest.mark.parametrize(("version", "held"), [("4.2.5", [b"job"]), ("4.3.5", [])], ids=["before 4.3", "nothing held"])
def test_a_cancel_that_cannot_be_a_timeout_closes_nothing(start_proxy, relay, node, queue, version, held):
    relay.version = version
    channel, _ = holding(start_proxy(), node, queue, held, capabilities=[])
    link = time_out(relay, queue)
    eventually(lambda: link.sent("basic.cancel"), "the tag to be freed")
    assert is_undisturbed(channel)

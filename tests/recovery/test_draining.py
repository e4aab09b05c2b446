"""A planned move makes before it breaks, so nothing is delivered again."""

import pytest

from harness import PATIENCE, TO_BROKER, Link, eventually, stays, unique
from harness.outage import (
    CLOSED,
    REATTACHED,
    announce,
    holding,
    is_undisturbed,
    left_by,
    plugin,
    receives,
    told,
)

JOBS = [b"a", b"b", b"c"]


class Pair:
    """A proxy with two upstreams, whose clients are all on the old one until the drain."""

    def __init__(self, proxy, old, new):
        self.proxy, self.old, self.new = proxy, old, new
        proxy.control("drain", new.url)

    def drain(self, consumers=0):
        """Returns once that many consumers are attached on the new node. One whose prefetch is full is not."""
        self.proxy.control("drain", "--undo", self.new.url)
        self.proxy.control("drain", self.old.url)
        eventually(lambda: len(self.new.received("basic.consume-ok")) >= consumers, "the consumers to move")

    def drain_busy(self):
        """For consumers whose prefetch is full. Nothing shows on the wire, since they stay on the old node for now."""
        self.drain()
        eventually(lambda: all(it["role"] != "private" for it in self.proxy.json("links")), "their links to retire")

    def state(self):
        upstreams = self.proxy.json("status")["upstreams"]
        return next(it["state"] for it in upstreams if f"127.0.0.1:{self.old.port}" in it.values())

    def wait_until_drained(self):
        eventually(lambda: self.state() == "drained" and not self.old.open_links, "the old node to be left")


@pytest.fixture
def start_pair(start_proxy, relay, make_relay, node):
    def start(config="", **options):
        new = make_relay(node.port)
        return Pair(start_proxy(config, flags=[new.url], **options), relay, new)

    return start


def redeliveries(pair):
    return pair.new.received("basic.deliver", redelivered=True)


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("config", ["", "[pool]\nshare_consumers = true\n"], ids=["own links", "shared"])
def test_several_workers_settle_on_the_old_link_and_get_new_work_on_the_new(start_pair, node, make_queue, kind, config):
    pair, queue = start_pair(config, workers=2), make_queue(kind)
    products = ["py-amqp", "Bunny", "Pika"]
    workers = [holding(pair.proxy, node, queue, JOBS, properties={"product": name}) for name in products]
    pair.drain_busy()
    assert pair.state() == "draining" and node.count(queue) == 0
    for channel, held in workers:
        channel.ack(held[0])
        channel.ack(held[2], multiple=True)
    pair.wait_until_drained()
    eventually(lambda: node.consumers(queue) == 3)
    node.fill(queue, [b"new"] * 9)
    for channel, _ in workers:
        fresh = channel.deliveries(3)
        assert [(it.body, it.delivery_tag, it.redelivered) for it in fresh] == [(b"new", n, False) for n in (4, 5, 6)]
    assert not redeliveries(pair) and node.count(queue) == 0
    assert all(is_undisturbed(channel) for channel, _ in workers)


def test_what_is_held_on_the_old_link_counts_against_the_prefetch(start_pair, node, queue):
    pair = start_pair()
    channel, held = holding(pair.proxy, node, queue, JOBS)
    node.fill(queue, [b"d", b"e"])
    pair.drain_busy()
    assert channel.poll() is None
    channel.ack(held[1])
    assert channel.delivery().body == b"d" and channel.poll() is None


def moved_while_holding(start_pair, node, queue):
    """A worker with room for more, whose jobs are on the old link and whose consumer is on the new."""
    pair = start_pair()
    node.fill(queue, JOBS)
    channel = pair.proxy.connect().channel()
    channel.consume(queue, prefetch=10)
    held = channel.deliveries(3)
    pair.drain(consumers=1)
    return pair, channel, held


def test_each_settlement_goes_to_the_link_of_its_delivery(start_pair, node, queue):
    pair, channel, held = moved_while_holding(start_pair, node, queue)
    covered, beyond = (receives(channel, node, queue) for _ in range(2))
    channel.send("basic.reject", delivery_tag=held[1].delivery_tag, requeue=True)
    assert channel.delivery().body == b"b"
    channel.ack(covered, multiple=True)
    pair.wait_until_drained()
    assert left_by(channel, node, queue) == [b"b", beyond.body]


def test_a_busy_worker_hides_no_job_from_an_idle_one(start_pair, node, queue):
    pair = start_pair()
    channel, [job] = holding(pair.proxy, node, queue, [b"long"])
    node.fill(queue, [b"next"])
    pair.drain_busy()
    stays(lambda: node.count(queue) == 1, "the next job to be there for others", 0.5)
    channel.ack(job)
    assert channel.delivery().body == b"next"


@pytest.mark.parametrize("step", ["ack", "cancel"])
def test_a_busy_worker_keeps_its_queue_from_expiring(start_pair, node, make_queue, step):
    pair, queue = start_pair(), make_queue(arguments={"x-expires": 4000})
    channel, [job] = holding(pair.proxy, node, queue, [b"long"])
    node.fill(queue, [b"next"])
    pair.drain_busy()
    # To ask the broker about the queue would renew its lease.
    assert channel.poll(timeout=5) is None and not pair.old.sent("basic.cancel")
    if step == "cancel":
        channel.call("basic.cancel", consumer_tag=job.consumer_tag)
        eventually(lambda: node.consumers(queue) == 0)
        channel.consume(queue)
    channel.ack(job)
    fresh = channel.delivery()
    assert (fresh.body, fresh.redelivered) == (b"next", False)
    pair.wait_until_drained()
    assert len(pair.old.received("basic.deliver")) == 1


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize("settles", [True, False], ids=["it settles", "it does not"])
def test_a_single_active_consumer_hands_over_in_order(start_pair, node, make_queue, kind, settles):
    pair, arguments = start_pair(), {"x-single-active-consumer": True, "x-queue-type": kind}
    queue = make_queue(kind, arguments)
    with pair.proxy.connect() as declarer:
        declarer.channel().declare(queue, durable=True, arguments=arguments)
    active, held = holding(pair.proxy, node, queue, [b"a", b"b"])
    node.fill(queue, [b"c", b"d"])
    standby = node.connect().channel()
    standby.consume(queue, prefetch=10)
    pair.drain()
    assert standby.poll(timeout=0.5) is None
    if settles:
        active.ack(held[0])
        assert standby.poll() is None and active.poll(timeout=0) is None
        active.ack(held[1])
    rest = [b"c", b"d"] if settles else [b"a", b"b", b"c", b"d"]
    assert [it.body for it in standby.deliveries(len(rest))] == rest
    if settles:
        assert is_undisturbed(active)
    else:
        told(pair.proxy, active.client, "deliveries")
    pair.wait_until_drained()


def test_an_exclusive_consumer_keeps_others_out_while_it_holds_a_job(start_pair, node, queue):
    pair = start_pair()
    channel = pair.proxy.connect().channel()
    channel.consume(queue, prefetch=1, exclusive=True)
    job = receives(channel, node, queue)
    pair.drain()
    stays(lambda: node.consumers(queue) == 1 and not pair.old.sent("basic.cancel"), "its hold on the queue", 0.5)
    channel.ack(job)
    pair.wait_until_drained()
    assert receives(channel, node, queue).delivery_tag == 2


def test_an_exclusive_consumer_of_an_exclusive_queue_holds_up_no_move(start_pair, node, queue):
    pair = start_pair()
    channel, [job] = holding(pair.proxy, node, queue, [b"job"])
    channel.consume(inbox := channel.declare(unique("inbox"), exclusive=True), exclusive=True)
    pair.drain(consumers=1)
    channel.ack(receives(channel, node, inbox))
    assert pair.state() == "draining" and not redeliveries(pair)
    channel.ack(job)
    pair.wait_until_drained()
    assert left_by(channel, node, queue) == []


def test_durable_topology_is_not_declared_again(start_pair, node, make_queue):
    pair, queue, deleted, changed = start_pair(), make_queue(), make_queue(), make_queue()
    channel, held = holding(pair.proxy, node, queue, JOBS)
    direct = node.connect().channel()
    for name in deleted, changed:
        channel.declare(name, durable=True)
        direct.call("queue.delete", queue=name)
    direct.declare(changed, durable=True, arguments={"x-max-length": 1})
    pair.drain_busy()
    channel.ack(held[2], multiple=True)
    pair.wait_until_drained()
    receives(channel, node, queue)
    assert not pair.new.sent("queue.declare") and not node.exists(deleted)


def test_the_owner_of_a_lock_that_another_took_in_the_move_is_told_soon(start_pair, node):
    pair, lock = start_pair(), unique("lock")
    owner = pair.proxy.connect().channel()
    owner.declare(lock, exclusive=True)
    pair.new.hold(TO_BROKER)
    pair.drain()
    eventually(lambda: not node.exists(lock))
    node.connect().channel().declare(lock, exclusive=True)
    pair.new.resume()
    # Had the broker gone silent, it would be 45 s.
    assert "RESOURCE_LOCKED" in owner.client.expect_closed(timeout=30).text


def test_a_message_from_basic_get_stays_valid(start_pair, node, queue):
    pair = start_pair()
    node.fill(queue, [b"a", b"b"])
    channel = pair.proxy.connect().channel()
    held = channel.get(queue, no_ack=False)
    pair.drain()
    stays(lambda: node.count(queue) == 1, "the message to stay with its client", 0.5)
    assert channel.get(queue).body == b"b" and pair.state() == "draining"
    channel.ack(held)
    pair.wait_until_drained()
    assert left_by(channel, node, queue) == []


def test_a_transactional_worker_finishes_what_it_holds_before_it_moves(start_pair, node, make_queue):
    pair, queue, results = start_pair(), make_queue(), make_queue()
    node.fill(queue, JOBS)
    channel = pair.proxy.connect().channel()
    channel.call("tx.select")
    channel.consume(queue, prefetch=3)
    held = channel.deliveries(3)
    pair.drain()
    eventually(lambda: pair.old.received("basic.cancel-ok"))
    for job in held:
        channel.publish(results, job.body)
        channel.ack(job)
        channel.call("tx.commit")
    pair.wait_until_drained()
    fresh = receives(channel, node, queue)
    assert node.count(results) == 3 and left_by(channel, node, queue) == [fresh.body]


@pytest.mark.parametrize("link", ["private", "shared"])
def test_publishes_whose_confirms_do_not_come_are_sent_again_on_the_new_link(start_pair, node, make_queue, link):
    pair, queue = start_pair(), make_queue("quorum")
    channel = pair.proxy.connect().channel(confirm=True)
    if link == "private":
        channel.consume(make_queue())
    channel.publish_confirmed(queue)
    with node.paused(queue):
        channel.publish(queue, b"stuck")
        eventually(lambda: len(pair.old.sent("basic.publish")) == 2)
        pair.drain()
        eventually(lambda: pair.new.sent("basic.publish"), "the publish to be sent again", 30 + PATIENCE)
    assert channel.confirms() == {1: True, 2: True}
    pair.wait_until_drained()


def test_a_close_behind_a_publish_whose_confirm_does_not_come_gets_no_close_ok(start_pair, queue):
    # With the usual heartbeat the link would be found dead before the move gives up.
    pair = start_pair('[pool]\nheartbeat = "120s"\n')
    channel = pair.proxy.connect().channel(confirm=True)
    channel.publish_confirmed(queue)
    pair.old.before(TO_BROKER, "basic.publish", Link.hold)
    channel.publish(queue, b"stuck")
    eventually(lambda: pair.old.triggered)
    pair.drain()
    assert channel.poll() is None
    channel.publish(queue, b"behind it")
    channel.client.send("connection.close", reply_code=200)
    assert channel.client.expect_closed(timeout=30 + PATIENCE).code == 320
    assert not channel.client.inbox[0]


@pytest.mark.parametrize("kind", ["exclusive", "auto_delete"])
def test_the_backlog_of_a_queue_that_cannot_move_is_read_to_the_end(start_pair, node, kind):
    pair, bodies = start_pair(), [b"%d" % number for number in range(14)]
    channel = pair.proxy.connect().channel()
    inbox = channel.declare(unique("inbox"), **{kind: True})
    node.fill(inbox, bodies)
    channel.consume(inbox, prefetch=2)
    pair.drain()
    # In all, this outlasts the 5 s that other work gets.
    for body in bodies:
        delivery = channel.delivery()
        assert delivery.body == body and channel.poll("basic.cancel", timeout=0.45) is None
        channel.ack(delivery)
    pair.wait_until_drained()
    eventually(lambda: pair.new.received("basic.consume-ok"))
    receives(channel, node, inbox)


@pytest.mark.parametrize("name", ["", "inbox"], ids=["server-named", "named"])
def test_an_exclusive_queue_moves_too_though_jobs_are_held_beside_it(start_pair, node, queue, name):
    pair, key = start_pair(), unique("key")
    worker, held = holding(pair.proxy, node, queue, JOBS, properties={"product": "py-amqp"})
    control = worker.client.channel()
    inbox = control.declare(name and unique(name), exclusive=True)
    control.call("queue.bind", queue=inbox, exchange="amq.direct", routing_key=key)
    control.consume(inbox, no_ack=True)
    pair.drain(consumers=1)
    assert announce(node, "amq.direct", key) and control.delivery().body == b"news"
    worker.ack(held[1], multiple=True)
    assert is_undisturbed(control) and not redeliveries(pair)
    assert left_by(worker, node, queue) == [b"c"]
    pair.wait_until_drained()


def test_an_exclusive_queue_that_goes_with_its_consumer_is_not_deleted_as_well(start_pair, node, queue):
    """A delete could cross the broker's own, and its 405 would close the channel that holds the jobs."""
    pair = start_pair()
    worker, held = holding(pair.proxy, node, queue, JOBS)
    control = worker.client.channel()
    control.consume(events := control.declare(unique("events"), exclusive=True, auto_delete=True), no_ack=True)
    pair.drain(consumers=1)
    receives(control, node, events)
    assert not pair.old.sent("queue.delete")
    worker.ack(held[1], multiple=True)
    assert not redeliveries(pair) and left_by(worker, node, queue) == [b"c"]


def test_a_reply_that_is_on_its_way_is_waited_for(start_pair, node, queue):
    pair = start_pair()
    channel = pair.proxy.connect().channel(confirm=True)
    channel.consume(inbox := channel.declare(exclusive=True), no_ack=True)
    channel.publish_confirmed(queue, b"request", reply_to=inbox)
    pair.drain()
    assert channel.poll(timeout=0.5) is None
    receives(channel, node, node.take(queue, 1)[0].properties["reply_to"])
    pair.wait_until_drained()
    assert is_undisturbed(channel)


def test_losing_the_old_link_later_is_an_ordinary_loss(start_pair, node, queue):
    pair = start_pair()
    channel, held = holding(pair.proxy, node, queue, JOBS)
    pair.drain_busy()
    pair.old.cut()
    pair.proxy.wait_for_metric(REATTACHED, 3)
    channel.ack(held[1])
    assert left_by(channel, node, queue) == [b"a", b"c"]


def test_a_library_that_drops_its_work_is_told_if_that_then_goes_elsewhere(start_pair, node, queue):
    pair = start_pair()
    channel, _ = holding(pair.proxy, node, queue, JOBS, properties={"product": "py-amqp"})
    pair.drain_busy()
    node.connect().channel().consume(queue, arguments={"x-priority": 10})
    pair.old.cut()
    told(pair.proxy, channel.client, "library")


def test_losing_the_new_link_leaves_what_is_held_on_the_old(start_pair, node, queue):
    pair, channel, held = moved_while_holding(start_pair, node, queue)
    pair.new.cut()
    eventually(lambda: len(pair.new.received("basic.consume-ok")) == 2)
    channel.ack(held[1])
    assert left_by(channel, node, queue) == [b"a", b"c"]


@pytest.mark.parametrize("ending", ["crash", "channel.close"])
def test_a_worker_that_ends_gives_back_what_it_held_on_the_old_link(start_pair, node, queue, ending):
    pair = start_pair()
    channel, _ = holding(pair.proxy, node, queue, JOBS)
    pair.drain_busy()
    channel.client.crash() if ending == "crash" else channel.close()
    pair.wait_until_drained()
    eventually(lambda: (node.count(queue), node.consumers(queue)) == (3, 0))


def test_the_reaper_frees_what_is_held_on_the_old_link(start_pair, node, queue):
    pair = start_pair(plugin("consumer-reaper", stalled_after="2s"))
    channel, _ = holding(pair.proxy, node, queue, JOBS)
    pair.drain_busy()
    assert channel.expect_closed().code == 406
    pair.wait_until_drained()
    eventually(lambda: node.count(queue) == 3)


def test_a_rule_to_tell_applies_only_to_a_queue_that_ends_with_its_link(start_pair, node, queue):
    pair = start_pair(plugin("reconnect", rules=[{"action": "tell"}]))
    worker, held = holding(pair.proxy, node, queue, JOBS)
    owner = pair.proxy.connect().channel()
    owner.declare(unique("lock"), exclusive=True)
    pair.drain_busy()
    told(pair.proxy, owner.client, "rule")
    worker.ack(held[2], multiple=True)
    assert left_by(worker, node, queue) == [] and pair.proxy.metric(CLOSED) == 1

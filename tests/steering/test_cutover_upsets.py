"""What could cost a cutover a message, an order or a client."""

import threading
import time

import pytest

from harness import PATIENCE, eventually, stays, unique
from harness.outage import is_undisturbed
from harness.pair import backlog, work
from harness.proxy import Proxy
from harness.relay import TO_BROKER

UNREAD = "clients to read the messages in their exclusive or auto-delete queues"


def begin_emptying(pair):
    worker, publisher = backlog(pair, 150)
    pair.begin()
    pair.wait_for(publishers={"old": 0, "new": 1})
    return worker, publisher


def test_unread_results_in_an_auto_delete_queue_follow_their_client(pair):
    client = pair.connect().channel(confirm=True)
    client.publish_all(client.declare("results", auto_delete=True), [b"0", b"1"])
    client.confirms()
    assert pair.cutover()["carried"] == 2
    client.consume("results")
    assert work(client, 2) == [0, 1]


@pytest.mark.parametrize("name", ["", "mine"])
def test_unread_messages_in_an_exclusive_queue_are_waited_for(pair, name):
    client = pair.connect().channel(confirm=True)
    client.publish_confirmed(queue := client.declare(name, exclusive=True), b"kept")
    command = pair.begin()
    pair.wait_for(stage="emptying", waiting_for=UNREAD)
    assert client.get(queue).body == b"kept" and command.wait(PATIENCE) == 0 and pair.closes() == ""


@pytest.mark.parametrize("by_policy", [False, True])
def test_a_queue_that_expires_when_unused_loses_nothing(pair, by_policy):
    if by_policy:
        pair.green.ctl("set_policy", "-p", pair.vhost, "brief", "work", '{"expires": 3000}')
    worker, publisher = backlog(pair, 150, arguments={} if by_policy else {"x-expires": 3000})
    pair.begin()
    time.sleep(0.5)
    publisher.publish_confirmed("work", b"150", mandatory=True)
    time.sleep(4)
    assert work(worker, 151) == list(range(151))
    pair.wait_for(stage="done")


@pytest.mark.parametrize("is_exclusive", [False, True])
def test_nobody_overtakes_a_sole_consumers_long_job(pair, is_exclusive):
    options = {"exclusive": True} if is_exclusive else {"arguments": {"x-single-active-consumer": True}}
    active, publisher = backlog(pair, 1, **options)
    job, consumers = active.delivery(), [active]
    if not is_exclusive:
        consumers.append(pair.connect().channel())
        consumers[1].consume("work", prefetch=1)
    pair.begin()
    publisher.publish_confirmed("work", b"1")
    assert consumers[-1].poll(timeout=6) is None and pair.report()["stage"] == "emptying"
    active.ack(job)
    assert eventually(lambda: next(filter(None, (it.poll(timeout=0.05) for it in consumers)), None)).body == b"1"
    assert pair.wait_for(stage="done")["carried"] == 0 and pair.closes() == ""


def test_consumers_stay_while_the_new_group_is_down(pair):
    worker, _ = begin_emptying(pair)
    pair.green_relay.refuse()
    pair.green_relay.cut()
    work(worker, 150)
    pair.wait_for(stage="emptying", waiting_for="a broker of the new group to answer")
    assert pair.consumers(pair.blue, "work") == 1 and is_undisturbed(worker)
    pair.green_relay.accept()
    pair.wait_for(stage="done")


def test_publishes_wait_for_a_subscriber_that_is_slow_to_arrive(pair):
    subscriber, publisher = pair.connect().channel(), pair.connect().channel(confirm=True)
    subscriber.call("queue.bind", queue=(own := subscriber.declare(exclusive=True)), exchange="amq.fanout")
    subscriber.consume(own)

    def hold(link):
        link.hold(TO_BROKER)
        threading.Timer(11, link.resume).start()

    pair.green_relay.before(TO_BROKER, "queue.bind", hold)
    pair.begin()
    eventually(lambda: pair.green_relay.triggered)
    publisher.publish_confirmed("", b"7", exchange="amq.fanout")
    assert work(subscriber, 1) == [7] and pair.wait_for(stage="done")["failures"] == []


@pytest.mark.parametrize("afterwards", [False, True])
def test_a_queue_that_no_client_names_is_carried_when_the_operator_names_it(pair, afterwards):
    for broker in pair.blue, pair.green:
        pair.at(broker).declare("dead", durable=True)
    pair.at(pair.blue).publish_confirmed("dead")
    backlog(pair, 0)
    assert 'no queue "deed"' in pair.run("--to", "green", "--queue", "deed", check=False).stdout
    if afterwards:
        pair.cutover()
        assert 'no queue "deed"' in pair.run("--to", "green", "--queue", "deed", check=False).stderr
    assert "knows of 2 queues on default" in pair.run("--to", "green", "--queue", "dead").stdout
    assert (pair.count(pair.blue, "dead"), pair.count(pair.green, "dead")) == (0, 1)


def test_an_undo_can_be_repeated(pair):
    _, publisher = backlog(pair, 0)
    pair.cutover()
    publisher.publish_all("work", [b""] * 150)
    publisher.confirms()
    pair.run("--undo", "--detach")
    pair.run("--undo", "--now", "--detach")
    pair.wait_for(to="default", stage="finishing")


def test_an_undo_while_messages_are_carried_neither_strands_nor_doubles_any(pair):
    channel = pair.connect().channel(confirm=True)
    channel.publish_all(channel.declare("parked", durable=True), [b""] * 15_000)
    channel.confirms()
    pair.begin()
    pair.run("--undo", "--detach")
    pair.cutover()
    assert (pair.count(pair.blue, "parked"), pair.count(pair.green, "parked")) == (0, 15_000)


def test_names_that_the_old_group_lacks_or_locks_are_dropped(pair):
    pair.at(pair.blue).declare("reply", exclusive=True)
    worker, _ = begin_emptying(pair)
    for name in "reply", "gone":
        worker.publish(name)
    time.sleep(0.5)
    work(worker, 150)
    assert [it["name"] for it in pair.wait_for(stage="done")["queues"]] == ["work"]


def test_a_worker_that_restarts_gets_its_backlog_first(pair):
    worker, publisher = begin_emptying(pair)
    publisher.publish_confirmed("work", b"150")
    worker.client.close()
    stays(lambda: pair.report()["stage"] == "emptying")
    (worker := pair.connect().channel()).consume("work", prefetch=1)
    worker.ack(first := worker.delivery())
    assert [int(first.body), *work(worker, 150)] == list(range(151))


def test_an_upgrade_half_way_keeps_the_order(start_pair, relay):
    pair = start_pair(flags=["--reuse-port"])
    begin_emptying(pair)[1].publish_confirmed("work", b"150")
    old = pair.proxy
    new = Proxy(old.folder, relay.url, pair.groups, flags=["--reuse-port"], port=old.port, http_port=old.http_port)
    try:
        eventually(lambda: new.json("status")["pid"] == new.pid)
        stays(lambda: pair.report()["stage"] == "emptying")
        assert old.stop() == 0
        (worker := pair.connect().channel()).consume("work", prefetch=1)
        worker.ack(first := worker.delivery())
        assert [int(first.body), *work(worker, 150)] == list(range(151))
    finally:
        new.finish()


def test_what_a_consumer_removes_meanwhile_goes_on_the_new_group_too(pair):
    worker, publisher = begin_emptying(pair)
    for exchange in "amq.fanout", "amq.direct":
        worker.call("queue.bind", queue="work", exchange=exchange)
    worker.declare("spare", durable=True)
    eventually(lambda: pair.green.exists("spare", vhost=pair.vhost))
    worker.call("queue.delete", queue="spare")
    for exchange in "amq.fanout", "amq.direct":
        worker.call("queue.unbind", queue="work", exchange=exchange)
    worker.call("queue.bind", queue="work", exchange="amq.direct")
    eventually(lambda: not pair.green.exists("spare", vhost=pair.vhost))
    time.sleep(0.5)
    publisher.publish_confirmed("", b"-1", exchange="amq.fanout")
    publisher.publish_confirmed("", b"150", exchange="amq.direct")
    assert work(worker, 151) == list(range(151))


def test_one_cluster_that_the_plan_cannot_recognise_is_not_carried_round_and_round(start_proxy, make_relay, node):
    vhost, user = unique("vhost"), unique("user")
    node.add_vhost(vhost)
    node.add_user(user, "secret", vhost)
    node.permit(user, vhost, "^(work|amq.default)$")
    proxy = start_proxy(f'[groups.green]\nupstream = "{make_relay(node.port).url}"')
    channel = proxy.connect(user=user, password="secret", vhost=vhost).channel(confirm=True)
    channel.publish_confirmed(channel.declare("work", durable=True))
    done = proxy.control("cutover", vhost, "--to", "green", check=False)
    assert done.returncode == 1 and "same cluster" in done.stdout and channel.count("work") == 1


@pytest.mark.parametrize("kind", ["exclusive", "auto_delete"])
def test_a_subscriber_without_acks_that_is_behind_is_waited_for(pair, kind):
    subscriber, publisher = pair.connect().channel(), pair.connect().channel(confirm=True)
    subscriber.consume(subscriber.declare("mine", **{kind: True}), no_ack=True)
    publisher.publish_all("mine", [b"x" * 20_000] * 2000)
    publisher.confirms()
    command = pair.begin()
    pair.wait_for(stage="emptying", waiting_for=UNREAD)
    assert len(subscriber.deliveries(2000)) == 2000 and command.wait(PATIENCE) == 0 and pair.closes() == ""


def test_what_a_brief_client_declares_and_binds_again_during_the_checks_is_on_the_new_group(pair):
    pair.at(pair.blue).declare("work", durable=True)
    worker, publisher = pair.connect().channel(), pair.connect().channel(confirm=True)
    worker.consume("work")
    command = pair.start()
    while not pair.proxy.json("status")["cutovers"] and command.poll() is None:
        with pair.connect() as script:
            (channel := script.channel()).declare("work", durable=True)
            for method in "queue.unbind", "queue.bind":
                channel.call(method, queue="work", exchange="amq.fanout")
    assert command.wait(PATIENCE) == 0
    publisher.publish_confirmed("", b"7", exchange="amq.fanout")
    assert work(worker, 1) == [7]


def test_a_bind_that_the_old_group_grants_after_the_move_is_on_the_new_group(pair, relay):
    worker, publisher = backlog(pair, 0)
    script = pair.connect().channel()
    script.get("work")
    link = relay.link_of("basic.get")
    link.hold(TO_BROKER)
    script.send("queue.bind", queue="work", exchange="amq.fanout")
    script.client.send("connection.close", reply_code=200)
    command = pair.begin()
    pair.wait_for(stage="finishing")
    link.resume()
    assert command.wait(PATIENCE) == 0
    publisher.publish_confirmed("", b"7", exchange="amq.fanout")
    assert work(worker, 1) == [7]


def test_a_declare_that_the_new_group_refuses_after_the_move_is_shown_until_it_is_forced(pair, relay):
    backlog(pair, 0)
    pair.at(pair.green).declare("late", durable=True, arguments={"x-max-length": 5})
    script = pair.connect().channel()
    script.get("work")
    link = relay.link_of("basic.get")
    link.hold(TO_BROKER)
    script.send("queue.declare", queue="late", durable=True)
    script.client.send("connection.close", reply_code=200)
    command = pair.begin()
    pair.wait_for(stage="finishing")
    link.resume()
    eventually(lambda: "x-max-length" in (pair.report()["waiting_for"] or ""))
    assert command.poll() is None
    forced = pair.run("--to", "green", "--force", check=False)
    assert forced.returncode == 1 and "the clients have moved, but the new group refuses queue.declare" in forced.stderr
    assert pair.report()["stage"] == "done" and len(pair.report()["failures"]) == 1


def test_a_binding_whose_exchange_has_gone_from_the_old_group_is_not_waited_for(pair):
    worker, _ = backlog(pair, 0)
    pair.at(pair.blue).call("exchange.declare", exchange="gone", type="fanout")
    worker.call("queue.bind", queue="work", exchange="gone")
    pair.at(pair.blue).call("exchange.delete", exchange="gone")
    report = pair.cutover()
    assert (report["stage"], report["problems"]) == ("done", [])


def test_a_delete_is_not_repeated_on_a_queue_that_has_messages_on_the_new_group(pair):
    worker, publisher = begin_emptying(pair)
    worker.declare("batch", durable=True)
    eventually(lambda: pair.green.exists("batch", vhost=pair.vhost))
    publisher.publish_confirmed("batch", mandatory=True)
    worker.call("queue.delete", queue="batch")
    stays(lambda: pair.count(pair.green, "batch") == 1)


def test_a_queue_that_is_made_again_with_other_arguments(pair):
    worker, _ = begin_emptying(pair)
    worker.declare("spare", durable=True)
    eventually(lambda: pair.green.exists("spare", vhost=pair.vhost))
    worker.call("queue.delete", queue="spare")
    worker.declare("spare", durable=True, arguments={"x-max-length": 5})
    work(worker, 150)
    pair.wait_for(stage="done")
    assert pair.at(pair.green).declare("spare", durable=True, arguments={"x-max-length": 5}) == "spare"


def test_transactions_that_always_overlap_do_not_keep_their_client_for_ever(pair):
    client, sent = pair.connect(), 1
    first, second = client.channel(), client.channel()
    first.declare("work", durable=True)
    for channel in first, second:
        channel.call("tx.select")
    first.publish("work")
    command, deadline = pair.start(), time.monotonic() + PATIENCE
    while command.poll() is None and time.monotonic() < deadline:
        second.publish("work")
        time.sleep(0.1)
        first.call("tx.commit")
        first, second, sent = second, first, sent + 1
    first.call("tx.commit")
    assert command.poll() == 0 and pair.count(pair.green, "work") == sent

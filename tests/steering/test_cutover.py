"""`amqplug cutover` from one real broker to another of the other version, by default from 3.10 to 4.2."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import PATIENCE, eventually, stays
from harness.outage import is_undisturbed, plugin
from harness.pair import backlog, work


class Load:
    """Clients with no recovery code, a thread each. Any error fails the test."""

    def __init__(self, pair):
        self.pair, self.threads, self.tasks = pair, ThreadPoolExecutor(16), []
        self.stop_publishing, self.stop_consuming = threading.Event(), threading.Event()
        self.confirmed, self.received = {}, {}
        self.publishing = []

    def declare(self, channel, kind="classic"):
        channel.call("exchange.declare", exchange="orders", type="topic", durable=True)
        channel.declare("work", durable=True, arguments={"x-queue-type": kind})
        channel.call("queue.bind", queue="work", exchange="orders", routing_key="order.#")
        return channel

    def publish(self, name, connect):
        """`connect` gives the channel for each batch, and is told of the last one."""
        sent = self.confirmed[name] = []

        def run():
            channel = None
            while not self.stop_publishing.wait(0.01):
                channel = connect(channel)
                bodies = [f"{name}:{len(sent) + offset}".encode() for offset in range(3)]
                channel.publish_all("order.new", bodies, exchange="orders", mandatory=True, delivery_mode=2)
                assert all(channel.confirms().values()) and not channel.client.inbox[channel.number]
                assert not channel.client.inbox[0], "it was sent connection.blocked"
                sent.extend(bodies)

        self.publishing.append(self.threads.submit(run))

    def consume(self, name, channel, queue, also=lambda: None):
        got = self.received[name] = []
        channel.consume(queue, prefetch=20)

        def run():
            tags = itertools.count(1)
            while not self.stop_consuming.is_set():
                also()
                if message := channel.poll("basic.deliver", "basic.cancel", timeout=0.01):
                    assert message.delivery_tag == next(tags) and not message.redelivered
                    assert (message.exchange, message.routing_key) == ("orders", "order.new")
                    got.append(message.body)
                    channel.ack(message)

        self.tasks.append(self.threads.submit(run))

    def wait(self, check, what):
        def done():
            if error := next(filter(None, (it.exception() for it in self.tasks + self.publishing if it.done())), None):
                raise RuntimeError("a client failed") from error
            return check()

        eventually(done, what)

    def flows(self):
        lists = [*self.confirmed.values(), *self.received.values()]
        enough = [len(it) + 10 for it in lists]
        self.wait(lambda: all(len(it) >= count for it, count in zip(lists, enough, strict=True)), "traffic")

    def finish(self, *readers):
        """Each group of readers must have got every confirmed message once, and each reader in the order sent."""
        self.stop_publishing.set()
        for task in self.publishing:
            task.result()
        sent = lambda: sorted(itertools.chain(*self.confirmed.values()))  # noqa: E731
        for names in readers:
            got = lambda names=names: sorted(body for name in names for body in self.received[name])  # noqa: E731
            self.wait(lambda got=got: len(got()) >= len(sent()), f"{names} to get every message")
            assert got() == sent()
        for got, publisher in itertools.product(self.received.values(), self.confirmed):
            numbers = [int(body.split(b":")[1]) for body in got if body.startswith(f"{publisher}:".encode())]
            assert numbers == sorted(numbers)
        assert self.pair.closes() == ""


@pytest.fixture
def make_load():
    loads = []
    yield lambda pair: loads.append(Load(pair)) or loads[-1]
    for load in loads:
        load.stop_publishing.set()
        load.stop_consuming.set()
        load.threads.shutdown()


def lasting(channel):
    return lambda _: channel


def short_lived(pair):
    def connect(last):
        if last:
            last.client.close()
        return pair.connect().channel(confirm=True)

    return connect


@pytest.mark.parametrize(("kind", "share"), [("classic", False), ("quorum", False), ("classic", True)])
def test_there_and_back_under_numbered_confirmed_load(start_pair, make_load, kind, share):
    pair = start_pair(f"[pool]\nshare_consumers = {str(share).lower()}", workers=2)
    load = make_load(pair)
    for name in "ab":
        load.consume(name, load.declare(pair.connect().channel(), kind), "work")
    load.publish("declares", lasting(load.declare(pair.connect().channel(confirm=True), kind)))
    load.publish("plain", lasting(pair.connect().channel(confirm=True)))
    load.publish("brief", short_lived(pair))
    load.flows()

    report = pair.cutover()
    assert (report["stage"], report["together"], report["carried"], report["declared"]) == ("done", False, 0, 3)
    load.flows()
    eventually(lambda: (pair.consumers(pair.blue, "work"), pair.consumers(pair.green, "work")) == (0, 2))

    assert "is on default" in pair.run("--undo").stdout
    load.flows()
    eventually(lambda: (pair.consumers(pair.blue, "work"), pair.consumers(pair.green, "work")) == (2, 0))
    load.finish("ab")


def test_a_subscriber_with_an_exclusive_queue_misses_nothing(pair, make_load):
    load = make_load(pair)
    load.consume("worker", load.declare(pair.connect().channel()), "work")
    subscriber = pair.connect().channel()
    own = subscriber.declare(exclusive=True)
    subscriber.call("queue.bind", queue=own, exchange="orders", routing_key="#")
    load.consume("subscriber", subscriber, own)
    load.publish("lasting", lasting(pair.connect().channel(confirm=True)))
    load.publish("brief", short_lived(pair))
    load.flows()
    report = pair.cutover()
    assert (report["together"], report["carried"]) == (True, 0)
    load.flows()
    load.finish(["worker"], ["subscriber"])


def test_a_client_that_publishes_and_consumes_leaves_nothing_behind(pair, make_load):
    load = make_load(pair)
    channel = load.declare(pair.connect().channel(confirm=True))
    sent = load.confirmed["own"] = []

    def publish():
        if not load.stop_publishing.is_set() and len(sent) <= len(load.received["self"]) + 5:
            sent.append(b"own:%d" % len(sent))
            channel.publish("order.new", sent[-1], exchange="orders")
            time.sleep(0.002)

    load.consume("self", channel, "work", also=publish)
    load.flows()
    assert pair.cutover()["carried"] == 0
    load.flows()
    load.finish(["self"])


@pytest.mark.parametrize("address", ["amq.rabbitmq.reply-to", "exclusive"])
def test_no_request_goes_without_its_reply(pair, address):
    server, client, stop, answered = pair.connect().channel(), pair.connect().channel(), threading.Event(), []
    server.consume(server.declare("rpc", durable=True), prefetch=1)
    reply_to = client.declare(exclusive=True) if address == "exclusive" else address
    client.consume(reply_to, no_ack=True)

    def serve():
        while not stop.is_set():
            if request := server.poll(timeout=0.05):
                time.sleep(0.02)
                server.publish(request.properties["reply_to"], request.body, correlation_id=request.body.decode())
                server.ack(request)

    def ask():
        while not stop.is_set():
            client.publish("rpc", b"%d" % len(answered), reply_to=reply_to, correlation_id=str(len(answered)))
            if reply := next(filter(None, (stop.is_set() or client.poll(timeout=0.1) for _ in range(300))), None):
                answered.append(reply is True or reply.body == b"%d" % len(answered))
            else:
                raise AssertionError("a request had no reply")

    with ThreadPoolExecutor() as threads:
        tasks = [threads.submit(serve), threads.submit(ask)]
        try:
            eventually(lambda: answered)
            assert pair.cutover()["together"]
            enough = len(answered) + 10
            eventually(lambda: len(answered) > enough or any(task.done() for task in tasks))
        finally:
            stop.set()
        assert [task.result() for task in tasks] == [None, None]
    assert all(answered) and pair.consumers(pair.green, "rpc") == 1 and pair.closes() == ""


def test_publishers_move_first_and_consumers_once_the_old_queue_is_empty(pair):
    worker, publisher = backlog(pair, 200)
    command = pair.begin()
    report = pair.wait_for(stage="emptying", publishers={"old": 0, "new": 1}, consumers={"old": 1, "new": 0})
    assert report["queues"] == [{"name": "work", "messages": 199, "consumers": 1, "problem": None}]
    publisher.publish_confirmed("work", b"200", mandatory=True)
    assert (pair.count(pair.blue, "work"), pair.count(pair.green, "work")) == (199, 1)
    assert "199 ready and 1 unacked on default; waiting for consumers to empty" in pair.proxy.control("status").stdout

    assert work(worker, 201) == list(range(201))
    output = command.communicate(timeout=PATIENCE)[0]
    assert command.returncode == 0 and "emptying: 1 of 1 publishers and 0 of 1 consumers on green" in output
    assert f'[[route]]\nvhost = "{pair.vhost}"\ngroup = "green"' in output
    assert [it["reason"].split(" green ")[1] for it in pair.proxy.json_lines("events", "--kind", "move")] == [
        "began",
        "has moved the clients",
        "is done",
    ]


def test_a_worker_that_starts_meanwhile_helps_to_empty_the_old_queue(pair):
    worker, _ = backlog(pair, 150)
    pair.begin()
    pair.wait_for(publishers={"old": 0, "new": 1})
    late = pair.connect().channel()
    late.consume(late.declare("work", durable=True), prefetch=1)
    assert work(late, 149) == list(range(1, 150)) and work(worker, 1) == [0]
    pair.wait_for(stage="done", carried=0)


def test_a_client_that_polls_empties_the_old_queue_too(pair):
    poller = pair.connect().channel()
    poller.declare("work", durable=True)
    pair.at(pair.blue).publish_all("work", [b"%d" % number for number in range(120)])
    eventually(lambda: pair.count(pair.blue, "work") == 120)
    got = []
    with ThreadPoolExecutor() as threads:
        done = threads.submit(pair.cutover)
        while not done.done():
            got += [int(message.body) for message in [poller.get("work")] if message]
            time.sleep(0.03)
    assert got == list(range(120)) and done.result()["carried"] == 0


def test_a_job_in_hand_is_acked_on_the_old_broker_and_a_requeued_one_follows(pair):
    worker, _ = backlog(pair, 2, prefetch=5)
    kept, returned = worker.deliveries(2)
    command = pair.begin()
    pair.wait_for(stage="finishing", unacked=2, waiting_for="consumers to ack what the old group gave them")
    worker.ack(kept)
    worker.send("basic.reject", delivery_tag=returned.delivery_tag, requeue=True)
    assert work(worker, 1) == [1] and command.wait(PATIENCE) == 0
    assert pair.report()["carried"] == 1 and is_undisturbed(worker)
    worker.client.close()
    assert (pair.count(pair.blue, "work"), pair.count(pair.green, "work")) == (0, 0)


def test_a_queue_without_consumers_is_carried_over_whole_with_its_keys_and_properties(pair):
    channel = pair.connect().channel(confirm=True)
    channel.call("queue.bind", queue=channel.declare("parked", durable=True), exchange="amq.topic", routing_key="#")
    sent = [(f"key.{n}" if n % 50 else "parked", b"%d" % n * (1 if n != 7 else 2_000_000)) for n in range(300)]
    for number, (key, body) in enumerate(sent):
        sender = {"user_id": "guest"} if number == 99 else {}
        channel.publish(key, body, exchange="amq.topic", headers={"n": number}, **sender)
    channel.confirms()
    assert pair.cutover()["carried"] == 300 and pair.count(pair.blue, "parked") == 0
    got = pair.green.take("parked", 300, vhost=pair.vhost)
    assert [(it.routing_key, it.body) for it in got] == sent and pair.count(pair.green, "parked") == 0
    assert [it.properties["headers"]["n"] for it in got] == list(range(300))
    assert got[99].properties["user_id"] == "guest"
    assert "amqplug" not in pair.green.ctl("list_exchanges", "-p", pair.vhost)

    pair.at(pair.blue).publish_confirmed("parked", b"late")
    eventually(lambda: pair.count(pair.green, "parked") == 1, "a late message to follow")


def test_what_the_new_queue_refuses_stays_on_the_old_one(pair):
    channel = pair.connect().channel(confirm=True)
    pair.at(pair.blue).declare("full", durable=True)
    pair.at(pair.green).declare("full", durable=True, arguments={"x-max-length": 3, "x-overflow": "reject-publish"})
    with ThreadPoolExecutor() as threads:
        done = threads.submit(pair.run, "--to", "green", check=False)
        sent = 0
        while not pair.proxy.json("status")["cutovers"]:
            channel.publish("full", b"%d" % sent)
            sent += 1
    assert done.result().returncode == 1 and 'stay in the queue "full" on default' in done.result().stdout
    accepted = sum(channel.confirms().values())
    assert pair.count(pair.green, "full") == 3 and pair.count(pair.blue, "full") == accepted - 3


def test_now_does_not_wait_for_a_stuck_worker(pair):
    worker, _ = backlog(pair, 150)
    pair.begin()
    stays(lambda: pair.report()["stage"] == "emptying")
    pair.run("--to", "green", "--now", "--detach")
    pair.wait_for(stage="finishing", consumers={"old": 0, "new": 1})
    assert sorted(work(worker, 150)) == list(range(150))
    assert pair.wait_for(stage="done")["carried"] >= 148


def test_undoing_half_way_brings_back_what_was_published_meanwhile(pair):
    worker, publisher = backlog(pair, 150)
    command = pair.begin()
    pair.wait_for(publishers={"old": 0, "new": 1})
    publisher.publish_confirmed("work", b"150")
    pair.run("--undo")
    assert command.wait(PATIENCE) == 1 and pair.count(pair.green, "work") == 0
    publisher.publish_confirmed("work", b"151")
    assert work(worker, 152) == list(range(152)) and pair.closes() == ""


def test_now_leaves_a_group_that_is_down(start_pair, relay):
    pair = start_pair(plugin("reconnect", give_up_after="2m"))
    worker, publisher = backlog(pair, 0)
    relay.refuse()
    relay.cut()
    publisher.publish("work", b"7")
    done = pair.run("--to", "green", "--now", check=False)
    assert "only --now can finish" in done.stdout and "[[route]]" in done.stdout and "stay there" in done.stderr
    assert publisher.confirms() == {1: True} and work(worker, 1) == [7]


def test_an_open_transaction_is_committed_where_it_began(pair):
    channel = pair.connect().channel()
    channel.declare("work", durable=True)
    channel.call("tx.select")
    channel.publish("work", b"0")
    pair.begin()
    time.sleep(6)  # A drain would have given up by now.
    assert pair.report()["waiting_for"].startswith("open transactions")
    channel.client.channel(confirm=True).publish_confirmed("nowhere")
    channel.publish("work", b"1")
    channel.call("tx.commit")
    pair.wait_for(stage="done")
    channel.publish("work", b"2")
    channel.call("tx.commit")
    assert [it.body for it in pair.green.take("work", 3, vhost=pair.vhost)] == [b"0", b"1", b"2"]


def test_other_vhosts_stay(pair, broker, queue):
    backlog(pair, 0)
    other = pair.proxy.connect().channel(confirm=True)
    pair.cutover()
    for channel in other, pair.proxy.connect().channel(confirm=True):
        channel.publish_confirmed(queue, mandatory=True)
    assert broker.count(queue) == 2

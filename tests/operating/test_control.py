"""The commands that look into a running proxy."""

import json
import os
import pty
import re
import stat

import pytest

from harness import eventually, free_port, run_amqplug, unique
from harness.support import is_listening

HOSTILE = "evil\x1b[2J\nforged\u009b\u202e"


def named(proxy, name, **login):
    return proxy.connect(properties={"connection_name": name}, **login)


def id_of(proxy, name):
    return next(client["id"] for client in proxy.json("clients") if client["name"] == name)


def rows(table):
    headings, *lines = (line.split() for line in table.splitlines())
    return [dict(zip(headings, line, strict=True)) for line in lines]


@pytest.fixture
def tap(spawn):
    def start(proxy, *arguments):
        process = spawn("tap", "--control-socket", proxy.control_socket, *arguments)
        assert "tapping" in process.stderr.readline()
        return process

    return start


def test_status_clients_links_and_consumers(start_proxy, relay, queue):
    proxy = start_proxy(workers=2)
    publisher, consumer = named(proxy, "shop").channel(7, confirm=True), named(proxy, "mailer").channel(3)
    consumer.consume(queue, prefetch=5, consumer_tag="mail")
    for _ in range(2):
        publisher.publish_confirmed(queue, b"order")
    consumer.ack(consumer.deliveries(2)[0])
    consumer.count(queue)

    status = proxy.json("status")
    expected = {"pid": proxy.pid, "state": "serving", "workers": 2, "clients": 2, "consumers": 1, "delivered": 2}
    assert expected.items() <= status.items()
    assert [(one["name"], one["state"]) for one in status["upstreams"]] == [(f"127.0.0.1:{relay.port}", "up")]
    assert re.search(r"^published +2 \(10B\)$", proxy.control("status").stdout, re.MULTILINE)

    clients = {row["NAME"]: row for row in rows(proxy.control("clients").stdout)}
    assert (clients["shop"]["PUBLISHED"], clients["mailer"]["DELIVERED"]) == ("2", "2")
    assert clients["shop"]["ADDRESS"] == "{}:{}".format(*publisher.client.socket.getsockname())

    owners = {lane["client_name"]: (link, lane) for link in proxy.json("links") for lane in link["channels"]}
    link, lane = owners["shop"]
    assert (link["role"], lane["client_channel"]) == ("shared", 7)
    assert lane["number"] == relay.sent("basic.publish")[0].channel
    link, lane = owners["mailer"]
    assert (link["role"], lane["pin"], str(link["id"])) == ("private", "consume", clients["mailer"]["LINK"])
    links, channels = map(rows, proxy.control("links").stdout.split("\n\n"))
    assert {"shared", "private"} <= {row["ROLE"] for row in links}
    assert {("shop", "7"), ("mailer", "3")} <= {(row["NAME"], row["ITS-CHANNEL"]) for row in channels}

    [listed] = proxy.json("consumers")
    assert {"queue": queue, "tag": "mail", "prefetch": 5, "unacked": 1, "settled": 1}.items() <= listed.items()
    assert [(row["TAG"], row["UNACKED"]) for row in rows(proxy.control("consumers").stdout)] == [("mail", "1")]


def test_clients_lists_more_than_a_page_of_them(proxy):
    addresses = ["{}:{}".format(*proxy.connect().socket.getsockname()) for _ in range(1100)]
    assert [client["address"] for client in proxy.json("clients")] == addresses


@pytest.mark.parametrize("first", ["basic.qos", "queue.declare", "queue.purge"])
def test_the_broker_shows_a_private_links_name_and_address(start_proxy, node, queue, first):
    proxy, name = start_proxy(upstream=node.url), unique("mailer")
    channel = named(proxy, name).channel()
    fields = {"queue.declare": {"queue": queue, "durable": True}, "queue.purge": {"queue": queue}}
    channel.call(first, **fields.get(first, {}))
    channel.consume(queue)
    [link] = [link for link in proxy.json("links") if link["role"] == "private"]
    port = link["local_address"].rpartition(":")[2]
    theirs = node.eval(
        "[binary_to_list(Name) || P <- rabbit_networking:local_connections(),"
        f" [{{_, {port}}}, {{_, Properties}}] <- [catch rabbit_reader:info(P, [peer_port, client_properties])],"
        ' {<<"connection_name">>, _, Name} <- Properties]'
    )
    assert name in theirs


def test_named_clients_that_only_delete_take_turns_with_one_link(start_proxy, relay):
    proxy = start_proxy(workers=1)
    for _ in range(10):
        with named(proxy, unique("request")) as client:
            client.channel().call("queue.delete", queue=unique("absent"))
    assert len(relay.links) == 1


def test_text_from_clients_stays_text(start_proxy, queue, tap):
    proxy = start_proxy(flags=["-d"])
    channel = named(proxy, HOSTILE).channel()
    tapping = tap(proxy, "--method", "basic.consume", "-n", "1")
    channel.consume(queue, consumer_tag=HOSTILE)
    shown = [tapping.communicate()[0]]
    for command in ["clients"], ["links"], ["consumers"], ["top", "-n", "1", "-i", "0.1"]:
        shown += [proxy.control(*command, *form).stdout for form in ([], ["--json"])]
    for text in shown:
        assert "evil" in text and not re.search("[\x1b\u009b\u202e]|^forged", text, re.MULTILINE)
    assert proxy.json("clients")[0]["name"] == HOSTILE


def test_close_ends_one_client(start_proxy, node, queue, passes):
    proxy = start_proxy(workers=2)
    first, second, *twins = (named(proxy, name) for name in ("first", "second", "twin", "twin"))
    node.fill(queue, [b"job"])
    channel = first.channel()
    channel.consume(queue)
    channel.delivery()
    proxy.control("close", str(id_of(proxy, "first")))
    proxy.control("close", "second")
    assert (first.expect_closed().code, second.expect_closed().code) == (320, 320)
    assert node.take(queue, 1)[0].redelivered
    for wanted, cause in ("999", "no client is 999"), ("twin", "2 clients"):
        refused = proxy.control("close", wanted, check=False)
        assert refused.returncode == 1 and cause in refused.stderr
    for twin in twins:
        passes(twin)


@pytest.mark.both_brokers
@pytest.mark.parametrize("asks", [False, True], ids=["idle", "with an answer behind the deliveries"])
def test_a_drain_loses_no_delivery_of_a_no_ack_consumer(start_proxy, relay, make_relay, node, queue, asks):
    bodies = [b"%08d" % number * 2000 for number in range(2000)]
    node.fill(queue, bodies)
    other = make_relay(node.port)
    proxy = start_proxy(flags=[other.url])
    channel = proxy.connect(receive_buffer=65536).channel()
    channel.consume(queue, no_ack=True)
    received = channel.deliveries(10)
    drained = relay if relay.sent("basic.consume") else other
    if asks:
        channel.send("basic.qos", prefetch_count=1)
        eventually(lambda: drained.sent("basic.qos"))
    proxy.control("drain", drained.url)
    eventually(lambda: drained.sent("basic.cancel"))
    received += channel.deliveries(len(bodies) - 10)
    assert [delivery.body[:8] for delivery in received] == [body[:8] for body in bodies]
    eventually(lambda: relay.sent("basic.consume") and other.sent("basic.consume"))
    assert proxy.metric("amqplug_no_ack_gaps_total") == 0


def test_a_drain_feeds_an_exclusive_queues_consumer_to_the_last(start_proxy, relay, make_relay, node):
    other = make_relay(node.port)
    proxy = start_proxy(flags=[other.url])
    channel = proxy.connect().channel()
    channel.consume(channel.declare(exclusive=True), no_ack=True)
    drained = relay if relay.sent("basic.consume") else other
    proxy.control("drain", drained.url)
    proxy.wait_for_metric("amqplug_no_ack_gaps_total", 1)
    assert not drained.sent("basic.cancel")


def test_drain_moves_clients_and_undo_brings_the_node_back(start_proxy, relay, make_relay, node, queue):
    other = make_relay(node.port)
    proxy = start_proxy("[pool]", flags=[other.url])
    proxy.control("drain", other.url)
    consumer, publisher = proxy.connect().channel(), proxy.connect().channel(confirm=True)
    consumer.consume(queue, prefetch=10)
    publisher.publish_confirmed(queue, b"before")
    unacked = consumer.delivery()
    assert not other.links

    proxy.control("drain", "--undo", other.url)
    assert proxy.json("drain", f"127.0.0.1:{relay.port}") == {"upstream": f"127.0.0.1:{relay.port}", "draining": True}
    proxy.control("reload")
    eventually(lambda: other.received("basic.consume-ok"))
    assert proxy.json("status")["upstreams"][1]["state"] == "draining"
    consumer.ack(unacked)
    eventually(lambda: proxy.json("status")["upstreams"][1]["state"] == "drained")
    eventually(lambda: not relay.open_links)
    publisher.publish_confirmed(queue, b"after")
    assert consumer.delivery().body == b"after"
    assert f"127.0.0.1:{other.port}" in proxy.control("drain", "elsewhere:1", check=False).stderr


def test_drain_under_load_loses_nothing_and_closes_nobody(start_proxy, relay, make_relay, node, make_queue, spawn):
    other = make_relay(node.port)
    proxy = start_proxy(flags=[other.url])
    proxy.control("drain", other.url)
    sure, unsure = make_queue(), make_queue()
    confirmed, unconfirmed = proxy.connect().channel(confirm=True), proxy.connect().channel()
    confirmed.publish_confirmed(sure)
    unconfirmed.publish(unsure)
    proxy.control("drain", "--undo", other.url)
    spawn("drain", relay.url, "--control-socket", proxy.control_socket)

    def publish_until_moved():
        confirmed.publish_all(sure, [b""] * 20)
        unconfirmed.publish_all(unsure, [b""] * 20)
        return not relay.open_links

    eventually(publish_until_moved, "the node to be left")
    assert all(confirmed.confirms().values())
    assert node.count(sure) == confirmed.published
    eventually(lambda: unconfirmed.count(unsure) == unconfirmed.published)


def test_top_ranks_clients_and_redraws_a_terminal(proxy, queue, spawn):
    named(proxy, "quiet")
    busy = named(proxy, "busy").channel(confirm=True)
    top = spawn("top", "--json", "-n", "3", "-i", "200ms", "--control-socket", proxy.control_socket)
    while top.poll() is None:
        busy.publish_confirmed(queue)
    pictures = [json.loads(line) for line in top.stdout]
    liveliest = max(pictures, key=lambda picture: picture["clients"][0]["published_per_second"])
    ranking = [(client["name"], client["published_per_second"] > 0) for client in liveliest["clients"]]
    assert len(pictures) == 3 and ranking == [("busy", True), ("quiet", False)]

    ours, theirs = pty.openpty()
    assert spawn("top", "-n", "2", "-i", "0.1", "--control-socket", proxy.control_socket, stdout=theirs).wait() == 0
    os.close(theirs)
    screen = b""
    while screen.count(b"quiet") < 2:
        screen += os.read(ours, 4096)
    os.close(ours)
    assert screen.count(b"\x1b[2J") == 2


def test_tap_filters_by_client_user_and_method(start_proxy, user, queue, tap):
    proxy = start_proxy(workers=2)
    logins = {"a": {}, "b": {}, "c": user}
    channels = {name: named(proxy, name, **login).channel(confirm=True) for name, login in logins.items()}
    by_client = tap(proxy, "--json", "-n", "2", "--client", id_of(proxy, "b"))
    by_user = tap(proxy, "--json", "-n", "1", "--user", user["user"])
    by_method = tap(proxy, "-n", "1", "--method", "queue")
    for name, channel in channels.items():
        channel.publish_confirmed(name, b"123")
    channels["a"].count(queue)

    publish, confirm = map(json.loads, by_client.communicate()[0].splitlines())
    assert (publish["method"], publish["arguments"]["routing_key"], publish["body_size"]) == ("basic.publish", "b", 3)
    assert (confirm["method"], confirm["direction"]) == ("basic.ack", "to_client")
    assert json.loads(by_user.communicate()[0])["arguments"]["routing_key"] == "c"
    assert re.search(rf"-> queue\.declare flags=passive queue={queue}", by_method.communicate()[0])


def test_tap_shows_no_secret(proxy, user, queue, tap):
    tapping = tap(proxy)
    for mechanism in "PLAIN", "AMQPLAIN":
        client = proxy.connect(mechanism=mechanism, **user)
    channel = client.channel(confirm=True)
    channel.publish_confirmed(queue, user["password"].encode(), headers={"key": user["password"]})
    names = ["x-token", "X-API-Key", "authorization", "passwd"]
    url = f"amqp://someone:{user['password']}@host"
    channel.consume(queue, arguments=dict.fromkeys(names, user["password"]) | {"uri": url})
    client.send("connection.update-secret", new_secret=user["password"], reason="renewed")
    shown = ""
    while "update-secret" not in shown:
        shown += tapping.stdout.readline() or pytest.fail(shown)
    assert "connection.start-ok" in shown and "basic.consume" in shown and user["password"] not in shown


def test_a_tap_that_is_not_read_holds_nothing_up(start_proxy, node, tap):
    proxy = start_proxy(upstream=node.url)
    tapping = tap(proxy, "--json")
    channel = proxy.connect().channel(confirm=True)
    for _ in range(300):
        channel.publish_all("nowhere", [b""] * 100)
        assert all(channel.confirms().values())
    assert proxy.http("/healthz")[0] == 200
    for line in tapping.stdout:
        if "dropped" in json.loads(line):
            return
        channel.publish("nowhere")
    pytest.fail("the tap ended")


def test_proxies_need_only_their_ports_set_apart(spawn, relay, folder):
    ports = [free_port(), free_port()]
    processes = [spawn("-p", port, "-b", free_port(), relay.url) for port in ports]
    for port, process in zip(ports, processes, strict=True):
        assert any("listening" in line for line in process.stderr)
        for arguments, env in (["-p", str(port)], {}), ([], {"LISTEN_PORT": str(port)}):
            status = run_amqplug("status", "--json", *arguments, env={"TMPDIR": str(folder)} | env)
            assert json.loads(status.stdout)["pid"] == process.pid
    [control] = folder.glob(f"*/{ports[0]}.sock")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (control, control.parent)] == [0o600, 0o700]
    control.unlink()
    eventually(control.exists, "the control socket to come back")


@pytest.mark.parametrize("obstacle", ["cannot be made", "is open to others"])
def test_a_default_folder_that_is_no_use_does_not_stop_a_start(spawn, relay, folder, obstacle):
    place = folder / f"amqplug-{os.geteuid()}"
    if obstacle == "cannot be made":
        place.touch()
    else:
        place.mkdir()
        place.chmod(0o777)
    port = free_port()
    process = spawn("-p", port, "-b", 0, relay.url)
    assert any("serving without it" in line for line in process.stderr)
    assert is_listening(port) and not list(folder.glob("*/*.sock"))


def test_a_control_socket_in_use_is_not_taken(proxy):
    done = run_amqplug("-p", "0", "-b", "0", "--control-socket", proxy.control_socket, "amqp://127.0.0.1:1")
    assert done.returncode == 1 and "another process is using it" in done.stderr
    assert proxy.json("status")["pid"] == proxy.pid

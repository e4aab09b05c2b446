"""The clients, frames, channels and links interfaces on live traffic."""

import time

import pytest

from harness import ChannelClosed, ConnectionClosed, eventually, unique
from harness.codec import Raw
from harness.outage import begin_outage, is_undisturbed, plugin, receives, round_trip
from harness.puppet import ROUTE, TRACE, WHOLE, fields, methods, reply, rule, script, seen, table, traced

NO_DEDUP = '[[plugin]]\nname = "close-dedup"\nenabled = false\n'
NO_RECONNECT = '[[plugin]]\nname = "reconnect"\nenabled = false\n'
PLAN = {"hold": [], "give_up_after": 600_000, "dial": {"after": 10}}


def test_login_and_gone_describe_the_client(start_proxy, user):
    proxy = start_proxy(TRACE + table(script(clients=True)))
    with proxy.connect(**user, capabilities=[], properties={"product": "shop"}) as client:
        port = client.socket.getsockname()[1]
    [login] = seen(proxy, "login")
    assert (login["user"], login["vhost"], login["tls"]) == (user["user"], "/", False)
    assert (login["address"], login["port"]) == ("127.0.0.1", port)
    assert fields(product="shop")[0] in login["properties"]
    assert seen(proxy, "gone") == [login["id"]]


def test_a_refused_login_is_gone_only_for_the_plugins_that_saw_it(start_proxy):
    guard = script(rule("login", when="intruder", verdict={"Refuse": reply(403, "not you")}), clients=True)
    proxy = start_proxy(TRACE + table(guard) + table(script(clients=True), "later"))
    with pytest.raises(ConnectionClosed, match="403 not you"):
        proxy.connect(properties={"product": "intruder"})
    seen(proxy, "gone")
    proxy.connect().close()
    assert seen(proxy, "gone", plugin="later") == [seen(proxy, "login", 2)[1]["id"]]


def test_a_login_is_delayed_and_routed(start_proxy, node, relay, make_relay, queue):
    other = make_relay(node.port)
    proxy = start_proxy(
        f'[groups.eu]\nupstream = ["{other.url}"]\n'
        + table(script(rule("login", verdict={"Delay": 500}), clients=True))
        + table(script(rule("login", when="europe", verdict={"Route": "eu"}), clients=True), "router")
    )
    start = time.monotonic()
    client = proxy.connect(properties={"product": "europe"})
    assert time.monotonic() - start >= 0.45
    client.channel(confirm=True).publish_confirmed(queue)
    assert other.sent("basic.publish") and not relay.sent("basic.publish")


def test_a_route_to_an_unknown_group_fails_that_login(start_proxy):
    proxy = start_proxy(table(script(rule("login", when="lost", verdict={"Route": "nowhere"}), clients=True)))
    with pytest.raises(ConnectionClosed):
        proxy.connect(properties={"product": "lost"})
    proxy.connect().close()


def test_plugins_never_see_a_password(start_proxy, user, queue):
    everything = methods((0, 0), (10, 0)) + methods((0, 0), direction="ToClient")
    settings = script(clients=True, methods=everything, publishes=WHOLE, closes=True)
    proxy = start_proxy(TRACE + table(settings))
    for mechanism in ["PLAIN", "AMQPLAIN"]:
        with proxy.connect(**user, mechanism=mechanism) as client:
            client.channel(confirm=True).publish_confirmed(queue)
            client.call("connection.update-secret", new_secret=user["password"], reason="test")
    seen(proxy, "gone", 2)
    assert {event["class_id"] for event in traced(proxy, "method")} == {20, 60, 85}
    as_numbers = ",".join(map(str, user["password"].encode()))
    assert user["password"] not in proxy.log and as_numbers not in proxy.log


def test_methods_are_decoded_and_filtered(start_proxy, queue):
    wanted = methods((40, 0), (50, 0), (60, 10), (60, 20), (60, 40), (60, 70)) + methods((60, 21), direction="ToClient")
    proxy = start_proxy(TRACE + table(script(methods=wanted)))
    channel, x = proxy.connect().channel(), unique("x")
    route = {"routing_key": "k", "arguments": {"a": 1}}
    shown = {"routing_key": "k", "arguments": fields(a=1)}
    to_queue = {"destination": queue, "source": x} | shown
    to_exchange = {"destination": "amq.fanout", "source": x} | shown
    declared = {"passive": False, "durable": False, "auto_delete": False, "arguments": []}
    calls = [
        ("exchange.declare", {"exchange": x, "type": "topic", "internal": True}),
        ("exchange.bind", {"destination": "amq.fanout", "source": x} | route),
        ("exchange.unbind", {"destination": "amq.fanout", "source": x} | route),
        ("queue.declare", {"queue": queue, "durable": True}),
        ("queue.bind", {"queue": "", "exchange": x} | route),
        ("queue.unbind", {"queue": queue, "exchange": x} | route),
        ("queue.purge", {"queue": queue}),
        ("basic.get", {"queue": queue, "no_ack": True}),
        ("basic.qos", {"prefetch_count": 9}),
        ("basic.consume", {"queue": queue, "consumer_tag": "t", "exclusive": True}),
        ("basic.cancel", {"consumer_tag": "t"}),
        ("queue.delete", {"queue": queue, "if_empty": True}),
        ("exchange.delete", {"exchange": x, "if_unused": True}),
    ]
    channel.publish("nowhere", exchange="amq.direct")
    for name, arguments in calls:
        channel.call(name, **arguments)

    events = seen(proxy, "method", 14)
    assert [event["method"] for event in events] == [
        {"BasicPublish": {"exchange": "amq.direct", "routing_key": "nowhere", "mandatory": False}},
        {"ExchangeDeclare": declared | {"exchange": x, "kind": "topic", "internal": True}},
        {"ExchangeBind": to_exchange},
        {"ExchangeUnbind": to_exchange},
        {"QueueDeclare": declared | {"queue": queue, "durable": True, "exclusive": False}},
        {"QueueBind": to_queue},
        {"QueueUnbind": to_queue},
        {"QueuePurge": queue},
        {"BasicGet": {"queue": queue, "no_ack": True}},
        {"BasicQos": {"prefetch": 9, "global": False}},
        {"BasicConsume": {"queue": queue, "tag": "t", "no_ack": False, "exclusive": True, "arguments": []}},
        {"Raw": list(b"\x01t")},
        {"QueueDelete": {"queue": queue, "if_unused": False, "if_empty": True}},
        {"ExchangeDelete": {"exchange": x, "if_unused": True}},
    ]
    assert events[10]["prefetch"] == 9
    assert (events[11]["direction"], events[11]["class_id"], events[11]["method_id"]) == ("ToClient", 60, 21)


def test_deliveries_and_settlements_are_shown_in_the_clients_numbers(start_proxy, relay, node, queue):
    wanted = methods((60, 80), (60, 90), (60, 120)) + methods((60, 60), direction="ToClient")
    shown_again = plugin("reconnect", reattach=False)
    proxy = start_proxy(TRACE + table(script(methods=wanted, deliveries=ROUTE)) + shown_again)
    channel = proxy.connect().channel()
    channel.consume(queue, consumer_tag="t")
    node.fill(queue, [b"job"])
    assert channel.delivery().delivery_tag == 1
    relay.cut()
    assert channel.delivery().delivery_tag == 2
    channel.send("basic.nack", delivery_tag=2, multiple=True, requeue=True)
    assert channel.delivery().delivery_tag == 3
    channel.send("basic.reject", delivery_tag=3, requeue=True)
    channel.send("basic.ack", delivery_tag=channel.delivery().delivery_tag)

    assert [event["delivery"]["delivery_tag"] for event in seen(proxy, "delivery", 4)] == [1, 2, 3, 4]

    def delivered(tag):
        route = {"exchange": "", "routing_key": queue}
        return {"BasicDeliver": {"consumer_tag": "t", "delivery_tag": tag, "redelivered": tag > 1} | route}

    assert [event["method"] for event in seen(proxy, "method", 7)] == [
        delivered(1),
        delivered(2),
        {"BasicNack": {"delivery_tag": 2, "multiple": True, "requeue": True}},
        delivered(3),
        {"BasicReject": {"delivery_tag": 3, "multiple": False, "requeue": True}},
        delivered(4),
        {"BasicAck": {"delivery_tag": 4, "multiple": False, "requeue": False}},
    ]


def test_replacements_reach_the_broker_and_later_plugins(start_proxy, relay, node, queue):
    name = unique("replaced")
    declare = {"queue": name, "passive": False, "durable": True, "exclusive": True, "auto_delete": False}
    consume = {"queue": queue, "tag": "t", "no_ack": False, "exclusive": False, "arguments": []}
    binding = {"destination": name, "source": "amq.topic", "routing_key": "new", "arguments": fields(kept=7)}
    replacements = {
        "QueueDeclare": declare | {"arguments": fields(**{"x-max-length": 5})},
        "QueueBind": binding,
        "BasicQos": {"prefetch": 2, "global": False},
        "BasicConsume": consume,
    }
    rules = [rule("method", when=case, verdict={"Replace": {case: new}}) for case, new in replacements.items()]
    proxy = start_proxy(
        TRACE + table(script(*rules, methods=methods((0, 0)))) + table(script(methods=methods((50, 10))), "later")
    )
    channel = proxy.connect().channel()
    assert channel.declare("asked-for") == name
    channel.send("queue.bind", queue=name, exchange="amq.direct", arguments={"kept": Raw(b"s\0\7")}, nowait=True)
    node.fill(queue, [b"1", b"2", b"3"])
    channel.consume("elsewhere", prefetch=100, consumer_tag="t", no_ack=True)
    channel.deliveries(2)
    assert node.count(queue) == 1
    assert is_undisturbed(channel), "the no-wait bit was lost"
    assert relay.sent("queue.declare", queue=name)[0].arguments == {"x-max-length": 5}
    assert relay.sent("queue.bind", queue=name, exchange="amq.topic", routing_key="new", arguments={"kept": 7})
    assert seen(proxy, "method", plugin="later")[0]["method"]["QueueDeclare"]["queue"] == name


def test_refusing_a_method_closes_its_channel_and_an_open_its_connection(start_proxy, node, queue):
    settings = script(
        rule("method", when="QueueDelete", verdict={"Refuse": reply(403, "keep it")}),
        rule("method", when='"channel":9', verdict={"Refuse": reply(530, "not nine")}),
        rule("method", when='"method_id":40', verdict={"Refuse": reply()}),
        methods=methods((50, 40), (20, 0)),
    )
    client = start_proxy(table(settings)).connect()
    with pytest.raises(ChannelClosed, match="403 keep it"):
        client.channel().call("queue.delete", queue=queue)
    assert node.exists(queue)
    client.channel().close()
    with pytest.raises(ConnectionClosed, match="530 not nine"):
        client.channel(9)


def test_closes_are_seen_with_their_origin(start_proxy):
    refuse = rule("method", verdict={"Refuse": reply(403)})
    proxy = start_proxy(TRACE + table(script(refuse, methods=methods((60, 10)), closes=True)))
    client = proxy.connect()
    client.channel().close()
    with pytest.raises(ChannelClosed):
        client.channel().count(unique("missing"))
    with pytest.raises(ChannelClosed):
        client.channel().call("basic.qos")
    round_trip(client.channel())
    client.crash()
    closes = seen(proxy, "close", 4)
    assert [(close["channel"], close["origin"], close["state"]) for close in closes] == [
        (1, "Client", "Open"),
        (2, "Broker", "Open"),
        (3, "Plugin", "Open"),
        (4, "ClientGone", "Open"),
    ]
    assert [close["reply"]["code"] for close in closes[:3]] == [200, 404, 403]


def test_close_verdicts_decide_about_a_channel_that_is_not_open(start_proxy):
    rules = (
        rule("close", when='"state":"Closed"', verdict="Answer"),
        rule("close", when='"channel":8', verdict="Suppress"),
    )
    proxy = start_proxy(TRACE + NO_DEDUP + table(script(*rules, closes=True)))
    client = proxy.connect()
    channel = client.channel()
    channel.close()
    channel.close()
    client.send("channel.close", 8, reply_code=200)
    round_trip(client.channel())
    assert not client.inbox[8]
    client.send("channel.close", 9, reply_code=200)
    assert client.expect_closed().code == 504
    assert [close["state"] for close in seen(proxy, "close", 4)[:4]] == ["Open", "Closed", "NeverOpened", "NeverOpened"]


@pytest.mark.parametrize("verdict", ["Suppress", "Answer"])
def test_no_verdict_stops_a_close_that_is_not_stray(start_proxy, node, queue, verdict):
    proxy = start_proxy(TRACE + NO_DEDUP + table(script(rule("close", verdict=verdict), closes=True)))
    client = proxy.connect()
    client.channel().close()
    with pytest.raises(ChannelClosed, match="404"):
        client.channel().count(unique("missing"))
    node.fill(queue, [b"job"])
    channel = client.channel()
    channel.consume(queue)
    channel.delivery()
    client.crash()
    eventually(lambda: node.count(queue) == 1)
    assert [close["origin"] for close in seen(proxy, "close", 3)] == ["Client", "Broker", "ClientGone"]
    assert proxy.metric("amqplug_plugins_verdicts_total", plugin="puppet", verdict=verdict.lower()) == 0


def test_a_cancelled_consumer_is_told_or_held_and_resubscribed(start_proxy, node, queue):
    settings = script(
        rule("cancel", when="patient", verdict={"Hold": 600_000}),
        rule("cancel", when="brief", verdict={"Hold": 100}),
        rule("tick", {"resubscribe_consumers": {"after": 0, "limit": 10, "state": "Held"}}),
        cancels=True,
        tick_every=100,
    )
    proxy = start_proxy(TRACE + table(settings))
    channel, direct = proxy.connect().channel(), node.connect().channel()
    for tag in ["plain", "brief", "patient"]:
        channel.consume(queue, consumer_tag=tag)
    direct.call("queue.delete", queue=queue)
    assert {channel.expect("basic.cancel").consumer_tag for _ in range(2)} == {"plain", "brief"}
    assert {event["queue"] for event in seen(proxy, "cancel", 3)} == {queue}
    direct.declare(queue, durable=True)
    assert receives(channel, node, queue).consumer_tag == "patient"


def test_a_plugin_of_ones_own_recovers_a_link(start_proxy, relay, node, queue):
    rules = rule("lost", verdict=PLAN), rule("dial_failed", verdict={"Retry": {"after": 20}})
    proxy = start_proxy(TRACE + NO_RECONNECT + table(script(*rules, links=True)))
    channel = proxy.connect().channel()
    channel.consume(queue)
    receives(channel, node, queue)
    begin_outage(proxy, relay)
    failures = seen(proxy, "dial_failed", 2)
    relay.resume()
    assert channel.delivery().redelivered

    loss, [restoration] = seen(proxy, "lost")[0], seen(proxy, "restored")
    [exposure] = loss["clients"]
    assert (loss["user"], loss["vhost"]) == ("guest", "/")
    assert "Dropped" in loss["cause"] and (exposure["unacked"], exposure["consumers"]) == (1, 1)
    assert (failures[0]["candidates"], failures[0]["held"]) == ([loss["upstream"]], 1)
    assert (failures[0]["user"], failures[0]["vhost"]) == (None, None)
    assert failures[1]["attempt"] > failures[0]["attempt"]
    assert (restoration["client"], restoration["consumers"]) == (exposure["client"], 1)


def test_a_plugin_ahead_of_reconnect_gives_up_or_passes(start_proxy, relay, node, queue):
    proxy = start_proxy(TRACE + table(script(rule("dial_failed", verdict="GiveUp"), links=True)))
    client = proxy.connect()
    channel = client.channel()
    channel.consume(queue)
    relay.link_of("basic.consume").force_close()
    seen(proxy, "restored")
    assert seen(proxy, "lost")[0]["cause"]["Closed"]["code"] == 320
    eventually(lambda: node.consumers(queue) == 1)
    relay.refuse()
    relay.cut()
    assert client.expect_closed().code == 320
    assert proxy.metric("amqplug_plugins_verdicts_total", plugin="puppet", verdict="give_up") >= 1

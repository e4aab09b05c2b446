"""Absorbing and deferring, and what becomes of a ticket at a fault, a swap, a loss and a shutdown."""

import signal

import pytest

from harness import actor, eventually, stays, unique
from harness.actor import publish, seen, table
from harness.outage import lose_links, outage
from harness.proxy import refused_with
from harness.puppet import ROUTE, TRACE, WHOLE, change, methods, rule, script
from harness.puppet import table as puppet

RESUME = rule("result", {"resume": "go"})
FOR_EVER = {"defer": 600_000}


def deferring(event, millis=50, when=""):
    return rule(event, FOR_EVER, {"wait": millis}, when=when)


def bodies(messages):
    return [message.body for message in messages]


@pytest.mark.both_brokers
def test_an_absorbed_publish_is_confirmed_among_the_others(start_proxy, node, queue):
    proxy = start_proxy(table(rule("publish", "absorb", when='"size":1,'), publishes=ROUTE))
    channel = proxy.connect().channel(confirm=True)
    channel.publish_all(queue, [b"x", b"kept"] * 100)
    assert all(channel.confirms().values())
    assert bodies(node.take(queue, 100)) == [b"kept"] * 100 and node.count(queue) == 0


@pytest.mark.both_brokers
@pytest.mark.parametrize("no_ack", [False, True])
def test_an_absorbed_delivery_is_acked_and_a_get_has_the_next(start_proxy, node, queue, no_ack):
    proxy = start_proxy(table(rule("delivery", "absorb", when='"size":1,'), deliveries=ROUTE))
    channel = proxy.connect().channel()
    node.fill(queue, [b"x", b"x", b"first", b"x", b"second", b"x"])
    first = channel.get(queue, no_ack)
    channel.consume(queue, no_ack=no_ack)
    second = channel.delivery()
    assert [(it.body, it.delivery_tag) for it in (first, second)] == [(b"first", 1), (b"second", 2)]
    proxy.wait_for_metric("amqplug_plugins_verdicts_total", 4, verdict="absorb")
    channel.close()
    eventually(lambda: node.count(queue) == (0 if no_ack else 2), "only what the client held to come back")


def test_an_absorbed_request_is_answered_and_others_cannot_be(start_proxy, node, queue):
    proxy = start_proxy(table(rule("method", "absorb"), methods=methods((50, 0), (60, 20))))
    channel, name = proxy.connect().channel(), unique("nowhere")
    assert channel.declare(name) == name and channel.call("queue.delete", queue=queue)
    assert not node.exists(name) and node.exists(queue)
    channel.send("basic.consume", queue=queue)
    assert channel.expect_closed().code == 406
    proxy.wait_for_log("this event cannot be absorbed")


@pytest.mark.both_brokers
def test_a_deferred_channel_keeps_its_order_and_others_go_on(start_proxy, node, queue):
    slow, stuck = deferring("publish", when='"size":4,'), rule("publish", FOR_EVER, when='"size":5,')
    proxy = start_proxy(table(slow, stuck, RESUME, publishes=ROUTE))
    client, sent = proxy.connect(), [b"slow", b"1", b"slow", b"slow", b"2"]
    client.channel(confirm=True).publish(queue, b"stuck")
    channel = client.channel()
    channel.publish_all(queue, sent)
    channel.close()
    assert bodies(node.take(queue, 5)) == sent and node.count(queue) == 0


def test_deferred_deliveries_keep_their_order_through_a_lost_link(start_proxy, relay, node, queue):
    proxy = start_proxy(table(deferring("delivery", 100, when='"size":4,'), RESUME, deliveries=ROUTE))
    channel, sent = proxy.connect().channel(), [b"1", *[b"slo%d" % n for n in range(8)], b"2"]
    node.fill(queue, sent)
    channel.consume(queue)
    first = channel.delivery()
    lose_links(proxy, relay)
    assert bodies([first, *channel.deliveries(9)]) == sent
    assert proxy.metric("amqplug_plugins_faults_total") == 0


def test_earlier_plugins_are_asked_once_and_their_changes_stay(start_proxy, node, queue):
    before = puppet(script(rule("publish", {"number": "n"}), publishes=ROUTE), "before")
    after = puppet(script(rule("publish", verdict=change({"after": True})), publishes=ROUTE), "after")
    again = rule("resumed", FOR_EVER, {"resume": "last"}, when='"go"')
    proxy = start_proxy(TRACE + before + table(deferring("publish"), RESUME, again, publishes=WHOLE) + after)
    proxy.connect().channel(confirm=True).publish_confirmed(queue)
    assert node.take(queue, 1)[0].properties["headers"] == {"n": 1, "after": True}
    assert [event["note"] for event in seen(proxy, "resumed", 2)] == ["go", "last"]
    assert [proxy.metric("amqplug_plugins_calls_total", plugin=it, event="publish") for it in ("before", "after")] == [
        1,
        1,
    ]


def test_a_login_and_a_declare_wait_for_their_verdicts(start_proxy, node, user):
    refusal = rule("resumed", when=user["user"], verdict={"Refuse": {"code": 403, "text": "no"}})
    rules = [deferring("login"), deferring("method"), RESUME, refusal]
    proxy = start_proxy(table(*rules, clients=True, methods=methods((50, 10))))
    assert refused_with(proxy, **user) == 403
    assert proxy.connect().channel().declare(exclusive=True).startswith("amq.gen")
    assert proxy.metric("amqplug_plugins_verdicts_total", verdict="defer") == 3


@pytest.mark.parametrize(("on_error", "is_acked"), [("refuse", False), ("skip", True)])
@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ([rule("publish", {"defer": 100})], "deadline"),
        ([deferring("publish"), rule("result", "panic")], "trap"),
        ([rule(event, FOR_EVER, {"resume": ""}) for event in ("publish", "resumed")], "invalid"),
    ],
    ids=["never resumed", "trap on the result", "deferred for ever"],
)
def test_a_ticket_that_fails_is_a_fault(start_proxy, queue, rules, cause, on_error, is_acked):
    proxy = start_proxy(table(*rules, options={"on_error": on_error}, publishes=ROUTE))
    channel = proxy.connect().channel(confirm=True)
    channel.publish(queue)
    assert channel.confirms() == {1: is_acked}
    assert (
        proxy.metric("amqplug_plugins_faults_total", cause=cause) == proxy.metric("amqplug_plugins_faults_total") == 1
    )


def test_no_ticket_outlasts_max_hold(start_proxy, queue):
    proxy = start_proxy('[limits]\nmax_hold = "300ms"\n' + table(rule("publish", FOR_EVER), publishes=ROUTE))
    channel = proxy.connect().channel(confirm=True)
    channel.publish(queue)
    assert channel.confirms() == {1: False}


def test_the_next_version_gets_the_result_and_resumes_the_ticket(start_proxy, relay, node, queue, make_queue):
    audit = make_queue()
    proxy = start_proxy(table(rule("publish", FOR_EVER, publish(audit)), publishes=ROUTE))
    channel = proxy.connect().channel(confirm=True)
    relay.hold()
    channel.publish(queue)
    proxy.wait_for_metric("amqplug_plugins_verdicts_total", 1, verdict="defer")
    actor.swap(proxy, RESUME, rule("resumed", verdict=change({"version": 2})), publishes=ROUTE)
    relay.resume()
    assert channel.confirms() == {1: True}
    assert (node.take(queue, 1)[0].properties["headers"], node.count(audit)) == ({"version": 2}, 1)


@pytest.mark.parametrize("end", ["unload", "shadow"])
def test_a_ticket_whose_plugin_no_longer_decides_goes_on(start_proxy, queue, end):
    proxy = start_proxy(table(rule("publish", FOR_EVER), publishes=ROUTE))
    channel = proxy.connect().channel(confirm=True)
    channel.publish(queue)
    proxy.wait_for_metric("amqplug_plugins_verdicts_total", 1, verdict="defer")
    if end == "unload":
        proxy.control("plugin", "unload", "actor")
    else:
        actor.swap(proxy, rule("publish", FOR_EVER), flags=("--mode", "shadow"), publishes=ROUTE)
    assert channel.confirms() == {1: True}


def test_shadow_mode_absorbs_defers_calls_and_maps_nothing(start_proxy, node, queue, make_queue):
    audit, prefix = make_queue(), [{"kind": "Queue", "client": "*", "broker": "x.*"}]
    rules = [
        rule("login", {"map_names": prefix}),
        rule("publish", "absorb", when='"size":0,'),
        rule("publish", FOR_EVER, publish(audit), {"mark": ["m", False]}),
    ]
    proxy = start_proxy(TRACE + table(*rules, options={"mode": "shadow"}, clients=True, publishes=ROUTE))
    channel = proxy.connect().channel(confirm=True)
    channel.publish_all(queue, [b"", b"x"])
    assert all(channel.confirms().values()) and node.count(queue) == 2
    assert (seen(proxy, "result"), seen(proxy, "outcome")) == ([["", {"Failed": "Shadow"}]], [["m", "Confirmed"]])
    assert proxy.metric("amqplug_plugins_actions_total", mode="shadow") == 2
    stays(lambda: node.count(audit) == 0, "the audit queue to be empty")


def test_a_shutdown_waits_for_a_deferred_publish_and_its_call(start_proxy, node, queue, make_queue):
    audit = make_queue()
    rules = [
        rule("publish", FOR_EVER, {"note": "first"}, {"wait": 700}),
        rule("result", {"note": "second"}, publish(audit, copy=False), when="first"),
        RESUME,
    ]
    proxy = start_proxy(table(*rules, publishes=ROUTE))
    proxy.connect().channel().publish(queue)
    proxy.wait_for_metric("amqplug_plugins_verdicts_total", 1, verdict="defer")
    proxy.signal(signal.SIGTERM)
    assert proxy.wait() == 0
    assert (node.count(queue), node.count(audit)) == (1, 1)


def stamping(name, **options):
    return puppet(script(rule("publish", verdict=change({name: True})), publishes=ROUTE), name, **options)


def test_an_unloaded_canary_leaves_its_deferred_event_to_the_original(start_proxy, node, queue):
    canary = table(rule("publish", FOR_EVER), options={"instead_of": "guard"}, publishes=ROUTE)
    proxy = start_proxy(stamping("guard") + canary)
    proxy.connect().channel().publish(queue)
    proxy.wait_for_metric("amqplug_plugins_verdicts_total", 1, verdict="defer")
    proxy.control("plugin", "unload", "actor")
    assert node.take(queue, 1)[0].properties["headers"] == {"guard": True}


def test_a_deferred_event_passes_only_one_of_a_canary_and_its_original(start_proxy, node, queue):
    slow = table(rule("publish", FOR_EVER), publishes=ROUTE)
    proxy = start_proxy(stamping("guard") + stamping("next", instead_of="guard") + slow)
    proxy.connect().channel().publish(queue)
    proxy.wait_for_metric("amqplug_plugins_verdicts_total", 1, verdict="defer")
    for name in "next", "actor":
        proxy.control("plugin", "unload", name)
    assert node.take(queue, 1)[0].properties["headers"] == {"next": True}


def test_a_deferred_declare_is_answered_in_an_outage_like_any_other(start_proxy, relay, node, queue):
    waiting = table(deferring("method"), RESUME, methods=methods((50, 10)))
    proxy = start_proxy('[auth]\nadmit_in_outage = "5m"\n' + waiting)
    channel = proxy.connect().channel()
    channel.declare(queue, durable=True)
    with outage(proxy, relay):
        assert channel.declare(queue, durable=True) == queue
        channel.publish(queue, b"kept")
    assert bodies(node.take(queue, 1)) == [b"kept"]

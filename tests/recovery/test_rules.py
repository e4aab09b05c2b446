"""reconnect's rules, which say whom to hold and whom to tell."""

import pytest

from harness import TO_BROKER, Link, unique
from harness.outage import (
    CLOSED,
    HOLD_ALL,
    REATTACHED,
    holding,
    is_undisturbed,
    lose_links,
    outage,
    plugin,
    round_trip,
    take_over,
    told,
)


def with_rules(start_proxy, *rules, **settings):
    return start_proxy(plugin("reconnect", rules=rules, **settings))


def subscriber(proxy, prefix="inbox", **login):
    channel = proxy.connect(**login).channel()
    channel.consume(channel.declare(unique(prefix), exclusive=True))
    return channel


@pytest.mark.parametrize("key", ["user", "vhost", "product", "queue"])
def test_a_rule_tells_those_that_it_matches_and_no_others(start_proxy, relay, request, key):
    proxy = with_rules(start_proxy, {key: ["unused", f"{key}-*"], "action": "tell"})
    traits = {
        "user": lambda: request.getfixturevalue("user"),
        "vhost": lambda: {"vhost": request.getfixturevalue("vhost")},
        "product": lambda: {"properties": {"product": "product-1"}},
        "queue": lambda: {"prefix": "queue"},
    }
    matched, other = subscriber(proxy, **traits[key]()), subscriber(proxy)
    lose_links(proxy, relay)
    told(proxy, matched.client, "rule")
    assert is_undisturbed(other) and proxy.metric(CLOSED) == 1


def test_all_of_a_rules_patterns_must_match_and_the_first_such_rule_decides(start_proxy, relay, user):
    exception = {"user": user["user"], "product": "mine", "action": "hold"}
    proxy, mine = with_rules(start_proxy, exception, {"action": "tell"}), {"properties": {"product": "mine"}}
    both, halves = subscriber(proxy, **user, **mine), [subscriber(proxy, **user), subscriber(proxy, **mine)]
    lose_links(proxy, relay)
    for channel in halves:
        told(proxy, channel.client, "rule")
    assert is_undisturbed(both)


@pytest.mark.parametrize("how", ["consumes it", "holds a message of it", "has it exclusively"])
def test_a_queue_pattern_matches_a_client_that(start_proxy, relay, node, queue, how):
    proxy = with_rules(start_proxy, {"queue": [queue, "locks.*"], "action": "tell"})
    channel, publisher = proxy.connect().channel(), proxy.connect().channel(confirm=True)
    publisher.publish_confirmed(queue)
    if how == "consumes it":
        channel.consume(queue, no_ack=True)
    elif how == "holds a message of it":
        assert channel.get(queue, no_ack=False)
    else:
        channel.declare(unique("locks.a"), exclusive=True)
    lose_links(proxy, relay)
    told(proxy, channel.client, "rule")
    publisher.publish_confirmed(queue)


def test_hold_keeps_a_library_that_would_be_told(start_proxy, relay, node, queue):
    proxy = with_rules(start_proxy, {"product": "py-amqp", "action": "hold"})
    channel, _ = holding(proxy, node, queue, [b"a", b"b"], properties={"product": "py-amqp"})
    lose_links(proxy, relay)
    proxy.wait_for_metric(REATTACHED, 2)
    assert is_undisturbed(channel)


def test_hold_keeps_a_worker_whose_jobs_went_elsewhere(start_proxy, relay, node, queue):
    proxy = with_rules(start_proxy, {"queue": queue, "action": "hold"}, grace="100ms")
    channel, _ = holding(proxy, node, queue, [b"a", b"b"])
    with outage(proxy, relay):
        take_over(node, queue, 2)
    assert channel.poll(timeout=1) is None and is_undisturbed(channel)


def test_hold_keeps_a_caller(start_proxy, relay, queue):
    proxy = start_proxy(HOLD_ALL)
    channel = proxy.connect().channel(confirm=True)
    channel.consume(inbox := channel.declare(exclusive=True))
    channel.publish_confirmed(queue, reply_to=inbox)
    lose_links(proxy, relay)
    assert is_undisturbed(channel)


def test_hold_does_not_hide_publishes_that_may_be_lost(start_proxy, relay, queue):
    proxy = start_proxy(HOLD_ALL)
    channel = proxy.connect().channel()
    round_trip(channel)
    relay.before(TO_BROKER, "basic.publish", Link.cut)
    channel.publish(queue)
    told(proxy, channel.client, "unconfirmed")


def test_a_reload_applies_to_clients_that_are_connected(start_proxy, relay, queue):
    proxy = start_proxy(plugin("reconnect", in_doubt="resend"))
    channel = proxy.connect().channel(confirm=True)
    channel.publish_confirmed(queue)
    proxy.config_path.write_text(plugin("reconnect", in_doubt="nack", rules=[{"queue": "inbox-*", "action": "tell"}]))
    matched = subscriber(proxy)
    proxy.control("reload")
    relay.before(TO_BROKER, "basic.publish", lambda _: relay.cut())
    channel.publish(queue)
    assert channel.confirms() == {1: True, 2: False}
    told(proxy, matched.client, "rule")

"""Publishes that arrive together enter a plugin in one call, and fare as they would one by one."""

import random

import pytest

from harness import eventually, unique
from harness.codec import Raw
from harness.outage import round_trip
from harness.puppet import guest, table

HEADERS = [None, {}, {"n": Raw(b"s\x00\x07"), "other": "kept"}, {"\udcff": 1, "mark": False}]
USUAL = ["", "mark", "number", "same", "zero", "strip"]
RARE = ["twice", "strip-odd", "large", "unusual", "reject", "hold", "absorb", "echo-é", b"echo\0", b"echo\xff"]


@pytest.fixture
def exchange(node, queue):
    """Takes any routing key to the queue."""
    with node.connect() as client:
        name, channel = unique("all"), client.channel()
        channel.call("exchange.declare", exchange=name, type="fanout", auto_delete=True)
        channel.call("queue.bind", queue=queue, exchange=name)
    return name


def sorter(batches=True, **options):
    return table({"batches": batches}, "sorter", guest("sorter"), **options)


def burst(proxy, exchange, keys, confirm=True):
    """In one write, on a channel that has its lane. The bodies count from 0."""
    channel, shapes = proxy.connect().channel(number=9, confirm=confirm), random.Random(1)
    round_trip(channel)
    frames = []
    for number, key in enumerate(keys):
        properties = {"headers": shapes.choice(HEADERS), "content_type": shapes.choice([None, "a/b"]), "app_id": "a"}
        given = {name: value for name, value in properties.items() if value is not None}
        frames.append(channel.message(key, b"%d" % number, exchange=exchange, **given))
    channel.client.write(b"".join(frames))
    return channel


def drain(node, queue):
    with node.connect() as client:
        channel = client.channel()
        count = channel.count(queue)
        channel.consume(queue, no_ack=True)
        return [(it.routing_key, it.properties, int(it.body)) for it in channel.deliveries(count)]


def gets_batches(proxy, exchange, node, queue):
    """The plugin offers more verdicts than there are publishes, which must not lose or double any."""
    assert all(burst(proxy, exchange, ["greedy"] * 200).confirms().values())
    assert [body for *_, body in drain(node, queue)] == list(range(200))
    return proxy.metric("amqplug_plugin_sorter_taken_total") > 0


def counts(proxy, mode):
    kinds = ["forward", "change", "reject", "hold", "absorb"]
    verdicts = [proxy.metric("amqplug_plugins_verdicts_total", plugin="sorter", verdict=it, mode=mode) for it in kinds]
    return proxy.metric("amqplug_plugins_calls_total", plugin="sorter", event="publish"), verdicts


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_every_verdict_has_the_same_effect_in_a_batch(start_proxy, node, queue, exchange, mode):
    dice, outcomes = random.Random(2), []

    def usual():
        return [key for _ in range(10) for key in [dice.choice(USUAL)] * dice.choice([1, 1, 6])]

    # A burst for each, since what waits behind a hold or a move is in no batch.
    bursts = [usual() + [rare] * 4 + usual() for rare in RARE for _ in range(3)]
    for batches in (False, True):
        proxy = start_proxy(sorter(batches, mode=mode))
        confirms = [burst(proxy, exchange, keys).confirms() for keys in bursts]
        outcomes.append((confirms, drain(node, queue), counts(proxy, mode)))
        assert gets_batches(proxy, exchange, node, queue) == batches
    # As text, in which -0.0 is not 0.0.
    assert list(map(repr, outcomes[0][1])) == list(map(repr, outcomes[1][1])) and outcomes[0] == outcomes[1]
    _, arrived, (calls, verdicts) = outcomes[1]
    assert calls == sum(verdicts) == sum(map(len, bursts)) and all(verdicts)
    stopped = ("reject", "absorb") if mode == "enforce" else ()
    assert [body for *_, body in arrived] == [n for keys in bursts for n, key in enumerate(keys) if key not in stopped]


@pytest.mark.parametrize("on_error", ["refuse", "skip"])
@pytest.mark.parametrize("poison", ["panic", "loop", "nan"])
def test_a_fault_is_that_of_one_publish_and_none_is_seen_twice(start_proxy, node, queue, exchange, poison, on_error):
    proxy = start_proxy(sorter(on_error=on_error, deadline="50ms"))
    confirms = burst(proxy, exchange, ["number"] * 30 + [poison] + ["number"] * 30).confirms()
    assert [number for number, is_acked in confirms.items() if not is_acked] == ([31] if on_error == "refuse" else [])
    numbered = [(properties["headers"]["n"], body) for key, properties, body in drain(node, queue) if key == "number"]
    assert numbered == [(body + 1, body) for body in range(61) if body != 30]
    assert proxy.metric("amqplug_plugins_faults_total", plugin="sorter") == 1


@pytest.mark.parametrize("key", ["reject", "close"])
def test_nothing_behind_a_close_is_judged_or_sent(start_proxy, node, queue, exchange, key):
    outcomes = []
    for batches in (False, True):
        proxy = start_proxy(sorter(batches))
        channel = burst(proxy, exchange, ["mark"] * 30 + [key] + ["mark"] * 30, confirm=False)
        assert channel.expect_closed().code == 403
        assert counts(proxy, "enforce")[0] == 31
        eventually(lambda: node.count(queue) == (30 if key == "reject" else 31))
        outcomes.append(drain(node, queue))
    assert outcomes[0] == outcomes[1]


def test_a_plugin_gets_no_batches_beside_another_that_wants_the_publishes(start_proxy, node, queue, exchange):
    assert not gets_batches(start_proxy(sorter() + "[[plugin]]\nname = 'stamp'\n"), exchange, node, queue)

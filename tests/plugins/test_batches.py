"""Publishes that arrive together enter a plugin in one call, and fare as they would one by one."""

import random

import pytest

from harness import eventually, unique
from harness.codec import Raw
from harness.outage import round_trip
from harness.puppet import ROUTE, change, guest, rule, script, table

HEADERS = [None, {}, {"n": Raw(b"s\x00\x07"), "other": "kept"}, {"\udcff": 1, "mark": False}]
USUAL = ["", "mark", "number", "same", "zero", "strip", "copy"]
RARE = ["twice", "strip-odd", "large", "unusual", "reject", "hold", "absorb", "echo-é", b"echo\0", b"echo\xff"]


@pytest.fixture
def exchange(node, queue):
    """Takes any routing key to the queue."""
    with node.connect() as client:
        name, channel = unique("all"), client.channel()
        channel.call("exchange.declare", exchange=name, type="fanout", auto_delete=True)
        channel.call("queue.bind", queue=queue, exchange=name)
    return name


def sorter(batches=True, keys=(), name="sorter", elsewhere=False, **options):
    settings = {"batches": batches, "routes": [["all*", key] for key in keys], "elsewhere": elsewhere}
    return table(settings, name, guest("sorter"), **options)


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


def gets_batches(proxy, exchange, node, queue, ahead=()):
    """The plugin offers more verdicts than there are publishes, which must not lose or double any."""
    assert all(burst(proxy, exchange, [*ahead, *["greedy"] * 200]).confirms().values())
    assert [body for *_, body in drain(node, queue)] == list(range(len(ahead) + 200))
    return proxy.metric("amqplug_plugin_sorter_taken_total") > 0


def ticks_find_no_header(proxy):
    ticks = proxy.metric("amqplug_plugin_sorter_clean_total")
    eventually(lambda: proxy.metric("amqplug_plugin_sorter_clean_total") > ticks + 10)
    return proxy.metric("amqplug_plugin_sorter_stale_total") == 0


def counts(proxy, mode):
    kinds = ["forward", "change", "reject", "hold", "absorb"]
    verdicts = [proxy.metric("amqplug_plugins_verdicts_total", plugin="sorter", verdict=it, mode=mode) for it in kinds]
    return proxy.metric("amqplug_plugins_calls_total", plugin="sorter", event="publish"), verdicts


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_every_verdict_has_the_same_effect_in_a_batch(start_proxy, node, queue, exchange, mode):
    dice, outcomes = random.Random(2), []

    def usual():
        return [key for _ in range(10) for key in [dice.choice(USUAL)] * dice.choice([1, 1, 6])]

    # A burst for each, since a rare one can move its channel to a private link, where it may get no batches.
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


def test_publishes_that_have_waited_are_in_batches_too(start_proxy, node, queue, exchange):
    assert gets_batches(start_proxy(sorter()), exchange, node, queue, ahead=["hold"])


@pytest.mark.parametrize("batches", [False, True])
def test_a_header_on_request_is_that_of_the_publish_being_judged(start_proxy, node, queue, exchange, batches):
    keys = random.Random(3).choices(["copy", "copy", "outside", "hold"], k=300)
    burst(start_proxy(sorter(batches, ["copy", "hold"])), exchange, keys).confirms()
    copied = [properties["headers"] for key, properties, _ in drain(node, queue) if key == "copy"]
    assert len(copied) == keys.count("copy") and all(it["copy"] == it.get("n") for it in copied)
    assert {(it["copy"], it["odd"]) for it in copied} == {(None, None), (7, None), (None, 1)}


def test_a_header_on_request_is_a_deliverys_own_and_is_gone_in_other_events(start_proxy, queue):
    proxy = start_proxy(sorter(elsewhere=True))
    channel = proxy.connect().channel(confirm=True)
    for headers in ({"n": 1}, {}, {"n": 3}):
        channel.publish_confirmed(queue, headers=headers)
    channel.consume(queue, no_ack=True)
    assert [it.properties["headers"]["copy"] for it in channel.deliveries(3)] == [1, None, 3]
    assert ticks_find_no_header(proxy)


def test_a_batchs_headers_are_gone_in_other_events(start_proxy, exchange):
    proxy = start_proxy(sorter(elsewhere=True))
    channel = burst(proxy, exchange, [])
    channel.client.write(channel.message("", b"0", exchange=exchange, headers={"n": 1}) * 20)
    eventually(lambda: proxy.metric("amqplug_plugins_calls_total", plugin="sorter", event="publish") == 20)
    assert ticks_find_no_header(proxy)


def test_a_header_on_request_has_an_earlier_plugins_change(start_proxy, node, queue, exchange):
    first = table(script(rule("publish", verdict=change({"n": "changed"})), publishes=ROUTE), "first")
    burst(start_proxy(first + sorter()), exchange, ["copy"] * 20).confirms()
    assert [properties["headers"]["copy"] for _, properties, _ in drain(node, queue)] == ["changed"] * 20


@pytest.mark.parametrize("batches", [False, True])
def test_each_plugin_is_shown_its_own_routes_in_order(start_proxy, node, queue, exchange, batches):
    proxy = start_proxy(sorter(batches, ["n*", "reject", "echo"]) + sorter(batches, ["mark", "*!"], "second"))
    dice = random.Random(4)
    # The first runs are for one plugin at a time. Neither wants "panic".
    keys = dice.choices(["number", "panic"], k=150) + dice.choices(["mark", "panic"], k=150)
    keys += dice.choices(["number", "mark", "panic", "reject", "echo"], k=300)
    confirms = burst(proxy, exchange, keys).confirms()
    assert [not is_acked for _, is_acked in sorted(confirms.items())] == [key == "reject" for key in keys]

    arrived = drain(node, queue)
    assert [body for *_, body in arrived] == [body for body, key in enumerate(keys) if key != "reject"]
    shown = [body for body, key in enumerate(keys) if key in ("number", "reject", "echo")]
    for key, properties, body in arrived:
        headers = properties.get("headers", {})
        assert (headers.get("mark") is True, "size" in headers) == (key == "mark", key == "number")
        assert key != "number" or headers["n"] == shown.index(body) + 1
    calls = [proxy.metric("amqplug_plugins_calls_total", plugin=it, event="publish") for it in ("sorter", "second")]
    # The second plugin wants the key that the first gives to "echo".
    assert calls == [len(shown), keys.count("mark") + keys.count("echo")]


def test_a_plugin_gets_batches_beside_one_with_other_routes(start_proxy, node, queue, exchange):
    assert gets_batches(start_proxy(sorter() + sorter(False, ["other"], "second")), exchange, node, queue)


def test_batches_resume_after_the_fault_of_a_plugin_that_is_not_called_again(start_proxy, node, queue, exchange):
    proxy = start_proxy(sorter(keys=["greedy"]) + sorter(keys=["panic"], name="second"), workers=1)
    assert list(burst(proxy, exchange, ["panic"]).confirms().values()) == [False]
    eventually(lambda: gets_batches(proxy, exchange, node, queue))


def test_a_small_message_size_bounds_bodies_in_batches_and_does_not_end_them(start_proxy, node, queue, exchange):
    proxy = start_proxy("[limits]\nmessage_size = '1KiB'\n" + sorter())
    assert gets_batches(proxy, exchange, node, queue)
    channel = burst(proxy, exchange, [], confirm=False)
    channel.client.write(b"".join(channel.message("", b"0" * size, exchange=exchange) for size in [1, 1, 1024, 1025]))
    assert channel.expect_closed().code == 406
    eventually(lambda: node.count(queue) == 3)


def test_routes_cannot_change_after_configure(start_proxy, exchange):
    proxy = start_proxy(sorter(keys=["widen"]))
    assert list(burst(proxy, exchange, ["widen", "panic"]).confirms().values()) == [False, True]
    proxy.wait_for_log("subscription.add-route works only during configure")

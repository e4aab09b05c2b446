"""Name maps, in every place that holds a name."""

import pytest

from harness import unique
from harness.actor import swap, table
from harness.outage import lose_links
from harness.proxy import refused_with
from harness.puppet import rule

pytestmark = pytest.mark.both_brokers

PREFIXES = [{"kind": kind, "client": "*", "broker": "t.*"} for kind in ("Queue", "Exchange", "RoutingKey")]


@pytest.fixture
def mapped(start_proxy):
    return start_proxy(table(rule("login", {"map_names": PREFIXES}), clients=True))


@pytest.fixture
def channel(mapped, vhost):
    return mapped.connect(vhost=vhost).channel(confirm=True)


def test_queues_have_their_names_on_each_side(channel, node, vhost):
    assert [channel.declare(name, durable=True) for name in ("a", "b")] == ["a", "b"]
    channel.publish_confirmed("a", reply_to="b", headers={"CC": ["b"]})
    assert not node.exists("a", vhost=vhost)
    (stored,) = node.take("t.b", 1, vhost=vhost)
    assert stored.properties == {"reply_to": "t.b", "headers": {"CC": ["t.b"]}}
    got = channel.get("a")
    assert (got.routing_key, got.properties) == ("a", {"reply_to": "b", "headers": {"CC": ["b"]}})

    channel.publish_confirmed("a")
    assert channel.call("queue.purge", queue="a").message_count == 1
    channel.call("queue.delete", queue="a")
    channel.publish("a", mandatory=True)
    assert channel.expect("basic.return").routing_key == "a"
    channel.send("basic.get", queue="a")
    assert "no queue 'a' in" in str(channel.expect_closed())


def test_a_dead_letter_finds_its_way_by_its_old_key(channel):
    channel.call("exchange.declare", exchange="dead", type="direct", durable=True)
    channel.declare("jobs", durable=True, arguments={"x-dead-letter-exchange": "dead", "x-message-ttl": 0})
    back = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "end", "x-message-ttl": 0}
    channel.declare("waiting", durable=True, arguments=back)
    channel.call("queue.bind", queue="waiting", exchange="dead", routing_key="jobs")
    channel.consume(channel.declare("end", durable=True))
    channel.publish_confirmed("jobs")
    delivery = channel.delivery()
    deaths = [(it["queue"], it["exchange"], it["routing-keys"]) for it in delivery.properties["headers"]["x-death"]]
    assert (delivery.routing_key, deaths) == ("end", [("waiting", "dead", ["jobs"]), ("jobs", "", ["jobs"])])


def test_topics_and_alternate_exchanges_work_and_come_back_after_a_loss(channel, mapped, relay):
    channel.call("exchange.declare", exchange="rest", type="fanout", durable=True)
    channel.call(
        "exchange.declare", exchange="events", type="topic", durable=True, arguments={"alternate-exchange": "rest"}
    )
    matching, others = (channel.declare(exclusive=True) for _ in range(2))
    channel.call("queue.bind", queue=matching, exchange="events", routing_key="*.created.#")
    channel.call("queue.bind", queue=others, exchange="rest")
    tags = [channel.consume(queue) for queue in (matching, others)]
    swap(mapped, clients=True)
    lose_links(mapped, relay)
    for tag, key in zip(tags, ["order.created", ""], strict=True):
        channel.publish_confirmed(key, exchange="events")
        delivery = channel.delivery()
        assert (delivery.consumer_tag, delivery.exchange, delivery.routing_key) == (tag, "events", key)


def test_direct_reply_to_passes(channel):
    channel.consume(channel.declare("service", durable=True), no_ack=True)
    channel.consume("amq.rabbitmq.reply-to", no_ack=True)
    channel.publish("service", reply_to="amq.rabbitmq.reply-to")
    channel.publish(channel.delivery().properties["reply_to"], b"answer")
    assert channel.delivery().body == b"answer"


@pytest.mark.parametrize("method", ["queue.declare", "basic.publish"])
def test_a_name_that_grows_too_long_closes_only_its_channel(channel, method):
    name = "x" * 254
    channel.publish(name) if method == "basic.publish" else channel.send(method, queue=name)
    assert "too long once a plugin has mapped it" in str(channel.expect_closed())
    assert channel.client.channel().declare("fine", durable=True) == "fine"


def test_a_mapped_login_is_the_brokers_also_in_user_id(start_proxy, node, user, queue):
    wrong = rule("login", {"use_login": [user["user"], "guess"]}, when="unlucky")
    proxy = start_proxy(table(wrong, rule("login", {"use_login": list(user.values())}), clients=True))
    name = unique("application")
    channel = proxy.connect(user=name, password="any").channel(confirm=True)
    channel.publish_confirmed(queue, user_id=name)
    assert node.take(queue, 1)[0].properties["user_id"] == user["user"]
    assert [client["user"] for client in proxy.json("clients")] == [name]
    assert refused_with(proxy, user="unlucky") == 320


@pytest.mark.parametrize("event", ["login", "method"])
def test_a_bad_rule_or_a_late_one_is_a_fault(start_proxy, event):
    rules = [{"kind": "Queue", "client": "*", "broker": "one"}] if event == "login" else PREFIXES
    opens = [{"direction": "ToBroker", "class_id": 20, "method_id": 10}]
    proxy = start_proxy(
        table(rule(event, {"map_names": rules}), options={"on_error": "skip"}, clients=True, methods=opens)
    )
    proxy.connect().channel()
    proxy.wait_for_log("both sides must have one" if event == "login" else "only during a login")


def test_a_binding_by_the_last_queues_name_has_the_clients_name_for_it(start_proxy, vhost):
    proxy = start_proxy(table(rule("login", {"map_names": PREFIXES[:1]}), clients=True))
    channel = proxy.connect(vhost=vhost).channel(confirm=True)
    channel.declare("jobs", durable=True)
    channel.call("queue.bind", queue="", exchange="amq.direct", routing_key="")
    channel.publish_confirmed("jobs", exchange="amq.direct")
    assert channel.count("jobs") == 1


@pytest.fixture
def as_one(user):
    return table(rule("login", {"use_login": list(user.values())}), clients=True)


def test_a_mapped_clients_new_secret_stays_from_the_broker(start_proxy, relay, as_one, queue):
    client = start_proxy(as_one).connect(user="application", password="first")
    client.call("connection.update-secret", new_secret="second", reason="refresh")
    client.channel(confirm=True).publish_confirmed(queue)
    assert not relay.sent("connection.update-secret")


def test_clients_that_are_mapped_to_one_login_keep_their_own_scope_at_a_loss(start_proxy, relay, as_one, queue):
    proxy = start_proxy(as_one + '[[plugin]]\nname = "reconnect"\nusers = ["second"]\n')
    first, second = (proxy.connect(user=name, password="any").channel(confirm=True) for name in ("first", "second"))
    for channel in first, second:
        channel.publish_confirmed(queue)
    lose_links(proxy, relay)
    second.publish_confirmed(queue)
    assert first.client.expect_closed().code == 320

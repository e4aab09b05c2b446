"""The decisions of the reconnect plugin, and its settings."""

import itertools
import time

import pytest

from harness import TO_BROKER, TO_PROXY, Link, eventually, run_amqplug, stays, unique
from harness.outage import begin_outage, is_undisturbed, lose_links, outage, plugin, receives

METRIC = "amqplug_plugin_reconnect_{}_total".format


def consumer(proxy, queue, **login):
    channel = proxy.connect(**login).channel()
    channel.consume(queue, prefetch=1)
    return channel


def fail_dials(relay):
    """From now on every dial is cut. Returns the list of the times at which they came."""
    times = []

    def cut(link):
        times.append(time.monotonic())
        relay.before(TO_PROXY, "connection.start", cut)
        link.cut()

    relay.before(TO_PROXY, "connection.start", cut)
    return times


def test_without_the_plugin_clients_get_the_brokers_close(start_proxy, node, queue, user):
    proxy = start_proxy('[[plugin]]\nname = "reconnect"\nenabled = false\n')
    channel = consumer(proxy, queue, **user)
    node.close_connections(user["user"], "maintenance")
    closed = channel.client.expect_closed()
    assert closed.code == 320 and "maintenance" in closed.text
    proxy.wait_for_metric("amqplug_links", 0)
    receives(consumer(proxy, queue, **user), node, queue)


@pytest.mark.parametrize("config", [plugin("reconnect", give_up_after="1s"), '[limits]\nmax_hold = "1s"\n'])
def test_giving_up_closes_clients_with_the_brokers_reason(start_proxy, relay, node, queue, user, config):
    proxy = start_proxy(config)
    channel = consumer(proxy, queue, **user)
    relay.refuse()
    began = time.monotonic()
    node.close_connections(user["user"], "moving house")
    closed = channel.client.expect_closed()
    assert time.monotonic() - began >= 1
    assert closed.code == 320 and "moving house" in closed.text
    proxy.wait_for_metric("amqplug_held_clients", 0)
    relay.resume()
    receives(consumer(proxy, queue, **user), node, queue)


def test_each_outage_has_the_whole_of_give_up_after(start_proxy, relay, node, queue):
    proxy = start_proxy(plugin("reconnect", give_up_after="4s"))
    channel, began = consumer(proxy, queue), time.monotonic()
    while time.monotonic() - began < 5:
        with outage(proxy, relay):
            assert channel.poll(timeout=0.5) is None
    receives(channel, node, queue)


def test_a_recovery_that_keeps_failing_gives_up_too(start_proxy, relay, queue):
    channel = consumer(start_proxy(plugin("reconnect", give_up_after="2s")), queue)

    def cut(link):
        relay.before(TO_BROKER, "basic.consume", cut)
        link.cut()

    relay.before(TO_BROKER, "basic.consume", cut)
    relay.cut()
    assert channel.client.expect_closed().code == 320
    assert 3 <= len(relay.links) < 100


def test_backoff_grows_from_its_minimum_to_its_maximum_with_jitter(start_proxy, relay, queue):
    consumer(start_proxy(plugin("reconnect", backoff_min="20ms", backoff_max="400ms")), queue)
    times = fail_dials(relay)
    relay.cut()
    # Doubling without a ceiling would take minutes to get this far.
    eventually(lambda: len(times) >= 16, "sixteen dials")
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert sum(gaps[6:15]) > 9 * 0.15
    assert min(gaps[:3]) < min(gaps[6:15])
    assert max(gaps[6:15]) - min(gaps[6:15]) > 0.02


def test_backoff_min_spaces_the_dials(start_proxy, relay, queue):
    consumer(start_proxy(plugin("reconnect", backoff_min="2s", backoff_max="2s")), queue)
    times = fail_dials(relay)
    relay.cut()
    eventually(lambda: len(times) >= 2, "two dials")
    assert times[1] - times[0] > 0.9


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"give_up_after": "soon"}, "soon"),
        ({"give_up": "1s"}, "give_up"),
        ({"backoff_min": "2s", "backoff_max": "1s"}, "backoff_m"),
        ({"in_doubt": "drop"}, "drop"),
        ({"redeclare": "durable"}, "durable"),
        ({"grace": "0s"}, "grace"),
        ({"rules": [{"user": "app"}]}, "action"),
        ({"rules": [{"queues": "locks.*", "action": "tell"}]}, "queues"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, settings, named):
    (tmp_path / "amqplug.toml").write_text('upstream = "amqp://127.0.0.1"\n' + plugin("reconnect", **settings))
    done = run_amqplug("check", "-c", tmp_path / "amqplug.toml")
    assert done.returncode != 0 and "reconnect" in done.stderr and named in done.stderr


def test_a_refused_login_is_not_retried_and_delays_no_other(proxy, relay, node, make_queue, user):
    queue = make_queue()
    refused, other = consumer(proxy, make_queue(), **user), consumer(proxy, queue)
    with outage(proxy, relay):
        node.change_password(user["user"], "changed")
    assert "ACCESS_REFUSED" in refused.client.expect_closed().text
    receives(other, node, queue)
    stays(lambda: len(relay.received("connection.close", reply_code=403)) == 1, "one refusal")


def test_a_login_is_tried_once_though_its_links_were_lost_one_by_one(start_proxy, relay, node, queue, user):
    proxy = start_proxy('[pool]\nconnect_timeout = "10m"\n', workers=1)
    # With three, one has asked for a new private link before the last loss is found, whatever the order.
    channels = [consumer(proxy, queue, **user) for _ in range(3)]
    begin_outage(proxy, relay)
    node.change_password(user["user"], "changed")
    known = len(relay.links)
    relay.before(TO_BROKER, "connection.start-ok", Link.hold)
    relay.resume()
    login = eventually(lambda: relay.triggered, "a login")
    stays(lambda: len(relay.links) == known + 1, "one dial while the broker checks the login")
    login.resume()
    assert all("ACCESS_REFUSED" in channel.client.expect_closed().text for channel in channels)
    stays(lambda: len(relay.received("connection.close", reply_code=403)) == 1, "one refusal")


@pytest.mark.parametrize("subject", ["user", "vhost"])
@pytest.mark.parametrize("when", ["connected", "held"])
def test_a_deleted_user_or_vhost_is_not_retried(proxy, relay, node, user, subject, when):
    vhost = unique("vhost")
    node.add_vhost(vhost)
    node.permit(user["user"], vhost)
    channel = proxy.connect(**user, vhost=vhost).channel()
    channel.consume(channel.declare(exclusive=True))
    if when == "held":
        begin_outage(proxy, relay)
    links = len(relay.links)
    node.delete_user(user["user"]) if subject == "user" else node.delete_vhost(vhost)
    relay.resume()
    closed = channel.client.expect_closed()
    deleted = relay.received("connection.close", reply_code=320)
    if deleted and "is deleted" in deleted[0].reply_text:
        assert (closed.code, closed.text) == (320, deleted[0].reply_text)
    else:
        # A vhost's connections may be closed as "down" first. Then, as in an outage, it takes a dial to find out.
        assert when == "held" or subject == "vhost"
        assert closed.code == (403 if subject == "user" else 530)
    stays(lambda: len(relay.links) <= links + 2, "no more dials", 0.6)
    if subject == "user":
        node.delete_vhost(vhost)


def test_two_reports_of_one_loss_cause_one_recovery(proxy, relay, node, queue):
    channel = consumer(proxy, queue)
    link = relay.link_of("basic.consume")
    # As at a broker's shutdown: connection.close, and a reset right behind it.
    link.force_close()
    link.cut()
    proxy.wait_for_metric(METRIC("clients_restored"), 1)
    eventually(lambda: node.consumers(queue) == 1)
    receives(channel, node, queue)
    assert [proxy.metric(METRIC(name)) for name in ("losses", "clients_held", "clients_restored")] == [1, 1, 1]
    assert len(relay.sent("basic.consume")) == 2


def test_a_client_on_two_lost_links_is_restored_once(proxy, relay, node, queue):
    channel = consumer(proxy, queue)
    publisher = channel.client.channel(confirm=True)
    publisher.publish_confirmed(unique("nowhere"))
    lose_links(proxy, relay)
    publisher.publish_confirmed(queue, b"job")
    assert channel.delivery().body == b"job"
    assert is_undisturbed(channel) and is_undisturbed(publisher)
    assert len(relay.sent("basic.consume")) == 2


@pytest.mark.parametrize(
    "step", ["connection.open", "channel.open", "queue.declare", "queue.bind", "basic.qos", "basic.consume"]
)
def test_a_loss_during_recovery_starts_it_again(proxy, relay, node, step):
    channel, key = proxy.connect().channel(confirm=True), unique("key")
    queue = channel.declare(exclusive=True)
    channel.call("queue.bind", queue=queue, exchange="amq.direct", routing_key=key)
    tag = channel.consume(queue, prefetch=1)
    with outage(proxy, relay):
        relay.before(TO_PROXY, f"{step}-ok", Link.cut)
        channel.publish(key, b"held", exchange="amq.direct")
    delivery = channel.delivery()
    assert relay.triggered and (delivery.body, delivery.consumer_tag) == (b"held", tag)
    assert channel.confirms() == {1: True}
    assert is_undisturbed(channel)


def test_an_outage_of_many_clients_is_one_probe_and_a_few_log_lines(start_proxy, relay, node, queue):
    proxy = start_proxy(workers=2)
    channels = [consumer(proxy, queue) for _ in range(100)]
    logged = len(proxy.log.splitlines())
    with outage(proxy, relay):
        proxy.wait_for_metric("amqplug_held_clients", 100)
        dials = proxy.metric("amqplug_dials_total")
        time.sleep(2)
        assert proxy.metric("amqplug_dials_total") - dials < 30
    eventually(lambda: node.consumers(queue) == 100)
    assert all(map(is_undisturbed, channels))
    proxy.wait_for_metric(METRIC("clients_restored"), 100)
    assert proxy.metric(METRIC("dial_failures")) > 0
    proxy.wait_for_log("restoring")
    lines = proxy.log.splitlines()[logged:]
    expected = ["lost a link", "cannot reach", "answers again", "restoring"]
    assert [sum(text in line for line in lines) for text in expected] == [1] * 4 and len(lines) == 4, "\n".join(lines)
    assert all(f"127.0.0.1:{relay.port}" in line for line in lines[:3])

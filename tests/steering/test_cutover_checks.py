"""What `amqplug cutover` finds before it moves anyone, and how it lasts through reloads and upgrades."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually, unique
from harness.outage import is_undisturbed, plugin
from harness.proxy import Proxy


def worker(pair, **options):
    channel = pair.connect().channel(confirm=True)
    channel.consume(channel.declare("work", durable=True, **options), prefetch=1)
    return channel


def refusal(pair, *flags):
    done = pair.run("--to", "green", *flags, check=False)
    assert done.returncode == 1 and pair.proxy.json("status")["cutovers"] == []
    return done.stdout + done.stderr


def goes_to(pair):
    """The broker that a new client's message reaches."""
    with pair.connect() as client:
        channel = client.channel(confirm=True)
        name = channel.declare(unique("probe"), durable=True)
    [broker] = [it for it in (pair.blue, pair.green) if it.exists(name, vhost=pair.vhost)]
    return broker


def test_a_dry_run_changes_nothing(pair):
    channel = worker(pair)
    channel.publish_all("work", [b"a", b"b", b"c"])
    direct = pair.at(pair.blue)
    direct.consume("work", prefetch=1)
    output = pair.run("--to", "green", "--dry-run").stdout
    assert "0 publishers and 1 consumers to move\n1 exchanges, queues and bindings to declare on green" in output
    assert ["work", "1", "2"] in [line.split() for line in output.splitlines()]
    assert 'warning: the queue "work" has consumers that do not come through this proxy' in output
    assert pair.green.ctl("list_queues", "-s", "-p", pair.vhost).strip() == ""
    assert pair.proxy.json("status")["cutovers"] == [] and goes_to(pair) is pair.blue


def test_a_login_that_the_new_group_lacks(pair):
    login = {"user": unique("user"), "password": "secret"}
    pair.blue.add_user(login["user"], "secret", pair.vhost)
    channel = pair.connect(**login).channel()
    assert f'problem: the new group refuses the user "{login["user"]}": ACCESS_REFUSED' in refusal(pair)
    assert is_undisturbed(channel)


def test_what_clients_use_without_declaring_must_be_there(pair):
    direct = pair.at(pair.blue)
    direct.call("exchange.declare", exchange="fed", type="fanout", durable=True)
    for name in "read", "written":
        direct.declare(name, durable=True)
    channel = pair.connect().channel(confirm=True)
    channel.consume("read")
    with ThreadPoolExecutor() as threads:
        refused = threads.submit(refusal, pair, "--dry-run")
        while not refused.done():
            for exchange, key in ("fed", ""), ("", "written"), ("", "nowhere"):
                channel.publish_confirmed(key, exchange=exchange)
    problems = [line.split(" and ")[0] for line in refused.result().splitlines() if line.startswith("problem")]
    assert problems == [
        f"problem: clients use the {it}" for it in ('queue "read"', 'queue "written"', 'exchange "fed"')
    ]


def test_a_queue_that_differs_on_the_new_group(pair):
    channel = worker(pair)
    pair.at(pair.green).declare("work", durable=True, arguments={"x-max-length": 5})
    assert "PRECONDITION_FAILED - inequivalent arg 'x-max-length'" in refusal(pair)
    assert is_undisturbed(channel) and goes_to(pair) is pair.blue


def test_a_stream_consumer(pair):
    worker(pair, arguments={"x-queue-type": "stream"})
    assert 'the stream "work" has a consumer' in refusal(pair)


def test_consumers_need_the_reconnect_plugin(start_pair):
    pair = start_pair('[[plugin]]\nname = "reconnect"\nenabled = false')
    worker(pair)
    assert "without the reconnect plugin" in refusal(pair)


def test_two_names_for_one_cluster(start_proxy, make_relay, node, queue):
    proxy = start_proxy(f'[groups.green]\nupstream = "{make_relay(node.port).url}"')
    proxy.connect().channel().consume(queue)
    assert "same cluster" in proxy.control("cutover", "/", "--to", "green", check=False).stderr


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["/", "--to", "gren"], 'there is no group "gren"; there are: default, green, twin'),
        (["/", "--to", "default"], "is on the group default already"),
        (["/", "--to", "twin"], "so they are one cluster"),
        (["/", "--undo"], "has had no cutover"),
        (["/"], "--to <GROUP>|--undo"),
        (["shpo", "--to", "green"], "no client uses this vhost now"),
    ],
)
def test_mistakes_are_named(start_proxy, relay, arguments, error):
    proxy = start_proxy(f'[groups.green]\nupstream = "amqp://127.0.0.1:1"\n[groups.twin]\nupstream = "{relay.url}"')
    done = proxy.control("cutover", *arguments, check=False)
    assert done.returncode != 0 and error in done.stdout + done.stderr


def test_it_outlasts_a_reload_until_the_configuration_has_other_plans(pair):
    channel = worker(pair)
    output = pair.run("--to", "green").stdout
    pair.proxy.control("reload")
    assert goes_to(pair) is pair.green and not pair.report()["configured"]

    pair.proxy.config_path.write_text(pair.groups + output[output.index("[[route]]") :])
    pair.proxy.control("reload")
    assert goes_to(pair) is pair.green and pair.report()["configured"] and is_undisturbed(channel)

    pair.proxy.config_path.write_text(pair.groups)
    pair.proxy.control("reload")
    assert goes_to(pair) is pair.blue and pair.proxy.json("status")["cutovers"] == []


def test_it_outlasts_an_upgrade(start_pair, relay):
    pair = start_pair(flags=["--reuse-port"])
    worker(pair)
    pair.cutover()
    old = pair.proxy
    ports = {"port": old.port, "http_port": old.http_port}
    new = Proxy(old.folder, relay.url, pair.groups, flags=["--reuse-port"], **ports)
    try:
        eventually(lambda: json.loads(new.control("status", "--json").stdout)["pid"] == new.pid)
        assert old.stop() == 0
        assert goes_to(pair) is pair.green and pair.report()["stage"] == "done"
        pair.at(pair.blue).publish_confirmed("work", b"late")
        pair.connect()
        eventually(lambda: pair.count(pair.green, "work") == 1, "a late message to follow")
    finally:
        new.finish()


def test_a_retry_that_waits_on_the_old_broker_comes_back_and_later_ones_wait_on_the_new(start_pair):
    pair = start_pair(plugin("retry", rules=[{"queue": "work", "delays": ["6s", "100ms"]}]))
    channel = worker(pair)
    channel.publish_confirmed("work", b"job")
    channel.send("basic.reject", delivery_tag=channel.delivery().delivery_tag, requeue=True)
    assert "keep the old group until then" in pair.run("--to", "green").stdout
    channel.send("basic.reject", delivery_tag=channel.delivery().delivery_tag, requeue=True)
    assert channel.delivery().body == b"job" and pair.report()["carried"] == 1 and pair.closes() == ""


def test_delayed_messages_arrive_from_both_sides(start_pair):
    pair = start_pair(plugin("delay"))
    channel = worker(pair)
    delayed = {"type": "x-delayed-message", "durable": True, "arguments": {"x-delayed-type": "fanout"}}
    channel.call("exchange.declare", exchange="later", **delayed)
    channel.call("queue.bind", queue="work", exchange="later")
    channel.publish_confirmed("", b"before", exchange="later", headers={"x-delay": 7000})
    pair.cutover()
    channel.publish_confirmed("", b"after", exchange="later", headers={"x-delay": 100})
    got = set()
    for _ in range(2):
        got.add((delivery := channel.delivery()).body)
        channel.ack(delivery)
    assert got == {b"before", b"after"} and pair.closes() == ""


def test_stopping_the_command_during_the_checks_stops_the_cutover(pair):
    worker(pair)
    command = pair.start()
    time.sleep(0.5)
    command.kill()
    assert 'Users tried on green: "guest".' in pair.run("--to", "green", "--dry-run").stdout
    assert pair.proxy.json("status")["cutovers"] == []
